//! Hands a guest's connections to its gate, and tells its programs what they need for that.

use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use space_api::settings::Settings;
use space_core::{SandboxId, Secret};
use space_net::{Authority, Gate};
use space_protocol::{
    channel::{Channel, Stream},
    message::{Outbound, Reply},
    packet::{self, Packet},
    trust,
};
use tokio::{io::AsyncReadExt, task::JoinSet};

use super::Vms;

/// Above the gate's own limit, so that it is the gate that refuses, and logs that.
const MAX_STREAMS: usize = space_net::MAX_CONNECTIONS + 32;
/// The host name under which a guest finds its workspace and its notes.
const INTERNAL_HOST: &str = "space.internal";
/// For programs that have a trust store of their own.
const TRUST: [(&str, &str); 5] = [
    ("SSL_CERT_FILE", trust::BUNDLE),
    ("REQUESTS_CA_BUNDLE", trust::BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", trust::BUNDLE),
    ("NODE_EXTRA_CA_CERTS", trust::OWN),
    ("DENO_CERT", trust::OWN),
];

/// What the runtime itself serves to guests, at `space.internal`.
pub(crate) trait GuestServices: Send + Sync {
    /// Serves one connection of a sandbox.
    fn serve(
        self: Arc<Self>,
        sandbox: SandboxId,
        port: u16,
        stream: Stream,
    ) -> BoxFuture<'static, ()>;
}

/// Runs until the channel is closed, and its connections end with it.
pub(super) fn serve(vms: &Vms, channel: Channel, gate: Arc<Gate>, authority: Authority) {
    channel.admit(MAX_STREAMS);
    let services = vms.guest_services.get().cloned();
    let authority = Arc::new(authority);
    tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Some(stream) = channel.accept().await {
            while connections.try_join_next().is_some() {}
            connections.spawn(route(stream, services.clone(), gate.clone(), authority.clone()));
        }
    });
}

async fn route(
    mut stream: Stream,
    services: Option<Weak<dyn GuestServices>>,
    gate: Arc<Gate>,
    authority: Arc<Authority>,
) -> std::io::Result<()> {
    let destination = packet::receive(&mut (&mut stream).take(1024)).await?;
    let Packet::Message(Outbound { host, port }) = destination else { return Ok(()) };
    packet::send(&mut stream, &Reply::Ready).await?;
    if host != INTERNAL_HOST {
        gate.carry(&authority, &host, port, stream).await;
    } else if let Some(services) = services.and_then(|it| it.upgrade()) {
        services.serve(gate.subject().sandbox, port, stream).await;
    }
    Ok(())
}

/// `settings`, with the variables that point to the trust store, and a placeholder for each secret.
pub(super) fn settings(gate: &Gate, settings: &Settings) -> Settings {
    let mut settings = settings.clone();
    for (name, path) in TRUST {
        settings.env.entry(name.into()).or_insert_with(|| path.into());
    }
    let policy = gate.policy();
    settings.env.extend(policy.secrets().map(|name| (name.into(), Secret::placeholder(name))));
    settings
}
