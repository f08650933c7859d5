//! Saves a running VM into a directory, with as little as possible done in its pause.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use space_core::{BeforeCapture, Result, Save, lock};
use tokio::time::Instant;

use super::{DISK, Instance, disk_image::SavedAhead};
use crate::host_memory;

/// What a capture is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// A temporary copy, from which forks start immediately.
    Fork,
    /// A disk-only snapshot.
    Disk,
    /// A lasting snapshot with memory. Its disk must also be bootable without that memory.
    Checkpoint,
}

/// What a capture builds on, where there are no reflinks.
#[derive(Debug, Default)]
pub(crate) struct Previous {
    /// The disk that was saved last.
    pub(crate) disk: Option<PathBuf>,
    /// Whether a file of the memory that was saved last has been altered.
    pub(crate) is_memory_damaged: bool,
}

impl Instance {
    /// Whether the disk has been written since the last capture.
    pub(crate) fn disk_changed(&self) -> Result<bool> {
        Ok(*lock(&self.captured) != Some(self.disk.modified()?))
    }

    /// Notes that the last capture was not kept.
    pub(crate) fn forget_capture(&self) {
        lock(&self.captured).take();
    }

    /// Saves the VM into `directory`, leaves it running or paused as it was, and returns how long
    /// the guest was paused. Calls must not overlap.
    pub(crate) async fn capture(
        &self,
        directory: &Path,
        purpose: Purpose,
        previous: Previous,
    ) -> Result<Duration> {
        let storage = &*self.vms.volumes.storage;
        let is_lasting = purpose != Purpose::Fork;
        let purpose = if self.backend.memory_checkpoints { purpose } else { Purpose::Disk };
        let with_memory = purpose != Purpose::Disk;
        let running = !self.is_paused();
        let mut request = BeforeCapture::new(storage);
        if with_memory {
            request.runs_on = running;
            request.free_memory = host_memory::room(&*self.vms.isolation).map(|room| room.free);
            request.from_scratch = previous.is_memory_damaged;
            self.machine.before_capture(request).await?;
        }
        let path = directory.join(DISK);
        let ahead = self.prepare_disk(&path, purpose, previous.disk).await;
        if ahead.is_err() && with_memory {
            request.runs_on = false;
            let _ = self.machine.before_capture(request).await;
        }
        let ahead = ahead?;

        let began = Instant::now();
        if running {
            self.processors.pause().await?;
        }
        let memory = async { if with_memory { self.machine.capture().await } else { Ok(()) } };
        let disk = async {
            match ahead {
                Some(ahead) => ahead.finish().await,
                None => self.disk.save(&path, storage).await,
            }
        };
        let (memory, disk) = match self.machine.capture_writes_disk() {
            true => (memory.await, disk.await),
            false => tokio::join!(memory, disk),
        };
        if is_lasting {
            *lock(&self.captured) = self.disk.modified().ok();
        }
        if running {
            self.processors.resume().await?;
        }
        let pause = began.elapsed();
        memory?;

        // Whatever became of the disk, only a save frees what the capture holds.
        let save = Save::new(directory, storage);
        let saved = async { if with_memory { self.machine.save(save).await } else { Ok(()) } };
        disk.and(tokio::join!(saved, self.disk.after_save(storage)).0).map(|()| pause)
    }

    /// Has the guest sync if `purpose` needs that. Without reflinks, it then saves most of the disk as `to`.
    async fn prepare_disk(
        &self,
        to: &Path,
        purpose: Purpose,
        previous: Option<PathBuf>,
    ) -> Result<Option<SavedAhead>> {
        let storage = &*self.vms.volumes.storage;
        let layered = self.image.as_ref().filter(|_| !storage.info().reflinks);
        match purpose {
            Purpose::Disk if !self.is_paused() => self.sync().await?,
            Purpose::Checkpoint if !self.is_paused() => self.try_sync().await?,
            _ if layered.is_none() => self.disk.before_save(storage).await?,
            _ => {}
        }
        let Some(image) = layered else { return Ok(None) };
        image.save_ahead(previous, to, storage).await.map(Some)
    }
}
