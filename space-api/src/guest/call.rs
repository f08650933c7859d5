//! The host's end of one call on the guest daemon.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::Path,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::FutureExt;
use space_core::{Error, Result};
use space_protocol::{
    channel::{Channel, Reason, Stream},
    message::{Failure, Reply, Request},
    packet::{self, Packet},
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::{Command, Connections, Files};
pub(crate) use crate::errors::unexpected_reply;
use crate::{Pending, settings::Settings};

/// A handle to a sandbox, which may have one VM after another.
pub trait SandboxHandle: std::fmt::Debug + Send + Sync {
    /// Wakes the sandbox if need be, and connects to the VM that it has now.
    fn guest(self: Arc<Self>) -> Pending<Guest>;
}

/// What commands and file calls are made on.
#[derive(Clone, Debug)]
pub enum Target {
    /// Whichever VM the sandbox has at the time.
    Sandbox(Arc<dyn SandboxHandle>),
    /// One VM.
    Vm(Guest),
}

impl Target {
    pub(crate) async fn guest(&self) -> Result<Guest> {
        match self {
            Self::Sandbox(sandbox) => sandbox.clone().guest().await,
            Self::Vm(guest) => Ok(guest.clone()),
        }
    }

    /// A command that runs `program` directly.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(self.clone(), program.as_ref())
    }

    /// A command whose program is the first of `argv`.
    pub fn command_of(&self, argv: &[String]) -> Command {
        let mut command = self.command(argv.first().map_or("", String::as_str));
        command.args(argv.iter().skip(1));
        command
    }

    /// A command that gives `line` to the shell.
    pub fn shell(&self, line: impl AsRef<OsStr>) -> Command {
        Command::new(self.clone(), line.as_ref()).in_shell()
    }

    /// Its files.
    pub fn fs(&self) -> Files {
        Files::new(self.clone())
    }

    /// Makes a directory and its parents as root, and gives it to `owner`.
    pub async fn create_dir_for(&self, path: &Path, owner: Option<String>) -> Result<()> {
        self.fs().user("0").create_dir_for(path, owner).await
    }

    /// Unpacks at `to`, as root, the tree that `pack` writes on a thread that may block.
    pub async fn unpack_for(
        &self,
        to: &Path,
        owner: Option<String>,
        mode: Option<u32>,
        pack: impl FnOnce(&mut dyn io::Write) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        self.fs().user("0").unpack(to, owner, mode, pack).await
    }

    /// Makes the working directory if it is missing, for the sandbox's user, as Docker does.
    pub async fn make_workdir(&self, settings: &Settings) -> Result<()> {
        match &settings.workdir {
            Some(path) => self.create_dir_for(path.as_ref(), settings.user.clone()).await,
            None => Ok(()),
        }
    }
}

/// A connection to one VM. It does not follow a rewind, because that VM's process ids may come to
/// mean other processes.
#[derive(Clone, Debug)]
pub struct Guest {
    /// The channel to its daemon.
    pub channel: Channel,
    /// What its commands start with.
    pub settings: Arc<Settings>,
    /// Keeps an ephemeral sandbox alive while one of its processes or files is in use.
    pub sandbox: Option<Arc<dyn SandboxHandle>>,
    /// Keeps the connection to a remote runtime open.
    pub connections: Option<Arc<Connections>>,
}

impl Guest {
    /// Sends a request on a new stream.
    pub async fn call(&self, request: &Request) -> Result<Call> {
        let mut stream = self.channel.open().map_err(explain)?;
        packet::send(&mut stream, request).await.map_err(explain)?;
        Ok(Call { stream, _sandbox: self.sandbox.clone() })
    }

    /// Makes a call whose only answer is `Done`.
    pub(crate) async fn ask(&self, request: &Request) -> Result<()> {
        self.call(request).await?.expect(Reply::Done).await
    }

    /// The same connection, for work that must not keep the sandbox alive.
    pub(crate) fn weak(&self) -> Self {
        Self { sandbox: None, ..self.clone() }
    }

    /// Why the VM is gone, if it is.
    pub fn end_reason(&self) -> Option<Error> {
        self.channel.is_closed().then(|| self.channel.open().err().map(explain))?
    }

    /// Resumes the sandbox if it is paused.
    pub(crate) async fn wake(&self) -> Result<&Self> {
        if let Some(sandbox) = self.sandbox.as_ref().filter(|_| !self.channel.is_closed()) {
            sandbox.clone().guest().await?;
        }
        Ok(self)
    }
}

/// One call on a guest. After the request, what is written to it reaches the guest as it is.
#[derive(Debug)]
pub struct Call {
    stream: Stream,
    _sandbox: Option<Arc<dyn SandboxHandle>>,
}

impl Call {
    /// The next packet. If the future is dropped, the call cannot be used again.
    pub(crate) async fn next(&mut self) -> Result<Packet<Reply>> {
        match packet::receive(&mut self.stream).await.map_err(explain)? {
            Packet::Message(Reply::Failed(failure)) => Err(refusal(failure)),
            packet => Ok(packet),
        }
    }

    /// The next reply, which must not be data.
    pub async fn reply(&mut self) -> Result<Reply> {
        self.outcome().await?.map_err(refusal)
    }

    /// As [`reply`](Self::reply), with the guest's own failure apart from that of the channel.
    pub async fn outcome(&mut self) -> Result<Result<Reply, Failure>> {
        match packet::receive(&mut self.stream).await.map_err(explain)? {
            Packet::Message(Reply::Failed(failure)) => Ok(Err(failure)),
            Packet::Message(reply) => Ok(Ok(reply)),
            Packet::Data(..) => Err(unexpected_reply()),
        }
    }

    /// Ends the data, and waits to hear that it was taken.
    pub(crate) async fn finish(&mut self) -> Result<()> {
        self.stream.shutdown().await?;
        self.expect(Reply::Done).await
    }

    pub(crate) async fn expect(&mut self, expected: Reply) -> Result<()> {
        if self.reply().await? == expected { Ok(()) } else { Err(unexpected_reply()) }
    }
}

impl AsyncRead for Call {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf).map_err(for_io)
    }
}

impl AsyncWrite for Call {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(ready!(Pin::new(&mut self.stream).poll_write(cx, data)).map_err(|error| {
            // The guest sends its error before it closes the stream, so report that error if it is there.
            let last = tokio::task::unconstrained(packet::receive(&mut self.stream)).now_or_never();
            match last {
                Some(Ok(Packet::Message(Reply::Failed(failure)))) => {
                    io::Error::new(failure.kind(), refusal(failure))
                }
                _ => for_io(error),
            }
        }))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Makes a type `AsyncWrite` by way of one of its fields.
macro_rules! write_through {
    ($name:ident.$field:tt) => {
        const _: () = {
            use std::{
                io::Result,
                pin::Pin,
                task::{Context, Poll},
            };

            impl tokio::io::AsyncWrite for $name {
                fn poll_write(
                    mut self: Pin<&mut Self>,
                    cx: &mut Context<'_>,
                    data: &[u8],
                ) -> Poll<Result<usize>> {
                    Pin::new(&mut self.$field).poll_write(cx, data)
                }

                fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                    Pin::new(&mut self.$field).poll_flush(cx)
                }

                fn poll_shutdown(
                    mut self: Pin<&mut Self>,
                    cx: &mut Context<'_>,
                ) -> Poll<Result<()>> {
                    Pin::new(&mut self.$field).poll_shutdown(cx)
                }
            }
        };
    };
}

/// Makes a type `AsyncRead` by way of one of its fields.
macro_rules! read_through {
    ($name:ident.$field:tt) => {
        impl tokio::io::AsyncRead for $name {
            fn poll_read(
                mut self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
                buf: &mut tokio::io::ReadBuf<'_>,
            ) -> std::task::Poll<std::io::Result<()>> {
                std::pin::Pin::new(&mut self.$field).poll_read(cx, buf)
            }
        }
    };
}
pub(crate) use read_through;
pub(crate) use write_through;

/// A call's replies, as they come.
pub(crate) type Replies<T> = Pin<Box<dyn futures::Stream<Item = Result<T>> + Send + Sync>>;

/// The reason why the channel ended, if that is what `error` carries.
pub(crate) fn reason(error: &io::Error) -> Option<Error> {
    error.get_ref()?.downcast_ref::<Reason>()?.downcast_ref().cloned()
}

fn explain(error: io::Error) -> Error {
    reason(&error).unwrap_or_else(|| error.into())
}

fn for_io(error: io::Error) -> io::Error {
    reason(&error).map_or(error, Into::into)
}

/// The error for a call that the guest has refused.
pub fn refusal(mut failure: Failure) -> Error {
    failure.message.retain(|c| !c.is_control());
    Error::new(failure.kind().into(), failure.message).by_guest()
}

pub(crate) fn bytes(text: impl AsRef<OsStr>) -> Bytes {
    Bytes::copy_from_slice(text.as_ref().as_bytes())
}

pub(crate) fn os_string(bytes: &[u8]) -> std::ffi::OsString {
    OsStr::from_bytes(bytes).to_owned()
}
