//! A control plane. It keeps nothing of its own, so any number can run at once.

mod gather;
mod monitor;
mod peers;
mod routing;
mod scheduling;
mod service;

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
};

use async_trait::async_trait;
use space_api::{Caller, Operation, op, requests::Nothing};
use space_core::{
    IsolationInfo, IsolationLevel, Name, NoteStore, Result, audit::Decision, lock, random,
};
use space_engine::{
    home::HomeLock,
    metadata::{Foundation, Metadata, Sources},
    network::AuditLog,
};
use space_store::fleet::{NodeRow, Requirement};

use self::{monitor::Health, peers::Peers};
use crate::{
    checkpoints::AllCheckpoints, feed::Feed, rows::AllRecords, settings::Cluster, shared::Shared,
};

/// What a [`ControlPlane`] is opened with.
#[derive(Debug)]
pub struct ControlSettings {
    /// Its directory, which has only its socket.
    pub home: PathBuf,
    /// The lock of that.
    pub home_lock: HomeLock,
    /// What keeps the notes, unless the database does.
    pub notes: Option<Arc<dyn NoteStore>>,
    /// What each node must have.
    pub required: Requirement,
}

/// The member of a cluster that clients talk to, as a [`Service`](space_api::Service).
#[derive(Debug)]
pub struct ControlPlane {
    shared: Arc<Shared>,
    foundation: Foundation,
    metadata: Arc<Metadata>,
    records: Arc<AllRecords>,
    peers: Peers,
    health: Health,
    /// The level of the weakest node when it opened.
    level: IsolationLevel,
    /// The sessions that it keeps alive.
    sessions: Mutex<HashSet<u64>>,
    /// The session of its own handles, which ends when it closes. Its clients' sessions outlive it.
    own_session: OnceLock<u64>,
    home: PathBuf,
    /// Held while it closes.
    home_lock: tokio::sync::Mutex<Option<HomeLock>>,
}

#[derive(Debug)]
struct ShippedAudit(Arc<Shared>);

#[async_trait]
impl AuditLog for ShippedAudit {
    async fn read(
        &self,
        namespace: &Name,
        log: &str,
        last: usize,
    ) -> Result<Option<Vec<Decision>>> {
        self.0.read_audit(namespace, log, last).await
    }
}

/// A cluster isolates as well as its weakest node.
fn weakest(nodes: Vec<NodeRow>) -> IsolationInfo {
    let weakest = nodes.into_iter().map(|node| node.isolation).min_by_key(|it| it.level);
    weakest.unwrap_or_else(|| IsolationInfo::new("none", "yet", IsolationLevel::Emulated))
}

impl ControlPlane {
    /// Connects to the cluster. This fails if a node lacks what is required.
    pub async fn open(cluster: Cluster, settings: ControlSettings) -> Result<Arc<Self>> {
        let ControlSettings { home, home_lock, notes, required } = settings;
        let shared =
            Arc::new(Shared::connect(cluster, None, |db| db.requiring(required.clone())).await?);
        let mut nodes = shared.db.nodes().await?;
        nodes.retain(|node| node.is_live);
        nodes.iter().try_for_each(|node| required.check(node))?;

        let db = Arc::new(shared.db.clone());
        let foundation = Foundation::new(db.clone(), Arc::new(Feed::new(shared.lease_db.clone())));
        let records =
            Arc::new(AllRecords { shared: shared.clone(), access: foundation.access.clone() });
        let sources = Sources {
            records: records.clone(),
            checkpoints: Arc::new(AllCheckpoints(shared.clone())),
            audit: Arc::new(ShippedAudit(shared.clone())),
            notes: notes.unwrap_or(db),
        };
        let control = Arc::new(Self {
            metadata: Metadata::new(&foundation, sources, None)?,
            peers: Peers::new(&shared)?,
            health: Health::new(required),
            level: weakest(nodes).level,
            shared,
            foundation,
            records,
            sessions: Mutex::default(),
            own_session: OnceLock::new(),
            home,
            home_lock: Some(home_lock).into(),
        });
        control.foundation.documents.load().await?;
        control.start_monitoring();
        Ok(control)
    }

    async fn begin_session(&self, resumed: Option<u64>) -> Result<u64> {
        let Shared { db, lease, .. } = &*self.shared;
        let mut session = u64::from_ne_bytes(random());
        match resumed {
            Some(id) if db.resume_session(id, *lease).await? => session = id,
            _ => db.renew_sessions(&[session], *lease).await?,
        }
        self.own_session.get_or_init(|| session);
        lock(&self.sessions).insert(session);
        Ok(session)
    }

    /// Ends a session on every node that knows it. One that cannot be told finds out by itself.
    async fn close_session(&self, session: u64) -> Result<()> {
        let caller = &Caller { session: Some(session), ..Caller::admin() };
        let end = async |url: String| {
            self.peers
                .at(caller, &url)
                .send(op::EndSession::ROUTE, serde_json::json!(Nothing {}))
                .await
        };
        futures::future::join_all(self.shared.db.end_session(session).await?.into_iter().map(end))
            .await;
        Ok(())
    }

    /// If its own session cannot be ended, that expires.
    async fn close(&self) {
        let tasks = &self.foundation.tasks;
        let mut home_lock = self.home_lock.lock().await;
        if home_lock.is_none() {
            return;
        }
        tasks.closing.cancel();
        tasks.wait().await;
        if let Some(session) = self.own_session.get()
            && let Err(error) = self.close_session(*session).await
        {
            tracing::warn!(%error, "the cluster was not told that this member has ended");
        }
        home_lock.take();
        tasks.closed.cancel();
    }
}
