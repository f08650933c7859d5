//! The sandbox's root: the disk's directory `upper` laid over the image.
//!
//! It has whiteouts, opaque directories and redirects as the overlay filesystem of Linux has them. So the
//! same disk shows the same files in a VM.
//!
//! A call that returns a [`NodeId`] has the caller hold that, until [`Overlay::release`].

mod changes;
mod copy_up;
mod nodes;
mod private;

use std::collections::BTreeMap;

use rustix::{fs::FileType, io::Errno};

use self::nodes::{Lower, Node, Nodes};
pub(crate) use self::{
    changes::Attributes,
    nodes::{Identity, NodeId},
};
use crate::{
    erofs::Image,
    ext4::{self, Filesystem},
    metadata::{Metadata, Name, Result, Xattrs},
};

/// On a directory, this hides the image's directory of the same name.
const OPAQUE: &[u8] = b"trusted.overlay.opaque";
/// On a directory that was renamed, this has the path or the name of its part in the image.
const REDIRECT: &[u8] = b"trusted.overlay.redirect";
const MAX_NAME: usize = 255;

pub(crate) struct Entry {
    pub(crate) name: Name,
    pub(crate) kind: FileType,
    pub(crate) identity: Identity,
}

pub(crate) struct Overlay {
    image: Image,
    pub(crate) disk: Filesystem,
    nodes: Nodes,
    pub(crate) root: NodeId,
    /// The daemon's own directory.
    private: NodeId,
}

fn check_name(name: &[u8]) -> Result<()> {
    match name {
        _ if name.len() > MAX_NAME => Err(Errno::NAMETOOLONG),
        b"" | b"." | b".." => Err(Errno::INVAL),
        _ if name.contains(&b'/') || name.contains(&0) => Err(Errno::INVAL),
        _ => Ok(()),
    }
}

/// The directory `name` of the disk itself, which is made if it is missing.
fn disk_directory(disk: &mut Filesystem, parent: u32, name: &[u8]) -> Result<u32> {
    if let Some(found) = disk.lookup(parent, name)? {
        disk.hold(found.inode);
        return Ok(found.inode);
    }
    let made = disk.create(&Metadata::new(FileType::Directory, 0o755, 0, 0))?;
    disk.link(parent, name, made).map(|()| made)
}

impl Overlay {
    pub(crate) fn open(image: Image, mut disk: Filesystem) -> Result<Self> {
        let upper = disk_directory(&mut disk, ext4::ROOT, b"upper")?;
        let private = private::directory(&mut disk)?;
        let mut nodes = Nodes::default();
        let lower = Lower { inode: image.root()?, path: Vec::new() };
        let root = nodes.add(Node::new(Some(upper), Some(lower)));
        let private = nodes.add(Node::new(Some(private), None));
        Ok(Self { image, disk, nodes, root, private })
    }

    pub(crate) fn hold(&mut self, id: NodeId) {
        self.nodes.hold(id);
    }

    pub(crate) fn release(&mut self, id: NodeId) -> Result<()> {
        let unused = self.nodes.release(id);
        unused.iter().filter_map(|node| node.upper).try_for_each(|inode| self.disk.release(inode))
    }

    /// Runs `work` on a node that the caller holds, and releases that.
    fn consume<T>(&mut self, id: NodeId, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(self);
        self.release(id).and(outcome)
    }

    pub(crate) fn identity(&self, id: NodeId) -> Identity {
        self.nodes[id].identity
    }

    /// A directory of both layers has a link count of 0, which gVisor takes for unknown.
    pub(crate) fn metadata(&self, id: NodeId) -> Result<Metadata> {
        let Node { upper, lower, .. } = &self.nodes[id];
        let metadata = match (upper, lower) {
            (Some(upper), _) => self.disk.metadata(*upper)?,
            (None, lower) => lower.as_ref().ok_or(Errno::NOENT)?.inode.metadata,
        };
        let is_union = lower.is_some() && metadata.is_directory();
        Ok(if is_union { Metadata { links: 0, ..metadata } } else { metadata })
    }

    fn is_directory(&self, id: NodeId) -> Result<bool> {
        Ok(self.metadata(id)?.is_directory())
    }

    /// Whether its `fsync` needs a commit. That of the private directory stands for all files, as gVisor's
    /// `sync` is an `fsync` of each file that it has open, and the daemon keeps that one open.
    pub(crate) fn needs_commit(&self, id: NodeId) -> bool {
        let has_changed = self.nodes[id].upper.is_some_and(|inode| self.disk.has_changed(inode));
        has_changed || id == self.private && self.disk.has_changes()
    }

    fn is_whiteout(&self, entry: ext4::Entry) -> Result<bool> {
        Ok(entry.kind == FileType::CharacterDevice && self.disk.metadata(entry.inode)?.device == 0)
    }

    pub(crate) fn lookup(&mut self, parent: NodeId, name: &[u8]) -> Result<Option<NodeId>> {
        check_name(name)?;
        let is_private = parent == self.root && name == space_gofer::PRIVATE.as_bytes();
        if let Some(known) = is_private.then_some(self.private).or(self.nodes.find(parent, name)) {
            self.hold(known);
            return Ok(Some(known));
        }
        if !self.is_directory(parent)? {
            return Err(Errno::NOTDIR);
        }
        let Some(node) = self.resolve(parent, name)? else { return Ok(None) };
        node.upper.inspect(|inode| self.disk.hold(*inode));
        let id = self.nodes.add(node);
        self.nodes.attach(id, parent, name);
        Ok(Some(id))
    }

    fn resolve(&mut self, parent: NodeId, name: &[u8]) -> Result<Option<Node>> {
        let upper = self.nodes[parent].upper.map(|directory| self.disk.lookup(directory, name));
        let Some(entry) = upper.transpose()?.flatten() else {
            return Ok(self.in_lower(parent, name)?.map(|lower| Node::new(None, Some(lower))));
        };
        if self.is_whiteout(entry)? {
            return Ok(None);
        }
        let mut lower = None;
        if entry.kind == FileType::Directory {
            let xattrs = self.disk.xattrs(entry.inode)?;
            lower = match xattrs.get(REDIRECT).map_or(name, Vec::as_slice) {
                _ if xattrs.get(OPAQUE).is_some_and(|value| value == b"y") => None,
                [b'/', path @ ..] => self.at_lower_path(path)?,
                name => self.in_lower(parent, name)?,
            };
        }
        let lower = lower.filter(|lower| lower.inode.metadata.is_directory());
        Ok(Some(Node::new(Some(entry.inode), lower)))
    }

    /// What the image has as `name` in its part of `parent`.
    fn in_lower(&self, parent: NodeId, name: &[u8]) -> Result<Option<Lower>> {
        self.nodes[parent].lower.as_ref().map_or(Ok(None), |parent| self.below(parent, name))
    }

    fn at_lower_path(&self, path: &[u8]) -> Result<Option<Lower>> {
        let root = self.nodes[self.root].lower.clone();
        path.split(|byte| *byte == b'/')
            .try_fold(root, |parent, name| parent.map_or(Ok(None), |it| self.below(&it, name)))
    }

    fn below(&self, parent: &Lower, name: &[u8]) -> Result<Option<Lower>> {
        if !parent.inode.metadata.is_directory() {
            return Ok(None);
        }
        Ok(self.image.lookup(&parent.inode, name)?.map(|inode| {
            let path =
                inode.metadata.is_directory().then(|| [&parent.path, &b"/"[..], name].concat());
            Lower { inode, path: path.unwrap_or_default() }
        }))
    }

    /// The entries of a directory, by name, without `.` and `..`.
    pub(crate) fn list(&mut self, id: NodeId) -> Result<Vec<Entry>> {
        if !self.is_directory(id)? {
            return Err(Errno::NOTDIR);
        }
        let mut all = BTreeMap::new();
        if let Some(lower) = &self.nodes[id].lower {
            let entries = self.image.list(&lower.inode)?.into_iter();
            all.extend(entries.map(|it| (it.name, (it.kind, Identity::Lower(it.inode)))));
        }
        let upper = self.nodes[id].upper.map(|directory| self.disk.list(directory));
        for (name, entry) in upper.transpose()?.unwrap_or_default() {
            if self.is_whiteout(entry)? {
                all.remove(&name);
                continue;
            }
            let identity = match self.nodes.find(id, &name) {
                Some(known) => Some(self.identity(known)),
                None if entry.kind == FileType::Directory => {
                    self.resolve(id, &name)?.map(|node| node.identity)
                }
                None => None,
            };
            all.insert(name, (entry.kind, identity.unwrap_or(Identity::Upper(entry.inode))));
        }
        Ok(all.into_iter().map(|(name, (kind, identity))| Entry { name, kind, identity }).collect())
    }

    /// Fills `buffer` as far as a regular file goes, and returns how far that is.
    pub(crate) fn read(&mut self, id: NodeId, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        match (self.nodes[id].upper, &self.nodes[id].lower) {
            (Some(upper), _) => self.disk.read(upper, offset, buffer),
            (None, lower) => {
                self.image.read(&lower.as_ref().ok_or(Errno::NOENT)?.inode, offset, buffer)
            }
        }
    }

    pub(crate) fn link_target(&mut self, id: NodeId) -> Result<Vec<u8>> {
        if self.metadata(id)?.kind() != FileType::Symlink {
            return Err(Errno::INVAL);
        }
        if let Some(upper) = self.nodes[id].upper {
            return self.disk.link_target(upper);
        }
        let mut target = vec![0; ext4::BLOCK];
        let length = self.read(id, 0, &mut target)?;
        target.truncate(length);
        Ok(target)
    }

    /// Those of its extended attributes that are not the overlay's own.
    pub(crate) fn xattrs(&self, id: NodeId) -> Result<Xattrs> {
        let mut xattrs = match (self.nodes[id].upper, &self.nodes[id].lower) {
            (Some(upper), _) => self.disk.xattrs(upper)?,
            (None, lower) => self.image.xattrs(&lower.as_ref().ok_or(Errno::NOENT)?.inode)?,
        };
        xattrs.retain(|name, _| is_visible(name));
        Ok(xattrs)
    }
}

/// gVisor lets no program read the others, so listing them would only make copies fail.
fn is_visible(xattr: &[u8]) -> bool {
    xattr.starts_with(b"user.") || xattr.starts_with(b"security.")
}
