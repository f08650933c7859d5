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
    time::{Duration, Instant, SystemTime},
};

use rustix::fs::FallocateFlags;
use space_core::{Result, blocking, lock};
use space_guest::{
    channel::FREE_RANGES,
    message::{MAX_RANGES, Reply, Request},
};

use crate::{call, engine::instance::Instance};

/// How often a disk that is being written is looked at.
const EVERY: Duration = Duration::from_secs(20);
/// Less is not worth a pause.
const WORTHWHILE: u64 = 16 << 20;
/// How long one pause may go on, which is checked after each piece.
const PAUSE: Duration = Duration::from_millis(100);
const PIECE: u64 = 32 << 20;
const MAX_PAUSES: usize = 16;

fn modified(disk: &File) -> io::Result<SystemTime> {
    disk.metadata()?.modified()
}

fn punch(disk: &File, ranges: Vec<Range<u64>>) -> io::Result<()> {
    let (began, flags) = (Instant::now(), FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE);
    for Range { mut start, end } in ranges {
        while start < end && began.elapsed() < PAUSE {
            let length = PIECE.min(end - start);
            rustix::fs::fallocate(disk, flags, start, length)?;
            start += length;
        }
    }
    Ok(())
}

impl Instance {
    fn is_untrimmed(&self) -> bool {
        lock(&self.trimmed).1 != modified(&self.disk).ok()
    }

    pub(in crate::engine) fn is_trim_due(&self) -> bool {
        let is_time = lock(&self.trimmed).0.elapsed() >= EVERY;
        is_time && !self.is_paused() && self.is_untrimmed()
    }

    /// Syncs the guest, which finds a disk that has failed, and trims. The caller has the turn.
    pub(in crate::engine) async fn trim(&self) -> Result<()> {
        if self.is_paused() || !self.is_untrimmed() {
            return Ok(());
        }
        lock(&self.trimmed).0 = Instant::now();
        self.sync(true).await?;
        // A daemon of the first release cannot say what is free.
        let can_list = self.guest.channel.peer_capabilities() & FREE_RANGES != 0;
        for _ in 0..MAX_PAUSES {
            let written = modified(&self.disk)?;
            if !can_list || !self.trim_some().await? {
                lock(&self.trimmed).1 = Some(written);
                break;
            }
        }
        Ok(())
    }

    /// Says whether there was enough to be worth it.
    async fn trim_some(&self) -> Result<bool> {
        if self.reclaimable().await?.iter().map(|it| it.end - it.start).sum::<u64>() < WORTHWHILE {
            return Ok(false);
        }
        let disk =
            File::options().write(true).open(format!("/proc/self/fd/{}", self.disk.as_raw_fd()))?;
        // No write sets a time in the past, however coarse the filesystem's clock is.
        disk.set_modified(SystemTime::now() - Duration::from_secs(5))?;
        let untouched = modified(&disk)?;
        if untouched.elapsed().unwrap_or_default() < Duration::from_secs(4) {
            return Ok(true);
        }
        let ranges = self.reclaimable().await?;
        self.processors.pause().await?;
        let punch =
            move || if modified(&disk)? == untouched { punch(&disk, ranges) } else { Ok(()) };
        let punched = blocking(punch).await;
        self.processors.resume().await?;
        Ok(punched.map(|()| true)?)
    }

    /// The ranges that are free in the guest, and that take room on the host.
    async fn reclaimable(&self) -> Result<Vec<Range<u64>>> {
        let free = match self.ask(&Request::FreeRanges).await? {
            Reply::Ranges(free) if free.len() <= MAX_RANGES => free,
            _ => return Err(call::out_of_place()),
        };
        let disk = self.disk.clone();
        let find = move || {
            let (mut ranges, mut end, size) = (Vec::new(), 0, disk.metadata()?.len());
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
