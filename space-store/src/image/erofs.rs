//! Writes an uncompressed EROFS filesystem in one pass: file contents as they stream in, then the
//! inodes. No file of the image ever exists on the host, so nothing here needs root.
//!
//! The layout is that of `fs/erofs/erofs_fs.h` in Linux, with no optional feature.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
};

use space_core::{Result, Size};

use super::tree::{Attributes, Content, Node, NodeId, ROOT, Tree, invalid};

const BLOCK: usize = 4096;
const INODE: usize = 64;
/// An inode's number is its offset in these units.
const SLOT: usize = 32;
const DIRENT: usize = 12;
pub(super) const MAX_SIZE: Size = Size::gib(128);

/// The namespaces of extended attributes that the format has a number for.
const NAMESPACES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
    (b"trusted.", 4),
    (b"security.", 6),
];

pub(super) struct Writer {
    file: BufWriter<File>,
    /// The first block that is free.
    next: u32,
}

impl Writer {
    /// Keeps the blocks before `next`: the superblock, and the file contents of earlier layers.
    pub(super) fn new(mut file: File, next: u32) -> io::Result<Self> {
        file.set_len(u64::from(next) * BLOCK as u64)?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), next })
    }

    /// The block after the last file content.
    pub(super) fn end(&self) -> u32 {
        self.next
    }

    /// Stores `size` bytes in blocks of their own, and returns the first.
    pub(super) fn append(&mut self, data: impl Read, size: u64) -> Result<u32> {
        let first = self.next;
        let end = size.div_ceil(BLOCK as u64) + u64::from(first);
        if end > MAX_SIZE.as_bytes() / BLOCK as u64 {
            return Err(invalid(format!("the image is over the limit of {MAX_SIZE}")));
        }
        if io::copy(&mut data.take(size), &mut self.file)? < size {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        io::copy(
            &mut io::repeat(0).take(size.next_multiple_of(BLOCK as u64) - size),
            &mut self.file,
        )?;
        self.next = narrow(end)?;
        Ok(first)
    }

    /// Writes the inodes of `tree`, and the superblock.
    pub(super) fn finish(mut self, tree: &Tree) -> Result<()> {
        let (order, mut places) = survey(tree);
        // A directory's size does not depend on the numbers in it, so inodes can be placed first.
        // Number 0 is skipped, because `readdir` takes it for an unused entry.
        let mut end = SLOT;
        for &id in &order {
            let head = INODE + extended_attributes(&tree.nodes[id].attributes)?.len();
            let length = head + inline_part(head, &body(tree, id, &places)?).len();
            if end % BLOCK + length.min(BLOCK) > BLOCK {
                end = end.next_multiple_of(BLOCK);
            }
            places[id].number = (end / SLOT) as u64;
            end = (end + length).next_multiple_of(SLOT);
        }
        let mut inodes = Vec::with_capacity(end);
        for &id in &order {
            inodes.resize(narrow::<usize>(places[id].number)? * SLOT, 0);
            self.inode(&tree.nodes[id], places[id], &body(tree, id, &places)?, &mut inodes)?;
        }
        let first_inode_block = self.append(&inodes[..], inodes.len() as u64)?;

        let mut superblock = [0; 128];
        put(&mut superblock, 0, 0xe0f5_e1e2_u32.to_le_bytes());
        put(&mut superblock, 12, [narrow::<u8>(BLOCK.ilog2())?]);
        put(&mut superblock, 14, narrow::<u16>(places[ROOT].number)?.to_le_bytes());
        put(&mut superblock, 16, (order.len() as u64).to_le_bytes());
        put(&mut superblock, 36, self.next.to_le_bytes());
        put(&mut superblock, 40, first_inode_block.to_le_bytes());
        self.file.seek(SeekFrom::Start(1024))?;
        self.file.write_all(&superblock)?;
        Ok(self.file.flush()?)
    }

    fn inode(&mut self, node: &Node, place: Place, body: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let extended = extended_attributes(&node.attributes)?;
        let inline = inline_part(INODE + extended.len(), body);
        let (size, address) = match node.content {
            Content::File { block, size } => (size, block),
            Content::Special { major, minor, .. } => {
                (0, minor & 0xff | (major & 0xfff) << 8 | (minor & !0xff) << 12)
            }
            _ => (body.len() as u64, self.append(body, (body.len() - inline.len()) as u64)?),
        };
        let format: u16 = if inline.is_empty() { 0b001 } else { 0b101 };
        let attribute_words = if extended.is_empty() { 0 } else { (extended.len() - 8) / 4 };
        let mut inode = [0; INODE];
        put(&mut inode, 0, format.to_le_bytes());
        put(&mut inode, 2, narrow::<u16>(attribute_words)?.to_le_bytes());
        put(&mut inode, 4, (file_type(node) | node.attributes.permissions).to_le_bytes());
        put(&mut inode, 8, size.to_le_bytes());
        put(&mut inode, 16, address.to_le_bytes());
        put(&mut inode, 20, narrow::<u32>(place.number)?.to_le_bytes());
        put(&mut inode, 24, node.attributes.uid.to_le_bytes());
        put(&mut inode, 28, node.attributes.gid.to_le_bytes());
        put(&mut inode, 32, node.attributes.mtime.to_le_bytes());
        put(&mut inode, 44, place.links.to_le_bytes());
        out.extend([&inode, &extended[..], inline].concat());
        Ok(())
    }
}

#[derive(Clone, Copy, Default)]
struct Place {
    number: u64,
    links: u32,
    parent: NodeId,
}

/// The nodes that can be reached, with siblings side by side, and the link count of each.
fn survey(tree: &Tree) -> (Vec<NodeId>, Vec<Place>) {
    let mut order = vec![ROOT];
    let mut places = vec![Place::default(); tree.nodes.len()];
    places[ROOT].links = 2;
    let mut visited = 0;
    while let Some(&parent) = order.get(visited) {
        visited += 1;
        for (_, &child) in tree.nodes[parent].children().into_iter().flatten() {
            if places[child].links == 0 {
                order.push(child);
            }
            let is_directory = u32::from(tree.nodes[child].children().is_some());
            places[child] =
                Place { number: 0, links: places[child].links + 1 + is_directory, parent };
            places[parent].links += is_directory;
        }
    }
    (order, places)
}

fn file_type(node: &Node) -> u16 {
    match node.content {
        Content::Directory(_) => 0o040_000,
        Content::File { .. } => 0o100_000,
        Content::Symlink(_) => 0o120_000,
        Content::Special { kind, .. } => kind,
    }
}

/// A link's target, or a directory's entries: in each block, sorted records and then their names.
fn body(tree: &Tree, id: NodeId, places: &[Place]) -> Result<Vec<u8>> {
    let children = match &tree.nodes[id].content {
        Content::Symlink(target) => return Ok(target.clone()),
        Content::Directory(children) => children,
        _ => return Ok(Vec::new()),
    };
    let mut entries = vec![(&b"."[..], id), (&b".."[..], places[id].parent)];
    entries.extend(children.iter().map(|(name, child)| (&name[..], *child)));
    entries.sort_unstable();
    let mut out = Vec::new();
    let mut left = &entries[..];
    while !left.is_empty() {
        out.resize(out.len().next_multiple_of(BLOCK), 0);
        let mut used = 0;
        let fitting = left.iter().take_while(|(name, _)| {
            used += DIRENT + name.len();
            used <= BLOCK
        });
        let block;
        (block, left) = left.split_at(fitting.count());
        let mut name_at = block.len() * DIRENT;
        for (name, child) in block {
            // `S_IF` bits, in the order of the kernel's `FT_` numbers.
            let types = [0, 8, 4, 2, 6, 1, 12, 10];
            let kind = types.iter().position(|bits| *bits == file_type(&tree.nodes[*child]) >> 12);
            out.extend(places[*child].number.to_le_bytes());
            out.extend(narrow::<u16>(name_at)?.to_le_bytes());
            out.extend([narrow(kind.unwrap_or(0))?, 0]);
            name_at += name.len();
        }
        out.extend(block.iter().flat_map(|(name, _)| *name));
    }
    Ok(out)
}

/// The last, partial block of `body`, if it fits in one block with the `head` bytes of its inode.
fn inline_part(head: usize, body: &[u8]) -> &[u8] {
    let tail = &body[body.len() - body.len() % BLOCK..];
    if head + tail.len() <= BLOCK { tail } else { &[] }
}

fn extended_attributes(attributes: &Attributes) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    for (name, value) in &attributes.extended {
        let known = NAMESPACES
            .iter()
            .find_map(|(prefix, index)| Some((name.strip_prefix(*prefix)?, *index)));
        // The guest's overlay would take these as instructions.
        let Some((suffix, index)) = known.filter(|_| !name.starts_with(b"trusted.overlay.")) else {
            continue;
        };
        out.resize(out.len().max(12), 0);
        out.extend([narrow(suffix.len())?, index]);
        out.extend(narrow::<u16>(value.len())?.to_le_bytes());
        out.extend([suffix, value].concat());
        out.resize(out.len().next_multiple_of(4), 0);
    }
    Ok(out)
}

fn put<const N: usize>(record: &mut [u8], at: usize, field: [u8; N]) {
    record[at..at + N].copy_from_slice(&field);
}

fn narrow<T>(value: impl TryInto<T>) -> Result<T> {
    value.try_into().map_err(|_| invalid("a file's metadata is too large for an image"))
}
