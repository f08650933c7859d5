//! Tests on real VMs. `cargo xtask test` prepares what they need, and names it in the environment:
//! `SPACE_TOOLS` has a guest kernel, and `SPACE_TEST_ROOT` is the Debian root.
//!
//! [`catalog`] says how a test is declared.
#![allow(clippy::unwrap_used)]

mod agents;
mod browser;
mod catalog;
mod cluster;
mod disk;
mod durable;
mod faults;
mod formats;
mod generations;
mod gvisor;
mod history;
mod images;
mod layers;
mod lifecycle;
mod memory;
mod moving;
mod network;
mod pools;
mod pressure;
mod recovery;
mod remote;
mod roles;
mod secrets;
mod served;
mod services;
mod templates;
mod walls;
mod web;
mod workspaces;

use std::{env, path::PathBuf, sync::Arc, time::Duration};

use futures::StreamExt;
use libtest_mimic::{Arguments, Trial};
use rustix::process::{Pid, Signal, kill_process};
use space_sandbox::{
    Backend, CheckpointId, ErrorKind, EventKind, Events, Result, Runtime, RuntimeBuilder, Sandbox,
    Size, Template,
    backend::{Isolation, Shelf, Storage},
};
use space_testbed::SmallDisk;
use tokio::sync::OnceCell;

use crate::catalog::{Test, Way};

/// Only a test that hangs takes this long.
const LIMIT: Duration = Duration::from_secs(900);

/// Has a guest read its files from the disk again. gVisor keeps only those that are mapped.
const UNCACHED: &str =
    "sync; [ ! -e /proc/sys/vm/drop_caches ] || echo 3 > /proc/sys/vm/drop_caches";

/// One runtime and one booted template, for every test that does not need its own.
#[derive(Clone)]
struct Fixture {
    runtime: Runtime,
    template: Template,
    storage: Arc<dyn Storage>,
    url: String,
    home: PathBuf,
    routes: Arc<web::Routes>,
}

impl Fixture {
    async fn new(home: &std::path::Path) -> Result<Self> {
        let storage = space_store::open(home)?;
        let runtime = builder(home).storage(storage.clone()).open().await?;
        let template =
            runtime.templates().build("debian").image(root()).memory(Size::mib(256)).await?;
        println!("on {} and {}", runtime.isolation(), runtime.storage().name);
        Ok(Self {
            url: remote::serve(space_server::Api::new(&runtime)?, home)?,
            runtime,
            template,
            storage,
            home: home.into(),
            routes: Arc::default(),
        })
    }

    /// One whose home is on ext4, with the storage that a user with no root gets there.
    async fn without_reflinks() -> Result<(Self, SmallDisk)> {
        let disk = SmallDisk::ext4(4)?;
        std::fs::create_dir(disk.path().join("storage"))?;
        Ok((Self::new(disk.path()).await?, disk))
    }

    async fn connected(self) -> Result<Self> {
        let key = self.runtime.keys().create(space_sandbox::Role::Admin).await?;
        Ok(Self { runtime: self.connect(&key.secret).await?, ..self })
    }

    fn empty_tenant(&self) -> Result<Runtime> {
        self.runtime.namespace(&u64::from_ne_bytes(space_core::random()).to_string())
    }

    /// A namespace of its own, with the template `debian`. That is cached, so nothing is booted.
    async fn tenant(&self) -> Result<Runtime> {
        let runtime = self.empty_tenant()?;
        runtime.templates().build("debian").image(root()).memory(Size::mib(256)).await?;
        Ok(runtime)
    }

    async fn sandbox(&self) -> Result<Sandbox> {
        self.runtime.sandboxes().create(&self.template).await
    }
}

fn root() -> String {
    format!("tar:{}", env::var("SPACE_TEST_ROOT").unwrap())
}

/// A root with BusyBox alone, for tests that need a home of their own.
fn small_root() -> String {
    format!("tar:{}", env::var("SPACE_TEST_SMALL_ROOT").unwrap())
}

fn backend() -> Backend {
    env::var("SPACE_TEST_BACKEND").map_or(Backend::Qemu, |name| name.parse().unwrap())
}

fn is_vm() -> bool {
    backend() != Backend::Gvisor
}

fn builder(home: &std::path::Path) -> RuntimeBuilder {
    Runtime::builder().home(home).backend(backend())
}

/// The backend under test, for one that wraps it.
async fn built_in(home: &std::path::Path) -> Result<Arc<dyn Isolation>> {
    backend().open(env::var("SPACE_TOOLS").unwrap().as_ref(), &home.join("programs")).await
}

async fn sh(sandbox: &Sandbox, line: &str) -> Result<String> {
    let output = sandbox.shell(line).output().await?;
    assert!(output.status.success(), "{line}: {output:?}");
    Ok(String::from_utf8(output.stdout).unwrap().trim_end().to_owned())
}

fn serve(runtime: &Runtime) -> Result<String> {
    let server = space_server::Server::bind(runtime)?;
    let url = server.url();
    tokio::spawn(server.run());
    Ok(url)
}

/// The directory of its VMM in `/proc`.
async fn process_of(sandbox: &Sandbox) -> Result<PathBuf> {
    let process = PathBuf::from(format!("/proc/{}", sandbox.inspect().await?.vmm_pid.unwrap()));
    // Tests take the absence of this for the end of the process.
    std::fs::read_link(process.join("cwd"))?;
    Ok(process)
}

/// The volume that a VMM has its disk in, or gVisor its channel.
fn directory_of(process: &std::path::Path) -> Option<PathBuf> {
    let descriptor = if is_vm() { "fd/101" } else { "fd/256" };
    Some(std::fs::read_link(process.join(descriptor)).ok()?.parent()?.into())
}

/// The files in the directory of a checkpoint that have its guest's memory, with the base or the largest first.
fn memory_files(checkpoint: &std::path::Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(checkpoint).unwrap().map(|entry| entry.unwrap().path());
    let is_memory = |path: &PathBuf| {
        let is_data = path.extension().is_none_or(|it| it != "index" && it != "runs");
        is_data && ["memory", "pages", "segment"].iter().any(|it| path.file_stem().unwrap() == *it)
    };
    let mut files = Vec::from_iter(paths.filter(is_memory));
    files.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().len()));
    files
}

async fn signal_vmm(sandbox: &Sandbox, signal: Signal) -> Result<()> {
    let pid = Pid::from_raw(sandbox.inspect().await?.vmm_pid.unwrap().cast_signed());
    Ok(kill_process(pid.unwrap(), signal).map_err(std::io::Error::from)?)
}

async fn files_of(storage: &dyn Storage, checkpoint: CheckpointId) -> Result<PathBuf> {
    let volumes = storage.list(Shelf::Checkpoints).await?;
    Ok(storage
        .path(volumes.iter().find(|it| it.key().starts_with(&checkpoint.to_string())).unwrap()))
}

/// The next event of `sandbox` that `pick` takes.
async fn event<T>(
    events: &mut Events,
    sandbox: &Sandbox,
    pick: impl Fn(EventKind) -> Option<T>,
) -> Result<T> {
    loop {
        let event = events.next().await.unwrap()?;
        if let Some(picked) =
            Some(event.kind).filter(|_| event.sandbox == sandbox.id()).and_then(&pick)
        {
            return Ok(picked);
        }
    }
}

/// A process that adds up the numbers that it is told, in its memory alone.
struct Adder(space_sandbox::ProcessId, u64);

impl Adder {
    async fn start(sandbox: &Sandbox) -> Result<Self> {
        let mut adder = sandbox.shell("t=0; while read n; do t=$((t + n)); echo $t; done");
        Ok(Self(adder.stdin(space_sandbox::Stdio::piped()).detached(true).spawn().await?.id(), 0))
    }

    /// Attaches anew each time, and goes on from where it had read to.
    async fn add(&mut self, sandbox: &Sandbox, number: u32) -> Result<u32> {
        use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
        let mut child = sandbox.attach(self.0).await?;
        let mut output = child.stdout.take().unwrap();
        let mut line = String::new();
        output.seek(self.1);
        child.stdin.as_mut().unwrap().write_all(format!("{number}\n").as_bytes()).await?;
        self.1 += tokio::io::BufReader::new(output).read_line(&mut line).await? as u64;
        Ok(line.trim().parse().unwrap())
    }
}

async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{words}: {error:?}");
}

fn main() -> std::process::ExitCode {
    let can_mount = SmallDisk::prepare_process().is_ok();
    let tokio = tokio::runtime::Runtime::new().unwrap();
    if let Some(outcome) = tokio.block_on(pressure::run_if_asked()) {
        return outcome.map(|()| std::process::ExitCode::SUCCESS).unwrap();
    }
    let home = tempfile::tempdir().unwrap();
    let shared = Arc::new(OnceCell::new());
    let fleet = Arc::new(OnceCell::new());
    let trial = |test: Test, way: Way| {
        let tokio = tokio.handle().clone();
        let home = home.path().to_owned();
        let shared = shared.clone();
        let fleet = fleet.clone();
        let name = format!("{}{}", way.prefix(), test.name());
        let lacking = test.lacking(way, can_mount);
        let run = async move {
            let on_one_host = async || shared.get_or_init(|| Fixture::new(&home)).await.clone();
            let fixture = match way {
                Way::Embedded => on_one_host().await?,
                Way::Connected => on_one_host().await?.connected().await?,
                Way::Cluster => {
                    let start = async || cluster::fixture(&home.join("cluster")).await;
                    fleet.get_or_init(start).await.clone()?.0.connected().await?
                }
            };
            tokio::time::timeout(LIMIT, test.run(fixture)).await.expect("the test hangs")
        };
        Trial::test(name, move || Ok(tokio.block_on(run).map_err(|error| format!("{error:?}"))?))
            .with_ignored_flag(lacking.is_some())
            .with_kind(lacking.unwrap_or_default())
    };
    let trials = catalog::selected().into_iter().map(|(test, way)| trial(test, way)).collect();
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);

    if let Some(Ok(Fixture { runtime, storage, .. })) = shared.get() {
        tokio.block_on(runtime.clone().close()).unwrap();
        assert_eq!(tokio.block_on(storage.list(Shelf::Scratch)).unwrap(), []);
    }
    if let Some(Ok((fixture, nodes, postgres))) = fleet.get() {
        let close = nodes.iter().chain([&fixture.runtime]).map(|it| it.clone().detach());
        tokio.block_on(futures::future::try_join_all(close)).unwrap();
        postgres.service.signal(Signal::QUIT);
    }
    // The VM of a durable sandbox outlives a test that fails, and would outlive this process.
    let children = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .flat_map(|task| std::fs::read_to_string(task.unwrap().path().join("children")));
    for child in children.collect::<String>().split_whitespace() {
        let _ = kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), Signal::KILL);
    }
    conclusion.exit_code()
}
