//! Templates: images with their build steps done, booted and saved.

mod booted;
mod build;
mod context;
mod dockerfile;
mod library;
mod record;
mod steps;
mod words;

use std::sync::Arc;

pub(crate) use booted::Booted;
#[cfg(feature = "fuzzing")]
pub(crate) use dockerfile::Dockerfile;
pub(crate) use library::KIND;
pub use library::Library;
pub use record::TemplateRecord;
use space_api::{Caller, OutputListener, requests::NetworkAccess};
use space_core::{Digest, IsolationInfo, Name, Progress, PullPolicy, Result, SandboxId, random};
use space_net::{Gate, Subject};
use space_store::CacheUser;

use crate::{
    capacity::Capacity,
    checkpoints::Checkpoints,
    network::{Gates, InitialRights, template_log},
    record::Spec,
    tasks::{KeyedLock, Tasks},
    vm::{Instance, Origin, Vms},
    volumes::{CacheLease, template_volume},
};

/// Builds and boots templates.
#[derive(Debug)]
pub(crate) struct Templates {
    pub(crate) library: Arc<Library>,
    pub(crate) vms: Arc<Vms>,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) gates: Arc<Gates>,
    pub(crate) tasks: Arc<Tasks>,
    /// Held while the volume with this key is made.
    pub(crate) making: KeyedLock<Digest>,
}

/// One operation that uses the cache. What it has used is not evicted while this lives.
pub(crate) struct Job {
    pub(crate) namespace: Name,
    pub(crate) progress: Progress,
    output: Option<OutputListener>,
    pub(crate) lease: Arc<CacheLease>,
}

impl Job {
    fn print(&self, text: &[u8]) {
        self.output.iter().for_each(|listener| listener(text));
    }
}

impl Templates {
    pub(crate) fn job(&self, caller: &Caller) -> Job {
        Job {
            namespace: caller.namespace.clone(),
            progress: caller.progress.clone(),
            output: caller.output.clone(),
            lease: self.vms.volumes.cache.lease(),
        }
    }

    pub(crate) fn backend(&self) -> &IsolationInfo {
        self.vms.isolation.info()
    }

    /// The template that `source` names, or else an unnamed one that is only that image.
    pub(crate) async fn find(
        &self,
        job: &Job,
        source: &str,
        pull: Option<PullPolicy>,
    ) -> Result<TemplateRecord> {
        if let Some(name) = source.parse().ok().filter(|_| source != "scratch") {
            let record = self.library.get(&job.namespace, &name)?;
            // It may be removed or built again meanwhile.
            for volume in record.volumes(self.backend())? {
                job.lease.keep(volume).await;
            }
            return Ok(record);
        }
        let mut registries = self.gates.config.registries().await;
        registries.pull = pull.unwrap_or(registries.pull);
        let image = job.lease.images(job.progress.clone()).import_with(source, &registries).await?;
        TemplateRecord::of_image(source, image)
    }

    /// The gate of the VMs that build and boot a template. `access` has the values of secrets.
    fn gate(
        &self,
        job: &Job,
        record: &TemplateRecord,
        access: &NetworkAccess,
    ) -> Result<Arc<Gate>> {
        let subject = Subject {
            namespace: job.namespace.clone(),
            sandbox: SandboxId::from_bytes(random()),
            log: template_log(&record.name.parse().unwrap_or_default()),
        };
        let (_, rights) = record.reach.clone().unwrap_or_default();
        self.gates.create(subject, &InitialRights { rights, ..Default::default() }.with(access))
    }

    /// Boots the disk that a template's last step left.
    async fn boot_disk(
        &self,
        record: &TemplateRecord,
        gate: &Arc<Gate>,
        spec: &Spec,
    ) -> Result<Instance> {
        let mut origin = Origin::Blank;
        if let Some(disk) = record.disk.map(template_volume).transpose()? {
            self.vms.check_disk_format(record.disk_format.as_deref())?;
            self.vms.volumes.remote.fetch(&gate.subject().namespace, &disk).await?;
            origin = Origin::Disk(self.vms.volumes.path(&disk));
        }
        self.vms.start(gate, spec, origin, false).await
    }
}
