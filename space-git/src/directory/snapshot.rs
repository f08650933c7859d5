//! Copies a directory's files into a workspace as a commit.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use space_core::{Result, blocking};

use super::{
    Directory,
    credentials::is_credential,
    index::{Index, path},
    journal::inspect,
};
use crate::{
    Commit, Repository, Upstream,
    git::{raw_fields, terminated},
    tree::{Entry, UNCOMMITTED},
};

pub(super) struct Snapshot {
    pub(super) commit: Commit,
    /// The credentials and submodules whose files it lacks.
    pub(super) left_out: Vec<String>,
}

impl Directory {
    /// Its files as they are now, without the ignored ones and the untracked credentials, unless
    /// they are `included`. History comes along only from the top of a repository, as it has the
    /// files of the whole.
    pub(super) async fn snapshot(
        &self,
        repository: &Repository,
        included: &[PathBuf],
    ) -> Result<Snapshot> {
        let index = Index::of_user(self, repository).await?;
        // `git add -N` has put no content in the repository.
        let intended = index.git().verb("diff-files --name-only --relative --diff-filter=A -z");
        let intended = intended.run().await?;
        let mut untracked = index.untracked(&["--exclude-standard".as_ref()]).await?;
        let ignored = index.ignored_by_nested(&untracked).await?;
        untracked.extend(raw_fields(&intended).map(path));
        let included = index.untracked_in(included).await?;
        let root = self.path.clone();
        let find =
            move || Vec::from_iter(untracked.into_iter().filter(|it| is_credential(&root, it)));
        let mut credentials = blocking(find).await;
        credentials.retain(|it| !included.contains(it));

        let exclusions = credentials
            .iter()
            .chain(&ignored)
            .map(|it| OsString::from_iter([OsStr::new(":(exclude,literal)"), it.as_os_str()]));
        let add = index.git().verb("add --all --pathspec-from-file=- --pathspec-file-nul");
        add.input(terminated(exclusions.chain([".".into()]))).run().await?;
        index.add(&included).await?;
        let commit = self.commit(&index, &index.write_tree().await?).await?;
        if self.prefix.is_some() {
            let top = self.git(repository).verb("rev-parse --absolute-git-dir").text().await?;
            let refspec = format!("+{commit}:refs/space/directory");
            Upstream { location: top, token: None }.fetch(repository, &[&refspec]).await?;
        }
        let credentials = credentials.iter().map(|it| it.to_string_lossy().into_owned());
        Ok(Snapshot { commit, left_out: credentials.chain(index.gitlinks().await?).collect() })
    }

    /// The user's `HEAD` if that has these files, and else a new commit on it.
    async fn commit(&self, index: &Index<'_>, tree: &str) -> Result<Commit> {
        let mut head = String::new();
        if self.is_top() {
            let list = index.git().verb("rev-list --ignore-missing --max-count=1 --format=%H:%T");
            head = list.args(["--no-commit-header", "HEAD", "--"]).text().await?;
        }
        match head.split_once(':') {
            Some((head, same)) if same == tree => head.parse(),
            head => {
                let commit = index.git().verb("commit-tree --no-gpg-sign -m");
                let parent = head.into_iter().flat_map(|(head, _)| ["-p", head]);
                commit.args([UNCOMMITTED, tree]).args(parent).text().await?.parse()
            }
        }
    }

    /// The tree of a snapshot, with each of the `known` files read from the disk. Git may not have
    /// looked at one, because it is ignored or assumed unchanged.
    pub(super) async fn reread(
        &self,
        repository: &Repository,
        snapshot: &Commit,
        known: &[(&Path, &Entry)],
    ) -> Result<String> {
        let index = Index::of_tree(self, repository, snapshot.as_str()).await?;
        let mut files = Vec::new();
        let mut links = Vec::new();
        for &(path, entry) in known {
            match inspect(&self.path, path)? {
                Some(found) if found.is_file() => files.push((path, entry)),
                Some(found) if found.is_symlink() => links.push((path, entry)),
                _ => {}
            }
        }
        index.set(files.iter().chain(&links).copied()).await?;
        // A file that is byte for byte what was applied is unchanged, whatever a filter makes of it.
        let ids = index.hash(files.iter().map(|(path, _)| self.path.join(path)), false).await?;
        let changed = files.iter().zip(ids).filter(|((_, entry), id)| entry.id != *id);
        let changed = BTreeMap::from_iter(changed.map(|((path, _), id)| (*path, id)));
        index.add(changed.keys().chain(links.iter().map(|(path, _)| path))).await?;
        index.keep_what_filters_drop(&changed).await?;
        index.write_tree().await
    }
}
