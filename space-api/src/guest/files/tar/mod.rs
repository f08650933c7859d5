//! Directories as tar archives, for a caller that has no disk to copy them from or to.

mod convert;

use std::{io, path::Path};

use futures::{StreamExt, TryStreamExt, stream};
use space_core::Result;
use space_protocol::message::FileCall;
use tokio::io::AsyncRead;
use tokio_util::{
    io::{ReaderStream, StreamReader},
    sync::CancellationToken,
};

use super::{FileReader, Files, about, copy::BlockingIo};

impl Files {
    /// A file, or what is in a directory, as a tar archive. It has what [`download`](Self::download) would
    /// copy, with the same care. A read fails if the archive cannot be made whole.
    pub async fn read_tar<P: AsRef<Path>>(
        &self,
        path: P,
    ) -> Result<impl AsyncRead + Send + Unpin + use<P>> {
        let path = path.as_ref().to_owned();
        let tree = FileReader::new(self.begin("copy", &path, FileCall::Pack).await?, None);
        let (archive, sink) = tokio::io::duplex(256 << 10);
        let wanted = CancellationToken::new();
        let tree = BlockingIo(tree, wanted.clone());
        let sink = BlockingIo(sink, wanted.clone());
        let name = path.file_name().unwrap_or_default().to_owned();
        let written = tokio::task::spawn_blocking(move || convert::from_tree(tree, &name, sink));
        let guard = wanted.drop_guard();
        let failure = stream::once(async move {
            let _guard = guard;
            written.await?.map_err(|error| io::Error::from(about(error.into(), "copy", &path)))
        });
        let failure = failure.map_ok(|()| bytes::Bytes::new());
        Ok(StreamReader::new(ReaderStream::with_capacity(archive, 64 << 10).chain(failure).boxed()))
    }

    /// Merges a tar archive into the directory `to`, as [`upload`](Self::upload) would. Its files become the user's.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for an archive that is compressed or cut short, or has a hard link, a device or a `..`.
    /// The files before that one have been written.
    pub async fn write_tar(
        &self,
        to: impl AsRef<Path>,
        archive: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<()> {
        let wanted = CancellationToken::new();
        let archive = BlockingIo(archive, wanted.clone());
        let _guard = wanted.drop_guard();
        self.unpack(to.as_ref(), None, None, |tree| convert::to_tree(archive, tree)).await
    }
}
