//! Gives a sandbox a VM: a new one, or one that an earlier runtime left running.

use std::sync::Arc;

use space_api::types::EventKind;
use space_core::{Error, ErrorKind, Result};
use space_net::Authority;

use super::Lifecycle;
use crate::{
    checkpoints::COLD_BOOT_REMEDY,
    record::{Record, VmRecord},
    sandboxes::{EntryState, OperationLock, SandboxEntry, VmHandle},
    vm::{Instance, Origin},
};

impl Lifecycle {
    /// Registers a stored sandbox on this host. The caller must reconcile it.
    pub(crate) async fn enroll(
        &self,
        record: Record,
        generation: u64,
        vm: VmHandle,
    ) -> Result<Arc<SandboxEntry>> {
        let head_pin = match record.head_checkpoint() {
            Some(id) => self.checkpoints.store.pin_head(id).await?,
            None => None,
        };
        let entry = self.gates.new_entry(record, None)?;
        {
            let mut state = entry.state();
            self.sandboxes.store.restore_secrets(&state.record, &entry.gate)?;
            state.generation = generation;
            state.vm = vm;
            state.head_pin = head_pin;
        }
        self.sandboxes.insert_stored(entry.clone());
        Ok(entry)
    }

    /// What a VM of the head starts from, and the certificate authority that its guest trusts.
    pub(super) async fn head_origin(&self, record: &Record) -> Result<(Origin, Option<Authority>)> {
        let (directory, manifest) = self.checkpoints.open_head(record).await?;
        manifest.verify(&directory, record.head_has_memory()).await?;
        let origin = self.checkpoints.origin(&manifest, directory, record.head_has_memory())?;
        // A booted template may have been made again, with another authority.
        Ok((origin, manifest.authority_for(&record.namespace).or(record.spec.authority.clone())))
    }

    pub(super) async fn start_from_head(self: &Arc<Self>, lock: &OperationLock) -> Result<()> {
        let (origin, authority) = self.head_origin(&lock.entry.record()).await?;
        self.start(lock, origin, None, |record| record.spec.authority = authority.clone()).await
    }

    /// Starts a VM, and swaps it for any current one in the commit that stores `change`. After a crash,
    /// the next runtime destroys whichever of the two the stored record does not name.
    ///
    /// `waiting` is a VM that was already started from `origin`. It is used unless it has died.
    pub(crate) async fn start(
        self: &Arc<Self>,
        lock: &OperationLock,
        origin: Origin,
        waiting: Option<Instance>,
        change: impl Fn(&mut Record),
    ) -> Result<()> {
        let entry = &lock.entry;
        let mut record = entry.record();
        change(&mut record);
        let is_restore = origin.has_memory();
        let started = match resume(waiting).await {
            Some(instance) => Ok(instance),
            None => self.vms.start(&entry.gate, &record.spec, origin, record.frozen).await,
        };
        let instance = Arc::new(started.map_err(|error| match error.kind() {
            ErrorKind::VmFailed if is_restore => error.with_remedy(COLD_BOOT_REMEDY),
            _ => error,
        })?);

        let install = async {
            let notice = Box::pin(self.prepare(entry, &instance, &record, is_restore)).await?;
            let change = |record: &mut Record| {
                change(record);
                notice.into_iter().for_each(|it| record.notify(it));
            };
            self.install(entry, &instance, change).await
        };
        match install.await {
            Ok(old) => self.destroy_vm(old, record.vm, entry.interrupted("rewound")).await,
            Err(error) => {
                instance.stop(error.clone()).await;
                Err(error)
            }
        }
    }

    /// Runs what a guest needs before its first call. A sandbox that exists must be able to wake even
    /// if that fails, so that its owner can repair it. Returns any notice for that caller.
    async fn prepare(
        &self,
        entry: &SandboxEntry,
        instance: &Instance,
        record: &Record,
        is_restore: bool,
    ) -> Result<Option<String>> {
        if record.frozen {
            return Ok(None);
        }
        let mut notice = None;
        let is_new = entry.state().generation == 0;
        let guest = instance.target(&record.spec.settings);
        let prepare = async {
            if !is_restore {
                notice = self.checkouts.repair(record, &guest).await;
            }
            if is_new && record.make_checkout {
                self.checkouts.make(entry, &guest).await?;
                // Otherwise a crash could leave the checkout's files empty, which would look like user changes.
                instance.sync().await?;
            }
            if is_new && record.make_workdir {
                guest.make_workdir(&record.spec.settings).await?;
            }
            match is_restore {
                true => record.spec.startup.run_after_restore(&guest, self.vms.guest_timeout).await,
                false => record.spec.startup.start(&guest).await,
            }
        };
        let is_usable = || instance.end_reason().is_none() && instance.processors.held().is_none();
        match instance.unless_held(prepare).await {
            Err(error) if !is_new && is_usable() => self.sandboxes.emit_failure(entry, error),
            prepared => prepared?,
        }
        Ok(notice)
    }

    /// Stores that a sandbox has this VM, and returns the one that it had.
    async fn install(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        instance: &Arc<Instance>,
        change: impl FnOnce(&mut Record),
    ) -> Result<VmHandle> {
        let is_durable = entry.state().record.durable;
        let mut released = Ok(());
        if is_durable {
            instance.make_disk_durable().await?;
            // Detach the VMM before the commit, so that a stored VM survives the exit of this process.
            released = instance.machine.release();
        }
        let store = |record: &mut Record| {
            change(record);
            let key = instance.volume.key().into();
            record.vm = Some(VmRecord { key, backend: instance.backend.clone() });
            record.work_is_saved = false;
            record.has_disk_failed = false;
        };
        let swap = |state: &mut EntryState| {
            state.touch();
            state.activity.cpu = None;
            std::mem::replace(&mut state.vm, VmHandle::Instance(instance.clone()))
        };
        let old = self.sandboxes.commit_then(entry, store, swap).await?;
        self.vms.warm.release(entry.id);
        if is_durable {
            instance.keep();
        }
        if let Err(error) = released {
            self.sandboxes.emit_failure(entry, error);
        }
        self.settle_when_ended(entry, instance);
        Ok(old)
    }

    /// Ends a VM that no record names any more, and removes its files.
    pub(super) async fn destroy_vm(
        &self,
        handle: VmHandle,
        vm: Option<VmRecord>,
        reason: Error,
    ) -> Result<()> {
        match (handle, vm) {
            (VmHandle::Instance(instance), _) => instance.stop(reason).await,
            (VmHandle::Unadopted(machine), Some(vm)) => {
                self.vms.destroy(Some(&*machine), &vm.volume()?).await
            }
            (_, Some(vm)) => self.vms.destroy(None, &vm.volume()?).await,
            (_, None) => {}
        }
        Ok(())
    }

    fn settle_when_ended(self: &Arc<Self>, entry: &Arc<SandboxEntry>, instance: &Instance) {
        let lifecycle = Arc::downgrade(self);
        let entry = Arc::downgrade(entry);
        let ended = instance.ended.clone();
        tokio::spawn(async move {
            ended.cancelled().await;
            if let Some((lifecycle, entry)) = lifecycle.upgrade().zip(entry.upgrade()) {
                lifecycle.settle_later(entry);
            }
        });
    }

    pub(super) async fn adopt(self: &Arc<Self>, lock: &OperationLock) -> Result<()> {
        let entry = &lock.entry;
        let Record { vm, spec, .. } = entry.record();
        let handle = entry.state().vm.clone();
        let (VmHandle::Unadopted(machine), Some(vm)) = (handle, vm) else { return Ok(()) };
        match self.vms.adopt(&entry.gate, &spec, machine.clone(), vm).await {
            Ok(instance) => {
                self.settle_when_ended(entry, &instance);
                entry.state().vm = VmHandle::Instance(Arc::new(instance));
                self.sandboxes.emit(entry, EventKind::Adopted);
            }
            Err(error) if error.kind() == ErrorKind::VmFailed => {
                machine.kill().await;
                entry.state().vm = VmHandle::None;
            }
            // A guest that hangs may recover, and a rewind or a removal works without it.
            Err(error) => return Err(error.during("cannot adopt its VM")),
        }
        Ok(())
    }
}

async fn resume(waiting: Option<Instance>) -> Option<Instance> {
    let instance = waiting?;
    let Err(error) = instance.set_paused(false).await else { return Some(instance) };
    tracing::warn!(%error, "a member of a pool does not run");
    instance.stop(error).await;
    None
}
