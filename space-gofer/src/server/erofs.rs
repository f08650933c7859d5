//! Reads an image: the uncompressed EROFS, with extended inodes, that `space-store` writes.

use std::{cmp::Ordering, fs::File, os::unix::fs::FileExt};

use rustix::fs::FileType;

use crate::{
    fields::Fields,
    metadata::{Metadata, Name, Result, Time, Xattrs, damaged, entry_type, xattr_name},
};

const MAGIC: u32 = 0xe0f5_e1e2;
const BLOCK: u64 = 4096;
const INODE: usize = 64;
/// An inode's number is its offset in these units.
const SLOT: u64 = 32;
const ENTRY: usize = 12;
const XATTR_HEADER: usize = 12;
const PLAIN: u16 = 0b001;
/// The last, partial block follows the inode and its attributes.
const INLINE_TAIL: u16 = 0b101;

pub(crate) struct Image {
    file: File,
    inodes_at: u64,
    root: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Inode {
    pub(crate) number: u64,
    pub(crate) metadata: Metadata,
    content_at: u64,
    xattrs_at: u64,
    xattrs_length: usize,
    has_inline_tail: bool,
}

pub(crate) struct Entry {
    pub(crate) name: Name,
    pub(crate) inode: u64,
    pub(crate) kind: FileType,
}

impl Image {
    pub(crate) fn open(file: File) -> Result<Self> {
        let mut superblock = [0; 128];
        if file.read_exact_at(&mut superblock, 1024).is_err() || superblock.u32_at(0) != MAGIC {
            return Err(damaged("the image's superblock"));
        }
        let inodes_at = u64::from(superblock.u32_at(40)) * BLOCK;
        Ok(Self { file, inodes_at, root: superblock.u16_at(14).into() })
    }

    fn read_at(&self, buffer: &mut [u8], at: u64) -> Result<()> {
        self.file.read_exact_at(buffer, at).map_err(|error| damaged(format!("the image ({error})")))
    }

    pub(crate) fn root(&self) -> Result<Inode> {
        self.inode(self.root)
    }

    fn inode(&self, number: u64) -> Result<Inode> {
        let at = number.saturating_mul(SLOT).saturating_add(self.inodes_at);
        let mut raw = [0; INODE];
        self.read_at(&mut raw, at)?;
        if ![PLAIN, INLINE_TAIL].contains(&raw.u16_at(0)) {
            return Err(damaged(format!("the image's inode {number}")));
        }
        let time = Time { seconds: raw.u64_at(32).cast_signed(), nanoseconds: raw.u32_at(40) };
        let mut metadata = Metadata {
            mode: raw.u16_at(4),
            uid: raw.u32_at(24),
            gid: raw.u32_at(28),
            links: raw.u32_at(44),
            size: raw.u64_at(8),
            device: 0,
            accessed: time,
            modified: time,
            changed: time,
        };
        if matches!(metadata.kind(), FileType::CharacterDevice | FileType::BlockDevice) {
            metadata.device = raw.u32_at(16);
        }
        let words = usize::from(raw.u16_at(2));
        Ok(Inode {
            number,
            metadata,
            content_at: u64::from(raw.u32_at(16)) * BLOCK,
            xattrs_at: at + INODE as u64,
            xattrs_length: words.checked_sub(1).map_or(0, |more| XATTR_HEADER + 4 * more),
            has_inline_tail: raw.u16_at(0) == INLINE_TAIL,
        })
    }

    /// Fills `buffer` as far as the file goes, and returns how far that is.
    pub(crate) fn read(&self, inode: &Inode, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let size = inode.metadata.size;
        let up_to = |end: u64| {
            usize::try_from(end.saturating_sub(offset)).unwrap_or(usize::MAX).min(buffer.len())
        };
        let tail_begins = if inode.has_inline_tail { size - size % BLOCK } else { size };
        let length = up_to(size);
        let in_blocks = up_to(tail_begins);
        let (blocks, tail) = buffer[..length].split_at_mut(in_blocks);
        self.read_at(blocks, inode.content_at.saturating_add(offset))?;
        let tail_at = inode.xattrs_at + inode.xattrs_length as u64;
        self.read_at(tail, tail_at.saturating_add(offset.saturating_sub(tail_begins)))?;
        Ok(length)
    }

    pub(crate) fn xattrs(&self, inode: &Inode) -> Result<Xattrs> {
        let mut stored = vec![0; inode.xattrs_length];
        self.read_at(&mut stored, inode.xattrs_at)?;
        let mut xattrs = Xattrs::new();
        let mut at = XATTR_HEADER;
        while let Some(head) = stored.get(at..at + 4) {
            let value_at = at + 4 + usize::from(head[0]);
            let end = value_at + usize::from(head.u16_at(2));
            let value = stored.get(value_at..end).ok_or_else(|| damaged("an image's attribute"))?;
            let name = xattr_name(head[1], &stored[at + 4..value_at]);
            xattrs.extend(name.map(|name| (name, value.to_vec())));
            at = end.next_multiple_of(4);
        }
        Ok(xattrs)
    }

    /// Calls `visit` with the names and records in one block of a directory, which are sorted.
    fn with_block<T>(
        &self,
        directory: &Inode,
        index: u64,
        visit: impl FnOnce(&[(&[u8], &[u8])]) -> T,
    ) -> Result<T> {
        let mut block = [0; 4096];
        let length = self.read(directory, index * BLOCK, &mut block)?;
        let block = &block[..length];
        let name_at = |entry: usize| {
            block.get(entry * ENTRY..(entry + 1) * ENTRY).map(|it| usize::from(it.u16_at(8)))
        };
        let parse = || {
            let count = name_at(0)? / ENTRY;
            let entry = |entry: usize| {
                let is_last = entry + 1 == count;
                let end = if is_last { block.len() } else { name_at(entry + 1)? };
                let name = block.get(name_at(entry)?..end)?;
                let name = if is_last { name.split(|byte| *byte == 0).next()? } else { name };
                Some((name, &block[entry * ENTRY..][..ENTRY]))
            };
            (0..count).map(entry).collect::<Option<Vec<_>>>()
        };
        let entries = parse().ok_or_else(|| damaged("a directory of the image"))?;
        Ok(visit(&entries))
    }

    pub(crate) fn lookup(&self, directory: &Inode, name: &[u8]) -> Result<Option<Inode>> {
        let mut blocks = 0..directory.metadata.size.div_ceil(BLOCK);
        while !blocks.is_empty() {
            let middle = blocks.start.midpoint(blocks.end - 1);
            let found = self.with_block(directory, middle, |entries| {
                match entries.binary_search_by_key(&name, |(name, _)| name) {
                    Ok(index) => Ok(entries[index].1.u64_at(0)),
                    Err(0) => Err(Ordering::Less),
                    Err(index) if index == entries.len() => Err(Ordering::Greater),
                    Err(_) => Err(Ordering::Equal),
                }
            })?;
            match found {
                Ok(number) => return self.inode(number).map(Some),
                Err(Ordering::Less) => blocks.end = middle,
                Err(Ordering::Greater) => blocks.start = middle + 1,
                Err(Ordering::Equal) => break,
            }
        }
        Ok(None)
    }

    /// The entries of a directory, without `.` and `..`.
    pub(crate) fn list(&self, directory: &Inode) -> Result<Vec<Entry>> {
        let mut all = Vec::new();
        for index in 0..directory.metadata.size.div_ceil(BLOCK) {
            self.with_block(directory, index, |entries| {
                let own = entries.iter().filter(|(name, _)| !matches!(*name, b"." | b".."));
                all.extend(own.map(|(name, record)| Entry {
                    name: (*name).into(),
                    inode: record.u64_at(0),
                    kind: entry_type(record[10]),
                }));
            })?;
        }
        Ok(all)
    }
}
