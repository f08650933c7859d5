//! A guest's files.

mod copy;
mod metadata;
mod snapshot;
mod stream;
#[cfg(feature = "tar")]
mod tar;
mod watch;

use std::path::Path;

pub use copy::{Download, Upload};
pub use metadata::{FileKind, Metadata};
pub use snapshot::Snapshot;
use space_core::{Error, ErrorKind, Result, Size};
use space_protocol::message::{Actor, FileCall, Reply, Request};
pub use stream::{CreateFile, FileReader, FileWriter, OpenFile};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
pub use watch::{Change, ChangeCause, ChangeKind, Watch, Watcher};

use crate::guest::call::{Call, Target, bytes, unexpected_reply};

/// The most that is read into memory at once. A guest decides how long its files are.
const MAX_READ: Size = Size::mib(256);

/// `path` without a last slash, with which the guest would empty what a link leads to.
fn removable(path: &Path) -> Result<&Path> {
    let mut names = path.as_os_str().as_encoded_bytes().rsplit(|byte| *byte == b'/');
    if matches!(names.find(|name| !name.is_empty()), Some(b"." | b"..")) {
        let message = format!("cannot remove {path:?}, which ends in `.` or `..`");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(path.components().as_path())
}

/// A sandbox's files, exactly as its commands see them.
///
/// Calls are made as the sandbox's user, and relative paths start from its working directory.
#[derive(Clone, Debug)]
pub struct Files {
    target: Target,
    user: Option<String>,
    privileged: bool,
    with_attributes: bool,
}

impl Files {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, user: None, privileged: false, with_attributes: false }
    }

    /// The same files, for another `user` or `user:group`.
    #[must_use]
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// The same files with root's rights, though what is made still belongs to the user.
    #[must_use]
    pub fn privileged(self) -> Self {
        Self { privileged: true, ..self }
    }

    /// The same files, whose [`Metadata`] has their [attributes](Metadata::attributes).
    #[must_use]
    pub fn with_attributes(self) -> Self {
        Self { with_attributes: true, ..self }
    }

    /// `path` from the guest's root, as the other calls take it. It need not exist, and no link is followed.
    pub async fn absolute(&self, path: impl AsRef<Path>) -> Result<std::path::PathBuf> {
        Ok(self.target.guest().await?.settings.resolve(path).components().collect())
    }

    /// The content of a file of up to 256 MiB. [`open`](Self::open) has no limit.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let chart = sandbox.fs().read("/work/chart.png").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` or `PermissionDenied` as the guest says, and `InvalidInput` for a directory or a
    /// larger file.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = path.as_ref();
        let mut content = Vec::new();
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
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// sandbox.fs().write("/work/job.py", "print(6 * 7)").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `PermissionDenied` as the guest says, and `StorageFull` if its disk is full. The old content
    /// then stays.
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
        CreateFile {
            files: self.clone(),
            path: path.as_ref().to_owned(),
            mode: None,
            attributes: Vec::new(),
        }
    }

    /// Makes a directory and its parents. One that exists is no error.
    pub async fn create_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.create_dir_for(path.as_ref(), None).await
    }

    pub(crate) async fn create_dir_for(&self, path: &Path, owner: Option<String>) -> Result<()> {
        self.ask("create", path, FileCall::MakeDirectory { owner }).await
    }

    /// Moves a file or a directory within one filesystem, in place of what is at `to`.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.ask("rename", from.as_ref(), FileCall::Rename(bytes(to.as_ref()))).await
    }

    /// Removes a file, a symbolic link or an empty directory.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.ask("remove", path.as_ref(), FileCall::Remove { recursive: false }).await
    }

    /// Removes a file, or a directory with all that is in it. It follows no link.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a path that ends in `.` or `..`, as `rm` has it.
    pub async fn remove_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.ask("remove", removable(path.as_ref())?, FileCall::Remove { recursive: true }).await
    }

    /// Makes `link` a symbolic link to `target`.
    pub async fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        self.ask("link", link.as_ref(), FileCall::Symlink(bytes(target.as_ref()))).await
    }

    /// Sets permission bits, such as `0o755`.
    pub async fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.ask("change the mode of", path.as_ref(), FileCall::SetMode(mode)).await
    }

    /// Makes a call whose only reply is `Done`.
    async fn ask(&self, verb: &str, path: &Path, call: FileCall) -> Result<()> {
        if self.call(verb, path, call).await?.1 == Reply::Done {
            Ok(())
        } else {
            Err(unexpected_reply())
        }
    }

    /// Makes a call, and returns it with its first reply.
    async fn call(&self, verb: &str, path: &Path, call: FileCall) -> Result<(Call, Reply)> {
        let call = async {
            let guest = self.target.guest().await?;
            let Self { privileged, with_attributes, .. } = *self;
            let actor = Actor { privileged, ..guest.settings.actor(self.user.as_deref()) };
            let request = Request::File { actor, path: bytes(path), call, with_attributes };
            let mut call = guest.call(&request).await?;
            call.reply().await.map(|reply| (call, reply))
        };
        call.await.map_err(|error| about(error, verb, path))
    }

    /// Makes a call whose first reply is `Ready`.
    async fn begin(&self, verb: &str, path: &Path, call: FileCall) -> Result<Call> {
        match self.call(verb, path, call).await? {
            (call, Reply::Ready) => Ok(call),
            _ => Err(unexpected_reply()),
        }
    }
}

fn about(error: Error, verb: &str, path: &Path) -> Error {
    error.during(format!("cannot {verb} {path:?}"))
}
