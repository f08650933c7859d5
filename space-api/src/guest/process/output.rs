use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use space_core::{Error, ErrorKind, Result};
use space_protocol::{
    message::{Offsets, Reply, Request},
    packet::{Lane, Packet},
};
use tokio::io::{AsyncRead, ReadBuf};

use super::ProcessId;
use crate::guest::call::{Call, Guest, Replies, unexpected_reply};

/// One output of a process, as `AsyncRead` or as a `Stream` of chunks.
///
/// A process waits for the reader that it was spawned with and for its fastest reader, as it would
/// on a pipe. With no reader it runs on. The guest keeps the latest 1 MiB, unless the output is
/// [spooled](crate::guest::Command::spool), so another reader can fall behind. It then gets one
/// [`ErrorKind::Lagged`] for each gap, and can read on.
///
/// The output ends when the process does, even if a background job still has it open.
pub struct ChildOutput {
    guest: Guest,
    id: ProcessId,
    lane: Lane,
    offset: u64,
    missed: u64,
    lossless: bool,
    unread: Bytes,
    packets: Option<Replies<Packet<Reply>>>,
}

impl ChildOutput {
    pub(super) fn new(guest: Guest, id: ProcessId, lane: Lane) -> Self {
        Self {
            guest,
            id,
            lane,
            offset: 0,
            missed: 0,
            lossless: false,
            unread: Bytes::new(),
            packets: None,
        }
    }

    /// How many bytes the process had written before the next one to be read.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Goes on from `offset`, such as the one that another reader had come to.
    pub fn seek(&mut self, offset: u64) {
        self.offset = offset;
        self.release_stream();
    }

    /// How many bytes were skipped because the guest no longer had them.
    pub fn missed(&self) -> u64 {
        self.missed
    }

    /// Closes the pipe for every reader. The process's next write fails, as in `process | head`.
    pub async fn close(self) -> Result<()> {
        self.guest.wake().await?.ask(&Request::CloseOutput { id: self.id.0, lane: self.lane }).await
    }

    /// Closes the output stream, which ends backpressure on the process. The next read reopens it.
    pub(super) fn release_stream(&mut self) {
        (self.unread, self.packets) = (Bytes::new(), None);
    }

    /// Asks for the output now, so that none of it is lost before the first read.
    pub(super) async fn hold(&mut self) -> Result<()> {
        self.lossless = true;
        let call = self.guest.call(&self.request()).await?;
        self.packets = Some(packets(std::future::ready(Ok(call))));
        Ok(())
    }

    fn request(&self) -> Request {
        let at = |lane| (self.lane == lane).then_some(self.offset);
        Request::Follow {
            id: self.id.0,
            from: Offsets { stdout: at(Lane::Main), stderr: at(Lane::Stderr) },
            lossless: self.lossless,
        }
    }

    /// Leaves `unread` empty only at the end.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while self.unread.is_empty() {
            let guest = &self.guest;
            let request = self.request();
            let packets = self.packets.get_or_insert_with(|| {
                let guest = guest.clone();
                packets(async move { guest.call(&request).await })
            });
            match ready!(packets.poll_next_unpin(cx)) {
                Some(Ok(Packet::Message(Reply::Ready))) => {}
                Some(Ok(Packet::Data(_, data))) => self.unread = data,
                Some(Ok(Packet::Message(Reply::Gap { bytes, .. }))) => {
                    self.offset = self.offset.saturating_add(bytes);
                    self.missed = self.missed.saturating_add(bytes);
                    let message =
                        format!("{bytes} bytes of output were overwritten before they were read");
                    return Poll::Ready(Err(Error::new(ErrorKind::Lagged, message)));
                }
                Some(Ok(Packet::Message(Reply::Ended(_)))) | None => {
                    self.packets = Some(Box::pin(stream::empty()));
                    break;
                }
                Some(failed) => {
                    self.packets = None;
                    return Poll::Ready(failed.and(Err(unexpected_reply())));
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn consume(&mut self, most: usize) -> Bytes {
        let data = self.unread.split_to(self.unread.len().min(most));
        self.offset = self.offset.saturating_add(data.len() as u64);
        data
    }
}

fn packets(
    call: impl Future<Output = Result<Call>> + Send + Sync + 'static,
) -> Replies<Packet<Reply>> {
    let next = |mut call: Call| async { Ok(Some((call.next().await?, call))) };
    let packets = async move { call.await.map(|call| stream::try_unfold(call, next)) };
    Box::pin(futures::TryFutureExt::try_flatten_stream(packets))
}

impl AsyncRead for ChildOutput {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_fill(cx))?;
        buf.put_slice(&self.consume(buf.remaining()));
        Poll::Ready(Ok(()))
    }
}

impl Stream for ChildOutput {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        ready!(self.poll_fill(cx))?;
        Poll::Ready(Some(self.consume(usize::MAX)).filter(|data| !data.is_empty()).map(Ok))
    }
}

impl fmt::Debug for ChildOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChildOutput").field("offset", &self.offset).finish_non_exhaustive()
    }
}
