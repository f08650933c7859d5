//! Answers gVisor's requests from the overlay. gVisor has checked the caller's permissions.

use bytes::BufMut;
use rustix::{
    fs::{AtFlags, FileType, OFlags, StatxFlags, XattrFlags},
    io::Errno,
};

use super::{
    MAX_MESSAGE,
    handles::{Handles, KnownSize},
    wire::{Request, numbers_of, put_length, put_status, put_string},
};
use crate::{
    device::give_up,
    ext4,
    metadata::{Metadata, Result},
    overlay::{Attributes, NodeId, Overlay},
};

pub(super) const CHANNEL: u16 = 2;
pub(super) const SYNC: u16 = 10;
pub(super) const WRITE: u16 = 11;
pub(super) const ALLOCATE: u16 = 18;

const ENTRIES_PER_REPLY: usize = 2048;
/// The result of a walk that has stopped at a name that is missing, or at a link.
const MISSING: u8 = 1;
const AT_LINK: u8 = 2;
const SET_GROUP_ID: u16 = 0o2000;

type Answer = fn(&mut Server, &mut Request<'_>, &mut Vec<u8>) -> Result<()>;

/// Each request's number, its answer, and whether that can change the disk.
const CALLS: [(u16, Answer, bool); 24] = [
    (1, Server::mount, false),
    (3, Server::status, false),
    (4, Server::set_status, true),
    (5, Server::walk, false),
    (7, Server::open, true),
    (8, Server::create_file, true),
    (9, Server::close, true),
    (WRITE, Server::write, true),
    (12, Server::read, false),
    (13, Server::make_directory, true),
    (14, Server::make_node, true),
    (15, Server::make_symlink, true),
    (16, Server::link, true),
    (17, Server::usage, false),
    (ALLOCATE, Server::allocate, true),
    (19, Server::read_link, false),
    (22, Server::unlink, true),
    (23, Server::rename, true),
    (24, Server::list, false),
    (25, Server::get_xattr, false),
    (26, Server::set_xattr, true),
    (27, Server::list_xattrs, false),
    (28, Server::remove_xattr, true),
    // Binding a socket is refused as `make_node` refuses one.
    (29, |_, _, _| Err(Errno::PERM), false),
];

pub(crate) struct Server {
    pub(crate) overlay: Overlay,
    handles: Handles,
    /// Whether a file was removed since gVisor last said which ones it has closed.
    pub(crate) wants_closes: bool,
    /// The names that were last given to removed files. They are held so that they keep their identity.
    named: Vec<NodeId>,
}

impl Server {
    pub(crate) fn new(overlay: Overlay) -> Self {
        Self { overlay, handles: Handles::default(), wants_closes: false, named: Vec::new() }
    }

    /// Appends the reply to `reply`.
    pub(super) fn answer(&mut self, call: u16, request: &[u8], reply: &mut Vec<u8>) -> Result<()> {
        let (_, answer, writes) = CALLS.iter().find(|it| it.0 == call).ok_or(Errno::OPNOTSUPP)?;
        let start = reply.len();
        let mut outcome = answer(self, &mut Request(request), reply);
        if outcome == Err(Errno::NOSPC) && self.overlay.disk.has_freed_blocks() {
            reply.truncate(start);
            let committed = self.overlay.disk.commit();
            outcome = committed.and_then(|()| answer(self, &mut Request(request), reply));
        }
        if *writes && outcome == Err(Errno::IO) || self.overlay.disk.tidy().is_err() {
            give_up("a change has met damage");
        }
        outcome
    }

    /// Whether the request to sync some files needs a commit.
    pub(super) fn needs_commit(&mut self, request: &[u8]) -> bool {
        let mut request = Request(request);
        (0..request.u16().unwrap_or(0))
            .any(|_| self.node(&mut request).is_ok_and(|node| self.overlay.needs_commit(node)))
    }

    fn node(&mut self, request: &mut Request<'_>) -> Result<NodeId> {
        Ok(self.handles.get(request.u64()?)?.node)
    }

    fn file(&mut self, request: &mut Request<'_>) -> Result<(NodeId, KnownSize)> {
        let handle = self.handles.get(request.u64()?)?;
        Ok((handle.node, handle.known_size.clone()))
    }

    /// Replies with a new handle, which takes over the caller's hold on `node`.
    fn put_handle(&mut self, reply: &mut Vec<u8>, node: NodeId, size: KnownSize) -> Result<()> {
        match self.handles.add(node, size) {
            Ok(number) => reply.put_u64_le(number),
            Err(error) => return self.overlay.release(node).and(Err(error)),
        }
        Ok(())
    }

    /// The same, and then the file's status.
    fn put_file(&mut self, reply: &mut Vec<u8>, node: NodeId) -> Result<(FileType, KnownSize)> {
        let known_size = KnownSize::default();
        self.put_handle(reply, node, known_size.clone())?;
        let metadata = self.overlay.metadata(node)?;
        known_size.set(metadata.size);
        put_status(reply, &metadata, self.overlay.identity(node));
        Ok((metadata.kind(), known_size))
    }

    fn mount(&mut self, _: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        self.overlay.hold(self.overlay.root);
        self.put_file(reply, self.overlay.root)?;
        reply.put_u32_le(MAX_MESSAGE);
        put_length(reply, CALLS.len() + 2)?;
        CALLS.iter().map(|it| it.0).chain([CHANNEL, SYNC]).for_each(|call| reply.put_u16_le(call));
        Ok(())
    }

    fn status(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let node = self.node(request)?;
        put_status(reply, &self.overlay.metadata(node)?, self.overlay.identity(node));
        Ok(())
    }

    fn set_status(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let (node, known_size) = self.file(request)?;
        let mask = StatxFlags::from_bits_truncate(request.u32()?);
        let attributes = Attributes {
            permissions: u16::try_from(request.u32()?)
                .ok()
                .filter(|_| mask.contains(StatxFlags::MODE)),
            uid: mask.contains(StatxFlags::UID).then_some(request.u32()?),
            gid: mask.contains(StatxFlags::GID).then_some(request.u32()?),
            size: mask.contains(StatxFlags::SIZE).then_some(request.u64()?),
            accessed: mask.contains(StatxFlags::ATIME).then_some(request.time()?),
            modified: mask.contains(StatxFlags::MTIME).then_some(request.time()?),
        };
        let size = attributes.size;
        self.overlay.set_attributes(node, attributes)?;
        size.inspect(|size| known_size.set(*size));
        // None of them has failed.
        reply.put_u64_le(0);
        Ok(())
    }

    fn walk(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let mut node = self.node(request)?;
        let mut kind = FileType::Directory;
        let mut files = Vec::new();
        let mut count = 0;
        let mut result = 0;
        for _ in 0..request.u16()? {
            let name = request.string()?;
            // gVisor walks on from the last file that it got, and so meets any error again.
            let found = match kind {
                FileType::Directory => self.overlay.lookup(node, name),
                _ => Ok(None),
            };
            let Some(child) = (if count == 0 { found? } else { found.unwrap_or(None) }) else {
                result = if kind == FileType::Symlink { AT_LINK } else { MISSING };
                break;
            };
            kind = self.put_file(&mut files, child)?.0;
            node = child;
            count += 1;
        }
        reply.put_u8(result);
        put_length(reply, count).map(|()| reply.put_slice(&files))
    }

    fn open(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let (node, known_size) = self.file(request)?;
        let flags = OFlags::from_bits_retain(request.u32()?);
        if !matches!(
            self.overlay.metadata(node)?.kind(),
            FileType::RegularFile | FileType::Directory
        ) {
            return Err(Errno::NXIO);
        } else if flags.contains(OFlags::TRUNC) {
            self.overlay
                .set_attributes(node, Attributes { size: Some(0), ..Default::default() })?;
            known_size.set(0);
        } else if flags.intersects(OFlags::ACCMODE) {
            self.overlay.writable(node, u64::MAX)?;
        }
        self.overlay.hold(node);
        self.put_handle(reply, node, known_size)
    }

    /// The start that three requests share: the directory, and the owner and the mode of the new file.
    fn new_file(&mut self, request: &mut Request<'_>) -> Result<(NodeId, u32, u32, u16)> {
        let start = (self.node(request)?, request.u32()?, request.u32()?, request.u16()?);
        request.bytes(6).map(|_| start)
    }

    fn create_file(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let (parent, uid, gid, mode) = self.new_file(request)?;
        let _flags = request.u32()?;
        let metadata = Metadata::new(FileType::RegularFile, mode, uid, gid);
        let node = self.overlay.create(parent, request.string()?, &metadata, b"")?;
        let (_, known_size) = self.put_file(reply, node)?;
        self.overlay.hold(node);
        self.put_handle(reply, node, known_size)
    }

    fn make_directory(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let (parent, uid, gid, mode) = self.new_file(request)?;
        let metadata = Metadata::new(FileType::Directory, mode, uid, gid);
        let node = self.overlay.create(parent, request.string()?, &metadata, b"")?;
        self.put_file(reply, node).map(drop)
    }

    /// When it is refused a pipe or a socket, gVisor keeps one in its own memory, where that works.
    fn make_node(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let (parent, uid, gid, mode) = self.new_file(request)?;
        let _device = request.u64()?;
        if FileType::from_raw_mode(mode.into()) != FileType::RegularFile {
            return Err(Errno::PERM);
        }
        let metadata = Metadata::new(FileType::RegularFile, mode, uid, gid);
        let node = self.overlay.create(parent, request.string()?, &metadata, b"")?;
        self.put_file(reply, node).map(drop)
    }

    fn make_symlink(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let parent = self.node(request)?;
        let (uid, gid) = (request.u32()?, request.u32()?);
        // gVisor applies a directory's set-group-id bit to other files, and forgets it here.
        let directory = self.overlay.metadata(parent)?;
        let gid = if directory.mode & SET_GROUP_ID == 0 { gid } else { directory.gid };
        let metadata = Metadata::new(FileType::Symlink, 0o777, uid, gid);
        let node = self.overlay.create(parent, request.string()?, &metadata, request.string()?)?;
        self.put_file(reply, node).map(drop)
    }

    fn link(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let parent = self.node(request)?;
        let target = self.node(request)?;
        let node = self.overlay.link(parent, request.string()?, target)?;
        self.put_file(reply, node).map(drop)
    }

    fn close(&mut self, request: &mut Request<'_>, _: &mut Vec<u8>) -> Result<()> {
        for _ in 0..request.u16()? {
            if let Some(node) = self.handles.remove(request.u64()?) {
                self.overlay.release(node)?;
            }
        }
        self.wants_closes = false;
        Ok(())
    }

    fn write(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let offset = request.u64()?;
        let (node, known_size) = self.file(request)?;
        let length = request.u32()?;
        let data = request.bytes(length as usize)?;
        known_size
            .check(self.overlay.metadata(node)?.size, offset.saturating_add(length.into()))?;
        let mut written = self.overlay.write(node, offset, data)?;
        if written < data.len() && self.overlay.disk.has_freed_blocks() {
            self.overlay.disk.commit()?;
            written = self.overlay.write(node, offset, data)?;
        }
        known_size.grow_to(offset + written as u64);
        if written < data.len() && self.wants_closes {
            // It is made again once there may be room for the rest.
            return Err(Errno::NOSPC);
        }
        reply.put_u64_le(written as u64);
        Ok(())
    }

    fn read(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let offset = request.u64()?;
        let (node, known_size) = self.file(request)?;
        let wanted = request.u32()?.min(MAX_MESSAGE - 8) as usize;
        // gVisor does not ask past the size that it knows, so one byte more tells the last read.
        let end = offset.saturating_add(wanted as u64 + 1);
        known_size.check(self.overlay.metadata(node)?.size, end)?;
        let data_at = reply.len() + 8;
        reply.resize(data_at + wanted, 0);
        let length = self.overlay.read(node, offset, &mut reply[data_at..])?;
        reply.truncate(data_at + length);
        reply[data_at - 8..data_at].copy_from_slice(&(length as u64).to_le_bytes());
        Ok(())
    }

    fn allocate(&mut self, request: &mut Request<'_>, _: &mut Vec<u8>) -> Result<()> {
        let (node, known_size) = self.file(request)?;
        let (0, offset, length) = (request.u64()?, request.u64()?, request.u64()?) else {
            return Err(Errno::OPNOTSUPP);
        };
        self.overlay.allocate(node, offset, length)?;
        known_size.grow_to(offset.saturating_add(length));
        Ok(())
    }

    fn usage(&mut self, _: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let ext4::Usage { blocks, free_blocks, inodes, free_inodes } = self.overlay.disk.usage();
        reply.put_u64_le(0);
        reply.put_u64_le(ext4::BLOCK as u64);
        for field in [blocks, free_blocks, free_blocks, inodes, free_inodes, 255] {
            reply.put_u64_le(field.into());
        }
        Ok(())
    }

    fn read_link(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let node = self.node(request)?;
        put_string(reply, &self.overlay.link_target(node)?)
    }

    fn unlink(&mut self, request: &mut Request<'_>, _: &mut Vec<u8>) -> Result<()> {
        let parent = self.node(request)?;
        let as_directory = AtFlags::from_bits_retain(request.u32()?).contains(AtFlags::REMOVEDIR);
        self.overlay.remove(parent, request.string()?, as_directory)?;
        self.wants_closes |= !as_directory;
        Ok(())
    }

    fn rename(&mut self, request: &mut Request<'_>, _: &mut Vec<u8>) -> Result<()> {
        let from = self.node(request)?;
        let to = self.node(request)?;
        self.overlay.rename((from, request.string()?), (to, request.string()?))
    }

    fn list(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let handle = self.handles.get(request.u64()?)?;
        let starts_over = request.u32()?.cast_signed() < 0;
        if starts_over {
            handle.unread = self.overlay.list(handle.node)?.into();
        }
        let count = handle.unread.len().min(ENTRIES_PER_REPLY);
        put_length(reply, count)?;
        for entry in handle.unread.drain(..count) {
            let (inode, device) = numbers_of(entry.identity);
            reply.put_u64_le(inode);
            reply.put_u32_le(device);
            reply.put_bytes(0, 12);
            reply.put_u8(u8::try_from(entry.kind.as_raw_mode() >> 12).unwrap_or(0));
            put_string(reply, &entry.name)?;
        }
        if handle.unread.is_empty() {
            handle.unread.shrink_to_fit();
        }
        Ok(())
    }

    fn get_xattr(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let node = self.node(request)?;
        let _room = request.u32()?;
        let name = request.string()?;
        let asks = |it: &str| self.overlay.is_private(node) && name == it.as_bytes();
        if asks(space_gofer::WANTS_CLOSES) && self.wants_closes {
            return put_string(reply, b"");
        } else if asks(space_gofer::NAME_REMOVED_FILES) {
            return put_string(reply, self.name_removed_files()?.as_bytes());
        }
        put_string(reply, self.overlay.xattrs(node)?.get(name).ok_or(Errno::NODATA)?)
    }

    fn name_removed_files(&mut self) -> Result<String> {
        for node in std::mem::take(&mut self.named) {
            self.overlay.release(node)?;
        }
        let (names, nodes): (Vec<_>, _) = self.overlay.name_removed_files()?.into_iter().unzip();
        self.named = nodes;
        Ok(names.join(" "))
    }

    fn set_xattr(&mut self, request: &mut Request<'_>, _: &mut Vec<u8>) -> Result<()> {
        let node = self.node(request)?;
        let flags = XattrFlags::from_bits_retain(request.u32()?);
        self.overlay.set_xattr(node, request.string()?, Some(request.string()?), flags)
    }

    fn remove_xattr(&mut self, request: &mut Request<'_>, _: &mut Vec<u8>) -> Result<()> {
        let node = self.node(request)?;
        self.overlay.set_xattr(node, request.string()?, None, XattrFlags::empty())
    }

    fn list_xattrs(&mut self, request: &mut Request<'_>, reply: &mut Vec<u8>) -> Result<()> {
        let node = self.node(request)?;
        let xattrs = self.overlay.xattrs(node)?;
        put_length(reply, xattrs.len())?;
        xattrs.keys().try_for_each(|name| put_string(reply, name))
    }
}
