//! One inode, as the disk has it.

use rustix::fs::FileType;

use super::{checksum, superblock::INODE_SIZE};
use crate::{
    fields::Fields,
    metadata::{Metadata, Time},
};

const LINKS: usize = 0x1a;
const SECTORS: usize = 0x1c;
const FLAGS: usize = 0x20;
const GENERATION: usize = 0x64;
const XATTR_BLOCK: usize = 0x68;
const CHECKSUM: (usize, usize) = (0x7c, 0x82);
/// For an orphan this is the next orphan, and for a free inode the time of its end.
const DELETED: usize = 0x14;

// A time is its seconds, and then its nanoseconds with two more bits of seconds.
const ACCESSED: (usize, usize) = (0x8, 0x8c);
const CHANGED: (usize, usize) = (0xc, 0x84);
const MODIFIED: (usize, usize) = (0x10, 0x88);
const CREATED: (usize, usize) = (0x90, 0x94);

/// The root of the extent tree, a short symbolic link, or the number of a device.
pub(super) const CONTENT: std::ops::Range<usize> = 0x28..0x64;
/// Extended attributes follow the inode's own fields.
pub(super) const XATTRS: usize = 0xa0;

pub(super) const HAS_INDEX: u32 = 0x1000;
pub(super) const HAS_EXTENTS: u32 = 0x8_0000;

#[derive(Clone)]
pub(super) struct Inode {
    pub(super) number: u32,
    pub(super) raw: [u8; INODE_SIZE],
}

impl Inode {
    /// One with no name and no content.
    pub(super) fn new(number: u32, metadata: &Metadata) -> Self {
        let mut inode = Self { number, raw: [0; INODE_SIZE] };
        let now = Time::now();
        inode.raw.set_u16(0x80, (XATTRS - 0x80) as u16);
        inode.raw.set_u32(GENERATION, now.nanoseconds);
        inode.set_time(CREATED, now);
        inode.set_metadata(metadata);
        inode.raw.set_u32(CONTENT.start + 4, metadata.device);
        inode
    }

    pub(super) fn metadata(&self) -> Metadata {
        let raw = &self.raw;
        let mut metadata = Metadata {
            mode: raw.u16_at(0),
            uid: raw.halves_at(0x2, 0x78),
            gid: raw.halves_at(0x18, 0x7a),
            links: self.links().into(),
            size: self.size(),
            device: 0,
            accessed: self.time(ACCESSED),
            modified: self.time(MODIFIED),
            changed: self.time(CHANGED),
        };
        if matches!(metadata.kind(), FileType::CharacterDevice | FileType::BlockDevice) {
            // A small number is in the first word, and a large one in the second.
            metadata.device = raw.u32_at(CONTENT.start) | raw.u32_at(CONTENT.start + 4);
        }
        metadata
    }

    /// Sets its mode, its owner and its times.
    pub(super) fn set_metadata(&mut self, metadata: &Metadata) {
        self.raw.set_u16(0, metadata.mode);
        self.raw.set_halves(0x2, 0x78, metadata.uid);
        self.raw.set_halves(0x18, 0x7a, metadata.gid);
        self.set_time(ACCESSED, metadata.accessed);
        self.set_time(MODIFIED, metadata.modified);
        self.set_time(CHANGED, metadata.changed);
    }

    fn time(&self, (low, extra): (usize, usize)) -> Time {
        let extra = self.raw.u32_at(extra);
        let seconds = i64::from(self.raw.u32_at(low).cast_signed()) + (i64::from(extra & 3) << 32);
        Time { seconds, nanoseconds: extra >> 2 }
    }

    fn set_time(&mut self, (low, extra): (usize, usize), time: Time) {
        let seconds = time.seconds.clamp(i32::MIN.into(), i64::from(i32::MAX) + (3 << 32));
        let epoch = (seconds - i64::from(seconds as i32)) >> 32;
        self.raw.set_u32(low, (seconds as i32).cast_unsigned());
        self.raw.set_u32(extra, time.nanoseconds << 2 | epoch.cast_unsigned() as u32);
    }

    pub(super) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.raw.u16_at(0).into())
    }

    pub(super) fn is_directory(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub(super) fn size(&self) -> u64 {
        u64::from(self.raw.u32_at(0x4)) | u64::from(self.raw.u32_at(0x6c)) << 32
    }

    pub(super) fn set_size(&mut self, size: u64) {
        self.raw.set_u32(0x4, size as u32);
        self.raw.set_u32(0x6c, (size >> 32) as u32);
    }

    pub(super) fn links(&self) -> u16 {
        self.raw.u16_at(LINKS)
    }

    pub(super) fn set_links(&mut self, links: u16) {
        self.raw.set_u16(LINKS, links);
    }

    pub(super) fn has_flag(&self, flag: u32) -> bool {
        self.raw.u32_at(FLAGS) & flag != 0
    }

    pub(super) fn set_flag(&mut self, flag: u32, is_set: bool) {
        let others = self.raw.u32_at(FLAGS) & !flag;
        self.raw.set_u32(FLAGS, if is_set { others | flag } else { others });
    }

    pub(super) fn deleted(&self) -> u32 {
        self.raw.u32_at(DELETED)
    }

    pub(super) fn set_deleted(&mut self, value: u32) {
        self.raw.set_u32(DELETED, value);
    }

    pub(super) fn xattr_block(&self) -> Option<u32> {
        Some(self.raw.u32_at(XATTR_BLOCK)).filter(|block| *block != 0)
    }

    pub(super) fn set_xattr_block(&mut self, block: Option<u32>) {
        let sectors = u64::from(self.raw.u32_at(SECTORS)) | u64::from(self.raw.u16_at(0x74)) << 32;
        let others = (sectors / 8).saturating_sub(self.xattr_block().is_some().into());
        self.raw.set_u32(XATTR_BLOCK, block.unwrap_or(0));
        self.set_blocks(others);
    }

    /// Notes how many blocks its content and its extent tree take.
    pub(super) fn set_blocks(&mut self, blocks: u64) {
        let sectors = 8 * (blocks + u64::from(self.xattr_block().is_some()));
        self.raw.set_u32(SECTORS, sectors as u32);
        self.raw.set_u16(0x74, (sectors >> 32) as u16);
    }

    /// What the checksums of its own blocks start from.
    pub(super) fn seed(&self, filesystem_seed: u32) -> u32 {
        let generation = &self.raw[GENERATION..GENERATION + 4];
        checksum(filesystem_seed, &[&self.number.to_le_bytes(), generation])
    }

    /// Its bytes, with their checksum.
    pub(super) fn sealed(&self, filesystem_seed: u32) -> [u8; INODE_SIZE] {
        let mut raw = self.raw;
        raw.set_halves(CHECKSUM.0, CHECKSUM.1, 0);
        let sum = checksum(self.seed(filesystem_seed), &[&raw]);
        raw.set_halves(CHECKSUM.0, CHECKSUM.1, sum);
        raw
    }
}
