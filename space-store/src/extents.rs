//! Where a file's data lies on its disk.

use std::{collections::BTreeSet, fs::File, io, ops::Range, os::fd::AsRawFd};

const FS_IOC_FIEMAP: libc::Ioctl = 0xc020_660b;
const BATCH: usize = 512;
/// The flags `UNKNOWN`, `DELALLOC` and `NOT_ALIGNED`, with which an extent's place says nothing.
const HAS_NO_PLACE: u32 = 0x2 | 0x4 | 0x100;
/// A compressed extent has the same place for each of its parts.
const ENCODED: u32 = 0x8;

/// The kernel's `fiemap_extent`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Extent {
    /// In the file.
    pub(crate) offset: u64,
    /// On the disk, or 0 if it is still waiting to be written.
    pub(crate) place: u64,
    pub(crate) length: u64,
    _reserved: [u64; 2],
    flags: u32,
    _more_reserved: [u32; 3],
}

impl Extent {
    fn end(&self) -> u64 {
        self.offset + self.length
    }

    /// Whether both have the same blocks wherever they overlap in their files.
    fn is_shared_with(&self, other: &Self) -> bool {
        let flags = self.flags | other.flags;
        if self.place == 0 || flags & HAS_NO_PLACE != 0 {
            false
        } else if flags & ENCODED != 0 {
            (self.offset, self.length, self.place) == (other.offset, other.length, other.place)
        } else {
            self.place.wrapping_sub(self.offset) == other.place.wrapping_sub(other.offset)
        }
    }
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
        let batch = ask::<BATCH>(file, extents.last().map_or(0, Extent::end))?;
        extents.extend(batch.extents.iter().take(batch.found as usize));
        if batch.found < batch.room {
            return Ok(extents);
        }
    }
}

/// Where either of two files has data that it does not share with the other, given their extents.
pub(crate) fn unshared(one: &[Extent], other: &[Extent]) -> Vec<Range<u64>> {
    let at = |extents: &[Extent], offset| {
        let next = extents.get(extents.partition_point(|it| it.end() <= offset));
        next.filter(|it| it.offset <= offset).copied()
    };
    let edges = BTreeSet::from_iter(one.iter().chain(other).flat_map(|it| [it.offset, it.end()]));
    let parts = edges.iter().zip(edges.iter().skip(1)).map(|(start, end)| *start..*end);
    let differs = |part: &Range<u64>| match (at(one, part.start), at(other, part.start)) {
        (Some(one), Some(other)) => !one.is_shared_with(&other),
        (one, other) => one.or(other).is_some(),
    };
    parts.filter(differs).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extent(offset: u64, length: u64, place: u64, flags: u32) -> Extent {
        Extent { offset, length, place, flags, ..Extent::default() }
    }

    #[test]
    fn only_the_same_blocks_at_the_same_offset_are_shared() {
        let whole = [extent(0, 100, 1000, 0)];
        let written = [extent(0, 40, 1000, 0), extent(40, 10, 5000, 0), extent(50, 30, 1050, 0)];
        assert_eq!(unshared(&whole, &whole), []);
        assert_eq!(unshared(&whole, &written), [40..50, 80..100]);
        assert_eq!(unshared(&written, &[extent(90, 10, 1, 0)]), [0..40, 40..50, 50..80, 90..100]);

        let waiting = [extent(0, 10, 1000, 0x4), extent(10, 10, 0, 0)];
        assert_eq!(unshared(&waiting, &waiting), [0..10, 10..20]);
        // These only seem to line up, as each takes less room on the disk than in its file.
        let compressed = [extent(0, 100, 1000, ENCODED)];
        assert_eq!(unshared(&compressed, &compressed), []);
        assert_eq!(unshared(&compressed, &[extent(50, 50, 1050, ENCODED)]), [0..50, 50..100]);
    }
}
