//! The content of files and symbolic links. It is written in place, and not to the journal.

use rustix::io::Errno;

use super::{
    BLOCK, Filesystem,
    extents::{Extent, MAX_LENGTH},
    inode::{CONTENT, HAS_EXTENTS},
    offset_of,
};
use crate::metadata::Result;

const MAX_SIZE: u64 = (u32::MAX as u64) * BLOCK as u64;
const MAX_LINK: usize = BLOCK - 1;
/// A file of this many blocks is likely to grow.
const LARGE_FILE: u32 = 16;
const MAX_HEADROOM: u32 = 2048;

/// The block of a file that has `offset`, and the offset in that.
fn locate(offset: u64) -> (u32, usize) {
    ((offset / BLOCK as u64) as u32, (offset % BLOCK as u64) as usize)
}

fn checked_end(offset: u64, length: u64) -> Result<u64> {
    offset.checked_add(length).filter(|end| *end <= MAX_SIZE).ok_or(Errno::FBIG)
}

impl Filesystem {
    /// Fills `buffer` as far as the file goes, and returns how far that is.
    pub(crate) fn read(&mut self, file: u32, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let left = self.load(file)?.size().min(MAX_SIZE).saturating_sub(offset);
        let length = left.min(buffer.len() as u64) as usize;
        let mut done = 0;
        while done < length {
            let (index, within) = locate(offset + done as u64);
            let extents = self.extents(file)?;
            let extent = extents.at(index);
            let blocks = extent.map_or_else(|| extents.hole_at(index), |extent| extent.length);
            let piece = &mut buffer[done..length.min(done + blocks as usize * BLOCK - within)];
            match extent.filter(|extent| !extent.is_unwritten) {
                Some(it) => self.blocks.device.read(piece, offset_of(it.start) + within as u64)?,
                None => piece.fill(0),
            }
            done += piece.len();
        }
        Ok(length)
    }

    /// Returns how much of `data` there was room for, unless that is nothing.
    pub(crate) fn write(&mut self, file: u32, offset: u64, data: &[u8]) -> Result<usize> {
        checked_end(offset, data.len() as u64)?;
        let size = self.load(file)?.size();
        if offset > size {
            self.clear_tail(file, size)?;
        }
        let mut done = 0;
        while done < data.len() {
            match self.write_piece(file, offset + done as u64, &data[done..]) {
                Ok(length) => done += length,
                Err(Errno::NOSPC) if done > 0 => break,
                Err(error) => return Err(error),
            }
        }
        if done > 0 {
            self.update(file, |inode| inode.set_size(size.max(offset + done as u64)))?;
        }
        Ok(done)
    }

    /// Writes what falls into one extent.
    fn write_piece(&mut self, file: u32, offset: u64, data: &[u8]) -> Result<usize> {
        let (index, within) = locate(offset);
        let wanted = (within + data.len()).div_ceil(BLOCK) as u32;
        let found = self.extents(file)?.at(index);
        let extent = found.map_or_else(|| self.fill_hole(file, index, wanted), Ok)?;
        let extent = Extent { length: extent.length.min(wanted), ..extent };
        let room = extent.length as usize * BLOCK;
        let data = &data[..data.len().min(room - within)];
        let at = offset_of(extent.start);
        if !extent.is_unwritten {
            self.blocks.device.write(data, at + within as u64);
            return Ok(data.len());
        }
        self.check_reserve()?;
        self.edit_extents(file, |extents| {
            extents.remove(index..index + extent.length);
            extents.insert(index, Extent { is_unwritten: false, ..extent });
        })?;
        if data.len() == room {
            self.blocks.device.write(data, at);
        } else {
            let mut padded = vec![0; room];
            padded[within..][..data.len()].copy_from_slice(data);
            self.blocks.device.write(&padded, at);
        }
        Ok(data.len())
    }

    /// Allocates up to `wanted` unwritten blocks for the hole at `index`.
    fn fill_hole(&mut self, file: u32, index: u32, wanted: u32) -> Result<Extent> {
        let room = self.room_for_content()?;
        let extents = self.extents(file)?;
        let goal = extents.goal(index);
        let most = wanted.min(extents.hole_at(index)).min(MAX_LENGTH).min(room);
        let headroom = if index + most < LARGE_FILE { 0 } else { MAX_HEADROOM.min(index + most) };
        let run = self.groups.allocate_blocks(&mut self.blocks, goal, most, headroom)?;
        let extent = Extent { start: run.start, length: run.end - run.start, is_unwritten: true };
        self.edit_extents(file, |extents| extents.insert(index, extent))?;
        Ok(extent)
    }

    /// Zeroes the rest of the block in which the file ends. After a crash it can have data there.
    fn clear_tail(&mut self, file: u32, size: u64) -> Result<()> {
        let (index, within) = locate(size);
        if let Some(extent) = self.extents(file)?.at(index).filter(|_| within > 0) {
            let at = offset_of(extent.start) + within as u64;
            self.blocks.device.write(&[0; BLOCK][within..], at);
        }
        Ok(())
    }

    pub(crate) fn set_size(&mut self, file: u32, size: u64) -> Result<()> {
        checked_end(size, 0)?;
        let before = self.load(file)?.size();
        self.clear_tail(file, size.min(before))?;
        if size <= before {
            self.free_from(file, size.div_ceil(BLOCK as u64) as u32)?;
        }
        self.update(file, |inode| inode.set_size(size))
    }

    /// Frees the blocks of a file from `index` on.
    pub(super) fn free_from(&mut self, file: u32, index: u32) -> Result<()> {
        for extent in self.edit_extents(file, |extents| extents.remove(index..u32::MAX))? {
            self.groups.free_blocks(&mut self.blocks, extent.blocks());
        }
        Ok(())
    }

    /// Sets blocks aside for a range, and makes the file at least that long. It does all or nothing.
    pub(crate) fn allocate(&mut self, file: u32, offset: u64, length: u64) -> Result<()> {
        let end = checked_end(offset, length)?;
        let size = self.load(file)?.size();
        let last = end.div_ceil(BLOCK as u64) as u32;
        let mut index = locate(offset).0;
        while index < last {
            let found = self.extents(file)?.at(index);
            match found.map_or_else(|| self.fill_hole(file, index, last - index), Ok) {
                Ok(extent) => index += extent.length,
                Err(error) => return self.set_size(file, size).and(Err(error)),
            }
        }
        if end > size { self.set_size(file, end) } else { Ok(()) }
    }

    pub(crate) fn link_target(&mut self, link: u32) -> Result<Vec<u8>> {
        let inode = self.load(link)?;
        let mut target = vec![0; inode.size().min(MAX_LINK as u64) as usize];
        match inode.raw[CONTENT].get(..target.len()).filter(|_| target.len() < CONTENT.len()) {
            Some(short) => target.copy_from_slice(short),
            None => _ = self.read(link, 0, &mut target)?,
        }
        Ok(target)
    }

    /// Gives a new symbolic link its target.
    pub(crate) fn set_link_target(&mut self, link: u32, target: &[u8]) -> Result<()> {
        match target.len() {
            0 => Err(Errno::NOENT),
            length if length < CONTENT.len() => self.update(link, |inode| {
                inode.set_flag(HAS_EXTENTS, false);
                inode.raw[CONTENT].fill(0);
                inode.raw[CONTENT][..length].copy_from_slice(target);
                inode.set_size(length as u64);
            }),
            1..=MAX_LINK => self.write(link, 0, target).map(drop),
            _ => Err(Errno::NAMETOOLONG),
        }
    }
}
