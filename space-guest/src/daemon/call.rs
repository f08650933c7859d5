//! The daemon's end of one call.

use std::io;

use space_protocol::{
    channel::Stream,
    message::{Failure, Reply, Request},
    packet::{self, Lane, Packet},
};
use tokio::io::AsyncReadExt;

use crate::Result;

/// After the request, the stream gives the host's data as it is.
pub(crate) struct Call(pub(crate) Stream);

impl Call {
    pub(crate) async fn request(&mut self) -> Result<Request> {
        match packet::receive(&mut self.0).await? {
            Packet::Message(request) => Ok(request),
            Packet::Data(..) => Err(Failure::new(libc::EPROTO, "data came before a request")),
        }
    }

    /// Waits until nobody listens any more, on a call that takes no data.
    pub(crate) async fn hung_up(&mut self) -> io::Error {
        self.0.read_u8().await.err().unwrap_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub(crate) async fn reply(&mut self, reply: Reply) -> io::Result<()> {
        packet::send(&mut self.0, &reply).await
    }

    pub(crate) async fn send(&mut self, lane: Lane, data: &[u8]) -> io::Result<()> {
        packet::send_data(&mut self.0, lane, data).await
    }

    /// Sends the last reply, if anyone is left to hear it.
    pub(crate) async fn conclude(mut self, outcome: Result<Reply>) {
        let _ = self.reply(outcome.unwrap_or_else(Reply::Failed)).await;
    }
}

/// Whether a call's stream failed because the host dropped it, and not because the whole session
/// ended, as it does in a fork.
pub(crate) fn is_dropped_by_host(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe)
}
