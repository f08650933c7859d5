//! Has Git merge two commits, and reads its account of the conflicts.

use space_core::{
    Error, ErrorKind, Result,
    git::{conflict, hunk},
};

use crate::{Commit, Conflict, Hunk, Repository, git::fields};

/// How many files of a conflict have their hunks read. All are named.
const MAX_FILES: usize = 64;
/// How much text the hunks of one file have.
const MAX_TEXT: usize = 32 << 10;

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
        let mut conflicts: Vec<_> = paths.map(|path| conflict(path, String::new())).collect();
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
                None => conflicts
                    .extend(paths.into_iter().take(1).map(|it| conflict(it, reason.clone()))),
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
    let begin = format!("<<<<<<< {present}");
    let end = format!(">>>>>>> {proposed}");
    let mut lines = text.split_inclusive('\n');
    let mut hunks = Vec::new();
    let mut line = 1;
    let mut room = MAX_TEXT;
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
        hunks.push(hunk(line, present, proposed));
        line += middle;
    }
    hunks
}
