//! What the image and the disk both say of their files.

use std::{collections::BTreeMap, time::SystemTime};

use rustix::{fs::FileType, io::Errno};

pub(crate) type Result<T, E = Errno> = std::result::Result<T, E>;

/// The name of a directory entry.
pub(crate) type Name = Box<[u8]>;

/// Extended attributes, by their whole names.
pub(crate) type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// Both filesystems store the start of an attribute's name as one of these numbers.
pub(crate) const XATTR_PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

/// Both store the type of a directory entry as an index into this.
pub(crate) const ENTRY_TYPES: [FileType; 8] = [
    FileType::Unknown,
    FileType::RegularFile,
    FileType::Directory,
    FileType::CharacterDevice,
    FileType::BlockDevice,
    FileType::Fifo,
    FileType::Socket,
    FileType::Symlink,
];

/// The error for a structure that makes no sense. The console says which.
pub(crate) fn damaged(what: impl std::fmt::Display) -> Errno {
    eprintln!("space-gofer: {what} is damaged");
    Errno::IO
}

pub(crate) fn entry_type(stored: u8) -> FileType {
    ENTRY_TYPES.get(usize::from(stored)).copied().unwrap_or(FileType::Unknown)
}

pub(crate) fn xattr_name(prefix: u8, rest: &[u8]) -> Option<Vec<u8>> {
    let (_, start) = XATTR_PREFIXES.iter().find(|(number, _)| *number == prefix)?;
    Some([start, rest].concat())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Time {
    pub(crate) seconds: i64,
    pub(crate) nanoseconds: u32,
}

impl Time {
    pub(crate) fn now() -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { seconds: now.as_secs().cast_signed(), nanoseconds: now.subsec_nanos() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Metadata {
    /// The type and the permissions.
    pub(crate) mode: u16,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) links: u32,
    pub(crate) size: u64,
    /// For a device, its numbers as Linux packs them into 32 bits.
    pub(crate) device: u32,
    pub(crate) accessed: Time,
    pub(crate) modified: Time,
    pub(crate) changed: Time,
}

impl Metadata {
    /// That of a file which is being made.
    pub(crate) fn new(kind: FileType, permissions: u16, uid: u32, gid: u32) -> Self {
        let now = Time::now();
        let mode = u16::try_from(kind.as_raw_mode()).unwrap_or(0) | permissions & 0o7777;
        Self { mode, uid, gid, accessed: now, modified: now, changed: now, ..Self::default() }
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode.into())
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.kind() == FileType::Directory
    }

    /// Notes that the content has changed.
    pub(crate) fn touch(&mut self) {
        self.modified = Time::now();
        self.changed = self.modified;
    }
}
