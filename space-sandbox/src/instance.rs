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
    Context, Digest, Error, ErrorKind, Launch, Machine, Resources, Result, SandboxId, Save, Size,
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
    /// To keep the disk alone.
    Disk,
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
        runtime.check_open()?;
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
        match instance.ask(&Request::Awaken(identity), limit).await {
            Ok(()) => Ok(instance),
            Err(error) => instance.stop(error.clone()).map(|()| Err(error)).await,
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.guest.channel.is_closed()
    }

    /// Whether it is paused for longer than a capture.
    pub(crate) fn is_paused(&self) -> bool {
        self.paused.load(Ordering::Relaxed)
    }

    /// The guest syncs first, because a checkpoint of a paused VM cannot ask it to.
    pub(crate) async fn set_paused(&self, paused: bool) -> Result<()> {
        if paused && !self.is_paused() {
            self.sync(!self.runtime.isolation().memory_checkpoints).await?;
            self.machine.pause().await?;
        } else if !paused && self.is_paused() {
            self.resume().await?;
        }
        self.paused.store(paused, Ordering::Relaxed);
        Ok(())
    }

    async fn resume(&self) -> Result<()> {
        self.machine.resume().await?;
        // The guest serves calls in order, so the next one finds the clock right. If the channel has
        // no room for this one, the clock is behind until the next resume.
        let _ =
            tokio::task::unconstrained(self.guest.call(&Request::CatchUp(now()))).now_or_never();
        Ok(())
    }

    /// A guest that hangs, or whose disk has failed, can still be saved with its memory.
    async fn sync(&self, essential: bool) -> Result<()> {
        match self.ask(&Request::Sync, self.runtime.0.guest_timeout).await {
            Err(error) if !essential => tracing::warn!(%error, "the guest did not sync"),
            synced => synced?,
        }
        Ok(())
    }

    /// Lifecycle operations must end even if a guest that is alive withholds its answer.
    async fn ask(&self, request: &Request, limit: Duration) -> Result<()> {
        let answer = tokio::time::timeout(limit, self.guest.ask(request)).await;
        answer.unwrap_or_else(|_| Err(supervisor::silence(&*self.machine, limit)))
    }

    /// The disk that the host has given it.
    pub(crate) fn disk_used(&self) -> Result<u64> {
        Ok(std::os::unix::fs::MetadataExt::blocks(&self.disk.metadata()?) * 512)
    }

    /// Saves the VM into `directory`, leaves it running or paused as it was, and returns how long
    /// the guest stood still. Calls must not overlap.
    pub(crate) async fn capture(&self, directory: &Path, purpose: Purpose) -> Result<Duration> {
        let storage = &*self.runtime.0.storage;
        let with_memory = self.runtime.isolation().memory_checkpoints && purpose != Purpose::Disk;
        let running = !self.is_paused();
        if running && (purpose == Purpose::Checkpoint || !with_memory) {
            self.sync(!with_memory).await?;
        } else if storage.info().reflinks {
            // A reflink writes dirty pages out first, which is better done outside the pause.
            let disk = self.disk.clone();
            blocking(move || disk.sync_data()).await.context(|| "cannot flush the disk")?;
        }

        let began = Instant::now();
        if running {
            self.machine.pause().await?;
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
    let image = runtime.0.images.path(spec.image).ok_or_else(|| {
        Error::new(ErrorKind::NotFound, format!("the image {} is not in this home", spec.image))
    })?;
    let (path, size) = (directory.join(DISK), spec.resources.disk());
    let mut launch = Launch::new(directory.to_owned(), image, path.clone(), spec.resources);
    match &origin {
        Origin::Blank => blocking(move || space_store::make_disk(&path, size)).await?,
        Origin::Disk(saved) | Origin::Whole(saved) => {
            let saved = File::open(saved.join(DISK)).context(|| "cannot open the saved disk")?;
            let least = Size::bytes(saved.metadata()?.len());
            if size < least {
                let message = format!("a disk of {least} cannot shrink to {size}");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            runtime.0.storage.clone_file(&saved, &path).await?;
            // The guest grows its filesystem as it boots.
            File::options().write(true).open(path)?.set_len(size.as_bytes())?;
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
