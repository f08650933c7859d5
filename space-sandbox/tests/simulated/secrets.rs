use space_sandbox::{ErrorKind::InvalidInput, Result};

use crate::{Host, TEMPLATE, assert_fails};

#[tokio::test(start_paused = true)]
async fn a_secret_can_be_replaced_at_the_limit_of_their_number() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).await?;
    for number in (0..1024).chain([0]) {
        let secret = sandbox.secret(format!("TOKEN_{number}"));
        secret.set("a value of some length").await?;
        secret.grant().await?;
    }
    assert_fails(sandbox.secret("MORE").set("a value").await, InvalidInput, "at most 1024");
    assert_fails(sandbox.secret("MORE").grant().await, InvalidInput, "at most 1024");
    runtime.close().await
}
