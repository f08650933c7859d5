//! The disk's metadata blocks, with the changes that the next commit will make to them.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
};

use super::{BLOCK, Block, offset_of};
use crate::{device::Device, metadata::Result};

pub(super) struct Blocks {
    pub(super) device: Box<dyn Device>,
    pub(super) pending: BTreeMap<u32, Box<Block>>,
}

impl Blocks {
    pub(super) fn read_part<const N: usize>(&self, block: u32, at: usize) -> Result<[u8; N]> {
        let mut part = [0; N];
        match self.pending.get(&block) {
            Some(content) => part.copy_from_slice(&content[at..at + N]),
            None => self.device.read(&mut part, offset_of(block) + at as u64)?,
        }
        Ok(part)
    }

    pub(super) fn read(&self, block: u32) -> Result<Block> {
        self.read_part(block, 0)
    }

    pub(super) fn modify(&mut self, block: u32) -> Result<&mut Block> {
        Ok(match self.pending.entry(block) {
            Entry::Occupied(content) => content.into_mut(),
            Entry::Vacant(place) => {
                let mut content = Box::new([0; BLOCK]);
                self.device.read(&mut *content, offset_of(block))?;
                place.insert(content)
            }
        })
    }

    pub(super) fn replace(&mut self, block: u32, content: Block) {
        self.pending.insert(block, Box::new(content));
    }

    /// Drops the changes to blocks that have been freed.
    pub(super) fn forget(&mut self, blocks: Range<u32>) {
        self.pending.extract_if(blocks, |_, _| true).for_each(drop);
    }
}
