//! The daemon's end of one call.

use std::io;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use space_guest::{
    channel::Stream,
    message::{Failure, Reply, Request},
    packet::{Lane, Packet, Packets, packets},
};

use crate::Result;

pub(crate) struct Call(Packets<Stream, Reply, Request>);

impl Call {
    pub(crate) fn new(stream: Stream) -> Self {
        Self(packets(stream))
    }

    async fn next(&mut self) -> io::Result<Packet<Request>> {
        self.0.next().await.unwrap_or_else(|| Err(io::ErrorKind::ConnectionReset.into()))
    }

    pub(crate) async fn request(&mut self) -> Result<Request> {
        match self.next().await? {
            Packet::Message(request) => Ok(request),
            Packet::Data(..) => Err(out_of_place()),
        }
    }

    /// The next piece of the call's data, or `None` at its proper end.
    pub(crate) async fn data(&mut self) -> io::Result<Option<Bytes>> {
        match self.next().await? {
            Packet::Data(_, data) => Ok(Some(data)),
            Packet::Message(Request::End) => Ok(None),
            Packet::Message(_) => Err(io::Error::other(out_of_place())),
        }
    }

    /// Waits until nobody listens any more.
    pub(crate) async fn hung_up(&mut self) -> io::Error {
        loop {
            if let Err(error) = self.next().await {
                return error;
            }
        }
    }

    pub(crate) async fn reply(&mut self, reply: Reply) -> io::Result<()> {
        self.0.send(Packet::Message(reply)).await
    }

    pub(crate) async fn send(&mut self, lane: Lane, data: Bytes) -> io::Result<()> {
        self.0.send(Packet::Data(lane, data)).await
    }

    /// Sends the last reply, if anyone is left to hear it.
    pub(crate) async fn conclude(mut self, outcome: Result<Reply>) {
        let _ = self.reply(outcome.unwrap_or_else(Reply::Failed)).await;
    }
}

/// Whether a call's stream failed because the host dropped it, and not because the whole session
/// ended, as it does in a fork.
pub(crate) fn by_choice(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe)
}

pub(crate) fn out_of_place() -> Failure {
    Failure::new(libc::EPROTO, "a message came out of place")
}
