//! Runtimes and VMs that end, and what goes on after them.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use rustix::process::Signal;
use space_sandbox::{
    ErrorKind::*,
    EventKind, RecoverFrom, Result, Size, State, Timeline,
    backend::{Directory, Document, Shelf, Sqlite, StateStore, Storage},
};
use tokio::sync::Notify;

use crate::{
    Adder, Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    event, files_of, is_vm, memory_files, process_of, sh, signal_vmm, small_root, until,
};

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn a_sandbox_goes_on_from_its_disk_or_by_choice_from_its_memory(
    fixture: Fixture,
) -> Result<()> {
    let mut events = fixture.runtime.events().await?;
    let create = fixture.runtime.sandboxes().create(&fixture.template);
    let sandbox = create.durable(true).timeline(Timeline::off()).await?;
    let mut crash = async || {
        let mut waiting = sandbox.command("sleep").arg("600").spawn().await?;
        signal_vmm(&sandbox, Signal::KILL).await?;
        assert_fails(waiting.wait().await, VmFailed, "SIGKILL");
        let recovered = |kind| match kind {
            EventKind::Recovered { recovery, .. } => Some(recovery),
            _ => None,
        };
        let recovery = event(&mut events, &sandbox, recovered).await?;
        assert!(recovery.cause.contains("SIGKILL"), "{recovery}");
        assert_eq!(sandbox.take_notices().await?, [recovery.to_string()]);
        assert!(sandbox.take_notices().await?.is_empty());
        assert_eq!(sandbox.inspect().await?.recovery.as_ref(), Some(&recovery));
        Result::<_>::Ok(recovery)
    };
    let mut adder = Adder::start(&sandbox).await?;
    adder.add(&sandbox, 40).await?;
    let latest = sandbox.checkpoint().await?;
    sh(&sandbox, "echo later > /later; sync").await?;
    let recovery = crash().await?;
    assert_eq!(sh(&sandbox, "cat /later").await?, "later");
    assert!(recovery.processes_lost && !recovery.files_lost && recovery.disk.is_some());
    assert_eq!((recovery.checkpoint, recovery.memory), (recovery.disk, Some(latest.id())));

    sandbox.rewind(&latest).discard().await?;
    sandbox.update().recover_from(RecoverFrom::Memory).await?;
    sh(&sandbox, "echo again > /later; sync").await?;
    let recovery = crash().await?;
    assert_eq!(adder.add(&sandbox, 2).await?, 42);
    assert_eq!(
        (recovery.checkpoint, recovery.time - recovery.lost),
        (Some(latest.id()), latest.created())
    );
    assert!(recovery.files_lost && !recovery.processes_lost);
    assert!(!sandbox.fs().exists("/later").await?);
    let disk = fixture.runtime.checkpoints().browse(recovery.disk.unwrap()).await?;
    assert_eq!(disk.read("/later").await?, b"again\n");

    // With no write since the checkpoint there is nothing to choose between.
    sandbox.update().recover_from(RecoverFrom::Disk).await?;
    sandbox.pause().await?;
    let paused = sandbox.checkpoint().await?;
    signal_vmm(&sandbox, Signal::KILL).await?;
    while sandbox.take_notices().await?.is_empty() {}
    let recovery = sandbox.inspect().await?.recovery.unwrap();
    assert!(!recovery.files_lost && recovery.checkpoint == Some(paused.id()), "{recovery}");
    assert_eq!(adder.add(&sandbox, 1).await?, 43);
    sandbox.remove().await?;
    fixture.runtime.checkpoints().remove(paused.id()).await?;
    fixture.runtime.checkpoints().remove(latest.id()).await
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn an_ephemeral_sandbox_that_died_keeps_its_disk(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let start = sandbox.checkpoint().await?;
    let crash = async |text: &str| {
        sh(&sandbox, &format!("echo {text} > /work; sync")).await?;
        signal_vmm(&sandbox, Signal::KILL).await?;
        while sandbox.state().await? != State::Failed {}
        Result::<_>::Ok(())
    };
    crash("one").await?;
    sandbox.resume().await?;
    assert_eq!(sh(&sandbox, "cat /work").await?, "one");
    crash("two").await?;
    let undo = sandbox.rewind(&start).await?.unwrap();
    assert!(sandbox.rewind(&undo).discard().report().await?.processes_lost);
    assert_eq!(sh(&sandbox, "cat /work").await?, "two");
    fixture.runtime.checkpoints().remove(start.id()).await
}

#[apply(vm_test!)]
#[also(InLab)]
async fn the_next_runtime_adopts_what_was_detached(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let runtime = builder(home.path()).open().await?;
    let running =
        runtime.sandboxes().create(small_root()).memory(Size::mib(128)).name("running").await?;
    let mut adder = Adder::start(&running).await?;
    adder.add(&running, 1).await?;
    let paused = running.fork().name("paused").await?;
    let ephemeral = running.fork().await?;
    paused.pause().await?;
    let attached = running.command("sleep").arg("600").kill_on_drop(true).spawn().await?;
    let processes =
        [process_of(&running).await?, process_of(&paused).await?, process_of(&ephemeral).await?];
    let next = builder(home.path()).wait(Duration::from_secs(600)).open();
    let (runtime, ()) = tokio::try_join!(next, runtime.detach())?;
    assert_eq!(processes.each_ref().map(|it| it.exists()), [true, true, false]);
    assert_fails(running.resume().await, Interrupted, "closed");

    let running = runtime.sandboxes().get("running").await?;
    let paused = runtime.sandboxes().get("paused").await?;
    assert_eq!(adder.add(&running, 2).await?, 3);
    assert_eq!(running.attach(attached.id()).await?.try_wait()?, None);
    paused.pause().await?;
    assert_eq!([process_of(&running).await?, process_of(&paused).await?], processes[..2]);
    // Memory that changed under the runtime before must be in a checkpoint that this one takes.
    runtime.close().await?;
    until(|| processes.iter().all(|it| fs::read_link(it.join("cwd")).is_err())).await;

    let runtime = builder(home.path()).open().await?;
    assert_eq!(
        Vec::from_iter(runtime.sandboxes().list().await?.iter().map(|it| it.state)),
        [State::Suspended; 2]
    );
    let running = runtime.sandboxes().get("running").await?;
    let console = if is_vm() { "/dev/console" } else { "/proc/1/fd/2" };
    let chatter = format!("while echo on the console; do :; done > {console}");
    running.shell(chatter).detached(true).spawn().await?;
    let vmm = process_of(&running).await?;
    runtime.detach().await?;
    let writes = || -> u64 {
        let counts = fs::read_to_string(vmm.join("io")).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("syscw: ")?.parse().ok()).unwrap()
    };
    let before = writes();
    until(|| writes() > before + 1000 || fs::read_link(vmm.join("cwd")).is_err()).await;

    let runtime = builder(home.path()).open().await?;
    let running = runtime.sandboxes().get("running").await?;
    assert_eq!((adder.add(&running, 4).await?, running.inspect().await?.recovery), (7, None));
    running.remove().await?;
    runtime.close().await
}

/// A real store that hangs in the write of a sandbox, before or after it has taken effect.
#[derive(Debug)]
struct Hanging {
    real: Sqlite,
    stores: bool,
    hangs: Notify,
}

#[async_trait::async_trait]
impl StateStore for Hanging {
    async fn write(&self, document: Document) -> Result<()> {
        if document.kind != "sandbox" {
            return self.real.write(document).await;
        } else if self.stores {
            self.real.write(document).await?;
        }
        self.hangs.notify_one();
        std::future::pending().await
    }

    async fn remove(&self, document: Document) -> Result<()> {
        self.real.remove(document).await
    }

    async fn list(&self, kind: &str) -> Result<Vec<Document>> {
        self.real.list(kind).await
    }
}

/// The end of its async runtime stands for a crash: no task goes on, and each descriptor is closed.
#[apply(vm_test!)]
#[also(InLab)]
async fn a_crash_in_a_write_keeps_the_new_vm_or_nothing(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = Arc::new(Directory::open(&home.path().join("storage"))?);
    let builder = || builder(home.path()).storage(storage.clone());
    for stores in [false, true] {
        let real = Sqlite::open(&home.path().join("state.sqlite"))?;
        let state = Arc::new(Hanging { real, stores, hangs: Notify::new() });
        let open = builder().state(state.clone()).open();
        let crash = async move {
            let sandboxes = open.await?.sandboxes();
            let create = sandboxes.create(small_root()).memory(Size::mib(128)).name("new");
            tokio::select! {
                created = create.into_future() => panic!("the write has ended: {created:?}"),
                () = state.hangs.notified() => Result::<_>::Ok(()),
            }
        };
        let crash = || tokio::runtime::Runtime::new()?.block_on(crash);
        tokio::task::spawn_blocking(crash).await.unwrap()?;
        let [volume] = &storage.list(Shelf::Scratch).await?[..] else { panic!("one VM was made") };
        let note = fs::read(storage.path(volume).join("process.json"))?;
        let note: serde_json::Value = serde_json::from_slice(&note).unwrap();
        let is_alive = || fs::read_link(format!("/proc/{}/cwd", note["process"]["pid"])).is_ok();

        let runtime = builder().open().await?;
        assert_eq!(is_alive(), stores);
        if stores {
            let sandbox = runtime.sandboxes().get("new").await?;
            assert_eq!(sh(&sandbox, "echo alive").await?, "alive");
            assert_eq!(sandbox.inspect().await?.recovery, None);
            sandbox.remove().await?;
        }
        assert!(runtime.sandboxes().list().await?.is_empty());
        runtime.close().await?;
        assert_eq!(storage.list(Shelf::Scratch).await?, []);
    }
    Ok(())
}

/// Only one release of each VMM is at hand. The file of Firecracker or gVisor is changed, and a checkpoint of
/// QEMU's is made to name an older one.
#[apply(vm_test!)]
#[also(InLab)]
async fn a_suspended_sandbox_survives_a_vmm_upgrade(fixture: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let name = fixture.runtime.isolation().name.replace("gvisor", "runsc");
    let tools = home.path().join("tools");
    let storage = Arc::new(Directory::open(&home.path().join("storage"))?);
    fs::create_dir(&tools)?;
    for tool in ["kernel", "runsc"] {
        let installed = Path::new(&std::env::var("SPACE_TOOLS").unwrap()).join(tool);
        std::os::unix::fs::symlink(installed, tools.join(tool))?;
    }
    let open = || builder(home.path()).tools(&tools).storage(storage.clone()).open();
    let runtime = open().await?;
    let sandbox =
        runtime.sandboxes().create(small_root()).memory(Size::mib(128)).name("old").await?;
    let mut adder = Adder::start(&sandbox).await?;
    let old = runtime.isolation().clone();
    adder.add(&sandbox, 40).await?;
    let program = fs::read(process_of(&sandbox).await?.join("exe"))?;
    sandbox.suspend().await?;
    let manifest =
        files_of(&*storage, sandbox.timeline().await?[0].id()).await?.join("manifest.json");
    runtime.close().await?;

    if name != "qemu" {
        // A file that this process has had open for writing may be busy when it is run.
        let mut install = std::process::Command::new("sh");
        let install = install
            .args(["-c", "rm -f $0; cat > $0; echo newer >> $0; chmod +x $0", &name])
            .current_dir(&tools);
        let mut install = install.stdin(std::process::Stdio::piped()).spawn()?;
        install.stdin.as_mut().unwrap().write_all(&program)?;
        assert!(install.wait()?.success());
    } else {
        let text =
            fs::read_to_string(&manifest)?.replace(&format!("\"{}\"", old.version), "\"8.2.0\"");
        fs::write(&manifest, text.replace("\n  \"checksum", "\n  \"unchecked"))?;
    }
    let runtime = open().await?;
    runtime.templates().prune().await?;
    let sandbox = runtime.sandboxes().get("old").await?;
    assert_ne!(sandbox.timeline().await?[0].isolation(), runtime.isolation());
    assert_eq!(adder.add(&sandbox, 2).await?, 42);
    assert!(fs::read(process_of(&sandbox).await?.join("exe"))? == program);
    sandbox.remove().await?;
    runtime.close().await
}

#[apply(vm_test!)]
#[also(InLab)]
async fn a_damaged_sandbox_can_be_rewound_and_removed(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = Arc::new(Directory::open(&home.path().join("storage"))?);
    let runtime = builder(home.path()).storage(storage.clone()).open().await?;
    let sandbox =
        runtime.sandboxes().create(small_root()).memory(Size::mib(128)).name("box").await?;
    let earlier = sandbox.checkpoint().await?;
    let damage = async |file: fn(&Path) -> PathBuf| {
        sandbox.suspend().await?;
        let head = files_of(&*storage, sandbox.inspect().await?.latest.unwrap().checkpoint).await?;
        let file = file(&head);
        // Other checkpoints may have a hard link to the file.
        fs::remove_file(&file)?;
        Result::<_>::Ok(fs::File::create(file)?.set_len(100)?)
    };
    damage(|head| memory_files(head).remove(0)).await?;
    assert_fails(sh(&sandbox, "true").await, Corrupt, "\" has the wrong size");
    assert_eq!(sandbox.rewind(&earlier).await?, None);
    assert_eq!(sh(&sandbox, "echo whole").await?, "whole");
    damage(|head| head.join("manifest.json")).await?;
    assert_fails(sandbox.resume().await, Corrupt, "manifest.json is damaged");
    sandbox.remove().await?;

    let hung = runtime.sandboxes().create(&earlier).name("hung").await?;
    let process = process_of(&hung).await?;
    signal_vmm(&hung, Signal::STOP).await?;
    runtime.detach().await?;
    let runtime = builder(home.path()).storage(storage.clone()).open().await?;
    runtime.sandboxes().get("hung").await?.remove().await?;
    assert!(fs::read_link(process.join("cwd")).is_err());
    assert_eq!(
        (storage.list(Shelf::Scratch).await?, storage.list(Shelf::Checkpoints).await?.len()),
        (vec![], 1)
    );
    runtime.close().await
}

/// Tokio retires a blocking thread after it has been idle, by default for ten seconds.
#[apply(vm_test!)]
async fn vms_outlive_the_threads_that_started_them(fixture: Fixture) -> Result<()> {
    let threads = Arc::new(AtomicUsize::new(0));
    let started = threads.clone();
    let stopped = threads.clone();
    let mut tokio = tokio::runtime::Builder::new_current_thread();
    tokio.enable_all().thread_keep_alive(Duration::from_millis(1));
    let ever = Arc::new(AtomicUsize::new(0));
    let counts = [started, ever.clone()];
    tokio.on_thread_start(move || {
        counts.iter().for_each(|it| _ = it.fetch_add(1, Ordering::SeqCst))
    });
    tokio.on_thread_stop(move || _ = stopped.fetch_sub(1, Ordering::SeqCst));
    let test = async move {
        let sandbox = fixture.sandbox().await?;
        assert!(ever.load(Ordering::SeqCst) > 0, "no thread has started");
        until(|| threads.load(Ordering::SeqCst) == 0).await;
        assert_eq!(sh(&sandbox, "echo alive").await?, "alive");
        sandbox.remove().await
    };
    space_core::blocking(move || tokio.build()?.block_on(test)).await
}
