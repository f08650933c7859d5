//! Reads ahead the part of a base that a restored guest is likely to touch.
//!
//! A base that no VM has mapped lately is not in the page cache, and neither is what a new one has from
//! the last. Left alone, a guest would wait for the disk at one fault after another. What it will touch
//! is mostly what it had touched before it was saved, which its VMM's page table shows.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    num::NonZeroU64,
    ops::ControlFlow,
    path::Path,
};

use rustix::fs::{Advice, fadvise};

use super::{GuestMemory, offset_of};

/// The file of a checkpoint that has a bit for each block of its memory, the lowest bit first.
pub(crate) const TOUCHED: &str = "touched";
/// The kernel maps this much around a fault.
const BLOCK: u64 = 64 << 10;
/// A guest that has touched more than this has been busy with data, which a first command does not need.
const MAX_BLOCKS: usize = 1024;

/// The blocks that a process has touched of the base that it maps. This blocks.
pub(crate) fn touched(pid: u32, size: u64) -> Vec<u64> {
    let mut read = Vec::new();
    let mut written = Vec::new();
    let note = |it: super::mapping::Touched| {
        let block = offset_of(it.page) / BLOCK;
        let blocks = if it.is_written { &mut written } else { &mut read };
        if blocks.len() < MAX_BLOCKS && blocks.last() != Some(&block) {
            blocks.push(block);
        }
        if read.len() < MAX_BLOCKS { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    // A VMM that has died since the capture leaves a checkpoint that is whole without this.
    let _ = GuestMemory::of(pid, size).and_then(|memory| memory.scan(note));
    // What was only read is code, for the most part.
    let blocks = BTreeSet::from_iter(read.into_iter().chain(written).take(MAX_BLOCKS));
    blocks.into_iter().collect()
}

/// Stores `blocks` in the directory of a checkpoint. This blocks.
pub(crate) fn write(directory: &Path, size: u64, blocks: &[u64]) -> io::Result<()> {
    let mut bits = vec![0_u8; usize::try_from(size.div_ceil(8 * BLOCK)).map_err(io::Error::other)?];
    for block in blocks {
        let byte = usize::try_from(block / 8).ok().and_then(|index| bits.get_mut(index));
        byte.into_iter().for_each(|byte| *byte |= 1 << (block % 8));
    }
    fs::write(directory.join(TOUCHED), bits)
}

/// The blocks that a checkpoint asks for. This blocks.
pub(crate) fn read(directory: &Path, size: u64) -> io::Result<Vec<u64>> {
    let mut bits = Vec::new();
    File::open(directory.join(TOUCHED))?.take(size.div_ceil(8 * BLOCK)).read_to_end(&mut bits)?;
    let is_set = |(_, (byte, bit)): &(u64, (u8, u8))| byte & (1 << bit) != 0;
    let all = (0..).zip(bits.into_iter().flat_map(|byte| (0..8).map(move |bit| (byte, bit))));
    Ok(all.filter(is_set).map(|(block, _)| block).take(MAX_BLOCKS).collect())
}

/// Starts to read the sorted `blocks`, and does not wait for them.
pub(crate) fn start(blocks: &[u64], memory: &File) -> io::Result<()> {
    // One call reads no more than the device's read-ahead.
    for run in blocks.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(2)) {
        let length = NonZeroU64::new(run.len() as u64 * BLOCK);
        fadvise(memory, run[0] * BLOCK, length, Advice::WillNeed)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

    use super::*;

    #[test]
    fn the_blocks_that_a_process_touched_are_noted() {
        let directory = tempfile::tempdir().unwrap();
        let size = 64 * BLOCK;
        let file = directory.path().join("memory");
        let length = usize::try_from(size).unwrap();
        File::create(&file).unwrap().set_len(size).unwrap();
        let file = File::open(file).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and is written within its bounds until it is unmapped.
        unsafe {
            let memory = mmap(std::ptr::null_mut(), length, access, MapFlags::PRIVATE, &file, 0);
            let memory = memory.unwrap();
            for block in [0, 9, 10, 63] {
                memory.cast::<u8>().add(block * length / 64 + 5000).write_volatile(1);
            }
            write(directory.path(), size, &touched(std::process::id(), size)).unwrap();
            munmap(memory, length).unwrap();
        }
        assert_eq!(read(directory.path(), size).unwrap(), [0, 9, 10, 63]);
        start(&[0, 9, 10, 63], &file).unwrap();

        // An imported checkpoint may ask for anything.
        fs::write(directory.path().join(TOUCHED), [0xff; 4096]).unwrap();
        assert_eq!(read(directory.path(), size).unwrap().len(), 64);
        assert_eq!(read(directory.path(), 1 << 40).unwrap().len(), MAX_BLOCKS);
    }
}
