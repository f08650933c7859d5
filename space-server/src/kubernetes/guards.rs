//! Keeps Kubernetes from taking a machine away while its node has sandboxes.
//!
//! A drain passes over the pods of a DaemonSet, so each node gets a guard: an ordinary pod that does
//! nothing. A PodDisruptionBudget refuses to evict one whose node has anything to lose. When the
//! machine is cordoned, the node is drained, and then its guard is deleted.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node as Machine, Pod, PodTemplate};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams},
    runtime::{
        WatchStreamExt,
        reflector::{self, ObjectRef, Store},
        watcher,
    },
};
use serde_json::json;
use space_core::root_cause;
use space_sandbox::{NodeInfo, Nodes, Result};

use super::failed;

/// The label that has the name of a guard's template.
const GUARD: &str = "space.internal/guard";
/// The label by which the budget selects guards: `empty`, `occupied` or `draining`.
const STATE: &str = "space.internal/state";
/// Autoscalers put one of these on a machine that they are about to remove, and may not cordon it.
const LEAVING: [&str; 2] = ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"];
const INTERVAL: Duration = Duration::from_secs(2);

/// What is known of one machine and its node.
#[derive(Clone, Copy, Debug, Default)]
struct Situation<'a> {
    is_cordoned: bool,
    is_draining: bool,
    /// Whether the node has no sandbox, and no checkpoint that the bucket lacks.
    is_empty: bool,
    /// The state of its guard, if it has one.
    guard: Option<&'a str>,
    /// Whether that has been evicted, and is in its grace period.
    is_guard_ending: bool,
    /// Whether the kubelet has given up on it. No budget holds such a pod.
    is_guard_dead: bool,
}

#[derive(Debug, PartialEq)]
enum Step {
    Drain,
    Admit,
    CreateGuard(&'static str),
    LabelGuard(&'static str),
    DeleteGuard,
    /// With its grace period, for which it still holds a drain.
    RetireGuard,
}

impl Situation<'_> {
    fn next_step(self) -> Option<Step> {
        let state = match self {
            Self { is_cordoned: true, .. } => "draining",
            Self { is_empty: true, .. } => "empty",
            _ => "occupied",
        };
        // A node that someone else drains has kept its guard, in another state.
        let was_drained_here = self.guard.is_none_or(|state| state == "draining");
        match self {
            Self { is_guard_dead: true, .. } => Some(Step::DeleteGuard),
            Self { is_cordoned: true, is_draining: true, is_empty: true, guard, .. } => {
                guard.map(|_| Step::DeleteGuard)
            }
            Self { is_cordoned: false, is_draining: true, .. } if was_drained_here => {
                Some(Step::Admit)
            }
            Self { is_cordoned: false, is_guard_ending: true, .. } => Some(Step::DeleteGuard),
            Self { guard: None, .. } if !(self.is_cordoned && self.is_empty) => {
                Some(Step::CreateGuard(state))
            }
            Self { guard: Some(old), .. } if old != state => Some(Step::LabelGuard(state)),
            Self { is_cordoned: true, is_draining: false, .. } => Some(Step::Drain),
            _ => None,
        }
    }
}

fn is_cordoned(machine: &Machine) -> bool {
    machine.spec.as_ref().is_some_and(|spec| {
        let mut taints = spec.taints.iter().flatten();
        spec.unschedulable == Some(true) || taints.any(|taint| LEAVING.contains(&&*taint.key))
    })
}

fn is_dead(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Failed" | "Succeeded"))
}

struct Guards {
    nodes: Nodes,
    /// The name of the PodTemplate.
    template: String,
    templates: Api<PodTemplate>,
    pods: Api<Pod>,
    machines: Store<Machine>,
    guards: Store<Pod>,
}

/// Guards every node with a pod from the PodTemplate `template` in `namespace`. It never returns.
pub(super) async fn run(client: Client, nodes: Nodes, namespace: &str, template: &str) {
    let pods = Api::namespaced(client.clone(), namespace);
    let own = watcher::Config::default().labels(&format!("{GUARD}={template}"));
    let (machines, follow_machines) = follow(Api::all(client.clone()), Default::default());
    let (guards, follow_guards) = follow(pods.clone(), own);
    let templates = Api::namespaced(client, namespace);
    let all = Guards { nodes, template: template.into(), templates, pods, machines, guards };
    let keep_up = async {
        let _ = tokio::join!(all.machines.wait_until_ready(), all.guards.wait_until_ready());
        loop {
            if let Err(error) = all.pass().await {
                tracing::warn!(%error, "the nodes are not guarded");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    };
    tokio::join!(follow_machines, follow_guards, keep_up);
}

/// A copy of some resources, and the work that keeps it up to date.
fn follow<K>(api: Api<K>, which: watcher::Config) -> (Store<K>, impl Future<Output = ()>)
where
    K: Resource<DynamicType = ()> + Clone + std::fmt::Debug + serde::de::DeserializeOwned,
    K: Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(api, which).default_backoff().reflect(writer);
    let log = async |event: watcher::Result<_>| {
        if let Err(error) = event {
            tracing::warn!(kind = %K::kind(&()), error = root_cause(&error), "a watch has failed");
        }
    };
    (store, events.for_each(log))
}

impl Guards {
    /// Takes one step for each node. One that fails does not hold up the others.
    async fn pass(&self) -> Result<()> {
        // A node that is replaced shares its name with its successor for a while.
        let mut nodes = BTreeMap::<String, Vec<NodeInfo>>::new();
        for node in self.nodes.list().await? {
            nodes.entry(node.name.clone()).or_default().push(node);
        }
        let machine_of = |pod: &Pod| pod.spec.as_ref()?.node_name.clone();
        let mut guards: BTreeMap<_, _> =
            self.guards.state().into_iter().filter_map(|it| Some((machine_of(&it)?, it))).collect();
        let mut outcome = Ok(());
        for (name, nodes) in nodes {
            let Some(machine) = self.machines.get(&ObjectRef::new(&name)) else { continue };
            let guard = guards.remove(&name);
            let situation = Situation {
                is_cordoned: is_cordoned(&machine),
                is_draining: nodes.iter().all(|node| node.draining),
                is_empty: nodes.iter().all(|node| node.sandboxes + node.local_checkpoints == 0),
                guard: guard.as_ref().map(|it| it.labels().get(STATE).map_or("", String::as_str)),
                is_guard_ending: guard.iter().any(|it| it.metadata.deletion_timestamp.is_some()),
                is_guard_dead: guard.as_deref().is_some_and(is_dead),
            };
            if let Some(step) = situation.next_step() {
                outcome = outcome.and(self.take(step, &name).await);
            }
        }
        // A node that has lost its lease may yet return with the only copy of a checkpoint.
        for (name, guard) in guards {
            let step = match guard.labels().get(STATE).map(String::as_str) {
                Some("empty") => Step::DeleteGuard,
                _ if guard.metadata.deletion_timestamp.is_some() => continue,
                _ => Step::RetireGuard,
            };
            outcome = outcome.and(self.take(step, &name).await);
        }
        outcome
    }

    async fn take(&self, step: Step, node: &str) -> Result<()> {
        tracing::info!(node, ?step, "guarding");
        let name = format!("{}-{node}", self.template);
        let taken = match step {
            Step::Admit => return self.nodes.admit(node).await,
            Step::Drain => {
                // The node goes on by itself, and later passes see how far it has come.
                let begun = tokio::time::timeout(INTERVAL, self.nodes.drain(node)).await;
                return begun.unwrap_or(Ok(()));
            }
            Step::CreateGuard(state) => self.create(&name, node, state).await,
            Step::LabelGuard(state) => {
                let patch = Patch::Merge(json!({ "metadata": { "labels": { STATE: state } } }));
                self.pods.patch(&name, &PatchParams::default(), &patch).await.map(drop)
            }
            Step::DeleteGuard => {
                self.pods.delete(&name, &DeleteParams::default().grace_period(0)).await.map(drop)
            }
            Step::RetireGuard => self.pods.delete(&name, &DeleteParams::default()).await.map(drop),
        };
        taken.map_err(|error| failed(error).during(format!("the guard of {node}")))
    }

    async fn create(&self, name: &str, node: &str, state: &str) -> kube::Result<()> {
        let template = self.templates.get(&self.template).await?;
        // `kubectl drain` stops at a pod that has no controller.
        let owner = template.controller_owner_ref(&());
        let template = template.template.unwrap_or_default();
        let metadata = template.metadata.unwrap_or_default();
        let mut pod = Pod { metadata, spec: template.spec, status: None };
        pod.metadata.name = Some(name.into());
        pod.owner_references_mut().extend(owner);
        pod.labels_mut().insert(GUARD.into(), self.template.clone());
        pod.labels_mut().insert(STATE.into(), state.into());
        pod.spec.get_or_insert_default().node_name = Some(node.into());
        self.pods.create(&PostParams::default(), &pod).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::{Step::*, *};

    /// The steps that are taken until there is no other, when no sandbox moves meanwhile.
    fn steps(mut now: Situation<'_>) -> Vec<Step> {
        let step = || {
            let step = now.next_step()?;
            match step {
                Drain | Admit => now.is_draining = step == Drain,
                CreateGuard(state) | LabelGuard(state) => now.guard = Some(state),
                DeleteGuard | RetireGuard => {
                    (now.guard, now.is_guard_ending, now.is_guard_dead) = (None, false, false)
                }
            }
            Some(step)
        };
        std::iter::from_fn(step).take(9).collect()
    }

    #[test]
    fn a_guard_goes_only_once_its_node_is_drained() {
        let busy = Situation { guard: Some("occupied"), ..Situation::default() };
        let cordoned = Situation { is_cordoned: true, ..busy };
        assert_eq!(steps(Situation::default()), [CreateGuard("occupied")]);
        assert_eq!(steps(Situation { is_empty: true, ..busy }), [LabelGuard("empty")]);
        assert_eq!(steps(cordoned), [LabelGuard("draining"), Drain]);
        assert_eq!(steps(Situation { is_guard_ending: true, ..cordoned }), steps(cordoned));
        assert_eq!(steps(Situation { guard: None, ..cordoned }), [CreateGuard("draining"), Drain]);
        let dead = Situation { is_guard_dead: true, ..cordoned };
        assert_eq!(steps(dead), [DeleteGuard, CreateGuard("draining"), Drain]);
        let empty = Situation { is_empty: true, ..cordoned };
        assert_eq!(steps(empty), [LabelGuard("draining"), Drain, DeleteGuard]);
        assert_eq!(steps(Situation { guard: None, ..empty }), [Drain]);
    }

    #[test]
    fn only_a_node_that_a_cordon_has_drained_is_admitted_again() {
        let drained = |guard| Situation { is_draining: true, guard, ..Situation::default() };
        assert_eq!(steps(drained(None)), [Admit, CreateGuard("occupied")]);
        assert_eq!(steps(drained(Some("draining"))), [Admit, LabelGuard("occupied")]);
        assert_eq!(steps(drained(Some("occupied"))), []);
        let deleted =
            Situation { guard: Some("occupied"), is_guard_ending: true, ..Default::default() };
        assert_eq!(steps(deleted), [DeleteGuard, CreateGuard("occupied")]);
    }
}
