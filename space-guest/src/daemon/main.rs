//! PID 1 of every sandbox: it brings the machine up, or takes the root that gVisor has prepared, and then serves the host's calls.
//!
//! One thread runs everything but file I/O, so a workload that exhausts processes or memory takes
//! nothing that the daemon needs. If the daemon exits, the kernel panics and the VM ends, with the
//! reason on its console.

mod attributes;
mod blocking;
mod boot;
mod call;
mod cgroup;
mod disk;
mod exec;
mod fd;
mod files;
mod identity;
mod modules;
mod network;
mod output;
mod platform;
mod port;
mod prepared;
mod process;
mod processes;
#[cfg(target_arch = "x86_64")]
mod removed;
mod spawn;
mod terminal;
mod transport;
mod trust;
mod user;
mod watch;

use std::{convert::Infallible, process::ExitCode, sync::Arc};

use space_protocol::{
    channel::{Channel, Stream},
    message::{Activity, Failure, Reply, Request},
};

use crate::{
    blocking::Blocking, call::Call, disk::Disk, identity::IdentityFiles, processes::Processes,
    trust::Trusted,
};

type Result<T, E = Failure> = std::result::Result<T, E>;

struct Daemon {
    disk: Arc<Disk>,
    identity: IdentityFiles,
    processes: Processes,
    trusted: Trusted,
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let outcome = match (std::process::id(), &arguments[..]) {
        (1, [mode, private, xattr]) if mode == space_guest::prepared::SERVE => {
            platform::set_prepared(platform::Prepared {
                private: private.into(),
                wants_closes: xattr.clone(),
            });
            run().map(drop)
        }
        (1, _) => run().map(drop),
        #[cfg(target_arch = "x86_64")]
        (_, [mode, private, xattr]) if mode == space_guest::prepared::NAME_REMOVED_FILES => {
            removed::run(private.as_ref(), xattr);
            Ok(())
        }
        // The kernel asks for a module with `-q -- ALIAS`.
        (_, asked) => modules::load(modules::MOUNTED.as_ref(), asked.last().map_or("", |it| it)),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    eprintln!("space-guestd: {failure}");
    ExitCode::FAILURE
}

fn run() -> Result<Infallible> {
    // Buffers of a window's size come and go. Fresh pages for each would cost more than the copying.
    // SAFETY: the calls take no pointer, and no other thread exists yet.
    unsafe {
        (
            libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20),
            libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20),
        )
    };
    let (disk, identity) = match platform::private_directory() {
        Some(private) => prepared::enter(private)?,
        None => boot::boot()?,
    };
    let disk = Arc::new(Disk::new(disk.into()));
    let processes = Processes::new(disk.clone())?;
    let trusted = Trusted::default();
    if platform::is_vm() {
        // Load the balloon last: it holds up to 128 MiB of free pages while reporting them, which would
        // permanently lower the workload's memory limit if that were computed at the same time.
        let _ = modules::load(modules::MOUNTED.as_ref(), space_guest::modules::BALLOON);
    }
    let daemon = Arc::new(Daemon { disk, identity, processes, trusted });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (session, sessions) = tokio::sync::watch::channel(None);
        if let Err(error) = network::start(sessions) {
            eprintln!(
                "space-guestd: no network, as the kernel lacks BPF or routing rules: {error}"
            );
        }
        let started = |channel: Channel| {
            session.send_replace(Some(channel.clone()));
            tokio::spawn(daemon.clone().serve(channel));
        };
        tokio::select! {
            ended = daemon.processes.reap() => ended,
            ended = transport::serve(started) => ended,
        }
    })
}

impl Daemon {
    async fn serve(self: Arc<Self>, channel: Channel) {
        while let Some(stream) = channel.accept().await {
            tokio::spawn(self.clone().answer(stream));
        }
    }

    async fn answer(self: Arc<Self>, stream: Stream) {
        let mut call = Call(stream);
        let outcome = match call.request().await {
            Ok(Request::File { actor, path, call: what, with_attributes }) => {
                return Blocking::serve(call, move |call| {
                    files::perform(call, &actor, &path, what, with_attributes)
                })
                .await;
            }
            Ok(Request::Connect(port)) => return port::connect(call, port).await,
            Ok(request) => self.dispatch(request, &mut call).await,
            Err(failure) => Err(failure),
        };
        call.conclude(outcome).await;
    }

    async fn dispatch(self: Arc<Self>, request: Request, call: &mut Call) -> Result<Reply> {
        match request {
            Request::Awaken(identity) => {
                if identity.frozen {
                    cgroup::freeze_workload().await?;
                }
                self.identity.assume(&identity)?;
                identity.trust.into_iter().for_each(|trust| self.trusted.update(trust));
            }
            Request::Activity => {
                let cpu = cgroup::cpu_used()?;
                let keep_awake = self.processes.keep_awake();
                return Ok(Reply::Activity(Activity { cpu, keep_awake }));
            }
            Request::CatchUp(time) => identity::catch_up(time)?,
            Request::Sync => tokio::task::spawn_blocking(move || self.disk.sync())
                .await
                .map_err(std::io::Error::from)??,
            Request::FreeRanges => {
                let ranges = tokio::task::spawn_blocking(move || self.disk.free_ranges());
                return Ok(Reply::Ranges(ranges.await.map_err(std::io::Error::from)??));
            }
            Request::Spawn(spawn) => return self.processes.run(&spawn, call).await,
            Request::Follow { id, from, lossless } => {
                return self.processes.get(id)?.follow(from, lossless, call).await;
            }
            Request::Input { id, close_on_drop } => {
                self.processes.get(id)?.feed(call, true, close_on_drop).await?
            }
            Request::Send { id } => self.processes.get(id)?.feed(call, false, false).await?,
            Request::Signal { id, signal } => self.processes.get(id)?.signal(signal)?,
            Request::Resize { id, window } => self.processes.get(id)?.resize(window)?,
            Request::CloseOutput { id, lane } => self.processes.get(id)?.close_output(lane),
            Request::Processes => self.processes.list(call).await?,
            Request::File { .. } | Request::Connect(_) => unreachable!("these take the call over"),
        }
        Ok(Reply::Done)
    }
}
