//! Branches, commits, and what comes of submitting work.
//!
//! The functions here construct the types that users can only read.

mod names;

use std::fmt;

pub use names::{Branch, Commit};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A file that two sides have changed in ways that do not merge.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Conflict {
    /// From the top of the workspace.
    pub path: String,
    /// In Git's words.
    pub reason: String,
    /// There are none if the conflict is not one of lines, as when one side has deleted the file.
    pub hunks: Vec<Hunk>,
}

/// Lines that two sides have both changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Hunk {
    /// Where it is in the merged file, if the present side is taken throughout. The first line is 1.
    pub line: usize,
    /// What is there now.
    pub present: String,
    /// What the work has instead.
    pub proposed: String,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.path, self.reason)?;
        self.hunks.iter().try_for_each(|Hunk { line, present, proposed }| {
            writeln!(
                f,
                "<<<<<<< present, line {line}\n{present}=======\n{proposed}>>>>>>> proposed"
            )
        })
    }
}

/// What became of work that was submitted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "outcome", rename_all = "snake_case")]
#[non_exhaustive]
#[must_use = "the work may have been rejected"]
pub enum Submission {
    /// It is on the branch now.
    #[non_exhaustive]
    Landed {
        /// The branch's new head.
        head: Commit,
        /// Whether the branch had moved on, so that the head is a merge.
        merged: bool,
    },
    /// The branch had it already, and has not changed.
    #[non_exhaustive]
    AlreadyThere {
        /// The commit on the branch that has the same files.
        commit: Commit,
    },
    /// It conflicts with the branch, which has not changed.
    #[non_exhaustive]
    Rejected {
        /// The files.
        conflicts: Vec<Conflict>,
        /// The ref that keeps the work.
        kept: String,
    },
    /// One that a newer server has.
    #[doc(hidden)]
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl fmt::Display for Submission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Landed { head, merged: false } => write!(f, "landed as {head:.12}"),
            Self::Landed { head, .. } => {
                write!(f, "merged with newer work, and landed as {head:.12}")
            }
            Self::AlreadyThere { commit } => write!(f, "already there, as {commit:.12}"),
            Self::Rejected { conflicts, kept } => {
                conflicts.iter().try_for_each(|conflict| conflict.fmt(f))?;
                let first = if kept.starts_with("refs/heads/") { "merge that" } else { "sync" };
                write!(f, "rejected, and kept on {kept}: {first}, resolve the conflicts and submit")
            }
            Self::Unknown => f.write_str("an outcome that only a newer release knows"),
        }
    }
}

/// A [`Conflict`] with no hunks.
pub fn conflict(path: String, reason: String) -> Conflict {
    Conflict { path, reason, hunks: Vec::new() }
}

/// A [`Hunk`].
pub fn hunk(line: usize, present: String, proposed: String) -> Hunk {
    Hunk { line, present, proposed }
}

/// [`Submission::Landed`].
pub fn landed(head: Commit, merged: bool) -> Submission {
    Submission::Landed { head, merged }
}

/// [`Submission::AlreadyThere`].
pub fn already_there(commit: Commit) -> Submission {
    Submission::AlreadyThere { commit }
}

/// [`Submission::Rejected`].
pub fn rejected(conflicts: Vec<Conflict>, kept: String) -> Submission {
    Submission::Rejected { conflicts, kept }
}
