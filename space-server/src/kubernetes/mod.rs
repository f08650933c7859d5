//! Makes the templates, pools and sandboxes that Kubernetes resources describe.

mod guards;
mod resources;

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::{
    NamespaceResourceScope,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        controller::{self, Action},
        finalizer::{self, Event, finalizer},
        wait::await_condition,
        watcher,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use space_core::root_cause;
use space_sandbox::{Error, ErrorKind, Result, Runtime, serve::Served};

const FINALIZER: &str = "space.internal/remove";
/// Requeue intervals: after a successful reconcile, and after a failure.
const REQUEUE_AFTER: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(5)];
/// How many resources of one kind are worked on at once.
const CONCURRENCY: u16 = 256;

/// The controller of `SandboxTemplate`, `SandboxPool` and `Sandbox`. Run one at a time.
///
/// A resource acts as the operator of the SPACE namespace named like its Kubernetes namespace.
#[derive(Debug)]
pub struct Controller {
    served: Served,
    /// The namespace and name of the guards' PodTemplate.
    guards: Option<(String, String)>,
}

struct Context {
    served: Served,
    client: Client,
}

/// The status of each kind. A field that is `None` is cleared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    /// The last generation that was reconciled successfully.
    observed_generation: Option<i64>,
    conditions: Vec<Condition>,
    id: Option<String>,
    state: Option<String>,
    node: Option<String>,
    ready: Option<u32>,
    notice: Option<String>,
}

trait Reconcilable:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
    fn status(&self) -> Option<&Status>;

    /// Creates the object if it is missing, and applies the whole spec if it `has_changed`.
    fn make(
        &self,
        runtime: &Runtime,
        has_changed: bool,
    ) -> impl Future<Output = Result<Status>> + Send;

    fn remove(&self, runtime: &Runtime) -> impl Future<Output = Result<()>> + Send;
}

fn failed(error: impl std::error::Error + 'static) -> Error {
    Error::new(ErrorKind::Unavailable, format!("Kubernetes failed: {}", root_cause(&error)))
}

impl Controller {
    /// For an embedded runtime, which may be a control plane.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        Ok(Self { served: Served::new(runtime)?, guards: None })
    }

    /// Also drains the node of a machine that is cordoned, and holds the machine's eviction until
    /// that is done. Each node gets a pod for that, from the PodTemplate `name` in `namespace`.
    #[must_use]
    pub fn guard_nodes(self, namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { guards: Some((namespace.into(), name.into())), ..self }
    }

    /// Runs until the runtime is closed. It finds the API server as `kubectl` does, or as a pod does.
    pub async fn run(self) -> Result<()> {
        let client = Client::try_default().await.map_err(failed)?;
        let context = Arc::new(Context { served: self.served.clone(), client: client.clone() });
        let guard = async {
            let (namespace, name) = self.guards.as_ref()?;
            guards::run(client, self.served.runtime().nodes(), namespace, name).await;
            Some(())
        };
        tokio::select! {
            Some(()) = guard => {}
            () = watch::<resources::SandboxTemplate>(context.clone()) => {}
            () = watch::<resources::SandboxPool>(context.clone()) => {}
            () = watch::<resources::Sandbox>(context) => {}
            () = self.served.closed() => {}
        }
        Ok(())
    }
}

async fn watch<K: Reconcilable>(context: Arc<Context>) {
    let all = kube::runtime::Controller::new(
        Api::<K>::all(context.client.clone()),
        watcher::Config::default(),
    );
    let all = all.with_config(controller::Config::default().concurrency(CONCURRENCY));
    let outcomes = all.run(reconcile, |_, _, _| Action::requeue(REQUEUE_AFTER[1]), context);
    let log = async |outcome| match outcome {
        Ok(_) | Err(controller::Error::ObjectNotFound(_)) => {}
        Err(error) => {
            tracing::warn!(kind = %K::kind(&()), error = root_cause(&error), "a resource failed to reconcile")
        }
    };
    outcomes.for_each(log).await
}

async fn reconcile<K: Reconcilable>(
    resource: Arc<K>,
    context: Arc<Context>,
) -> Result<Action, finalizer::Error<Error>> {
    let namespace = resource.namespace().unwrap_or_default();
    let api = Api::<K>::namespaced(context.client.clone(), &namespace);
    let runtime = || {
        Ok::<_, Error>(
            context.served.on_behalf(Some(&namespace), None, None, Some("operator"))?.runtime(),
        )
    };
    let handle = async |event| match event {
        Event::Apply(resource) => apply(&api, &*resource, &runtime()?).await,
        // One that has a name that SPACE refuses has made nothing.
        Event::Cleanup(resource) => match K::remove(&resource, &runtime()?).await {
            Err(error)
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) =>
            {
                Err(error)
            }
            _ => Ok(Action::await_change()),
        },
    };
    finalizer(&api, FINALIZER, resource, handle).await
}

async fn apply<K: Reconcilable>(api: &Api<K>, resource: &K, runtime: &Runtime) -> Result<Action> {
    let before = resource.status().cloned().unwrap_or_default();
    let generation = resource.meta().generation;
    let is_outdated = |now: Option<&K>| now.is_none_or(|now| now.meta().generation != generation);
    let outdated = async {
        tokio::time::sleep(REQUEUE_AFTER[1]).await;
        await_condition(api.clone(), &resource.name_any(), is_outdated).await
    };
    // A build that never ends must not keep its resource from being changed or deleted.
    let made = tokio::select! {
        made = resource.make(runtime, before.observed_generation != generation) => made,
        Ok(_) = outdated => return Ok(Action::requeue(Duration::ZERO)),
    };
    let (mut status, is_ready, reason, message) = match &made {
        Ok(status) => (
            Status { observed_generation: generation, ..status.clone() },
            "True",
            "Made".into(),
            String::new(),
        ),
        Err(error) => (before.clone(), "False", format!("{:?}", error.kind()), error.to_string()),
    };
    let since = before
        .conditions
        .iter()
        .find(|it| it.status == is_ready)
        .map(|it| it.last_transition_time.clone());
    status.conditions = vec![Condition {
        type_: "Ready".into(),
        status: is_ready.into(),
        reason,
        message,
        observed_generation: generation,
        last_transition_time: since.unwrap_or(Time(Timestamp::now())),
    }];
    if status != before {
        let patch = Patch::Merge(serde_json::json!({ "status": status }));
        api.patch_status(&resource.name_any(), &PatchParams::default(), &patch)
            .await
            .map_err(failed)?;
    }
    made.map(|_| Action::requeue(REQUEUE_AFTER[0]))
}
