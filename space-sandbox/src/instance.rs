//! One running VM with its files: how it starts from saved state, and how that state is taken.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use space_core::{
    Context, Digest, Error, ErrorKind, Launch, Machine, Resources, Result, SandboxId, Save,
    blocking, lock, random,
};
use space_guest::message::{Identity, Request};
use space_store::Draft;
use tokio_util::task::AbortOnDropHandle;

use crate::{Runtime, call::Guest, settings::Settings, supervisor};

const DISK: &str = "disk";

/// What a VM is, apart from its state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(crate) image: Digest,
    pub(crate) resources: Resources,
    pub(crate) settings: Settings,
}

/// The state that a VM starts with. A path is a directory written by [`Instance::capture`].
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Blank,
    Disk(PathBuf),
    Whole(PathBuf),
}

/// What a capture is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// To start from at once.
    Fork,
    /// To keep. Its disk must be able to boot without its memory.
    Checkpoint,
}

#[derive(Debug)]
pub(crate) struct Instance {
    pub(crate) spec: Spec,
    pub(crate) machine: Arc<dyn Machine>,
    pub(crate) guest: Guest,
    runtime: Runtime,
    /// Opened before the VMM ran, so nothing that it does can make this another file.
    disk: Arc<File>,
    directory: Mutex<Option<Draft>>,
    paused: Arc<AtomicBool>,
    _supervisor: AbortOnDropHandle<()>,
}

impl Instance {
    pub(crate) async fn start(
        runtime: &Runtime,
        id: SandboxId,
        spec: Spec,
        origin: Origin,
    ) -> Result<Self> {
        let directory = Draft::create(&runtime.0.storage).await?;
        let (machine, disk) = match launch(runtime, &directory.path(), &spec, origin).await {
            Ok(launched) => launched,
            Err(error) => return directory.discard().map(|()| Err(error)).await,
        };
        let limit = runtime.0.guest_timeout;
        let link = match supervisor::greet(&*machine, limit).await {
            Ok(link) => link,
            Err(error) => {
                machine.kill().await;
                return directory.discard().map(|()| Err(error)).await;
            }
        };
        let (channel, paused) = (link.channel().clone(), Arc::<AtomicBool>::default());
        let supervisor = supervisor::supervise(machine.clone(), link, paused.clone(), limit);
        let instance = Self {
            spec,
            machine,
            guest: Guest { channel, sandbox: None },
            runtime: runtime.clone(),
            disk: Arc::new(disk),
            directory: Mutex::new(Some(directory)),
            paused,
            _supervisor: AbortOnDropHandle::new(tokio::spawn(supervisor)),
        };
        let identity = Identity {
            time: now(),
            entropy: random::<32>().to_vec().into(),
            hostname: id.to_string()[..15].to_owned(),
            machine_id: id.hex(),
        };
        match instance.guest.ask(&Request::Awaken(identity)).await {
            Ok(()) => Ok(instance),
            Err(error) => instance.stop(error.clone()).map(|()| Err(error)).await,
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.guest.channel.is_closed()
    }

    pub(crate) async fn pause(&self) -> Result<()> {
        self.machine.pause().await?;
        self.paused.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(crate) async fn resume(&self) -> Result<()> {
        self.machine.resume().await?;
        self.paused.store(false, Ordering::Relaxed);
        // The guest serves calls in order, so the next one finds the clock right.
        self.guest.call(&Request::CatchUp(now())).await.map(drop)
    }

    /// Saves the VM into `directory`, leaves it running or paused as it was, and returns how long
    /// the guest stood still. Calls must not overlap.
    pub(crate) async fn capture(&self, directory: &Path, purpose: Purpose) -> Result<Duration> {
        let storage = &*self.runtime.0.storage;
        let with_memory = self.runtime.isolation().memory_checkpoints;
        let running = !self.paused.load(Ordering::Relaxed);
        if running && (purpose == Purpose::Checkpoint || !with_memory) {
            match self.guest.ask(&Request::Sync).await {
                // A guest that hangs, or whose disk has failed, can still be saved as it is.
                Err(error) if with_memory => tracing::warn!(%error, "the guest did not sync"),
                synced => synced?,
            }
        } else if storage.info().reflinks {
            // A reflink writes dirty pages out first, which is better done outside the pause.
            let disk = self.disk.clone();
            blocking(move || disk.sync_data()).await.context(|| "cannot flush the disk")?;
        }

        let began = Instant::now();
        if running {
            self.pause().await?;
        }
        let memory = async { if with_memory { self.machine.capture().await } else { Ok(()) } };
        let path = directory.join(DISK);
        let (memory, disk) = tokio::join!(memory, storage.clone_file(&self.disk, &path));
        if running {
            self.resume().await?;
        }
        let pause = began.elapsed();
        memory.and(disk)?;
        if with_memory {
            self.machine.save(Save::new(directory, storage)).await?;
        }
        Ok(pause)
    }

    /// Ends the VM, and the calls on it with `reason`, and removes its files.
    pub(crate) async fn stop(&self, reason: Error) {
        self.guest.channel.close(Arc::new(reason));
        self.machine.kill().await;
        let directory = lock(&self.directory).take();
        if let Some(directory) = directory {
            directory.discard().await;
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let directory = lock(&self.directory).take();
        if let (Some(directory), Ok(tokio)) = (directory, tokio::runtime::Handle::try_current()) {
            let machine = self.machine.clone();
            let end = async move { machine.kill().then(|()| directory.discard()).await };
            self.runtime.0.tasks.spawn_on(end, &tokio);
        }
    }
}

async fn launch(
    runtime: &Runtime,
    directory: &Path,
    spec: &Spec,
    origin: Origin,
) -> Result<(Arc<dyn Machine>, File)> {
    let image = runtime.0.images.get(spec.image).ok_or_else(|| {
        Error::new(ErrorKind::NotFound, format!("the image {} is not in this home", spec.image))
    })?;
    let (path, size) = (directory.join(DISK), spec.resources.disk());
    let mut launch = Launch::new(directory.to_owned(), image.path, path.clone(), spec.resources);
    match &origin {
        Origin::Blank => blocking(move || space_store::make_disk(&path, size)).await?,
        Origin::Disk(saved) | Origin::Whole(saved) => {
            let saved = File::open(saved.join(DISK)).context(|| "cannot open the saved disk")?;
            runtime.0.storage.clone_file(&saved, &path).await?;
        }
    }
    if let Origin::Whole(saved) = origin {
        launch.restore = Some(saved);
    }
    let disk = File::open(&launch.disk)?;
    Ok((runtime.0.isolation.start(launch).await?.into(), disk))
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
