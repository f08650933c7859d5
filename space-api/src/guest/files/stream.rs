//! Reading and writing one file as a stream.

use std::{
    fmt, io,
    ops::{Bound, RangeBounds},
    path::PathBuf,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
    stream,
};
use space_core::{Error, ErrorKind, Result};
use space_protocol::{
    message::{FileCall, Reply},
    packet::Packet,
};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, Take};
use tokio_util::io::StreamReader;

use super::{Files, about};
use crate::{
    Pending,
    guest::call::{Call, Replies, read_through, unexpected_reply},
};

/// The request of [`Files::open`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct OpenFile {
    pub(super) files: Files,
    pub(super) path: PathBuf,
    pub(super) offset: u64,
    pub(super) length: Option<u64>,
}

impl OpenFile {
    /// Reads only these bytes, or those of them that the file has.
    pub fn range(mut self, range: impl RangeBounds<u64>) -> Self {
        self.offset = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        self.length = match range.end_bound() {
            Bound::Included(last) => Some(last.saturating_add(1).saturating_sub(self.offset)),
            Bound::Excluded(end) => Some(end.saturating_sub(self.offset)),
            Bound::Unbounded => None,
        };
        self
    }
}

impl IntoFuture for OpenFile {
    type Output = Result<FileReader>;
    type IntoFuture = Pending<FileReader>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { files, path, offset, length } = self;
        Box::pin(async move {
            Ok(FileReader::new(
                files.begin("read", &path, FileCall::Read { offset, length }).await?,
                length,
            ))
        })
    }
}

/// A file that is being read.
pub struct FileReader(Take<StreamReader<Replies<Bytes>, Bytes>>);

impl FileReader {
    pub(super) fn new(call: Call, length: Option<u64>) -> Self {
        let next = |mut call: Call| async {
            match call.next().await? {
                Packet::Data(_, data) => Ok(Some((data, call))),
                Packet::Message(Reply::Done) => Ok(None),
                Packet::Message(_) => Err(unexpected_reply()),
            }
        };
        let data: Replies<Bytes> = Box::pin(stream::try_unfold(call, next).fuse());
        // The guest is not trusted to stop.
        Self(StreamReader::new(data).take(length.unwrap_or(u64::MAX)))
    }
}

read_through!(FileReader.0);

impl fmt::Debug for FileReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileReader").finish_non_exhaustive()
    }
}

/// The request of [`Files::create`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct CreateFile {
    pub(super) files: Files,
    pub(super) path: PathBuf,
    pub(super) mode: Option<u32>,
    pub(super) attributes: Vec<(String, Bytes)>,
}

impl CreateFile {
    /// Its permission bits. By default a file keeps its own, and a new one gets `0o644`.
    pub fn mode(mut self, mode: u32) -> Self {
        self.mode = Some(mode);
        self
    }

    /// Gives it the extended attribute `user.NAME`. It keeps none of those that the old file had.
    pub fn attribute(mut self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.attributes.push((name.into(), value.into().into()));
        self
    }
}

impl IntoFuture for CreateFile {
    type Output = Result<FileWriter>;
    type IntoFuture = Pending<FileWriter>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { files, path, mode, attributes } = self;
        Box::pin(async move {
            let is_plain = attributes.is_empty();
            let call = match files
                .call("write", &path, FileCall::Write { mode, attributes })
                .await?
            {
                (call, Reply::Understood) => call,
                (call, Reply::Ready) if is_plain => call,
                (_, Reply::Ready) => {
                    let old = "the sandbox's daemon is too old to set attributes";
                    let error = Error::new(ErrorKind::Unsupported, old);
                    return Err(error.with_remedy("stop the sandbox, and it boots with a new one"));
                }
                _ => return Err(unexpected_reply()),
            };
            Ok(FileWriter { call: Some(call), path, finished: None })
        })
    }
}

/// A file that is being written. Dropping it before it is shut down leaves the old file.
#[derive(Debug)]
pub struct FileWriter {
    call: Option<Call>,
    path: PathBuf,
    finished: Option<Shared<BoxFuture<'static, Result<()>>>>,
}

impl FileWriter {
    /// Puts the file in place, and reports any failure to write it. A shutdown does the same.
    pub async fn finish(mut self) -> Result<()> {
        Ok(self.shutdown().await?)
    }
}

impl AsyncWrite for FileWriter {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(self.call.as_mut().ok_or(io::ErrorKind::BrokenPipe)?).poll_write(cx, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(mut call) = self.call.take() {
            let path = self.path.clone();
            let finish =
                async move { call.finish().await.map_err(|error| about(error, "write", &path)) };
            self.finished = Some(finish.boxed().shared());
        }
        let finished = self.finished.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        // Only a clone can be polled again once it is ready.
        let kept = finished.clone();
        let outcome = std::task::ready!(finished.poll_unpin(cx));
        *finished = kept;
        Poll::Ready(Ok(outcome?))
    }
}
