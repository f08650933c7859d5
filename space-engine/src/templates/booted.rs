//! A template's saved VM, which sandboxes start from. It is cache: if it cannot be used, it is made again.

use std::{path::Path, sync::Arc};

use space_api::settings::Sizes;
use space_core::{CheckpointId, Digest, Error, ErrorKind, Result, Volume};
use space_net::{Authority, Gate};
use space_store::Images;

use super::{Job, TemplateRecord, Templates};
use crate::{
    checkpoints::Manifest,
    record::Spec,
    vm::{Instance, Origin},
    volumes::template_volume,
};

/// A template whose saved VM is on this host, and is whole.
pub(crate) struct Prepared {
    pub(crate) spec: Spec,
    pub(crate) key: Digest,
    pub(crate) manifest: Manifest,
}

/// A saved VM that is about to be restored, and all that it takes to make that again.
#[derive(Clone, Debug)]
pub(crate) struct Booted {
    pub(crate) template: TemplateRecord,
    /// With the certificate authority that its sandbox will have.
    pub(crate) spec: Spec,
    pub(crate) key: Digest,
    /// Distinguishes this snapshot from a later one of the same template, which has the same key.
    pub(crate) id: CheckpointId,
}

async fn boot_id(directory: &Path) -> Result<CheckpointId> {
    Ok(Manifest::read(directory).await?.checkpoint.id())
}

async fn read_verified(directory: &Path) -> Result<Manifest> {
    let manifest = Manifest::read(directory).await?;
    manifest.verify(directory, true).await.map(|()| manifest)
}

impl Templates {
    /// Restores a saved VM. After a second failure the template is booted again, for one more try.
    /// There must be room for a VM of this size.
    pub(crate) async fn restore(
        &self,
        job: &Job,
        booted: &Booted,
        gate: &Arc<Gate>,
        origin: &Origin,
    ) -> Result<Instance> {
        use ErrorKind::{Corrupt, Incompatible, TimedOut, VmFailed};
        let Booted { template, spec, key, .. } = booted;
        let volume = template_volume(*key)?;
        let directory = self.vms.volumes.path(&volume);
        let mut id = booted.id;
        let mut failures = 0;
        loop {
            let started = self.vms.start(gate, spec, origin.clone(), false).await;
            // If it was replaced meanwhile, this VM may have one boot's disk and another's memory.
            let was_replaced = boot_id(&directory).await.ok() != Some(id);
            let error = match started {
                Ok(instance) if was_replaced => {
                    instance
                        .stop(Error::new(ErrorKind::Interrupted, "its template has changed"))
                        .await;
                    None
                }
                Ok(instance) => return Ok(instance),
                Err(error) => (!was_replaced).then_some(error),
            };
            let _making = self.making.lock(*key).await;
            if let Some(error) = error {
                failures += 1;
                if failures == 3
                    || !matches!(error.kind(), Corrupt | Incompatible | TimedOut | VmFailed)
                {
                    return Err(error);
                }
                tracing::warn!(%error, "{} was not restored", template.name);
                if failures == 2 && boot_id(&directory).await? == id {
                    self.tasks.while_open(self.boot(job, template, None, spec, &volume)).await?;
                }
            }
            id = boot_id(&directory).await?;
        }
    }

    /// Boots a template at this size, unless it has a saved VM that is whole. A build passes its own
    /// gate, which has the secrets that it was given.
    pub(crate) async fn prepare(
        &self,
        job: &Job,
        record: &TemplateRecord,
        build: Option<&Arc<Gate>>,
        sizes: Sizes,
    ) -> Result<Prepared> {
        let (spec, key) = record.at(self.backend(), sizes)?;
        let volume = template_volume(key)?;
        let _making = self.making.lock(key).await;
        job.lease.mark_used(&volume).await;
        job.lease.mark_used(&Images::volume(spec.image)?).await;
        self.vms.volumes.remote.fetch(&job.namespace, &volume).await?;
        let directory = self.vms.volumes.path(&volume);
        if directory.exists() {
            match read_verified(&directory).await {
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    tracing::warn!(%error, "{} is damaged, and is booted again", record.name);
                }
                manifest => return Ok(Prepared { spec, key, manifest: manifest? }),
            }
        }
        let _admitted =
            self.capacity.admit_template_vm(&job.namespace, "boot", spec.resources).await?;
        let with_authority = Spec { authority: Some(Authority::generate()?), ..spec.clone() };
        self.boot(job, record, build, &with_authority, &volume).await?;
        Ok(Prepared { spec, key, manifest: Manifest::read(&directory).await? })
    }

    /// Boots a template and saves it as `volume`, in place of any other.
    async fn boot(
        &self,
        job: &Job,
        record: &TemplateRecord,
        build: Option<&Arc<Gate>>,
        spec: &Spec,
        volume: &Volume,
    ) -> Result<()> {
        job.progress.report(&format!("booting {}", record.name), 0, None);
        let failed = |error: Error| error.during(format!("cannot boot {}", record.name));
        let gate =
            build.cloned().map_or_else(|| self.gate(job, record, &Default::default()), Ok)?;
        let instance = self.boot_disk(record, &gate, spec).await.map_err(failed)?;
        let save = async {
            let warmed = self.warm(&instance, spec).await;
            // Build secrets are not stored, and booting again without one would give a different template.
            if let Some(secret) = gate.lacked_secret().filter(|_| build.is_none()) {
                let message = format!("its start command needs the secret {secret}");
                return Err(Error::new(ErrorKind::PermissionDenied, message).with_remedy(
                    "build it again at this size, or give the secret a source in config.toml",
                ));
            }
            warmed?;
            // Delete the old snapshot only now, so that it is kept if the new boot fails.
            if self.vms.volumes.path(volume).exists() {
                self.vms.volumes.storage.remove(volume).await?;
            }
            self.checkpoints.publish_template(&instance, spec, volume).await
        };
        let saved = save.await;
        instance.stop(Error::new(ErrorKind::Interrupted, "the template is saved")).await;
        saved.map_err(failed)
    }

    async fn warm(&self, instance: &Instance, spec: &Spec) -> Result<()> {
        let guest = instance.target(&spec.settings);
        guest.make_workdir(&spec.settings).await?;
        // Without memory in its checkpoints, each sandbox runs the start command as it boots.
        if instance.backend.memory_checkpoints {
            // What a first command reads is then in the saved memory. An image may lack a shell.
            let _ = guest.shell("exec true").timeout(self.vms.guest_timeout).status().await;
            spec.startup.start(&guest).await?;
        }
        Ok(())
    }
}
