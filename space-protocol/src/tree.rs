//! A file or a whole directory as one byte stream. Host and guest use the same code.
//!
//! The stream is CBOR entries, each file's followed by its bytes, and then a null. An entry names
//! its depth and not its path, so it can only land in a directory that the stream has declared.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink},
    },
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::packet::CHUNK;

/// How the temporary name of an unfinished file starts.
pub const DRAFT: &str = ".space-";
const MAX_ENTRY: u64 = 16 << 10;
/// What an entry is counted as, on top of its content.
const ENTRY_COST: u64 = 4096;

/// One file of a stream.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// The root has 0, and any other is in the last directory that has one less.
    pub depth: usize,
    /// That of the root is empty.
    pub name: Bytes,
    /// Its permission bits.
    pub mode: u32,
    /// Seconds since the epoch.
    pub modified: u32,
    /// What it is.
    pub content: Content,
}

/// What an [`Entry`] is.
#[derive(Debug, Serialize, Deserialize)]
pub enum Content {
    /// A directory.
    Directory,
    /// A regular file of this many bytes, which follow the entry.
    File(u64),
    /// A symbolic link, with its target.
    Symlink(Bytes),
}

/// Writes `root` to `output`, in order of name. Sockets, devices and FIFOs are left out.
///
/// `wanted` gets each path below `root`, and whether it is a directory. Without `times` the stream
/// depends on content alone.
pub fn pack(
    root: &Path,
    output: impl Write,
    times: bool,
    wanted: impl Fn(&Path, bool) -> bool,
) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(CHUNK, output);
    let mut left = vec![(0, root.to_owned())];
    while let Some((depth, path)) = left.pop() {
        let mut visit = || {
            let metadata = if depth == 0 { path.metadata() } else { path.symlink_metadata() }?;
            let content = match metadata.file_type() {
                _ if depth > 0 && !wanted(&path, metadata.is_dir()) => return Ok(()),
                kind if kind.is_dir() => Content::Directory,
                kind if kind.is_file() => Content::File(metadata.len()),
                kind if kind.is_symlink() => Content::Symlink(bytes(path.read_link()?.as_os_str())),
                _ if depth > 0 => return Ok(()),
                _ => return Err(refuse("it is not a file or a directory")),
            };
            let name = bytes(path.file_name().filter(|_| depth > 0).unwrap_or_default());
            let modified = metadata.mtime().try_into().ok().filter(|_| times).unwrap_or(0);
            write(
                &mut output,
                Some(Entry { depth, name, mode: metadata.mode() & 0o7777, modified, content }),
            )?;
            if metadata.is_dir() {
                let children = fs::read_dir(&path)?.map(|child| Ok((depth + 1, child?.path())));
                let mut children = children.collect::<io::Result<Vec<_>>>()?;
                children.sort();
                left.extend(children.into_iter().rev());
            } else if metadata.is_file() {
                let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path)?;
                if io::copy(&mut file.take(metadata.len()), &mut output)? < metadata.len() {
                    return Err(io::Error::other("it shrank while it was read"));
                }
            }
            Ok(())
        };
        visit().map_err(|error| about(&path, error))?;
    }
    write(&mut output, None)?;
    output.flush()
}

/// Writes an entry, or with `None` the end.
pub fn write(output: impl Write, entry: Option<Entry>) -> io::Result<()> {
    ciborium::into_writer(&entry, output).map_err(|error| match error {
        ciborium::ser::Error::Io(error) => error,
        other => io::Error::other(other),
    })
}

/// How to unpack a stream.
#[derive(Clone, Copy, Debug)]
pub struct Unpack {
    /// Whether the sender is trusted. If not, no link is followed and no set-id bit is set.
    pub trusted: bool,
    /// The most bytes to write, counting 4 KiB for each entry.
    pub limit: u64,
    /// The user and group to give everything to.
    pub owner: Option<(u32, u32)>,
    /// The permissions to give everything.
    pub mode: Option<u32>,
}

impl Unpack {
    /// Makes `root` a copy of the stream's file, or merges the stream's directory into it. Each file
    /// is replaced in one step.
    pub fn run(mut self, input: impl Read, root: &Path) -> io::Result<()> {
        let mut input = BufReader::with_capacity(CHUNK, input);
        let mut open = Vec::<(PathBuf, Option<u32>)>::new();
        let mut entry = read(&mut input)?.ok_or_else(|| refuse("the stream is empty"))?;
        let mut path = root.to_owned();
        fs::create_dir_all(root.parent().unwrap_or(root)).map_err(|error| about(root, error))?;
        loop {
            let is_root = open.is_empty();
            let mode = self.mode(&entry);
            let is_new = self
                .place(&entry, &path, is_root, &mut input)
                .map_err(|error| about(&path, error))?;
            if matches!(entry.content, Content::Directory) {
                open.push((path, is_new.then_some(mode)));
            }
            let next = read(&mut input)?;
            // A directory gets its mode last, as that may forbid writing.
            let depth = next.as_ref().map_or(0, |next| next.depth);
            for (done, mode) in open.drain(depth.min(open.len())..).rev() {
                mode.map_or(Ok(()), |mode| {
                    fs::set_permissions(done, Permissions::from_mode(mode))
                })?;
            }
            let Some(next) = next else { return Ok(()) };
            let plain = !matches!(&next.name[..], b"" | b"." | b"..") && !next.name.contains(&b'/');
            let parent = open.last().filter(|_| plain && depth == open.len());
            path = parent
                .ok_or_else(|| refuse("an entry leads out of the tree"))?
                .0
                .join(OsStr::from_bytes(&next.name));
            entry = next;
        }
    }

    fn mode(&self, entry: &Entry) -> u32 {
        self.mode.unwrap_or(entry.mode) & if self.trusted { 0o7777 } else { 0o777 }
    }

    /// Says whether it made something new. A directory that exists is left as it is.
    fn place(
        &mut self,
        entry: &Entry,
        path: &Path,
        is_root: bool,
        input: impl Read,
    ) -> io::Result<bool> {
        let size = if let Content::File(size) = entry.content { size } else { 0 };
        let left = self.limit.checked_sub(size.saturating_add(ENTRY_COST));
        self.limit = left.ok_or_else(|| refuse("the copy is over its size limit"))?;
        let own = |path: &Path| {
            self.owner.map_or(Ok(()), |(user, group)| lchown(path, Some(user), Some(group)))
        };
        let mut draft = tempfile::Builder::new();
        let parent = path.parent().unwrap_or(path);
        draft.prefix(DRAFT);
        let finished = match &entry.content {
            Content::Directory => {
                let old =
                    if is_root || self.trusted { path.metadata() } else { path.symlink_metadata() };
                if old.is_ok_and(|old| old.is_dir()) {
                    return Ok(false);
                } else if path.is_symlink() {
                    fs::remove_file(path)?;
                }
                return fs::create_dir(path).and_then(|()| own(path)).map(|()| true);
            }
            Content::Symlink(_) if is_root => return Err(refuse("the stream starts with a link")),
            Content::Symlink(target) => {
                let link = draft.make_in(parent, |at| symlink(OsStr::from_bytes(target), at))?;
                own(link.path()).map(|()| link.into_temp_path())?
            }
            Content::File(_) => {
                let (mut file, name) = draft.tempfile_in(parent)?.into_parts();
                if io::copy(&mut input.take(size), &mut file)? < size {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                own(&name)?;
                // What was private on the host stays so. Whoever could read it may run it.
                let old = (!self.trusted).then(|| path.symlink_metadata().ok()).flatten();
                let old = old.map_or(u32::MAX, |old| old.permissions().mode());
                let most = old | 0o700 | ((old & 0o044) >> 2);
                file.set_permissions(Permissions::from_mode(self.mode(entry) & most))?;
                file.set_modified(UNIX_EPOCH + Duration::from_secs(entry.modified.into()))
                    .map(|()| name)?
            }
        };
        finished.persist(path).map(|()| true).map_err(|failed| failed.error)
    }
}

/// Reads an entry, or `None` at the end.
pub fn read(input: impl Read) -> io::Result<Option<Entry>> {
    ciborium::from_reader(input.take(MAX_ENTRY)).map_err(|error| match error {
        ciborium::de::Error::Io(error) => error,
        other => io::Error::new(io::ErrorKind::InvalidData, other),
    })
}

fn bytes(text: &OsStr) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

fn refuse(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

/// A broken stream keeps its own error, which says why it broke.
fn about(path: &Path, error: io::Error) -> io::Error {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted};
    match error.kind() {
        BrokenPipe | ConnectionAborted => error,
        kind => io::Error::new(kind, format!("{path:?}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::{Content::*, *};

    const GUARDED: Unpack = Unpack { trusted: false, limit: 1 << 20, owner: None, mode: None };

    fn stream(entries: Vec<(usize, &'static str, Content)>) -> Vec<u8> {
        let mut stream = Vec::new();
        for (depth, name, content) in entries {
            write(
                &mut stream,
                Some(Entry { depth, name: name.into(), mode: 0o4755, modified: 1, content }),
            )
            .unwrap();
        }
        write(&mut stream, None).map(|()| stream).unwrap()
    }

    #[test]
    fn nothing_lands_outside_the_destination() {
        let out = || Symlink("../outside".into());
        for (entries, expected) in [
            (vec![(1, "..", Directory), (2, "file", File(0))], "leads out"),
            (vec![(1, "../outside/file", File(0))], "leads out"),
            (vec![(0, "file", File(0))], "leads out"),
            (vec![(1, "link", out()), (2, "file", File(0))], "leads out"),
            (
                vec![(1, "dir", Directory), (1, "dir", out()), (2, "file", File(0))],
                "Is a directory",
            ),
            (vec![(1, "file", File(1 << 20))], "size limit"),
            (vec![(1, "link", out()), (1, "link", Directory), (2, "file", File(0))], "accepted"),
            (
                vec![(1, "link", Symlink("../outside/file".into())), (1, "link", File(0))],
                "accepted",
            ),
        ] {
            let home = tempfile::tempdir().unwrap();
            fs::create_dir(home.path().join("outside")).unwrap();
            let stream = stream([(0, "", Directory)].into_iter().chain(entries).collect());
            let outcome = GUARDED.run(&stream[..], &home.path().join("to"));
            let outcome = outcome.map_or_else(|error| error.to_string(), |()| "accepted".into());
            assert!(outcome.contains(expected), "{expected}: {outcome}");
            assert_eq!(fs::read_dir(home.path().join("outside")).unwrap().count(), 0);
            assert_eq!(fs::read_dir(home.path()).unwrap().count(), 2);
        }
    }

    #[test]
    fn a_private_file_stays_private() {
        let old = tempfile::NamedTempFile::new().unwrap();
        GUARDED.run(&stream(vec![(0, "", File(0))])[..], old.path()).unwrap();
        assert_eq!(old.path().metadata().unwrap().permissions().mode() & 0o7777, 0o700);
    }

    #[test]
    fn a_stream_cut_at_any_byte_leaves_the_old_file_or_the_new() {
        let home = tempfile::tempdir().unwrap();
        let from = home.path().join("from");
        let to = home.path().join("to");
        fs::write(&from, "new content").unwrap();
        fs::set_permissions(&from, Permissions::from_mode(0o4755)).unwrap();
        let mut stream = Vec::new();
        pack(&from, &mut stream, false, |_, _| true).unwrap();
        assert_eq!(
            &stream[..],
            b"\xa5edepth\0dname@dmode\x19\x09\xedhmodified\0gcontent\xa1dFile\x0bnew content\xf6"
        );
        for cut in 0..=stream.len() {
            fs::write(&to, "old").unwrap();
            assert_eq!(GUARDED.run(&stream[..cut], &to).is_ok(), cut == stream.len());
            assert_eq!(
                fs::read_to_string(&to).unwrap(),
                if cut < stream.len() - 1 { "old" } else { "new content" }
            );
            assert_eq!(fs::read_dir(home.path()).unwrap().count(), 2);
        }
        assert_eq!(fs::metadata(to).unwrap().mode() & 0o7777, 0o755);
    }
}
