//! Names, states, namespaces and idleness.

use std::time::Duration;

use space_sandbox::{
    ErrorKind::*, EventKind, Events, Idle, Quota, Result, Sandbox, Size, State, Stdio, Timeline,
};

use crate::{
    Adder, Fixture, assert_fails,
    catalog::{apply, vm_test},
    event, process_of, sh,
};

async fn next_state(events: &mut Events, sandbox: &Sandbox) -> Result<State> {
    event(events, sandbox, |kind| match kind {
        EventKind::Changed { state, .. } => Some(state),
        _ => None,
    })
    .await
}

#[apply(vm_test!)]
#[also(Connected, OnCluster)]
async fn a_name_makes_a_sandbox_durable_and_a_key_makes_it_once(fixture: Fixture) -> Result<()> {
    let sandboxes = fixture.tenant().await?.sandboxes();
    let create =
        || sandboxes.create("debian").name("analyst").label("team", "a b/c").label("x", "");
    let (one, two) =
        tokio::try_join!(create().idempotency_key("k"), create().idempotency_key("k"))?;
    let id = one.id();
    assert_eq!((two.id(), two.name()), (id, Some("analyst")));
    assert_fails(create().idempotency_key("k").env("A", "b").await, Conflict, "another request");
    assert_fails(create().await, AlreadyExists, "named analyst");
    assert_fails(create().name("../x").await, InvalidInput, "not a name");
    assert_fails(create().name(id.to_string()).await, InvalidInput, "is an id");
    drop((one, two));

    let sandbox = sandboxes.get("analyst").await?;
    sandbox.update().label("stage", "2").remove_label("x").await?;
    let fork = sandbox.fork().name("copy").many(1).await?.remove(0)?;
    let listed = sandboxes.list().await?;
    assert_eq!(
        Vec::from_iter(listed.iter().map(|it| (it.name.as_deref(), it.durable))),
        [(Some("analyst"), true), (Some("copy-1"), true)]
    );
    assert_eq!(
        listed[1].labels,
        [("stage", "2"), ("team", "a b/c")].map(|(k, v)| (k.into(), v.into())).into()
    );
    assert_eq!(listed[0].timeline, sandbox.inspect().await?.timeline);
    // A control plane does not know its nodes' storage.
    assert_eq!(listed[0].timeline, Timeline::default());
    assert_eq!(listed[1].origin.unwrap().sandbox, id);

    sandbox.remove().await?;
    assert_fails(sandboxes.get(id).await, NotFound, "no sandbox");
    assert_fails(sandbox.fs().exists("/").await, NotFound, "no sandbox");
    // The fork has no checkpoint of its own yet, and so stands on one of the sandbox that is gone.
    crate::signal_vmm(&fork, rustix::process::Signal::KILL).await?;
    while fork.inspect().await?.recovery.is_none() {
        tokio::task::yield_now().await;
    }
    assert_eq!(sh(&fork, "echo whole").await?, "whole");
    fork.update().lifetime(Duration::ZERO).await?;
    while fork.state().await? != State::Removed {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn a_suspended_sandbox_wakes_on_use_with_its_processes(fixture: Fixture) -> Result<()> {
    let mut events = fixture.runtime.events().await?;
    let sandbox = fixture.sandbox().await?;
    let mut adder = Adder::start(&sandbox).await?;
    let process = process_of(&sandbox).await?;
    assert_eq!(adder.add(&sandbox, 40).await?, 40);
    let mut waiting = sandbox.attach(adder.0).await?;
    sandbox.suspend().await?;
    assert_fails(waiting.wait().await, Interrupted, "was suspended");
    sandbox.pause().await?;
    assert!(!process.exists() && sandbox.state().await? == State::Suspended);
    assert_eq!(sandbox.usage().await?.memory, Size::bytes(0));

    let fork = sandbox.fork().await?;
    assert_eq!(
        (Adder(adder.0, adder.1).add(&fork, 1).await?, sandbox.state().await?),
        (41, State::Suspended)
    );
    assert_eq!(adder.add(&sandbox, 2).await?, 42);
    sandbox.remove().await?;
    let mut states = Vec::new();
    while states.last() != Some(&State::Removed) {
        states.push(next_state(&mut events, &sandbox).await?);
    }
    assert_eq!(
        states,
        [State::Running, State::Suspended, State::Starting, State::Running, State::Removed]
    );
    Ok(())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn a_stopped_sandbox_keeps_its_disk_and_can_be_resized(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    sh(&sandbox, "echo disk > /kept; echo memory > /dev/shm/lost").await?;
    let resize = || sandbox.update().memory(Size::mib(160)).disk(Size::gib(8));
    assert_fails(resize().await, Conflict, "stop it first");
    sandbox.stop().await?;
    assert_eq!(sandbox.state().await?, State::Stopped);
    assert_fails(resize().disk(Size::gib(1)).await, InvalidInput, "cannot shrink");
    resize().await?;
    assert_eq!(
        sh(&sandbox, "cat /kept; ls /dev/shm; df -B2G --output=size / | tail -1 | tr -d ' '")
            .await?,
        "disk\n4"
    );
    assert_eq!(sandbox.inspect().await?.resources.memory(), Size::mib(160));
    sandbox.remove().await
}

#[apply(vm_test!)]
#[also(Connected, OnCluster)]
async fn a_namespace_sees_only_its_own_and_keeps_to_its_quota(fixture: Fixture) -> Result<()> {
    let ours = fixture.tenant().await?;
    let theirs = fixture.runtime.namespace("stranger")?;
    let quota = Quota::default().sandboxes(2).memory(Size::mib(256)).checkpoints(1);
    ours.set_quota(quota).await?;
    assert_eq!((ours.quota().await?, theirs.quota().await?), (quota, Quota::default()));
    // No VM is booted to find that out.
    let large = ours.sandboxes().create("debian").memory(Size::gib(200));
    assert_fails(large.await, QuotaExceeded, "memory: 200 GiB");
    let large = ours.templates().build("large").image("debian").memory(Size::gib(200)).run("false");
    assert_fails(large.await, QuotaExceeded, "memory: 200 GiB");
    let mut heard = ours.events().await?;
    let mut overheard = theirs.events().await?;
    let create = || ours.sandboxes().create("debian").into_future();
    let (first, refused) = match tokio::join!(create(), create()) {
        (Ok(first), refused) | (refused, Ok(first)) => (first, refused),
        failed => panic!("{failed:?}"),
    };
    assert_fails(refused, QuotaExceeded, "memory: 512 MiB would be over the quota of 256 MiB");
    next_state(&mut heard, &first).await?;
    let checkpoint = first.checkpoint().await?;
    assert_fails(first.checkpoint().await, QuotaExceeded, "checkpoints: 2");
    first.suspend().await?;
    let second = create().await?;
    assert_fails(first.resume().await, QuotaExceeded, "memory");
    second.suspend().await?;
    assert_fails(first.fork().await, QuotaExceeded, "sandboxes: 3");

    assert_fails(theirs.sandboxes().get(first.id()).await, NotFound, "no sandbox");
    assert_fails(theirs.sandboxes().create(&checkpoint).await, NotFound, "no checkpoint");
    assert_fails(theirs.sandboxes().create("debian").await, NotFound, "no template");
    theirs.checkpoints().remove(checkpoint.id()).await?;
    assert!(ours.sandboxes().list().await?.iter().any(|it| it.id == first.id()));
    assert!(
        theirs.sandboxes().list().await?.is_empty()
            && theirs.checkpoints().list().await?.is_empty()
    );
    assert!(futures::FutureExt::now_or_never(futures::StreamExt::next(&mut overheard)).is_none());
    tokio::try_join!(first.remove(), second.remove())?;
    assert_eq!(ours.checkpoints().list().await?, std::slice::from_ref(&checkpoint));
    ours.checkpoints().remove(checkpoint.id()).await
}

#[apply(vm_test!)]
#[also(Connected, OnCluster)]
async fn an_idle_sandbox_is_paused_then_suspended_then_removed(fixture: Fixture) -> Result<()> {
    let mut events = fixture.runtime.events().await?;
    let seconds = Duration::from_secs;
    let (idler, waiter, marked) =
        tokio::try_join!(fixture.sandbox(), fixture.sandbox(), fixture.sandbox())?;
    let mut waiting = waiter.command("cat").stdin(Stdio::piped()).spawn().await?;
    marked.command("sleep").arg("900").detached(true).keep_awake(true).spawn().await?;
    let idle = Idle::default().pause_after(seconds(1)).suspend_after(seconds(4));
    for sandbox in [&waiter, &marked, &idler] {
        sandbox.update().idle(idle).await?;
    }
    for _ in 0..2 {
        while next_state(&mut events, &idler).await? != State::Paused {}
        assert_eq!(next_state(&mut events, &idler).await?, State::Suspended);
        assert_eq!(sh(&idler, "echo awake").await?, "awake");
    }
    assert_eq!([waiter.state().await?, marked.state().await?], [State::Running; 2]);
    waiting.wait().await?;
    drop(waiting);
    waiter.update().idle(idle.remove_after(seconds(5))).await?;
    while next_state(&mut events, &waiter).await? != State::Removed {}
    Ok(())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster)]
async fn a_hook_reseeds_a_warm_process(fixture: Fixture) -> Result<()> {
    let program = "
import os, random
for name in ['ask', 'told']: os.mkfifo('/' + name)
while True:
    if open('/ask').read().strip() == 'seed': random.seed()
    open('/told', 'w').write(str(random.random()))
";
    let build = fixture.runtime.templates().build("warm").image("debian").env("PROGRAM", program);
    let warm = build.start("python3 -c \"$PROGRAM\"").ready("test -p /told");
    let warm = warm.after_restore("if [ -e /fail ]; then echo broken; exit 3; fi; [ -e /skip ] || { echo seed > /ask; cat /told; }").await?;
    let sandbox = fixture.runtime.sandboxes().create(&warm).await?;
    let draws_alike = async || {
        let mut forks = sandbox.fork().many(2).await?;
        let draw = async |fork: Result<Sandbox>| sh(&fork?, "echo > /ask; cat /told").await;
        Result::<_>::Ok(draw(forks.remove(0)).await? == draw(forks.remove(0)).await?)
    };
    assert!(!draws_alike().await?);
    sh(&sandbox, "touch /skip").await?;
    assert!(draws_alike().await?);
    sh(&sandbox, "touch /fail").await?;
    assert_fails(
        sandbox.fork().await,
        CommandFailed,
        "after-restore hook failed (exit status: 3)\nbroken",
    );
    sandbox.suspend().await?;
    assert_eq!(sh(&sandbox, "echo it wakes").await?, "it wakes");
    Ok(())
}
