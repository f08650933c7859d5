//! A control plane: its way to the nodes, and what it does by the clock. Any number can do that at once.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use serde_json::Value;
use space_core::{
    Error, ErrorKind, Isolation, IsolationInfo, IsolationLevel, Launch, Machine, Result, lock,
};
use space_store::fleet::{Key, NodeRow, Requirement};
use tokio_util::sync::CancellationToken;

use super::{Fleet, every, identity, repeat};
use crate::{
    api::{
        Operation, Route,
        client::Wire,
        op,
        requests::{About, Nothing},
    },
    engine::{Caller, Engine},
    runtime::Party,
};

#[derive(Debug)]
pub(crate) struct Control {
    wire: Wire,
    /// By the URL of a node: when it was first called, and what ends those calls once it is lost.
    calls: Mutex<HashMap<String, (Instant, CancellationToken)>>,
    /// Since when the database has answered each time.
    heard: Mutex<Option<Instant>>,
    /// That of its own handles. Those of its clients outlive it.
    pub(in crate::engine) own_session: OnceLock<u64>,
    /// Whether it serves beyond loopback, and has not been told that emulation may be served there.
    pub(crate) needs_hardware: AtomicBool,
    /// A node that is emulated, and has not been asked about that, as it listens on loopback.
    emulated: Mutex<Option<String>>,
    pub(super) required: Requirement,
    /// What a node lacks of that, if any does.
    shortfall: Mutex<Option<Error>>,
}

/// The backend of a control plane.
#[derive(Debug)]
pub(crate) struct Nowhere(IsolationInfo);

impl Nowhere {
    /// It claims the isolation of the cluster's weakest node. This fails if a node falls short.
    pub(crate) async fn of(fleet: &Fleet) -> Result<Self> {
        let mut nodes = fleet.db.nodes().await?;
        nodes.retain(|node| node.is_live);
        if let super::Duty::Control(control) = &fleet.duty {
            nodes.iter().try_for_each(|node| control.required.check(node))?;
        }
        let level = weakest(nodes).level;
        Ok(Self(IsolationInfo::new("control", env!("CARGO_PKG_VERSION"), level)))
    }
}

/// A cluster isolates as well as its weakest node.
fn weakest(nodes: Vec<NodeRow>) -> IsolationInfo {
    let weakest = nodes.into_iter().map(|node| node.isolation).min_by_key(|it| it.level);
    weakest.unwrap_or_else(|| IsolationInfo::new("none", "yet", IsolationLevel::Emulated))
}

#[async_trait]
impl Isolation for Nowhere {
    fn info(&self) -> &IsolationInfo {
        &self.0
    }

    async fn start(&self, _: Launch) -> Result<Box<dyn Machine>> {
        Err(Error::new(ErrorKind::Unsupported, "a control plane runs no VM"))
    }
}

/// One node, for one caller.
pub(super) struct Peer {
    pub(super) wire: Wire,
    pub(super) party: Party,
    pub(super) lost: CancellationToken,
    caller: Caller,
}

impl Peer {
    /// Runs `work` unless the node is declared lost, as one that is frozen would never answer.
    pub(super) async fn unless_lost<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let lost = || Error::new(ErrorKind::Unavailable, "the node was lost before it answered");
        self.lost.run_until_cancelled(work).await.ok_or_else(lost)?
    }

    pub(super) async fn send(&self, route: &Route, fields: Value) -> Result<Value> {
        let (session, output) =
            (self.caller.session.map(|id| id.to_string()), self.caller.output.clone());
        self.unless_lost(self.wire.perform_route(route, Some(&self.party), session, fields, output))
            .await
    }

    /// A call that belongs to no session.
    pub(super) async fn call<O: Operation>(&self, request: O::Request) -> Result<O::Reply> {
        self.unless_lost(self.wire.perform::<O>(Some(&self.party), None, request, None)).await
    }
}

impl Control {
    pub(super) fn new(key: &Key, cluster: &str, required: Requirement) -> Result<Self> {
        let authority = identity::authority(key, cluster)?.pem();
        let wire = Wire::to_nodes(&authority, identity::password(key, cluster).into())?;
        let (calls, heard, own_session, needs_hardware, emulated, shortfall) = Default::default();
        Ok(Self { wire, calls, heard, own_session, needs_hardware, emulated, required, shortfall })
    }

    /// Fails while a node lacks the isolation that this control plane requires.
    pub(super) fn check_nodes(&self) -> Result<()> {
        lock(&self.shortfall).clone().map_or(Ok(()), Err)
    }

    pub(crate) fn check_isolation(&self) -> Result<()> {
        let Some(node) = lock(&self.emulated).clone().filter(|_| self.needs_hardware.load(Relaxed))
        else {
            return Ok(());
        };
        let message = format!(
            "this is beyond loopback, and the emulation of the node {node} is no security boundary"
        );
        Err(Error::new(ErrorKind::HostSetup, message)
            .with_remedy("end that node, or allow emulation"))
    }

    pub(super) fn peer(&self, caller: &Caller, url: &str) -> Peer {
        let mut calls = lock(&self.calls);
        let (called, lost) =
            calls.entry(url.into()).or_insert_with(|| (Instant::now(), Default::default()));
        *called = Instant::now();
        Peer {
            wire: self.wire.at(url, caller.role, caller.progress.clone()),
            party: Party { namespace: caller.namespace.clone(), agent: caller.agent.clone() },
            lost: lost.clone(),
            caller: caller.clone(),
        }
    }
}

pub(super) fn start(engine: &Arc<Engine>, fleet: &Fleet) {
    repeat(engine, "watching the nodes", every(fleet.beat()), |engine| engine.watch_nodes());
    // A key that is revoked elsewhere ends its streams here, even if no request comes.
    repeat(engine, "reading the news", every(fleet.beat()), async |engine| engine.refresh().await);
    repeat(engine, "placing sandboxes", every(fleet.beat()), |engine| engine.place_due());
    repeat(engine, "collecting garbage", every(fleet.lease), |engine| engine.collect_garbage());
}

impl Engine {
    async fn watch_nodes(self: Arc<Self>) -> Result<()> {
        let Some((fleet, control)) = self.control() else { return Ok(()) };
        let (began, heard) = (Instant::now(), lock(&control.heard).take());
        let sessions = Vec::from_iter(lock(&self.registry).sessions.clone());
        if !sessions.is_empty() {
            fleet.line.renew_sessions(&sessions, fleet.lease).await?;
        }
        let (nodes, now) = (fleet.line.nodes().await?, fleet.line.now().await?);
        let mut live = nodes.iter().filter(|it| it.is_live);
        *lock(&control.shortfall) = live.find_map(|it| control.required.check(it).err());
        let is_near =
            |url: &String| ["https://127.", "https://[::1]"].iter().any(|it| url.starts_with(it));
        let emulated = nodes.iter().filter(|it| it.isolation.level < IsolationLevel::Hardware);
        *lock(&control.emulated) =
            { emulated }.find(|it| it.url.iter().any(is_near)).map(|it| it.name.clone());
        // Nodes cannot renew while the database is away, so they get a whole lease once it is back.
        let heard =
            heard.filter(|_| began.elapsed() < fleet.lease / 2).unwrap_or_else(Instant::now);
        if heard.elapsed() > fleet.lease {
            for node in fleet.line.expire(now).await? {
                tracing::warn!(node, "a node is lost, as its lease has run out");
            }
        }
        *lock(&control.heard) = Some(heard);
        let is_gone = |url: &String, (called, _): &mut (Instant, _)| {
            *called < began && nodes.iter().all(|node| node.url.as_ref() != Some(url))
        };
        lock(&control.calls).extract_if(is_gone).for_each(|(_, (_, lost))| lost.cancel());
        Ok(())
    }

    async fn place_due(self: Arc<Self>) -> Result<()> {
        let Some((fleet, _)) = self.control() else { return Ok(()) };
        while fleet.db.reconcile().await?.placed > 0 {}
        Ok(())
    }

    async fn collect_garbage(self: Arc<Self>) -> Result<()> {
        let Some((fleet, _)) = self.control() else { return Ok(()) };
        let grace: Duration = 2 * fleet.lease;
        fleet.db.sweep_audit().await.and(fleet.vault.collect(grace).await.map(drop))
    }

    /// A node that cannot be told finds out by itself.
    pub(in crate::engine) async fn close_session(self: &Arc<Self>, session: u64) -> Result<()> {
        let Some((fleet, control)) = self.control() else { return Ok(()) };
        let caller = Caller { session: Some(session), ..Caller::owner(self.clone()) };
        let end = async |url: String| {
            control
                .peer(&caller, &url)
                .send(&op::EndSession::ROUTE, serde_json::json!(Nothing {}))
                .await
        };
        futures::future::join_all(fleet.db.end_session(session).await?.into_iter().map(end)).await;
        Ok(())
    }
}

impl Caller {
    pub(in crate::engine) async fn describe_cluster(&self, fleet: &Fleet) -> Result<About> {
        Ok(About { isolation: weakest(fleet.db.nodes().await?), ..self.description() })
    }
}
