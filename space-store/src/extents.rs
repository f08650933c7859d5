//! Where a file's data lies on its disk.

use std::{fs::File, io, os::fd::AsRawFd};

const FS_IOC_FIEMAP: libc::Ioctl = 0xc020_660b;
const BATCH: usize = 512;

/// The kernel's `fiemap_extent`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Extent {
    /// In the file.
    pub(crate) offset: u64,
    /// On the disk, or 0 if it is still waiting to be written.
    pub(crate) place: u64,
    pub(crate) length: u64,
    _rest: [u64; 4],
}

/// The kernel's `fiemap`.
#[repr(C)]
struct Request<const ROOM: usize> {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    _reserved: u32,
    extents: [Extent; ROOM],
}

fn ask<const ROOM: usize>(file: &File, start: u64) -> io::Result<Request<ROOM>> {
    let mut request = Request {
        start,
        length: u64::MAX,
        flags: 0,
        found: 0,
        room: ROOM.try_into().unwrap_or_default(),
        _reserved: 0,
        extents: [Extent::default(); ROOM],
    };
    // SAFETY: the call writes the header and at most `room` extents, which the request holds.
    match unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, &mut request) } {
        0 => Ok(request),
        _ => Err(io::Error::last_os_error()),
    }
}

/// This is ten times as fast as a list.
#[cfg(feature = "btrfs")]
pub(crate) fn count(file: &File) -> io::Result<usize> {
    Ok(ask::<0>(file, 0)?.found as usize)
}

pub(crate) fn list(file: &File) -> io::Result<Vec<Extent>> {
    let mut extents = Vec::<Extent>::new();
    loop {
        let batch = ask::<BATCH>(file, extents.last().map_or(0, |last| last.offset + last.length))?;
        extents.extend(batch.extents.iter().take(batch.found as usize));
        if batch.found < batch.room {
            return Ok(extents);
        }
    }
}
