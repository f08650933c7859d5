//! The calls that change files. In each, all that can lack room comes before anything that shows.

use rustix::{
    fs::{FileType, XattrFlags},
    io::Errno,
};

use super::{Node, NodeId, OPAQUE, Overlay, REDIRECT, is_visible};
use crate::metadata::{Metadata, Result, Time};

/// What to change of a file.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attributes {
    pub(crate) permissions: Option<u16>,
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) size: Option<u64>,
    pub(crate) accessed: Option<Time>,
    pub(crate) modified: Option<Time>,
}

impl Overlay {
    /// The disk's directory for a new entry `name` in `parent`.
    fn vacancy(&mut self, parent: NodeId, name: &[u8]) -> Result<u32> {
        if let Some(taken) = self.lookup(parent, name)? {
            return self.release(taken).and(Err(Errno::EXIST));
        }
        self.check_not_removed(parent)?;
        if parent != self.private {
            self.disk.check_room()?;
        }
        self.upper(parent)
    }

    fn check_not_removed(&self, directory: NodeId) -> Result<()> {
        let is_top = directory == self.root || directory == self.private;
        (is_top || self.nodes[directory].place().is_some()).then_some(()).ok_or(Errno::NOENT)
    }

    /// Makes a file of any type. `target` is for a symbolic link.
    pub(crate) fn create(
        &mut self,
        parent: NodeId,
        name: &[u8],
        metadata: &Metadata,
        target: &[u8],
    ) -> Result<NodeId> {
        let directory = self.vacancy(parent, name)?;
        let inode = self.disk.create(metadata)?;
        let id = self.nodes.add(Node::new(Some(inode), None));
        let mut finish = || {
            match metadata.kind() {
                FileType::Symlink => self.disk.set_link_target(inode, target)?,
                FileType::Directory if self.in_lower(parent, name)?.is_some() => {
                    self.mark(inode, OPAQUE, b"y")?
                }
                _ => {}
            }
            self.disk.link(directory, name, inode)?;
            self.disk.set_metadata(directory, Metadata::touch)
        };
        match finish() {
            Ok(()) => self.nodes.attach(id, parent, name),
            Err(error) => return self.release(id).and(Err(error)),
        }
        Ok(id)
    }

    fn mark(&mut self, inode: u32, name: &[u8], value: &[u8]) -> Result<()> {
        let mut xattrs = self.disk.xattrs(inode)?;
        xattrs.insert(name.into(), value.into());
        self.disk.set_xattrs(inode, &xattrs)
    }

    pub(crate) fn link(&mut self, parent: NodeId, name: &[u8], target: NodeId) -> Result<NodeId> {
        if self.is_directory(target)? {
            return Err(Errno::PERM);
        }
        let directory = self.vacancy(parent, name)?;
        let inode = self.upper(target)?;
        self.disk.link(directory, name, inode)?;
        self.disk.set_metadata(directory, Metadata::touch)?;
        self.note_change(inode)?;
        let id = self.lookup(parent, name)?.ok_or(Errno::IO)?;
        self.nodes.get_mut(id).identity = self.identity(target);
        Ok(id)
    }

    fn note_change(&mut self, inode: u32) -> Result<()> {
        self.disk.set_metadata(inode, |metadata| metadata.changed = Time::now())
    }

    /// Runs `work` with a new whiteout, if the image has a file that would show without `name`.
    fn with_whiteout(
        &mut self,
        parent: NodeId,
        name: &[u8],
        work: impl FnOnce(&mut Self, Option<u32>) -> Result<()>,
    ) -> Result<()> {
        if self.in_lower(parent, name)?.is_none() {
            return work(self, None);
        }
        let whiteout = self.disk.create(&Metadata::new(FileType::CharacterDevice, 0, 0, 0))?;
        let outcome = work(self, Some(whiteout));
        self.disk.release(whiteout).and(outcome)
    }

    /// Fails unless `id` can be removed as a directory, or as a file.
    fn check_removable(&mut self, id: NodeId, as_directory: bool) -> Result<()> {
        match (self.is_directory(id)?, as_directory) {
            _ if id == self.private => Err(Errno::BUSY),
            (true, false) => Err(Errno::ISDIR),
            (false, true) => Err(Errno::NOTDIR),
            (true, true) if !self.list(id)?.is_empty() => Err(Errno::NOTEMPTY),
            _ => Ok(()),
        }
    }

    /// Empties a directory that is about to go, and has nothing but whiteouts.
    fn drop_whiteouts(&mut self, id: NodeId) -> Result<()> {
        if !self.is_directory(id)? {
            return Ok(());
        }
        let Some(directory) = self.nodes[id].upper else { return Ok(()) };
        for (name, _) in self.disk.list(directory)? {
            self.disk.unlink(directory, &name)?;
        }
        self.nodes.get_mut(id).lower = None;
        Ok(())
    }

    pub(crate) fn remove(&mut self, parent: NodeId, name: &[u8], as_directory: bool) -> Result<()> {
        let id = self.lookup(parent, name)?.ok_or(Errno::NOENT)?;
        self.consume(id, |this| {
            this.check_removable(id, as_directory)?;
            let directory = this.upper(parent)?;
            this.with_whiteout(parent, name, |this, whiteout| {
                this.drop_whiteouts(id)?;
                match whiteout {
                    Some(whiteout) => this.disk.link(directory, name, whiteout),
                    None => this.disk.unlink(directory, name),
                }
            })?;
            this.nodes.detach(id);
            this.disk.set_metadata(directory, Metadata::touch)
        })
    }

    /// Two names of one file are no exception, as gVisor takes the old one to be gone afterwards.
    pub(crate) fn rename(&mut self, from: (NodeId, &[u8]), to: (NodeId, &[u8])) -> Result<()> {
        let id = self.lookup(from.0, from.1)?.ok_or(Errno::NOENT)?;
        self.consume(id, |this| match this.lookup(to.0, to.1)? {
            Some(same) if same == id => this.release(same),
            Some(old) => this.consume(old, |this| this.move_node(id, from, to, Some(old))),
            None => this.move_node(id, from, to, None),
        })
    }

    fn move_node(
        &mut self,
        id: NodeId,
        (old_parent, old_name): (NodeId, &[u8]),
        (new_parent, new_name): (NodeId, &[u8]),
        replaced: Option<NodeId>,
    ) -> Result<()> {
        let is_directory = self.is_directory(id)?;
        let parent_of = |id: &NodeId| self.nodes[*id].place().map(|(parent, _)| parent);
        if id == self.private
            || std::iter::successors(Some(new_parent), parent_of).any(|it| it == id)
        {
            return Err(Errno::INVAL);
        }
        self.check_not_removed(new_parent)?;
        replaced.map_or(Ok(()), |replaced| self.check_removable(replaced, is_directory))?;
        let inode = self.upper(id)?;
        let from = self.upper(old_parent)?;
        let to = self.upper(new_parent)?;
        if let Some(path) = self.nodes[id].lower.as_ref().map(|lower| lower.path.clone()) {
            self.mark(inode, REDIRECT, &path)?;
        } else if is_directory && self.nodes[new_parent].lower.is_some() {
            self.mark(inode, OPAQUE, b"y")?;
        }
        self.with_whiteout(old_parent, old_name, |this, whiteout| {
            replaced.map_or(Ok(()), |replaced| this.drop_whiteouts(replaced))?;
            this.disk.rename((from, old_name), (to, new_name), whiteout)
        })?;
        replaced.inspect(|replaced| self.nodes.detach(*replaced));
        self.nodes.detach(id);
        self.nodes.attach(id, new_parent, new_name);
        self.disk.set_metadata(from, Metadata::touch)?;
        self.disk.set_metadata(to, Metadata::touch)?;
        self.note_change(inode)
    }

    pub(crate) fn set_attributes(&mut self, id: NodeId, new: Attributes) -> Result<()> {
        let inode = match new.size {
            Some(size) => self.writable(id, size)?,
            None => self.upper(id)?,
        };
        new.size.map_or(Ok(()), |size| self.disk.set_size(inode, size))?;
        self.disk.set_metadata(inode, |it| {
            it.changed = Time::now();
            it.mode = new.permissions.map_or(it.mode, |bits| it.mode & !0o7777 | bits & 0o7777);
            it.uid = new.uid.unwrap_or(it.uid);
            it.gid = new.gid.unwrap_or(it.gid);
            it.accessed = new.accessed.unwrap_or(it.accessed);
            it.modified = new.modified.or(new.size.map(|_| it.changed)).unwrap_or(it.modified);
        })
    }

    /// Puts a regular file on the disk, with its first `kept` bytes.
    pub(crate) fn writable(&mut self, id: NodeId, kept: u64) -> Result<u32> {
        match self.metadata(id)?.kind() {
            FileType::RegularFile => self.copy_up(id, kept),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::INVAL),
        }
    }

    /// Returns how much of `data` there was room for, unless that is nothing.
    pub(crate) fn write(&mut self, id: NodeId, offset: u64, data: &[u8]) -> Result<usize> {
        let inode = self.writable(id, u64::MAX)?;
        let written = self.disk.write(inode, offset, data)?;
        self.disk.set_metadata(inode, Metadata::touch).map(|()| written)
    }

    pub(crate) fn allocate(&mut self, id: NodeId, offset: u64, length: u64) -> Result<()> {
        let inode = self.writable(id, u64::MAX)?;
        self.disk.allocate(inode, offset, length)?;
        self.disk.set_metadata(inode, Metadata::touch)
    }

    /// Sets an extended attribute, or with no `value` removes it.
    pub(crate) fn set_xattr(
        &mut self,
        id: NodeId,
        name: &[u8],
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        match self.xattrs(id)?.contains_key(name) {
            _ if !is_visible(name) || name.contains(&0) => return Err(Errno::OPNOTSUPP),
            _ if matches!(name, b"user." | b"security.") => return Err(Errno::INVAL),
            true if flags.contains(XattrFlags::CREATE) => return Err(Errno::EXIST),
            false if flags.contains(XattrFlags::REPLACE) || value.is_none() => {
                return Err(Errno::NODATA);
            }
            _ => {}
        }
        value.map_or(Ok(()), |_| self.disk.check_room())?;
        let inode = self.upper(id)?;
        let mut xattrs = self.disk.xattrs(inode)?;
        match value {
            Some(value) => xattrs.insert(name.into(), value.into()),
            None => xattrs.remove(name),
        };
        self.disk.set_xattrs(inode, &xattrs)?;
        self.note_change(inode)
    }
}
