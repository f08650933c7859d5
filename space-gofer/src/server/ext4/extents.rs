//! Where the blocks of a file are. A file's extent tree is read whole, and written anew at a commit.

use std::{collections::BTreeMap, ops::Range};

use super::{
    BLOCK,
    blocks::Blocks,
    checksum,
    groups::Groups,
    inode::{CONTENT, HAS_EXTENTS, Inode},
};
use crate::{
    fields::Fields,
    metadata::{Result, damaged},
};

const MAGIC: u16 = 0xf30a;
/// The size of a node's header, and of each of its records.
const RECORD: usize = 12;
const IN_ROOT: usize = 4;
const IN_BLOCK: usize = BLOCK / RECORD - 1;
const CHECKSUM: usize = RECORD * (IN_BLOCK + 1);
const MAX_DEPTH: u16 = 5;
/// The length of an unwritten extent is stored with this added.
const UNWRITTEN: u32 = 0x8000;
pub(super) const MAX_LENGTH: u32 = UNWRITTEN - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) start: u32,
    pub(super) length: u32,
    /// Its blocks are allocated, and read as zeros.
    pub(super) is_unwritten: bool,
}

impl Extent {
    pub(super) fn blocks(self) -> Range<u32> {
        self.start..self.start + self.length
    }

    fn without_first(self, blocks: u32) -> Self {
        Self { start: self.start + blocks, length: self.length - blocks, ..self }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Extents {
    /// By their first block in the file.
    extents: BTreeMap<u32, Extent>,
    /// The blocks of the tree.
    nodes: Vec<u32>,
}

impl Extents {
    /// `seed` is the inode's, and `end` the number of blocks on the disk.
    pub(super) fn read(inode: &Inode, blocks: &Blocks, seed: u32, end: u32) -> Result<Self> {
        let invalid = || damaged(format!("the extent tree of inode {}", inode.number));
        let mut all = Self::default();
        if !inode.has_flag(HAS_EXTENTS) {
            // Only a file that has no block may lack a tree.
            let is_empty = inode.size() < CONTENT.len() as u64;
            return if is_empty { Ok(all) } else { Err(invalid()) };
        }
        let mut left = vec![(inode.raw[CONTENT].to_vec(), MAX_DEPTH + 1)];
        let mut next_in_file = 0;
        while let Some((node, above)) = left.pop() {
            let depth = node.u16_at(6);
            let records = node.get(RECORD..RECORD * (1 + usize::from(node.u16_at(2))));
            let records = records.filter(|_| node.u16_at(0) == MAGIC && depth < above);
            let records = records.ok_or_else(invalid)?.chunks(RECORD);
            if depth > 0 {
                for block in records.rev().map(|record| record.u32_at(4)) {
                    let child = blocks.read(block)?;
                    let is_whole = child.u32_at(CHECKSUM) == checksum(seed, &[&child[..CHECKSUM]]);
                    if !is_whole || all.nodes.len() as u32 >= end {
                        return Err(invalid());
                    }
                    all.nodes.push(block);
                    left.push((child.to_vec(), depth));
                }
                continue;
            }
            for record in records {
                let stored = u32::from(record.u16_at(4));
                let is_unwritten = stored > UNWRITTEN;
                let length = if is_unwritten { stored - UNWRITTEN } else { stored };
                let first = record.u32_at(0);
                let start = record.u32_at(8);
                if first < next_in_file || length == 0 || start.saturating_add(length) > end {
                    return Err(invalid());
                }
                next_in_file = first.checked_add(length).ok_or_else(invalid)?;
                all.extents.insert(first, Extent { start, length, is_unwritten });
            }
        }
        all.nodes.sort_unstable();
        Ok(all)
    }

    /// How much memory it takes, in extents.
    pub(super) fn weight(&self) -> usize {
        1 + self.extents.len()
    }

    /// The extent that has the file's block `index`, from there on.
    pub(super) fn at(&self, index: u32) -> Option<Extent> {
        let (first, extent) = self.extents.range(..=index).next_back()?;
        (index - first < extent.length).then(|| extent.without_first(index - first))
    }

    pub(super) fn block(&self, index: u32) -> Option<u32> {
        Some(self.at(index)?.start)
    }

    /// The length of the hole that begins at `index`.
    pub(super) fn hole_at(&self, index: u32) -> u32 {
        self.extents.range(index..).next().map_or(u32::MAX, |(first, _)| *first) - index
    }

    /// Whether there is no hole before `end`.
    pub(super) fn covers(&self, end: u32) -> bool {
        let mut index = 0;
        while let Some(extent) = self.at(index) {
            index += extent.length;
        }
        index >= end
    }

    /// The block that would continue the extent before `index`.
    pub(super) fn goal(&self, index: u32) -> Option<u32> {
        let (first, extent) = self.extents.range(..index).next_back()?;
        extent.start.checked_add(index - first)
    }

    fn split_at(&mut self, index: u32) {
        if let Some(rest) = self.at(index)
            && let Some((first, extent)) = self.extents.range_mut(..=index).next_back()
            && *first < index
        {
            extent.length -= rest.length;
            self.extents.insert(index, rest);
        }
    }

    /// Takes out what lies in `range` of the file.
    pub(super) fn remove(&mut self, range: Range<u32>) -> Vec<Extent> {
        self.split_at(range.start);
        self.split_at(range.end);
        self.extents.extract_if(range, |_, _| true).map(|(_, extent)| extent).collect()
    }

    /// Fills a hole.
    pub(super) fn insert(&mut self, index: u32, extent: Extent) {
        self.extents.insert(index, extent);
        self.join_at(index + extent.length);
        self.join_at(index);
    }

    fn join_at(&mut self, index: u32) {
        if let Some(second) = self.extents.get(&index).copied()
            && let Some((first, extent)) = self.extents.range_mut(..index).next_back()
            && first + extent.length == index
            && extent.blocks().end == second.start
            && extent.is_unwritten == second.is_unwritten
            && extent.length + second.length <= MAX_LENGTH
        {
            extent.length += second.length;
            self.extents.remove(&index);
        }
    }

    /// Gives the tree as many blocks as it needs, so that a commit allocates none.
    pub(super) fn fit(&mut self, groups: &mut Groups, blocks: &mut Blocks) -> Result<()> {
        let mut needed = 0;
        let mut records = self.extents.len();
        while records > IN_ROOT {
            records = records.div_ceil(IN_BLOCK);
            needed += records;
        }
        while self.nodes.len() < needed {
            self.nodes.push(groups.allocate_blocks(blocks, None, 1, 0)?.start);
        }
        self.nodes.drain(needed..).for_each(|block| groups.free_blocks(blocks, block..block + 1));
        Ok(())
    }

    /// Writes a tree that [fits](Self::fit), with its root in `inode`.
    pub(super) fn write(&self, inode: &mut Inode, blocks: &mut Blocks, seed: u32) -> Result<()> {
        let leaf_record = |(first, extent): (&u32, &Extent)| {
            let length = extent.length + if extent.is_unwritten { UNWRITTEN } else { 0 };
            [*first, length, extent.start]
        };
        let mut records = Vec::from_iter(self.extents.iter().map(leaf_record));
        let mut nodes = self.nodes.iter().copied();
        let mut depth = 0;
        while records.len() > IN_ROOT {
            let mut parents = Vec::new();
            for (children, block) in records.chunks(IN_BLOCK).zip(&mut nodes) {
                let mut node = [0; BLOCK];
                write_node(&mut node, children, IN_BLOCK, depth);
                let sum = checksum(seed, &[&node[..CHECKSUM]]);
                node.set_u32(CHECKSUM, sum);
                if blocks.read(block)? != node {
                    blocks.replace(block, node);
                }
                parents.push([children[0][0], block, 0]);
            }
            records = parents;
            depth += 1;
        }
        inode.raw[CONTENT].fill(0);
        write_node(&mut inode.raw[CONTENT], &records, IN_ROOT, depth);
        inode.set_flag(HAS_EXTENTS, true);
        let content: u64 = self.extents.values().map(|extent| u64::from(extent.length)).sum();
        inode.set_blocks(content + self.nodes.len() as u64);
        Ok(())
    }
}

fn write_node(node: &mut [u8], records: &[[u32; 3]], capacity: usize, depth: u16) {
    let header = [MAGIC, records.len() as u16, capacity as u16, depth];
    node.put(0, header.map(u16::to_le_bytes).as_flattened());
    for (index, word) in records.as_flattened().iter().enumerate() {
        node.set_u32(RECORD + 4 * index, *word);
    }
}
