//! The sockets and pipes in a sandbox's directory, by which this runtime and any later one reach it.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::net::UnixListener},
    path::{Path, PathBuf},
};

use rustix::fs::{FileType, Mode, OFlags};
use space_core::Transport;
use tokio::net::{UnixStream, unix::pipe};

const TO_GUEST: &str = "to-guest";
const FROM_GUEST: &str = "from-guest";
/// Enough for the channel's window.
const PIPE_SIZE: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct Directory {
    pub(crate) path: PathBuf,
    opened: File,
}

/// The guest's ends of the channel.
pub(crate) struct GuestPipes {
    pub(crate) input: File,
    pub(crate) output: File,
    /// A reader that never reads, so that a write does not fail while there is no runtime.
    pub(crate) output_keeper: File,
}

impl Directory {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), opened: File::open(path)? })
    }

    /// A path that is short enough for a socket's address, however deep the directory lies.
    fn short_path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.opened.as_raw_fd()).into()
    }

    pub(crate) fn listen(&self, name: &str) -> io::Result<UnixListener> {
        UnixListener::bind(self.short_path(name))
    }

    pub(crate) async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        UnixStream::connect(self.short_path(name)).await
    }

    fn open_pipe(&self, name: &str, access: OFlags) -> io::Result<File> {
        let flags = access | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        Ok(rustix::fs::openat(&self.opened, name, flags, Mode::empty())?.into())
    }

    /// The channel is a pair of pipes, as gVisor cannot save a socket of the host.
    pub(crate) fn make_pipes(&self) -> io::Result<GuestPipes> {
        let make = |name| {
            rustix::fs::mknodat(&self.opened, name, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
            let pipe = self.open_pipe(name, OFlags::RDWR)?;
            // A user who has many large pipes gets small ones.
            let _ = rustix::pipe::fcntl_setpipe_size(&pipe, PIPE_SIZE);
            io::Result::Ok(pipe)
        };
        let input = make(TO_GUEST)?;
        let output_keeper = make(FROM_GUEST)?;
        // A save empties each pipe that the guest can read.
        Ok(GuestPipes { input, output: self.open_pipe(FROM_GUEST, OFlags::WRONLY)?, output_keeper })
    }

    /// The host's end of the channel.
    pub(crate) fn channel(&self) -> io::Result<Box<dyn Transport>> {
        let reader = pipe::Receiver::from_file(self.open_pipe(FROM_GUEST, OFlags::RDWR)?)?;
        let writer = pipe::Sender::from_file(self.open_pipe(TO_GUEST, OFlags::RDWR)?)?;
        Ok(Box::new(tokio::io::join(reader, writer)))
    }
}
