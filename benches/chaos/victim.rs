//! What runs on the machine under test: the runtime, and a look at what it leaves there.
//!
//! Its processes are told from all others by a `mark`, which they inherit as their limit on file
//! locks. Linux does not enforce that limit.

use std::{fs, net::Ipv4Addr, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};
use rustix::{
    fs::FallocateFlags,
    process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use space_sandbox::{
    Backend, Runtime,
    backend::{Shelf, kit::Slot},
};
use tokio::{
    net::{TcpListener, UnixStream},
    task::JoinSet,
};

#[derive(Clone, Debug, Args)]
#[group(skip)]
pub(crate) struct Victim {
    pub(crate) home: PathBuf,
    pub(crate) mark: u64,
}

#[derive(Clone, Debug, Subcommand)]
pub(crate) enum Job {
    /// Serves the home, and prints the port on loopback that leads to its socket
    Serve {
        backend: Backend,
        #[arg(long)]
        plain: bool,
    },
    /// Kills the runtime
    KillRuntime,
    /// Prints the disk that each of these VMMs has
    Disks { vmms: Vec<u32> },
    /// Kills the youngest VMM whose disk is not spared, and prints its id
    KillVmm { spared: Vec<String> },
    /// Prints a [`SandboxCount`]
    SandboxCount,
    /// Prints the files of the project's directory
    Project,
    /// Takes every free block of the filesystem that has the home
    Fill,
    /// Gives them back
    Free,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SandboxCount {
    pub(crate) runtimes: usize,
    pub(crate) vmms: Vec<u32>,
    /// Mounts and loop devices.
    pub(crate) attachments: usize,
    pub(crate) scratch: usize,
    pub(crate) checkpoints: Vec<String>,
}

/// The directory that has a VM's disk, which it keeps when a new process takes it over. gVisor's file server has
/// that disk too, and its sentry has a pipe in there as its first standard stream.
fn disk_of(pid: &u32) -> Option<String> {
    let open = |descriptor| fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok();
    Some(open(Slot::Disk.fd()).or_else(|| open(256))?.parent()?.file_name()?.to_str()?.into())
}

/// Leaves out each file server whose sentry is among `vmms`.
fn without_helpers(vmms: &[u32]) -> Vec<u32> {
    let name = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    let has_sentry =
        |pid: &u32| vmms.iter().any(|it| name(it) == "runsc\n" && disk_of(it) == disk_of(pid));
    vmms.iter().copied().filter(|pid| name(pid) != "space-gofer\n" || !has_sentry(pid)).collect()
}

impl Victim {
    pub(crate) async fn perform(&self, job: Job) -> Result<Value> {
        let kill = |pid: &u32| {
            Pid::from_raw(pid.cast_signed())
                .is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
        };
        let (runtimes, vmms) = self.processes()?;
        Ok(match job {
            Job::Serve { backend, plain } => {
                self.serve(backend, plain).await.map(|()| Value::Null)?
            }
            Job::KillRuntime => runtimes.first().is_some_and(kill).into(),
            Job::Disks { vmms } => json!(vmms.iter().map(disk_of).collect::<Vec<_>>()),
            Job::KillVmm { spared } => {
                let is_target = |pid: &u32| disk_of(pid).is_some_and(|it| !spared.contains(&it));
                vmms.into_iter().rfind(is_target).filter(kill).into()
            }
            Job::Project => json!(crate::project::list(&self.project())?),
            Job::Fill => self.fill().map(|()| true)?.into(),
            Job::Free => fs::remove_file(self.ballast()).map(|()| true)?.into(),
            Job::SandboxCount => {
                let tables = fs::read_dir("/sys/block")?
                    .flatten()
                    .map(|device| device.path().join("loop/backing_file"));
                let tables = tables
                    .chain(["/proc/self/mountinfo".into()])
                    .filter_map(|table| fs::read_to_string(table).ok());
                let name = self.home.file_name().unwrap_or_default().to_string_lossy();
                let attachments = tables.map(|table| table.matches(&*name).count()).sum();
                let storage = space_store::open(&self.home)?;
                let checkpoints = storage
                    .list(Shelf::Checkpoints)
                    .await?
                    .iter()
                    .map(|volume| volume.key().into())
                    .collect();
                json!(SandboxCount {
                    runtimes: runtimes.len(),
                    vmms: without_helpers(&vmms),
                    attachments,
                    scratch: storage.list(Shelf::Scratch).await?.len(),
                    checkpoints
                })
            }
        })
    }

    pub(crate) fn project(&self) -> PathBuf {
        self.home.with_file_name("project")
    }

    fn ballast(&self) -> PathBuf {
        self.home.with_file_name("ballast")
    }

    fn fill(&self) -> Result<()> {
        let ballast = fs::File::create(self.ballast())?;
        let mut length = 0;
        let mut part = 1 << 36;
        while part >= 4096 {
            let stat = rustix::fs::fstatvfs(&ballast)?;
            let fits = part <= stat.f_bfree * stat.f_frsize;
            match fits
                && rustix::fs::fallocate(&ballast, FallocateFlags::empty(), length, part).is_ok()
            {
                true => length += part,
                false => part /= 2,
            }
        }
        Ok(())
    }

    async fn serve(&self, backend: Backend, plain: bool) -> Result<()> {
        if plain {
            fs::create_dir_all(self.home.join("storage"))?;
        }
        setrlimit(Resource::Locks, Rlimit { current: Some(self.mark), maximum: Some(self.mark) })?;
        let runtime = Runtime::builder()
            .home(&self.home)
            .backend(backend)
            .wait(crate::PATIENCE)
            .open()
            .await?;
        let server = space_server::Server::bind(&runtime)?;
        let socket = self.home.join("socket");
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        println!("{}", listener.local_addr()?.port());
        let mut relays = JoinSet::new();
        let accept = async {
            while let Ok((mut client, _)) = listener.accept().await {
                let _ = client.set_nodelay(true);
                let server = UnixStream::connect(&socket).await;
                relays.spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut server?).await
                });
            }
        };
        tokio::select! {
            served = server.run() => served?,
            () = accept => {}
        }
        // The reply to a shutdown is still in one of them.
        let _ = tokio::time::timeout(Duration::from_secs(10), relays.join_all()).await;
        Ok(())
    }

    /// The runtimes and the VMMs that are alive, each with the oldest first.
    fn processes(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let mut found = Vec::new();
        for pid in fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok())
        {
            let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
            let limits = read("limits");
            let stat = read("stat");
            let limit = limits.lines().find_map(|line| {
                line.strip_prefix("Max file locks")?.split_whitespace().next()?.parse().ok()
            });
            let fields: Vec<_> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
            // One that has ended meanwhile has no fields.
            if let [state, parent, ..] = fields[..]
                && limit == Some(self.mark)
                && state != "Z"
            {
                found.push((
                    fields.get(19).and_then(|began| began.parse::<u64>().ok()),
                    pid,
                    stat.contains("(space-chaos)"),
                    parent.parse().unwrap_or(0),
                ));
            }
        }
        found.sort();
        // gVisor runs its guest in processes below its sentry.
        let parents: Vec<u32> = found.iter().filter(|it| !it.2).map(|it| it.1).collect();
        found.retain(|process| !parents.contains(&process.3));
        let pids = |runtime| {
            found.iter().filter(|process| process.2 == runtime).map(|process| process.1).collect()
        };
        Ok((pids(true), pids(false)))
    }
}
