use std::{
    fmt,
    path::{Path, PathBuf},
    pin::Pin,
    task::{Context, Poll},
};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use space_core::Result;
use space_protocol::message::{self, FileCall, Reply};

use super::Files;
use crate::{
    Pending,
    guest::call::{Call, Replies, os_string, unexpected_reply},
};

/// What happened to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It was made, moved here, or replaced in one step. This may be reported twice.
    Created,
    /// Its content or metadata changed.
    Modified,
    /// It was removed, or moved away.
    Removed,
    /// Changes came faster than they were read and some were lost, so look at the directory again.
    Overflow,
}

/// A change in a watched directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// What happened.
    pub kind: ChangeKind,
    /// To which file, from the guest's root.
    pub path: PathBuf,
}

impl Files {
    /// Watches a directory. No change after the request has been awaited is missed.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let mut watcher = sandbox.fs().watch("/work").recursive().await?;
    /// while let Some(change) = watcher.change().await? {
    ///     println!("{:?} {}", change.kind, change.path.display());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such directory.
    pub fn watch(&self, path: impl AsRef<Path>) -> Watch {
        Watch { files: self.clone(), path: path.as_ref().to_owned(), recursive: false }
    }
}

/// The request of [`Files::watch`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Watch {
    files: Files,
    path: PathBuf,
    recursive: bool,
}

impl Watch {
    /// Watches the directories below it too, new ones included.
    pub fn recursive(mut self) -> Self {
        self.recursive = true;
        self
    }
}

impl IntoFuture for Watch {
    type Output = Result<Watcher>;
    type IntoFuture = Pending<Watcher>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let call = self
                .files
                .begin("watch", &self.path, FileCall::Watch { recursive: self.recursive })
                .await?;
            Ok(Watcher(Box::pin(stream::try_unfold(call, next).fuse())))
        })
    }
}

async fn next(mut call: Call) -> Result<Option<(Change, Call)>> {
    let (change, path) = match call.reply().await? {
        Reply::Changed { change, path } => (change, os_string(&path).into()),
        Reply::Done => return Ok(None),
        _ => return Err(unexpected_reply()),
    };
    let kind = match change {
        message::Change::Created => ChangeKind::Created,
        message::Change::Modified => ChangeKind::Modified,
        message::Change::Removed => ChangeKind::Removed,
        message::Change::Overflow => ChangeKind::Overflow,
    };
    Ok(Some((Change { kind, path }, call)))
}

/// The changes in a directory, as a `Stream` that ends when the directory is removed.
pub struct Watcher(Replies<Change>);

impl Watcher {
    /// The next change. Nothing is lost if the future is dropped.
    pub async fn change(&mut self) -> Result<Option<Change>> {
        self.0.try_next().await
    }
}

impl Stream for Watcher {
    type Item = Result<Change>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}
