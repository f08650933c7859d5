//! Whether a VM's processors run.
//!
//! Two things stop them. The runtime *pauses* them, as for a checkpoint. A watcher *holds* them
//! while the host's disk or memory is too full for what the guest does. They run when neither applies.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures::FutureExt;
use space_api::guest::Guest;
use space_core::{Disk, Error, Machine, Result, Size, lock};
use space_protocol::message::Request;
use tokio::sync::watch;

#[derive(Debug)]
pub(crate) struct Processors {
    machine: Arc<dyn Machine>,
    guest: Guest,
    disk: Arc<dyn Disk>,
    /// Whether the runtime has them paused. It is held throughout a change.
    is_paused: tokio::sync::Mutex<bool>,
    /// Why they are held, if they are.
    pub(super) hold: watch::Sender<Option<Error>>,
    /// When the disk had last been written, as of the last look.
    written: Mutex<Option<SystemTime>>,
}

pub(super) fn since_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl Processors {
    /// The processors of a machine that is running.
    pub(super) fn new(machine: Arc<dyn Machine>, guest: Guest, disk: Arc<dyn Disk>) -> Self {
        let written = disk.modified().ok().into();
        Self { machine, guest, disk, is_paused: false.into(), hold: Default::default(), written }
    }

    pub(crate) fn held(&self) -> Option<Error> {
        self.hold.borrow().clone()
    }

    pub(crate) async fn pause(&self) -> Result<()> {
        let mut is_paused = self.is_paused.lock().await;
        if self.held().is_none() {
            self.machine.pause().await?;
        }
        *is_paused = true;
        Ok(())
    }

    pub(crate) async fn resume(&self) -> Result<()> {
        let mut is_paused = self.is_paused.lock().await;
        if self.held().is_none() {
            self.run().await?;
        }
        *is_paused = false;
        Ok(())
    }

    /// Sets the hold, or releases it with `None`. Returns whether that changed anything.
    pub(crate) async fn set_hold(&self, reason: Option<Error>) -> Result<bool> {
        let is_paused = self.is_paused.lock().await;
        if self.held().is_some() == reason.is_some() || self.guest.end_reason().is_some() {
            return Ok(false);
        } else if !*is_paused {
            if reason.is_some() { self.machine.pause().await } else { self.run().await }?;
        }
        self.hold.send_replace(reason);
        Ok(true)
    }

    async fn run(&self) -> Result<()> {
        self.machine.resume().await.map(|()| self.set_clock())
    }

    /// Sets the guest's clock without waiting. Calls are served in order, so the next sees the new time.
    /// If the channel is full, this is skipped, and the clock is behind until the next resume.
    pub(crate) fn set_clock(&self) {
        let _ = tokio::task::unconstrained(self.guest.call(&Request::CatchUp(since_epoch())))
            .now_or_never();
    }

    /// Whether the disk has been written since the last call of this.
    pub(crate) fn has_written(&self) -> bool {
        let written = self.disk.modified().ok();
        std::mem::replace(&mut *lock(&self.written), written) != written
    }

    /// The memory that the VM shares with no file, and that the host therefore cannot take back.
    pub(crate) async fn own_memory(&self) -> Option<Size> {
        if let Some(usage) = self.machine.usage().await.ok()? {
            return Some(usage.memory);
        }
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.machine.pid()?)).ok()?;
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"))?
            .split_whitespace()
            .next()?;
        Some(Size::bytes(kib.parse::<u64>().ok()? << 10))
    }

    pub(crate) fn can_wait_for_room(&self) -> bool {
        self.machine.can_wait_for_room()
    }

    /// Whether the VMM has stopped them by itself, at a write for which the host had no room. Only
    /// one that has written lately is asked.
    pub(crate) async fn are_waiting_for_room(&self) -> bool {
        let age = lock(&self.written).map(|time| time.elapsed().unwrap_or_default());
        let Ok(is_paused) = self.is_paused.try_lock() else { return false };
        let may_be = age.is_some_and(|age| age < Duration::from_secs(60)) && self.held().is_none();
        may_be && !*is_paused && self.machine.waits_for_room().await
    }
}
