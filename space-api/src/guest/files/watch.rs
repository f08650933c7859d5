use std::{
    collections::VecDeque,
    fmt,
    path::{Path, PathBuf},
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use space_core::Result;
use space_protocol::{
    message::{self, Cause, FileCall, Reply},
    packet::{self, Packet},
};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};

use super::Files;
use crate::{
    Pending,
    guest::call::{Call, Replies, os_string, refusal, unexpected_reply},
};

/// The most changes that [`Watcher::pending`] gives at once.
const MAX_PENDING: usize = 4096;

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

/// What was done to a file that has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeCause {
    /// A program made it, wrote to it or removed it.
    Direct,
    /// It was renamed, to its path or from it.
    Move,
    /// Its mode, owner, times or attributes changed.
    Metadata,
    /// [`Files::write`] or [`Files::create`] made it.
    Write,
    /// One of those replaced it.
    Overwrite,
}

/// A change in a watched directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// What happened.
    pub kind: ChangeKind,
    /// To which file, from the guest's root.
    pub path: PathBuf,
    /// What was done to it, if that is known.
    pub cause: Option<ChangeCause>,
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
            let request = FileCall::Watch { recursive: self.recursive, marks: true };
            let (call, reply) = self.files.call("watch", &self.path, request).await?;
            if !matches!(reply, Reply::Understood | Reply::Ready) {
                return Err(unexpected_reply());
            }
            let (reader, writer) = tokio::io::split(call);
            Ok(Watcher {
                replies: Box::pin(stream::try_unfold(reader, next).fuse()),
                marks: (reply == Reply::Understood).then_some(writer),
                unanswered_marks: 0,
                unread: VecDeque::new(),
            })
        })
    }
}

/// `None` in place of a change is the answer to a mark.
async fn next(mut call: ReadHalf<Call>) -> Result<Option<(Option<Change>, ReadHalf<Call>)>> {
    let (change, path, cause) = match packet::receive(&mut call).await? {
        Packet::Message(Reply::Changed { change, path, cause }) => (change, path, cause),
        Packet::Message(Reply::Ready) => return Ok(Some((None, call))),
        Packet::Message(Reply::Done) => return Ok(None),
        Packet::Message(Reply::Failed(failure)) => return Err(refusal(failure)),
        _ => return Err(unexpected_reply()),
    };
    let kind = match change {
        message::Change::Created => ChangeKind::Created,
        message::Change::Modified => ChangeKind::Modified,
        message::Change::Removed => ChangeKind::Removed,
        message::Change::Overflow => ChangeKind::Overflow,
    };
    let cause = cause.map(|cause| match cause {
        Cause::Direct => ChangeCause::Direct,
        Cause::Move => ChangeCause::Move,
        Cause::Metadata => ChangeCause::Metadata,
        Cause::Write => ChangeCause::Write,
        Cause::Overwrite => ChangeCause::Overwrite,
    });
    Ok(Some((Some(Change { kind, path: os_string(&path).into(), cause }), call)))
}

/// The changes in a directory, as a `Stream` that ends when the directory is removed.
pub struct Watcher {
    replies: Replies<Option<Change>>,
    /// The guest answers each byte on this after all earlier changes. The first release's does not.
    marks: Option<WriteHalf<Call>>,
    unanswered_marks: usize,
    unread: VecDeque<Change>,
}

impl Watcher {
    /// The next change. Nothing is lost if the future is dropped.
    pub async fn change(&mut self) -> Result<Option<Change>> {
        self.try_next().await
    }

    /// All the changes that have been made and not read, up to 4096, without waiting for more.
    ///
    /// It is `None` once the directory has been removed. Nothing is lost if the future is dropped.
    pub async fn pending(&mut self) -> Result<Option<Vec<Change>>> {
        if let Some(marks) = &mut self.marks {
            // If the guest has ended the call, its replies say why.
            let _ = marks.write_u8(0).await;
            self.unanswered_marks += 1;
        }
        while self.unread.len() < MAX_PENDING {
            let reply = match self.unanswered_marks > 0 {
                true => Some(self.replies.next().await),
                false => self.replies.next().now_or_never(),
            };
            match reply {
                None => break,
                Some(Some(Ok(reply))) => self.record(reply),
                Some(end) if self.unread.is_empty() => return end.transpose().map(|_| None),
                Some(end) => {
                    self.replies = Box::pin(stream::iter(end));
                    break;
                }
            }
        }
        Ok(Some(self.unread.drain(..).collect()))
    }

    fn record(&mut self, reply: Option<Change>) {
        match reply {
            Some(change) => self.unread.push_back(change),
            None => self.unanswered_marks = self.unanswered_marks.saturating_sub(1),
        }
    }
}

impl Stream for Watcher {
    type Item = Result<Change>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while self.unread.is_empty() {
            match ready!(self.replies.poll_next_unpin(cx)?) {
                Some(reply) => self.record(reply),
                None => break,
            }
        }
        Poll::Ready(self.unread.pop_front().map(Ok))
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}
