//! A sandbox's checkout of its workspace.

use std::path::PathBuf;

use base64::prelude::*;
use space_api::{errors::unexpected_reply, op, requests};
use space_core::Result;

use crate::{Applied, Commit, Sandbox, Submission, Synced};

impl Sandbox {
    /// Commits all changes in `/workspace`, and lands them on its branch, merged with what others
    /// have landed meanwhile. No hook runs. It is safe to repeat, after a rewind too.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// use space_sandbox::Submission;
    ///
    /// if let Submission::Rejected { .. } = sandbox.submit("Fix the parser").await? {
    ///     let to_resolve = sandbox.sync().await?.conflicts;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` if it has no workspace, and `PermissionDenied` for a branch or a path that it may
    /// not write. `Conflict` names files that cannot be submitted as they are. A merge conflict is no
    /// error, but a [`Submission`].
    pub async fn submit(&self, message: impl Into<String>) -> Result<Submission> {
        let request = requests::Submit { sandbox: self.key(), message: message.into() };
        self.runtime().call::<op::SubmitWork>(request).await
    }

    /// Merges its branch into `/workspace`. Changes that are in the way are committed first. Untracked
    /// and ignored files are left alone: if one is in the way, this fails and names it.
    pub async fn sync(&self) -> Result<Synced> {
        self.call::<op::SyncWork>().await
    }

    /// Saves `/workspace` as it is, without its ignored files, to `refs/space/ID/saved`. That also
    /// happens every minute in which it has changed, and before a pause, suspend, stop or removal.
    ///
    /// If a file cannot be read, the rest is saved, and this fails and names it.
    pub async fn save_work(&self) -> Result<Commit> {
        self.call::<op::SaveWork>().await
    }

    /// Its changes, as a patch that `git apply` takes: those that are not yet applied if its workspace
    /// came from a directory, and else those that are not yet on its branch.
    pub async fn diff(&self) -> Result<Vec<u8>> {
        let patch = self.call::<op::DiffWork>().await?;
        BASE64_STANDARD.decode(patch).map_err(|_| unexpected_reply())
    }

    /// Makes its [changes](Self::diff) in the directory that its workspace came from, merged with what
    /// has been done there since. It makes all of them or none, whatever stops it. The index and the
    /// branches there are not touched.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// runtime.workspaces().create("project").directory(".").await?;
    /// let sandbox = runtime.sandboxes().create("python").workspace("project").await?;
    /// sandbox.shell("black .").status().await?;
    /// println!("{:?}", sandbox.apply().await?.changed);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` if its workspace did not come from a directory. `Conflict` names files that are
    /// in the way or cannot be carried. Lines that both sides have changed are no error, but
    /// [`Applied::conflicts`].
    pub async fn apply(&self) -> Result<Applied> {
        self.call::<op::ApplyWork>().await
    }

    /// Puts its work on a new branch, and returns the repository that has that: the one that its
    /// workspace came from if that was the top of a checkout, and else the workspace. Without
    /// [changes](Self::diff) or new commits it makes no branch.
    pub async fn keep_work(&self, branch: &str) -> Result<Option<PathBuf>> {
        let request = requests::KeepWork { sandbox: self.key(), branch: branch.parse()? };
        self.runtime().call::<op::KeepWork>(request).await
    }
}
