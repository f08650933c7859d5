use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId, Error, ErrorKind, IsolationInfo, Resources, Result, SandboxId, Shelf, Volume,
    blocking, random,
};
use space_store::Draft;

use crate::{
    Runtime,
    instance::{Instance, Origin, Purpose, Spec},
    record,
};

const MANIFEST: &str = "manifest.json";

/// A sandbox's disk, memory and processes at one instant.
///
/// It is on disk before it is returned, never changes, and outlives its sandbox and its runtime.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint(pub(crate) Arc<Manifest>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    id: CheckpointId,
    sandbox: SandboxId,
    label: Option<String>,
    created: SystemTime,
    pause: Duration,
    backend: IsolationInfo,
    pub(crate) spec: Spec,
}

impl Checkpoint {
    /// Its id, by which any later runtime on this home finds it.
    pub fn id(&self) -> CheckpointId {
        self.0.id
    }

    /// The sandbox that it was taken of.
    pub fn sandbox(&self) -> SandboxId {
        self.0.sandbox
    }

    /// The label that it was given.
    pub fn label(&self) -> Option<&str> {
        self.0.label.as_deref()
    }

    /// When it was taken.
    pub fn created(&self) -> SystemTime {
        self.0.created
    }

    /// How long the guest stood still for it.
    pub fn pause(&self) -> Duration {
        self.0.pause
    }

    /// The size of the VM.
    pub fn resources(&self) -> Resources {
        self.0.spec.resources
    }

    /// The backend that took it. Its memory can be restored only by the same.
    pub fn isolation(&self) -> &IsolationInfo {
        &self.0.backend
    }

    /// Captures `instance` and publishes it, as `volume` or else under its own id.
    pub(crate) async fn take(
        runtime: &Runtime,
        instance: &Instance,
        sandbox: SandboxId,
        label: Option<String>,
        volume: Option<Volume>,
    ) -> Result<Self> {
        let id = CheckpointId::from_bytes(random());
        let volume = volume.map_or_else(|| self::volume(id), Ok)?;
        let draft = Draft::create(&runtime.0.storage).await?;
        let fill = async {
            let pause = instance.capture(&draft.path(), Purpose::Checkpoint).await?;
            let (backend, spec) = (runtime.isolation().clone(), instance.spec.clone());
            let manifest =
                Manifest { id, sandbox, label, created: SystemTime::now(), pause, backend, spec };
            let (path, text) = (draft.path().join(MANIFEST), record::encode(&manifest)?);
            blocking(|| std::fs::write(path, text)).await?;
            Ok(Self(Arc::new(manifest)))
        };
        let filled = fill.await;
        draft.publish_if(filled, &volume).await
    }

    /// What to start a VM from. Without `cold` that includes memory, if the checkpoint has it.
    pub(crate) fn origin(&self, runtime: &Runtime, cold: bool) -> Result<Origin> {
        let path = directory(runtime, self.id())?;
        let (then, now) = (&self.0.backend, runtime.isolation());
        if cold || !then.memory_checkpoints {
            return Ok(Origin::Disk(path));
        }
        if (&then.name, &then.version, then.level, &then.cpu)
            != (&now.name, &now.version, now.level, &now.cpu)
        {
            let message = format!(
                "the memory of {} was saved by {then} on {:?}, and this is {now} on {:?}",
                self.id(),
                then.cpu,
                now.cpu,
            );
            return Err(Error::new(ErrorKind::Incompatible, message)
                .with_remedy("create a sandbox from it with `cold_boot`, which keeps its files"));
        }
        Ok(Origin::Whole(path))
    }
}

/// The checkpoints in a home.
#[derive(Clone, Debug)]
pub struct Checkpoints(pub(crate) Runtime);

impl Checkpoints {
    /// The checkpoint with this id.
    pub async fn get(&self, id: CheckpointId) -> Result<Checkpoint> {
        let path = directory(&self.0, id)?.join(MANIFEST);
        let manifest = blocking(move || record::read(&path)).await;
        Ok(Checkpoint(Arc::new(manifest.map_err(|error| error.during(id))?)))
    }

    /// Every checkpoint that can be read, the oldest first. [`get`](Self::get) says what is wrong
    /// with any other.
    pub async fn list(&self) -> Result<Vec<Checkpoint>> {
        let mut checkpoints = Vec::new();
        for volume in self.0.0.storage.list(Shelf::Checkpoints).await? {
            match async { self.get(volume.key().parse()?).await }.await {
                Ok(checkpoint) => checkpoints.push(checkpoint),
                Err(error) => tracing::warn!(%error, "a checkpoint cannot be read"),
            }
        }
        checkpoints.sort_by_key(Checkpoint::created);
        Ok(checkpoints)
    }

    /// Removes a checkpoint, if it exists. Nothing that was made from it is affected.
    pub async fn remove(&self, id: CheckpointId) -> Result<()> {
        let (storage, volume) = (self.0.0.storage.clone(), volume(id)?);
        self.0.finish(async move { storage.remove(&volume).await }).await
    }
}

fn volume(id: CheckpointId) -> Result<Volume> {
    Volume::new(Shelf::Checkpoints, id.to_string())
}

fn directory(runtime: &Runtime, id: CheckpointId) -> Result<PathBuf> {
    let path = runtime.0.storage.path(&volume(id)?);
    match path.try_exists()? {
        true => Ok(path),
        false => Err(Error::new(ErrorKind::NotFound, format!("there is no checkpoint {id}"))),
    }
}
