//! Opens the engine, and recovers the state that the previous runtime left in the home.

use std::{collections::HashSet, sync::Arc};

use space_core::{Adopt, Document, Machine, Result, Shelf, StateStore, Volume, blocking};

use super::{Engine, Extensions, Settings, assemble::assemble};
use crate::{
    checkpoints::Catalog,
    documents::SingleWriter,
    metadata::Foundation,
    record::{Record, VmRecord},
    sandboxes::VmHandle,
    stored,
    tasks::processors,
    upkeep,
};

impl Engine {
    /// Opens the engine of a host that is alone, with the `records` of its sandboxes.
    ///
    /// It returns once it knows what there is. Sandboxes are adopted and recovered in the background.
    pub async fn open(
        settings: Settings,
        state: Arc<dyn StateStore>,
        records: Vec<Document>,
    ) -> Result<Arc<Self>> {
        let catalog = Arc::new(Catalog::open(settings.storage.clone(), state.clone()).await?);
        let extensions = Extensions::single_host(
            &settings.home,
            state.clone(),
            catalog.clone(),
            &settings.network,
        );
        let foundation = Foundation::new(state, Arc::new(SingleWriter));
        Self::open_extended(settings, &foundation, catalog, extensions, records).await
    }

    /// As [`open`](Self::open), for a host that shares its state.
    pub async fn open_extended(
        settings: Settings,
        foundation: &Foundation,
        catalog: Arc<Catalog>,
        extensions: Extensions,
        records: Vec<Document>,
    ) -> Result<Arc<Self>> {
        let engine = Arc::new(assemble(settings, foundation, catalog, extensions)?);
        foundation.documents.load().await?;
        engine.disk_watch.start(&engine.upkeep.reclaimer).await;
        engine.workspaces.finish_applies().await;
        engine.load(records).await?;
        engine.remove_orphaned_checkpoints().await;
        engine.settle_all().await;
        engine.upkeep.start();
        engine.pools.start_keeper(engine.sandboxes.usage_changed.subscribe());
        Ok(engine)
    }

    /// The VM that an earlier runtime has left running in a volume.
    async fn find_machine(
        &self,
        volume: &Volume,
        record: Option<&Record>,
    ) -> Result<Option<Box<dyn Machine>>> {
        let mut request = Adopt::new(self.vms.volumes.path(volume));
        // With a launch, the backend may move the VM to a process of its own program.
        let own = self.vms.isolation.info();
        let is_own = |vm: &VmRecord| own.is_like(&vm.backend) && own.version == vm.backend.version;
        let record = record.filter(|it| it.vm.as_ref().is_some_and(is_own));
        request.launch = record.and_then(|it| self.vms.cold_launch(&request.dir, &it.spec).ok());
        self.vms.isolation.adopt(request).await
    }

    /// Loads every record, and only then destroys the VMs and scratch volumes that none refers to.
    async fn load(&self, records: Vec<Document>) -> Result<()> {
        let mut garbage =
            HashSet::<_>::from_iter(self.vms.volumes.storage.list(Shelf::Scratch).await?);
        for (record, generation) in decode(records).await? {
            let mut handle = VmHandle::None;
            if let Some(volume) = record.vm.as_ref().map(|vm| vm.volume()).transpose()? {
                garbage.remove(&volume);
                let machine = self
                    .find_machine(&volume, Some(&record))
                    .await
                    .map_err(|error| error.during(record.id))?;
                handle = machine.map_or(handle, |machine| VmHandle::Unadopted(machine.into()));
            }
            self.lifecycle.enroll(record, generation, handle).await?;
        }
        for volume in garbage {
            match self.find_machine(&volume, None).await {
                Ok(machine) => self.vms.destroy(machine.as_deref(), &volume).await,
                Err(error) => {
                    tracing::warn!(%error, %volume, "a VM that no sandbox has is left running")
                }
            }
        }
        Ok(())
    }

    /// Removes the automatic checkpoints of sandboxes that are gone.
    async fn remove_orphaned_checkpoints(&self) {
        let catalog = &self.lifecycle.checkpoints.catalog;
        // With a shared store, their sandboxes may be on other hosts.
        if !self.sandboxes.store.is_shared() {
            let owners =
                HashSet::<_>::from_iter(catalog.listed().into_iter().map(|key| key.sandbox));
            let gone = owners.into_iter().filter(|owner| self.sandboxes.get(*owner).is_none());
            gone.for_each(|owner| catalog.unlist_automatic(owner));
        }
        if let Err(error) = catalog.collect_garbage().await {
            tracing::warn!(%error, "a removed checkpoint stays until the next start");
        }
    }

    /// A sandbox whose time has run out, or whose handles went with the last runtime, is removed
    /// before anyone can see it.
    async fn settle_all(&self) {
        for entry in self.sandboxes.all() {
            let has_lost_handles =
                !entry.state().record.durable && !self.sandboxes.store.is_shared();
            if has_lost_handles || upkeep::is_removal_due(&entry.state()) {
                if let Err(error) = self.lifecycle.remove(&entry).await {
                    self.sandboxes.emit_failure(&entry, error);
                }
            } else if !entry.state().is_settled() {
                self.lifecycle.settle_later(entry);
            }
        }
    }
}

/// Each record with its generation. This is most of the work of opening a large home, so every
/// processor takes a share.
async fn decode(mut documents: Vec<Document>) -> Result<Vec<(Record, u64)>> {
    let decode = |Document { id, generation, body, .. }| {
        Ok((stored::decode(body.as_bytes(), format_args!("the record of {id}"))?, generation))
    };
    let shares = (1..=processors()).rev().map(|left| {
        let share: Vec<_> = documents.drain(..documents.len() / left).collect();
        blocking(move || share.into_iter().map(decode).collect::<Vec<_>>())
    });
    futures::future::join_all(shares).await.into_iter().flatten().collect()
}
