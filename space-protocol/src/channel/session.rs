//! The state of one end of a channel, with no I/O. The peer is not trusted.

use std::{
    collections::{HashMap, VecDeque},
    io,
    ops::RangeInclusive,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes, BytesMut};

use super::{
    MAX_STREAMS, Reason,
    frame::{Frame, MAX_PAYLOAD, Parsed, Payload},
    link::LinkError,
    log::Log,
    unread::Unread,
};

/// The unread bytes that one stream may hold.
const WINDOW: u32 = 512 << 10;
/// Writers wait while this much is unacknowledged. It bounds a new call's wait behind bulk data.
const LOG_SOFT_LIMIT: u64 = 1 << 20;
/// Control frames never wait, so a peer that provokes them and acknowledges nothing is cut off.
const LOG_HARD_LIMIT: u64 = 4 << 20;
const ACK_INTERVAL: u64 = 256 << 10;
/// A small frame costs the log several times its length, and a server has a log for each client.
const ACK_FRAMES: u32 = 64;

/// What the handshake settled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) id: u64,
    pub(super) tag: u64,
    pub(super) capabilities: u64,
    pub(super) is_host: bool,
}

#[derive(Debug, Default)]
struct StreamState {
    unread: Unread,
    /// Bytes read, for which the peer has not been given credit yet.
    owed: usize,
    credit: usize,
    finished: bool,
    peer_finished: bool,
    peer_closed: bool,
    aborted: Option<Reason>,
    is_lent: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
    watcher: Option<Waker>,
}

impl StreamState {
    fn new() -> Self {
        Self { credit: WINDOW as usize, ..Self::default() }
    }

    fn take_wakers(&mut self) -> impl Iterator<Item = Waker> + use<> {
        [self.reader.take(), self.writer.take(), self.watcher.take()].into_iter().flatten()
    }
}

#[derive(Debug)]
pub(super) struct Session {
    pub(super) terms: Terms,
    pub(super) received: u64,
    acknowledged: u64,
    frames_since_ack: u32,
    probed: u64,
    log: Log,
    link: Option<Waker>,
    /// The tasks to wake once the session is unlocked.
    pub(super) to_wake: Vec<Waker>,
    streams: HashMap<u32, StreamState>,
    next_stream: u32,
    incoming: VecDeque<u32>,
    /// How many more streams the peer may open.
    pub(super) room: usize,
    acceptor: Option<Waker>,
    pub(super) closed: Option<Reason>,
    pub(super) term: u64,
    /// The reason given to the last recall.
    recalled: Option<Reason>,
    pub(super) lent_streams: u64,
}

impl Session {
    pub(super) fn new(terms: Terms) -> Self {
        Self {
            terms,
            received: 0,
            acknowledged: 0,
            frames_since_ack: 0,
            probed: 0,
            log: Log::default(),
            link: None,
            to_wake: Vec::new(),
            streams: HashMap::new(),
            // The host's streams are odd and the guest's even.
            next_stream: u32::from(terms.is_host),
            incoming: VecDeque::new(),
            room: if terms.is_host { 0 } else { usize::MAX },
            acceptor: None,
            closed: None,
            term: 0,
            recalled: None,
            lent_streams: 0,
        }
    }

    fn send(&mut self, frame: Frame<'_>) {
        if self.closed.is_none() {
            self.log.push(frame, self.terms.tag);
            self.to_wake.extend(self.link.take());
        }
    }

    /// Prepares for a new link, to a peer that has received `offset` bytes.
    pub(super) fn rewind(&mut self, offset: u64) -> Result<(), LinkError> {
        if self.closed.is_some() {
            return Err(LinkError::SessionEnded);
        }
        self.log.rewind(offset)?;
        self.wake_writers();
        Ok(())
    }

    fn acknowledge(&mut self, offset: u64) -> Result<(), LinkError> {
        let was_full = self.log.len() >= LOG_SOFT_LIMIT;
        self.log.acknowledge(offset)?;
        if was_full {
            self.wake_writers();
        }
        Ok(())
    }

    fn wake_writers(&mut self) {
        self.to_wake.extend(self.streams.values_mut().filter_map(|stream| stream.writer.take()));
    }

    /// The next bytes for the link to write, or `None` once the session has ended.
    pub(super) fn poll_outgoing(&mut self, cx: &Context<'_>) -> Poll<Option<Bytes>> {
        match self.log.next() {
            None if self.closed.is_none() => wait(&mut self.link, cx),
            chunk => Poll::Ready(chunk),
        }
    }

    /// Consumes the whole frames at the start of `input`. Garbage is left in it.
    pub(super) fn receive(&mut self, input: &mut BytesMut) -> Result<(), LinkError> {
        loop {
            match Frame::parse(input, self.terms.tag) {
                Parsed::Incomplete => return Ok(()),
                Parsed::Garbage => return Err(LinkError::Garbage),
                Parsed::Filler(length) => input.advance(length),
                Parsed::Frame(_, length) => self.receive_frame(&input.split_to(length).freeze())?,
            }
        }
    }

    fn receive_frame(&mut self, encoded: &Bytes) -> Result<(), LinkError> {
        let Parsed::Frame(frame, length) = Frame::parse(encoded, self.terms.tag) else {
            return Err(LinkError::Garbage);
        };
        self.received += length as u64;
        self.apply(frame, encoded)?;
        self.frames_since_ack += 1;
        if frame == Frame::Ping
            || self.received - self.acknowledged >= ACK_INTERVAL
            || self.frames_since_ack >= ACK_FRAMES
        {
            (self.acknowledged, self.frames_since_ack) = (self.received, 0);
            self.send(Frame::Ack(self.received));
        }
        if self.log.len() > LOG_HARD_LIMIT {
            return Err(LinkError::Violation("it acknowledges nothing"));
        }
        Ok(())
    }

    fn apply(&mut self, frame: Frame<'_>, encoded: &Bytes) -> Result<(), LinkError> {
        let id = match frame {
            Frame::Ping => return Ok(()),
            Frame::Ack(offset) => return self.acknowledge(offset),
            Frame::Open(id) => return self.admit(id),
            Frame::Data(id, _) | Frame::Finish(id) | Frame::Close(id) | Frame::Credit(id, _) => id,
        };
        // Frames for a stream that this end has dropped were already on their way.
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.aborted.is_none())
        else {
            return Ok(());
        };
        match frame {
            Frame::Data(_, data) => {
                let held = stream.unread.remaining() + stream.owed + data.len();
                if held > WINDOW as usize || stream.peer_finished {
                    return Err(LinkError::Violation("it sent more than a stream allows"));
                }
                stream.unread.push(encoded, data);
                self.to_wake.extend(stream.reader.take());
                return Ok(());
            }
            Frame::Credit(_, bytes) => stream.credit = stream.credit.saturating_add(bytes as usize),
            Frame::Finish(_) => stream.peer_finished = true,
            _ => stream.peer_closed = true,
        }
        self.to_wake.extend(stream.take_wakers());
        Ok(())
    }

    fn is_own(&self, id: u32) -> bool {
        id % 2 == self.next_stream % 2
    }

    fn admit(&mut self, id: u32) -> Result<(), LinkError> {
        if self.is_own(id) || self.streams.contains_key(&id) {
            return Err(LinkError::Violation("it opened a stream under an id that is taken"));
        }
        if self.room == 0 {
            self.send(Frame::Close(id));
        } else {
            self.room -= 1;
            self.streams.insert(id, StreamState::new());
            self.incoming.push_back(id);
            self.to_wake.extend(self.acceptor.take());
        }
        Ok(())
    }

    /// The reason that a handle with this lease is unusable (recalled or closed), if it is.
    pub(super) fn end(&self, lease: Option<u64>) -> Option<&Reason> {
        let is_recalled = lease.is_some_and(|term| term != self.term);
        self.recalled.as_ref().filter(|_| is_recalled).or(self.closed.as_ref())
    }

    pub(super) fn recall(&mut self, reason: Reason) {
        let mut lent = Vec::new();
        for (id, stream) in self.streams.iter_mut().filter(|(_, stream)| stream.is_lent) {
            stream.is_lent = false;
            stream.aborted.get_or_insert_with(|| reason.clone());
            self.to_wake.extend(stream.take_wakers());
            lent.push(*id);
        }
        lent.into_iter().for_each(|id| self.send(Frame::Close(id)));
        (self.term, self.recalled) = (self.term + 1, Some(reason));
    }

    pub(super) fn open(&mut self, lease: Option<u64>) -> io::Result<u32> {
        if let Some(reason) = self.end(lease) {
            return Err(aborted(reason));
        }
        if self.streams.len() >= MAX_STREAMS {
            let message = format!("the limit of {MAX_STREAMS} open streams is reached");
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
        }
        loop {
            let id = self.next_stream;
            self.next_stream = id.wrapping_add(2);
            if let std::collections::hash_map::Entry::Vacant(entry) = self.streams.entry(id) {
                entry.insert(StreamState { is_lent: lease.is_some(), ..StreamState::new() });
                self.lent_streams += u64::from(lease.is_some());
                self.send(Frame::Open(id));
                return Ok(id);
            }
        }
    }

    pub(super) fn poll_accept(&mut self, cx: &Context<'_>) -> Poll<Option<u32>> {
        match self.incoming.pop_front() {
            _ if self.closed.is_some() => Poll::Ready(None),
            None => wait(&mut self.acceptor, cx),
            id => Poll::Ready(id),
        }
    }

    /// Lets `take` remove some of what has come. `None` is the end of the stream.
    pub(super) fn poll_read<T>(
        &mut self,
        id: u32,
        cx: &Context<'_>,
        take: impl FnOnce(&mut Unread) -> T,
    ) -> Poll<io::Result<Option<T>>> {
        let stream = self.streams.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        if !stream.unread.has_remaining() {
            return match &stream.aborted {
                _ if stream.peer_finished => Poll::Ready(Ok(None)),
                _ if stream.peer_closed => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
                Some(reason) => Poll::Ready(Err(aborted(reason))),
                None => wait(&mut stream.reader, cx),
            };
        }
        let before = stream.unread.remaining();
        let taken = take(&mut stream.unread);
        stream.owed += before - stream.unread.remaining();
        if stream.owed >= WINDOW as usize / 4 {
            let owed = u32::try_from(std::mem::take(&mut stream.owed)).unwrap_or(WINDOW);
            self.send(Frame::Credit(id, owed));
        }
        Poll::Ready(Ok(Some(taken)))
    }

    /// Waits until a stream may send the least of `count` bytes, and uses up its credit for the most that it may.
    pub(super) fn poll_credit(
        &mut self,
        id: u32,
        cx: &Context<'_>,
        count: RangeInclusive<usize>,
    ) -> Poll<io::Result<usize>> {
        let stream = self.streams.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        if let Some(reason) = &stream.aborted {
            return Poll::Ready(Err(aborted(reason)));
        }
        if stream.peer_closed || stream.finished {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if stream.credit < *count.start() || self.log.len() >= LOG_SOFT_LIMIT {
            return wait(&mut stream.writer, cx);
        }
        let count = stream.credit.min(*count.end());
        stream.credit -= count;
        Poll::Ready(Ok(count))
    }

    pub(super) fn poll_write(
        &mut self,
        id: u32,
        cx: &Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(self.poll_credit(id, cx, 1..=data.len().min(MAX_PAYLOAD)))?;
        self.send(Frame::Data(id, &data[..count]));
        Poll::Ready(Ok(count))
    }

    /// Sends a payload for which the stream has just used up credit.
    pub(super) fn send_payload(&mut self, id: u32, payload: Payload) {
        if self.closed.is_none() {
            self.log.push_encoded(payload.encode(id, self.terms.tag));
            self.to_wake.extend(self.link.take());
        }
    }

    pub(super) fn poll_abandoned(&mut self, id: u32, cx: &Context<'_>) -> Poll<()> {
        match self.streams.get_mut(&id) {
            Some(stream) if !stream.peer_closed && stream.aborted.is_none() => {
                wait(&mut stream.watcher, cx)
            }
            _ => Poll::Ready(()),
        }
    }

    pub(super) fn finish(&mut self, id: u32) {
        if self.streams.get_mut(&id).is_some_and(|s| !std::mem::replace(&mut s.finished, true)) {
            self.send(Frame::Finish(id));
        }
    }

    pub(super) fn forget(&mut self, id: u32) {
        let Some(stream) = self.streams.remove(&id) else { return };
        self.room += usize::from(!self.is_own(id));
        if !stream.peer_closed {
            self.send(Frame::Close(id));
        }
    }

    pub(super) fn abort_streams(&mut self, reason: &Reason) {
        for stream in self.streams.values_mut() {
            stream.aborted.get_or_insert_with(|| reason.clone());
            self.to_wake.extend(stream.take_wakers());
        }
    }

    pub(super) fn close(&mut self, reason: Reason) {
        self.abort_streams(&reason);
        self.closed.get_or_insert(reason);
        self.to_wake.extend(self.acceptor.take());
        self.to_wake.extend(self.link.take());
        self.log = Log::default();
    }

    pub(super) fn is_in_use(&self) -> bool {
        let is_open = |stream: &StreamState| stream.aborted.is_none() && !stream.peer_closed;
        self.streams.iter().any(|(id, stream)| self.is_own(*id) && is_open(stream))
    }

    pub(super) fn probe_silence(&mut self) -> bool {
        let silent = std::mem::replace(&mut self.probed, self.received) == self.received
            && self.streams.values().any(|stream| stream.aborted.is_none());
        if silent {
            self.send(Frame::Ping);
        }
        silent
    }
}

fn aborted(reason: &Reason) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, reason.clone())
}

fn wait<T>(slot: &mut Option<Waker>, cx: &Context<'_>) -> Poll<T> {
    *slot = Some(cx.waker().clone());
    Poll::Pending
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Session {
        Session::new(Terms { id: 1, tag: 7, capabilities: 0, is_host: true })
    }

    /// Feeds frames until the session objects, and returns how many it took.
    fn feed<'a>(session: &mut Session, frames: impl IntoIterator<Item = Frame<'a>>) -> usize {
        let mut input = BytesMut::new();
        let refused = frames.into_iter().position(|frame| {
            frame.encode(7, &mut input);
            matches!(session.receive(&mut input), Err(LinkError::Violation(_)))
        });
        refused.expect("the session put up with it")
    }

    #[test]
    fn a_guest_cannot_overrun_a_window() {
        let mut session = host();
        let id = session.open(None).unwrap();
        let flood = std::iter::repeat_n(Frame::Data(id, &[0; 1024]), 10_000);
        assert_eq!(feed(&mut session, flood), 512);
    }

    #[test]
    fn a_guest_cannot_grow_the_log() {
        let mut session = host();
        feed(&mut session, (0..1_000_000).map(|n| Frame::Open(n * 2)));
        assert!(session.streams.is_empty() && session.log.len() < LOG_HARD_LIMIT + 100);
    }

    #[test]
    fn a_guest_cannot_acknowledge_the_future_or_take_our_ids() {
        assert_eq!(feed(&mut host(), [Frame::Ack(1)]), 0);
        assert_eq!(feed(&mut host(), [Frame::Open(1)]), 0);
    }

    #[test]
    fn a_guest_opens_only_as_many_streams_as_are_admitted() {
        let mut session = Session { room: 2, ..host() };
        let mut input = BytesMut::new();
        for round in 0..2 {
            (0..5).for_each(|n| Frame::Open(round * 10 + n * 2).encode(7, &mut input));
            session.receive(&mut input).unwrap();
            assert!(session.streams.len() == 2 && !session.is_in_use());
            session.forget(0);
        }
    }

    #[test]
    fn small_frames_do_not_pile_up_in_the_log() {
        let mut ends = [host(), Session::new(Terms { is_host: false, ..host().terms })];
        let cx = Context::from_waker(Waker::noop());
        for _ in 0..1000 {
            let id = ends[0].open(None).unwrap();
            ends[0].forget(id);
            for (from, to) in [(0, 1), (1, 0)] {
                while let Poll::Ready(Some(data)) = ends[from].poll_outgoing(&cx) {
                    ends[to].receive(&mut data.into()).unwrap();
                }
            }
            assert!(ends[0].log.sent.len() <= ACK_FRAMES as usize);
        }
    }

    #[test]
    fn open_streams_are_limited() {
        let mut session = host();
        let ids: Vec<_> = (0..MAX_STREAMS).map(|_| session.open(None).unwrap()).collect();
        assert_eq!(session.open(None).unwrap_err().kind(), io::ErrorKind::ResourceBusy);
        session.forget(ids[0]);
        session.open(None).unwrap();
    }
}
