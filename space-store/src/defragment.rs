//! Bounds the extents of a file on Btrfs, as a reflink takes time for each of them.
//!
//! What is rewritten is no longer shared with earlier checkpoints. So nothing is rewritten while a
//! file is quick to clone, and then only as much as it takes, where it gains the most.

use std::{cmp::Reverse, fs::File, io, os::fd::AsRawFd};

use crate::extents::{self, Extent};

/// A file may have this many extents.
const MAX_EXTENTS: usize = 4096;
const REGION: u32 = 1 << 20;
/// A region is left alone unless rewriting it saves this many. One write adds at most two, so at
/// most 64 KiB are rewritten for each write.
const MIN_EXTENTS_SAVED: usize = 32;

/// The most that one call rewrites.
const MAX_REGIONS: usize = 256;

pub(crate) fn defragment(file: &File) -> io::Result<()> {
    if extents::count(file)? <= MAX_EXTENTS {
        return Ok(());
    }
    worst_regions(&extents::list(file)?)
        .take(MAX_REGIONS)
        .try_for_each(|start| rewrite(file, start))
}

fn worst_regions(extents: &[Extent]) -> impl Iterator<Item = u64> + use<> {
    // Extents with a hole between them cannot be joined.
    let seams = extents.windows(2).filter(|pair| pair[0].offset + pair[0].length == pair[1].offset);
    let seams: Vec<_> = seams.map(|pair| pair[1].offset & !u64::from(REGION - 1)).collect();
    let mut regions: Vec<_> = seams.chunk_by(u64::eq).map(|run| (run[0], run.len())).collect();
    regions.sort_by_key(|(_, seams)| Reverse(*seams));
    let mut left = seams.len();
    regions.into_iter().map_while(move |(start, seams)| {
        let is_needed = left > MAX_EXTENTS && seams >= MIN_EXTENTS_SAVED;
        left -= seams;
        is_needed.then_some(start)
    })
}

fn rewrite(file: &File, start: u64) -> io::Result<()> {
    const BTRFS_IOC_DEFRAG_RANGE: libc::Ioctl = 0x4030_9410;
    const START_IO: u64 = 2;
    #[repr(C)]
    struct Range {
        start: u64,
        length: u64,
        flags: u64,
        smaller_than: u32,
        _rest: [u32; 5],
    }
    let range = Range {
        start,
        length: REGION.into(),
        flags: START_IO,
        smaller_than: REGION,
        _rest: [0; 5],
    };
    // SAFETY: the call reads one `btrfs_ioctl_defrag_range_args`, which has this layout.
    match unsafe { libc::ioctl(file.as_raw_fd(), BTRFS_IOC_DEFRAG_RANGE, &range) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
