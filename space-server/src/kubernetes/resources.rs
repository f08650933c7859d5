//! The three kinds. Their schemas are in the chart, and say which fields cannot change.

use std::collections::BTreeMap;

use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use space_sandbox::{BuildTemplate, Error, ErrorKind, Policy, Result, Runtime, SetPool, Size};

use super::{Reconcilable, Status};
use crate::call::invalid;

/// The label of a sandbox that has the uid of its resource. No other is changed or removed.
const OWNER: &str = "space.kubernetes";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Sizes {
    cpus: Option<u32>,
    memory: Option<String>,
    disk: Option<String>,
}

/// Gives a builder the sizes that are set.
macro_rules! sized {
    ($builder:expr, $sizes:expr) => {{
        let [memory, disk] = [&$sizes.memory, &$sizes.disk]
            .map(|it| it.as_deref().map(str::parse::<Size>).transpose());
        let builder = $sizes.cpus.into_iter().fold($builder, |it, cpus| it.cpus(cpus));
        let builder = memory?.into_iter().fold(builder, |it, size| it.memory(size));
        disk?.into_iter().fold(builder, |it, size| it.disk(size))
    }};
}

fn was_made(resource: &impl Reconcilable) -> bool {
    resource.status().is_some_and(|it| it.observed_generation.is_some())
}

/// It is read here, so that a mistake fails its own resource and not the watch of all.
fn policy(policy: &Option<Value>) -> Result<Option<Policy>> {
    let read = |it: &Value| {
        Policy::deserialize(it).map_err(|error| invalid("the policy is wrong").caused_by(error))
    };
    policy.as_ref().map(read).transpose()
}

#[derive(Clone, Debug, Serialize, Deserialize, CustomResource)]
#[kube(group = "space.internal", version = "v1", kind = "SandboxTemplate", namespaced)]
#[kube(status = "Status", schema = "disabled")]
#[serde(rename_all = "camelCase")]
pub(super) struct TemplateSpec {
    image: String,
    #[serde(default)]
    run: Vec<String>,
    start: Option<String>,
    ready: Option<String>,
    policy: Option<Value>,
    #[serde(flatten)]
    sizes: Sizes,
}

impl Reconcilable for SandboxTemplate {
    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }

    async fn make(&self, runtime: &Runtime, has_changed: bool) -> Result<Status> {
        let spec = &self.spec;
        let templates = runtime.templates();
        match templates.get(&self.name_any()).await {
            Ok(_) if !has_changed => return Ok(self.status.clone().unwrap_or_default()),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let build = sized!(templates.build(self.name_any()).image(&spec.image), spec.sizes);
        let build = policy(&spec.policy)?.into_iter().fold(build, BuildTemplate::policy);
        let build = spec.run.iter().fold(build, BuildTemplate::run);
        let build = spec.start.iter().fold(build, BuildTemplate::start);
        let built = spec.ready.iter().fold(build, BuildTemplate::ready).await?;
        Ok(Status { notice: built.notice().map(String::from), ..Status::default() })
    }

    async fn remove(&self, runtime: &Runtime) -> Result<()> {
        if was_made(self) { runtime.templates().remove(&self.name_any()).await } else { Ok(()) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, CustomResource)]
#[kube(group = "space.internal", version = "v1", kind = "SandboxPool", namespaced)]
#[kube(status = "Status", schema = "disabled")]
pub(super) struct PoolSpec {
    template: String,
    size: u32,
    max: Option<u32>,
    warm: Option<String>,
}

impl Reconcilable for SandboxPool {
    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }

    async fn make(&self, runtime: &Runtime, has_changed: bool) -> Result<Status> {
        let spec = &self.spec;
        let pools = runtime.pools();
        let size = runtime.templates().get(&spec.template).await?.resources();
        let is_it =
            |it: &space_sandbox::PoolInfo| it.template == spec.template && it.resources == size;
        let pool = match pools.list().await?.into_iter().find(is_it).filter(|_| !has_changed) {
            Some(pool) => pool,
            None => {
                let set =
                    spec.max.into_iter().fold(pools.set(&spec.template, spec.size), SetPool::max);
                spec.warm.iter().fold(set, SetPool::warm).await?
            }
        };
        pool.failure.map_or(Ok(Status { ready: Some(pool.ready), ..Status::default() }), Err)
    }

    async fn remove(&self, runtime: &Runtime) -> Result<()> {
        if was_made(self) {
            runtime.pools().set(&self.spec.template, 0).await.map(drop)
        } else {
            Ok(())
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
enum Wanted {
    #[default]
    Running,
    Paused,
    Suspended,
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize, CustomResource)]
#[kube(
    group = "space.internal",
    version = "v1",
    kind = "Sandbox",
    plural = "sandboxes",
    namespaced
)]
#[kube(status = "Status", schema = "disabled")]
pub(super) struct SandboxSpec {
    template: String,
    #[serde(default)]
    state: Wanted,
    #[serde(default)]
    env: BTreeMap<String, String>,
    policy: Option<Value>,
    #[serde(flatten)]
    sizes: Sizes,
}

impl Sandbox {
    /// `None` if the name is free.
    async fn find(&self, runtime: &Runtime) -> Result<Option<space_sandbox::Sandbox>> {
        let sandbox = match runtime.sandboxes().get(&self.name_any()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            sandbox => sandbox?,
        };
        if sandbox.inspect().await?.labels.get(OWNER) != self.metadata.uid.as_ref() {
            let message = format!(
                "there is a sandbox named {} that this resource did not make",
                self.name_any()
            );
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        Ok(Some(sandbox))
    }
}

impl Reconcilable for Sandbox {
    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }

    /// A call may wake a sandbox, so its state is set only when the resource changes.
    async fn make(&self, runtime: &Runtime, has_changed: bool) -> Result<Status> {
        let spec = &self.spec;
        let policy = policy(&self.spec.policy)?.unwrap_or_default();
        let (sandbox, is_new) = match self.find(runtime).await? {
            Some(sandbox) => (sandbox, false),
            None => {
                let create = sized!(runtime.sandboxes().create(&spec.template), spec.sizes);
                let create = spec.env.iter().fold(create, |it, (name, value)| it.env(name, value));
                let uid = self.uid().unwrap_or_default();
                let create = create.name(self.name_any()).label(OWNER, &uid).idempotency_key(uid);
                (create.policy(policy.clone()).await?, true)
            }
        };
        if has_changed && sandbox.policy().await? != policy {
            sandbox.set_policy(policy).await?;
        }
        match spec.state {
            _ if !has_changed && !is_new => {}
            Wanted::Running => sandbox.resume().await?,
            Wanted::Paused => sandbox.pause().await?,
            Wanted::Suspended => sandbox.suspend().await?,
            Wanted::Stopped => sandbox.stop().await?,
        }
        let info = sandbox.inspect().await?;
        let id = Some(info.id.to_string());
        let state = Some(format!("{:?}", info.state));
        info.failure.map_or(Ok(Status { id, state, node: info.node, ..Status::default() }), Err)
    }

    async fn remove(&self, runtime: &Runtime) -> Result<()> {
        // A create may still be in progress. It is idempotent, so repeating it waits for it to finish.
        let reason = self.status.iter().flat_map(|it| &it.conditions).map(|it| &*it.reason).next();
        if !was_made(self)
            && matches!(reason, None | Some("Unavailable" | "Interrupted"))
            && let Err(error) = self.make(runtime, false).await
            && error.kind() == ErrorKind::Unavailable
        {
            return Err(error);
        }
        match self.find(runtime).await {
            Ok(Some(sandbox)) => sandbox.removal().keep_disk().await.map(drop),
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }
}
