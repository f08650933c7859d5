//! Detects the protocol from a client's first bytes, then replays those bytes to the reader.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::BytesMut;
use space_core::Transport;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio_rustls::rustls::server::Acceptor;

const FIRST_READ: usize = 16 << 10;
/// Some records of TLS are empty, and so count against no limit of its parser.
const MAX_HELLO: usize = 128 << 10;

#[derive(Debug, PartialEq)]
pub(crate) enum Protocol {
    Tls {
        name: Option<String>,
        /// Whether its ALPN list includes HTTP. `None` if it sends no ALPN.
        offers_http: Option<bool>,
    },
    Http {
        is_h2: bool,
    },
    Other,
}

pub(crate) struct Client {
    stream: Box<dyn Transport>,
    unread: BytesMut,
}

impl Client {
    pub(crate) fn new(stream: Box<dyn Transport>) -> Self {
        Self { stream, unread: BytesMut::new() }
    }

    /// Waits for more bytes, and says whether there were any. The future can be dropped.
    pub(crate) async fn listen(&mut self) -> io::Result<bool> {
        self.unread.reserve(FIRST_READ);
        Ok(self.stream.read_buf(&mut self.unread).await? > 0)
    }

    /// On ports 80 and 443, anything but TLS is treated as HTTP, so nothing bypasses the `Host` check.
    pub(crate) async fn protocol(&mut self, is_web: bool) -> io::Result<Protocol> {
        let line =
            self.unread.trim_ascii_start().split(|byte| *byte == b'\n').next().unwrap_or_default();
        let is_request = line.windows(7).any(|word| word == b" HTTP/1" || word == b" HTTP/2");
        match self.unread[..] {
            [] => Ok(Protocol::Other),
            [0x16, 3, ..] | [0x16] => self.hello().await,
            _ if is_web || is_request && line[0].is_ascii_alphabetic() => {
                Ok(Protocol::Http { is_h2: self.unread.starts_with(b"PRI ") })
            }
            _ => Ok(Protocol::Other),
        }
    }

    async fn hello(&mut self) -> io::Result<Protocol> {
        let mut acceptor = Acceptor::default();
        let mut fed = 0;
        loop {
            if fed == self.unread.len() && (fed > MAX_HELLO || !self.listen().await?) {
                return Err(io::Error::other("it is cut short, or too long"));
            }
            fed += acceptor.read_tls(&mut &self.unread[fed..])?;
            if let Some(accepted) =
                acceptor.accept().map_err(|(error, _)| io::Error::other(error))?
            {
                let hello = accepted.client_hello();
                let offers_http = hello
                    .alpn()
                    .map(|mut all| all.any(|it| it == b"h2" || it.starts_with(b"http/1")));
                return Ok(Protocol::Tls {
                    name: hello.server_name().map(Into::into),
                    offers_http,
                });
            }
        }
    }
}

impl AsyncRead for Client {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let count = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Client {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
