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

/// The first bytes that a client has sent, leaving out white space.
#[derive(Debug, Default)]
pub(crate) struct Opening(Vec<u8>);

impl Opening {
    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        let wanted = b"GET".len() - self.0.len();
        self.0.extend(bytes.iter().filter(|byte| !byte.is_ascii_whitespace()).take(wanted));
    }

    /// Whether a server that begins with `answer` speaks HTTP or TLS.
    pub(crate) fn is_answered_by_web_server(&self, answer: &[u8]) -> bool {
        let is_http2_settings = matches!(answer, [0, _, _, 4, 0, 0, 0, 0, 0, ..]);
        let is_tls_handshake = matches!(answer, [0x16, 3, _, _, _, 2, ..]);
        // An answer in HTTP/0.9 has no head.
        answer.starts_with(b"HTTP/") || is_http2_settings || is_tls_handshake || self.0 == b"GET"
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_web_server_is_told_from_other_servers() {
        let is_web = |pieces: &[&[u8]], answer: &[u8]| {
            let mut opening = Opening::default();
            pieces.iter().for_each(|piece| opening.extend(piece));
            opening.is_answered_by_web_server(answer)
        };
        assert!(is_web(&[b"PO", b"ST /"], b"HTTP/1.1 200 OK"));
        assert!(is_web(&[b"\r\nG", b"ET /kept\r\n"], b"<html>"));
        assert!(is_web(&[], b"\0\0\x12\x04\0\0\0\0\0"));
        assert!(is_web(&[b"\x80\x2e\x01"], b"\x16\x03\x03\0\x51\x02"));
        assert!(!is_web(&[b"SSH-2.0-client"], b"SSH-2.0-server"));
        assert!(!is_web(&[b"*2\r\n$3\r\nGET\r\n"], b"$-1\r\n"));
        assert!(!is_web(&[], b"\x4a\0\0\0\x0a8.0.36\0"));
    }
}
