//! The entries in which two of Git's trees differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Component, PathBuf},
};

use space_core::{Error, ErrorKind, Result};

use crate::{Commit, Repository, git::raw_fields};

pub(crate) const EMPTY_BLOB: &str = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391";
/// The subject of the commit that has what a user had not committed.
pub(crate) const UNCOMMITTED: &str = "Work that was not committed";
const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";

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
    pub async fn count_changes(&self, from: &Commit, to: &Commit) -> Result<usize> {
        Ok(self.differences(from, to).await?.len())
    }

    /// The files that one commit has, and a later one lacks.
    pub async fn deleted_files(&self, from: &Commit, to: &Commit) -> Result<Vec<PathBuf>> {
        let differences = self.differences(from, to).await?;
        Ok(differences.into_iter().filter(|it| it.new.is_none()).map(|it| it.path).collect())
    }

    /// Fails if `work` does not descend from `taken` and reverts the user's uncommitted changes. The
    /// sandbox sees those as an ordinary last commit, but the user has no other copy.
    pub async fn check_uncommitted_work_is_kept(
        &self,
        taken: &Commit,
        base: &Commit,
        work: &Commit,
    ) -> Result<()> {
        if self.contains(work, taken).await?
            || self.git().verb("log -1 --format=%s").arg(taken).text().await? != UNCOMMITTED
        {
            return Ok(());
        }
        let before = self.taken_on(taken).await?.1.into_iter().map(|it| (it.path, it.old));
        let before = BTreeMap::from_iter(before);
        let mut undone = self.differences(base, work).await?;
        undone.retain(|it| before.get(&it.path) == Some(&it.new));
        if undone.is_empty() {
            return Ok(());
        }
        let paths = Vec::from_iter(undone.iter().take(20).map(|it| &it.path));
        let message = format!(
            "the sandbox has dropped the commit that has your uncommitted work, so an apply would undo that in {paths:?}"
        );
        Err(Error::new(ErrorKind::Conflict, message).with_remedy(format!(
            "in the sandbox, `git checkout {taken:.12} -- PATH` brings a file back, and \
             `git reset --soft {taken:.12}` says that this is meant"
        )))
    }

    /// The commit before the one that a directory was `taken` as, and what differs from that.
    async fn taken_on(&self, taken: &Commit) -> Result<(Option<Commit>, Vec<Difference>)> {
        let parent = self.resolve(&format!("{taken}^")).await?;
        let from = parent.as_ref().map_or(EMPTY_TREE, Commit::as_str);
        self.differences(from, taken).await.map(|differences| (parent, differences))
    }

    /// A commit on `parents` with the tree of `commit` minus `paths`, or `commit` if `paths` is empty.
    pub async fn without(
        &self,
        commit: &Commit,
        paths: &[PathBuf],
        parents: &[&Commit],
    ) -> Result<Commit> {
        if paths.is_empty() {
            return Ok(commit.clone());
        }
        let scratch = tempfile::tempdir()?;
        let git = || self.git().env("GIT_INDEX_FILE", scratch.path().join("index"));
        git().verb("read-tree").arg(commit).run().await?;
        let removal = |path: &PathBuf| {
            [b"0 ", EMPTY_BLOB.as_bytes(), b"\t", path.as_os_str().as_bytes(), b"\0"].concat()
        };
        let removals = Vec::from_iter(paths.iter().flat_map(removal));
        git().verb("update-index -z --index-info").input(removals).run().await?;
        let tree = git().verb("write-tree").text().await?;
        self.commit(&tree, parents, "SPACE", "Work from a sandbox").await
    }

    /// `work` for a branch that may be pushed. If a directory was `taken` with `included` files that
    /// its repository does not track, this is one commit that neither has them nor descends from
    /// them. There is none if the work has changed one of those.
    pub async fn without_included(
        &self,
        taken: &Commit,
        work: &Commit,
        included: &[PathBuf],
    ) -> Result<Option<Commit>> {
        let plain = |path: &PathBuf| -> PathBuf {
            path.components().filter(|it| *it != Component::CurDir).collect()
        };
        let included = Vec::from_iter(included.iter().map(plain));
        let (parent, added) = self.taken_on(taken).await?;
        let added = added.into_iter().filter(|it| it.old.is_none()).map(|it| it.path);
        let private = added.filter(|path| included.iter().any(|it| path.starts_with(it)));
        let private = BTreeSet::from_iter(private);
        if self.differences(taken, work).await?.iter().any(|it| private.contains(&it.path)) {
            return Ok(None);
        }
        self.without(work, &Vec::from_iter(private), &Vec::from_iter(&parent)).await.map(Some)
    }
}
