//! Extended attributes. They are written to the inode if all fit there, and otherwise to one block.

use rustix::io::Errno;

use super::{
    BLOCK, Block, Filesystem, checksum,
    inode::{Inode, XATTRS},
};
use crate::{
    fields::Fields,
    metadata::{Result, XATTR_PREFIXES, Xattrs, damaged, xattr_name},
};

const MAGIC: u32 = 0xea02_0000;
const BLOCK_HEADER: usize = 32;
/// How many inodes share the block.
const USERS: usize = 4;
const CHECKSUM: usize = 16;
const ENTRY: usize = 16;

/// Reads the entries that begin at `at`. Their values have offsets in `area`.
fn parse(area: &[u8], mut at: usize, xattrs: &mut Xattrs) -> Option<()> {
    while area.get(at..at + 4)? != [0; 4] {
        let head = area.get(at..at + ENTRY)?;
        let name = area.get(at + ENTRY..at + ENTRY + usize::from(head[0]))?;
        let value = area.get(head.u16_at(2).into()..)?.get(..head.u32_at(8) as usize)?;
        xattrs.extend(xattr_name(head[1], name).map(|name| (name, value.to_vec())));
        at += (ENTRY + name.len()).next_multiple_of(4);
    }
    Some(())
}

/// The reverse of [`parse`], in an area of zeros. Returns `None` if they do not fit.
fn serialize(area: &mut [u8], mut at: usize, entries: &[(u8, &[u8], &[u8])]) -> Option<()> {
    let mut values_at = area.len();
    for (prefix, name, value) in entries {
        let next = at + (ENTRY + name.len()).next_multiple_of(4);
        let padded = value.len().next_multiple_of(4);
        values_at = values_at.checked_sub(padded).filter(|start| *start >= next + 4)?;
        area.put(values_at, value);
        let hash = name.iter().fold(0, |hash: u32, byte| hash.rotate_left(5) ^ u32::from(*byte));
        let words = area[values_at..values_at + padded].chunks(4).map(|word| word.u32_at(0));
        let hash = words.fold(hash, |hash, word| hash.rotate_left(16) ^ word);
        area.put(at, &[name.len() as u8, *prefix]);
        area.set_u16(at + 2, if value.is_empty() { 0 } else { values_at as u16 });
        area.set_u32(at + 8, value.len() as u32);
        area.set_u32(at + 12, hash);
        area.put(at + ENTRY, name);
        at = next;
    }
    Some(())
}

/// An access control list as ext4 stores it, from the form that programs and images have.
pub(crate) fn compact_acl(acl: &[u8]) -> Vec<u8> {
    const WITH_ID: [u16; 2] = [0x2, 0x8];
    let entries = acl.get(4..).unwrap_or_default().chunks_exact(8);
    let entries = entries.map(|it| if WITH_ID.contains(&it.u16_at(0)) { it } else { &it[..4] });
    1_u32.to_le_bytes().into_iter().chain(entries.flatten().copied()).collect()
}

impl Filesystem {
    pub(crate) fn xattrs(&self, number: u32) -> Result<Xattrs> {
        let invalid = || damaged(format!("an extended attribute of inode {number}"));
        let inode = self.load(number)?;
        let mut xattrs = Xattrs::new();
        if inode.raw.u32_at(XATTRS) == MAGIC {
            parse(&inode.raw[XATTRS + 4..], 0, &mut xattrs).ok_or_else(invalid)?;
        }
        if let Some(place) = inode.xattr_block() {
            parse(&self.xattr_block(place)?, BLOCK_HEADER, &mut xattrs).ok_or_else(invalid)?;
        }
        Ok(xattrs)
    }

    pub(crate) fn set_xattrs(&mut self, number: u32, xattrs: &Xattrs) -> Result<()> {
        let mut entries = Vec::new();
        for (name, value) in xattrs {
            let split =
                |(number, prefix): &(u8, &[u8])| Some((*number, name.strip_prefix(*prefix)?));
            let (prefix, rest) = XATTR_PREFIXES.iter().find_map(split).ok_or(Errno::OPNOTSUPP)?;
            u8::try_from(rest.len()).map_err(|_| Errno::RANGE)?;
            entries.push((prefix, rest, &value[..]));
        }
        entries.sort_by_key(|(prefix, name, _)| (*prefix, name.len(), *name));

        let mut inode = self.load(number)?;
        inode.raw[XATTRS..].fill(0);
        let mut place = None;
        if serialize(&mut inode.raw[XATTRS + 4..], 0, &entries).is_some() {
            inode.raw.set_u32(XATTRS, if entries.is_empty() { 0 } else { MAGIC });
        } else {
            inode.raw[XATTRS..].fill(0);
            let mut block = [0; BLOCK];
            block.put(0, [MAGIC, 1, 1].map(u32::to_le_bytes).as_flattened());
            serialize(&mut block, BLOCK_HEADER, &entries).ok_or(Errno::NOSPC)?;
            self.check_reserve()?;
            let start = self.groups.allocate_blocks(&mut self.blocks, None, 1, 0)?.start;
            self.blocks.replace(start, self.sealed_xattr_block(start, block));
            place = Some(start);
        }
        self.drop_xattr_block(&mut inode)?;
        inode.set_xattr_block(place);
        self.store(&inode)
    }

    fn xattr_block(&self, place: u32) -> Result<Block> {
        let block = self.blocks.read(place)?;
        if block.u32_at(0) != MAGIC || self.sealed_xattr_block(place, block) != block {
            return Err(damaged(format!("the attribute block {place}")));
        }
        Ok(block)
    }

    fn sealed_xattr_block(&self, place: u32, mut block: Block) -> Block {
        block.set_u32(CHECKSUM, 0);
        let sum = checksum(self.superblock.seed, &[&u64::from(place).to_le_bytes(), &block]);
        block.set_u32(CHECKSUM, sum);
        block
    }

    /// Linux lets inodes with the same attributes share a block.
    pub(super) fn drop_xattr_block(&mut self, inode: &mut Inode) -> Result<()> {
        let Some(place) = inode.xattr_block() else { return Ok(()) };
        let mut block = self.xattr_block(place)?;
        match block.u32_at(USERS) {
            users @ 2.. => {
                block.set_u32(USERS, users - 1);
                self.blocks.replace(place, self.sealed_xattr_block(place, block));
            }
            _ => self.groups.free_blocks(&mut self.blocks, place..place + 1),
        }
        inode.set_xattr_block(None);
        Ok(())
    }
}
