//! Lease checks on outbound traffic, for a host that can lose its sandboxes, such as a cluster node.

use std::{
    fmt, io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::{Decision, Subject};

/// A host's time-limited right to act for its sandboxes.
pub trait Lease: fmt::Debug + Send + Sync {
    /// Asked before each lookup, fetch of a secret, connection and write. No timer is involved, so a
    /// suspended process cannot send anything after resuming until it has checked its lease.
    fn check(&self) -> io::Result<()>;

    /// Called with each audit decision. If this fails, the request is denied.
    fn record(&self, subject: &Subject, decision: &Decision) -> io::Result<()>;
}

/// A connection to a server.
pub(crate) struct Leased {
    pub(crate) tcp: TcpStream,
    pub(crate) lease: Option<Arc<dyn Lease>>,
}

impl Leased {
    fn writer(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        self.lease.iter().try_for_each(|lease| lease.check())?;
        Ok(Pin::new(&mut self.tcp))
    }
}

impl AsyncRead for Leased {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_read(cx, buf)
    }
}

impl AsyncWrite for Leased {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer()?.poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer()?.poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.tcp.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}
