//! A project in a user's own directory. Its index and its checked-out branch are never touched.

use std::path::{Path, PathBuf};

use space_core::{Context, Error, ErrorKind, Result};

use crate::{
    Branch, Commit, Conflict, Repository, Upstream,
    git::{Git, fields},
};

const UNCOMMITTED: &str = "Work that was not committed";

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

    /// A directory that has no repository borrows `repository`.
    fn git(&self, repository: &Repository) -> Git {
        let git = Git::as_user(&self.path);
        match self.prefix {
            Some(_) => git,
            None => git.env("GIT_DIR", repository.path()).env("GIT_WORK_TREE", &self.path),
        }
    }

    /// Copies its files as they are now, without the ignored ones, into `repository` as a commit.
    /// History comes along only from the top of a repository, as it has the files of the whole.
    async fn snapshot(&self, repository: &Repository) -> Result<Commit> {
        let scratch = tempfile::tempdir()?;
        let index = scratch.path().join("index");
        let git = || self.git(repository).env("GIT_INDEX_FILE", &index).signed("SPACE");
        let mut head = None;
        if self.prefix.is_some() {
            let own = self.git(repository).verb("rev-parse --git-path index").text().await?;
            let own = self.path.join(own);
            if own.exists() {
                // Git trusts the times in an index only if the index is younger.
                let time = std::fs::metadata(&own)?.modified()?;
                tokio::fs::copy(&own, &index).await?;
                std::fs::File::open(&index)?.set_modified(time)?;
            }
            let list = git().verb("rev-list --ignore-missing --max-count=1 --format=%H:%T");
            head = Some(list.args(["--no-commit-header", "HEAD", "--"]).text().await?);
        }
        let head = head.as_ref().and_then(|it| it.split_once(':')).filter(|_| self.is_top());
        git().verb("add --all -- .").run().await?;
        let prefix =
            self.prefix.iter().filter(|it| !it.is_empty()).map(|it| format!("--prefix={it}"));
        let tree = git().verb("write-tree").args(prefix).text().await?;
        let commit = match head {
            Some((head, same)) if same == tree => head.to_owned(),
            _ => {
                let commit = git().verb("commit-tree --no-gpg-sign -m").args([UNCOMMITTED, &tree]);
                commit.args(head.iter().flat_map(|(head, _)| ["-p", head])).text().await?
            }
        };
        if self.prefix.is_some() {
            let top = self.git(repository).verb("rev-parse --absolute-git-dir").text().await?;
            let refspec = format!("+{commit}:refs/space/directory");
            Upstream { location: top, token: None }.fetch(repository, &[&refspec]).await?;
        }
        commit.parse()
    }

    /// Makes a repository whose one branch has these files.
    pub async fn take(&self, path: &Path) -> Result<Repository> {
        let fill = async |repository: &Repository| {
            let mut branch = Branch::default();
            if self.is_top() {
                let current = self.git(repository).verb("branch --show-current").text().await?;
                branch = current.parse().unwrap_or(branch);
            }
            repository.set(&branch.reference(), &self.snapshot(repository).await?).await?;
            Ok(branch)
        };
        let taken = Repository::make(path, fill).await;
        taken.map_err(|error| error.during(format!("cannot take in {}", self.path.display())))
    }

    /// Makes the changes from `base` to `work` in its files, merged with what the user has done since.
    /// Returns the paths that it changed. With a conflict it changes none.
    pub async fn apply(
        &self,
        repository: &Repository,
        base: &Commit,
        work: &Commit,
    ) -> Result<Result<Vec<String>, Vec<Conflict>>> {
        let now = self.snapshot(repository).await?;
        // Commits that are made for the purpose give Git the base to merge from.
        let on_base = async |commit: &Commit| {
            repository.commit(&format!("{commit}^{{tree}}"), &[base], "SPACE", "Apply").await
        };
        let tree = match repository.merge(&on_base(&now).await?, &on_base(work).await?).await? {
            Ok(tree) => tree,
            Err(conflicts) => return Ok(Err(conflicts)),
        };
        let diff = |form| repository.git().verb(form).arg(&now).arg(&tree).run();
        let paths: Vec<_> = fields(&diff("diff-tree -r --name-only -z").await?).collect();
        if !paths.is_empty() {
            let patch = diff("diff-tree -r --patch --binary").await?;
            let prefix = self.prefix.iter().map(|it| format!("--directory={it}"));
            let apply = self.git(repository).verb("apply --whitespace=nowarn").args(prefix);
            apply.input(patch).run().await?;
        }
        Ok(Ok(paths))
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
