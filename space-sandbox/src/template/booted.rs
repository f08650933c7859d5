//! A template's saved VM, which sandboxes start from. It is cache: if it cannot be used, it is made again.

use std::sync::Arc;

use space_core::{CheckpointId, Digest, Error, ErrorKind, Result, Volume};
use space_net::{Authority, Gate};
use space_store::Images;

use super::{Record, volume};
use crate::{
    engine::{
        Caller, cache,
        instance::{Instance, Origin, Spec},
        manifest::Manifest,
    },
    settings::Sizes,
};

/// A saved VM that is about to be restored, and all that it takes to make that again.
#[derive(Clone, Debug)]
pub(crate) struct Booted {
    pub(crate) template: Record,
    /// With the authority that its sandbox will have.
    pub(crate) spec: Spec,
    pub(crate) key: Digest,
    /// Tells it from another boot with the same key.
    pub(crate) id: CheckpointId,
}

impl Booted {
    /// Starts a VM from it. After a second failure the template is booted again, for one more try.
    /// The caller has a lease on the cache, and room for a VM of this size.
    pub(crate) async fn restore(
        &self,
        caller: &Caller,
        gate: &Arc<Gate>,
        origin: &Origin,
    ) -> Result<Instance> {
        use ErrorKind::{Corrupt, Incompatible, TimedOut, VmFailed};
        let volume = volume(self.key)?;
        let directory = caller.storage.path(&volume);
        let current = || async { Manifest::read(&directory).await.map(|manifest| manifest.id()) };
        let (mut id, mut failures) = (self.id, 0);
        loop {
            let started =
                Instance::start(&caller.backends, gate, &self.spec, origin.clone(), false);
            // If it was replaced meanwhile, this VM may have one boot's disk and another's memory.
            let error = match (started.await, current().await.ok() == Some(id)) {
                (Ok(instance), true) => return Ok(instance),
                (Err(error), true) => Some(error),
                (Ok(instance), false) => {
                    instance
                        .stop(Error::new(ErrorKind::Interrupted, "its template has changed"))
                        .await;
                    None
                }
                (Err(_), false) => None,
            };
            let _turn = caller.turn_to_make(self.key).await;
            if let Some(error) = error {
                failures += 1;
                if failures == 3
                    || !matches!(error.kind(), Corrupt | Incompatible | TimedOut | VmFailed)
                {
                    return Err(error);
                }
                tracing::warn!(%error, "{} was not restored", self.template.name);
                if failures == 2 && current().await? == id {
                    caller
                        .while_open(self.template.boot(caller, None, &self.spec, &volume))
                        .await?;
                }
            }
            id = current().await?;
        }
    }
}

impl Record {
    /// As [`at`](Self::at), and boots that VM unless there is one that is whole. Gives its manifest
    /// too. A build passes its own gate, which has the secrets that it was given.
    pub(crate) async fn prepare(
        &self,
        caller: &Caller,
        build: Option<&Arc<Gate>>,
        sizes: Sizes,
    ) -> Result<(Spec, Digest, Manifest)> {
        let (spec, key) = self.at(caller, sizes)?;
        let (volume, _turn) = (volume(key)?, caller.turn_to_make(key).await);
        cache::mark_used(caller, &volume).await;
        cache::mark_used(caller, &Images::volume(spec.image)?).await;
        caller.fetch(&caller.namespace, &volume).await?;
        let directory = caller.storage.path(&volume);
        if directory.exists() {
            let whole = async {
                let manifest = Manifest::read(&directory).await?;
                manifest.verify(&directory, true).await.map(|()| manifest)
            };
            match whole.await {
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    tracing::warn!(%error, "{} is damaged, and is booted again", self.name);
                }
                manifest => return Ok((spec, key, manifest?)),
            }
        }
        let _admitted = caller.admit_template_vm("boot", spec.resources).await?;
        let trusting = Spec { authority: Some(Authority::generate()?), ..spec.clone() };
        self.boot(caller, build, &trusting, &volume).await?;
        Ok((spec, key, Manifest::read(&directory).await?))
    }

    /// Boots it and saves it as `volume`, in place of any other.
    async fn boot(
        &self,
        caller: &Caller,
        build: Option<&Arc<Gate>>,
        spec: &Spec,
        volume: &Volume,
    ) -> Result<()> {
        caller.progress.report(&format!("booting {}", self.name), 0, None);
        let failed = |error: Error| error.during(format!("cannot boot {}", self.name));
        let gate = build.cloned().map_or_else(|| self.gate(caller, &Default::default()), Ok)?;
        let instance = self.start(caller, &gate, spec).await.map_err(failed)?;
        let save = async {
            let warmed = warm(caller, &instance, spec).await;
            // No value that a build was given is stored, and without it this is another template.
            if let Some(secret) = gate.lacked_secret().filter(|_| build.is_none()) {
                let message = format!("its start command needs the secret {secret}");
                return Err(Error::new(ErrorKind::PermissionDenied, message).with_remedy(
                    "build it again at this size, or give the secret a source in config.toml",
                ));
            }
            warmed?;
            // An earlier one goes only now, so that it stays on a host that cannot boot either.
            if caller.storage.path(volume).exists() {
                caller.storage.remove(volume).await?;
            }
            instance.save_as(caller, gate.subject().clone(), spec, volume).await
        };
        let saved = save.await;
        instance.stop(Error::new(ErrorKind::Interrupted, "the template is saved")).await;
        saved.map_err(failed)
    }
}

async fn warm(caller: &Caller, instance: &Instance, spec: &Spec) -> Result<()> {
    let guest = instance.with(&spec.settings);
    guest.make_workdir(&spec.settings).await?;
    // Without memory in its checkpoints, each sandbox starts the service as it boots.
    if instance.backend.memory_checkpoints {
        // What a first command reads is then in the saved memory. An image may lack a shell.
        let _ = guest.shell("exec true").timeout(caller.guest_timeout).status().await;
        spec.service.start(&guest).await?;
    }
    Ok(())
}
