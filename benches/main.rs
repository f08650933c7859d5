//! Measures SPACE on real, confined VMs, in a new home. docs/performance.md has the method.

mod ageing;
mod bare;
mod cluster;
mod density;
mod fleet;
mod gateway;
mod gvisor;
mod holder;
mod images;
mod layers;
mod lifecycle;
mod loaded;
mod moving;
mod pause;
mod peer;
mod plot;
mod pool;
mod profile;
mod raw;
mod replay;
mod samples;
mod search;
mod server;
mod submit;
mod table;
mod transfer;

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use space_sandbox::{
    Backend, Capability, IsolationLevel, Runtime, Sandbox, Size, Template,
    backend::{Shelf, Storage, Volume},
};

const TRUE: &[&str] = &["true"];
const PYTHON: &[&str] = &["python3", "-c", "1"];

#[derive(Parser)]
struct Arguments {
    /// A root filesystem with Python, as a tar archive
    #[arg(long, env = "SPACE_TEST_ROOT")]
    root: PathBuf,
    /// An OCI layout that has the same under the tag `python`
    #[arg(long, env = "SPACE_TEST_OCI")]
    layout: PathBuf,
    /// One with Python and GCC, and the source of zstd's library in /source
    #[arg(long, env = "SPACE_BENCH_COMPILER_ROOT")]
    compiler_root: Option<PathBuf>,
    /// microsandbox's program
    #[arg(long)]
    msb: Option<PathBuf>,
    /// Most parts compare with a bare VMM, so `auto` takes QEMU where there is no KVM
    #[arg(long, env = "SPACE_TEST_BACKEND", default_value_t)]
    backend: Backend,
    #[arg(long, default_value = "512M")]
    memory: Size,
    /// What a loaded guest holds. It has twice as much memory
    #[arg(long, default_value = "1G")]
    held: Size,
    /// How many times each operation is timed. Claims are twice as many
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// The seconds from one claim to the next
    #[arg(long, default_value_t = 1)]
    interval: u16,
    /// The seconds for which many clients use the server
    #[arg(long, default_value_t = 60)]
    load: u16,
    /// The size of the file that is moved
    #[arg(long, default_value = "2G")]
    file: Size,
    /// The repository whose last commits are replayed, four for each sample
    #[arg(long, default_value = ".")]
    history: PathBuf,
    /// Where to draw the times of `pool` and `lifecycle`, as SVG
    #[arg(long)]
    plot: Option<PathBuf>,
    /// Which benchmarks to run
    #[arg(default_values = ["density", "pool", "lifecycle", "loaded", "search", "pause", "fleet", "peer"])]
    parts: Vec<Part>,
}

/// Those up to `Peer` share one table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Part {
    // The first, because Btrfs frees what others have removed only later.
    Density,
    Pool,
    Lifecycle,
    Loaded,
    Search,
    Pause,
    Fleet,
    Peer,
    Ageing,
    Layers,
    Transfer,
    Gateway,
    Images,
    Replay,
    Submit,
    Server,
    Moving,
    Cluster,
    Gvisor,
}

struct Bench {
    home: PathBuf,
    backend: Backend,
    runtime: Runtime,
    storage: Arc<dyn Storage>,
    template: Template,
    held: Size,
    samples: u32,
    plot: plot::Plot,
}

impl Bench {
    /// The bytes in use on the storage's filesystem, once all is written.
    fn disk_used(&self) -> Result<u64> {
        let path = self.storage.path(&Volume::new(Shelf::Scratch, "any")?).with_file_name(".");
        rustix::fs::syncfs(std::fs::File::open(&path)?)?;
        let stat = rustix::fs::statvfs(&path)?;
        Ok((stat.f_blocks - stat.f_bfree) * stat.f_frsize)
    }

    async fn create(&self) -> Result<Sandbox> {
        Ok(self.runtime.sandboxes().create(&self.template).await?)
    }

    /// The command of each sample. Python gets a tenth as many.
    fn commands(&self) -> impl Iterator<Item = &'static [&'static str]> {
        let times = |argv, count: u32| std::iter::repeat_n(argv, count as usize);
        times(TRUE, self.samples).chain(times(PYTHON, self.samples.div_ceil(10)))
    }
}

/// Runs `argv`, and says how long it is from `start` to its result.
async fn result(sandbox: &Sandbox, argv: &[&str], start: Instant) -> Result<Duration> {
    ensure!(sandbox.command(argv[0]).args(&argv[1..]).output().await?.status.success());
    Ok(start.elapsed())
}

/// The output of a line that must succeed.
async fn shell(sandbox: &Sandbox, line: &str) -> Result<String> {
    let output = sandbox.shell(line).output().await?;
    ensure!(output.status.success(), "{line}: {output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments {
        root,
        layout,
        compiler_root,
        msb,
        backend,
        memory,
        held,
        samples,
        interval,
        load,
        file,
        history,
        plot: drawing,
        mut parts,
    } = Arguments::parse();
    let home = tempfile::tempdir()?;
    let storage = space_store::open(home.path())?;
    let builder = Runtime::builder().home(home.path()).backend(backend).storage(storage.clone());
    let needs = if backend == Backend::Auto { &[Capability::LinuxKernel][..] } else { &[] };
    let builder = builder.require_capabilities(needs);
    let runtime = builder.pool_budget(Size::gib(1024)).setup().await?.open().await?;
    let image = format!("tar:{}", root.display());
    let template = runtime.templates().build("bench").image(&image).memory(memory).await?;
    println!("{}, {}, {memory}, {samples} samples\n", runtime.isolation(), runtime.storage().name);

    let msb = msb.filter(|_| runtime.isolation().level == IsolationLevel::Hardware);
    let home = home.path().into();
    let plot = Default::default();
    let bench = Bench { home, backend, runtime, storage, template, held, samples, plot };
    parts.sort();
    if parts.first().is_some_and(|part| *part <= Part::Peer) {
        table::heading();
    }
    for part in parts {
        if part > Part::Peer {
            println!();
        }
        match (part, msb.clone()) {
            (Part::Pool, _) => pool::run(&bench, Duration::from_secs(interval.into())).await?,
            (Part::Lifecycle, _) => lifecycle::run(&bench).await?,
            (Part::Loaded, _) => loaded::run(&bench).await?,
            (Part::Search, _) => search::run(&bench).await?,
            (Part::Pause, _) => pause::run(&bench).await?,
            (Part::Density, _) => density::run(&bench).await?,
            (Part::Fleet, _) => fleet::run(&bench, &image).await?,
            (Part::Peer, None) => println!("\nmicrosandbox was not run: it needs KVM, and --lab."),
            (Part::Peer, Some(msb)) => {
                let layout = layout.canonicalize()?;
                let rounds = samples.div_ceil(5);
                let contest = peer::Contest { msb, layout, memory, held, rounds, steps: samples };
                let scratch = tempfile::tempdir()?;
                let run = || contest.run(scratch.path());
                std::thread::scope(|scope| scope.spawn(run).join()).expect("no panic")?;
            }
            (Part::Ageing, _) => ageing::run(&bench).await?,
            (Part::Layers, _) => layers::run(&bench, &image).await?,
            (Part::Transfer, _) => transfer::run(&bench, file).await?,
            (Part::Gateway, _) => gateway::run(&bench, file).await?,
            (Part::Replay, _) => replay::run(&history, 4 * samples).await?,
            (Part::Submit, _) => submit::run(&bench).await?,
            (Part::Server, _) => server::run(&bench, Duration::from_secs(load.into())).await?,
            (Part::Moving, _) => moving::run(&bench, &image).await?,
            (Part::Cluster, _) => cluster::run(&bench, &image).await?,
            (Part::Gvisor, _) => {
                let root = compiler_root.as_ref().context("gvisor needs --compiler-root")?;
                gvisor::run(root, memory, samples).await?;
            }
            (Part::Images, _) => images::run(&bench, &root).await?,
        }
    }
    if let Some(path) = drawing {
        bench.plot.draw(&format!("{}, {memory}", bench.runtime.isolation()), &path)?;
    }
    Ok(bench.runtime.close().await?)
}
