//! Block groups, and the allocation of their blocks and inodes.

use std::{collections::BTreeSet, ops::Range};

use rustix::io::Errno;

use super::{
    BLOCK, Block,
    blocks::Blocks,
    checksum,
    superblock::{BLOCKS_PER_GROUP, DESCRIPTOR_SIZE, INODE_SIZE, Superblock},
};
use crate::{
    fields::Fields,
    metadata::{Result, damaged},
};

// The fields of a descriptor. No count in one group needs its upper half.
const BLOCK_BITMAP: usize = 0x0;
const INODE_BITMAP: usize = 0x4;
const INODE_TABLE: usize = 0x8;
const FREE_BLOCKS: usize = 0xc;
const FREE_INODES: usize = 0xe;
const DIRECTORIES: usize = 0x10;
const FLAGS: usize = 0x12;
const NEVER_USED_INODES: usize = 0x1c;
const CHECKSUM: usize = 0x1e;

const NO_INODE_BITMAP_YET: u16 = 1;
const NO_BLOCK_BITMAP_YET: u16 = 2;

type Descriptor = [u8; DESCRIPTOR_SIZE];

pub(super) struct Groups {
    superblock: Superblock,
    descriptors: Vec<Descriptor>,
    changed: BTreeSet<u32>,
    pub(super) free_blocks: u32,
    pub(super) free_inodes: u32,
    /// These stay allocated until the next commit, as a crash before it brings their owners back.
    freed: Vec<Range<u32>>,
    /// Where the search for blocks begins, if no place is better.
    cursor: u32,
    /// The group from which the last inode came.
    inode_group: u32,
}

fn is_set(bitmap: &Block, bit: u32) -> bool {
    bitmap[bit as usize / 8] & 1 << (bit % 8) != 0
}

fn fill(bitmap: &mut Block, bits: Range<u32>, value: bool) {
    for bit in bits {
        let byte = &mut bitmap[bit as usize / 8];
        *byte = *byte & !(1 << (bit % 8)) | u8::from(value) << (bit % 8);
    }
}

fn first_clear(bitmap: &Block, from: u32) -> Option<u32> {
    let open = (from as usize / 8..BLOCK).filter(|byte| bitmap[*byte] != 0xff);
    let mut bits = open.flat_map(|byte| byte as u32 * 8..byte as u32 * 8 + 8);
    bits.find(|bit| *bit >= from && !is_set(bitmap, *bit))
}

impl Groups {
    pub(super) fn read(superblock: &Superblock, blocks: &Blocks) -> Result<Self> {
        let mut descriptors = Vec::new();
        for group in 0..superblock.groups() {
            let (block, at) = superblock.descriptor_place(group);
            let descriptor = blocks.read_part(block, at)?;
            if sealed(superblock, group, descriptor) != descriptor {
                return Err(damaged(format!("the descriptor of group {group}")));
            }
            descriptors.push(descriptor);
        }
        let total = |at| descriptors.iter().map(|it: &Descriptor| u32::from(it.u16_at(at))).sum();
        Ok(Self {
            superblock: superblock.clone(),
            free_blocks: total(FREE_BLOCKS),
            free_inodes: total(FREE_INODES),
            descriptors,
            changed: BTreeSet::new(),
            freed: Vec::new(),
            cursor: 0,
            inode_group: 0,
        })
    }

    fn count(&self, group: u32, field: usize) -> u16 {
        self.descriptors[group as usize].u16_at(field)
    }

    fn adjust(&mut self, group: u32, field: usize, by: i32) -> Result<()> {
        let count = u16::try_from(i32::from(self.count(group, field)) + by);
        let count = count.map_err(|_| damaged(format!("a count in group {group}")))?;
        self.descriptors[group as usize].set_u16(field, count);
        Ok(())
    }

    /// Clears a flag, and says whether it was set.
    fn take_flag(&mut self, group: u32, flag: u16) -> bool {
        let flags = self.count(group, FLAGS);
        self.descriptors[group as usize].set_u16(FLAGS, flags & !flag);
        self.changed.insert(group);
        flags & flag != 0
    }

    /// The block that has an inode, and the offset in it.
    pub(super) fn inode_place(&self, inode: u32) -> Result<(u32, usize)> {
        if !(1..=self.superblock.inodes()).contains(&inode) {
            return Err(damaged(format!("a reference to the inode {inode}")));
        }
        let per_group = self.superblock.inodes_per_group();
        let table = self.descriptors[((inode - 1) / per_group) as usize].u32_at(INODE_TABLE);
        let at = ((inode - 1) % per_group) as usize * INODE_SIZE;
        Ok((table.saturating_add((at / BLOCK) as u32), at % BLOCK))
    }

    fn block_bitmap<'a>(&mut self, blocks: &'a mut Blocks, group: u32) -> Result<&'a mut Block> {
        let place = self.descriptors[group as usize].u32_at(BLOCK_BITMAP);
        if self.take_flag(group, NO_BLOCK_BITMAP_YET) {
            blocks.replace(place, self.first_block_bitmap(group));
        }
        blocks.modify(place)
    }

    /// The bitmap of a group that has nothing but the filesystem's own structures.
    fn first_block_bitmap(&self, group: u32) -> Block {
        let first = group * BLOCKS_PER_GROUP;
        let table = (self.superblock.inodes_per_group() as usize * INODE_SIZE).div_ceil(BLOCK);
        let parts = [(BLOCK_BITMAP, 1), (INODE_BITMAP, 1), (INODE_TABLE, table as u32)];
        let structures = self
            .descriptors
            .iter()
            .flat_map(|descriptor| parts.map(|(at, length)| (descriptor.u32_at(at), length)));
        let ends = [(first, self.superblock.backup_blocks(group)), (self.superblock.blocks(), !0)];
        let within = |block: u32| block.saturating_sub(first).min(BLOCKS_PER_GROUP);
        let mut bitmap = [0; BLOCK];
        for (start, length) in structures.chain(ends) {
            fill(&mut bitmap, within(start)..within(start.saturating_add(length)), true);
        }
        bitmap
    }

    /// Allocates a run of up to `most` blocks: at `goal` if that is free, and otherwise at the cursor.
    /// The cursor then leaves `headroom` blocks after the run, for its file to grow into.
    pub(super) fn allocate_blocks(
        &mut self,
        blocks: &mut Blocks,
        goal: Option<u32>,
        most: u32,
        headroom: u32,
    ) -> Result<Range<u32>> {
        let start = match goal {
            Some(goal) if self.is_free(blocks, goal)? => goal,
            _ => self.next_free(blocks)?,
        };
        let group = start / BLOCKS_PER_GROUP;
        let first = start % BLOCKS_PER_GROUP;
        let bitmap = self.block_bitmap(blocks, group)?;
        let run = (first..BLOCKS_PER_GROUP).take_while(|bit| !is_set(bitmap, *bit));
        let length = run.take(most as usize).count() as u32;
        fill(bitmap, first..first + length, true);
        self.adjust(group, FREE_BLOCKS, -length.cast_signed())?;
        self.free_blocks -= length;
        if goal != Some(start) || (start..start + length + headroom).contains(&self.cursor) {
            self.cursor = (start + length + headroom) % self.superblock.blocks();
        }
        Ok(start..start + length)
    }

    fn is_free(&mut self, blocks: &mut Blocks, block: u32) -> Result<bool> {
        let group = block / BLOCKS_PER_GROUP;
        Ok(block < self.superblock.blocks()
            && self.count(group, FREE_BLOCKS) > 0
            && !is_set(self.block_bitmap(blocks, group)?, block % BLOCKS_PER_GROUP))
    }

    fn next_free(&mut self, blocks: &mut Blocks) -> Result<u32> {
        let groups = self.superblock.groups();
        for step in 0..=groups {
            let group = (self.cursor / BLOCKS_PER_GROUP + step) % groups;
            let from = if step == 0 { self.cursor % BLOCKS_PER_GROUP } else { 0 };
            if self.count(group, FREE_BLOCKS) > 0
                && let Some(bit) = first_clear(self.block_bitmap(blocks, group)?, from)
            {
                return Ok(group * BLOCKS_PER_GROUP + bit);
            }
        }
        Err(Errno::NOSPC)
    }

    pub(super) fn free_blocks(&mut self, blocks: &mut Blocks, range: Range<u32>) {
        blocks.forget(range.clone());
        self.freed.push(range);
    }

    /// How many blocks the next commit will free.
    pub(super) fn freed_blocks(&self) -> u32 {
        self.freed.iter().map(|range| range.end - range.start).sum()
    }

    pub(super) fn allocate_inode(
        &mut self,
        blocks: &mut Blocks,
        is_directory: bool,
    ) -> Result<u32> {
        let groups = self.superblock.groups();
        let per_group = self.superblock.inodes_per_group();
        let mut candidates = (0..groups).map(|step| (self.inode_group + step) % groups);
        let group = candidates.find(|it| self.count(*it, FREE_INODES) > 0).ok_or(Errno::NOSPC)?;
        self.inode_group = group;
        let place = self.descriptors[group as usize].u32_at(INODE_BITMAP);
        if self.take_flag(group, NO_INODE_BITMAP_YET) {
            let mut bitmap = [0; BLOCK];
            fill(&mut bitmap, per_group..BLOCKS_PER_GROUP, true);
            blocks.replace(place, bitmap);
            self.block_bitmap(blocks, group)?;
        }
        let bitmap = blocks.modify(place)?;
        let bit = first_clear(bitmap, 0).filter(|bit| *bit < per_group);
        let bit = bit.ok_or_else(|| damaged(format!("the inode bitmap of group {group}")))?;
        fill(bitmap, bit..bit + 1, true);
        self.adjust(group, FREE_INODES, -1)?;
        self.adjust(group, DIRECTORIES, is_directory.into())?;
        let never_used = self.count(group, NEVER_USED_INODES).min((per_group - bit - 1) as u16);
        self.descriptors[group as usize].set_u16(NEVER_USED_INODES, never_used);
        self.free_inodes -= 1;
        Ok(group * per_group + bit + 1)
    }

    pub(super) fn free_inode(
        &mut self,
        blocks: &mut Blocks,
        inode: u32,
        is_directory: bool,
    ) -> Result<()> {
        let group = (inode - 1) / self.superblock.inodes_per_group();
        let bit = (inode - 1) % self.superblock.inodes_per_group();
        let bitmap = blocks.modify(self.descriptors[group as usize].u32_at(INODE_BITMAP))?;
        fill(bitmap, bit..bit + 1, false);
        self.changed.insert(group);
        self.free_inodes += 1;
        self.adjust(group, FREE_INODES, 1)?;
        self.adjust(group, DIRECTORIES, -i32::from(is_directory))
    }

    /// Adds its bitmaps and descriptors to the pending blocks, and returns the runs that this frees.
    pub(super) fn prepare_commit(&mut self, blocks: &mut Blocks) -> Result<Vec<Range<u32>>> {
        let mut freed = std::mem::take(&mut self.freed);
        freed.sort_by_key(|range| range.start);
        freed.dedup_by(|next, run| {
            run.end == next.start && {
                run.end = next.end;
                true
            }
        });
        for Range { mut start, end } in freed.iter().cloned() {
            while start < end {
                let group = start / BLOCKS_PER_GROUP;
                let first = start % BLOCKS_PER_GROUP;
                let length = (end - start).min(BLOCKS_PER_GROUP - first);
                fill(self.block_bitmap(blocks, group)?, first..first + length, false);
                self.adjust(group, FREE_BLOCKS, length.cast_signed())?;
                self.free_blocks += length;
                start += length;
            }
        }

        let inode_bytes = self.superblock.inodes_per_group() as usize / 8;
        let bitmaps = [(BLOCK_BITMAP, BLOCK, 0x18, 0x38), (INODE_BITMAP, inode_bytes, 0x1a, 0x3a)];
        for group in std::mem::take(&mut self.changed) {
            let descriptor = &mut self.descriptors[group as usize];
            for (field, length, low, high) in bitmaps {
                if let Some(bitmap) = blocks.pending.get(&descriptor.u32_at(field)) {
                    let sum = checksum(self.superblock.seed, &[&bitmap[..length]]);
                    descriptor.set_halves(low, high, sum);
                }
            }
            let (block, at) = self.superblock.descriptor_place(group);
            blocks.modify(block)?.put(at, &sealed(&self.superblock, group, *descriptor));
        }
        Ok(freed)
    }
}

fn sealed(superblock: &Superblock, group: u32, mut descriptor: Descriptor) -> Descriptor {
    descriptor.set_u16(CHECKSUM, 0);
    let sum = checksum(superblock.seed, &[&group.to_le_bytes(), &descriptor]);
    descriptor.set_u16(CHECKSUM, sum as u16);
    descriptor
}
