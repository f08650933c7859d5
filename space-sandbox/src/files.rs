use std::{
    fmt,
    ops::{Bound, RangeBounds},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures::stream;
use space_core::{Error, ErrorKind, Result, Size};
use space_guest::{
    message::{FileCall, Reply, Request},
    packet::Packet,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::io::StreamReader;

use crate::{
    Pending, Sandbox,
    call::{Call, Replies, bytes, out_of_place, read_through, write_through},
};

/// The most that is read into memory at once. A guest decides how long its files are.
const MAX_READ: Size = Size::mib(256);

/// A sandbox's files, exactly as its commands see them.
///
/// Calls are made as the sandbox's user, and relative paths start from its working directory.
#[derive(Clone, Debug)]
pub struct Files {
    sandbox: Sandbox,
    user: Option<String>,
}

impl Files {
    pub(crate) fn new(sandbox: Sandbox) -> Self {
        Self { sandbox, user: None }
    }

    /// The same files, for another `user` or `user:group`.
    #[must_use]
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// The content of a file of up to 256 MiB. [`open`](Self::open) has no limit.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let (path, mut content) = (path.as_ref(), Vec::new());
        let read =
            self.open(path).range(..=MAX_READ.as_bytes()).await?.read_to_end(&mut content).await;
        if read.map_err(|error| about(error.into(), "read", path))? as u64 > MAX_READ.as_bytes() {
            let error = Error::new(ErrorKind::InvalidInput, format!("it is over {MAX_READ} long"));
            return Err(about(error.with_remedy("stream it with `open`"), "read", path));
        }
        Ok(content)
    }

    /// The content of a file that holds UTF-8.
    pub async fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        String::from_utf8(self.read(&path).await?).map_err(|error| {
            let error =
                Error::new(ErrorKind::Corrupt, "it is not UTF-8").caused_by(error.utf8_error());
            about(error, "read", path.as_ref())
        })
    }

    /// Replaces a file in one step, as [`create`](Self::create) does.
    pub async fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let mut file = self.create(&path).await?;
        let written = file.write_all(content.as_ref()).await;
        written.map_err(|error| about(error.into(), "write", path.as_ref()))?;
        file.finish().await
    }

    /// Opens a file for reading.
    pub fn open(&self, path: impl AsRef<Path>) -> OpenFile {
        OpenFile { files: self.clone(), path: path.as_ref().to_owned(), offset: 0, length: None }
    }

    /// Begins to write a file, making the directories that it lacks. Readers see the old content
    /// until [`FileWriter::finish`], and for good if that is never called.
    ///
    /// A device, a file in `/proc` or `/sys`, and a mounted file are written in place.
    pub fn create(&self, path: impl AsRef<Path>) -> CreateFile {
        CreateFile { files: self.clone(), path: path.as_ref().to_owned(), mode: None }
    }

    /// Makes a call, and returns it with its first reply.
    async fn call(&self, verb: &str, path: &Path, call: FileCall) -> Result<(Call, Reply)> {
        let actor = self.sandbox.settings().actor(self.user.as_deref());
        let request = Request::File { actor, path: bytes(path), call };
        let call = async {
            let mut call = self.sandbox.guest().await?.call(&request).await?;
            call.reply().await.map(|reply| (call, reply))
        };
        call.await.map_err(|error| about(error, verb, path))
    }

    /// Makes a call whose first reply is `Ready`.
    async fn begin(&self, verb: &str, path: &Path, call: FileCall) -> Result<Call> {
        match self.call(verb, path, call).await? {
            (call, Reply::Ready) => Ok(call),
            _ => Err(out_of_place()),
        }
    }
}

fn about(error: Error, verb: &str, path: &Path) -> Error {
    error.during(format!("cannot {verb} {path:?}"))
}

/// The request of [`Files::open`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct OpenFile {
    files: Files,
    path: PathBuf,
    offset: u64,
    length: Option<u64>,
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
            ))
        })
    }
}

/// A file that is being read.
pub struct FileReader(StreamReader<Replies<Bytes>, Bytes>);

impl FileReader {
    fn new(call: Call) -> Self {
        let next = |mut call: Call| async {
            match call.next().await? {
                Packet::Data(_, data) => Ok(Some((data, call))),
                Packet::Message(Reply::Done) => Ok(None),
                Packet::Message(_) => Err(out_of_place()),
            }
        };
        Self(StreamReader::new(Box::pin(futures::StreamExt::fuse(stream::try_unfold(call, next)))))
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
    files: Files,
    path: PathBuf,
    mode: Option<u32>,
}

impl CreateFile {
    /// Its permission bits. By default a file keeps its own, and a new one gets `0o644`.
    pub fn mode(mut self, mode: u32) -> Self {
        self.mode = Some(mode);
        self
    }
}

impl IntoFuture for CreateFile {
    type Output = Result<FileWriter>;
    type IntoFuture = Pending<FileWriter>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { files, path, mode } = self;
        Box::pin(async move {
            Ok(FileWriter {
                call: files.begin("write", &path, FileCall::Write { mode }).await?,
                path,
            })
        })
    }
}

/// A file that is being written. Dropping it without [`finish`](Self::finish) or a shutdown leaves
/// the old file.
#[derive(Debug)]
pub struct FileWriter {
    call: Call,
    path: PathBuf,
}

impl FileWriter {
    /// Puts the file in place, and reports any failure to write it. A shutdown alone puts it in
    /// place without waiting to hear.
    pub async fn finish(mut self) -> Result<()> {
        self.call.shutdown().await?;
        self.call.expect(Reply::Done).await.map_err(|error| about(error, "write", &self.path))
    }
}

write_through!(FileWriter.call);
