//! A host that is short of memory, with no budget set.

use futures::future::join_all;
use space_sandbox::{ErrorKind::HostFull, Result, Size, State, Timeline};

use crate::{HOUR, Host, MINUTE, TEMPLATE, assert_fails, pass, read, until, until_state};

#[tokio::test(start_paused = true)]
async fn pools_go_first_and_then_only_as_many_idle_sandboxes_as_it_takes() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let create = || runtime.sandboxes().create(TEMPLATE);
    let ephemeral = create().await?;
    let oldest = create().name("oldest").await?;
    oldest.fs().write("/file", "kept").await?;
    pass(HOUR).await;
    let newer = create().name("newer").await?;
    runtime.pools().set(TEMPLATE, 2).await?;
    pass(HOUR).await;
    pass(HOUR).await;
    assert_eq!(host.vms.alive(), 5);

    host.vms.set_free_memory(Size::mib(2048 - 100));
    until(async || Ok(host.vms.alive() == 3)).await?;
    pass(MINUTE / 2).await;
    assert_eq!((host.vms.alive(), oldest.state().await?), (3, State::Running));

    host.vms.set_free_memory(Size::mib(2048 - 50));
    until_state(&oldest, State::Suspended).await?;
    pass(MINUTE / 2).await;
    assert_eq!([ephemeral.state().await?, newer.state().await?], [State::Running; 2]);

    host.vms.set_free_memory(Size::gib(8));
    assert_eq!(read(&oldest, "/file").await?.unwrap(), "kept");
    until(async || Ok(host.vms.alive() == 5)).await?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn forks_and_creates_stop_at_the_floor_and_one_that_waits_gets_what_is_freed() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let create = || runtime.sandboxes().create(TEMPLATE);
    let sandbox = create().await?;
    host.vms.set_free_memory(Size::mib(1024 + 9 * 64));
    let (forks, refused): (Vec<_>, Vec<_>) =
        sandbox.fork().many(1024).await?.into_iter().partition(Result::is_ok);
    assert_eq!(forks.len(), 10);
    refused.into_iter().for_each(|it| assert_fails(it, HostFull, "only 960 MiB of memory free"));

    host.vms.set_free_memory(Size::mib(1024 + 4 * 64));
    let created = join_all((0..50).map(|_| create().into_future())).await;
    assert_eq!(created.iter().flatten().count(), 5);

    let waiting = tokio::spawn(create().wait(2 * HOUR).into_future());
    pass(HOUR).await;
    assert!(!waiting.is_finished());
    host.vms.set_free_memory(Size::gib(8));
    waiting.await.unwrap()?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn only_a_guest_that_grows_is_paused_and_it_goes_on_when_there_is_room() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let steady = runtime.sandboxes().create(TEMPLATE).await?;
    let growing = runtime.sandboxes().create(TEMPLATE).await?;
    host.vms.set_free_memory(Size::mib(550));
    pass(MINUTE).await;
    assert_eq!(growing.state().await?, State::Running);

    host.vms.grow_newest(Size::mib(60));
    until_state(&growing, State::Paused).await?;
    assert_eq!(growing.inspect().await?.pause_reason.unwrap().kind(), HostFull);
    pass(MINUTE).await;
    assert_eq!([steady.state().await?, growing.state().await?], [State::Running, State::Paused]);

    host.vms.set_free_memory(Size::mib(1100));
    until_state(&growing, State::Running).await?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_is_paused_for_memory_can_be_suspended_or_stopped_with_no_loss() -> Result<()>
{
    let host = Host::new()?;
    let runtime = host.open().await?;
    for suspends_first in [true, false] {
        host.vms.set_free_memory(Size::gib(8));
        let sandbox = runtime.sandboxes().create(TEMPLATE).timeline(Timeline::off()).await?;
        sandbox.fs().write("/file", "not synced").await?;
        host.vms.set_free_memory(Size::mib(550));
        pass(MINUTE / 12).await;
        host.vms.grow_newest(Size::mib(60));
        until_state(&sandbox, State::Paused).await?;
        if suspends_first {
            sandbox.suspend().await?;
            assert_eq!((sandbox.state().await?, host.vms.alive()), (State::Suspended, 0));
        }
        sandbox.stop().await?;
        assert_eq!((sandbox.state().await?, host.vms.alive()), (State::Stopped, 0));

        host.vms.set_free_memory(Size::gib(8));
        assert_eq!(read(&sandbox, "/file").await?.unwrap(), "not synced");
        sandbox.remove().await?;
    }
    runtime.close().await
}
