//! Keeps Btrfs out of the gaps between its chunks while the host has no blocks for them.
//!
//! Shrinking the filesystem takes only the end of its device away. So a file with no name is
//! preallocated until Btrfs has made a chunk of every gap. That writes nothing to those chunks.

use std::{fs::File, io, ops::Range};

use rustix::{
    fs::{FallocateFlags, Mode, OFlags},
    io::Errno,
};

use crate::btrfs_space::{self, Chunk};

/// The most and the least that is preallocated at once.
const MAX_PIECE: u64 = 16 << 20;
const MIN_PIECE: u64 = 4096;

#[derive(Debug, Default)]
pub(crate) struct Ballast {
    files: Vec<File>,
    chunks: Vec<Chunk>,
    /// The gaps that it last tried to take. Btrfs may have no use for some.
    tried: Vec<Range<u64>>,
}

impl Ballast {
    /// Whether this chunk was made for the ballast, so that it needs no blocks.
    pub(crate) fn has(&self, chunk: &Chunk) -> bool {
        self.chunks.contains(chunk)
    }

    /// Takes the `gaps`, which are all that there are. The free space in the chunks that there are already stays free.
    pub(crate) fn fill(&mut self, root: &File, gaps: Vec<Range<u64>>) -> io::Result<()> {
        if gaps.is_empty() || gaps == self.tried {
            return Ok(());
        }
        // What has been written is to get its place first.
        btrfs_space::commit(root)?;
        let before = btrfs_space::chunks(root)?;
        let capacity = btrfs_space::data_capacity(root);
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(root, ".", flags, Mode::empty())?);
        let mut length = 0;
        let mut in_old_chunks = 0;
        let mut piece = MAX_PIECE;
        while piece >= MIN_PIECE {
            match rustix::fs::fallocate(&file, FallocateFlags::empty(), length, piece) {
                Err(Errno::NOSPC) => piece /= 2,
                allocated => length += allocated.map(|()| piece)?,
            }
            if btrfs_space::data_capacity(root) == capacity {
                in_old_chunks = length;
            }
        }
        if in_old_chunks > 0 {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(&file, flags, 0, in_old_chunks)?;
        }
        self.files.push(file);
        self.tried = gaps;
        let new = btrfs_space::chunks(root)?.into_iter().filter(|it| !before.contains(it));
        self.chunks.extend(new.filter(|it| it.has_data));
        btrfs_space::commit(root)
    }

    /// Makes gaps of its chunks again.
    pub(crate) fn remove(&mut self, root: &File) -> io::Result<()> {
        if self.files.is_empty() {
            return Ok(());
        }
        *self = Self::default();
        btrfs_space::commit(root).and_then(|()| btrfs_space::remove_empty_chunks(root))
    }
}
