//! One running VM with its files: how it starts from saved state, and how that state is taken.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use futures::FutureExt;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use space_core::{
    Context, Digest, Error, ErrorKind, IsolationInfo, Launch, Machine, Resources, Result,
    SandboxId, Save, Size, Volume, blocking, lock, random,
};
use space_guest::message::{Activity, Identity, Reply, Request, Trust};
use space_net::{Authority, Gate};
use space_store::Draft;
use tokio_util::sync::CancellationToken;

use super::{
    Backends, outbound,
    processors::{Processors, now},
    service::Service,
    supervisor,
};
use crate::{
    call::{self, Guest},
    settings::Settings,
};

pub(super) const DISK: &str = "disk";
pub(super) const DISK_REMEDY: &str =
    "see that the host's disk works and has room, and `resume` to boot with all that was synced";

/// What a VM is, apart from its state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(crate) image: Digest,
    pub(crate) resources: Resources,
    pub(crate) settings: Settings,
    pub(crate) service: Service,
    /// What its processes trust. Its key goes wherever their memory does, and never into a guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) authority: Option<Authority>,
    /// The first sandbox of its line, whose masks it shares, unless it is that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) lineage: Option<SandboxId>,
}

impl Spec {
    fn authority(&self) -> Result<Authority> {
        self.authority.clone().map_or_else(Authority::generate, Ok)
    }
}

/// The state that a VM starts with. A path is a directory written by [`Instance::capture`].
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Blank,
    Disk(PathBuf),
    /// With what is to run it.
    Whole(PathBuf, IsolationInfo),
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

/// Dropping it ends the VM and removes its files, unless it is [kept](Self::keep).
#[derive(Debug)]
pub(crate) struct Instance {
    pub(crate) machine: Arc<dyn Machine>,
    pub(crate) guest: Guest,
    pub(crate) backend: IsolationInfo,
    pub(crate) volume: Volume,
    /// Cancelled once the VM is gone, or is no longer this runtime's.
    pub(crate) ended: CancellationToken,
    backends: Arc<Backends>,
    pub(super) gate: Arc<Gate>,
    /// Opened before the VM ran, so nothing that it does can make this another file.
    pub(super) disk: Arc<File>,
    pub(super) processors: Arc<Processors>,
    /// When its free blocks were last looked for, and when the disk had last been written as of then.
    pub(super) trimmed: Mutex<(Instant, Option<SystemTime>)>,
    has_disk_failed: AtomicBool,
    /// When the disk had last been written, as of the last capture.
    captured: Mutex<Option<SystemTime>>,
    paused: Arc<AtomicBool>,
    needs_cleanup: AtomicBool,
}

impl Instance {
    pub(crate) async fn start(
        backends: &Arc<Backends>,
        gate: &Arc<Gate>,
        spec: &Spec,
        origin: Origin,
        frozen: bool,
    ) -> Result<Self> {
        backends.check_open()?;
        backends
            .fetch(&gate.subject().namespace, &space_store::Images::volume(spec.image)?)
            .await?;
        let backend = match &origin {
            Origin::Whole(_, restorer) => restorer.clone(),
            _ => backends.isolation.info().clone(),
        };
        let (id, authority) = (gate.subject().sandbox, spec.authority()?);
        let trust = Trust {
            own: format!("{}{}", authority.certificate(), backends.gateway.extra_roots()),
            public: match origin {
                Origin::Whole(..) => String::new(),
                _ => backends.gateway.public_roots().await,
            },
        };
        let directory = Draft::create(&backends.storage).await?;
        let (machine, disk) = match launch(backends, &directory.path(), spec, origin).await {
            Ok(launched) => launched,
            Err(error) => return directory.discard().map(|()| Err(error)).await,
        };
        let link = match supervisor::greet(&*machine, backends.guest_timeout).await {
            Ok(link) => link,
            Err(error) => {
                machine.kill().await;
                return directory.discard().map(|()| Err(error)).await;
            }
        };
        outbound::serve(backends, link.channel().clone(), gate.clone(), authority);
        let instance = Self::over(backends, gate, machine, link, directory.keep(), disk, backend);
        let identity = Identity {
            time: now(),
            entropy: random::<32>().to_vec().into(),
            hostname: id.to_string()[..15].to_owned(),
            machine_id: id.hex(),
            frozen,
            trust: (!frozen).then_some(trust),
        };
        match instance.ask(&Request::Awaken(identity)).await {
            Ok(_) => Ok(instance),
            Err(error) => instance.stop(error.clone()).map(|()| Err(error)).await,
        }
    }

    /// Takes over a VM that was released, and lets it run. If that fails, it is left alive.
    pub(super) async fn adopt(
        backends: &Arc<Backends>,
        gate: &Arc<Gate>,
        spec: &Spec,
        machine: Arc<dyn Machine>,
        volume: Volume,
        backend: IsolationInfo,
    ) -> Result<Self> {
        let disk = File::open(backends.storage.path(&volume).join(DISK))?;
        machine.resume().await?;
        let link = supervisor::greet(&*machine, backends.guest_timeout).await?;
        outbound::serve(backends, link.channel().clone(), gate.clone(), spec.authority()?);
        let instance = Self::over(backends, gate, machine, link, volume, disk, backend);
        instance.keep();
        instance.processors.catch_up();
        Ok(instance)
    }

    fn over(
        backends: &Arc<Backends>,
        gate: &Arc<Gate>,
        machine: Arc<dyn Machine>,
        link: supervisor::Connection,
        volume: Volume,
        disk: File,
        backend: IsolationInfo,
    ) -> Self {
        let (channel, paused, ended) =
            (link.channel().clone(), Arc::<AtomicBool>::default(), CancellationToken::new());
        let guest = Guest { channel, settings: Arc::default(), sandbox: None, _lines: None };
        let disk = Arc::new(disk);
        let processors = Arc::new(Processors::new(machine.clone(), guest.clone(), disk.clone()));
        lock(&backends.processors).push(Arc::downgrade(&processors));
        let (is_paused, hold) = (paused.clone(), processors.hold.subscribe());
        let stands_still = move || is_paused.load(Ordering::Relaxed) || hold.borrow().is_some();
        let limit = backends.guest_timeout;
        tokio::spawn(supervisor::supervise(
            machine.clone(),
            link,
            stands_still,
            ended.clone(),
            limit,
        ));
        Self {
            machine,
            guest,
            backend,
            volume,
            ended,
            backends: backends.clone(),
            gate: gate.clone(),
            trimmed: (Instant::now(), disk.metadata().and_then(|it| it.modified()).ok()).into(),
            disk,
            processors,
            has_disk_failed: AtomicBool::new(false),
            captured: Mutex::default(),
            paused,
            needs_cleanup: AtomicBool::new(true),
        }
    }

    /// The way to the guest, for work that is no sandbox's.
    pub(crate) fn with(&self, settings: &Settings) -> call::Target {
        call::Target::Vm(Guest { settings: self.settings(settings), ..self.guest.clone() })
    }

    /// What its commands start with.
    pub(super) fn settings(&self, chosen: &Settings) -> Arc<Settings> {
        Arc::new(outbound::settings(&self.gate, chosen))
    }

    /// A stored record names it, so it outlives this handle.
    pub(super) fn keep(&self) {
        self.needs_cleanup.store(false, Ordering::Relaxed);
    }

    /// Makes sure that what a power cut leaves of the disk is a disk. A reflink is whole or absent.
    pub(super) async fn secure_disk(&self) -> Result<()> {
        let (disk, copied) = (self.disk.clone(), !self.backends.storage.info().reflinks);
        if copied { Ok(blocking(move || disk.sync_all()).await?) } else { Ok(()) }
    }

    /// Why the VM is gone, if it is.
    pub(crate) fn fate(&self) -> Option<Error> {
        self.guest.fate()
    }

    /// Whether it is paused for longer than a capture.
    pub(crate) fn is_paused(&self) -> bool {
        self.paused.load(Ordering::Relaxed)
    }

    /// The guest syncs first, because a checkpoint of a paused VM cannot ask it to.
    pub(crate) async fn set_paused(&self, paused: bool) -> Result<()> {
        if paused && !self.is_paused() {
            self.sync(!self.backend.memory_checkpoints).await?;
            self.processors.pause().await?;
        } else if !paused && self.is_paused() {
            self.processors.resume().await?;
        }
        self.paused.store(paused, Ordering::Relaxed);
        Ok(())
    }

    /// Whether it was ended because its guest had lost writes to its disk.
    pub(super) fn has_disk_failed(&self) -> bool {
        self.has_disk_failed.load(Ordering::Relaxed)
    }

    /// A guest that hangs can still be saved with its memory. One whose disk has failed is ended: its
    /// memory has files that its disk lacks, and no checkpoint of that could be trusted.
    pub(super) async fn sync(&self, essential: bool) -> Result<()> {
        let synced = self.answer(async { self.guest.call(&Request::Sync).await?.outcome().await });
        let error = match synced.await {
            Ok(Ok(_)) => return Ok(()),
            Ok(Err(failure))
                if matches!(Errno::from_raw_os_error(failure.errno), Errno::IO | Errno::ROFS) =>
            {
                let message = format!("its disk has failed: {}", call::refusal(failure));
                let error = Error::new(ErrorKind::VmFailed, message).with_remedy(DISK_REMEDY);
                self.has_disk_failed.store(true, Ordering::Relaxed);
                self.guest.channel.close(Arc::new(error.clone()));
                self.machine.kill().await;
                return Err(error);
            }
            Ok(Err(failure)) => call::refusal(failure),
            Err(error) => error,
        };
        if essential || self.fate().is_some() || self.processors.held().is_some() {
            return Err(error);
        }
        tracing::warn!(%error, "the guest did not sync");
        Ok(())
    }

    pub(super) async fn activity(&self) -> Result<Activity> {
        match self.ask(&Request::Activity).await? {
            Reply::Activity(activity) => Ok(activity),
            _ => Err(call::out_of_place()),
        }
    }

    pub(super) async fn ask(&self, request: &Request) -> Result<Reply> {
        self.answer(async { self.guest.call(request).await?.reply().await }).await
    }

    /// Lifecycle operations must end even if a guest that is alive withholds its answer, or is held.
    async fn answer<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.backends.guest_timeout;
        let answer = tokio::time::timeout(limit, call);
        let late = |_| Err(supervisor::silence(&*self.machine, limit));
        self.unless_held(async { answer.await.unwrap_or_else(late) }).await
    }

    /// Gives up on something that needs the guest, as soon as that is held.
    pub(super) async fn unless_held<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut hold = self.processors.hold.subscribe();
        let held = async { hold.wait_for(Option::is_some).await.ok()?.clone() };
        tokio::select! {
            biased;
            Some(reason) = held => Err(reason),
            outcome = work => outcome,
        }
    }

    /// Whether the disk has been written since the last capture.
    pub(super) fn disk_changed(&self) -> Result<bool> {
        Ok(*lock(&self.captured) != Some(self.disk.metadata()?.modified()?))
    }

    /// For a capture that was not kept.
    pub(super) fn forget_capture(&self) {
        lock(&self.captured).take();
    }

    /// The disk that the host has given it.
    pub(crate) fn disk_used(&self) -> Result<u64> {
        Ok(std::os::unix::fs::MetadataExt::blocks(&self.disk.metadata()?) * 512)
    }

    /// Saves the VM into `directory`, leaves it running or paused as it was, and returns how long
    /// the guest stood still. Calls must not overlap.
    pub(crate) async fn capture(&self, directory: &Path, purpose: Purpose) -> Result<Duration> {
        let storage = &*self.backends.storage;
        let with_memory = self.backend.memory_checkpoints && purpose != Purpose::Disk;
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
            self.processors.pause().await?;
        }
        let memory = async { if with_memory { self.machine.capture().await } else { Ok(()) } };
        let path = directory.join(DISK);
        let (memory, disk) = tokio::join!(memory, storage.clone_file(&self.disk, &path));
        if purpose != Purpose::Fork {
            *lock(&self.captured) = self.disk.metadata().and_then(|disk| disk.modified()).ok();
        }
        if running {
            self.processors.resume().await?;
        }
        let pause = began.elapsed();
        memory.and(disk)?;
        let save = Save::new(directory, storage);
        let saved = async { if with_memory { self.machine.save(save).await } else { Ok(()) } };
        tokio::join!(saved, storage.defragment(&self.disk)).0.map(|()| pause)
    }

    /// Ends the calls on it with `reason`. The guest takes that for the end of a session, and not
    /// for the host's wish to end its commands.
    pub(super) fn hang_up(&self, reason: Error) {
        self.ended.cancel();
        self.guest.channel.close(Arc::new(reason));
    }

    /// Ends the VM, and the calls on it with `reason`, and removes its files.
    pub(crate) async fn stop(&self, reason: Error) {
        self.hang_up(reason);
        self.backends.clear_away(Some(&*self.machine), &self.volume).await;
        self.needs_cleanup.store(false, Ordering::Relaxed);
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.hang_up(Error::new(ErrorKind::Interrupted, "the runtime has let go of the sandbox"));
        if let (true, Ok(tokio)) =
            (*self.needs_cleanup.get_mut(), tokio::runtime::Handle::try_current())
        {
            let (backends, machine, volume) =
                (self.backends.clone(), self.machine.clone(), self.volume.clone());
            let end = async move { backends.clear_away(Some(&*machine), &volume).await };
            self.backends.tasks.spawn_on(end, &tokio);
        }
    }
}

async fn launch(
    backends: &Backends,
    directory: &Path,
    spec: &Spec,
    origin: Origin,
) -> Result<(Arc<dyn Machine>, File)> {
    let image = backends.images.path(spec.image).ok_or_else(|| {
        Error::new(ErrorKind::NotFound, format!("the image {} is not in this home", spec.image))
    })?;
    let (path, size) = (directory.join(DISK), spec.resources.disk());
    let mut launch = Launch::new(directory.to_owned(), image, path.clone(), spec.resources);
    launch.disk_rate = backends.disk_rate.unwrap_or(launch.disk_rate);
    match &origin {
        Origin::Blank => blocking(move || space_store::make_disk(&path, size)).await?,
        Origin::Disk(saved) | Origin::Whole(saved, _) => {
            let saved = File::open(saved.join(DISK)).context(|| "cannot open the saved disk")?;
            let least = Size::bytes(saved.metadata()?.len());
            if size < least {
                let message = format!("a disk of {least} cannot shrink to {size}");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            backends.storage.clone_file(&saved, &path).await?;
            // The guest grows its filesystem as it boots.
            File::options().write(true).open(path)?.set_len(size.as_bytes())?;
        }
    }
    if let Origin::Whole(saved, restorer) = origin {
        (launch.restore, launch.program) = (Some(saved), restorer.program);
    }
    let disk = File::open(&launch.disk)?;
    Ok((backends.isolation.start(launch).await?.into(), disk))
}
