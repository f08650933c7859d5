//! Reads a sparse file's content without its holes.

use std::{collections::BTreeSet, fs::File, io, ops::Range, os::unix::fs::FileExt};

use rustix::{fs::SeekFrom, io::Errno};
use twox_hash::XxHash3_128;

use crate::extents;

/// The offsets of the aligned blocks of `size` bytes that are not wholly in a hole.
pub(crate) fn blocks(file: &File, size: u64) -> io::Result<Vec<u64>> {
    let mut offsets = Vec::new();
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(offsets),
            start => start?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?.next_multiple_of(size);
        offsets.extend((start / size..end / size).map(|block| block * size));
    }
}

/// The block at `offset`, unless it is all zeros. The last of a file may be short.
pub(crate) fn read(file: &File, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
    let length = size.min(file.metadata()?.len().saturating_sub(offset));
    let mut block = vec![0; usize::try_from(length).map_err(io::Error::other)?];
    file.read_exact_at(&mut block, offset)?;
    let is_zero = block.chunks(4096).all(|page| *page == [0; 4096][..page.len()]);
    Ok((!is_zero).then_some(block))
}

/// A fast checksum of a file's content, wherever its holes are. It shows damage, not forgery.
/// This blocks.
pub fn checksum(file: &File) -> io::Result<String> {
    const SIZE: u64 = 64 << 10;
    let mut hash = XxHash3_128::new();
    for offset in blocks(file, SIZE)? {
        if let Some(block) = read(file, offset, SIZE)? {
            hash.write(&offset.to_le_bytes());
            hash.write(&block);
        }
    }
    Ok(format!("{:032x}", hash.finish_128()))
}

/// The offsets of the aligned blocks of `size` bytes in which two files of one filesystem may differ.
/// Neither may have writes that are not on the disk yet, as its extents would not show those.
pub(crate) fn unshared_blocks(one: &File, other: &File, size: u64) -> io::Result<BTreeSet<u64>> {
    let (Ok(of_one), Ok(of_other)) = (extents::list(one), extents::list(other)) else {
        return Ok(blocks(one, size)?.into_iter().chain(blocks(other, size)?).collect());
    };
    let parts = extents::unshared(&of_one, &of_other).into_iter();
    let numbers = parts.flat_map(|part| part.start / size..part.end.div_ceil(size));
    Ok(numbers.map(|block| block * size).collect())
}

/// The parts of `range` that are not holes. This blocks, and moves the file's position.
pub fn data_within(file: &File, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let mut parts = Vec::new();
    let mut end = range.start;
    while end < range.end {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        parts.extend(Some(start..end.min(range.end)).filter(|part| !part.is_empty()));
    }
    Ok(parts)
}
