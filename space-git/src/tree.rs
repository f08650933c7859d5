//! The entries in which two of Git's trees differ.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use space_core::{Error, ErrorKind, Result};

use crate::{Repository, git::raw_fields};

/// What a tree has at a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) mode: String,
    pub(crate) id: String,
}

impl Entry {
    fn parse(mode: &str, id: &str) -> Option<Self> {
        (mode != "000000").then(|| Self { mode: mode.into(), id: id.into() })
    }

    /// Whether it stands for a commit of another repository, as a submodule does.
    pub(crate) fn is_gitlink(&self) -> bool {
        self.mode == "160000"
    }

    pub(crate) fn is_executable(&self) -> bool {
        self.mode == "100755"
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Difference {
    pub(crate) path: PathBuf,
    pub(crate) old: Option<Entry>,
    pub(crate) new: Option<Entry>,
}

impl Repository {
    /// Each path that differs between two commits or trees. A rename is a deletion and an addition.
    pub(crate) async fn differences(
        &self,
        from: impl AsRef<OsStr>,
        to: impl AsRef<OsStr>,
    ) -> Result<Vec<Difference>> {
        let diff = self.git().verb("diff-tree -r --raw --no-renames -z").arg(from).arg(to);
        let output = diff.run().await?;
        let fields: Vec<_> = raw_fields(&output).collect();
        let parse = |[head, path]: &[&[u8]; 2]| {
            let words: Vec<_> = str::from_utf8(head.strip_prefix(b":")?).ok()?.split(' ').collect();
            let [old_mode, new_mode, old_id, new_id, _status] = words[..] else { return None };
            Some(Difference {
                path: OsStr::from_bytes(path).into(),
                old: Entry::parse(old_mode, old_id),
                new: Entry::parse(new_mode, new_id),
            })
        };
        let differences: Option<_> = fields.as_chunks().0.iter().map(parse).collect();
        differences
            .ok_or_else(|| Error::new(ErrorKind::CommandFailed, "git diff-tree gave no list"))
    }

    /// How many paths differ between two commits.
    pub async fn count_changes(&self, from: &crate::Commit, to: &crate::Commit) -> Result<usize> {
        Ok(self.differences(from, to).await?.len())
    }
}
