//! The writable disk: whether it still works, and which parts of it are free. All of this blocks.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    sync::OnceLock,
};

use rustix::{
    fs::{Mode, OFlags, StatVfsMountFlags},
    io::Errno,
};
use space_protocol::message::MAX_RANGES;

use crate::{platform, prepared};

const FS_IOC_GETFSMAP: libc::Ioctl = 0xc0c0_583b;
const SPECIAL_OWNER: u32 = 0x10;
const LAST: u32 = 0x20;
const OWNER_FREE: u64 = 1;
const BATCH: usize = 256;
/// Smaller holes would fragment the host's file for little gain.
const MIN_RANGE: u64 = 64 << 10;

/// The kernel's `fsmap`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Extent {
    device: u32,
    flags: u32,
    start: u64,
    owner: u64,
    offset: u64,
    length: u64,
    _reserved: [u64; 3],
}

/// The kernel's `fsmap_head`.
#[repr(C)]
struct Query {
    _flags: [u32; 2],
    room: u32,
    found: u32,
    _reserved: [u64; 6],
    after: Extent,
    until: Extent,
    extents: [Extent; BATCH],
}

pub(crate) struct Disk {
    root: OwnedFd,
    /// The kernel reports a lost write once, and the disk lacks it for good.
    failure: OnceLock<Errno>,
}

impl Disk {
    pub(crate) fn new(root: OwnedFd) -> Self {
        Self { root, failure: OnceLock::new() }
    }

    /// A file for a command's output, out of the workload's sight.
    pub(crate) fn spool(&self) -> io::Result<File> {
        if let Some(private) = platform::private_directory() {
            return prepared::private::spool(private);
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.root, ".", flags, Mode::RUSR)?.into())
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        platform::private_directory().inspect(|private| prepared::private::remove_unused(private));
        prepared::closes::send_if_wanted();
        let synced = rustix::fs::syncfs(&self.root).and_then(|()| self.check());
        if let Err(failure @ (Errno::IO | Errno::ROFS)) = synced {
            self.failure.get_or_init(|| failure);
        }
        Ok(self.failure.get().copied().map_or(synced, Err)?)
    }

    /// A filesystem that has given up has nothing to sync, and older kernels call that a success.
    fn check(&self) -> Result<(), Errno> {
        if rustix::fs::fstatvfs(&self.root)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            return Err(Errno::ROFS);
        }
        match rustix::fs::fgetxattr(&self.root, "user.space", &mut [0u8; 0][..]) {
            Err(Errno::IO) => Err(Errno::IO),
            _ => Ok(()),
        }
    }

    /// These are what `fstrim` would discard: a block counts once the journal says that it is free.
    pub(crate) fn free_ranges(&self) -> io::Result<Vec<(u64, u64)>> {
        // gVisor's file server gives the host what it frees.
        if !platform::is_vm() {
            return Ok(Vec::new());
        }
        let most = u32::MAX;
        let all = u64::MAX;
        let until = Extent {
            device: most,
            flags: most,
            start: all,
            owner: all,
            offset: all,
            ..Extent::default()
        };
        let mut after = Extent::default();
        let mut ranges = Vec::new();
        loop {
            let mut query = Query {
                _flags: [0; 2],
                room: BATCH.try_into().unwrap_or_default(),
                found: 0,
                _reserved: [0; 6],
                after,
                until,
                extents: [Extent::default(); BATCH],
            };
            // SAFETY: the call writes the header and at most `room` extents, which the query holds.
            if unsafe { libc::ioctl(self.root.as_raw_fd(), FS_IOC_GETFSMAP, &mut query) } != 0 {
                return Err(io::Error::last_os_error());
            }
            let found = &query.extents[..BATCH.min(query.found as usize)];
            let is_free = |it: &&Extent| it.flags & SPECIAL_OWNER != 0 && it.owner == OWNER_FREE;
            let free = found.iter().filter(is_free).filter(|it| it.length >= MIN_RANGE);
            ranges.extend(free.map(|it| (it.start, it.length)));
            match found.last() {
                Some(last) if last.flags & LAST == 0 => after = *last,
                _ => break,
            }
        }
        ranges.sort_by_key(|(_, length)| std::cmp::Reverse(*length));
        ranges.truncate(MAX_RANGES);
        ranges.sort();
        Ok(ranges)
    }
}
