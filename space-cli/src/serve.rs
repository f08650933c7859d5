//! The runtime that serves a home: in the foreground, or started on first use.

use std::{
    fs::File,
    net::SocketAddr,
    num::NonZeroU32,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use clap::Args;
use humantime::parse_duration as duration;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;
use serde_json::json;
use space_sandbox::{
    Backend, Connect, Error, ErrorKind, Result, Runtime, RuntimeBuilder, Size, Wall,
};
use space_server::{Api, Listen, Server};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    signal::unix::{SignalKind, signal},
};

use crate::{
    arguments::or_none,
    cluster::{Membership, Role},
    output::Output,
};

/// How long a home may be open without being served, as while a runtime starts or ends.
const PATIENCE: Duration = Duration::from_secs(10);
const LOG: &str = "runtime.log";

#[derive(Debug, Args)]
pub(crate) struct Serve {
    /// How long to wait for another runtime to let go of the home
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = duration)]
    wait: Duration,
    /// The most that the home may hold from now on, such as 200G, or none
    #[arg(long, value_name = "SIZE", value_parser = or_none)]
    disk_budget: Option<Size>,
    /// The most memory that its running and paused sandboxes may be given from now on, or none
    #[arg(long, value_name = "SIZE", value_parser = or_none)]
    memory_budget: Option<Size>,
    /// The same for the members of its pools, where none is half of the host's memory
    #[arg(long, value_name = "SIZE", value_parser = or_none)]
    pool_budget: Option<Size>,
    /// How much a guest may read and write in a second, on each disk [default: 1G]
    #[arg(long, value_name = "SIZE")]
    disk_rate: Option<Size>,
    /// Refuse to start unless these walls stand round each VMM. Without WALLS, all that `doctor` lists
    #[arg(long, value_name = "WALLS", num_args = 0..=1, value_delimiter = ',')]
    require_walls: Option<Vec<Wall>>,
    /// Serve on TCP too, to those who have a key. Without ADDR that is 127.0.0.1:7700
    #[arg(long, value_name = "ADDR", num_args = 0..=1, default_missing_value = "127.0.0.1:7700")]
    listen: Option<SocketAddr>,
    /// Serve HTTPS, with this chain of certificates in PEM
    #[arg(long, value_name = "FILE", requires_all = ["listen", "tls_key"])]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback, as behind a proxy that does the TLS
    #[arg(long, requires = "listen")]
    allow_plain_http: bool,
    /// Serve emulated VMs beyond loopback, though they are no security boundary
    #[arg(long, requires = "listen")]
    allow_emulation: bool,
    /// How many requests a key may make in a second [default: 2000]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// The largest request, apart from files and the traffic of ports [default: 16M]
    #[arg(long, value_name = "SIZE")]
    max_body: Option<Size>,
    /// How long a signal waits for the requests that are under way
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    drain: Duration,
    /// Also make what the SandboxTemplate, SandboxPool and Sandbox resources of Kubernetes describe
    #[cfg(feature = "kubernetes")]
    #[arg(long)]
    kubernetes: bool,
    /// Leave the terminal, and end when idle
    #[arg(long, hide = true)]
    background: bool,
    #[command(flatten)]
    membership: Membership,
}

impl Serve {
    fn listen(&self) -> Option<Listen> {
        let files = self.tls_cert.iter().zip(&self.tls_key);
        let listen = files.fold(Listen::on(self.listen?), |it, (chain, key)| it.tls(chain, key));
        let listen = if self.allow_plain_http { listen.allow_plain_http() } else { listen };
        Some(if self.allow_emulation { listen.allow_emulation() } else { listen })
    }
}

pub(crate) async fn serve(builder: RuntimeBuilder, options: Serve, output: &Output) -> Result<()> {
    if options.background {
        rustix::process::setsid().map_err(std::io::Error::from)?;
    }
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
        .map_err(std::io::Error::from)?;
    let given = |budget: Option<Size>| {
        budget.into_iter().map(|budget| Some(budget).filter(|budget| budget.as_bytes() < u64::MAX))
    };
    let builder = given(options.disk_budget).fold(builder, RuntimeBuilder::disk_budget);
    let builder = given(options.memory_budget).fold(builder, RuntimeBuilder::memory_budget);
    let builder = given(options.pool_budget).fold(builder, RuntimeBuilder::pool_budget);
    let builder = options.disk_rate.into_iter().fold(builder, RuntimeBuilder::disk_rate);
    let walls =
        options.require_walls.as_deref().map(|it| if it.is_empty() { Wall::ALL } else { it });
    let builder = walls.into_iter().fold(builder, RuntimeBuilder::require_walls);
    let runtime =
        options.membership.apply(builder)?.wait(options.wait).setup().await?.open().await?;
    // Until here a signal ends the process, which leaves the sandboxes as they are.
    let (mut interrupt, mut terminate, mut hangup) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
        signal(SignalKind::hangup())?,
    );
    let api = options.rate.into_iter().fold(Api::new(&runtime)?, Api::rate);
    let api = options.max_body.into_iter().fold(api, Api::max_body);
    let server = options.listen().into_iter().try_fold(Server::of(api.clone())?, Server::listen)?;
    output.show(&json!({ "url": server.url(), "pid": std::process::id() }), server.url());
    let is_node = options.membership.role == Some(Role::Node);
    let signalled = async {
        let detach = tokio::select! {
            _ = interrupt.recv() => false,
            _ = terminate.recv() => false,
            _ = hangup.recv() => true,
        };
        tokio::select! {
            // A node serves on while its sandboxes move.
            () = async { if !is_node { api.drain(options.drain).await } } => {}
            // Whoever presses Ctrl-C again does not want to wait.
            _ = interrupt.recv() => {}
        }
        end(runtime.clone(), detach).await
    };
    let control = async {
        #[cfg(feature = "kubernetes")]
        if options.kubernetes {
            return space_server::Controller::new(&runtime)?.run().await;
        }
        Ok(())
    };
    let run = if options.background { server.until_idle() } else { server }.run();
    let mut run = std::pin::pin!(async { tokio::try_join!(run, control).map(drop) });
    tokio::select! {
        biased;
        // The last replies are still on their way.
        left = signalled => left.and(run.await),
        served = &mut run => served,
    }
}

/// Connects to a server by its URL.
pub(crate) async fn reach(url: &str, output: &Output) -> Result<Runtime> {
    let connect = std::env::var("SPACE_KEY").into_iter().fold(Runtime::connect(url), Connect::key);
    connect.progress(output.reporter.listener()).await
}

pub(crate) async fn end(runtime: Runtime, detach: bool) -> Result<()> {
    if detach { runtime.shutdown().detach().await } else { runtime.shutdown().await }
}

/// Connects to the runtime of the home, and starts one, without the `hidden` variables, if there is none.
pub(crate) async fn connect(
    builder: RuntimeBuilder,
    backend: Backend,
    hidden: &[&str],
) -> Result<Runtime> {
    let mut first_try = None;
    let runtime = loop {
        let mut has_waited =
            |patience| first_try.get_or_insert_with(Instant::now).elapsed() > patience;
        match builder.clone().connect().await {
            // A runtime that is suspending its sandboxes takes as long as it takes.
            Err(error) if error.kind() == ErrorKind::Interrupted => first_try = None,
            Err(error) if is_absent(&error) => {
                match start(builder.clone().setup().await?, backend, hidden).await {
                    Ok(()) if has_waited(6 * PATIENCE) => return Err(error),
                    Ok(()) => continue,
                    Err(error) if error.kind() == ErrorKind::Busy && !has_waited(PATIENCE) => {}
                    Err(error) => return Err(error),
                }
            }
            connected => break connected?,
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    };
    if backend != Backend::Auto && backend.to_string() != runtime.isolation().name {
        let message =
            format!("the runtime of this home uses {}, and not {backend}", runtime.isolation());
        return Err(
            Error::new(ErrorKind::Conflict, message).with_remedy("end it with `space shutdown`")
        );
    }
    Ok(runtime)
}

fn is_absent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Interrupted)
}

/// The runtime prints one line, once it listens or has failed.
async fn start(builder: RuntimeBuilder, backend: Backend, hidden: &[&str]) -> Result<()> {
    #[derive(Deserialize)]
    struct Started {
        error: Option<Error>,
    }
    let home = builder.home_path()?;
    let log = home.join(LOG);
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    command
        .args(["serve", "--background", "--json", "--backend", &backend.to_string(), "--home"])
        .arg(home);
    // It must keep neither the caller's directory busy, nor the caller's locks and pipes open.
    for name in ["SPACE_TOOLS", "SPACE_FIRECRACKER", "SPACE_QEMU", "DOCKER_CONFIG"] {
        command.envs(
            std::env::var_os(name).and_then(|path| Some((name, std::fs::canonicalize(path).ok()?))),
        );
    }
    hidden.iter().for_each(|name| _ = command.env_remove(name));
    // SAFETY: the hook makes one system call, which takes no pointer.
    unsafe {
        command.pre_exec(|| {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(())
        })
    };
    let mut child = command
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(File::options().append(true).create(true).open(&log)?)
        .spawn()?;
    let mut line = String::new();
    if let Some(stdout) = child.stdout.take() {
        BufReader::new(stdout).read_line(&mut line).await?;
    }
    let silent = |_| {
        Error::new(ErrorKind::Io, "the background runtime ended without a word")
            .with_remedy(format!("see {}", log.display()))
    };
    serde_json::from_str::<Started>(&line).map_err(silent)?.error.map_or(Ok(()), Err)
}

pub(crate) async fn shutdown(
    builder: RuntimeBuilder,
    backend: Backend,
    detach: bool,
) -> Result<()> {
    let runtime = match builder.clone().connect().await {
        Err(error)
            if is_absent(&error)
                && (detach || !builder.home_path()?.join("state.sqlite").exists()) =>
        {
            return Ok(());
        }
        // A runtime that was killed or detached may have left VMs running.
        Err(error) if is_absent(&error) => connect(builder, backend, &[]).await?,
        connected => connected?,
    };
    end(runtime, detach).await
}
