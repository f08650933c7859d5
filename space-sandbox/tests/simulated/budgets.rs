use space_sandbox::{
    ErrorKind::{HostFull, NotFound, StorageFull},
    Result, Size, State,
};

use crate::{
    HOUR, Host, MINUTE, TEMPLATE, assert_fails,
    backend::{Call, FaultyStorage},
    pass, read, until_state, write_and_sync,
};

const TWO_SANDBOXES: Size = Size::mib(256);

#[tokio::test(start_paused = true)]
async fn a_create_waits_for_the_memory_that_a_suspend_frees() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open_with(host.builder().memory_budget(TWO_SANDBOXES)).await?;
    let create = || runtime.sandboxes().create(TEMPLATE);
    let first = create().name("first").await?;
    let _second = create().await?;
    assert_fails(create().await, HostFull, "memory budget of 256 MiB");
    assert_fails(create().wait(MINUTE).await, HostFull, "memory budget of 256 MiB");

    let third = tokio::spawn(create().wait(2 * HOUR).into_future());
    pass(HOUR).await;
    assert!(!third.is_finished());
    first.suspend().await?;
    let third = third.await.unwrap()?;
    assert_fails(first.resume().await, HostFull, "memory budget");
    third.remove().await?;
    first.resume().await?;
    assert_eq!(host.vms.alive(), 2);
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_start_that_fails_gives_its_memory_back() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open_with(host.builder().memory_budget(TWO_SANDBOXES)).await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    sandbox.suspend().await?;
    host.faults.fail_every(Call::StartVm);
    sandbox.resume().await.unwrap_err();
    runtime.sandboxes().create(TEMPLATE).await.unwrap_err();
    host.faults.stop();
    let _first = runtime.sandboxes().create(TEMPLATE).await?;
    let _second = runtime.sandboxes().create(TEMPLATE).await?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn the_disk_budget_takes_automatic_checkpoints_and_then_refuses() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open_with(host.builder().disk_budget(Size::mib(4))).await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    write_and_sync(&sandbox, "/file", "first").await?;
    let mut asked = vec![sandbox.checkpoint().await?];
    let automatic = sandbox.rewind(&asked[0]).await?.unwrap();
    runtime.checkpoints().get(automatic.id()).await?;

    let refused = loop {
        assert!(asked.len() < 10, "the budget is not enforced");
        pass(MINUTE).await;
        match sandbox.checkpoint().await {
            Ok(checkpoint) => asked.push(checkpoint),
            refused => break refused,
        }
    };
    assert_fails(refused, StorageFull, "over its disk budget");
    assert_fails(runtime.checkpoints().get(automatic.id()).await, NotFound, "no checkpoint");
    for checkpoint in &asked {
        runtime.checkpoints().get(checkpoint.id()).await?;
    }
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_full_disk_pauses_only_the_guests_that_write_until_there_is_room() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let writer = runtime.sandboxes().create(TEMPLATE).name("writer").await?;
    let reader = runtime.sandboxes().create(TEMPLATE).name("reader").await?;
    pass(MINUTE).await;

    *host.storage.free.lock().unwrap() = Size::mib(512);
    write_and_sync(&writer, "/file", "kept").await?;
    until_state(&writer, State::Paused).await?;
    assert_eq!(writer.inspect().await?.pause_reason.unwrap().kind(), StorageFull);
    assert_eq!(reader.state().await?, State::Running);

    *host.storage.free.lock().unwrap() = FaultyStorage::CAPACITY;
    until_state(&writer, State::Running).await?;
    assert_eq!(read(&writer, "/file").await?.unwrap(), "kept");
    runtime.close().await
}
