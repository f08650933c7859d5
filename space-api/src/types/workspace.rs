//! Workspaces, and what becomes of the work in a checkout.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId,
    git::{Commit, Conflict},
};

reply! {
    /// A Git repository on the host, of which sandboxes have checkouts.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Workspace, built from WorkspaceFields {
        /// Its name.
        pub name: String,
        /// The bare repository, on the runtime's host. Any Git can clone it.
        pub path: PathBuf,
        /// The branch that a checkout is on by default.
        pub branch: String,
        /// The head of each branch.
        pub heads: BTreeMap<String, Commit>,
        /// The repository that it was taken from.
        pub upstream: Option<String>,
        /// The directory that it was taken from.
        pub directory: Option<PathBuf>,
        /// The untracked credentials and the submodules in that directory, whose files it lacks.
        #[serde(default)]
        pub left_out: Vec<String>,
    }
}

reply! {
    /// What came of `Sandbox::sync`.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Synced, built from SyncedFields {
        /// The head of the branch that was brought in.
        pub head: Commit,
        /// The files that have conflict markers now. Edit them, and submit.
        pub conflicts: Vec<String>,
    }
}

reply! {
    /// What came of `Sandbox::apply`.
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    #[must_use = "there may be conflicts"]
    pub struct Applied, built from AppliedFields {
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
}

reply! {
    /// What a removal has left of a sandbox's work. As text it says where that is, or is empty.
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Removed, built from RemovedFields {
        /// Its saved work, if some of that was never applied or submitted.
        pub pending: Option<PendingWork>,
        /// The checkpoint that has its disk, if its work could not be saved.
        pub disk: Option<CheckpointId>,
    }
}

reply! {
    /// Work that is saved in a workspace, and is neither in the directory nor on the branch.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct PendingWork, built from PendingWorkFields {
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
}

impl fmt::Display for Removed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        if let Some(PendingWork { repository, directory, base, commit, files, branches, .. }) =
            &self.pending
        {
            if *files > 0 {
                let files = if *files == 1 { "1 file".into() } else { format!("{files} files") };
                let never = if directory.is_some() { "applied" } else { "submitted" };
                let path = repository.display();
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
