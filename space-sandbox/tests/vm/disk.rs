//! A host's disk that fills up, and the room that goes back to it.

use std::{fs, os::unix::fs::MetadataExt, path::Path, sync::Arc, time::Duration};

use rustix::fs::FallocateFlags;
use space_sandbox::{
    ErrorKind::*,
    EventKind, Events, Reason, Result, Runtime, Sandbox, Size, State, Stdio, Timeline,
    backend::{Directory, Shelf, Storage},
};
use space_testbed::SmallDisk;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::{
    Fixture, UNCACHED, assert_fails, builder,
    catalog::{apply, vm_test},
    event, sh, small_root,
};

struct Host(SmallDisk);

impl Host {
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn free(&self) -> u64 {
        let stat = rustix::fs::statvfs(self.path()).unwrap();
        stat.f_bavail * stat.f_frsize
    }

    /// Takes every last block at once, until the result is dropped.
    fn fill(&self) -> fs::File {
        let file = tempfile::tempfile_in(self.path()).unwrap();
        let mut length = 0;
        while let free @ 1.. = self.free() {
            let part = free.div_ceil(2).next_multiple_of(4096);
            if rustix::fs::fallocate(&file, FallocateFlags::empty(), length, part).is_ok() {
                length += part;
            }
        }
        file
    }
}

async fn small(runtime: &Runtime, timeline: Timeline) -> Result<Sandbox> {
    let create = runtime.sandboxes().create(small_root()).memory(Size::mib(128));
    create.disk(Size::gib(1)).durable(true).timeline(timeline).await
}

/// Writes so many MiB that are not zeros, and syncs.
fn write(path: &str, mib: u32) -> String {
    format!(
        "[ -e /dev/shm/mib ] || head -c 1048576 /dev/urandom > /dev/shm/mib
        for n in $(seq {mib}); do cat /dev/shm/mib; done > {path} && sync"
    )
}

macro_rules! until {
    ($condition:expr) => {
        while !$condition {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
}

/// Waits for the notice of a full disk, and fails if the VM dies instead.
async fn is_paused_for_room(events: &mut Events, sandbox: &Sandbox) -> Result<()> {
    let is_told = |kind| match kind {
        EventKind::Notice { text, .. } if text.contains("disk is full") => Some(true),
        EventKind::Changed { state: State::Failed, .. } => Some(false),
        _ => None,
    };
    assert!(event(events, sandbox, is_told).await?, "{:?}", sandbox.inspect().await?.failure);
    Ok(())
}

async fn writes_through_a_full_disk(host: &Host, runtime: Runtime) -> Result<()> {
    let mut events = runtime.events().await?;
    let writer = small(&runtime, Timeline::off()).await?;
    let idle = small(&runtime, Timeline::off()).await?;
    sh(&idle, "sync").await?;
    let script = "set -e; head -c 1048576 /dev/urandom > /dev/shm/mib; echo begun; n=0
        until [ -e /dev/shm/stop ]; do
            n=$((n + 1)); dd if=/dev/shm/mib of=/$((n % 40)) bs=1M conv=fsync 2> /dev/shm/dd || { cat /dev/shm/dd; exit; }
        done";
    let check = "for n in /[0-9]*; do cmp $n /dev/shm/mib 2>&1; done; echo whole";
    let mut child = writer.shell(format!("{script}; {UNCACHED}; {check}")).spawn().await?;
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next_line().await?.unwrap(), "begun");
    // An idle guest on QEMU or gVisor goes on, unless it happens to write its journal.
    let mut rounds = 0;
    let mut was_spared = runtime.isolation().name == "firecracker";
    while rounds < 2 || !was_spared {
        assert!(rounds < 8, "an idle guest is paused");
        rounds += 1;
        let ballast = host.fill();
        is_paused_for_room(&mut events, &writer).await?;
        let info = writer.inspect().await?;
        assert_eq!((info.state, info.pause_reason.unwrap().kind()), (State::Paused, StorageFull));
        assert_fails(sh(&writer, "true").await, StorageFull, "paused until there is room");
        assert_fails(writer.checkpoint().await, StorageFull, "disk is full");
        was_spared |= idle.state().await? == State::Running;
        drop(ballast);
        until!(writer.state().await? == State::Running);
        until!(idle.state().await? == State::Running);
        tokio::try_join!(sh(&writer, "true"), sh(&idle, "sync"))?;
    }
    sh(&writer, "touch /dev/shm/stop").await?;
    assert_eq!(lines.next_line().await?.unwrap(), "whole");
    writer.checkpoint().await?;
    assert_eq!(writer.inspect().await?.recovery, None);
    tokio::try_join!(writer.remove(), idle.remove())?;
    runtime.close().await
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Root)]
async fn a_full_disk_beneath_a_loop_image_pauses_writers(_: Fixture) -> Result<()> {
    let host = Host(SmallDisk::tmpfs(2)?);
    let home = host.path().join("home");
    let runtime = builder(&home).open().await?;
    assert_eq!(runtime.storage().name, "btrfs");
    writes_through_a_full_disk(&host, runtime).await
}

/// Firecracker would report the failed write to its guest.
#[apply(vm_test!)]
#[also(OnQemu)]
#[needs(Root)]
async fn a_guest_waits_at_a_write_to_a_full_disk(_: Fixture) -> Result<()> {
    let host = Host(SmallDisk::ext4(1)?);
    let home = host.path().join("home");
    let storage = Arc::new(Directory::open(&home.join("storage"))?);
    let runtime = builder(&home).storage(storage).open().await?;
    writes_through_a_full_disk(&host, runtime).await
}

/// On a tmpfs, a page of the guest's memory takes room in its file when it is first touched.
#[apply(vm_test!)]
#[needs(Root, Vm)]
async fn a_guest_whose_memory_fills_a_tmpfs_is_paused(_: Fixture) -> Result<()> {
    let host = Host(SmallDisk::tmpfs(2)?);
    let home = host.path().join("home");
    let storage = Arc::new(Directory::open(&home.join("storage"))?);
    let runtime = builder(&home).storage(storage).open().await?;
    let mut events = runtime.events().await?;
    let create = runtime.sandboxes().create(small_root()).memory(Size::mib(256));
    let sandbox = create.timeline(Timeline::off()).await?;
    // Nothing is left for its journal to write, for which it would be paused anyway.
    let fill = "cd /dev/shm; head -c 1048576 /dev/urandom > mib; sync; echo ready; read go
        for n in $(seq 80); do cp mib $n; cmp mib $n || exit; done; echo whole";
    let mut child = sandbox.shell(fill).stdin(Stdio::piped()).spawn().await?;
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next_line().await?.unwrap(), "ready");
    let ballast = tempfile::tempfile_in(host.path())?;
    let length = host.free() - Size::mib(48).as_bytes();
    rustix::fs::fallocate(&ballast, FallocateFlags::empty(), 0, length).unwrap();
    child.stdin.as_mut().unwrap().write_all(b"\n").await?;
    is_paused_for_room(&mut events, &sandbox).await?;
    drop(ballast);
    assert_eq!(lines.next_line().await?.unwrap(), "whole");
    sandbox.remove().await?;
    runtime.close().await
}

#[apply(vm_test!)]
#[needs(Root, Time)]
async fn history_gives_way_before_a_full_disk_and_room_goes_back(_: Fixture) -> Result<()> {
    let host = Host(SmallDisk::tmpfs(2)?);
    let home = host.path().join("home");
    let empty = host.free();
    let runtime = builder(&home).open().await?;
    let sandbox = small(&runtime, Timeline::default().disk_every(Duration::from_secs(1))).await?;
    for _ in 0..8 {
        let line = format!("{} && cmp -n 1048576 /large /dev/shm/mib", write("/large", 256));
        // It may be paused for a moment, while history goes.
        until!(sh(&sandbox, &line).await.is_ok());
        let written = std::time::SystemTime::now();
        until!(
            sh(&sandbox, "date > /date").await.is_ok()
                && sandbox.timeline().await?.iter().any(|it| it.created() > written)
        );
        until!(sh(&sandbox, "rm -f /large; sync").await.is_ok());
    }
    let notices = sandbox.take_notices().await?;
    assert!(matches!(&notices[..], [it] if it.contains("checkpoints were removed")), "{notices:?}");
    sandbox.remove().await?;
    runtime.templates().prune().await?;
    runtime.close().await?;
    let left = Size::bytes(empty - host.free());
    assert!(left < Size::mib(300), "{} MiB are not given back", left.as_mib());
    Ok(())
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(TimeOnQemu)]
async fn blocks_that_a_guest_frees_go_back_to_the_host(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let runtime = builder(home.path()).open().await?;
    let create = runtime.sandboxes().create(small_root()).memory(Size::mib(128));
    let sandbox = create.disk(Size::gib(2)).timeline(Timeline::off()).await?;
    let image = home.path().join("storage.btrfs");
    let mib = |count| Size::mib(count).as_bytes();
    let taken = async || Result::<_>::Ok(sandbox.usage().await?.disk.as_bytes());
    // The large files are well over the 1 GiB that a loop image holds however little is in it. Small
    // files lie between them, and one is written all the while. It grows by so little that a slow host
    // has the same room to give back as a fast one.
    for n in 0..5 {
        sh(&sandbox, &write(&format!("/large{n}"), 256)).await?;
        sh(&sandbox, &format!("cp /dev/shm/mib /small{n}; sync")).await?;
    }
    let busy =
        "n=0; until [ -e /dev/shm/stop ]; do n=$((n + 1)); seq $n $n >> /log; sync; sleep 1; done";
    let mut busy = sandbox.shell(busy).spawn().await?;
    assert!(taken().await? > mib(1280));
    let full = image.metadata().map(|it| it.blocks() * 512);
    sh(&sandbox, "rm /large*").await?;
    until!(taken().await? < mib(256));
    if let Ok(full) = full {
        until!(image.metadata()?.blocks() * 512 < full - mib(250));
    }
    sh(&sandbox, "touch /dev/shm/stop").await?;
    busy.wait().await?;
    let check = "for n in 0 1 2 3 4; do cmp /small$n /dev/shm/mib || exit; done
        [ -s /log ] && seq $(wc -l < /log) | cmp - /log";
    sh(&sandbox, &format!("{UNCACHED}; {check}")).await?;
    sandbox.remove().await?;
    runtime.close().await?;
    let left = image.metadata().map_or(0, |it| it.blocks() * 512);
    assert!(left < mib(400), "{} MiB are not given back", left >> 20);
    Ok(())
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(TimeOnQemu)]
async fn blocks_that_a_guest_frees_go_back_though_it_never_stops_writing(
    fixture: Fixture,
) -> Result<()> {
    // With a second processor, it writes while the daemon answers.
    let create = fixture.runtime.sandboxes().create(small_root()).cpus(2).memory(Size::mib(128));
    let sandbox = create.disk(Size::gib(1)).timeline(Timeline::off()).await?;
    let taken = async || sandbox.usage().await.map(|it| it.disk);
    let mib = Size::mib;
    sh(&sandbox, &write("/large", 128)).await?;
    // While one of them starts anew, the others write.
    let hammer = "for n in 1 2 3; do until [ -e /dev/shm/stop ]; do
            dd if=/dev/shm/mib of=/hot$n bs=512 oflag=direct conv=notrunc 2> /dev/null || exit
        done & done; wait";
    let mut hammer = sandbox.shell(hammer).spawn().await?;
    sh(&sandbox, "until [ -s /hot3 ]; do sleep 0.1; done").await?;
    assert!(taken().await? > mib(128));
    sh(&sandbox, "rm /large").await?;
    until!(taken().await? < mib(64));
    sh(&sandbox, "touch /dev/shm/stop").await?;
    hammer.wait().await?;
    let check = "for n in 1 2 3; do cmp /hot$n /dev/shm/mib || exit; done";
    sh(&sandbox, &format!("{UNCACHED}; {check}")).await?;
    sandbox.remove().await
}

#[apply(vm_test!)]
#[needs(Time)]
async fn the_budget_takes_the_cache_first_while_a_build_runs(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = Arc::new(Directory::open(&home.path().join("storage"))?);
    let open = || builder(home.path()).storage(storage.clone());
    let build = |runtime: &Runtime, name: &str| {
        runtime.templates().build(name).image(small_root()).memory(Size::mib(128))
    };
    let runtime = open().open().await?;
    build(&runtime, "small").await?;
    let sandbox = runtime.sandboxes().create("small").name("box").await?;
    let undo = sandbox.rewind(&sandbox.checkpoint().await?).await?.unwrap();
    let needed = storage.list(Shelf::Templates).await?;
    build(&runtime, "unused").run(write("/large", 300)).await?;
    runtime.templates().remove("unused").await?;
    let mut unused = storage.list(Shelf::Templates).await?;
    unused.retain(|it| !needed.contains(it));
    runtime.close().await?;
    let budget = Size::bytes(storage.used().await?.as_bytes() + Size::mib(200).as_bytes());

    let runtime = open().disk_budget(budget).open().await?;
    let (started, mut has_started) = tokio::sync::mpsc::unbounded_channel();
    let slow = build(&runtime, "slow").run("echo first > /a").run("echo waiting; sleep 600");
    let slow = tokio::spawn(slow.on_output(move |_| _ = started.send(())).into_future());
    has_started.recv().await.unwrap();
    let mut before = storage.list(Shelf::Templates).await?;
    assert!(before.extract_if(.., |it| unused.contains(it)).count() > 0);
    sh(&runtime.sandboxes().get("box").await?, &write("/large", 220)).await?;
    until!(!storage.list(Shelf::Templates).await?.iter().any(|it| unused.contains(it)));
    runtime.sandboxes().create("small").await?.remove().await?;
    runtime.checkpoints().get(undo.id()).await?;
    let after = storage.list(Shelf::Templates).await?;
    assert!(before.len() > needed.len() && before.iter().all(|it| after.contains(it)));
    slow.abort();
    runtime.close().await
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Vm)]
async fn a_guest_whose_disk_has_failed_is_not_saved(fixture: Fixture) -> Result<()> {
    let create = fixture.runtime.sandboxes().create(&fixture.template);
    let sandbox = create.durable(true).timeline(Timeline::off()).await?;
    let good = sandbox.checkpoint().await?;
    // This is how ext4 is told to behave as after a failure of its device.
    let fail = "import fcntl, glob, os, struct, sys
root = next(it for it in glob.glob('/proc/1/fd/*') if os.path.isdir(it + '/upper'))
sys.stdin.readline()
fcntl.ioctl(os.open(root, os.O_RDONLY), 0x8004587d, struct.pack('I', 2))";
    let mut python =
        sandbox.command("python3").args(["-c", fail]).stdin(Stdio::piped()).spawn().await?;
    sh(&sandbox, "echo synced > /work; sync").await?;
    python.stdin.as_mut().unwrap().write_all(b"\n").await?;
    // The runtime may find out first.
    let _ = python.wait().await;
    until!(sandbox.state().await? == State::Failed);
    let failure = sandbox.inspect().await?.failure.unwrap();
    assert!(failure.message().contains("its disk has failed"), "{failure}");
    let reasons: Vec<_> = sandbox.timeline().await?.iter().map(|it| it.reason()).collect();
    assert_eq!(reasons, [Reason::Asked, Reason::Crash]);
    assert_eq!(sh(&sandbox, "echo more >> /work; cat /work").await?, "synced\nmore");
    assert!(sandbox.inspect().await?.failure.is_none());
    sandbox.remove().await?;
    fixture.runtime.checkpoints().remove(good.id()).await
}
