//! The extended attributes of files, in the namespace that any user may write.

use std::{fs::File, path::Path};

use bytes::Bytes;
use rustix::fs::{XattrFlags, fsetxattr, getxattr, listxattr};

use crate::Result;

const NAMESPACE: &str = "user.";
/// The most that Linux has of a file's names, and of one value. No more of the values is sent.
const MAX_SIZE: usize = 64 << 10;

/// Leaves out those that cannot be read, or whose names are not UTF-8.
pub(crate) fn read(path: &Path) -> Vec<(String, Bytes)> {
    let mut names = vec![0; MAX_SIZE];
    let length = listxattr(path, &mut names[..]).unwrap_or(0);
    let mut room = MAX_SIZE;
    let attribute = |name| {
        let name = str::from_utf8(name).ok()?;
        let short = name.strip_prefix(NAMESPACE)?;
        let mut value = vec![0; MAX_SIZE];
        let length = getxattr(path, name, &mut value[..]).ok()?;
        room = room.checked_sub(length)?;
        Some((short.into(), Bytes::copy_from_slice(&value[..length])))
    };
    names[..length].split(|byte| *byte == 0).filter_map(attribute).collect()
}

pub(crate) fn write(file: &File, attributes: &[(String, Bytes)]) -> Result<()> {
    for (name, value) in attributes {
        fsetxattr(file, format!("{NAMESPACE}{name}"), value, XattrFlags::empty())?;
    }
    Ok(())
}
