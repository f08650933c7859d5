use space_sandbox::{RecoverFrom, Result, Sandbox, State};

use crate::{Host, TEMPLATE, read, until, until_state, write_and_sync};

/// Kills its VM, and waits until the runtime has dealt with that.
async fn crash(host: &Host, sandbox: &Sandbox) -> Result<()> {
    let last_recovery =
        async || Result::<_>::Ok(sandbox.inspect().await?.recovery.map(|it| it.time));
    let before = last_recovery().await?;
    host.vms.kill_all();
    until(async || Ok(last_recovery().await? != before)).await
}

#[tokio::test(start_paused = true)]
async fn a_crash_keeps_what_was_synced_and_tells_the_next_caller_once() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    sandbox.fs().write("/run/state", "in memory").await?;
    let with_memory = sandbox.checkpoint().await?;
    write_and_sync(&sandbox, "/synced", "kept").await?;

    crash(&host, &sandbox).await?;
    assert_eq!(read(&sandbox, "/synced").await?.unwrap(), "kept");
    assert_eq!(read(&sandbox, "/run/state").await?, None);
    let recovery = sandbox.inspect().await?.recovery.unwrap();
    assert!(recovery.processes_lost && !recovery.files_lost);
    assert_eq!(recovery.memory, Some(with_memory.id()));
    assert_eq!(sandbox.take_notices().await?.len(), 1);
    assert!(sandbox.take_notices().await?.is_empty());
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn going_back_to_memory_keeps_the_newer_disk_as_a_checkpoint() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let create = runtime.sandboxes().create(TEMPLATE).name("box");
    let sandbox = create.recover_from(RecoverFrom::Memory).await?;
    sandbox.fs().write("/run/state", "in memory").await?;
    sandbox.checkpoint().await?;
    write_and_sync(&sandbox, "/synced", "newer").await?;

    crash(&host, &sandbox).await?;
    assert_eq!(read(&sandbox, "/run/state").await?.unwrap(), "in memory");
    let recovery = sandbox.inspect().await?.recovery.unwrap();
    assert!(recovery.files_lost && !recovery.processes_lost);
    sandbox.rewind(recovery.disk.unwrap()).await?;
    assert_eq!(read(&sandbox, "/synced").await?.unwrap(), "newer");
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn after_three_crashes_in_a_minute_a_sandbox_stays_down_until_it_is_used() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    write_and_sync(&sandbox, "/synced", "kept").await?;
    for _ in 0..2 {
        crash(&host, &sandbox).await?;
        until_state(&sandbox, State::Running).await?;
    }
    crash(&host, &sandbox).await?;
    crate::pass(crate::HOUR).await;
    assert_eq!(host.vms.alive(), 0);
    assert_eq!(read(&sandbox, "/synced").await?.unwrap(), "kept");
    runtime.close().await
}

/// A guest whose file server is killed can report that before the runtime sees the death.
#[tokio::test(start_paused = true)]
async fn a_sync_that_fails_keeps_a_sandbox_down_unless_its_vm_was_dying() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    host.vms.lose_newest_disk();
    let death = async {
        crate::pass(std::time::Duration::from_millis(100)).await;
        host.vms.kill_all();
    };
    let error = tokio::join!(sandbox.checkpoint().into_future(), death).0.unwrap_err();
    assert!(error.message().contains("was killed"), "{error}");
    until(async || Ok(host.vms.started() > 1 && host.vms.alive() == 1)).await?;
    until_state(&sandbox, State::Running).await?;

    host.vms.lose_newest_disk();
    let error = sandbox.checkpoint().await.unwrap_err();
    assert!(error.message().contains("its disk has failed"), "{error}");
    until_state(&sandbox, State::Failed).await?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn the_next_runtime_adopts_a_detached_vm_or_recovers_its_disk() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    sandbox.fs().write("/run/state", "in memory").await?;
    runtime.detach().await?;
    let started = host.vms.started();

    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().get("box").await?;
    assert_eq!(read(&sandbox, "/run/state").await?.unwrap(), "in memory");
    assert_eq!(host.vms.started(), started);
    write_and_sync(&sandbox, "/synced", "kept").await?;
    runtime.detach().await?;

    host.vms.kill_all();
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().get("box").await?;
    assert_eq!(read(&sandbox, "/synced").await?.unwrap(), "kept");
    assert!(sandbox.take_notices().await?[0].contains("was gone"));
    runtime.close().await
}
