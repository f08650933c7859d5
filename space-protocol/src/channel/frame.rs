//! A frame is `kind: u8, stream: u32, length: u32, payload, tag: u64`, little-endian.
//!
//! The tag is the session's secret and comes last. A serial port has no connections, so after a
//! restore the rest of a half-received frame is whatever the new host sends. The tag exposes that
//! before the payload is used, and costs less than a checksum on an emulated processor.

use bytes::{Buf, BufMut, Bytes, BytesMut};

const HEADER: usize = 9;
const TRAILER: usize = 8;
pub(super) const MAX_PAYLOAD: usize = 64 << 10;
pub(super) const MAX_FRAME: usize = HEADER + MAX_PAYLOAD + TRAILER;
/// From this size on, copying a payload costs more than giving it a buffer of its own.
pub(super) const LARGE_PAYLOAD: usize = MAX_PAYLOAD / 2;
const DATA: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Open(u32),
    Data(u32, &'a [u8]),
    /// The sender writes no more to this stream.
    Finish(u32),
    /// The sender has forgotten this stream.
    Close(u32),
    /// The receiver may send this many more bytes on this stream.
    Credit(u32, u32),
    /// The sender has received this many bytes of frames.
    Ack(u64),
    /// Asks for an `Ack`.
    Ping,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Parsed<'a> {
    Frame(Frame<'a>, usize),
    /// Zero bytes between frames mean nothing.
    Filler(usize),
    Incomplete,
    Garbage,
}

impl<'a> Frame<'a> {
    pub(super) fn encode(self, tag: u64, out: &mut BytesMut) {
        let mut put = |kind: u8, stream: u32, payload: &[u8]| {
            out.reserve(HEADER + payload.len() + TRAILER);
            out.put_u8(kind);
            out.put_u32_le(stream);
            out.put_uint_le(payload.len() as u64, 4);
            out.put_slice(payload);
            out.put_u64_le(tag);
        };
        match self {
            Self::Open(stream) => put(1, stream, &[]),
            Self::Data(stream, data) => put(DATA, stream, data),
            Self::Finish(stream) => put(3, stream, &[]),
            Self::Close(stream) => put(4, stream, &[]),
            Self::Credit(stream, bytes) => put(5, stream, &bytes.to_le_bytes()),
            Self::Ack(received) => put(6, 0, &received.to_le_bytes()),
            Self::Ping => put(7, 0, &[]),
        }
    }

    pub(super) fn parse(input: &'a [u8], tag: u64) -> Parsed<'a> {
        match input.first() {
            Some(0) => return Parsed::Filler(input.iter().take_while(|byte| **byte == 0).count()),
            Some(8..) => return Parsed::Garbage,
            _ if input.len() < HEADER => return Parsed::Incomplete,
            _ => {}
        }
        let mut rest = input;
        let kind = rest.get_u8();
        let stream = rest.get_u32_le();
        let length = rest.get_u32_le() as usize;
        if length > MAX_PAYLOAD {
            return Parsed::Garbage;
        }
        if rest.len() < length + TRAILER {
            return Parsed::Incomplete;
        }
        let (mut payload, mut trailer) = rest.split_at(length);
        let frame = match (kind, length) {
            _ if trailer.get_u64_le() != tag => return Parsed::Garbage,
            (1, 0) => Self::Open(stream),
            (DATA, _) => Self::Data(stream, payload),
            (3, 0) => Self::Finish(stream),
            (4, 0) => Self::Close(stream),
            (5, 4) => Self::Credit(stream, payload.get_u32_le()),
            (6, 8) => Self::Ack(payload.get_u64_le()),
            (7, 0) => Self::Ping,
            _ => return Parsed::Garbage,
        };
        Parsed::Frame(frame, HEADER + length + TRAILER)
    }
}

/// Data for one frame, in a buffer that has room for the rest of that frame. So it is
/// [sent](super::Stream::send) without a copy.
#[derive(Debug)]
pub struct Payload(BytesMut);

impl Default for Payload {
    fn default() -> Self {
        let mut buffer = BytesMut::with_capacity(Self::MAX_FRAME);
        buffer.put_bytes(0, HEADER);
        Self(buffer)
    }
}

impl Payload {
    /// A guest's serial port takes 32 KiB at a time, and its vsock 64.
    const MAX_FRAME: usize = 64 << 10;

    /// Where to add to it.
    pub fn room(&mut self) -> impl BufMut {
        let left = Self::MAX_FRAME - TRAILER - self.0.len();
        (&mut self.0).limit(left)
    }

    /// What it has so far.
    pub fn data(&mut self) -> &mut [u8] {
        &mut self.0[HEADER..]
    }

    pub(super) fn encode(mut self, stream: u32, tag: u64) -> Bytes {
        let length = self.data().len() as u64;
        let mut header = &mut self.0[..HEADER];
        header.put_u8(DATA);
        header.put_u32_le(stream);
        header.put_uint_le(length, 4);
        self.0.put_u64_le(tag);
        self.0.freeze()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_frozen() {
        let frozen = [
            (Frame::Open(1), "010100000000000000"),
            (Frame::Data(3, b"hi"), "0203000000020000006869"),
            (Frame::Finish(1), "030100000000000000"),
            (Frame::Close(1), "040100000000000000"),
            (Frame::Credit(1, 258), "05010000000400000002010000"),
            (Frame::Ack(258), "0600000000080000000201000000000000"),
            (Frame::Ping, "070000000000000000"),
        ];
        let tag = 0x0807_0605_0403_0201;
        for (frame, expected) in frozen {
            let mut out = BytesMut::new();
            frame.encode(tag, &mut out);
            assert_eq!(hex::encode(&out), format!("{expected}0102030405060708"));
            assert_eq!(Frame::parse(&out, tag), Parsed::Frame(frame, out.len()));
            assert_eq!(Frame::parse(&out[..out.len() - 1], tag), Parsed::Incomplete);
            assert_eq!(Frame::parse(&out, tag + 1), Parsed::Garbage);
        }
    }
}
