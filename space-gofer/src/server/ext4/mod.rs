//! The writable disk: an ext4 filesystem, as `mke2fs` makes it for a VM and as Linux leaves it.
//!
//! Changes to metadata gather in memory. A [commit](Filesystem::commit) writes them through the journal,
//! after the content that they refer to. So a crash leaves the disk as it was at a commit.
//!
//! A call that fails with anything but `EIO` leaves the filesystem consistent. After `EIO` from a call
//! that changes it, it must not be committed.
//!
//! The layout is that of "ext4 Data Structures and Algorithms" in the documentation of Linux.

#![expect(clippy::cast_possible_truncation, reason = "ext4 has narrow fields, and splits numbers")]

mod blocks;
mod content;
mod directory;
mod extents;
mod groups;
mod inode;
mod journal;
mod names;
mod superblock;
mod xattr;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rustix::io::Errno;

use self::{
    blocks::Blocks, directory::Directory, extents::Extents, groups::Groups, inode::Inode,
    journal::Journal, superblock::Superblock,
};
pub(crate) use self::{directory::Entry, xattr::compact_acl};
use crate::{
    device::Device,
    fields::Fields,
    metadata::{Metadata, Result, damaged},
};

pub(crate) const BLOCK: usize = 4096;
pub(crate) const ROOT: u32 = 2;

/// The blocks that no file's content gets, and the inodes that no new file gets. Removing a file of the
/// image takes some of them, and must work on a full disk.
const RESERVED_BLOCKS: u32 = 128;
const RESERVED_INODES: u32 = 64;
/// One step never takes more blocks than this, for a directory and for the levels of an extent tree.
const BLOCKS_FOR_A_STEP: u32 = 8;
/// How many extents and directory entries are kept in memory.
const MAX_CACHED: usize = 400_000;

type Block = [u8; BLOCK];

fn offset_of(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

/// CRC-32C as ext4 has it, with no inversion at either end.
fn checksum(seed: u32, parts: &[&[u8]]) -> u32 {
    !parts.iter().fold(!seed, |sum, part| crc32c::crc32c_append(sum, part))
}

pub(crate) struct Usage {
    pub(crate) blocks: u32,
    pub(crate) free_blocks: u32,
    pub(crate) inodes: u32,
    pub(crate) free_inodes: u32,
}

pub(crate) struct Filesystem {
    superblock: Superblock,
    blocks: Blocks,
    groups: Groups,
    journal: Journal,
    trees: HashMap<u32, Extents>,
    /// Those that differ from the disk.
    changed_trees: BTreeSet<u32>,
    directories: HashMap<u32, Directory>,
    /// The inodes that have changed since the last commit.
    changed_inodes: HashSet<u32>,
    /// About how much `trees` and `directories` have.
    cached: usize,
    /// How many users each inode has.
    held: HashMap<u32, u32>,
    /// Those of them that have no name. The disk lists them, to be freed after a crash.
    orphans: BTreeSet<u32>,
}

impl Filesystem {
    /// Opens a disk whose journal needs no replay: `e2fsck` has seen it last, or this server has.
    pub(crate) fn open(device: Box<dyn Device>) -> Result<Self, String> {
        let superblock = Superblock::read(&*device)?;
        Self::with_superblock(device, superblock).map_err(|error| error.to_string())
    }

    fn with_superblock(device: Box<dyn Device>, superblock: Superblock) -> Result<Self> {
        let blocks = Blocks { device, pending: BTreeMap::new() };
        let groups = Groups::read(&superblock, &blocks)?;
        let inode = load(&superblock, &groups, &blocks, superblock.journal_inode())?;
        let seed = inode.seed(superblock.seed);
        let places = Extents::read(&inode, &blocks, seed, superblock.blocks())?;
        let mut filesystem = Self {
            journal: Journal::open(&*blocks.device, places)?,
            superblock,
            blocks,
            groups,
            trees: HashMap::new(),
            changed_trees: BTreeSet::new(),
            directories: HashMap::new(),
            changed_inodes: HashSet::new(),
            cached: 0,
            held: HashMap::new(),
            orphans: BTreeSet::new(),
        };
        let mut next = filesystem.superblock.last_orphan();
        while next != 0 {
            let orphan = filesystem.load(next)?;
            if orphan.links() > 0 || orphan.metadata().mode == 0 {
                return Err(damaged("the list of orphans"));
            }
            filesystem.destroy(next)?;
            next = orphan.deleted();
        }
        Ok(filesystem)
    }

    fn load(&self, number: u32) -> Result<Inode> {
        load(&self.superblock, &self.groups, &self.blocks, number)
    }

    fn store(&mut self, inode: &Inode) -> Result<()> {
        let (block, at) = self.groups.inode_place(inode.number)?;
        self.blocks.modify(block)?.put(at, &inode.sealed(self.superblock.seed));
        self.changed_inodes.insert(inode.number);
        Ok(())
    }

    fn update(&mut self, number: u32, change: impl FnOnce(&mut Inode)) -> Result<()> {
        let mut inode = self.load(number)?;
        let before = inode.raw;
        change(&mut inode);
        if inode.raw == before { Ok(()) } else { self.store(&inode) }
    }

    fn seed_of(&self, inode: &Inode) -> u32 {
        inode.seed(self.superblock.seed)
    }

    pub(crate) fn metadata(&self, inode: u32) -> Result<Metadata> {
        Ok(self.load(inode)?.metadata())
    }

    /// Changes the mode, the owner or the times of a file.
    pub(crate) fn set_metadata(
        &mut self,
        inode: u32,
        change: impl FnOnce(&mut Metadata),
    ) -> Result<()> {
        self.update(inode, |inode| {
            let mut metadata = inode.metadata();
            change(&mut metadata);
            inode.set_metadata(&metadata);
        })
    }

    fn extents(&mut self, number: u32) -> Result<&Extents> {
        if !self.trees.contains_key(&number) {
            let inode = self.load(number)?;
            let seed = self.seed_of(&inode);
            let tree = Extents::read(&inode, &self.blocks, seed, self.superblock.blocks())?;
            self.cached += tree.weight();
            self.trees.insert(number, tree);
        }
        Ok(&self.trees[&number])
    }

    /// Changes a tree, which may take blocks of the reserve.
    fn edit_extents<T>(&mut self, number: u32, edit: impl FnOnce(&mut Extents) -> T) -> Result<T> {
        self.extents(number)?;
        let tree = self.trees.entry(number).or_default();
        let outcome = edit(tree);
        tree.fit(&mut self.groups, &mut self.blocks)?;
        self.changed_trees.insert(number);
        self.cached += 1;
        Ok(outcome)
    }

    /// Fails if even the reserve is used up.
    fn check_reserve(&self) -> Result<()> {
        (self.groups.free_blocks >= BLOCKS_FOR_A_STEP).then_some(()).ok_or(Errno::NOSPC)
    }

    fn room_for_content(&self) -> Result<u32> {
        self.groups
            .free_blocks
            .checked_sub(RESERVED_BLOCKS)
            .filter(|it| *it > 0)
            .ok_or(Errno::NOSPC)
    }

    /// Fails if there is no room for a new file. Names may take half of the blocks that content may not.
    pub(crate) fn check_room(&self) -> Result<()> {
        let has_blocks = self.groups.free_blocks > RESERVED_BLOCKS / 2;
        (has_blocks && self.groups.free_inodes > RESERVED_INODES).then_some(()).ok_or(Errno::NOSPC)
    }

    pub(crate) fn usage(&self) -> Usage {
        let free = self.groups.free_blocks + self.groups.freed_blocks();
        Usage {
            blocks: self.superblock.blocks(),
            free_blocks: free.saturating_sub(RESERVED_BLOCKS),
            inodes: self.superblock.inodes(),
            free_inodes: self.groups.free_inodes.saturating_sub(RESERVED_INODES),
        }
    }

    /// Whether a commit would free blocks.
    pub(crate) fn has_freed_blocks(&self) -> bool {
        self.groups.freed_blocks() > 0
    }

    pub(crate) fn has_changes(&self) -> bool {
        !self.blocks.pending.is_empty() || !self.changed_trees.is_empty()
    }

    /// Whether a file's `fsync` needs a commit. Each change of its content changes its times.
    pub(crate) fn has_changed(&self, inode: u32) -> bool {
        self.changed_inodes.contains(&inode)
    }

    /// Keeps memory and the next transaction within bounds. Like a commit, it goes between operations.
    pub(crate) fn tidy(&mut self) -> Result<()> {
        let is_cache_full = self.cached > MAX_CACHED;
        let changed = self.blocks.pending.len() + self.changed_trees.len() / 4;
        if is_cache_full || changed > self.journal.transaction_size() {
            self.commit()?;
        }
        if is_cache_full {
            // One directory may be larger than the cache, and would be read again for each call.
            self.directories.retain(|_, directory| directory.weight() > MAX_CACHED / 4);
            self.trees.retain(|_, tree| tree.weight() > MAX_CACHED / 4);
            self.cached = 0;
        }
        Ok(())
    }

    /// Makes all changes so far durable. It must not come in the middle of an operation.
    pub(crate) fn commit(&mut self) -> Result<()> {
        if !self.has_changes() {
            return Ok(());
        }
        for number in std::mem::take(&mut self.changed_trees) {
            let mut inode = self.load(number)?;
            let seed = self.seed_of(&inode);
            self.trees[&number].write(&mut inode, &mut self.blocks, seed)?;
            self.store(&inode)?;
        }
        let mut last_orphan = 0;
        for orphan in self.orphans.clone() {
            self.update(orphan, |inode| inode.set_deleted(last_orphan))?;
            last_orphan = orphan;
        }
        self.changed_inodes.clear();
        let freed = self.groups.prepare_commit(&mut self.blocks)?;
        if self.superblock.require_recovery() {
            self.blocks.device.write(&self.superblock.sealed(), superblock::OFFSET as u64);
        }
        self.superblock.update(self.groups.free_blocks, self.groups.free_inodes, last_orphan);
        self.blocks.modify(0)?.put(superblock::OFFSET, &self.superblock.sealed());

        let device = &*self.blocks.device;
        self.journal.commit(device, &std::mem::take(&mut self.blocks.pending), &freed);
        freed.iter().for_each(|run| device.discard(offset_of(run.start)..offset_of(run.end)));
        Ok(())
    }
}

fn load(superblock: &Superblock, groups: &Groups, blocks: &Blocks, number: u32) -> Result<Inode> {
    let (block, at) = groups.inode_place(number)?;
    let inode = Inode { number, raw: blocks.read_part(block, at)? };
    if inode.sealed(superblock.seed) != inode.raw {
        return Err(damaged(format!("the inode {number}")));
    }
    Ok(inode)
}
