//! `space serve`.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf, time::Duration};

use clap::Args;
use humantime::parse_duration as duration;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use space_sandbox::{Result, RuntimeBuilder, Size, Wall};
use space_server::{Api, Listen, Server};
use tokio::signal::unix::{SignalKind, signal};

use super::membership::{Membership, Role};
use crate::{output::Output, remote::end};

#[derive(Debug, Args)]
pub(crate) struct Serve {
    /// How long to wait for another runtime to let go of the home
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = duration)]
    wait: Duration,
    /// The most that the home may hold from now on, such as 200G. With none it uses at most as much as remains free on its filesystem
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
    /// Refuse to start unless each VMM is under these kinds of confinement, such as own_user,memory_limit. See `doctor`
    #[arg(long, value_name = "WALLS", value_delimiter = ',')]
    require_walls: Vec<Wall>,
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
    /// Let E2B's clients make sandboxes whose ports need no token, with `allow_public_traffic`
    #[arg(long, requires = "listen")]
    allow_public_ports: bool,
    /// How many requests a key may make in a second [default: 2000]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// The largest request, apart from files and the traffic of ports [default: 16M]
    #[arg(long, value_name = "SIZE")]
    max_body: Option<Size>,
    /// How long to wait for in-flight requests after a shutdown signal
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    drain: Duration,
    /// Also make what the SandboxTemplate, SandboxPool and Sandbox resources of Kubernetes describe
    #[cfg(feature = "kubernetes")]
    #[arg(long)]
    kubernetes: bool,
    /// Drain cordoned nodes, and hold their eviction with pods from this PodTemplate
    #[cfg(feature = "kubernetes")]
    #[arg(long, value_name = "NAMESPACE/NAME", requires_all = ["kubernetes", "role"], value_parser = namespaced)]
    guard_nodes: Option<(String, String)>,
    /// Leave the terminal, and end when idle
    #[arg(long, hide = true)]
    background: bool,
    #[command(flatten)]
    membership: Membership,
}

fn or_none(text: &str) -> Result<Size> {
    if text.eq_ignore_ascii_case("none") { Ok(Size::bytes(u64::MAX)) } else { text.parse() }
}

#[cfg(feature = "kubernetes")]
fn namespaced(text: &str) -> Result<(String, String), &'static str> {
    let (namespace, name) = text.split_once('/').ok_or("write NAMESPACE/NAME")?;
    Ok((namespace.into(), name.into()))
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
    let builder = builder.require_walls(&options.require_walls);
    let runtime =
        options.membership.apply(builder)?.wait(options.wait).setup().await?.open().await?;
    // Until here a signal ends the process, which leaves the sandboxes as they are.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let api = options.rate.into_iter().fold(Api::new(&runtime)?, Api::rate);
    let api = options.max_body.into_iter().fold(api, Api::max_body);
    let api = if options.allow_public_ports { api.allow_public_ports() } else { api };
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
            let mut controller = space_server::Controller::new(&runtime)?;
            if let Some((namespace, name)) = &options.guard_nodes {
                controller = controller.guard_nodes(namespace, name);
            }
            return controller.run().await;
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
