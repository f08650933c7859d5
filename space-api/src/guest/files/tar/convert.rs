//! Between tar archives and the trees of the wire protocol. This all blocks.

use std::{
    ffi::OsStr,
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use bytes::Bytes;
use space_protocol::tree::{self, Content, Entry};
use tar::{EntryType, Header};

use crate::guest::call::bytes;

/// As in Linux.
const MAX_PATH: usize = 4096;

fn refuse(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why.into())
}

/// The guest is not trusted: no entry leads out of the archive or through a link, and none is set-id.
/// If the tree is one file, that is called `name`.
pub(super) fn from_tree(tree: impl Read, name: &OsStr, output: impl Write) -> io::Result<()> {
    let mut tree = BufReader::new(tree);
    // A builder that is dropped ends its archive, which would make one that is cut short look whole.
    let mut archive = tar::Builder::new(Switch(Some(BufWriter::with_capacity(64 << 10, output))));
    match append_all(&mut tree, name, &mut archive) {
        Ok(()) => archive.into_inner()?.flush(),
        Err(error) => {
            archive.get_mut().0 = None;
            Err(error)
        }
    }
}

/// A writer that takes nothing once it is `None`.
struct Switch<W>(Option<W>);

impl<W: Write> Write for Switch<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.flush()
    }
}

fn append_all(
    tree: &mut impl Read,
    name: &OsStr,
    archive: &mut tar::Builder<impl Write>,
) -> io::Result<()> {
    let root = tree::read(&mut *tree)?.ok_or_else(|| refuse("the stream is empty"))?;
    // Each directory that is open, and the last name in it.
    let mut open = Vec::new();
    match root.content {
        Content::Directory => open.push((PathBuf::new(), Bytes::new())),
        _ => append(archive, name.as_ref(), &root, tree)?,
    }
    while let Some(entry) = tree::read(&mut *tree)? {
        open.truncate(entry.depth);
        let is_plain = !matches!(&entry.name[..], b"." | b"..") && !entry.name.contains(&b'/');
        let is_placed = is_plain && open.len() == entry.depth;
        let parent = open.last_mut().filter(|(_, last)| is_placed && entry.name > *last);
        let (parent, last) = parent.ok_or_else(|| refuse("an entry leads out of the tree"))?;
        *last = entry.name.clone();
        let path = parent.join(OsStr::from_bytes(&entry.name));
        if path.as_os_str().len() > MAX_PATH {
            return Err(refuse("a path is too long"));
        }
        append(archive, &path, &entry, tree)?;
        if matches!(entry.content, Content::Directory) {
            open.push((path, Bytes::new()));
        }
    }
    Ok(())
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    path: &Path,
    entry: &Entry,
    tree: &mut impl Read,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_mode(entry.mode & 0o777);
    header.set_mtime(entry.modified.into());
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    match &entry.content {
        Content::Directory => {
            header.set_entry_type(EntryType::Directory);
            archive.append_data(&mut header, path, io::empty())
        }
        Content::Symlink(target) => {
            header.set_entry_type(EntryType::Symlink);
            archive.append_link(&mut header, path, OsStr::from_bytes(target))
        }
        Content::File(size) => {
            header.set_size(*size);
            let mut content = tree.take(*size);
            archive.append_data(&mut header, path, &mut content)?;
            if content.limit() > 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
        }
    }
}

/// The names on the way to an entry. A slash at the start is dropped, as `tar` drops it.
fn names_of(path: &Path) -> io::Result<Vec<Bytes>> {
    let name = |part| match part {
        Component::Normal(name) => Some(Ok(bytes(name))),
        Component::ParentDir => Some(Err(refuse(format!("{path:?} leads out of the archive")))),
        _ => None,
    };
    path.components().filter_map(name).collect()
}

fn directory(depth: usize, name: Bytes) -> Option<Entry> {
    Some(Entry { depth, name, mode: 0o755, modified: 0, content: Content::Directory })
}

pub(super) fn to_tree(input: impl Read, tree: impl Write) -> io::Result<()> {
    let malformed = |error: io::Error| match error.kind() {
        io::ErrorKind::Other => refuse(format!("that is no plain tar archive: {error}")),
        _ => error,
    };
    let mut tree = BufWriter::with_capacity(64 << 10, tree);
    tree::write(&mut tree, directory(0, Bytes::new()))?;
    // The directories that the last entry is in, or is.
    let mut open = Vec::new();
    for file in tar::Archive::new(BufReader::new(input)).entries()? {
        let mut file = file.map_err(malformed)?;
        // The crate passes over a record that it cannot read, and would give the file another name.
        if file.pax_extensions()?.into_iter().flatten().any(|record| record.is_err()) {
            return Err(refuse(
                "a PAX header is damaged, or has a line break, which needs the GNU format",
            ));
        }
        let path = file.path()?.into_owned();
        let content = match file.header().entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::Directory => Content::Directory,
            EntryType::Regular | EntryType::GNUSparse => Content::File(file.size()),
            EntryType::Symlink => {
                Content::Symlink(file.link_name_bytes().unwrap_or_default().to_vec().into())
            }
            EntryType::Link => {
                return Err(refuse(format!(
                    "{path:?} is a hard link, which `tar --hard-dereference` leaves out"
                )));
            }
            _ => return Err(refuse(format!("{path:?} is no file, directory or symbolic link"))),
        };
        let mut parents = names_of(&path)?;
        let Some(name) = parents.pop() else { continue };
        open.truncate(
            open.iter().zip(&parents).take_while(|(open, parent)| open == parent).count(),
        );
        for parent in parents.into_iter().skip(open.len()) {
            open.push(parent.clone());
            tree::write(&mut tree, directory(open.len(), parent))?;
        }
        let depth = open.len() + 1;
        let size = match content {
            Content::File(size) => size,
            Content::Directory => {
                open.push(name.clone());
                0
            }
            Content::Symlink(_) => 0,
        };
        let mode = file.header().mode().map_err(malformed)? & 0o7777;
        let modified = file.header().mtime().map_err(malformed)?.try_into().unwrap_or(u32::MAX);
        tree::write(&mut tree, Some(Entry { depth, name, mode, modified, content }))?;
        if io::copy(&mut file.by_ref().take(size), &mut tree)? < size {
            return Err(refuse(format!("the archive ends within {path:?}")));
        }
    }
    tree::write(&mut tree, None)?;
    tree.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive_of(entries: Vec<(usize, &'static str, Content)>) -> (io::Result<()>, Vec<u8>) {
        let mut tree = Vec::new();
        for (depth, name, content) in [(0, "", Content::Directory)].into_iter().chain(entries) {
            let entry = Entry { depth, name: name.into(), mode: 0o4755, modified: 1, content };
            tree::write(&mut tree, Some(entry)).unwrap();
        }
        tree::write(&mut tree, None).unwrap();
        let mut archive = Vec::new();
        (from_tree(&tree[..], "root".as_ref(), &mut archive), archive)
    }

    #[test]
    fn a_guest_cannot_make_an_archive_that_leads_outside() {
        use Content::*;
        let out = || Symlink("/etc".into());
        let (outcome, archive) =
            archive_of(vec![(1, "a", Directory), (2, "b", File(0)), (1, "c", out())]);
        outcome.unwrap();
        let mut archive = tar::Archive::new(&archive[..]);
        let describe = |it: tar::Entry<'_, &[u8]>| {
            format!("{:?} {:o}", it.path().unwrap(), it.header().mode().unwrap())
        };
        let found = Vec::from_iter(archive.entries().unwrap().map(Result::unwrap).map(describe));
        assert_eq!(found, [r#""a" 755"#, r#""a/b" 755"#, r#""c" 755"#]);

        for entries in [
            vec![(1, "..", Directory)],
            vec![(1, "a/b", File(0))],
            vec![(0, "a", File(0))],
            vec![(1, "a", out()), (2, "passwd", File(0))],
            vec![(1, "a", out()), (1, "a", Directory), (2, "passwd", File(0))],
        ] {
            let (outcome, archive) = archive_of(entries);
            assert!(outcome.unwrap_err().to_string().contains("leads out"));
            assert!(!archive.ends_with(&[0; 1024]), "it looks whole");
        }
    }
}
