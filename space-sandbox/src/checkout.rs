//! A sandbox's checkout of its workspace.

use std::path::PathBuf;

use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::Result;
use space_git::{Changes, Commit, Conflict, Submission};

use crate::{
    Sandbox,
    api::{op, requests},
};

/// What came of [`Sandbox::sync`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Synced {
    /// The head of the branch that was brought in.
    pub head: Commit,
    /// The files that have conflict markers now. Edit them, and submit.
    pub conflicts: Vec<String>,
}

/// What came of [`Sandbox::apply`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[must_use = "there may be conflicts"]
pub struct Applied {
    /// The files that were added, changed or deleted, in order.
    pub paths: Vec<String>,
    /// Those that are new.
    #[serde(default)]
    pub added: Vec<String>,
    /// Those that have another content, mode or type.
    #[serde(default)]
    pub changed: Vec<String>,
    /// Those that are gone.
    #[serde(default)]
    pub deleted: Vec<String>,
    /// If there is one, no file was changed.
    pub conflicts: Vec<Conflict>,
}

impl From<Changes> for Applied {
    fn from(Changes { added, changed, deleted }: Changes) -> Self {
        let mut paths = [&added[..], &changed, &deleted].concat();
        paths.sort();
        Self { paths, added, changed, deleted, conflicts: Vec::new() }
    }
}

impl Sandbox {
    /// Commits all changes in `/workspace`, and lands them on its branch, merged with what others
    /// have landed meanwhile. No hook runs. It is safe to repeat, after a rewind too.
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
        BASE64_STANDARD.decode(patch).map_err(|_| crate::call::out_of_place())
    }

    /// Makes its [changes](Self::diff) in the directory that its workspace came from, merged with what
    /// has been done there since. It makes all of them or none, whatever stops it. The index and the
    /// branches there are not touched.
    pub async fn apply(&self) -> Result<Applied> {
        self.call::<op::ApplyWork>().await
    }

    /// Puts its work on a new branch, and returns the repository that has that: the one that its
    /// workspace came from if that was the top of a checkout, and else the workspace. Without
    /// [changes](Self::diff) it makes no branch.
    pub async fn keep_work(&self, branch: &str) -> Result<Option<PathBuf>> {
        let request = requests::KeepWork { sandbox: self.key(), branch: branch.parse()? };
        self.runtime().call::<op::KeepWork>(request).await
    }
}
