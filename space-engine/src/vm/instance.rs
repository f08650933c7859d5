//! One running VM: how it is paused, synced and ended.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use rustix::io::Errno;
use space_api::{
    errors::unexpected_reply,
    guest::{Guest, Target, refusal},
    settings::Settings,
};
use space_core::{Disk, Error, ErrorKind, IsolationInfo, Machine, Result, Volume, lock};
use space_net::Gate;
use space_protocol::message::{Activity, Reply, Request};
use tokio_util::sync::CancellationToken;

use super::{DiskImage, Processors, Vms, outbound, supervisor, trim::Trimmer};
use crate::record::DISK_REMEDY;

/// How much later than its guest the runtime may learn that a part of a machine has died.
const DEATH_DELAY: Duration = Duration::from_secs(3);

/// A machine whose daemon has answered.
pub(super) struct Running {
    pub(super) machine: Arc<dyn Machine>,
    pub(super) link: supervisor::Connection,
    pub(super) disk: Arc<dyn Disk>,
    /// The same disk, unless the backend has a format of its own.
    pub(super) image: Option<Arc<DiskImage>>,
}

/// Dropping it ends the VM and removes its files, unless it is [kept](Self::keep).
#[derive(Debug)]
pub(crate) struct Instance {
    pub(crate) machine: Arc<dyn Machine>,
    pub(crate) guest: Guest,
    pub(crate) backend: IsolationInfo,
    pub(crate) volume: Volume,
    pub(crate) gate: Arc<Gate>,
    pub(crate) processors: Arc<Processors>,
    /// Cancelled once the VM is gone, or is no longer this runtime's.
    pub(crate) ended: CancellationToken,
    pub(super) disk: Arc<dyn Disk>,
    /// The same disk, unless the backend has a format of its own.
    pub(super) image: Option<Arc<DiskImage>>,
    pub(super) trimmer: Trimmer,
    pub(super) vms: Arc<Vms>,
    has_disk_failed: AtomicBool,
    /// When the disk had last been written, as of the last capture.
    pub(super) captured: Mutex<Option<SystemTime>>,
    paused: Arc<AtomicBool>,
    needs_cleanup: AtomicBool,
}

impl Instance {
    pub(super) fn new(
        vms: &Arc<Vms>,
        gate: &Arc<Gate>,
        Running { machine, link, disk, image }: Running,
        volume: Volume,
        backend: IsolationInfo,
    ) -> Self {
        let channel = link.channel().clone();
        let guest = Guest { channel, settings: Arc::default(), sandbox: None, connections: None };
        let processors = Arc::new(Processors::new(machine.clone(), guest.clone(), disk.clone()));
        lock(&vms.processors).push(Arc::downgrade(&processors));

        let paused = Arc::<AtomicBool>::default();
        let is_paused = {
            let paused = paused.clone();
            let hold = processors.hold.subscribe();
            move || paused.load(Relaxed) || hold.borrow().is_some()
        };
        let ended = CancellationToken::new();
        let timeout = vms.guest_timeout;
        tokio::spawn(supervisor::supervise(
            machine.clone(),
            link,
            is_paused,
            ended.clone(),
            timeout,
        ));
        Self {
            machine,
            guest,
            backend,
            volume,
            gate: gate.clone(),
            processors,
            ended,
            trimmer: Trimmer::new(disk.modified().ok()),
            disk,
            image,
            vms: vms.clone(),
            has_disk_failed: AtomicBool::new(false),
            captured: Mutex::default(),
            paused,
            needs_cleanup: AtomicBool::new(true),
        }
    }

    /// Its guest, for the runtime's own commands.
    pub(crate) fn target(&self, settings: &Settings) -> Target {
        Target::Vm(Guest { settings: self.settings(settings), ..self.guest.clone() })
    }

    /// What its commands start with.
    pub(crate) fn settings(&self, chosen: &Settings) -> Arc<Settings> {
        Arc::new(outbound::settings(&self.gate, chosen))
    }

    /// Lets it outlive this handle, because a stored record names it.
    pub(crate) fn keep(&self) {
        self.needs_cleanup.store(false, Relaxed);
    }

    /// Makes sure that what a power cut leaves of the disk can boot.
    pub(crate) async fn make_disk_durable(&self) -> Result<()> {
        self.disk.make_durable(&*self.vms.volumes.storage).await
    }

    /// Why the VM is gone, if it is.
    pub(crate) fn end_reason(&self) -> Option<Error> {
        self.guest.end_reason()
    }

    /// Fails with the reason if the VM is gone.
    pub(crate) fn check_alive(&self) -> Result<()> {
        self.end_reason().map_or(Ok(()), Err)
    }

    /// Whether it is paused for longer than a capture.
    pub(crate) fn is_paused(&self) -> bool {
        self.paused.load(Relaxed)
    }

    /// The guest syncs first, because a checkpoint of a paused VM cannot ask it to.
    pub(crate) async fn set_paused(&self, paused: bool) -> Result<()> {
        if paused && !self.is_paused() {
            if self.backend.memory_checkpoints {
                self.try_sync().await
            } else {
                self.sync().await
            }?;
            self.processors.pause().await?;
        } else if !paused && self.is_paused() {
            self.processors.resume().await?;
        }
        self.paused.store(paused, Relaxed);
        Ok(())
    }

    /// Whether it is paused until the host has memory for it, and could be saved with what it has.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        let is_held = self.processors.held().is_some_and(|it| it.kind() == ErrorKind::HostFull);
        is_held && !self.is_paused() && self.backend.memory_checkpoints
    }

    /// Pauses a guest that cannot sync. What is saved of it then is whole only with its memory.
    pub(crate) async fn pause_unsynced(&self) -> Result<()> {
        self.processors.pause().await.map(|()| self.paused.store(true, Relaxed))
    }

    /// Whether it was ended because its guest had lost writes to its disk.
    pub(crate) fn has_disk_failed(&self) -> bool {
        self.has_disk_failed.load(Relaxed)
    }

    /// Has the guest write its dirty data to the disk. A guest whose disk has failed is ended: its
    /// memory has files that its disk lacks, and no checkpoint of that could be trusted.
    pub(crate) async fn sync(&self) -> Result<()> {
        let call = async { self.guest.call(&Request::Sync).await?.outcome().await };
        let Err(failure) = self.within_timeout(call).await? else { return Ok(()) };
        if !matches!(Errno::from_raw_os_error(failure.errno), Errno::IO | Errno::ROFS) {
            return Err(refusal(failure));
        }
        // A disk also fails when the process that serves it dies. That is a crash like any other.
        let _ = tokio::time::timeout(DEATH_DELAY, self.ended.cancelled()).await;
        self.check_alive()?;
        let message = format!("its disk has failed: {}", refusal(failure));
        let error = Error::new(ErrorKind::VmFailed, message).with_remedy(DISK_REMEDY);
        self.has_disk_failed.store(true, Relaxed);
        self.guest.channel.close(Arc::new(error.clone()));
        self.machine.kill().await;
        Err(error)
    }

    /// As [`sync`](Self::sync), but a guest that merely hangs is no error: it can still be saved
    /// with its memory.
    pub(crate) async fn try_sync(&self) -> Result<()> {
        match self.sync().await {
            Err(error) if self.end_reason().is_none() && self.processors.held().is_none() => {
                tracing::warn!(%error, "the guest did not sync");
                Ok(())
            }
            synced => synced,
        }
    }

    pub(crate) async fn activity(&self) -> Result<Activity> {
        match self.ask(&Request::Activity).await? {
            Reply::Activity(activity) => Ok(activity),
            _ => Err(unexpected_reply()),
        }
    }

    pub(super) async fn ask(&self, request: &Request) -> Result<Reply> {
        self.within_timeout(async { self.guest.call(request).await?.reply().await }).await
    }

    /// Lifecycle operations must end even if a guest that is alive never answers.
    async fn within_timeout<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.vms.guest_timeout;
        let answer = tokio::time::timeout(limit, call);
        let late = |_| Err(supervisor::no_answer(&*self.machine, limit));
        self.unless_held(async { answer.await.unwrap_or_else(late) }).await
    }

    /// Gives up on work that needs the guest, as soon as that is paused until the host has room.
    pub(crate) async fn unless_held<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut hold = self.processors.hold.subscribe();
        let held = async { hold.wait_for(Option::is_some).await.ok()?.clone() };
        tokio::select! {
            biased;
            Some(reason) = held => Err(reason),
            outcome = work => outcome,
        }
    }

    /// Fails the open calls with `reason`. The guest sees only that the session has ended, so it
    /// does not kill their commands.
    pub(crate) fn disconnect(&self, reason: Error) {
        self.ended.cancel();
        self.guest.channel.close(Arc::new(reason));
    }

    /// Ends the VM, and the calls on it with `reason`, and removes its files.
    pub(crate) async fn stop(&self, reason: Error) {
        self.disconnect(reason);
        self.vms.destroy(Some(&*self.machine), &self.volume).await;
        self.needs_cleanup.store(false, Relaxed);
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.disconnect(Error::new(
            ErrorKind::Interrupted,
            "the runtime has detached from the sandbox",
        ));
        if *self.needs_cleanup.get_mut()
            && let Ok(tokio) = tokio::runtime::Handle::try_current()
        {
            let vms = self.vms.clone();
            let machine = self.machine.clone();
            let volume = self.volume.clone();
            let destroy = async move { vms.destroy(Some(&*machine), &volume).await };
            self.vms.tasks.tracker.spawn_on(destroy, &tokio);
        }
    }
}
