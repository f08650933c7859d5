//! Quotas for each namespace.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use space_core::{Document, Error, ErrorKind, Name, Resources, Result, Size, lock};

use super::{Caller, Desired, Engine, cell::Cell, registry::Registry};
use crate::{Quota, Reason, api::requests::Nothing, stored};

pub(super) const KIND: &str = "quota";

#[derive(Debug, Default)]
pub(super) struct Limits {
    /// Each with its generation.
    quotas: Mutex<HashMap<Name, (u64, Quota)>>,
}

impl Limits {
    pub(super) fn absorb(&self, document: &Document) -> Result<()> {
        let quota = (document.generation, stored::content(document)?.unwrap_or_default());
        lock(&self.quotas).insert(document.id.parse()?, quota);
        Ok(())
    }

    pub(super) fn of(&self, namespace: &Name) -> (u64, Quota) {
        lock(&self.quotas).get(namespace).copied().unwrap_or_default()
    }
}

/// A share of a quota, held until the record shows it.
pub(super) struct Admitted<'a>(&'a Engine, Arc<Cell>);

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        self.1.live().admitted = None;
        self.0.recount();
    }
}

pub(super) fn within<T: Ord + std::fmt::Display>(
    namespace: &Name,
    what: &str,
    wanted: T,
    most: Option<T>,
) -> Result<()> {
    let Some(most) = most.filter(|most| wanted > *most) else { return Ok(()) };
    let message =
        format!("{what}: {wanted} would be over the quota of {most} for the namespace {namespace}");
    Err(Error::new(ErrorKind::QuotaExceeded, message))
}

impl Engine {
    /// Grants a sandbox a VM of this size, in place of what it has.
    pub(super) fn admit(&self, cell: &Arc<Cell>, resources: Resources) -> Result<Admitted<'_>> {
        let registry = lock(&self.registry);
        self.check_quota(&registry, cell, resources, true)?;
        self.check_budget(&registry, Some(cell), resources)?;
        cell.live().admitted = Some(resources);
        Ok(Admitted(self, cell.clone()))
    }

    /// Only what grows is checked, so that a quota that was lowered strands nothing.
    pub(super) fn check_quota(
        &self,
        registry: &Registry,
        cell: &Cell,
        wanted: Resources,
        with_vm: bool,
    ) -> Result<()> {
        let (namespace, (_, quota)) = (&cell.namespace, self.limits.of(&cell.namespace));
        if quota == Quota::default() {
            return Ok(());
        }
        let (mut count, mut cpus, mut memory, mut disk) =
            (1, wanted.cpus(), wanted.memory().as_bytes(), wanted.disk().as_bytes());
        for other in registry
            .cells
            .values()
            .filter(|other| other.namespace == *namespace && other.id != cell.id)
        {
            let live = other.live();
            let (desired, has) =
                (live.record.desired, live.admitted.unwrap_or(live.record.spec.resources));
            if desired != Desired::Removed {
                (count, disk) = (count + 1, disk + has.disk().as_bytes());
            }
            if desired.needs_vm() || live.admitted.is_some() {
                (cpus, memory) = (cpus + has.cpus(), memory + has.memory().as_bytes());
            }
        }
        let is_new = !registry.cells.contains_key(&cell.id);
        let grows = is_new || wanted.disk() > cell.live().record.spec.resources.disk();
        within(namespace, "sandboxes", count, quota.sandboxes.filter(|_| is_new))?;
        within(namespace, "disk", Size::bytes(disk), quota.disk.filter(|_| grows))?;
        within(namespace, "CPUs", cpus, quota.cpus.filter(|_| with_vm))?;
        within(namespace, "memory", Size::bytes(memory), quota.memory.filter(|_| with_vm))
    }
}

impl Caller {
    /// The pools of a namespace may together have as much `memory` as its sandboxes may, in members
    /// that could become sandboxes.
    pub(super) fn check_pool_quota(&self, member: Resources, memory: Size) -> Result<()> {
        let (namespace, (_, quota)) = (&self.namespace, self.limits.of(&self.namespace));
        within(namespace, "disk", member.disk(), quota.disk)?;
        within(namespace, "CPUs", member.cpus(), quota.cpus)?;
        within(namespace, "memory in pools", memory, quota.memory)
    }

    /// A VM that builds or boots a template is no sandbox. Under a quota it must be no larger than one
    /// could be, and others of its `kind` wait until the result is dropped.
    pub(crate) async fn admit_template_vm(
        &self,
        kind: &str,
        size: Resources,
    ) -> Result<Option<tokio::sync::OwnedMutexGuard<()>>> {
        let (namespace, (_, quota)) = (&self.namespace, self.limits.of(&self.namespace));
        within(namespace, "disk", size.disk(), quota.disk)?;
        within(namespace, "CPUs", size.cpus(), quota.cpus)?;
        within(namespace, "memory", size.memory(), quota.memory)?;
        if quota == Quota::default() {
            return Ok(None);
        }
        Ok(Some(self.turn_to_make(stored::digest(&(kind, namespace))?).await))
    }

    /// Checks that the namespace may keep one more checkpoint. Others wait until the result is dropped.
    pub(super) async fn admit_checkpoint(
        &self,
    ) -> Result<Option<tokio::sync::OwnedMutexGuard<()>>> {
        let Some(most) = self.limits.of(&self.namespace).1.checkpoints else { return Ok(None) };
        let turn = self.turn_to_make(stored::digest(&("checkpoint", &self.namespace))?).await;
        let all = self.checkpoints_in(&self.namespace, None).await?;
        let kept = all.iter().filter(|checkpoint| checkpoint.reason == Reason::Asked).count();
        let kept = u32::try_from(kept + 1).unwrap_or(u32::MAX);
        within(&self.namespace, "checkpoints", kept, Some(most)).map(|()| Some(turn))
    }

    pub(crate) async fn quota(self, _: Nothing) -> Result<Quota> {
        Ok(self.limits.of(&self.namespace).1)
    }

    pub(crate) async fn set_quota(self, quota: Quota) -> Result<()> {
        let _turn = self.turn_to_make(stored::digest(&(KIND, &self.namespace))?).await;
        let generation = self.limits.of(&self.namespace).0 + 1;
        self.store(Document::new(KIND, &self.namespace, generation, stored::encode(&quota)?)).await
    }
}
