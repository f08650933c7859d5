//! Writes transactions to the journal, in the format that Linux and `e2fsck` replay.
//!
//! Each is written in place as soon as it has committed, so nothing here ever reads the log. The log
//! starts over when it is full, and when a block in it is freed. That makes revoke records needless.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{BLOCK, Block, checksum, extents::Extents, offset_of};
use crate::{
    device::{Device, give_up},
    fields::Fields,
    metadata::{Result, Time, damaged},
};

const MAGIC: [u8; 4] = 0xc03b_3998_u32.to_be_bytes();
const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;

const SEQUENCE: usize = 0x18;
const HEADER_CHECKSUM: usize = 0xfc;
/// Revoke records, 64-bit block numbers, and checksums of version 3.
const FEATURES: u32 = 0x13;
const CRC32C: u8 = 4;

const TAG: usize = 16;
const TAGS_PER_DESCRIPTOR: usize = (BLOCK - 16) / TAG;
/// The block began with the magic number, and has zeros in its place.
const ESCAPED: u32 = 1;
const NO_UUID: u32 = 2;
const LAST_TAG: u32 = 8;

pub(super) struct Journal {
    /// Where its blocks are on the disk.
    places: Extents,
    header: Block,
    seed: u32,
    /// Those of its blocks that hold the log.
    log: Range<u32>,
    /// The number of the next transaction.
    sequence: u32,
    /// Where that goes. `None` until this process has started the log over.
    head: Option<u32>,
    /// The blocks of the disk that a replay would write.
    logged: BTreeSet<u32>,
}

fn number_at(block: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(block.array_at(at))
}

impl Journal {
    /// What the log has must be in place already: it was replayed, or this server wrote it.
    pub(super) fn open(device: &dyn Device, places: Extents) -> Result<Self> {
        let mut header = [0; BLOCK];
        device.read(&mut header, offset_of(places.block(0).unwrap_or(0)))?;
        let log = number_at(&header, 0x14)..number_at(&header, 0x10);
        if header[..4] != MAGIC || log.start == 0 || log.len() < 512 || !places.covers(log.end) {
            return Err(damaged("the journal"));
        }
        // No transaction that is still in the log can have this number.
        let sequence = number_at(&header, SEQUENCE).wrapping_add(log.end);
        let seed = checksum(!0, &[&header[0x30..0x40]]);
        Ok(Self { places, header, seed, log, sequence, head: None, logged: BTreeSet::new() })
    }

    /// How many changed blocks make a commit due.
    pub(super) fn transaction_size(&self) -> usize {
        (self.log.len() / 8).min(2048)
    }

    /// Makes `changes` and all earlier writes durable, all or nothing. `freed` can be used again after that.
    pub(super) fn commit(
        &mut self,
        device: &dyn Device,
        changes: &BTreeMap<u32, Box<Block>>,
        freed: &[Range<u32>],
    ) {
        let body = self.body(changes);
        let length = (body.len() / BLOCK) as u32 + 1;
        if length as usize > self.log.len() {
            give_up("one change does not fit in the journal");
        }
        let head = self.head.filter(|head| head + length <= self.log.end);
        let head = head.unwrap_or_else(|| self.start_over(device));
        self.write(device, head, &body);
        device.flush();
        self.write(device, head + length - 1, &self.commit_block());
        device.flush();
        self.head = Some(head + length);
        self.sequence = self.sequence.wrapping_add(1);

        for (block, content) in changes {
            device.write(&**content, offset_of(*block));
        }
        self.logged.extend(changes.keys());
        if freed.iter().any(|range| self.logged.range(range.clone()).next().is_some()) {
            self.head = Some(self.start_over(device));
        }
    }

    /// Empties the log, and returns its first block.
    fn start_over(&mut self, device: &dyn Device) -> u32 {
        let header = &mut self.header;
        let fields =
            [(SEQUENCE, self.sequence), (0x1c, self.log.start), (0x24, 0), (0x28, FEATURES)];
        for (at, value) in fields.into_iter().chain([(HEADER_CHECKSUM, 0)]) {
            header.put(at, &value.to_be_bytes());
        }
        header[0x50] = CRC32C;
        let sum = checksum(!0, &[&header[..1024]]);
        header.put(HEADER_CHECKSUM, &sum.to_be_bytes());
        device.flush();
        self.write(device, 0, &self.header);
        // A replay of only the start of the old log would undo the rest of it.
        device.flush();
        self.logged.clear();
        self.log.start
    }

    fn write(&self, device: &dyn Device, mut first: u32, mut blocks: &[u8]) {
        while let Some(extent) = self.places.at(first).filter(|_| !blocks.is_empty()) {
            let now;
            (now, blocks) = blocks.split_at(blocks.len().min(extent.length as usize * BLOCK));
            device.write(now, offset_of(extent.start));
            first += extent.length;
        }
    }

    fn new_block(&self, kind: u32) -> Block {
        let mut block = [0; BLOCK];
        block.put(0, &[MAGIC, kind.to_be_bytes(), self.sequence.to_be_bytes()].concat());
        block
    }

    /// The changed blocks, after descriptors that say where they belong.
    fn body(&self, changes: &BTreeMap<u32, Box<Block>>) -> Vec<u8> {
        let mut body = Vec::new();
        for batch in Vec::from_iter(changes).chunks(TAGS_PER_DESCRIPTOR) {
            let mut descriptor = self.new_block(DESCRIPTOR);
            let descriptor_at = body.len();
            body.extend(descriptor);
            for (index, (block, content)) in batch.iter().enumerate() {
                let at = body.len();
                body.extend(&content[..]);
                let mut flags = if index + 1 == batch.len() { NO_UUID | LAST_TAG } else { NO_UUID };
                if content.starts_with(&MAGIC) {
                    body.put(at, &[0; 4]);
                    flags |= ESCAPED;
                }
                let sum = checksum(self.seed, &[&self.sequence.to_be_bytes(), &body[at..]]);
                let tag = [**block, flags, 0, sum].map(u32::to_be_bytes);
                descriptor.put(12 + index * TAG, tag.as_flattened());
            }
            let sum = checksum(self.seed, &[&descriptor]);
            descriptor.put(BLOCK - 4, &sum.to_be_bytes());
            body.put(descriptor_at, &descriptor);
        }
        body
    }

    fn commit_block(&self) -> Block {
        let mut block = self.new_block(COMMIT);
        block.put(0x30, &Time::now().seconds.to_be_bytes());
        let sum = checksum(self.seed, &[&block]);
        block.put(0x10, &sum.to_be_bytes());
        block
    }
}
