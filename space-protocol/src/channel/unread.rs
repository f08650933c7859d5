//! What a stream has received, and its reader has not taken yet.

use std::{collections::VecDeque, io::IoSlice};

use bytes::{Buf, Bytes, BytesMut};

use super::frame::LARGE_PAYLOAD;

/// A large payload stays in the buffer that it was received in. A small one is copied, as a peer could
/// otherwise hold a whole buffer with each byte.
#[derive(Debug, Default)]
pub(super) struct Unread {
    pieces: VecDeque<Bytes>,
    /// What has come after those.
    rest: BytesMut,
    length: usize,
}

impl Unread {
    /// Adds `payload`, which is a part of `frame`.
    pub(super) fn push(&mut self, frame: &Bytes, payload: &[u8]) {
        self.length += payload.len();
        if payload.len() < LARGE_PAYLOAD {
            return self.rest.extend_from_slice(payload);
        }
        if !self.rest.is_empty() {
            self.pieces.push_back(self.rest.split().freeze());
        }
        self.pieces.push_back(frame.slice_ref(payload));
    }
}

impl Buf for Unread {
    fn remaining(&self) -> usize {
        self.length
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&self.rest, |first| first)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let all = self.pieces.iter().map(|piece| &piece[..]).chain([&self.rest[..]]);
        let filled = slices.iter_mut().zip(all.filter(|piece| !piece.is_empty()));
        filled.map(|(slice, piece)| *slice = IoSlice::new(piece)).count()
    }

    fn advance(&mut self, mut count: usize) {
        self.length -= count;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
        }
        match self.pieces.front_mut() {
            Some(first) => first.advance(count),
            None => self.rest.advance(count),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_payload_keeps_its_buffer_and_the_order_stays() {
        let frame = Bytes::from_iter((0..=250).cycle().take(2 * LARGE_PAYLOAD));
        let mut unread = Unread::default();
        unread.push(&frame, &frame[..10]);
        assert!(frame.is_unique());
        unread.push(&frame, &frame[10..10 + LARGE_PAYLOAD]);
        assert!(!frame.is_unique());
        unread.push(&frame, &frame[10 + LARGE_PAYLOAD..]);

        unread.advance(15);
        let mut slices = [IoSlice::new(&[]); 4];
        assert_eq!(unread.chunks_vectored(&mut slices), 2);
        assert!([&*slices[0], &*slices[1]].concat() == frame[15..]);
        assert!(unread.copy_to_bytes(unread.remaining()) == frame[15..]);
    }
}
