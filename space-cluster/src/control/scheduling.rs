//! Chooses the node on which a new sandbox starts.

use std::time::{Duration, Instant};

use serde_json::Value;
use space_api::{
    Operation, Route, decode, encode,
    http::is_unanswered,
    op,
    replies::Outcome,
    requests::{Create, Fork, OnCheckpoint, OnSandbox, Remove, Source},
    settings::Sizes,
    types::{SandboxInfo, State},
};
use space_core::{CheckpointId, ErrorKind, Name, Resources, Result, Size};
use space_engine::{access::check_limit, volumes::template_volume};
use space_store::{
    Images,
    fleet::{PlacementRequest, SandboxFilter},
};

use super::routing::{Router, is_refusal};
use crate::{checkpoints, names};

/// How often a request that waits for room asks again.
const RETRY: Duration = Duration::from_millis(250);
/// The placement score of a ready pool member, in cached volumes. It outweighs all of those.
const POOL_WEIGHT: usize = 4;

/// Tries again for as long as there is no room, and the caller is willing to `wait`.
async fn retry_while_full<F: Future<Output = Result<Value>>>(
    wait: Option<Duration>,
    attempt: impl Fn() -> F,
) -> Result<Value> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::HostFull && Some(began.elapsed()) < wait => {
                tokio::time::sleep(RETRY).await
            }
            outcome => return outcome,
        }
    }
}

impl Router<'_> {
    async fn placement_for_checkpoint(
        &self,
        id: CheckpointId,
        sizes: Sizes,
    ) -> Result<PlacementRequest> {
        let row = self.control.shared.db.checkpoints(&[id]).await?.pop();
        let Some(row) = row.filter(|row| row.namespace == self.caller.namespace.as_str()) else {
            return Ok(PlacementRequest::default());
        };
        let manifest = checkpoints::manifest(&row)?;
        Ok(PlacementRequest {
            memory: sizes.over(manifest.spec.resources)?.memory().as_bytes(),
            needs: manifest
                .checkpoint
                .has_memory()
                .then(|| manifest.checkpoint.isolation().clone()),
            near: Some(row.node),
            likes: vec![row.image],
            avoid: Vec::new(),
        })
    }

    /// The placement requirements of a create. An invalid source is left for the node to reject.
    async fn needs(
        &self,
        Create { source, sizes, cold_boot, .. }: &Create,
    ) -> Result<PlacementRequest> {
        let text = if let Source::Text(text) = source { text.as_str() } else { "" };
        if let Ok(id) = text.parse() {
            let needs = self.placement_for_checkpoint(id, *sizes).await?;
            return Ok(PlacementRequest { needs: needs.needs.filter(|_| !cold_boot), ..needs });
        }
        let namespace = &self.caller.namespace;
        let mut resources = sizes.over(Resources::default())?;
        let mut likes = Vec::new();
        if let Ok(name) = text.parse()
            && let Ok(template) = self.control.metadata.library.get(namespace, &name)
        {
            resources = template.resources(*sizes)?;
            for volume in template
                .booted
                .map(template_volume)
                .into_iter()
                .chain([Images::volume(template.spec.image)])
            {
                likes.push(names::volume(&volume?));
            }
            likes.extend(std::iter::repeat_n(names::pool(namespace, &name), POOL_WEIGHT));
        }
        Ok(PlacementRequest {
            memory: resources.memory().as_bytes(),
            likes,
            ..PlacementRequest::default()
        })
    }

    /// Starts a sandbox on the best node, and tries the next if it is full, incompatible or down.
    async fn start(
        &self,
        route: &Route,
        fields: &Value,
        mut needs: PlacementRequest,
    ) -> Result<Value> {
        let db = &self.control.shared.db;
        let mut refusal = None;
        loop {
            let chosen = db.choose(&needs, None).await;
            let node = chosen
                .map_err(|error| refusal.take().filter(|_| is_refusal(&error)).unwrap_or(error))?;
            let started =
                self.peer(&node.url.unwrap_or_default()).send(route, fields.clone()).await;
            if started.is_err() {
                let _ = db.refund(&node.id, &needs).await;
            }
            match started {
                Err(error) if is_refusal(&error) || is_unanswered(&error) => {
                    refusal = (error.kind() != ErrorKind::HostFull).then_some(error);
                }
                outcome => return outcome,
            }
            needs.avoid.push(node.id);
        }
    }

    pub(super) async fn browse(&self, request: OnCheckpoint) -> Result<Value> {
        let needs = self.placement_for_checkpoint(request.checkpoint, Sizes::default()).await?;
        self.start(
            op::BrowseCheckpoint::ROUTE,
            &encode(&request)?,
            PlacementRequest { needs: None, ..needs },
        )
        .await
    }

    pub(super) async fn create(&self, mut request: Create) -> Result<Value> {
        let wait = request.wait.take();
        let needs = self.needs(&request).await?;
        // Fail at once if the sandbox alone exceeds the memory quota, as waiting would not help.
        let namespace = &self.caller.namespace;
        let quota = self.control.foundation.quotas.of(namespace);
        check_limit(namespace, "memory", Size::bytes(needs.memory), quota.memory)?;
        retry_while_full(wait, || self.try_create(&request, &needs)).await
    }

    /// The id of the sandbox that has a request's idempotency key.
    async fn created_earlier(&self, request: &Create) -> Result<Option<Name>> {
        let Some(key) = request.key.as_deref().map(names::idempotency_key).transpose()? else {
            return Ok(None);
        };
        let found = self
            .control
            .shared
            .db
            .locate(&self.caller.namespace, SandboxFilter::Keyed(&key), false)
            .await?
            .pop();
        found.map(|it| it.id.to_string().parse()).transpose()
    }

    /// A repeated request goes to the node that has its sandbox.
    async fn try_create(&self, request: &Create, needs: &PlacementRequest) -> Result<Value> {
        let route = op::CreateSandbox::ROUTE;
        let fields = &encode(request)?;
        let earlier = match self.created_earlier(request).await? {
            Some(earlier) => earlier,
            None => match self.start(route, fields, needs.clone()).await {
                // The same request may have come through another control plane at the same moment.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    self.created_earlier(request).await?.ok_or(error)?
                }
                started => return started,
            },
        };
        self.follow(&earlier, false, |peer| async move { peer.send(route, fields.clone()).await })
            .await
    }

    /// The forks that the original's node has no room for start on others.
    pub(super) async fn fork(&self, mut request: Fork) -> Result<Vec<Outcome<SandboxInfo>>> {
        let is_durable = self.caller.makes_durable(request.name.is_some(), request.durable);
        let wait = request.wait.take_if(|_| is_durable);
        let forks: Vec<Outcome<SandboxInfo>> =
            decode(self.ask_owner::<op::ForkSandbox>(&request, false).await?)?;
        let forks = forks.into_iter().map(|fork| self.start_fork(fork, wait));
        Ok(futures::future::join_all(forks).await.into_iter().map(Outcome::from).collect())
    }

    async fn start_fork(
        &self,
        fork: Outcome<SandboxInfo>,
        wait: Option<Duration>,
    ) -> Result<SandboxInfo> {
        let fork = Result::from(fork)?;
        if fork.state != State::Starting {
            return Ok(fork);
        }
        let request = OnSandbox { sandbox: fork.id.to_string().parse()? };
        let resume = async || {
            self.control.shared.db.place(fork.id, &[], false).await?;
            self.ask_owner::<op::ResumeSandbox>(&request, true).await
        };
        if let Err(error) = retry_while_full(wait, resume).await {
            let remove = Remove { sandbox: request.sandbox, force: false, keep_disk: false };
            return self.ask_owner::<op::RemoveSandbox>(&remove, false).await.and(Err(error));
        }
        decode(self.inspect(request).await?)
    }
}
