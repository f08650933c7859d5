use space_sandbox::{
    ErrorKind::{Io, PermissionDenied},
    Permissions, Policy, Result, Runtime,
};

use crate::{Host, TEMPLATE, assert_fails, backend::Call, read};

/// Alice may reach two hosts, and Bob one of them.
async fn alice_and_bob(runtime: &Runtime) -> Result<(Runtime, Runtime)> {
    let narrow = Policy::new().allow("shared.example.test");
    let wide = narrow.clone().allow("private.example.test");
    runtime.agents().set("alice", Permissions::new().network(wide)).await?;
    runtime.agents().set("bob", Permissions::new().network(narrow)).await?;
    Ok((runtime.agent("alice")?, runtime.agent("bob")?))
}

#[tokio::test(start_paused = true)]
async fn a_hand_off_narrows_and_outlasts_a_rewind_and_a_restart() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let (alice, bob) = alice_and_bob(&runtime).await?;
    assert_fails(alice.sandboxes().create("scratch").await, PermissionDenied, "operator");
    let sent = alice.sandboxes().create(TEMPLATE).name("task").await?;
    sent.fs().write("/run/state", "half done").await?;
    let before = sent.checkpoint().await?;

    let grant = sent.hand_off("bob").await?;
    let dropped: Vec<_> = grant.dropped.iter().map(ToString::to_string).collect();
    assert_eq!(dropped, ["reaching private.example.test"]);
    assert_fails(sent.fs().read("/run/state").await, PermissionDenied, "held by bob");
    bob.sandboxes().get("task").await?.rewind(&before).await?;
    runtime.close().await?;

    let runtime = host.open().await?;
    let alice = runtime.agent("alice")?;
    let bob = runtime.agent("bob")?;
    assert_fails(alice.sandboxes().get("task").await, PermissionDenied, "held by bob");
    let received = bob.sandboxes().get("task").await?;
    assert_eq!(read(&received, "/run/state").await?.unwrap(), "half done");
    alice.agents().revoke(grant.id).await?;
    assert_fails(received.fs().read("/run/state").await, PermissionDenied, "was revoked");
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_hand_off_that_cannot_be_stored_leaves_the_sandbox_with_its_sender() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let (alice, bob) = alice_and_bob(&runtime).await?;
    let sandbox = alice.sandboxes().create(TEMPLATE).name("task").await?;
    host.faults.fail_every(Call::WriteState);
    assert_fails(sandbox.hand_off("bob").await, Io, "an injected fault");
    host.faults.stop();

    sandbox.fs().write("/file", "still hers").await?;
    assert_fails(bob.sandboxes().get("task").await, PermissionDenied, "held by alice");
    runtime.close().await
}
