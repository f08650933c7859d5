use std::time::Duration;

use space_sandbox::{ErrorKind, Idle, Result, State, Timeline};

use crate::{HOUR, Host, MINUTE, TEMPLATE, assert_fails, pass, read, until, write_and_sync};

#[tokio::test(start_paused = true)]
async fn a_suspend_keeps_memory_and_a_stop_keeps_the_disk() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    sandbox.fs().write("/run/state", "in memory").await?;
    sandbox.fs().write("/file", "never synced").await?;

    sandbox.suspend().await?;
    assert_eq!((sandbox.state().await?, host.vms.alive()), (State::Suspended, 0));
    assert_eq!(read(&sandbox, "/run/state").await?.unwrap(), "in memory");

    sandbox.fs().write("/file", "nor was this").await?;
    sandbox.stop().await?;
    assert_eq!((sandbox.state().await?, host.vms.alive()), (State::Stopped, 0));
    assert_eq!(read(&sandbox, "/file").await?.unwrap(), "nor was this");
    assert_eq!(read(&sandbox, "/run/state").await?, None);
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn forks_and_rewinds_start_from_the_same_state_and_then_differ() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    sandbox.fs().write("/run/state", "first").await?;
    let first = sandbox.checkpoint().await?;
    let fork = sandbox.fork().await?;
    sandbox.fs().write("/run/state", "second").await?;
    assert_eq!(read(&fork, "/run/state").await?.unwrap(), "first");

    let undo = sandbox.rewind(&first).await?.unwrap();
    assert_eq!(read(&sandbox, "/run/state").await?.unwrap(), "first");
    sandbox.rewind(&undo).await?;
    assert_eq!(read(&sandbox, "/run/state").await?.unwrap(), "second");
    assert_eq!(host.vms.alive(), 2);
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn an_idle_sandbox_goes_through_each_stage_and_use_starts_the_count_again() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let idle = Idle::default().pause_after(HOUR).suspend_after(3 * HOUR).remove_after(48 * HOUR);
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").idle(idle).await?;
    for _ in 0..3 {
        pass(50 * MINUTE).await;
        assert_eq!(sandbox.state().await?, State::Running);
        read(&sandbox, "/file").await?;
    }
    pass(MINUTE).await;
    for (span, state) in
        [(HOUR, State::Paused), (2 * HOUR, State::Suspended), (44 * HOUR, State::Suspended)]
    {
        pass(span).await;
        assert_eq!(sandbox.state().await?, state, "after {span:?} more");
    }
    pass(2 * HOUR).await;
    until(async || Ok(runtime.sandboxes().list().await?.is_empty())).await?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_lifetime_runs_out_while_no_runtime_is_open() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    runtime.sandboxes().create(TEMPLATE).name("short").lifetime(HOUR).await?;
    runtime.sandboxes().create(TEMPLATE).name("long").lifetime(3 * HOUR).await?;
    runtime.close().await?;

    pass(2 * HOUR).await;
    let runtime = host.open().await?;
    until(async || Ok(runtime.sandboxes().list().await?.len() == 1)).await?;
    runtime.sandboxes().get("long").await?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn the_timeline_reaches_back_a_week_and_is_thinned() -> Result<()> {
    const STEP: Duration = Duration::from_secs(2 * 3600);
    const STEPS: usize = 10 * 12;
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    assert_eq!(sandbox.inspect().await?.timeline, Timeline::default());
    let mut times = Vec::new();
    for step in 0..STEPS {
        write_and_sync(&sandbox, "/step", &step.to_string()).await?;
        pass(STEP).await;
        times.push(space_core::now());
    }
    let kept = sandbox.timeline().await?;
    assert!((7..STEPS / 2).contains(&kept.len()), "{} checkpoints", kept.len());
    assert!(kept.iter().all(|it| it.created() > times[12]), "the first day has gone");

    let a_week_ago = STEPS - 1 - 7 * 12;
    sandbox.rewind(times[a_week_ago]).await?;
    let step: usize = read(&sandbox, "/step").await?.unwrap().parse().unwrap();
    assert!((a_week_ago - 12..=a_week_ago).contains(&step), "step {step}");
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_hangs_times_out_and_can_be_removed() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    host.vms.hang_all();
    assert_fails(sandbox.fs().read("/file").await, ErrorKind::TimedOut, "has not answered");
    assert_eq!(host.vms.alive(), 1);
    sandbox.remove().await?;
    assert_eq!(host.vms.alive(), 0);
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_write_during_a_rewind_is_in_the_new_state_or_in_the_undo_checkpoint() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("a").await?;
    let before = sandbox.checkpoint().await?;
    sandbox.fs().write("/first", "acknowledged").await?;
    let mut written = vec!["/first".to_owned()];
    let mut rewind = sandbox.rewind(&before).into_future();
    let write = async {
        for path in (0..).map(|number| format!("/{number}")) {
            if sandbox.fs().write(&path, "acknowledged").await.is_ok() {
                written.push(path);
            }
        }
    };
    let undo = tokio::select! {
        undo = &mut rewind => undo?.unwrap(),
        () = write => unreachable!(),
    };
    let old = runtime.sandboxes().create(&undo).await?;
    for path in written {
        assert!(read(&sandbox, &path).await?.or(read(&old, &path).await?).is_some(), "{path}");
    }

    host.faults.fail_every(crate::backend::Call::StartVm);
    sandbox.rewind(&before).await.unwrap_err();
    assert_eq!(sandbox.state().await?, State::Running);
    host.faults.stop();
    runtime.close().await
}
