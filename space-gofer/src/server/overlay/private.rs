//! The daemon's own directory, which no listing of the root shows.

use rustix::{fs::FileType, io::Errno};

use super::{NodeId, Overlay, disk_directory};
use crate::{
    ext4::{self, Filesystem},
    metadata::{Result, Time},
};

/// It is in the work directory of Linux's overlay, which a VM empties as it boots. The daemon does the same.
pub(super) fn directory(disk: &mut Filesystem) -> Result<u32> {
    let outer = disk_directory(disk, ext4::ROOT, b"work")?;
    disk_directory(disk, outer, b"work")
}

impl Overlay {
    pub(crate) fn is_private(&self, id: NodeId) -> bool {
        id == self.private
    }

    /// Gives each regular file that has lost its name, and is still in use, a name in the private directory.
    /// Returns those names, each of which the caller holds.
    pub(crate) fn name_removed_files(&mut self) -> Result<Vec<(String, NodeId)>> {
        // gVisor remembers that a name was missing, so none is used twice.
        let round = Time::now().nanoseconds;
        let mut named = Vec::new();
        for id in Vec::from_iter(self.nodes.detached()) {
            if self.metadata(id)?.kind() != FileType::RegularFile {
                continue;
            }
            let inode = self.upper(id)?;
            let name = format!("removed-{inode}-{round}");
            let directory = self.upper(self.private)?;
            if self.disk.lookup(directory, name.as_bytes())?.is_none() {
                self.disk.link(directory, name.as_bytes(), inode)?;
            }
            let link = self.lookup(self.private, name.as_bytes())?.ok_or(Errno::IO)?;
            let identity = self.identity(id);
            self.nodes.get_mut(link).identity = identity;
            named.push((name, link));
        }
        Ok(named)
    }
}
