//! gVisor beside the host, bare `runsc` and QEMU, all on one root that has a C compiler.

mod bare;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use space_sandbox::{Backend, Runtime, Sandbox, Size, Template};

use self::bare::Bare;
use crate::{
    PYTHON, TRUE, result,
    samples::percentiles,
    table::{self, Row},
};

const PYTHON_LOOP: &[&str] = &["python3", "-c", "n = 0\nfor i in range(5_000_000): n += i * i"];
const COMPILE: &[&str] = &[
    "sh",
    "-ec",
    "cd /tmp; for file in /source/*/*.c; do gcc -c -DZSTD_NO_INLINE $file; done; ar rc all.a *.o; rm all.a *.o",
];
const HOLD: &[&str] = &["sh", "-c", "head -c 200M /dev/urandom > /dev/shm/held"];

struct Ours {
    runtime: Runtime,
    template: Template,
    _home: tempfile::TempDir,
}

impl Ours {
    async fn open(backend: Backend, root: &Path, memory: Size) -> Result<Self> {
        let home = tempfile::tempdir()?;
        let runtime = Runtime::builder().home(home.path()).backend(backend).open().await?;
        let build = runtime.templates().build("compiler").image(format!("tar:{}", root.display()));
        let template = build.memory(memory).await?;
        println!("{}, {}", runtime.isolation(), runtime.storage().name);
        Ok(Self { runtime, template, _home: home })
    }

    async fn create(&self) -> Result<Sandbox> {
        Ok(self.runtime.sandboxes().create(&self.template).await?)
    }

    /// From the claim of a member that is ready to the result of Python.
    async fn claims(&self, count: u32) -> Result<Row> {
        let pools = self.runtime.pools();
        pools.set(&self.template, 1).await?;
        let mut row = Row::default();
        for _ in 0..count {
            while pools.list().await?.iter().any(|pool| pool.ready == 0) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            let start = Instant::now();
            let sandbox = self.create().await?;
            row.plain.push(result(&sandbox, PYTHON, start).await?);
            sandbox.remove().await?;
        }
        pools.remove(self.template.name()).await?;
        Ok(row)
    }
}

pub(crate) async fn run(root: &Path, memory: Size, samples: u32) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "bare runsc restores only for root");
    let gvisor = Ours::open(Backend::Gvisor, root, memory).await?;
    let qemu = Ours::open(Backend::Qemu, root, memory).await?;
    let sandbox = gvisor.create().await?;
    let bare = Bare::new(root, &sandbox).await?;
    println!();
    table::heading();

    let emulated = qemu.create().await?;
    for (name, argv) in [("A Python loop", PYTHON_LOOP), ("Compiling zstd", COMPILE)] {
        let container = bare.boot().await?;
        let [mut on_host, mut on_bare, mut on_gvisor, mut on_qemu]: [Row; 4] = Default::default();
        for _ in 0..samples.div_ceil(20) {
            on_host.plain.push(bare.on_host(argv).await?);
            on_bare.plain.push(container.result(argv, Instant::now()).await?);
            on_gvisor.plain.push(result(&sandbox, argv, Instant::now()).await?);
            on_qemu.plain.push(result(&emulated, argv, Instant::now()).await?);
        }
        container.remove().await?;
        on_host.print(&format!("{name}: the host"));
        on_bare.print_over(&format!("{name}: bare runsc"), &on_host, "the host");
        on_gvisor.print_over(&format!("{name}: gVisor"), &on_host, "the host");
        on_qemu.print_over(&format!("{name}: QEMU"), &on_gvisor, "gVisor");
    }
    tokio::try_join!(sandbox.remove(), emulated.remove())?;

    let on_qemu = qemu.claims(samples.div_ceil(5)).await?;
    on_qemu.print("From a pool to Python's result: QEMU");
    let on_gvisor = gvisor.claims(samples.div_ceil(5)).await?;
    on_gvisor.print_over("From a pool to Python's result: gVisor", &on_qemu, "QEMU");
    qemu.runtime.close().await?;

    create(&gvisor, &bare, samples.div_ceil(5)).await?;
    fork_and_rewind(&gvisor, &bare, TRUE, "Empty", samples.div_ceil(5)).await?;
    fork_and_rewind(&gvisor, &bare, HOLD, "With 200 MiB", samples.div_ceil(10)).await?;
    Ok(gvisor.runtime.close().await?)
}

/// The floor is the quicker of a cold start and a restore.
async fn create(ours: &Ours, bare: &Bare, count: u32) -> Result<()> {
    let original = bare.boot().await?;
    let saved = original.save().await?;
    original.remove().await?;
    let [mut booted, mut restored, mut created]: [Row; 3] = Default::default();
    for _ in 0..count {
        let start = Instant::now();
        let container = bare.boot().await?;
        booted.plain.push(container.result(TRUE, start).await?);
        container.remove().await?;
        let start = Instant::now();
        let container = bare.restore(saved.path()).await?;
        restored.plain.push(container.result(TRUE, start).await?);
        container.remove().await?;
        let start = Instant::now();
        let sandbox = ours.create().await?;
        created.plain.push(result(&sandbox, TRUE, start).await?);
        sandbox.remove().await?;
    }
    booted.print("Bare runsc: start");
    restored.print("Bare runsc: restore");
    let is_boot_quicker = percentiles(&booted.plain)[0] < percentiles(&restored.plain)[0];
    let floor = if is_boot_quicker { &booted } else { &restored };
    created.print_over("Create, with no pool", floor, "the quicker");
    Ok(())
}

async fn fork_and_rewind(
    ours: &Ours,
    bare: &Bare,
    load: &[&str],
    name: &str,
    count: u32,
) -> Result<()> {
    let sandbox = ours.create().await?;
    let original = bare.boot().await?;
    result(&sandbox, load, Instant::now()).await?;
    original.result(load, Instant::now()).await?;
    let checkpoint = sandbox.checkpoint().await?;
    let first = original.save().await?;
    let [mut bare_fork, mut bare_rewind, mut fork, mut rewind, mut pause]: [Row; 5] =
        Default::default();
    for _ in 0..count {
        let start = Instant::now();
        let saved = original.save().await?;
        let copy = bare.restore(saved.path()).await?;
        bare_fork.plain.push(copy.result(TRUE, start).await?);
        copy.remove().await?;
        let start = Instant::now();
        let copy = bare.restore(first.path()).await?;
        bare_rewind.plain.push(copy.result(TRUE, start).await?);
        copy.remove().await?;

        let start = Instant::now();
        let copy = sandbox.fork().await?;
        fork.plain.push(result(&copy, TRUE, start).await?);
        copy.remove().await?;
        let next = sandbox.checkpoint().await?;
        pause.plain.push(next.pause());
        ours.runtime.checkpoints().remove(next.id()).await?;
        let start = Instant::now();
        sandbox.rewind(&checkpoint).discard().await?;
        rewind.plain.push(result(&sandbox, TRUE, start).await?);
    }
    bare_fork.print(&format!("{name}: bare runsc saves and restores"));
    fork.print_over(&format!("{name}: fork"), &bare_fork, "that");
    bare_rewind.print(&format!("{name}: bare runsc restores"));
    rewind.print_over(&format!("{name}: rewind, discarding the present"), &bare_rewind, "that");
    pause.print(&format!("{name}: the pause of a checkpoint"));
    original.remove().await?;
    Ok(sandbox.remove().await?)
}
