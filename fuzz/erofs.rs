//! Reads an EROFS image, and panics where the kernel would call it corrupt.

use std::collections::BTreeMap;

const BLOCK: usize = 4096;

/// A file, as far as a layer decides it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A directory.
    Directory,
    /// A file with this content.
    File(Vec<u8>),
    /// A symbolic link to this target.
    Symlink(Vec<u8>),
    /// A device or a FIFO.
    Special,
}

/// All below the root, by the names that lead to it.
pub type Listing = BTreeMap<Vec<Vec<u8>>, Entry>;

fn number(bytes: &[u8], at: usize, width: usize) -> usize {
    bytes[at..at + width].iter().rev().fold(0, |sum, byte| sum << 8 | usize::from(*byte))
}

pub(crate) fn list(image: &[u8]) -> Listing {
    let superblock = &image[1024..];
    assert_eq!(number(superblock, 0, 4), 0xe0f5_e1e2);
    assert_eq!(number(superblock, 36, 4) * BLOCK, image.len());
    let inodes = number(superblock, 40, 4) * BLOCK;
    let root = number(superblock, 14, 2);
    let mut listing = Listing::new();
    let mut left = vec![(Vec::new(), root, root)];
    while let Some((path, id, parent)) = left.pop() {
        let (kind, content) = inode(image, inodes + id * 32);
        let entry = match kind {
            4 => {
                let entries = Vec::from_iter(content.chunks(BLOCK).flat_map(records));
                assert!(entries.is_sorted_by(|a, b| a.0 < b.0), "a lookup would miss a name");
                assert!(entries.contains(&(b".", id)) && entries.contains(&(b"..", parent)));
                for (name, child) in entries.into_iter().filter(|it| !matches!(it.0, b"." | b".."))
                {
                    assert!((1..=255).contains(&name.len()) && !name.contains(&b'/'));
                    left.push(([&path[..], &[name.to_vec()]].concat(), child, id));
                }
                Entry::Directory
            }
            8 => Entry::File(content),
            10 => Entry::Symlink(content),
            _ => Entry::Special,
        };
        listing.extend((!path.is_empty()).then_some((path, entry)));
    }
    listing
}

/// The type and the content of the inode at this offset.
fn inode(image: &[u8], at: usize) -> (usize, Vec<u8>) {
    let field = |offset, width| number(image, at + offset, width);
    let size = field(8, 8);
    let is_inline = field(0, 2) >> 1 == 2;
    let inline = if is_inline { size % BLOCK } else { 0 };
    let tail = at + 64 + field(2, 2).checked_sub(1).map_or(0, |words| 12 + 4 * words);
    assert!(tail % BLOCK + inline <= BLOCK, "inline data crosses a block");
    let start = if size > inline { field(16, 4) * BLOCK } else { 0 };
    (field(4, 2) >> 12, [&image[start..][..size - inline], &image[tail..][..inline]].concat())
}

/// The names in one block of a directory, with their inodes.
fn records(block: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    let start = |index: usize| number(block, index * 12 + 8, 2);
    let count = start(0) / 12;
    (0..count).map(move |index| {
        let name = match index + 1 == count {
            true => block[start(index)..].split(|byte| *byte == 0).next().unwrap(),
            false => &block[start(index)..start(index + 1)],
        };
        (name, number(block, index * 12, 8))
    })
}
