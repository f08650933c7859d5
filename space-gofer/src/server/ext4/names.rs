//! Links, and the life of an inode: from its creation until it has neither a name nor a user.

use rustix::{fs::FileType, io::Errno};

use super::{Filesystem, directory::Entry, extents::Extents, inode::Inode};
use crate::metadata::{Metadata, Result, Time};

const MAX_LINKS: u16 = 65_000;
/// The link count of a directory with more subdirectories than that.
const UNCOUNTED: u16 = 1;

impl Filesystem {
    /// Makes an inode with no name, and [holds](Self::hold) it.
    pub(crate) fn create(&mut self, metadata: &Metadata) -> Result<u32> {
        self.check_reserve()?;
        let number = self.groups.allocate_inode(&mut self.blocks, metadata.is_directory())?;
        let mut inode = Inode::new(number, metadata);
        if matches!(inode.kind(), FileType::RegularFile | FileType::Directory | FileType::Symlink) {
            Extents::default().write(&mut inode, &mut self.blocks, 0)?;
        }
        self.store(&inode)?;
        self.hold(number);
        self.orphans.insert(number);
        if metadata.is_directory() {
            for name in [&b"."[..], b".."] {
                let own = Entry { inode: number, kind: FileType::Directory };
                self.set_entry(number, name, Some(own))?;
            }
        }
        Ok(number)
    }

    /// Keeps an inode until as many calls of [`release`](Self::release), even if it loses its names.
    pub(crate) fn hold(&mut self, inode: u32) {
        *self.held.entry(inode).or_default() += 1;
    }

    pub(crate) fn release(&mut self, inode: u32) -> Result<()> {
        match self.held.remove(&inode) {
            Some(holders @ 2..) => _ = self.held.insert(inode, holders - 1),
            _ if self.orphans.remove(&inode) => self.destroy(inode)?,
            _ => {}
        }
        Ok(())
    }

    /// Gives an inode a name, in place of any other file of that name. A directory must have none yet.
    pub(crate) fn link(&mut self, directory: u32, name: &[u8], number: u32) -> Result<()> {
        let inode = self.load(number)?;
        let links = match inode.links() {
            _ if inode.is_directory() => 2,
            MAX_LINKS.. => return Err(Errno::MLINK),
            links => links + 1,
        };
        let entry = Entry { inode: number, kind: inode.kind() };
        let replaced = self.set_entry(directory, name, Some(entry))?;
        self.orphans.remove(&number);
        self.update(number, |inode| {
            inode.set_links(links);
            inode.set_deleted(0);
        })?;
        self.enter(directory, entry)?;
        replaced.map_or(Ok(()), |replaced| self.drop_link(directory, replaced))
    }

    /// Removes a name. A directory must be empty.
    pub(crate) fn unlink(&mut self, directory: u32, name: &[u8]) -> Result<()> {
        self.lookup(directory, name)?.ok_or(Errno::NOENT)?;
        let removed = self.set_entry(directory, name, None)?;
        removed.map_or(Ok(()), |removed| self.drop_link(directory, removed))
    }

    /// Moves a name, in place of any file or empty directory that has the new one. If there is a
    /// `successor`, which has no name yet and is no directory, it gets the old name.
    pub(crate) fn rename(
        &mut self,
        (from, old_name): (u32, &[u8]),
        (to, new_name): (u32, &[u8]),
        successor: Option<u32>,
    ) -> Result<()> {
        let entry = self.lookup(from, old_name)?.ok_or(Errno::NOENT)?;
        // Only this step can lack room, as the successor takes that of the old name.
        let replaced = self.set_entry(to, new_name, Some(entry))?;
        self.set_entry(from, old_name, None)?;
        successor.map_or(Ok(()), |successor| self.link(from, old_name, successor))?;
        self.leave(from, entry)?;
        self.enter(to, entry)?;
        replaced.map_or(Ok(()), |replaced| self.drop_link(to, replaced))
    }

    /// Makes `parent` the parent of `entry`, if that is a directory.
    fn enter(&mut self, parent: u32, entry: Entry) -> Result<()> {
        if entry.kind != FileType::Directory {
            return Ok(());
        }
        self.set_entry(entry.inode, b"..", Some(Entry { inode: parent, ..entry }))?;
        self.update(parent, |parent| match parent.links() {
            UNCOUNTED | MAX_LINKS.. => parent.set_links(UNCOUNTED),
            links => parent.set_links(links + 1),
        })
    }

    fn leave(&mut self, parent: u32, entry: Entry) -> Result<()> {
        self.update(parent, |parent| {
            if entry.kind == FileType::Directory && parent.links() > 2 {
                parent.set_links(parent.links() - 1);
            }
        })
    }

    fn drop_link(&mut self, parent: u32, entry: Entry) -> Result<()> {
        self.leave(parent, entry)?;
        let mut inode = self.load(entry.inode)?;
        inode.set_links(if inode.is_directory() { 0 } else { inode.links().saturating_sub(1) });
        inode.set_metadata(&Metadata { changed: Time::now(), ..inode.metadata() });
        self.store(&inode)?;
        match inode.links() {
            0 if self.held.contains_key(&entry.inode) => _ = self.orphans.insert(entry.inode),
            0 => self.destroy(entry.inode)?,
            _ => {}
        }
        Ok(())
    }

    /// Frees an inode that has no link, and its blocks.
    pub(super) fn destroy(&mut self, number: u32) -> Result<()> {
        self.free_from(number, 0)?;
        self.changed_trees.remove(&number);
        self.trees.remove(&number);
        self.directories.remove(&number);
        let mut inode = self.load(number)?;
        self.drop_xattr_block(&mut inode)?;
        self.groups.free_inode(&mut self.blocks, number, inode.is_directory())?;
        let mut freed = Inode::new(number, &Metadata::default());
        freed.set_deleted(Time::now().seconds.cast_unsigned() as u32);
        self.store(&freed)
    }
}
