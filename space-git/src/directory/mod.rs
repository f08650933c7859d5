//! A project in a user's own directory. Its index and its checked-out branch are never touched.

mod apply;
mod credentials;
mod index;
mod journal;
mod plan;
mod snapshot;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

pub use apply::Changes;
use space_core::{Context, Error, ErrorKind, Result};

use crate::{Branch, Commit, Repository, git::Git};

/// A directory on the host, in a Git repository or not.
#[derive(Clone, Debug)]
pub struct Directory {
    path: PathBuf,
    /// Its place in its repository, which is empty at the top.
    prefix: Option<String>,
}

impl Directory {
    /// Looks at what `path` is.
    pub async fn open(path: &Path) -> Result<Self> {
        let real =
            async { tokio::fs::read_dir(path).await.and(tokio::fs::canonicalize(path).await) };
        let path =
            real.await.context(|| format!("cannot open the directory {}", path.display()))?;
        let prefix = match Git::as_user(&path).verb("rev-parse --show-prefix").text().await {
            Err(error) if error.message().contains("not a git repository") => None,
            prefix => Some(prefix?),
        };
        // To the repository around it, a directory that it ignores is empty.
        let is_ignored = match prefix.as_deref() {
            None | Some("") => false,
            Some(_) => Git::as_user(&path).verb("check-ignore --quiet .").ask().await?.0,
        };
        Ok(Self { path, prefix: prefix.filter(|_| !is_ignored) })
    }

    fn is_top(&self) -> bool {
        self.prefix.as_deref() == Some("")
    }

    /// What Git's index calls a path of this directory.
    fn name_in_index(&self, path: &Path) -> PathBuf {
        Path::new(self.prefix.as_deref().unwrap_or_default()).join(path)
    }

    /// A directory that has no repository borrows `repository`.
    fn git(&self, repository: &Repository) -> Git {
        let git = Git::as_user(&self.path);
        match self.prefix {
            Some(_) => git,
            None => git.env("GIT_DIR", repository.path()).env("GIT_WORK_TREE", &self.path),
        }
    }

    /// Makes a repository whose one branch has these files, and the `included` ones even if they are
    /// ignored or credentials. Also gives the credentials and submodules that were left out.
    pub async fn take(
        &self,
        path: &Path,
        included: &[PathBuf],
    ) -> Result<(Repository, Vec<String>)> {
        let mut left_out = Vec::new();
        let fill = async |repository: &Repository| {
            let mut branch = Branch::default();
            if self.is_top() {
                let current = self.git(repository).verb("branch --show-current").text().await?;
                branch = current.parse().unwrap_or(branch);
            }
            let snapshot = self.snapshot(repository, included).await?;
            left_out = snapshot.left_out;
            repository.set(&branch.reference(), &snapshot.commit).await?;
            Ok(branch)
        };
        match Repository::make(path, fill).await {
            Ok(repository) => Ok((repository, left_out)),
            Err(error) => Err(error.during(format!("cannot take in {}", self.path.display()))),
        }
    }

    /// Makes a new branch at `work` in its repository. Says whether it could: a directory that is not
    /// the top of one has no history that the work would fit.
    pub async fn leave(
        &self,
        repository: &Repository,
        work: &Commit,
        branch: &Branch,
    ) -> Result<bool> {
        if !self.is_top() {
            return Ok(false);
        }
        let git = || self.git(repository);
        let fetch = git().setting("protocol.version=2");
        let fetch =
            fetch.verb("fetch --quiet --no-tags --no-write-fetch-head --no-recurse-submodules --");
        fetch.arg(repository.path()).arg(work).run().await?;
        if git().verb("branch --show-current").text().await? == branch.as_str()
            || git().verb("show-ref --quiet --verify").arg(branch.reference()).ask().await?.0
        {
            let message = format!("{} has a branch {branch} already", self.path.display());
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        git().verb("update-ref").arg(branch.reference()).arg(work).arg("").run().await.map(|_| true)
    }
}
