//! Files and whole directories, between the host's disk and a sandbox.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use space_core::{Result, Size, blocking};
use space_protocol::{message::FileCall, tree};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use super::{FileReader, Files, about};
use crate::Pending;

impl Files {
    /// Makes `to` in the sandbox a copy of the host's file or directory `from`.
    ///
    /// A directory is merged into one that exists. Symbolic links, empty directories, permissions
    /// and files' times are kept. Sockets, devices and FIFOs are left out. Each file is replaced in
    /// one step, so a copy that is interrupted leaves it old or new.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// sandbox.fs().upload("data", "/work/data").await?;
    /// sandbox.shell("./analyze /work/data /work/results").status().await?;
    /// sandbox.fs().download("/work/results", "results").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if `from` does not exist. Otherwise it fails as [`write`](Self::write) does.
    pub fn upload(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Upload {
        Upload { files: self.clone(), from: from.as_ref().to_owned(), to: to.as_ref().to_owned() }
    }

    /// Makes `to` on the host a copy of the sandbox's `from`, as [`upload`](Self::upload) would.
    ///
    /// Whatever the guest sends, nothing is written outside `to` and no file is set-id. Links are
    /// copied as they are and may point anywhere, so take care before you follow one.
    pub fn download(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Download {
        let from = from.as_ref().to_owned();
        let to = to.as_ref().to_owned();
        Download { files: self.clone(), from, to, limit: Size::gib(64) }
    }

    /// Unpacks at `to` the tree that `pack` writes, on a thread that may block.
    pub(crate) async fn unpack(
        &self,
        to: &Path,
        owner: Option<String>,
        mode: Option<u32>,
        pack: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let call = self.begin("copy to", to, FileCall::Unpack { owner, mode }).await?;
        let wanted = CancellationToken::new();
        let mut output = BlockingIo(call, wanted.clone());
        let _guard = wanted.drop_guard();
        let send = async {
            let mut call = blocking(move || pack(&mut output).map(|()| output.0)).await?;
            call.finish().await
        };
        send.await.map_err(|error| about(error, "copy to", to))
    }
}

/// A blocking adapter for an async stream. It fails once the future that owns the thread is dropped.
pub(super) struct BlockingIo<T>(pub(super) T, pub(super) CancellationToken);

fn wait(
    wanted: &CancellationToken,
    io: impl Future<Output = io::Result<usize>>,
) -> io::Result<usize> {
    let outcome = tokio::runtime::Handle::current().block_on(wanted.run_until_cancelled(io));
    outcome.unwrap_or_else(|| Err(io::ErrorKind::ConnectionAborted.into()))
}

impl<T: AsyncRead + Unpin> io::Read for BlockingIo<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        wait(&self.1, self.0.read(buffer))
    }
}

impl<T: AsyncWrite + Unpin> Write for BlockingIo<T> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        wait(&self.1, self.0.write(data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The request of [`Files::upload`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Upload {
    files: Files,
    from: PathBuf,
    to: PathBuf,
}

impl IntoFuture for Upload {
    type Output = Result<()>;
    type IntoFuture = Pending<()>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { files, from, to } = self;
        Box::pin(async move {
            files
                .unpack(&to, None, None, move |out| tree::pack(&from, out, true, |_, _| true))
                .await
        })
    }
}

/// The request of [`Files::download`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Download {
    files: Files,
    from: PathBuf,
    to: PathBuf,
    limit: Size,
}

impl Download {
    /// The most to write on the host, counting 4 KiB more for each file. By default 64 GiB.
    pub fn limit(mut self, limit: Size) -> Self {
        self.limit = limit;
        self
    }
}

impl IntoFuture for Download {
    type Output = Result<()>;
    type IntoFuture = Pending<()>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { files, from, to, limit } = self;
        Box::pin(async move {
            let tree = FileReader::new(files.begin("copy", &from, FileCall::Pack).await?, None);
            let wanted = CancellationToken::new();
            let input = BlockingIo(tree, wanted.clone());
            let _guard = wanted.drop_guard();
            let unpack =
                tree::Unpack { trusted: false, limit: limit.as_bytes(), owner: None, mode: None };
            let unpacked = blocking(move || unpack.run(input, &std::path::absolute(to)?)).await;
            unpacked.map_err(|error| about(error.into(), "copy", &from))
        })
    }
}
