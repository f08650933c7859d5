//! The file of one layer: the data of its runs, then a table of those runs, then their count.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
};

use rustix::fs::FallocateFlags;
use space_core::{Error, ErrorKind, Result};

use super::CHUNK;

/// The unit in which differences are stored, which is the block of a guest's filesystem.
const BLOCK: usize = 4096;
/// A row of the table is a run's offset in the disk, its length, and 1 if it has data or 0 if it is zeros.
const ROW: usize = 3 * size_of::<u64>();

/// A part of the disk that a layer replaces.
#[derive(Clone, Copy, Debug)]
struct Run {
    start: u64,
    end: u64,
    /// Where its data is in the layer's file, unless it is zeros.
    place: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Layer {
    pub(super) file: File,
    /// In order, and with no overlap.
    runs: Vec<Run>,
}

fn to_usize(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}

impl Layer {
    /// Reads the table of a layer for a disk of `size` bytes.
    pub(super) fn open(file: File, size: u64) -> Result<Self> {
        let damaged = || Error::new(ErrorKind::Corrupt, "a layer of the saved disk is damaged");
        let mut count = [0; 8];
        let table_end = file.metadata()?.len().checked_sub(8).ok_or_else(damaged)?;
        file.read_exact_at(&mut count, table_end)?;
        let count = u64::from_le_bytes(count);
        if count > size.div_ceil(BLOCK as u64).min(table_end / ROW as u64) {
            return Err(damaged());
        }
        let data_end = table_end - count * ROW as u64;
        let mut table = vec![0; to_usize(count) * ROW];
        file.read_exact_at(&mut table, data_end)?;

        let mut runs = Vec::<Run>::new();
        let mut place = 0;
        for row in table.as_chunks::<8>().0.as_chunks::<3>().0 {
            let [start, length, has_data] = row.map(u64::from_le_bytes);
            let end = start.saturating_add(length);
            if start < runs.last().map_or(0, |last| last.end) || end > size || has_data > 1 {
                return Err(damaged());
            }
            runs.push(Run { start, end, place: (has_data == 1).then_some(place) });
            place += length * has_data;
        }
        if place == data_end { Ok(Self { file, runs }) } else { Err(damaged()) }
    }

    /// The offsets of the chunks that it changes.
    pub(super) fn chunks(&self) -> impl Iterator<Item = u64> {
        let chunks = |run: &Run| (run.start - run.start % CHUNK as u64..run.end).step_by(CHUNK);
        self.runs.iter().flat_map(chunks)
    }

    /// Puts its own content into `buffer`, which has that of the disk beneath it from `offset` on.
    pub(super) fn read_over(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let limit = offset + buffer.len() as u64;
        let onward = &self.runs[self.runs.partition_point(|run| run.end <= offset)..];
        for run in onward.iter().take_while(|run| run.start < limit) {
            let start = run.start.max(offset);
            let part = &mut buffer[to_usize(start - offset)..to_usize(run.end.min(limit) - offset)];
            match run.place {
                Some(place) => self.file.read_exact_at(part, place + (start - run.start))?,
                None => part.fill(0),
            }
        }
        Ok(())
    }

    /// Writes its content into a file that has the disk beneath it. Zeros become holes.
    pub(super) fn apply_to(&self, disk: &File) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        for &Run { start, end, place } in &self.runs {
            let Some(place) = place else {
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(disk, hole, start, end - start)?;
                continue;
            };
            for offset in (start..end).step_by(CHUNK) {
                let part = &mut buffer[..CHUNK.min(to_usize(end - offset))];
                self.file.read_exact_at(part, place + (offset - start))?;
                disk.write_all_at(part, offset)?;
            }
        }
        Ok(())
    }
}

/// Makes a layer's file, unless it is given no difference.
pub(super) struct LayerWriter {
    path: PathBuf,
    file: Option<BufWriter<File>>,
    rows: Vec<[u64; 3]>,
}

impl LayerWriter {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, file: None, rows: Vec::new() }
    }

    /// Stores the blocks of `new` that are not those of `old`. Each call is for a later `offset`.
    pub(super) fn add_difference(&mut self, offset: u64, old: &[u8], new: &[u8]) -> io::Result<()> {
        let blocks = (offset..).step_by(BLOCK).zip(old.chunks(BLOCK).zip(new.chunks(BLOCK)));
        for (offset, (_, block)) in blocks.filter(|(_, (old, new))| old != new) {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(BufWriter::with_capacity(CHUNK, File::create_new(&self.path)?)),
            };
            let has_data = *block != [0; BLOCK][..block.len()];
            if has_data {
                file.write_all(block)?;
            }
            let kind = u64::from(has_data);
            match self.rows.last_mut() {
                Some([start, length, last]) if *start + *length == offset && *last == kind => {
                    *length += block.len() as u64
                }
                _ => self.rows.push([offset, block.len() as u64, kind]),
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) -> io::Result<()> {
        let Some(mut file) = self.file else { return Ok(()) };
        let count = self.rows.len() as u64;
        for number in self.rows.into_iter().flatten().chain([count]) {
            file.write_all(&number.to_le_bytes())?;
        }
        file.flush()
    }
}
