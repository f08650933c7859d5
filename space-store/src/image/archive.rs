//! Reads a tar archive into an image.

use std::{
    cell::Cell,
    io::{self, BufReader, Read},
};

use space_core::{Error, ErrorKind, Result};
use tar::EntryType;

use super::{
    erofs::Writer,
    tree::{Attributes, Content, MAX_PATH, Node, Tree, invalid},
};

/// What may come before an entry's content. The `tar` crate holds all of it in memory.
const MAX_HEADERS: u64 = 4 << 20;

/// Fails once its allowance is read.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let Self(_, allowance) = &*self;
        allowance.set(allowance.get().saturating_sub(count as u64));
        if allowance.get() == 0 { Err(io::ErrorKind::InvalidData.into()) } else { Ok(count) }
    }
}

/// Undoes gzip, zstd or xz, going by the first bytes.
pub(super) fn decompress<'a>(input: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    match niffler::get_reader(Box::new(BufReader::with_capacity(256 << 10, input))) {
        Ok((input, _)) => Ok(input),
        Err(_) => Err(not_a_tar()),
    }
}

/// Adds a whole root filesystem to `tree`, and its files' contents to `writer`.
pub(super) fn unpack_root(
    mut input: impl Read,
    tree: &mut Tree,
    writer: &mut Writer,
) -> Result<()> {
    if !unpack(&mut input, tree, writer)? {
        return Err(not_a_tar());
    }
    // Reading on checks the compression's checksum, and that the closing blocks are there.
    match io::copy(&mut input, &mut io::sink()) {
        Ok(0) => Err(damaged(io::Error::from(io::ErrorKind::UnexpectedEof).into())),
        read => read.map(drop).map_err(|error| damaged(error.into())),
    }
}

/// Applies a layer, with its whiteouts. Some tools leave its last padding out.
pub(super) fn unpack_layer(input: impl Read, tree: &mut Tree, writer: &mut Writer) -> Result<()> {
    tree.begin_layer();
    unpack(input.chain(&[0; 1024][..]), tree, writer).map(drop)
}

/// Says whether there was any entry.
fn unpack(input: impl Read, tree: &mut Tree, writer: &mut Writer) -> Result<bool> {
    let mut any = false;
    let allowance = Cell::new(MAX_HEADERS);
    for entry in tar::Archive::new(LimitedReader(input, &allowance)).entries()? {
        let mut entry = entry.map_err(|error| match any || error.raw_os_error().is_some() {
            _ if allowance.get() == 0 => invalid("an entry's headers are over the limit of 4 MiB"),
            true => damaged(error.into()),
            false => not_a_tar(),
        })?;
        let path = entry.path_bytes().into_owned();
        allowance.set(u64::MAX);
        add(&mut entry, &path, tree, writer).map_err(|error| {
            damaged(error)
                .during(format!("\"{}\"", path[..path.len().min(MAX_PATH)].escape_ascii()))
        })?;
        // Content that nothing has read, as of a whiteout, counts as the next entry's headers.
        allowance.set(MAX_HEADERS);
        any = true;
    }
    Ok(any)
}

fn not_a_tar() -> Error {
    invalid("it is not a tar archive with files in it, plain or compressed with gzip, zstd or xz")
}

/// An I/O error that the system did not report comes from a decoder.
pub(super) fn damaged(error: Error) -> Error {
    let source = error.underlying().and_then(|e| e.downcast_ref::<io::Error>());
    match source.is_some_and(|source| source.raw_os_error().is_none()) {
        true => {
            Error::new(ErrorKind::Corrupt, "the archive is damaged or cut short").caused_by(error)
        }
        false => error,
    }
}

fn add(
    entry: &mut tar::Entry<'_, impl Read>,
    path: &[u8],
    tree: &mut Tree,
    writer: &mut Writer,
) -> Result<()> {
    tree.charge(path.len())?;
    if tree.white_out(path)? {
        return Ok(());
    }
    let header = entry.header().clone();
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let special = |kind| {
        let number = |field: io::Result<Option<u32>>| field.ok().flatten().unwrap_or(0);
        let major = number(header.device_major());
        let minor = number(header.device_minor());
        Content::Special { kind, major, minor }
    };
    let content = match header.entry_type() {
        EntryType::XGlobalHeader => return Ok(()),
        EntryType::Link => return tree.link(path, &target),
        EntryType::Directory => Content::Directory(Default::default()),
        // The oldest format marks a directory by its name alone.
        EntryType::Regular if path.ends_with(b"/") => Content::Directory(Default::default()),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let size = entry.size();
            Content::File { block: writer.append(&mut *entry, size)?, size }
        }
        EntryType::Symlink if (1..=MAX_PATH).contains(&target.len()) => Content::Symlink(target),
        EntryType::Symlink => return Err(invalid("the link's target is empty or too long")),
        EntryType::Char => special(0o020_000),
        EntryType::Block => special(0o060_000),
        EntryType::Fifo => special(0o010_000),
        other => return Err(invalid(format!("the entry type {other:?} is not supported"))),
    };
    tree.insert(path, Node { attributes: attributes(entry)?, content })
}

fn attributes(entry: &mut tar::Entry<'_, impl Read>) -> Result<Attributes> {
    let header = entry.header();
    // Some writers leave these fields blank for zero.
    let id = |field: io::Result<u64>| {
        u32::try_from(field.unwrap_or(0)).map_err(|_| invalid("its owner's id is too large"))
    };
    let mut attributes = Attributes {
        permissions: (header.mode()? & 0o7777) as u16,
        uid: id(header.uid())?,
        gid: id(header.gid())?,
        mtime: header.mtime().unwrap_or(0),
        extended: Default::default(),
    };
    for record in entry.pax_extensions()?.into_iter().flatten() {
        let record = record?;
        if let Some(name) = record.key_bytes().strip_prefix(b"SCHILY.xattr.") {
            attributes.extended.insert(name.to_vec(), record.value_bytes().to_vec());
        } else if record.key_bytes().starts_with(b"GNU.sparse.") {
            return Err(invalid("sparse files in the PAX format are not supported")
                .with_remedy("make the archive without --sparse"));
        }
    }
    Ok(attributes)
}
