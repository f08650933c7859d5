//! The end of a sandbox, and what became of the work in its checkout.

use std::{fmt, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{CheckpointId, ErrorKind, Result};
use space_git::Commit;

use crate::{
    Pending, Sandbox,
    api::{op, requests},
};

/// What a removal has left of a sandbox's work. As text it says where that is, or is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Removed {
    /// Its saved work, if some of that was never applied or submitted.
    pub pending: Option<PendingWork>,
    /// The checkpoint that has its disk, if its work could not be saved.
    pub disk: Option<CheckpointId>,
}

/// Work that is saved in a workspace, and is neither in the directory nor on the branch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PendingWork {
    /// The workspace.
    pub workspace: String,
    /// Its repository, on the runtime's host.
    pub repository: PathBuf,
    /// The directory that the workspace came from, if it came from one.
    pub directory: Option<PathBuf>,
    /// What the directory or the branch has of the checkout.
    pub base: Commit,
    /// The checkout as it was last saved.
    pub commit: Commit,
    /// How many files differ.
    pub files: usize,
    /// A commit whose parents are its other branches, tags, stashes and worktrees, if there were any.
    pub branches: Option<Commit>,
}

impl fmt::Display for Removed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        if let Some(PendingWork { repository, directory, base, commit, files, branches, .. }) =
            &self.pending
        {
            if *files > 0 {
                let files = if *files == 1 { "1 file".into() } else { format!("{files} files") };
                let (never, path) = (
                    if directory.is_some() { "applied" } else { "submitted" },
                    repository.display(),
                );
                lines.push(format!(
                    "changes to {files} were never {never}: `git -C {path} diff {base:.12} {commit:.12}` has them"
                ));
            }
            lines.extend(branches.iter().map(|it| {
                format!(
                    "other branches and stashes are saved: `git -C {} show -s {it:.12}` lists them",
                    repository.display()
                )
            }));
        }
        lines.extend(self.disk.map(|disk| {
            format!("not all work could be saved, so the disk is kept as the checkpoint {disk}")
        }));
        f.write_str(&lines.join("\n"))
    }
}

impl Sandbox {
    /// Ends it, whatever state it is in, and removes its files and its automatic checkpoints. Its
    /// forks stay, and so do the checkpoints that were asked for.
    ///
    /// The work in its checkout is saved to its workspace first. If that fails, so does this, and the
    /// sandbox stays. [`removal`](Self::removal) has other choices, and says where the work is.
    pub async fn remove(&self) -> Result<()> {
        self.removal().await.map(drop)
    }

    /// [Removes](Self::remove) it, and says what it had that was never applied or submitted.
    pub fn removal(&self) -> Removal {
        let request = requests::Remove { sandbox: self.key(), force: false, keep_disk: false };
        Removal { sandbox: self.clone(), request }
    }
}

/// The request of [`Sandbox::removal`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Removal {
    sandbox: Sandbox,
    request: requests::Remove,
}

impl Removal {
    /// If its work cannot be saved, destroys that.
    pub fn force(mut self) -> Self {
        self.request.force = true;
        self
    }

    /// If its work cannot be saved, keeps its disk as a checkpoint, as an automatic removal does.
    pub fn keep_disk(mut self) -> Self {
        self.request.keep_disk = true;
        self
    }
}

impl IntoFuture for Removal {
    type Output = Result<Removed>;
    type IntoFuture = Pending<Removed>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            match self.sandbox.runtime().call::<op::RemoveSandbox>(self.request).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(Removed::default()),
                removed => removed,
            }
        })
    }
}
