//! Any pollable descriptor as an async stream: a pipe, a terminal, a serial port, a vsock.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, unix::AsyncFd};

pub(crate) struct Fd(AsyncFd<OwnedFd>);

impl Fd {
    pub(crate) fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let fd = fd.into();
        rustix::io::ioctl_fionbio(&fd, true)?;
        // SAFETY: an `OwnedFd` keeps its descriptor open, and the same, until it is dropped.
        Ok(Self(unsafe { AsyncFd::register(fd) }?))
    }

    /// Waits until a read would not block.
    pub(crate) async fn readable(&self) -> io::Result<()> {
        self.0.readable().await.map(drop)
    }

    /// Waits for something new to read. The caller must then read until it would block.
    pub(crate) async fn wait_and_clear(&self) -> io::Result<()> {
        self.0.readable().await.map(|mut guard| guard.clear_ready())
    }

    /// Reads what is there now, or fails with `WouldBlock`.
    pub(crate) fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.try_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, buffer)?))
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A serial port gives 4 KiB at a time, and a turn through the runtime costs as much as that read.
fn read_until_full(fd: BorrowedFd<'_>, buf: &mut ReadBuf<'_>) -> io::Result<()> {
    while buf.remaining() > 0 {
        // SAFETY: `read` only writes to the buffer, so nothing in it becomes uninitialized.
        let count = rustix::io::read(fd, unsafe { buf.unfilled_mut() })?.0.len();
        if count == 0 {
            break;
        }
        // SAFETY: the kernel has just written this many bytes.
        unsafe { buf.assume_init(count) };
        buf.advance(count);
    }
    Ok(())
}

impl AsyncRead for Fd {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.0.poll_read_ready(cx))?;
            let before = buf.filled().len();
            match guard.try_io(|fd| read_until_full(fd.as_fd(), buf)) {
                // An error that comes after data comes again at the next read, or else the end does.
                _ if buf.filled().len() > before => return Poll::Ready(Ok(())),
                Ok(outcome) => return Poll::Ready(outcome),
                Err(_would_block) => {}
            }
        }
    }
}

impl AsyncWrite for Fd {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut guard = ready!(self.0.poll_write_ready(cx))?;
            let hung_up = guard.ready().is_write_closed();
            match guard.try_io(|fd| Ok(rustix::io::write(fd, data)?)) {
                Ok(written) => return Poll::Ready(written),
                // A hang-up stays ready for ever, and a port or terminal gives no error for it.
                Err(_) if hung_up => return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
                Err(_) => {}
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
