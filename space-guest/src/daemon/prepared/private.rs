//! The files in the private directory: spools, and removed files that have got a name again.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    path::Path,
};

use super::numbered;

/// A file for a command's output. It has a name, as gVisor could not save it without one.
pub(crate) fn spool(private: &Path) -> io::Result<File> {
    Ok(tempfile::Builder::new().prefix("spool-").tempfile_in(private)?.keep()?.0)
}

/// Removes those that no process uses.
pub(crate) fn remove_unused(private: &Path) {
    let entries = fs::read_dir(private).into_iter().flatten().flatten();
    let mut unused = BTreeSet::from_iter(entries.map(|entry| entry.path()));
    for (_, process) in if unused.is_empty() { Vec::new() } else { numbered("/proc") } {
        let links = numbered(process.join("fd")).into_iter().map(|(_, link)| link);
        for target in links.chain([process.join("exe")]).filter_map(|link| link.read_link().ok()) {
            unused.remove(&target);
        }
        let maps = fs::read(process.join("maps")).unwrap_or_default();
        for target in String::from_utf8_lossy(&maps).lines().filter_map(|it| it.rsplit(' ').next())
        {
            unused.remove(Path::new(target));
        }
    }
    unused.iter().for_each(|path| _ = fs::remove_file(path));
}
