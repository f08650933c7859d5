//! Has Git merge two commits, and reads its account of the conflicts.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Result};

use crate::{Commit, Repository, git::fields};

/// How many files of a conflict have their hunks read. All are named.
const MAX_FILES: usize = 64;
/// How much text the hunks of one file have.
const MAX_TEXT: usize = 32 << 10;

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

impl Repository {
    /// The tree that has the changes of both.
    pub(crate) async fn merge(
        &self,
        present: &Commit,
        proposed: &Commit,
    ) -> Result<Result<String, Vec<Conflict>>> {
        let merge = self.git().verb("merge-tree --write-tree --name-only -z");
        let (is_clean, output) = merge.args([present, proposed]).ask().await?;
        let mut fields = fields(&output);
        let silent = || Error::new(ErrorKind::CommandFailed, "git merge-tree gave no tree");
        let tree = fields.next().ok_or_else(silent)?;
        if is_clean {
            return Ok(Ok(tree));
        }
        let paths = fields.by_ref().take_while(|path| !path.is_empty());
        let conflict = |path| Conflict { path, reason: String::new(), hunks: Vec::new() };
        let mut conflicts: Vec<_> = paths.map(conflict).collect();
        while let Some(count) = fields.next().and_then(|count| count.parse().ok()) {
            let paths: Vec<_> = fields.by_ref().take(count).collect();
            let (Some(kind), Some(reason)) = (fields.next(), fields.next()) else { break };
            if !kind.starts_with("CONFLICT") {
                continue;
            }
            let reason = reason.trim().replace(present.as_str(), "the present");
            let reason = reason.replace(proposed.as_str(), "the work");
            // A conflict between directories is on no list of files.
            match conflicts.iter_mut().find(|conflict| paths.contains(&conflict.path)) {
                Some(conflict) => conflict.reason = reason,
                None => conflicts.extend(
                    paths
                        .into_iter()
                        .take(1)
                        .map(|it| Conflict { reason: reason.clone(), ..conflict(it) }),
                ),
            }
        }
        for conflict in conflicts.iter_mut().take(MAX_FILES) {
            let read = self.git().verb("cat-file blob").arg(format!("{tree}:{}", conflict.path));
            // What is not a file in the merged tree has no lines.
            let text = read.run().await.unwrap_or_default();
            conflict.hunks = hunks(&String::from_utf8_lossy(&text), present, proposed);
        }
        Ok(Err(conflicts))
    }
}

/// Git labels its markers with the commits' ids, which no file in those commits can contain.
fn hunks(text: &str, present: &Commit, proposed: &Commit) -> Vec<Hunk> {
    let (begin, end) = (format!("<<<<<<< {present}"), format!(">>>>>>> {proposed}"));
    let (mut lines, mut hunks) = (text.split_inclusive('\n'), Vec::new());
    let (mut line, mut room) = (1, MAX_TEXT);
    while room > 0 {
        line += lines.by_ref().take_while(|it| !it.starts_with(&begin)).count();
        let both: Vec<_> = lines.by_ref().take_while(|it| !it.starts_with(&end)).collect();
        let Some(middle) = both.iter().position(|it| it.trim_end() == "=======") else { break };
        let [present, proposed] = [&both[..middle], &both[middle + 1..]].map(|side| {
            let mut side = side.concat();
            if side.len() > MAX_TEXT / 2 {
                side.replace_range(side.floor_char_boundary(MAX_TEXT / 2).., "…\n");
            }
            room = room.saturating_sub(side.len());
            side
        });
        hunks.push(Hunk { line, present, proposed });
        line += middle;
    }
    hunks
}
