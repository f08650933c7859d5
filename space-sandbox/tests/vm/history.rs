//! Rewinds, the timeline, and looking into checkpoints.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use space_sandbox::{
    ChangeKind, Checkpoint,
    ErrorKind::*,
    EventKind, Events, Reason, Result, Sandbox, Size, Timeline,
    backend::{Directory, Storage},
};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    event, sh, small_root,
};

async fn next_checkpoint(events: &mut Events, sandbox: &Sandbox) -> Result<Checkpoint> {
    event(events, sandbox, |kind| match kind {
        EventKind::Checkpointed { checkpoint, .. } => Some(checkpoint),
        _ => None,
    })
    .await
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn a_rewind_can_be_undone_and_can_go_to_a_time(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let checkpoints = fixture.runtime.checkpoints();
    let files = sandbox.fs();
    let note = "/dev/shm/note";
    files.write(note, "first").await?;
    let first = sandbox.checkpoint().await?;
    let between = SystemTime::now();
    files.write(note, "second").await?;
    let mut abandoned = sandbox.command("sleep").arg("600").spawn().await?;
    assert_fails(sandbox.rewind(UNIX_EPOCH).await, NotFound, "no checkpoint that old");

    let undo = sandbox.rewind(between).await?.unwrap();
    assert_eq!(files.read(note).await?, b"first");
    assert_fails(abandoned.wait().await, Interrupted, "was rewound");
    assert_fails(abandoned.kill().await, Interrupted, "was rewound");
    assert_eq!((undo.reason(), undo.parent().unwrap().checkpoint), (Reason::Undo, first.id()));
    assert_eq!(sandbox.rewind(&undo).discard().await?, None);
    assert_eq!(files.read(note).await?, b"second");
    assert_eq!(sandbox.timeline().await?, [first.clone(), undo.clone()]);

    let fork = sandbox.fork().from(between).await?;
    checkpoints.remove(first.id()).await?;
    sandbox.remove().await?;
    assert_fails(checkpoints.get(undo.id()).await, NotFound, "no checkpoint");
    fork.suspend().await?;
    assert_eq!(fork.fs().read(note).await?, b"first");
    fork.remove().await
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn the_timeline_saves_what_changes_and_nothing_else(fixture: Fixture) -> Result<()> {
    let mut events = fixture.runtime.events().await?;
    let second = Duration::from_secs(1);
    let (busy, quiet) = tokio::try_join!(fixture.sandbox(), fixture.sandbox())?;
    assert_fails(
        busy.update().timeline(Timeline::default().every(second / 2)).await,
        InvalidInput,
        "once a second",
    );
    let asked = busy.checkpoint().await?;
    busy.shell("while :; do date +%s%N > /clock; sleep 0.2; done").detached(true).spawn().await?;
    quiet.update().timeline(Timeline::default().every(second).disk_every(second)).await?;
    busy.update().timeline(Timeline::default().every(3600 * second).disk_every(second)).await?;
    while next_checkpoint(&mut events, &busy).await?.has_memory() {}
    busy.update().timeline(Timeline::default().every(4 * second).disk_every(second)).await?;
    let mut until_memory = async |count| {
        for _ in 0..count {
            while !next_checkpoint(&mut events, &busy).await?.has_memory() {}
        }
        quiet.timeline().await
    };
    let early = until_memory(2).await?;
    assert!(!early.is_empty());
    // The first checkpoint may need a second, which on gVisor waits for as long as the first's pause demands.
    let later = until_memory(2).await?;
    assert!(later == early || later.len() == 2, "{later:?}");

    busy.update().timeline(Timeline::off()).await?;
    let left = busy.timeline().await?;
    assert!(left.len() == 2 && left[0] == asked && left[1].has_memory(), "{left:?}");
    fixture.runtime.checkpoints().remove(asked.id()).await
}

#[apply(vm_test!)]
#[also(Connected, OnCluster)]
async fn checkpoints_are_read_and_compared(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let checkpoints = fixture.runtime.checkpoints();
    sh(&sandbox, "mkdir /w; cd /w; echo old | tee same edited gone mode").await?;
    let before = sandbox.checkpoint().await?;
    sh(&sandbox, "cd /w; echo new > edited; touch -r same edited; rm gone /etc/issue; chmod 0 mode; mkdir d; touch 'd/a\nb'").await?;
    sandbox.shell("while :; do echo >> /dev/shm/ticks; done").detached(true).spawn().await?;
    sh(&sandbox, "until [ -s /dev/shm/ticks ]; do :; done").await?;
    let after = sandbox.checkpoint().await?;
    sandbox.remove().await?;

    let changes = checkpoints.changes(before.id(), after.id()).await?;
    use ChangeKind::*;
    let expected = [
        ("/etc/issue", Removed),
        ("/w/d", Created),
        ("/w/d/a\nb", Created),
        ("/w/edited", Modified),
        ("/w/gone", Removed),
        ("/w/mode", Modified),
    ];
    assert_eq!(
        Vec::from_iter(changes.iter().map(|it| (it.path.to_str().unwrap(), it.kind))),
        expected
    );
    let files = checkpoints.browse(after.id()).await?;
    let ticks = files.metadata("/dev/shm/ticks").await?.size;
    assert_eq!(files.read("/w/edited").await?, b"new\n");
    assert!(files.list("/usr/bin").await?.len() > 100);
    assert_eq!(files.metadata("/dev/shm/ticks").await?.size, ticks, "the workload runs");
    tokio::try_join!(checkpoints.remove(before.id()), checkpoints.remove(after.id())).map(drop)
}

#[apply(vm_test!)]
async fn the_budget_takes_automatic_checkpoints_first(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = Arc::new(Directory::open(&home.path().join("storage"))?);
    let runtime = builder(home.path()).storage(storage.clone()).open().await?;
    let sandbox =
        runtime.sandboxes().create(small_root()).memory(Size::mib(128)).name("box").await?;
    let asked = sandbox.checkpoint().await?;
    let undo = sandbox.rewind(&asked).await?.unwrap();
    runtime.templates().prune().await?;
    runtime.close().await?;

    let budget = Size::bytes(storage.used().await?.as_bytes() - 1);
    builder(home.path()).storage(storage.clone()).disk_budget(budget).open().await?.close().await?;
    let runtime = builder(home.path()).storage(storage.clone()).open().await?;
    let sandbox = runtime.sandboxes().get("box").await?;
    sandbox.checkpoint().await?;
    assert_fails(runtime.checkpoints().get(undo.id()).await, NotFound, "no checkpoint");
    let refused = loop {
        if let refused @ Err(_) = sandbox.checkpoint().await {
            break refused;
        }
    };
    assert_fails(refused, StorageFull, "over its disk budget");
    sandbox.rewind(&asked).await?;
    assert_eq!(sh(&sandbox, "echo usable").await?, "usable");
    sandbox.remove().await?;
    runtime.close().await
}
