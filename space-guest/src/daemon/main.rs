//! PID 1 of every sandbox: it brings the machine up, then serves the host's calls.
//!
//! One thread runs everything but file I/O, so a workload that exhausts processes or memory takes
//! nothing that the daemon needs. If the daemon exits, the kernel panics and the VM ends, with the
//! reason on its console.

mod blocking;
mod boot;
mod call;
mod cgroup;
mod fd;
mod files;
mod identity;
mod modules;
mod output;
mod port;
mod process;
mod processes;
mod spawn;
mod terminal;
mod transport;
mod user;
mod watch;

use std::{convert::Infallible, os::fd::OwnedFd, process::ExitCode, sync::Arc};

use space_guest::{
    channel::{Channel, Stream},
    message::{Activity, Failure, Reply, Request},
};

use crate::{blocking::Blocking, call::Call, identity::IdentityFiles, processes::Processes};

type Result<T, E = Failure> = std::result::Result<T, E>;

struct Daemon {
    disk: OwnedFd,
    identity: IdentityFiles,
    processes: Processes,
}

fn main() -> ExitCode {
    let outcome = match std::process::id() {
        1 => run().map(drop),
        // The kernel asks for a module with `-q -- ALIAS`.
        _ => modules::load(
            modules::MOUNTED.as_ref(),
            &std::env::args().next_back().unwrap_or_default(),
        ),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    eprintln!("space-guestd: {failure}");
    ExitCode::FAILURE
}

fn run() -> Result<Infallible> {
    let (disk, identity) = boot::boot()?;
    let daemon = Arc::new(Daemon { processes: Processes::new(disk.try_clone()?)?, disk, identity });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let started = |channel| drop(tokio::spawn(daemon.clone().serve(channel)));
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
            Ok(Request::File { actor, path, call: what }) => {
                return Blocking::serve(call, move |call| {
                    files::perform(call, &actor, &path, what)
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
            }
            Request::Activity => {
                let (cpu, keep_awake) = (cgroup::cpu_used()?, self.processes.keep_awake());
                return Ok(Reply::Activity(Activity { cpu, keep_awake }));
            }
            Request::CatchUp(time) => identity::catch_up(time)?,
            Request::Sync => tokio::task::spawn_blocking(move || rustix::fs::syncfs(&self.disk))
                .await
                .map_err(std::io::Error::from)??,
            Request::Spawn(spawn) => return self.processes.run(&spawn, call).await,
            Request::Follow { id, from, lossless } => {
                return self.processes.get(id)?.follow(from, lossless, call).await;
            }
            Request::Input { id, close_on_drop } => {
                self.processes.get(id)?.feed(call, close_on_drop).await?
            }
            Request::Signal { id, signal } => self.processes.get(id)?.signal(signal)?,
            Request::Resize { id, window } => self.processes.get(id)?.resize(window)?,
            Request::CloseOutput { id, lane } => self.processes.get(id)?.close_output(lane),
            Request::Processes => self.processes.list(call).await?,
            Request::File { .. } | Request::Connect(_) => unreachable!("these take the call over"),
        }
        Ok(Reply::Done)
    }
}
