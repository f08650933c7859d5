//! Copies a file from the image to the disk, before its first change.

use rustix::{fs::FileType, io::Errno};

use super::{NodeId, Overlay};
use crate::{ext4, metadata::Result};

const PIECE: usize = 256 << 10;

impl Overlay {
    /// Its inode on the disk, which it gets now if it has none, as do the directories above it.
    pub(super) fn upper(&mut self, id: NodeId) -> Result<u32> {
        self.copy_up(id, u64::MAX)
    }

    /// The same, but only the first `kept` bytes of a regular file are copied.
    pub(super) fn copy_up(&mut self, id: NodeId, kept: u64) -> Result<u32> {
        if let Some(upper) = self.nodes[id].upper {
            return Ok(upper);
        }
        let place = self.nodes[id].place();
        let parent = place.as_ref().map(|(parent, _)| self.upper(*parent)).transpose()?;
        let metadata = self.metadata(id)?;
        let inode = self.disk.create(&metadata)?;
        let copied = self.copy_content(id, inode, kept).and_then(|()| match parent.zip(place) {
            Some((parent, (_, name))) => self.disk.link(parent, &name, inode),
            None => Ok(()),
        });
        if let Err(error) = copied {
            return self.disk.release(inode).and(Err(error));
        }
        let node = self.nodes.get_mut(id);
        node.upper = Some(inode);
        node.lower.take_if(|_| !metadata.is_directory());
        Ok(inode)
    }

    fn copy_content(&mut self, id: NodeId, to: u32, kept: u64) -> Result<()> {
        let from = self.nodes[id].lower.as_ref().ok_or(Errno::NOENT)?.inode;
        let mut xattrs = self.image.xattrs(&from)?;
        for (_, acl) in xattrs.iter_mut().filter(|(name, _)| name.starts_with(b"system.")) {
            *acl = ext4::compact_acl(acl);
        }
        self.disk.set_xattrs(to, &xattrs)?;
        if from.metadata.kind() == FileType::Symlink {
            let target = self.link_target(id)?;
            return self.disk.set_link_target(to, &target);
        } else if from.metadata.kind() != FileType::RegularFile {
            return Ok(());
        }
        let size = from.metadata.size.min(kept);
        let mut buffer = vec![0; PIECE.min(size.try_into().unwrap_or(PIECE))];
        for offset in (0..size).step_by(PIECE) {
            let length = self.image.read(&from, offset, &mut buffer)?;
            let piece = &buffer[..length];
            if piece.iter().any(|byte| *byte != 0) && self.disk.write(to, offset, piece)? < length {
                return Err(Errno::NOSPC);
            }
        }
        self.disk.set_size(to, size)
    }
}
