//! Many reliable byte streams over one pipe that may break.
//!
//! A [`Channel`] is a session: its streams, and a log of the frames that the peer has not
//! acknowledged. A [`Link`] carries the session over one transport. When the transport breaks, the
//! host greets the guest on another, each says how much it has received, and both go on from
//! there, so streams notice nothing. A greeting for another session ends the guest's old one.

mod frame;
mod greeting;
mod link;
mod log;
mod session;
mod stream;
mod unread;

use std::{
    sync::{Arc, Mutex, PoisonError},
    task::Waker,
};

pub use frame::Payload;
pub use link::{Link, LinkError, Listener};
use session::Session;
pub use stream::Stream;

/// The version of the wire protocol.
pub const VERSION: u32 = 1;

/// The daemon answers [`Request::FreeRanges`](crate::message::Request::FreeRanges).
pub const FREE_RANGES: u64 = 1;

/// The optional features of this daemon, one bit each. That of the first release has none.
pub const CAPABILITIES: u64 = FREE_RANGES;

/// How many streams may be open at once.
pub const MAX_STREAMS: usize = 4096;

/// Why a channel's streams ended. It is the payload of their I/O errors.
pub type Reason = Arc<dyn std::error::Error + Send + Sync>;

/// One end of a session. Clones share it.
#[derive(Clone, Debug)]
pub struct Channel {
    session: Arc<Mutex<Session>>,
    /// For a handle from `lend`, the number of recalls at that time. The next recall invalidates it.
    lease: Option<u64>,
}

impl Channel {
    fn new(session: Session) -> Self {
        Self { session: Arc::new(Mutex::new(session)), lease: None }
    }

    /// Changes the session, and then wakes the tasks that waited for that. One that was woken under the
    /// lock would take a guest's only processor, and spin there.
    fn with<T>(&self, change: impl FnOnce(&mut Session) -> T) -> T {
        let mut session = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = change(&mut session);
        let to_wake = std::mem::take(&mut session.to_wake);
        drop(session);
        to_wake.into_iter().for_each(Waker::wake);
        outcome
    }

    /// Opens a stream. This takes no round trip: writing can start at once.
    pub fn open(&self) -> std::io::Result<Stream> {
        let id = self.with(|session| session.open(self.lease))?;
        Ok(Stream::new(self.clone(), id))
    }

    /// A handle that works until the next [`recall`](Self::recall).
    #[must_use]
    pub fn lend(&self) -> Self {
        Self { lease: Some(self.term()), ..self.clone() }
    }

    /// How many recalls there have been.
    pub fn term(&self) -> u64 {
        self.with(|session| session.term)
    }

    /// Invalidates all handles from [`lend`](Self::lend), and fails their streams with `reason`. The peer
    /// sees those streams closed. Other streams are not affected.
    pub fn recall(&self, reason: Reason) {
        self.with(|session| session.recall(reason));
    }

    /// Lets the guest have this many streams of its own open. At first it may have none.
    pub fn admit(&self, streams: usize) {
        self.with(|session| session.room = streams);
    }

    /// The next stream that the peer opened, or `None` once the session has ended.
    pub async fn accept(&self) -> Option<Stream> {
        let id = std::future::poll_fn(|cx| self.with(|session| session.poll_accept(cx))).await?;
        Some(Stream::new(self.clone(), id))
    }

    /// Ends the session. Streams give what they had received, then fail with `reason`.
    pub fn close(&self, reason: Reason) {
        self.with(|session| session.close(reason));
    }

    /// Whether the session has ended.
    pub fn is_closed(&self) -> bool {
        self.with(|session| session.end(self.lease).is_some())
    }

    /// Whether this end holds a stream that it opened, and that the peer has not dropped.
    pub fn is_in_use(&self) -> bool {
        self.with(|session| session.is_in_use())
    }

    /// How many streams the handles from [`lend`](Self::lend) have opened so far.
    pub fn lent_streams(&self) -> u64 {
        self.with(|session| session.lent_streams)
    }

    /// Fails the streams that are open now. The session lives on.
    pub fn abort_streams(&self, reason: &Reason) {
        self.with(|session| session.abort_streams(reason));
    }

    /// Whether streams are open and the peer has said nothing since the last call.
    /// If so, the peer is asked for a sign of life.
    pub fn probe_silence(&self) -> bool {
        self.with(|session| session.probe_silence())
    }

    /// The optional features that the peer announced.
    pub fn peer_capabilities(&self) -> u64 {
        self.with(|session| session.terms.capabilities)
    }
}
