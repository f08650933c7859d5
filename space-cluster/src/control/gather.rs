//! Fan-out to all nodes, for state that is only in their memory: pending requests, pools and events.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream};
use serde_json::Value;
use space_api::{
    Caller, Operation, Route, op,
    replies::Question,
    requests::{AwaitQuestions, Nothing},
    types::{Event, Events, PoolInfo, event_stream},
};
use space_core::{Error, ErrorKind, Result};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{ControlPlane, peers::Peer, routing::Router};

/// How long a pool that has been set is waited for.
const FILL_TIMEOUT: Duration = Duration::from_secs(600);
const FILL_POLL: Duration = Duration::from_millis(200);
/// The timeout of a call to one node, and of a long poll, after which new nodes are included.
pub(super) const POLL: Duration = Duration::from_secs(5);

/// Collects the replies, ignoring the nodes that are unreachable or shutting down.
fn answers<T>(outcomes: Vec<Result<T>>) -> Result<Vec<T>> {
    let is_unreachable =
        |error: &Error| matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Interrupted);
    outcomes.into_iter().filter(|it| !it.as_ref().is_err_and(is_unreachable)).collect()
}

impl Router<'_> {
    async fn urls(&self) -> Result<Vec<String>> {
        let live = self.control.shared.db.nodes().await?.into_iter().filter(|node| node.is_live);
        Ok(live.filter_map(|node| node.url).collect())
    }

    async fn peers(&self) -> Result<Vec<Peer>> {
        Ok(self.urls().await?.iter().map(|url| self.peer(url)).collect())
    }

    /// The replies that come within `timeout`.
    pub(super) async fn gather<O: Operation<Request = Nothing>>(
        &self,
        timeout: Duration,
    ) -> Result<Vec<O::Reply>> {
        let late = |_| Error::new(ErrorKind::Unavailable, "the node does not answer");
        let call = |peer: Peer| async move {
            tokio::time::timeout(timeout, peer.call::<O>(Nothing {})).await.map_err(late)?
        };
        answers(join_all(self.peers().await?.into_iter().map(call)).await)
    }

    /// Sends to all nodes at once, and returns the first reply that is not `NotFound` or `Unavailable`.
    pub(super) async fn on_whichever(&self, route: &Route, fields: Value) -> Result<Value> {
        let peers = self.peers().await?;
        let mut calls = stream::FuturesUnordered::from_iter(
            peers.iter().map(|it| it.send(route, fields.clone())),
        );
        let mut last =
            Error::new(ErrorKind::NotFound, "no such pending request: the cluster has no nodes");
        while let Some(outcome) = calls.next().await {
            match outcome {
                Err(error) if error.kind() == ErrorKind::Unavailable => last = error,
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    last = if last.kind() == ErrorKind::NotFound { error } else { last };
                }
                outcome => return outcome,
            }
        }
        Err(last)
    }

    pub(super) async fn questions(&self, request: AwaitQuestions) -> Result<Vec<Question>> {
        let peers = self.peers().await?;
        let request = &request;
        let ask = async |peer: &Peer, known| {
            peer.call::<op::AwaitQuestions>(AwaitQuestions { known, ..request.clone() }).await
        };
        // Use a timeout, so that a hung node does not block the pending requests of the others.
        let look = async |peer| match tokio::time::timeout(POLL, ask(peer, None)).await {
            Ok(open) => answers(vec![open]).map(|mut open| open.pop()),
            Err(_) => Ok(None),
        };
        let look = async || {
            join_all(Vec::from_iter(peers.iter().map(look)))
                .await
                .into_iter()
                .collect::<Result<Vec<_>>>()
        };
        let ids = |open: &Vec<Question>| BTreeSet::from_iter(open.iter().map(Question::id));
        let mut open = look().await?;
        if request.known == Some(open.iter().flatten().flat_map(ids).collect()) {
            let heard = peers
                .iter()
                .zip(&open)
                .filter_map(|(peer, open)| Some((peer, ids(open.as_ref()?))));
            let changes = stream::FuturesUnordered::from_iter(
                heard.map(|(peer, known)| ask(peer, Some(known))),
            );
            let _ = tokio::time::timeout(POLL, changes.chain(stream::pending()).next()).await;
            open = look().await?;
        }
        Ok(open.into_iter().flatten().flatten().collect())
    }

    pub(super) async fn pools(&self) -> Result<Vec<PoolInfo>> {
        let mut pools: Vec<PoolInfo> = Vec::new();
        for part in self.gather::<op::ListPools>(POLL).await?.concat() {
            match pools
                .iter_mut()
                .find(|it| (&it.template, it.resources) == (&part.template, part.resources))
            {
                Some(pool) => {
                    pool.target += part.target;
                    pool.ready += part.ready;
                    pool.hits += part.hits;
                    pool.misses += part.misses;
                    pool.failure = pool.failure.take().or(part.failure);
                }
                None => pools.push(part),
            }
        }
        Ok(pools)
    }

    /// Waits until the pool is full across all nodes, counting the members claimed meanwhile.
    pub(super) async fn fill(&self, set: PoolInfo) -> Result<PoolInfo> {
        let began = Instant::now();
        let mut claimed = None;
        loop {
            let is_it =
                |it: &PoolInfo| (&it.template, it.resources) == (&set.template, set.resources);
            let Some(pool) = self.pools().await?.into_iter().find(is_it) else {
                return Ok(set);
            };
            let taken = pool.hits.saturating_sub(*claimed.get_or_insert(pool.hits));
            if let Some(error) = pool.failure {
                return Err(error.during("the pool is set, and cannot be filled"));
            } else if u64::from(pool.ready) + taken >= pool.target.into()
                || began.elapsed() > FILL_TIMEOUT
            {
                return Ok(pool);
            }
            tokio::time::sleep(FILL_POLL).await;
        }
    }

    /// Listens to each node that is not listened to yet.
    async fn listen(
        &self,
        tasks: &mut HashMap<String, AbortOnDropHandle<()>>,
        to: &mpsc::Sender<Result<Event>>,
    ) -> Result<()> {
        tasks.retain(|_, task| !task.is_finished());
        let listen = |url: String| async move {
            let peer = self.peer(&url);
            let to = to.clone();
            let events = tokio::time::timeout(POLL, peer.http.events(&self.caller.principal()))
                .await
                .ok()?
                .ok()?;
            let mut events = Box::pin(events.take_until(peer.lost.cancelled_owned()));
            let relay = async move {
                while let Some(event) = events.next().await {
                    let is_broken = event.as_ref().is_err_and(|it| it.kind() != ErrorKind::Lagged);
                    if is_broken || to.send(event).await.is_err() {
                        return;
                    }
                }
            };
            Some((url, AbortOnDropHandle::new(tokio::spawn(relay))))
        };
        let new =
            Vec::from_iter(self.urls().await?.into_iter().filter(|url| !tasks.contains_key(url)));
        tasks.extend(join_all(new.into_iter().map(listen)).await.into_iter().flatten());
        Ok(())
    }

    /// Has every node apply what was just stored, as it does before any operation. One that cannot be
    /// reached does so with its next renewal, or else loses its lease.
    pub(super) async fn refresh_nodes(&self) -> Result<()> {
        self.gather::<op::GetQuota>(POLL).await.map(drop)
    }
}

impl ControlPlane {
    /// Merges the events of the nodes, including those that join later.
    pub(super) async fn events_of_all_nodes(self: Arc<Self>, caller: Caller) -> Result<Events> {
        let (sender, mut events) = mpsc::channel(1);
        let mut listeners = HashMap::new();
        self.router(&caller).listen(&mut listeners, &sender).await?;
        let closed = self.foundation.tasks.closed.clone();
        let follow = async move {
            loop {
                tokio::time::sleep(self.shared.heartbeat()).await;
                let _ = self.router(&caller).listen(&mut listeners, &sender).await;
            }
        };
        let task = AbortOnDropHandle::<Option<()>>::new(tokio::spawn(
            closed.run_until_cancelled_owned(follow),
        ));
        Ok(event_stream(stream::poll_fn(move |cx| (&task, events.poll_recv(cx)).1)))
    }
}
