//! The superblock: which features the disk has, and where its block groups are.

use super::{BLOCK, checksum};
use crate::{device::Device, fields::Fields};

pub(super) const OFFSET: usize = 1024;
pub(super) const INODE_SIZE: usize = 256;
pub(super) const DESCRIPTOR_SIZE: usize = 64;
pub(super) const BLOCKS_PER_GROUP: u32 = 32_768;
const DESCRIPTORS_PER_BLOCK: u32 = (BLOCK / DESCRIPTOR_SIZE) as u32;

const COMPATIBLE: usize = 0x5c;
const INCOMPATIBLE: usize = 0x60;
const READ_ONLY_COMPATIBLE: usize = 0x64;
const LAST_ORPHAN: usize = 0xe8;
const CHECKSUM: usize = 0x3fc;

const NEEDS_RECOVERY: u32 = 0x4;
const META_GROUPS: u32 = 0x10;
const OWN_SEED: u32 = 0x2000;

/// For each set of features, those that the disk must have, and those that it may have besides.
const FEATURES: [(usize, u32, u32); 3] = [
    // `has_journal` and `ext_attr`; `resize_inode`, `dir_index` and `orphan_file`.
    (COMPATIBLE, 0xc, 0x1030),
    // `filetype`, `extent` and `64bit`; `flex_bg` and the three above.
    (INCOMPATIBLE, 0xc2, 0x200 | NEEDS_RECOVERY | META_GROUPS | OWN_SEED),
    // `sparse_super`, `large_file`, `huge_file`, `dir_nlink`, `extra_isize` and `metadata_csum`.
    (READ_ONLY_COMPATIBLE, 0x46b, 0),
];

#[derive(Clone)]
pub(super) struct Superblock {
    raw: [u8; 1024],
    /// What every other checksum starts from.
    pub(super) seed: u32,
}

impl Superblock {
    pub(super) fn read(device: &dyn Device) -> Result<Self, String> {
        let mut raw = [0; 1024];
        device.read(&mut raw, OFFSET as u64).map_err(|error| error.to_string())?;
        if raw.u16_at(0x38) != 0xef53 {
            return Err("it is not ext4".into());
        }
        for (at, required, optional) in FEATURES {
            let wrong = (raw.u32_at(at) & !optional) ^ required;
            if wrong != 0 {
                return Err(format!("its ext4 features at {at:#x} differ by {wrong:#x}"));
            }
        }
        let has_own_seed = raw.u32_at(INCOMPATIBLE) & OWN_SEED != 0;
        let seed = if has_own_seed { raw.u32_at(0x270) } else { checksum(!0, &[&raw[0x68..0x78]]) };
        let superblock = Self { raw, seed };
        let is_usual = raw.u32_at(0x18) == 2
            && raw.u32_at(0x20) == BLOCKS_PER_GROUP
            && (8..=BLOCKS_PER_GROUP).contains(&superblock.inodes_per_group())
            && usize::from(raw.u16_at(0x58)) == INODE_SIZE
            && usize::from(raw.u16_at(0xfe)) == DESCRIPTOR_SIZE
            && (1..1 << 31).contains(&superblock.blocks())
            && raw.u32_at(0x150) == 0;
        if !is_usual || superblock.sealed() != raw {
            return Err("its superblock is damaged".into());
        }
        Ok(superblock)
    }

    pub(super) fn blocks(&self) -> u32 {
        self.raw.u32_at(0x4)
    }

    pub(super) fn groups(&self) -> u32 {
        self.blocks().div_ceil(BLOCKS_PER_GROUP)
    }

    pub(super) fn inodes_per_group(&self) -> u32 {
        self.raw.u32_at(0x28)
    }

    pub(super) fn inodes(&self) -> u32 {
        self.groups() * self.inodes_per_group()
    }

    pub(super) fn journal_inode(&self) -> u32 {
        self.raw.u32_at(0xe0)
    }

    pub(super) fn last_orphan(&self) -> u32 {
        self.raw.u32_at(LAST_ORPHAN)
    }

    /// Has Linux and `e2fsck` replay the journal. Returns false if they would have already.
    pub(super) fn require_recovery(&mut self) -> bool {
        let before = self.raw.u32_at(INCOMPATIBLE);
        self.raw.set_u32(INCOMPATIBLE, before | NEEDS_RECOVERY);
        before & NEEDS_RECOVERY == 0
    }

    pub(super) fn update(&mut self, free_blocks: u32, free_inodes: u32, last_orphan: u32) {
        self.raw.set_u32(0xc, free_blocks);
        self.raw.set_u32(0x10, free_inodes);
        self.raw.set_u32(LAST_ORPHAN, last_orphan);
    }

    /// Its bytes, with their checksum.
    pub(super) fn sealed(&self) -> [u8; 1024] {
        let mut raw = self.raw;
        raw.set_u32(CHECKSUM, checksum(!0, &[&self.raw[..CHECKSUM]]));
        raw
    }

    /// How many blocks of descriptors follow the superblock. The others are in meta groups.
    fn leading_descriptor_blocks(&self) -> u32 {
        match self.raw.u32_at(INCOMPATIBLE) & META_GROUPS {
            0 => self.groups().div_ceil(DESCRIPTORS_PER_BLOCK),
            _ => self.raw.u32_at(0x104),
        }
    }

    /// The block that has the descriptor of `group`, and the offset in it.
    pub(super) fn descriptor_place(&self, group: u32) -> (u32, usize) {
        let index = group / DESCRIPTORS_PER_BLOCK;
        let first = index * DESCRIPTORS_PER_BLOCK;
        let block = match index < self.leading_descriptor_blocks() {
            true => 1 + index,
            false => first * BLOCKS_PER_GROUP + u32::from(has_superblock(first)),
        };
        (block, (group - first) as usize * DESCRIPTOR_SIZE)
    }

    /// How many blocks at the start of `group` hold copies of the superblock and the descriptors.
    pub(super) fn backup_blocks(&self, group: u32) -> u32 {
        let leading = self.leading_descriptor_blocks();
        let superblock = u32::from(has_superblock(group));
        if group / DESCRIPTORS_PER_BLOCK < leading {
            return superblock * (1 + leading + u32::from(self.raw.u16_at(0xce)));
        }
        let has_descriptors = [0, 1, DESCRIPTORS_PER_BLOCK - 1];
        superblock + u32::from(has_descriptors.contains(&(group % DESCRIPTORS_PER_BLOCK)))
    }
}

fn has_superblock(group: u32) -> bool {
    group == 0 || [3_u32, 5, 7].iter().any(|base| base.pow(group.ilog(*base)) == group)
}
