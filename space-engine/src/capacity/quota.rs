//! Checks what a namespace has against its quota.

use space_api::types::{Quota, Reason};
use space_core::{Name, Resources, Result, Size};
use tokio::sync::OwnedMutexGuard;

use super::Capacity;
use crate::{
    access::check_limit, checkpoints::CheckpointIndex, record::Desired, sandboxes::SandboxEntry,
};

/// What some sandboxes have together.
#[derive(Default)]
struct Totals {
    sandboxes: u32,
    disk: u64,
    cpus: u32,
    memory: u64,
}

impl Totals {
    fn add(&mut self, size: Resources, exists: bool, has_vm: bool) {
        if exists {
            self.sandboxes += 1;
            self.disk += size.disk().as_bytes();
        }
        if has_vm {
            self.cpus += size.cpus();
            self.memory += size.memory().as_bytes();
        }
    }
}

impl Capacity {
    /// Whether a sandbox may have the size `wanted`. Processors and memory count only `with_vm`.
    pub(crate) fn check_quota(
        &self,
        entry: &SandboxEntry,
        wanted: Resources,
        with_vm: bool,
    ) -> Result<()> {
        let namespace = &entry.namespace;
        let quota = self.quotas.of(namespace);
        if quota == Quota::default() {
            return Ok(());
        }
        let mut totals = Totals::default();
        totals.add(wanted, true, true);
        for other in self.sandboxes.matching(|it| it.namespace == *namespace && it.id != entry.id) {
            let state = other.state();
            let size = state.admitted.unwrap_or(state.record.spec.resources);
            let has_vm = state.record.desired.needs_vm() || state.admitted.is_some();
            totals.add(size, state.record.desired != Desired::Removed, has_vm);
        }
        let is_new = self.sandboxes.get(entry.id).is_none();
        let grows = is_new || wanted.disk() > entry.state().record.spec.resources.disk();
        check_limit(namespace, "sandboxes", totals.sandboxes, quota.sandboxes.filter(|_| is_new))?;
        check_limit(namespace, "disk", Size::bytes(totals.disk), quota.disk.filter(|_| grows))?;
        check_limit(namespace, "CPUs", totals.cpus, quota.cpus.filter(|_| with_vm))?;
        check_limit(
            namespace,
            "memory",
            Size::bytes(totals.memory),
            quota.memory.filter(|_| with_vm),
        )
    }

    /// Checks pools against the quota: their total `memory` must fit its memory limit, and the disk
    /// and CPUs of one member must fit too.
    pub(crate) fn check_pool_quota(
        &self,
        namespace: &Name,
        member: Resources,
        memory: Size,
    ) -> Result<()> {
        let quota = self.quotas.of(namespace);
        check_limit(namespace, "disk", member.disk(), quota.disk)?;
        check_limit(namespace, "CPUs", member.cpus(), quota.cpus)?;
        check_limit(namespace, "memory in pools", memory, quota.memory)
    }

    /// Admits a VM that builds or boots a template. Under a quota, its size alone must fit the limits,
    /// and other VMs of its `kind` in the namespace wait until the returned guard is dropped.
    pub(crate) async fn admit_template_vm(
        &self,
        namespace: &Name,
        kind: &'static str,
        size: Resources,
    ) -> Result<Option<OwnedMutexGuard<()>>> {
        let quota = self.quotas.of(namespace);
        check_limit(namespace, "disk", size.disk(), quota.disk)?;
        check_limit(namespace, "CPUs", size.cpus(), quota.cpus)?;
        check_limit(namespace, "memory", size.memory(), quota.memory)?;
        if quota == Quota::default() {
            return Ok(None);
        }
        Ok(Some(self.exclusive.lock((kind, namespace.clone())).await))
    }

    /// Checks that a namespace may keep one more checkpoint. Others wait until the result is dropped.
    pub(crate) async fn admit_checkpoint(
        &self,
        namespace: &Name,
        checkpoints: &dyn CheckpointIndex,
    ) -> Result<Option<OwnedMutexGuard<()>>> {
        let Some(limit) = self.quotas.of(namespace).checkpoints else { return Ok(None) };
        let guard = self.exclusive.lock(("checkpoint", namespace.clone())).await;
        let all = checkpoints.list(namespace, None).await?;
        let kept = all.iter().filter(|checkpoint| checkpoint.reason() == Reason::Asked).count();
        let wanted = u32::try_from(kept + 1).unwrap_or(u32::MAX);
        check_limit(namespace, "checkpoints", wanted, Some(limit)).map(|()| Some(guard))
    }
}
