//! The encoding of messages: little-endian numbers, and strings and lists with a 16-bit length first.

use bytes::{Buf, BufMut};
use rustix::{fs::StatxFlags, io::Errno};

use crate::{
    metadata::{Metadata, Result, Time},
    overlay::Identity,
};

/// What is left of a request.
pub(super) struct Request<'a>(pub(super) &'a [u8]);

impl<'a> Request<'a> {
    pub(super) fn u16(&mut self) -> Result<u16> {
        self.0.try_get_u16_le().map_err(|_| Errno::INVAL)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.0.try_get_u32_le().map_err(|_| Errno::INVAL)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.0.try_get_u64_le().map_err(|_| Errno::INVAL)
    }

    pub(super) fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(Errno::INVAL)
    }

    pub(super) fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.u16()?;
        self.bytes(length.into())
    }

    pub(super) fn time(&mut self) -> Result<Time> {
        let seconds = self.u64()?.cast_signed();
        let nanoseconds = self.u64()?.try_into().ok().filter(|it| *it < 1_000_000_000);
        Ok(nanoseconds.map_or_else(Time::now, |nanoseconds| Time { seconds, nanoseconds }))
    }
}

pub(super) fn put_length(reply: &mut Vec<u8>, length: usize) -> Result<()> {
    reply.put_u16_le(length.try_into().map_err(|_| Errno::TOOBIG)?);
    Ok(())
}

pub(super) fn put_string(reply: &mut Vec<u8>, string: &[u8]) -> Result<()> {
    put_length(reply, string.len()).map(|()| reply.put_slice(string))
}

/// An inode number, and the minor number of a device.
pub(super) fn numbers_of(identity: Identity) -> (u64, u32) {
    match identity {
        Identity::Lower(inode) => (inode, 1),
        Identity::Upper(inode) => (inode.into(), 2),
    }
}

/// The first 144 bytes of Linux's `statx`.
pub(super) fn put_status(reply: &mut Vec<u8>, metadata: &Metadata, identity: Identity) {
    let (inode, device) = numbers_of(identity);
    reply.put_u32_le(StatxFlags::BASIC_STATS.bits());
    // Programs size their buffers by this, and each read or write is a round trip.
    reply.put_u32_le(64 << 10);
    reply.put_u64_le(0);
    for field in [metadata.links, metadata.uid, metadata.gid, metadata.mode.into()] {
        reply.put_u32_le(field);
    }
    for field in [inode, metadata.size, metadata.size.div_ceil(512), 0] {
        reply.put_u64_le(field);
    }
    for time in [metadata.accessed, Time::default(), metadata.changed, metadata.modified] {
        reply.put_i64_le(time.seconds);
        reply.put_u64_le(time.nanoseconds.into());
    }
    // gVisor shows no numbers for a device on this filesystem.
    reply.put_bytes(0, 12);
    reply.put_u32_le(device);
}
