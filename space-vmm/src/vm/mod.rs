//! The part of a backend that is the same for every VMM: its files, its confinement, its adoption
//! by a later runtime, and the saving of its memory.

mod driver;
mod saver;
mod vmm;

use std::{
    any::Any,
    io,
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use space_core::{BeforeCapture, Context, Error, Machine, Result, Save, Transport, Wall, lock};

pub use self::{
    driver::{Driver, Sockets, VmmProcess},
    vmm::{NewVm, Vmm},
};
use self::{saver::Saver, vmm::walls_of};
use crate::{
    adoption::{self, NOTE, Note},
    memory::{Base, Comparer, Siblings},
    process::{Process, Slot},
};

const STATE: &str = "state";

/// A process that runs a VM, or is about to.
#[derive(Debug)]
struct Running<D> {
    process: Process,
    driver: D,
    /// The size of the guest's memory.
    size: u64,
    /// The base that it maps, if that is known.
    mapped: Option<Arc<Base>>,
    has_second_sockets: bool,
    /// Empty if the VMM logs writes.
    comparer: Arc<Mutex<Comparer>>,
}

impl<D: Driver> Running<D> {
    /// The longest that the VMM may take to answer: enough to copy all memory at 50 MB/s.
    fn timeout(&self) -> Duration {
        Duration::from_secs(60 + (self.size >> 20) / 50)
    }

    /// What a later runtime needs to adopt it.
    fn note(&self, earlier_cpu: Duration) -> io::Result<Note> {
        let mut note = Note::new(D::NAME, self.process.confined.clone(), self.size)?;
        note.base = self.mapped.as_ref().map(|base| base.identity);
        note.has_second_sockets = self.has_second_sockets;
        note.earlier_cpu = earlier_cpu;
        Ok(note)
    }
}

/// What changes when a process is replaced.
#[derive(Debug)]
struct Current<D> {
    running: Arc<Running<D>>,
    /// The latest connection to its guest.
    channel: Option<UnixStream>,
    /// The processor time of the processes before it.
    earlier_cpu: Duration,
    is_released: bool,
    is_killed: bool,
    /// The base of the last save.
    saved: Option<Arc<Base>>,
}

#[derive(Debug)]
struct Vm<D: Driver> {
    current: Mutex<Current<D>>,
    saver: tokio::sync::Mutex<Saver<D>>,
    directory: PathBuf,
    _siblings: Option<Arc<Siblings>>,
}

impl<D: Driver> Vm<D> {
    fn new(running: Running<D>, saver: Saver<D>, siblings: Option<Arc<Siblings>>) -> Self {
        let current = Current {
            running: running.into(),
            channel: None,
            earlier_cpu: Duration::ZERO,
            is_released: false,
            is_killed: false,
            saved: None,
        };
        let directory = saver.directory.clone();
        Self { current: current.into(), saver: saver.into(), directory, _siblings: siblings }
    }

    fn adopted(self, earlier_cpu: Duration) -> Self {
        {
            let mut current = lock(&self.current);
            current.earlier_cpu = earlier_cpu;
            current.is_released = true;
        }
        self
    }

    fn running(&self) -> Arc<Running<D>> {
        lock(&self.current).running.clone()
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        let running = self.running();
        running.process.within(running.timeout(), running.driver.set_paused(paused)).await
    }

    /// Makes `new` the VM's process, and ends the old one. Both are paused, with the same state.
    ///
    /// The note names both until one is gone. So wherever the runtime dies, the next adopts one and
    /// ends the other.
    fn switch_to(&self, new: Arc<Running<D>>) -> io::Result<()> {
        let mut current = lock(&self.current);
        if current.is_killed {
            return Err(io::Error::other("the VM has been ended"));
        }
        let old = current.running.clone();
        let earlier_cpu = current.earlier_cpu + adoption::cpu_time(old.process.confined.pid)?;
        if current.is_released {
            let old_note = old.note(current.earlier_cpu)?;
            let new_note = new.note(earlier_cpu)?;
            old_note.beside(&new_note).write(&self.directory.join(NOTE))?;
            new.process.untie()?;
            new_note.beside(&old_note).write(&self.directory.join(NOTE))?;
        }
        current.running = new;
        current.earlier_cpu = earlier_cpu;
        // The old process closes its end only once it has freed all its memory.
        if let Some(channel) = current.channel.take() {
            let _ = channel.shutdown(Shutdown::Both);
        }
        old.process.start_killing();
        Ok(())
    }
}

#[async_trait]
impl<D: Driver> Machine for Vm<D> {
    async fn connect(&self) -> Result<Box<dyn Transport>> {
        loop {
            let running = self.running();
            let stream = running.process.within(Duration::MAX, running.driver.connect()).await;
            let mut current = lock(&self.current);
            if Arc::ptr_eq(&running, &current.running) {
                let stream = stream?;
                if D::CAN_BE_REPLACED {
                    current.channel = Some(stream.as_fd().try_clone_to_owned()?.into());
                }
                return Ok(Box::new(stream));
            }
        }
    }

    async fn pause(&self) -> Result<()> {
        self.set_paused(true).await
    }

    async fn resume(&self) -> Result<()> {
        self.set_paused(false).await
    }

    async fn before_capture(&self, request: BeforeCapture<'_>) -> Result<()> {
        self.saver.lock().await.prepare(&self.running(), request).await
    }

    async fn capture(&self) -> Result<()> {
        let mut saver = self.saver.lock().await;
        let replacement = saver.replacement.take().map(Arc::new);
        saver.capture(&self.running()).await?;
        let Some(replacement) = replacement else { return Ok(()) };
        if saver.staging.is_on_disk() {
            // The host has no memory for those pages in both processes.
            replacement.process.start_killing();
            return Ok(());
        }
        let loaded = saver.load_capture(&replacement).await;
        if let Err(error) = loaded.and_then(|()| Ok(self.switch_to(replacement.clone())?)) {
            replacement.process.kill().await;
            saver.give_up_replacing(&error);
        }
        Ok(())
    }

    async fn save(&self, request: Save<'_>) -> Result<()> {
        let mut saver = self.saver.lock().await;
        saver.save(&self.running(), request.dir, request.storage).await?;
        lock(&self.current).saved.clone_from(&saver.image.base);
        Ok(())
    }

    fn saved_memory(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        Some(lock(&self.current).saved.clone()?)
    }

    fn can_wait_for_room(&self) -> bool {
        // On a tmpfs, even a read of a hole in the memory file takes room, or else ends in a SIGBUS.
        let is_on_tmpfs =
            || rustix::fs::statfs(&self.directory).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC);
        self.running().driver.can_wait_for_room() && !is_on_tmpfs()
    }

    async fn waits_for_room(&self) -> bool {
        let running = self.running();
        running
            .process
            .within(running.timeout(), running.driver.waits_for_room())
            .await
            .unwrap_or(false)
    }

    fn release(&self) -> Result<()> {
        let mut current = lock(&self.current);
        let release = || {
            current.running.note(current.earlier_cpu)?.write(&self.directory.join(NOTE))?;
            current.running.process.untie()
        };
        release().context(|| "cannot release the VMM")?;
        current.is_released = true;
        Ok(())
    }

    async fn exited(&self) -> Error {
        loop {
            let running = self.running();
            let exit = running.process.exited().await;
            if Arc::ptr_eq(&running, &self.running()) {
                return exit;
            }
        }
    }

    async fn kill(&self) {
        lock(&self.current).is_killed = true;
        self.running().process.kill().await;
        // One that a capture has in hand is ended by that.
        let waiting = self.saver.try_lock().ok().and_then(|mut saver| saver.replacement.take());
        if let Some(replacement) = waiting {
            replacement.process.kill().await;
        }
    }

    fn console(&self) -> String {
        self.running().process.console.tail()
    }

    fn pid(&self) -> Option<u32> {
        Some(self.running().process.confined.pid)
    }

    fn earlier_cpu(&self) -> Duration {
        lock(&self.current).earlier_cpu
    }

    fn walls(&self) -> Vec<Wall> {
        walls_of::<D>(self.running().process.confined.walls.clone())
    }
}
