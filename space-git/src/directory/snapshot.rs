//! Copies a directory's files into a workspace as a commit, through an index of its own.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use space_core::{Context, Error, ErrorKind, Result, blocking};
use tempfile::TempDir;

use super::{Directory, credentials::is_credential, journal::inspect};
use crate::{
    Commit, Repository, Upstream,
    git::{Git, fields, raw_fields, terminated},
    tree::{EMPTY_BLOB, Entry},
};

const UNCOMMITTED: &str = "Work that was not committed";

pub(super) struct Snapshot {
    pub(super) commit: Commit,
    /// The credentials and submodules whose files it lacks.
    pub(super) left_out: Vec<String>,
}

/// A temporary index for the files of a directory.
pub(super) struct Index<'a> {
    directory: &'a Directory,
    repository: &'a Repository,
    scratch: TempDir,
    /// Whether its objects are the workspace's, and not those of the user's repository.
    is_of_workspace: bool,
}

impl<'a> Index<'a> {
    /// A copy of the user's own, which knows the files that have not changed.
    async fn of_user(directory: &'a Directory, repository: &'a Repository) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let index = Self { directory, repository, scratch, is_of_workspace: false };
        if directory.prefix.is_some() {
            let own = directory.git(repository).verb("rev-parse --git-path index").text().await?;
            let own = directory.path.join(own);
            if own.exists() {
                // Git trusts the times in an index only if the index is younger.
                let time = std::fs::metadata(&own)?.modified()?;
                tokio::fs::copy(&own, index.path()).await?;
                std::fs::File::open(index.path())?.set_modified(time)?;
            }
        }
        Ok(index)
    }

    /// One that has a tree of the workspace in the directory's place.
    pub(super) async fn of_tree(
        directory: &'a Directory,
        repository: &'a Repository,
        tree: &str,
    ) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let index = Self { directory, repository, scratch, is_of_workspace: true };
        index.git().verb("read-tree").args(index.prefix()).arg(tree).run().await?;
        Ok(index)
    }

    fn path(&self) -> PathBuf {
        self.scratch.path().join("index")
    }

    fn prefix(&self) -> Option<String> {
        let prefix = self.directory.prefix.as_ref().filter(|it| !it.is_empty());
        prefix.map(|it| format!("--prefix={it}"))
    }

    /// Git with the user's filters and ignore rules.
    pub(super) fn git(&self) -> Git {
        let git = self.directory.git(self.repository).env("GIT_INDEX_FILE", self.path());
        let git = git.setting("core.splitIndex=false").signed("SPACE");
        match self.is_of_workspace {
            true => git
                .env("GIT_OBJECT_DIRECTORY", self.repository.path().join("objects"))
                .setting("core.sparseCheckout=false"),
            false => git,
        }
    }

    async fn set(&self, entries: impl IntoIterator<Item = (&Path, &Entry)>) -> Result<()> {
        let line = |(path, Entry { mode, id }): (&Path, &Entry)| {
            let mut line = OsString::from(format!("{mode} {id}\t"));
            line.push(self.directory.name_in_index(path));
            line
        };
        let lines = terminated(entries.into_iter().map(line));
        self.git().verb("update-index -z --index-info").input(lines).run().await.map(drop)
    }

    /// Reads these files, whatever the ignore rules say.
    async fn add(&self, paths: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        let add = self.git().verb("update-index --add --replace -z --stdin");
        add.input(terminated(paths)).run().await.map(drop)
    }

    async fn write_tree(&self) -> Result<String> {
        self.git().verb("write-tree").args(self.prefix()).text().await
    }

    /// The untracked files that `selection` has `ls-files` list, those in nested repositories included.
    async fn untracked(&self, selection: &[&OsStr]) -> Result<Vec<PathBuf>> {
        let placeholder = Entry { mode: "100644".into(), id: EMPTY_BLOB.into() };
        let mut entered = BTreeSet::new();
        loop {
            let list = self.git().arg("--literal-pathspecs").verb("ls-files --others -z");
            let listed = list.args(selection).run_on_all_files().await?;
            let nested = raw_fields(&listed).filter(|it| it.ends_with(b"/")).map(path);
            let nested: Vec<_> = nested.map(|it| it.join(".space-placeholder")).collect();
            let Some(first) = nested.first() else {
                return Ok(raw_fields(&listed).map(path).collect());
            };
            if !entered.insert(first.clone()) {
                let message = format!("Git does not enter {:?}", first.with_file_name(""));
                return Err(Error::new(ErrorKind::CommandFailed, message));
            }
            // Git enters a directory that has a tracked file. Adding all drops this one again.
            self.set(nested.iter().map(|it| (&**it, &placeholder))).await?;
        }
    }

    /// The untracked files at or below each of `paths`, ignored or not.
    async fn untracked_in(&self, paths: &[PathBuf]) -> Result<BTreeSet<PathBuf>> {
        let mut files = BTreeSet::new();
        for named in paths {
            let refused = || format!("cannot include {}", named.display());
            if named.components().any(|it| !matches!(it, Component::Normal(_) | Component::CurDir))
            {
                let message = "name it from the top of the directory, and without ..";
                return Err(Error::new(ErrorKind::InvalidInput, message).during(refused()));
            }
            self.directory.path.join(named).symlink_metadata().context(refused)?;
            files.extend(self.untracked(&["--".as_ref(), named.as_os_str()]).await?);
        }
        Ok(files)
    }

    async fn gitlinks(&self) -> Result<Vec<String>> {
        let listed = self.git().verb("ls-files --stage -z").run().await?;
        let links = fields(&listed).filter(|entry| entry.starts_with("160000 "));
        Ok(links.filter_map(|entry| Some(format!("{}/", entry.split_once('\t')?.1))).collect())
    }
}

fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// A path on a line of its own, as `--stdin-paths` reads it.
fn quoted(path: &Path) -> String {
    let octal = path.as_os_str().as_bytes().iter().map(|byte| format!("\\{byte:03o}"));
    format!("\"{}\"\n", String::from_iter(octal))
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
        let untracked = index.untracked(&["--exclude-standard".as_ref()]).await?;
        let included = index.untracked_in(included).await?;
        let root = self.path.clone();
        let find =
            move || Vec::from_iter(untracked.into_iter().filter(|it| is_credential(&root, it)));
        let mut credentials = blocking(find).await;
        credentials.retain(|it| !included.contains(it));

        let exclusions = credentials
            .iter()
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
        let (mut files, mut links) = (Vec::new(), Vec::new());
        for &(path, entry) in known {
            match inspect(&self.path, path)? {
                Some(found) if found.is_file() => files.push((path, entry)),
                Some(found) if found.is_symlink() => links.push((path, entry)),
                _ => {}
            }
        }
        index.set(files.iter().chain(&links).copied()).await?;
        // A file that is byte for byte what was applied is unchanged, whatever a filter makes of it.
        let names = files.iter().map(|(path, _)| quoted(&self.path.join(path)));
        let hash = index.git().verb("hash-object --no-filters --stdin-paths");
        let ids = hash.input(String::from_iter(names)).text().await?;
        let changed = files.iter().zip(ids.lines()).filter(|((_, entry), id)| entry.id != *id);
        let changed = changed.map(|((path, _), _)| *path);
        index.add(changed.chain(links.iter().map(|(path, _)| *path))).await?;
        index.write_tree().await
    }
}
