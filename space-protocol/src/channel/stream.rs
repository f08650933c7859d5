use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Channel, Payload, unread::Unread};

/// An ordered, reliable byte stream in both directions, with flow control of its own.
///
/// What has been written is delivered even if the stream is dropped. The peer then reads the end
/// of the stream if it was shut down first, and `ConnectionReset` if not. When the whole session
/// ends the error is `ConnectionAborted`, and holds a [`Reason`](super::Reason).
#[derive(Debug)]
pub struct Stream {
    channel: Channel,
    id: u32,
}

impl Stream {
    pub(super) fn new(channel: Channel, id: u32) -> Self {
        Self { channel, id }
    }

    /// All that has come, without a copy, or `None` at the end.
    pub async fn next_chunk(&self) -> io::Result<Option<impl Buf + Send + use<>>> {
        poll_fn(|cx| self.poll_take(cx, std::mem::take)).await
    }

    /// Writes all of `payload`, without a copy. One task at a time can write.
    pub async fn send(&self, mut payload: Payload) -> io::Result<()> {
        let length = payload.data().len();
        poll_fn(|cx| {
            self.channel.with(|session| session.poll_credit(self.id, cx, length..=length))
        })
        .await?;
        self.channel.with(|session| session.send_payload(self.id, payload));
        Ok(())
    }

    /// A reader yields now and then, as on a socket. A peer that floods it would otherwise keep its thread.
    fn poll_take<T>(
        &self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&mut Unread) -> T,
    ) -> Poll<io::Result<Option<T>>> {
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let read = ready!(self.channel.with(|session| session.poll_read(self.id, cx, take)));
        turn.made_progress();
        Poll::Ready(read)
    }

    /// Waits until the peer has dropped the stream, or it has failed. One task at a time can.
    pub fn abandoned(&self) -> impl Future<Output = ()> + use<> {
        let channel = self.channel.clone();
        let id = self.id;
        poll_fn(move |cx| channel.with(|session| session.poll_abandoned(id, cx)))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let count = buf.remaining();
        self.poll_take(cx, |unread| buf.put(unread.take(count))).map_ok(drop)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_write(cx, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut &*self).poll_shutdown(cx)
    }
}

/// One task at a time can write.
impl AsyncWrite for &Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.channel.with(|session| session.poll_write(self.id, cx, data))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel.with(|session| session.finish(self.id));
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.channel.with(|session| session.forget(self.id));
    }
}
