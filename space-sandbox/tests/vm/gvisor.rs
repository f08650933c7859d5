//! What is particular to gVisor: its file server, its whole saves, and its limits.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use space_sandbox::{
    Backend, Capability, ErrorKind::*, EventKind, IsolationLevel, Reason, Result, Runtime, Sandbox,
    Size, Stdio, Timeline,
};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    directory_of, event, files_of, process_of, root, sh, small_root,
};

/// The directory in `/proc` of the file server that belongs to a sentry.
pub(crate) fn file_server_of(sentry: &Path) -> PathBuf {
    let directory = directory_of(sentry).unwrap();
    let has_its_disk = |process: &PathBuf| {
        fs::read_link(process.join("fd/101")).is_ok_and(|disk| disk.parent() == Some(&directory))
    };
    fs::read_dir("/proc").unwrap().flatten().map(|it| it.path()).find(has_its_disk).unwrap()
}

/// Uses removed files in each way, and answers each line with what it finds in them.
const USES_REMOVED_FILES: &str = r#"
import mmap, os, shutil, subprocess, sys, tempfile, threading, time
os.chdir(tempfile.mkdtemp())
file = open('file', 'w+b', 0); file.write(b'a' * 8192); file.seek(3)
shared = mmap.mmap(file.fileno(), 8192)
private = mmap.mmap(file.fileno(), 8192, flags=mmap.MAP_PRIVATE); private[0:1] = b'P'
twin = os.dup(file.fileno())
shutil.copy('/usr/bin/cat', 'cat')
cat = subprocess.Popen(['./cat'], stdin=-1, stdout=-1, bufsize=0)
os.mkfifo('fifo'); fifo = os.open('fifo', os.O_RDWR); os.write(fifo, b'123456')
shutil.rmtree(os.getcwd())
threading.Thread(target=time.sleep, args=[9999], daemon=True).start()
for line in sys.stdin:
    file.read(1); shared[1] += 1; cat.stdin.write(b'hi')
    found = [private[:2], os.pread(twin, 2, 0), cat.stdout.read(2), os.read(fifo, 1)]
    print(os.lseek(twin, 0, 1), *map(bytes.decode, found), flush=True)
"#;

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_process_keeps_its_removed_files_through_a_fork(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let mut command = sandbox.command("python3");
    command.args(["-c", USES_REMOVED_FILES]).user("nobody").stdin(Stdio::piped()).detached(true);
    let id = command.spawn().await?.id();
    let ask = async |sandbox: &Sandbox, asked_before: u64| {
        let mut child = sandbox.attach(id).await?;
        let mut output = child.stdout.take().unwrap();
        output.seek(asked_before * "4 Pa ab hi 1\n".len() as u64);
        child.stdin.as_mut().unwrap().write_all(b"\n").await?;
        Result::<_>::Ok(BufReader::new(output).lines().next_line().await?.unwrap())
    };
    assert_eq!(ask(&sandbox, 0).await?, "4 Pa ab hi 1");
    sandbox.pause().await?;
    let fork = sandbox.fork().await?;
    for sandbox in [&fork, &sandbox] {
        assert_eq!(ask(sandbox, 1).await?, "5 Pa ac hi 2");
    }
    assert_eq!(ask(&fork.fork().await?, 2).await?, "6 Pa ad hi 3");

    // Their new names go with their last user.
    assert_eq!(sh(&sandbox, "ls /.space | wc -l").await?, "2");
    let mut child = sandbox.attach(id).await?;
    child.kill().await?;
    while !sh(&sandbox, "ls /.space").await?.is_empty() {
        sandbox.pause().await?;
    }
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_process_that_cannot_be_moved_is_named_and_the_timeline_saves_the_disk(
    fixture: Fixture,
) -> Result<()> {
    let create = fixture.runtime.sandboxes().create(&fixture.template).durable(true);
    let sandbox = create.timeline(Timeline::off()).await?;
    let script = "import os, select, time; os.mkfifo('/fifo'); polled = select.epoll()
polled.register(os.open('/fifo', os.O_RDWR)); os.unlink('/fifo'); print(flush=True)
while True: open('/work', 'a').write('x'); time.sleep(0.1)";
    let mut child = sandbox.command("python3").args(["-c", script]).spawn().await?;
    BufReader::new(child.stdout.take().unwrap()).lines().next_line().await?;
    assert_fails(sandbox.checkpoint().await, Unsupported, "removed file: python3 (process");

    let mut events = fixture.runtime.events().await?;
    sandbox.update().timeline(Timeline::default().every(Duration::from_secs(1))).await?;
    let saved = |kind| match kind {
        EventKind::Checkpointed { checkpoint, .. } => Some(checkpoint),
        _ => None,
    };
    assert!(!event(&mut events, &sandbox, saved).await?.has_memory());
    child.kill().await?;
    sandbox.checkpoint().await?;
    sandbox.remove().await
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_file_that_was_synced_survives_the_death_of_its_file_server(
    fixture: Fixture,
) -> Result<()> {
    let mut events = fixture.runtime.events().await?;
    let create = fixture.runtime.sandboxes().create(&fixture.template).memory(Size::mib(128));
    let sandbox = create.durable(true).timeline(Timeline::off()).await?;
    // It is larger than all that the sandbox may have of the host's memory.
    sh(&sandbox, "yes | dd of=/tmp/large bs=1M count=800 iflag=fullblock conv=fsync").await?;
    let mut waiting = sandbox.command("sleep").arg("600").spawn().await?;
    let server = file_server_of(&process_of(&sandbox).await?);
    let server =
        Pid::from_raw(server.file_name().unwrap().to_str().unwrap().parse().unwrap()).unwrap();
    kill_process(server, Signal::KILL).unwrap();
    assert_fails(waiting.wait().await, VmFailed, "");
    let recovered = |kind| matches!(kind, EventKind::Recovered { .. }).then_some(());
    event(&mut events, &sandbox, recovered).await?;
    sh(&sandbox, "yes | head -c 800M | cmp - /tmp/large").await?;
    sandbox.remove().await
}

/// Changes the image's files in each way that an overlay records, under the name `$0`.
const CHANGES: &str = r#"set -e; cd /usr/share
    [ -d moved ] && mv moved/git moved/$0 || mv doc moved
    rm -rf perl5; mkdir perl5; echo $0 > perl5/$0; rm -r "$(ls -d moved/lib* | head -1)"
    echo $0 >> /etc/passwd; chown 70000:7 /etc/passwd; ln /etc/passwd /tmp/$0; ln -s $(seq -s/ 40) /$0
    mkdir -p /many; cd /many; seq -f "$0-%060g" 3000 | xargs touch; rm *5
    python3 -c "import os; os.setxattr('/etc/group', 'user.$0', b'v' * 500)"
    dd if=/bin/bash of=/sparse bs=4k seek=${#0}00000 conv=notrunc 2> /dev/null; fallocate -l 1M /room-$0"#;

const LISTING: &str = r#"cd /; list() { find etc/passwd etc/group usr/share tmp many sparse room-* "$@"; }
    { list ! -type d -printf '%p %y %m %U %G %s %T@ %l\n'; list -type d -printf '%p %m %U\n'; } | sort
    md5sum etc/passwd; tail -c 9000000 sparse | md5sum; python3 -c "import os; print(sorted(os.listxattr('etc/group')))""#;

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn files_move_between_gvisor_and_a_vm(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let mut saved: Option<(String, String)> = None;
    let turns = [Backend::Gvisor, Backend::Qemu, Backend::Gvisor, Backend::Qemu];
    for (turn, backend) in turns.into_iter().enumerate() {
        let runtime = builder(home.path()).backend(backend).open().await?;
        let sandbox = match &saved {
            None => runtime.sandboxes().create(root()).memory(Size::mib(256)).await?,
            Some((checkpoint, listing)) => {
                assert_fails(
                    runtime.sandboxes().create(checkpoint).await,
                    Incompatible,
                    "cold_boot",
                );
                let create = runtime.sandboxes().create(checkpoint).cold_boot();
                let sandbox = create.disk(Size::gib(4 + turn as u64)).await?;
                let found = sh(&sandbox, LISTING).await?;
                let difference =
                    found.lines().zip(listing.lines()).find(|(found, saved)| found != saved);
                assert!(found == *listing, "on {backend}: {difference:?}");
                sandbox
            }
        };
        if turn < 3 {
            let changes =
                if turn == 2 { &CHANGES.replace("moved/git", "moved/qemu1") } else { CHANGES };
            let output = sandbox.shell(changes).arg(format!("{backend}{turn}")).output().await?;
            assert!(output.status.success(), "{output:?}");
            let listing = sh(&sandbox, LISTING).await?;
            assert!(listing.contains(&format!("user.{backend}{turn}")), "{listing}");
            saved = Some((sandbox.checkpoint().await?.id().to_string(), listing));
        }
        runtime.close().await?;
    }
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_checkpoint_stores_only_the_pages_that_are_new(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    fs::create_dir(home.path().join("storage"))?;
    let storage = space_store::open(home.path())?;
    let runtime = builder(home.path()).storage(storage.clone()).open().await?;
    let sandbox = runtime.sandboxes().create(small_root()).await?;
    sh(&sandbox, "cd /dev/shm; for n in 1 2 3 4; do head -c 25000000 /dev/urandom > $n; done")
        .await?;
    let first = sandbox.checkpoint().await?;
    // That moves all later pages to other offsets.
    let sums =
        sh(&sandbox, "cd /dev/shm; rm 1; head -c 2000000 /dev/urandom > 5; md5sum *").await?;
    let second = sandbox.checkpoint().await?;
    runtime.checkpoints().remove(first.id()).await?;

    let files = fs::read_dir(files_of(&*storage, second.id()).await?)?;
    let files = files.flatten().filter(|it| it.file_name() != "disk");
    let mut sizes = Vec::from_iter(files.map(|it| it.metadata().unwrap().blocks() * 512));
    sizes.sort();
    let (shared, own) = sizes.split_last().unwrap();
    assert!(*shared > 100_000_000 && own.iter().sum::<u64>() < 10_000_000, "{sizes:?}");
    sandbox.rewind(&second).discard().await?;
    assert_eq!(sh(&sandbox, "cd /dev/shm; md5sum *").await?, sums);
    runtime.close().await
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn the_timeline_stops_a_sandbox_for_a_hundredth_of_its_time(fixture: Fixture) -> Result<()> {
    let mut events = fixture.runtime.events().await?;
    let timeline = Timeline::off().every(Duration::from_secs(1));
    let create = fixture.runtime.sandboxes().create(&fixture.template).durable(true);
    let sandbox = create.timeline(timeline).await?;
    let _busy = sandbox.command("sleep").arg("900").keep_awake(true).spawn().await?;
    let saved = |kind| match kind {
        EventKind::Checkpointed { checkpoint, .. } => Some(checkpoint),
        _ => None,
    };
    let first = event(&mut events, &sandbox, saved).await?;
    let second = event(&mut events, &sandbox, saved).await?;
    assert_eq!([first.reason(), second.reason()], [Reason::Timeline; 2]);
    assert!(second.created() >= first.created() + 99 * first.pause(), "{first:?} {second:?}");
    sandbox.remove().await
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_guest_that_keeps_more_than_its_memory_is_ended(fixture: Fixture) -> Result<()> {
    let create = fixture.runtime.sandboxes().create(&fixture.template);
    let sandbox = create.memory(Size::mib(128)).await?;
    // It stops the daemon, which would otherwise kill it.
    let script = "import ctypes, os, time
for thread in os.listdir('/proc/1/task'): ctypes.CDLL(None).ptrace(16, int(thread), 0, 0)
held = b'x' * (300 << 20); time.sleep(600)";
    let outcome = sandbox.command("python3").args(["-c", script]).status().await;
    assert_fails(outcome, VmFailed, "more than its 128 MiB of memory");
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_connection_that_a_fork_has_lost_is_reset(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    // The gateway waits for the rest of that request.
    let script = "import socket
server = socket.create_connection(('example.test', 80)); server.send(b'GET /'); print(flush=True)
try: server.recv(1)
except ConnectionResetError: exit(7)";
    let mut child = sandbox.command("python3").args(["-c", script]).spawn().await?;
    BufReader::new(child.stdout.take().unwrap()).lines().next_line().await?;
    let fork = sandbox.fork().await?;
    assert_eq!(fork.attach(child.id()).await?.wait().await?.code(), Some(7));
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_new_home_takes_gvisor_and_an_old_one_keeps_qemu(_: Fixture) -> Result<()> {
    let [new, old, particular] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let opened = async |builder: space_sandbox::RuntimeBuilder| {
        let runtime = builder.setup().await?.open().await?;
        let isolation = runtime.isolation().clone();
        runtime.close().await.map(|()| isolation)
    };
    let auto = |home: &tempfile::TempDir| Runtime::builder().home(home.path());
    let on_qemu = opened(auto(&old).backend(Backend::Qemu)).await?;
    if on_qemu.level == IsolationLevel::Hardware {
        assert_eq!(opened(auto(&new)).await?.level, IsolationLevel::Hardware);
        return Ok(());
    }
    assert_eq!(opened(auto(&old)).await?, on_qemu);
    assert_eq!(opened(auto(&new)).await?.level, IsolationLevel::UserKernel);
    let containers = [Capability::Containers];
    assert_eq!(opened(auto(&particular).require_capabilities(&containers)).await?, on_qemu);
    let refused = opened(auto(&new).require_capabilities(&containers)).await;
    assert_fails(
        refused,
        Unsupported,
        "cannot run containers inside a sandbox; use the backend fire",
    );
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn nothing_is_lost_or_missed_through_a_hard_link(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let in_turn = "echo a > x; ln x y; echo b >> x; echo c >> y; chmod 600 x; cat y; stat -c %a y";
    assert_eq!(sh(&sandbox, in_turn).await?, "a\nb\nc\n600");
    let at_once = "exec 3>> x 4>> y; echo d >&3; echo e >&4 || echo refused; exec 4>&-; cat y";
    assert_eq!(sh(&sandbox, at_once).await?, "refused\na\nb\nc\nd");
    let read = "exec 3< y; echo f >> x; cat y 2>&1 > /dev/null; exec 3<&-; tail -1 y";
    assert_eq!(sh(&sandbox, read).await?, "cat: y: Stale file handle\nf");
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_fork_has_the_epoll_registrations_that_its_original_has(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let script = "import os, select, sys
polled = select.epoll()
pipes = [os.pipe() for _ in range(3)]
for end, other in pipes: os.write(other, b'x'); polled.register(end, select.EPOLLIN | select.EPOLLET)
polled.poll(); polled.unregister(pipes[1][0]); print(flush=True); sys.stdin.read()
os.write(pipes[0][1], b'x'); ready = dict(polled.poll())
exit(10 * (pipes[0][0] in ready) + (pipes[1][0] in ready))";
    let mut command = sandbox.command("python3");
    let mut child =
        command.args(["-c", script]).stdin(Stdio::piped()).detached(true).spawn().await?;
    BufReader::new(child.stdout.take().unwrap()).lines().next_line().await?;
    let fork = sandbox.fork().await?;
    let mut twin = fork.attach(child.id()).await?;
    twin.stdin.take().unwrap().shutdown().await?;
    assert_eq!(twin.wait().await?.code(), Some(10));
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_removed_file_gives_up_its_room(fixture: Fixture) -> Result<()> {
    let create = fixture.runtime.sandboxes().create(&fixture.template);
    let sandbox = create.disk(Size::mib(64)).await?;
    // Unlike `rm`, this does not look at a file before it removes it.
    let script = "import os
os.mkdir('/w'); os.chdir('/w'); data = b'x' * (35 << 20)
for name in 'abc':
    with open(name, 'wb') as file: file.write(data)
    os.unlink(name)
while os.statvfs('/').f_bfree < (35 << 20) / 4096: pass";
    let output = sandbox.command("python3").args(["-c", script]).output().await?;
    assert!(output.status.success(), "{output:?}");
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_symbolic_link_takes_the_group_of_a_shared_directory(fixture: Fixture) -> Result<()> {
    let script = "mkdir /own /shared; chgrp 7 /own /shared; chmod g+s /shared
        ln -s x /own/link; ln -s x /shared/link; stat -c %g /own/link /shared/link";
    assert_eq!(sh(&fixture.sandbox().await?, script).await?, "0\n7");
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn a_removed_directory_leads_nowhere_and_a_name_fools_nothing(
    fixture: Fixture,
) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let script = "mkdir /gone; cd /gone; exec 3> '/log (deleted)'; rmdir /gone; echo; read line
        echo kept >&3; ! touch ../lost && ! touch lost";
    let mut child = sandbox.shell(script).stdin(Stdio::piped()).spawn().await?;
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    output.next_line().await?;
    let fork = sandbox.fork().await?;
    child.stdin.as_mut().unwrap().write_all(b"\n").await?;
    assert!(child.wait().await?.success());
    assert_eq!(sh(&sandbox, "cat '/log (deleted)'").await?, "kept");
    assert_eq!(fork.processes().await?.len(), 1);
    Ok(())
}

#[apply(vm_test!)]
#[needs(Gvisor)]
async fn no_checkpoint_takes_a_lock_from_under_another_process(fixture: Fixture) -> Result<()> {
    let script = "import fcntl, os, sys, time
file = open('/lock', 'w'); os.unlink('/lock'); os.fork() or time.sleep(600)
getattr(fcntl, sys.argv[1])(file, fcntl.LOCK_EX); print(flush=True); time.sleep(600)";
    for lock in ["flock", "lockf"] {
        let sandbox = fixture.sandbox().await?;
        let mut child = sandbox.command("python3").args(["-c", script, lock]).spawn().await?;
        BufReader::new(child.stdout.take().unwrap()).lines().next_line().await?.unwrap();
        assert_fails(sandbox.checkpoint().await, Unsupported, "locked");
    }
    Ok(())
}
