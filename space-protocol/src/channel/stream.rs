use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Channel;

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
    pub async fn next_chunk(&self) -> io::Result<Option<Bytes>> {
        std::future::poll_fn(|cx| self.poll_take(cx, |unread| unread.split().freeze())).await
    }

    /// A reader yields now and then, as on a socket. A peer that floods it would otherwise keep its thread.
    fn poll_take<T>(
        &self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&mut BytesMut) -> T,
    ) -> Poll<io::Result<Option<T>>> {
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let read = ready!(self.channel.lock().poll_read(self.id, cx, take));
        turn.made_progress();
        Poll::Ready(read)
    }

    /// Waits until the peer has dropped the stream, or it has failed. One task at a time can.
    pub fn abandoned(&self) -> impl Future<Output = ()> + use<> {
        let channel = self.channel.clone();
        let id = self.id;
        std::future::poll_fn(move |cx| channel.lock().poll_abandoned(id, cx))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = self.poll_take(cx, |unread| {
            let count = unread.len().min(buf.remaining());
            buf.put_slice(&unread[..count]);
            unread.advance(count);
        });
        read.map_ok(drop)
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
        self.channel.lock().poll_write(self.id, cx, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel.lock().finish(self.id);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.channel.lock().forget(self.id);
    }
}
