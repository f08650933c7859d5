//! Preallocates host blocks for the parts of a Btrfs loop image that may be written next.
//!
//! A write into a hole of the image fails if the host is full. Btrfs takes that for a broken disk,
//! and stays read-only. So its chunks, and the place of the next one, are allocated ahead. If the
//! host has no room for that, the filesystem is shrunk to its last chunk and its gaps get a
//! [`Ballast`], so that it is simply full. Renewing, releasing and closing block.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::MetadataExt,
    sync::Mutex,
    time::{Duration, Instant},
};

use rustix::{fs::FallocateFlags, io::Errno};
use space_core::{Room, Size, lock};

use crate::{
    ballast::Ballast,
    btrfs_space::{self, Chunk},
    loop_image,
};

/// The least that Btrfs allows for a chunk, and for its device. By default a chunk has 1 GiB.
const CHUNK: u64 = 256 << 20;
/// The megabytes in which Btrfs has copies of its superblock, within a chunk or not.
const SUPERBLOCKS: [u64; 3] = [0, 64 << 20, 256 << 30];
/// Btrfs makes no chunk of a gap this small, such as the first megabyte of its device.
const UNUSED_GAP: u64 = 1 << 20;
/// The least that the chunks of metadata are to have. `mkfs.btrfs` gives them 12 MiB.
const MIN_METADATA: u64 = 32 << 20;
/// How much is allocated between two looks at the host's free space.
const PIECE: u64 = 16 << 20;
/// How long emptying a chunk may take at first, and at most. A slow host gets longer each time.
const BALANCE_TIMEOUT: Range<Duration> = Duration::from_secs(3)..Duration::from_secs(48);
/// After an attempt that has failed, the next waits so many times as long as that could take.
const BALANCE_BACKOFF_FACTOR: u32 = 10;
/// How much of the metadata stays allocated, so that the next runtime can empty a full home.
const METADATA_AT_REST: u64 = 32 << 20;

#[derive(Debug)]
pub(crate) struct Reservation {
    root: File,
    image: File,
    state: Mutex<State>,
    moves: Mutex<Moves>,
}

#[derive(Debug, Default)]
struct State {
    /// The free space within, when the chunks were last looked at.
    free: Option<Size>,
    /// The ranges of the image that are allocated.
    backed: Vec<Range<u64>>,
    is_shrunk: bool,
    ballast: Ballast,
}

/// The timeout and backoff state of Btrfs balance attempts.
#[derive(Debug)]
struct Moves {
    time_limit: Duration,
    not_before: Instant,
}

impl Moves {
    fn in_backoff(&self) -> bool {
        Instant::now() < self.not_before
    }

    fn note_failure(&mut self) {
        self.not_before = Instant::now() + self.time_limit * BALANCE_BACKOFF_FACTOR;
        self.time_limit = BALANCE_TIMEOUT.end.min(self.time_limit * 2);
    }
}

/// What is left of a device beside these ranges.
fn gaps(mut taken: Vec<Range<u64>>, size: u64) -> Vec<Range<u64>> {
    taken.sort_by_key(|range| range.start);
    let mut gaps = Vec::new();
    let mut end = 0;
    for range in taken.into_iter().chain(std::iter::once(size..size)) {
        gaps.push(end..range.start.min(size).max(end));
        end = end.max(range.end);
    }
    gaps
}

/// The chunks, and the first `ahead` bytes that are left. Btrfs puts a chunk in the first gap that fits.
fn wanted(chunks: &[Chunk], size: u64, ahead: u64) -> Vec<Range<u64>> {
    let mut ranges = Vec::from_iter(chunks.iter().map(|chunk| chunk.place.clone()));
    let gaps = gaps(ranges.clone(), size);
    let fitting = gaps.iter().find(|gap| gap.end - gap.start >= ahead);
    let next = fitting.or(gaps.iter().max_by_key(|gap| gap.end - gap.start));
    ranges.extend(next.map(|gap| gap.start..gap.end.min(gap.start + ahead)));
    ranges
}

impl Reservation {
    pub(crate) fn new(root: File, image: File) -> Self {
        for kind in ["data", "metadata"] {
            let setting =
                |it: std::path::PathBuf| it.join("allocation").join(kind).join("chunk_size");
            // Linux before 5.19 has no such setting, and more is then written without a reservation.
            let _ = btrfs_space::settings(&root)
                .and_then(|it| fs::write(setting(it), CHUNK.to_string()));
        }
        // The runtime before may have left it so.
        let is_shrunk = match (crate::room_of(&root), image.metadata()) {
            (Ok(room), Ok(image)) => room.capacity.as_bytes() + PIECE < image.len(),
            _ => true,
        };
        let moves = Moves { time_limit: BALANCE_TIMEOUT.start, not_before: Instant::now() }.into();
        Self { root, image, state: State { is_shrunk, ..State::default() }.into(), moves }
    }

    /// The lesser of the free space in the Btrfs filesystem and on the host's filesystem.
    pub(crate) fn room(&self) -> io::Result<Room> {
        let inner = btrfs_space::room(&self.root)?;
        let host = crate::room_of(&self.image)?;
        let image = self.image.metadata()?;
        // What Btrfs calls free is an estimate, and can be more than all that it has.
        let used = inner.capacity.as_bytes().saturating_sub(inner.free.as_bytes());
        let mut room =
            Room::new(inner.free.min(host.free), host.capacity.min(Size::bytes(image.len())));
        // Not reported during the backoff, so that its reappearance triggers the next attempt.
        if !lock(&self.moves).in_backoff() {
            // It needs a chunk of data, one of metadata and the next, however little is in them.
            room.unreleased = Size::bytes((image.blocks() * 512).saturating_sub(used + 3 * CHUNK));
        }
        Ok(room)
    }

    /// Whether nothing has been written since it was last renewed. This does not block.
    pub(crate) fn is_current(&self) -> bool {
        let free = btrfs_space::room(&self.root).map(|room| room.free);
        let is_current = |state: &State, free| state.free == Some(free) && !state.is_shrunk;
        free.is_ok_and(|free| self.state.try_lock().is_ok_and(|state| is_current(&state, free)))
    }

    pub(crate) fn renew(&self) -> io::Result<()> {
        let mut state = lock(&self.state);
        let free = Some(btrfs_space::room(&self.root)?.free);
        let all = btrfs_space::chunks(&self.root)?;
        let chunks = Vec::from_iter(all.iter().filter(|it| !state.ballast.has(it)).cloned());
        let size = self.image.metadata()?.len();
        let ranges = wanted(&chunks, size, CHUNK.min(size / 10));
        let mut is_whole = true;
        for range in &ranges {
            is_whole &= state.backed.contains(range) || self.allocate(range.clone())?;
        }
        if is_whole {
            state.ballast.remove(&self.root)?;
            if state.is_shrunk {
                btrfs_space::resize(&self.root, None)?;
                state.is_shrunk = false;
            }
            state.backed = ranges;
            // A ballast would make Btrfs add to so little, in a gap. This takes the place of the next chunk.
            let metadata = chunks.iter().filter(|it| !it.has_data).map(|it| &it.place);
            if metadata.map(|it| it.end - it.start).sum::<u64>() < MIN_METADATA.min(size / 20) {
                btrfs_space::move_metadata(&self.root)?;
                state.free = None;
                return Ok(());
            }
        } else {
            let end = all.iter().map(|chunk| chunk.place.end).fold(CHUNK, u64::max);
            if !state.is_shrunk {
                btrfs_space::resize(&self.root, Some(end))?;
                state.is_shrunk = true;
            }
            let mut gaps = gaps(Vec::from_iter(all.into_iter().map(|chunk| chunk.place)), end);
            gaps.retain(|gap| gap.end - gap.start > UNUSED_GAP);
            state.ballast.fill(&self.root, gaps)?;
        }
        state.free = free;
        Ok(())
    }

    /// Preallocates `range`, leaving headroom for the state store and others. Returns whether it fitted.
    fn allocate(&self, range: Range<u64>) -> io::Result<bool> {
        let mut start = range.start;
        while start < range.end {
            let host = crate::room_of(&self.image)?;
            let length = PIECE.min(range.end - start);
            if host.free.as_bytes() < host.floor().as_bytes() / 2 + length {
                return Ok(false);
            }
            match rustix::fs::fallocate(&self.image, FallocateFlags::KEEP_SIZE, start, length) {
                Err(Errno::NOSPC | Errno::DQUOT) => return Ok(false),
                Err(Errno::OPNOTSUPP) => return Ok(true),
                allocated => allocated?,
            }
            start += length;
        }
        Ok(true)
    }

    /// Gives the host the chunks that are empty, or that can be emptied.
    pub(crate) fn release(&self) -> io::Result<()> {
        if btrfs_space::slack(&self.root) > 2 * CHUNK {
            self.compact();
        }
        btrfs_space::commit(&self.root)?;
        self.trim(false).and_then(|()| self.renew())
    }

    fn compact(&self) {
        // A balance may allocate a new chunk, which a full host has no blocks for.
        let may_move = || !lock(&self.state).is_shrunk && !lock(&self.moves).in_backoff();
        let mut misses = 0;
        while misses < 2 && btrfs_space::slack(&self.root) > CHUNK && may_move() {
            let before = btrfs_space::slack(&self.root);
            let time_limit = lock(&self.moves).time_limit;
            if btrfs_space::compact(&self.root, time_limit).is_err() {
                lock(&self.moves).note_failure();
            }
            // Btrfs may move the data into a new chunk, and a guest's writes lessen the slack anyway.
            misses += u8::from(btrfs_space::slack(&self.root) + CHUNK / 2 > before);
        }
    }

    /// Gives the host all free space.
    pub(crate) fn close(&self) -> io::Result<()> {
        lock(&self.state).ballast.remove(&self.root)?;
        self.trim(true)?;
        // Btrfs does not discard a gap twice, though that may have been allocated ahead since. While
        // it is read-only, no chunk can appear in one. It refuses that if a file is open for writing.
        if loop_image::set_read_only(&self.root, true).is_ok() {
            let punched = self.punch_gaps();
            loop_image::set_read_only(&self.root, false).and(punched)?;
        }
        for Chunk { place, .. } in btrfs_space::chunks(&self.root)?.iter().filter(|it| !it.has_data)
        {
            self.allocate(place.start..place.end.min(place.start + METADATA_AT_REST))?;
        }
        Ok(())
    }

    fn punch_gaps(&self) -> io::Result<()> {
        let chunks = btrfs_space::chunks(&self.root)?.into_iter().map(|chunk| chunk.place);
        let taken = chunks.chain(SUPERBLOCKS.map(|start| start..start + (1 << 20))).collect();
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        for gap in gaps(taken, self.image.metadata()?.len()).into_iter().filter(|it| !it.is_empty())
        {
            rustix::fs::fallocate(&self.image, flags, gap.start, gap.end - gap.start)?;
        }
        Ok(())
    }

    fn trim(&self, within_chunks: bool) -> io::Result<()> {
        let mut state = lock(&self.state);
        (state.free, state.backed) = (None, Vec::new());
        btrfs_space::trim(&self.root, within_chunks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_chunk_is_expected_in_the_first_gap_that_fits() {
        let chunks = [1..10, 12..20, 40..50].map(|place| Chunk { place, has_data: true });
        assert_eq!(wanted(&chunks, 100, 10), [1..10, 12..20, 40..50, 20..30]);
        assert_eq!(wanted(&chunks, 100, 30)[3], 50..80);
        assert_eq!(wanted(&chunks, 55, 30)[3], 20..40);
    }
}
