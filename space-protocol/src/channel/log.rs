//! The frames that the peer has not acknowledged, which another link may have to send again.

use std::collections::VecDeque;

use bytes::{Buf, Bytes, BytesMut};

use super::{
    frame::{Frame, LARGE_PAYLOAD, MAX_FRAME},
    link::LinkError,
};

/// Offsets count from the start of the session.
#[derive(Debug, Default)]
pub(super) struct Log {
    /// Handed to a link, this one or an earlier one.
    pub(super) sent: VecDeque<Bytes>,
    /// To be handed to the link, for the first time or again, before `fresh`.
    queued: VecDeque<Bytes>,
    fresh: BytesMut,
    start: u64,
    end: u64,
}

impl Log {
    pub(super) fn len(&self) -> u64 {
        self.end - self.start
    }

    pub(super) fn push(&mut self, frame: Frame<'_>, tag: u64) {
        let is_large = matches!(frame, Frame::Data(_, data) if data.len() >= LARGE_PAYLOAD);
        // A buffer that grew would be copied each time.
        if is_large && self.fresh.capacity() - self.fresh.len() < MAX_FRAME {
            self.queue_fresh();
            self.fresh = BytesMut::with_capacity(4 * MAX_FRAME);
        }
        let before = self.fresh.len();
        frame.encode(tag, &mut self.fresh);
        self.end += (self.fresh.len() - before) as u64;
    }

    pub(super) fn push_encoded(&mut self, frame: Bytes) {
        self.queue_fresh();
        self.end += frame.len() as u64;
        self.queued.push_back(frame);
    }

    fn queue_fresh(&mut self) {
        if !self.fresh.is_empty() {
            self.queued.push_back(self.fresh.split().freeze());
        }
    }

    /// The next bytes for the link to write.
    pub(super) fn next(&mut self) -> Option<Bytes> {
        if self.queued.is_empty() {
            self.queue_fresh();
        }
        self.queued.pop_front().inspect(|chunk| self.sent.push_back(chunk.clone()))
    }

    /// Prepares for a new link, to a peer that has received `offset` bytes.
    pub(super) fn rewind(&mut self, offset: u64) -> Result<(), LinkError> {
        if offset < self.start {
            return Err(LinkError::Violation("it lost what it had acknowledged"));
        }
        self.sent.append(&mut self.queued);
        self.acknowledge(offset)?;
        self.queued = std::mem::take(&mut self.sent);
        Ok(())
    }

    pub(super) fn acknowledge(&mut self, offset: u64) -> Result<(), LinkError> {
        while self.start < offset {
            let chunk = self.sent.front_mut();
            let chunk = chunk.ok_or(LinkError::Violation("it acknowledged what was never sent"))?;
            let count = chunk.len().min(usize::try_from(offset - self.start).unwrap_or(usize::MAX));
            chunk.advance(count);
            self.start += count as u64;
            if chunk.is_empty() {
                self.sent.pop_front();
            }
        }
        Ok(())
    }
}
