//! The entries of directories.
//!
//! A directory is read whole, and searched in memory. So it needs no hash tree on the disk, and loses
//! one that Linux has given it at its first change. That leaves a valid, linear directory.

use std::collections::HashMap;

use rustix::fs::FileType;

use super::{
    BLOCK, Block, Filesystem, checksum,
    extents::Extent,
    inode::{HAS_INDEX, Inode},
};
use crate::{
    fields::Fields,
    metadata::{ENTRY_TYPES, Name, Result, damaged, entry_type},
};

const HEADER: usize = 8;
/// A block ends with an unused entry that has the checksum.
const TAIL: [u8; 8] = [0, 0, 0, 0, 12, 0, 0, 0xde];
const ROOM: usize = BLOCK - 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) inode: u32,
    pub(crate) kind: FileType,
}

#[derive(Default)]
pub(super) struct Directory {
    /// Each entry, with the index of its block.
    entries: HashMap<Name, (Entry, u32)>,
    /// How many bytes each block has free.
    free: Vec<usize>,
}

impl Directory {
    /// How much memory it takes, in entries.
    pub(super) fn weight(&self) -> usize {
        self.entries.len()
    }
}

type Records<'a> = Vec<(&'a [u8], Entry)>;

fn record_length(name: &[u8]) -> usize {
    (HEADER + name.len()).next_multiple_of(4)
}

fn free_bytes(records: &Records<'_>) -> usize {
    ROOM.saturating_sub(records.iter().map(|(name, _)| record_length(name)).sum())
}

/// The nodes of a hash tree pass for blocks with no entry, and with no tail.
fn parse(block: &Block, seed: u32) -> Option<Records<'_>> {
    let mut records = Vec::new();
    let mut at = 0;
    while at < BLOCK {
        let head = block.get(at..at + HEADER)?;
        if at == ROOM && head == TAIL {
            return (block.u32_at(BLOCK - 4) == checksum(seed, &[&block[..ROOM]]))
                .then_some(records);
        }
        let length = usize::from(head.u16_at(4));
        let name = block.get(at + HEADER..at + length)?.get(..head[6].into())?;
        if head.u32_at(0) != 0 {
            records.push((name, Entry { inode: head.u32_at(0), kind: entry_type(head[7]) }));
        }
        at += length;
    }
    (free_bytes(&records) > 0).then_some(records)
}

fn serialize(records: &Records<'_>, seed: u32) -> Block {
    let mut block = [0; BLOCK];
    let mut last = 0;
    let mut at = 0;
    for (name, entry) in records {
        let kind = ENTRY_TYPES.iter().position(|kind| *kind == entry.kind).unwrap_or(0);
        block.set_u32(at, entry.inode);
        block.set_u16(at + 4, record_length(name) as u16);
        block.put(at + 6, &[name.len() as u8, kind as u8]);
        block.put(at + HEADER, name);
        last = at;
        at += record_length(name);
    }
    block.set_u16(last + 4, (ROOM - last) as u16);
    block.put(ROOM, &TAIL);
    let sum = checksum(seed, &[&block[..ROOM]]);
    block.set_u32(BLOCK - 4, sum);
    block
}

fn invalid(directory: &Inode) -> rustix::io::Errno {
    damaged(format!("the directory with inode {}", directory.number))
}

impl Filesystem {
    fn block_of(&mut self, directory: &Inode, index: u32) -> Result<u32> {
        self.extents(directory.number)?.block(index).ok_or_else(|| invalid(directory))
    }

    fn directory(&mut self, number: u32) -> Result<&mut Directory> {
        if !self.directories.contains_key(&number) {
            let inode = self.load(number)?;
            if !inode.is_directory() {
                return Err(invalid(&inode));
            }
            let mut directory = Directory::default();
            for index in 0..(inode.size() / BLOCK as u64) as u32 {
                let place = self.block_of(&inode, index)?;
                let block = self.blocks.read(place)?;
                let records = parse(&block, self.seed_of(&inode)).ok_or_else(|| invalid(&inode))?;
                directory.free.push(free_bytes(&records));
                let entries = records.into_iter().map(|(name, it)| (name.into(), (it, index)));
                directory.entries.extend(entries);
            }
            self.cached += directory.weight();
            self.directories.insert(number, directory);
        }
        Ok(self.directories.entry(number).or_default())
    }

    pub(crate) fn lookup(&mut self, directory: u32, name: &[u8]) -> Result<Option<Entry>> {
        Ok(self.directory(directory)?.entries.get(name).map(|(entry, _)| *entry))
    }

    /// The entries of a directory, without `.` and `..`.
    pub(crate) fn list(&mut self, directory: u32) -> Result<Vec<(Name, Entry)>> {
        let entries = self.directory(directory)?.entries.iter();
        let own = entries.filter(|(name, _)| !matches!(&***name, b"." | b".."));
        Ok(own.map(|(name, (entry, _))| (name.clone(), *entry)).collect())
    }

    /// Adds, replaces or removes an entry, and returns what it was. This counts no links.
    pub(super) fn set_entry(
        &mut self,
        number: u32,
        name: &[u8],
        entry: Option<Entry>,
    ) -> Result<Option<Entry>> {
        let directory = self.directory(number)?;
        let old = directory.entries.get(name).copied();
        let with_room = || directory.free.iter().rposition(|free| *free >= record_length(name));
        let index = old.map(|(_, index)| index).or_else(|| Some(with_room()? as u32));
        let index = index.map_or_else(|| self.add_block(number), Ok)?;

        let inode = self.load(number)?;
        if inode.has_flag(HAS_INDEX) {
            self.drop_index(&inode)?;
        }
        let seed = self.seed_of(&inode);
        let place = self.block_of(&inode, index)?;
        let block = self.blocks.read(place)?;
        let mut records = parse(&block, seed).ok_or_else(|| invalid(&inode))?;
        let at = records.iter().position(|(it, _)| *it == name);
        let replaced = at.map_or(records.len()..records.len(), |at| at..at + 1);
        records.splice(replaced, entry.map(|entry| (name, entry)));
        self.blocks.replace(place, serialize(&records, seed));

        self.cached += 1;
        let directory = self.directory(number)?;
        directory.free[index as usize] = free_bytes(&records);
        match entry {
            Some(entry) => directory.entries.insert(name.into(), (entry, index)),
            None => directory.entries.remove(name),
        };
        Ok(old.map(|(entry, _)| entry))
    }

    /// Makes a directory one empty block longer, and returns the index of that.
    fn add_block(&mut self, number: u32) -> Result<u32> {
        self.check_reserve()?;
        let index = self.directory(number)?.free.len() as u32;
        let goal = self.extents(number)?.goal(index);
        let start = self.groups.allocate_blocks(&mut self.blocks, goal, 1, 0)?.start;
        let extent = Extent { start, length: 1, is_unwritten: false };
        self.edit_extents(number, |extents| extents.insert(index, extent))?;
        let seed = self.seed_of(&self.load(number)?);
        self.blocks.replace(start, serialize(&Vec::new(), seed));
        self.update(number, |inode| inode.set_size(u64::from(index + 1) * BLOCK as u64))?;
        self.directory(number)?.free.push(ROOM);
        Ok(index)
    }

    fn drop_index(&mut self, inode: &Inode) -> Result<()> {
        let seed = self.seed_of(inode);
        for index in 0..self.directory(inode.number)?.free.len() as u32 {
            let place = self.block_of(inode, index)?;
            let block = self.blocks.read(place)?;
            if index == 0 || usize::from(block.u16_at(4)) == BLOCK {
                let records = parse(&block, seed).ok_or_else(|| invalid(inode))?;
                self.blocks.replace(place, serialize(&records, seed));
            }
        }
        self.update(inode.number, |inode| inode.set_flag(HAS_INDEX, false))
    }
}
