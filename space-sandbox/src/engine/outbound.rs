//! Hands a guest's connections to its gate, and tells its programs what they need for that.

use std::sync::{Arc, Weak};

use space_core::Secret;
use space_guest::{
    channel::{Channel, Stream},
    message::{Outbound, Reply},
    packet::{self, Packet},
    trust,
};
use space_net::{Authority, Gate};
use tokio::{io::AsyncReadExt, task::JoinSet};

use super::{Backends, Engine, notes, workspaces};
use crate::settings::Settings;

/// Past the gate's own limit, so that it is the gate that refuses, and logs that.
const MAX_STREAMS: usize = space_net::MAX_CONNECTIONS + 32;
/// The name under which a guest finds its workspace and its notes.
const LOCAL: &str = "space.internal";
const GIT: u16 = 9418;
/// How many connections to that are served at once. More wait.
pub(super) const MAX_VISITS: usize = 16;
/// For programs that have a trust store of their own.
const TRUST: [(&str, &str); 5] = [
    ("SSL_CERT_FILE", trust::BUNDLE),
    ("REQUESTS_CA_BUNDLE", trust::BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", trust::BUNDLE),
    ("NODE_EXTRA_CA_CERTS", trust::OWN),
    ("DENO_CERT", trust::OWN),
];

/// Runs until the channel is closed, and its connections end with it.
pub(super) fn serve(backends: &Backends, channel: Channel, gate: Arc<Gate>, authority: Authority) {
    channel.admit(MAX_STREAMS);
    let engine = backends.engine.clone();
    tokio::spawn(async move {
        let (mut connections, authority) = (JoinSet::new(), Arc::new(authority));
        while let Some(stream) = channel.accept().await {
            while connections.try_join_next().is_some() {}
            connections.spawn(carry(stream, engine.clone(), gate.clone(), authority.clone()));
        }
    });
}

async fn carry(
    mut stream: Stream,
    engine: Weak<Engine>,
    gate: Arc<Gate>,
    authority: Arc<Authority>,
) -> std::io::Result<()> {
    if let Packet::Message(Outbound { host, port }) =
        packet::receive(&mut (&mut stream).take(1024)).await?
    {
        packet::send(&mut stream, &Reply::Ready).await?;
        match host == LOCAL {
            true => drop(visit(engine, &gate, port, stream).await),
            false => gate.carry(&authority, &host, port, stream).await,
        }
    }
    Ok(())
}

/// A connection does not keep the engine alive.
async fn visit(engine: Weak<Engine>, gate: &Gate, port: u16, stream: Stream) -> Option<()> {
    let cell = engine.upgrade()?.cell(gate.subject().sandbox)?;
    let _room = cell.visits.acquire().await.ok()?;
    match port {
        GIT => workspaces::visit::serve(engine.upgrade()?, cell.clone(), stream).await,
        80 => {
            let memory = engine.upgrade()?.memory.clone();
            notes::http::serve(memory, cell.clone(), stream).await
        }
        _ => {}
    }
    Some(())
}

/// `settings`, with the variables that lead to the trust store, and a placeholder for each secret.
pub(super) fn settings(gate: &Gate, settings: &Settings) -> Settings {
    let mut settings = settings.clone();
    for (name, path) in TRUST {
        settings.env.entry(name.into()).or_insert_with(|| path.into());
    }
    let policy = gate.policy();
    settings.env.extend(policy.secrets().map(|name| (name.into(), Secret::placeholder(name))));
    settings
}
