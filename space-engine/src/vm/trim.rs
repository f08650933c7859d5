//! Gives the host the blocks that a guest has freed.
//!
//! Firecracker's disk has no discard. So the guest lists its free ranges, and the host punches them
//! out while the VM is paused, unless the disk has been written since it asked. A block that was free
//! then, and has not been written since, holds nothing. A guest that lies harms only its own disk.

use std::{
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    sync::Mutex,
    time::{Duration, Instant, SystemTime},
};

use rustix::fs::FallocateFlags;
use space_api::errors::unexpected_reply;
use space_core::{Result, blocking, lock, now, since};
use space_protocol::{
    channel::FREE_RANGES,
    message::{MAX_RANGES, Reply, Request},
};

use super::{DiskImage, Instance};

/// How often a disk that is being written is looked at.
const TRIM_INTERVAL: Duration = Duration::from_secs(20);
/// The minimum of reclaimable bytes for which the VM is paused.
const MIN_TRIM_BYTES: u64 = 16 << 20;
/// How long one pause may go on, which is checked after each piece.
const MAX_PAUSE_TIME: Duration = Duration::from_millis(100);
const PUNCH_CHUNK: u64 = 32 << 20;
const MAX_PAUSES: usize = 16;

fn modified(disk: &File) -> io::Result<SystemTime> {
    disk.metadata()?.modified()
}

fn punch(disk: &File, ranges: Vec<Range<u64>>) -> io::Result<()> {
    let began = Instant::now();
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    for Range { mut start, end } in ranges {
        while start < end && began.elapsed() < MAX_PAUSE_TIME {
            let length = PUNCH_CHUNK.min(end - start);
            rustix::fs::fallocate(disk, flags, start, length)?;
            start += length;
        }
    }
    Ok(())
}

/// When a VM's disk was last trimmed.
#[derive(Debug)]
pub(super) struct Trimmer {
    last_try: Mutex<SystemTime>,
    /// When the disk had last been written, as of the last trim that left nothing to do.
    clean_as_of: Mutex<Option<SystemTime>>,
}

impl Trimmer {
    pub(super) fn new(modified: Option<SystemTime>) -> Self {
        Self { last_try: now().into(), clean_as_of: modified.into() }
    }
}

impl Instance {
    fn is_untrimmed(&self) -> bool {
        *lock(&self.trimmer.clean_as_of) != self.disk.modified().ok()
    }

    pub(crate) fn is_trim_due(&self) -> bool {
        let is_time = since(*lock(&self.trimmer.last_try)) >= TRIM_INTERVAL;
        is_time && !self.is_paused() && self.is_untrimmed()
    }

    /// Syncs the guest, which finds a disk that has failed, and trims. It must not overlap a capture.
    pub(crate) async fn trim(&self) -> Result<()> {
        if self.is_paused() || !self.is_untrimmed() {
            return Ok(());
        }
        *lock(&self.trimmer.last_try) = now();
        self.sync().await?;
        // A daemon of the first release cannot say what is free.
        let can_list = self.guest.channel.peer_capabilities() & FREE_RANGES != 0;
        for _ in 0..MAX_PAUSES {
            let written = self.disk.modified()?;
            // A backend with a disk format of its own frees blocks by itself.
            match &self.image {
                Some(image) if can_list && self.trim_some(image).await? => {}
                _ => {
                    *lock(&self.trimmer.clean_as_of) = Some(written);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Punches out free ranges during one pause. Returns false if too little was reclaimable.
    async fn trim_some(&self, image: &DiskImage) -> Result<bool> {
        let reclaimable = self.reclaimable(image).await?;
        if reclaimable.iter().map(|it| it.end - it.start).sum::<u64>() < MIN_TRIM_BYTES {
            return Ok(false);
        }
        let disk = File::options()
            .write(true)
            .open(format!("/proc/self/fd/{}", image.file.as_raw_fd()))?;
        // Backdate the mtime, so that any later write changes it, however coarse the timestamps are.
        disk.set_modified(SystemTime::now() - Duration::from_secs(5))?;
        let untouched = modified(&disk)?;
        if untouched.elapsed().unwrap_or_default() < Duration::from_secs(4) {
            return Ok(true);
        }
        let ranges = self.reclaimable(image).await?;
        self.processors.pause().await?;
        let punch =
            move || if modified(&disk)? == untouched { punch(&disk, ranges) } else { Ok(()) };
        let punched = blocking(punch).await;
        self.processors.resume().await?;
        Ok(punched.map(|()| true)?)
    }

    /// The ranges that are free in the guest, and that take room on the host.
    async fn reclaimable(&self, image: &DiskImage) -> Result<Vec<Range<u64>>> {
        let free = match self.ask(&Request::FreeRanges).await? {
            Reply::Ranges(free) if free.len() <= MAX_RANGES => free,
            _ => return Err(unexpected_reply()),
        };
        let disk = image.file.clone();
        let find = move || {
            let size = disk.metadata()?.len();
            let mut ranges = Vec::new();
            let mut end = 0;
            for (start, length) in free {
                let range = start.max(end)..start.saturating_add(length).min(size);
                end = end.max(range.end);
                ranges.extend(space_store::data_within(&disk, range)?);
            }
            Ok(ranges)
        };
        blocking(find).await
    }
}
