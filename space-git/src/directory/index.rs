//! A temporary Git index for the files of a directory, so that the user's own is never written.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Component, Path, PathBuf},
};

use space_core::{Context, Error, ErrorKind, Result};
use tempfile::TempDir;

use super::Directory;
use crate::{
    Repository,
    git::{Git, fields, raw_fields, terminated},
    tree::{EMPTY_BLOB, Entry},
};

pub(super) struct Index<'a> {
    directory: &'a Directory,
    repository: &'a Repository,
    scratch: TempDir,
    /// Whether its objects are the workspace's, and not those of the user's repository.
    is_of_workspace: bool,
}

impl<'a> Index<'a> {
    /// A copy of the user's own, which knows the files that have not changed.
    pub(super) async fn of_user(
        directory: &'a Directory,
        repository: &'a Repository,
    ) -> Result<Self> {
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

    pub(super) async fn set(
        &self,
        entries: impl IntoIterator<Item = (&Path, &Entry)>,
    ) -> Result<()> {
        let line = |(path, Entry { mode, id }): (&Path, &Entry)| {
            let mut line = OsString::from(format!("{mode} {id}\t"));
            line.push(self.directory.name_in_index(path));
            line
        };
        let lines = terminated(entries.into_iter().map(line));
        self.git().verb("update-index -z --index-info").input(lines).run().await.map(drop)
    }

    /// Reads these files, whatever the ignore rules say.
    pub(super) async fn add(&self, paths: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        let add = self.git().verb("update-index --add --replace -z --stdin");
        add.input(terminated(paths)).run().await.map(drop)
    }

    pub(super) async fn write_tree(&self) -> Result<String> {
        self.git().verb("write-tree").args(self.prefix()).text().await
    }

    /// The untracked files that `selection` has `ls-files` list, those in nested repositories included.
    pub(super) async fn untracked(&self, selection: &[&OsStr]) -> Result<Vec<PathBuf>> {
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

    /// The paths with any of these untracked files that a repository within the directory ignores by
    /// rules of its own, such as its `info/exclude`.
    pub(super) async fn ignored_by_nested(&self, files: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let root = &self.directory.path;
        let paths = BTreeSet::from_iter(files.iter().flat_map(|it| it.ancestors()));
        let is_nested = |it: &&&Path| it.parent().is_some() && root.join(it).join(".git").exists();
        let mut ignored = Vec::new();
        for top in Vec::from_iter(paths.iter().filter(is_nested)) {
            let list = Git::as_user(&root.join(top));
            let list = list.verb("ls-files -z --others --ignored --exclude-standard --directory");
            let listed = match list.run().await {
                Err(error) if error.message().contains("not a git repository") => continue,
                listed => listed?,
            };
            ignored.extend(raw_fields(&listed).map(|it| top.join(path(it))));
        }
        ignored.retain(|it| paths.contains(&**it));
        Ok(ignored)
    }

    /// The untracked files at or below each of `paths`, ignored or not.
    pub(super) async fn untracked_in(&self, paths: &[PathBuf]) -> Result<BTreeSet<PathBuf>> {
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

    /// The ids of these files as they are, with no filter.
    pub(super) async fn hash(
        &self,
        files: impl Iterator<Item = PathBuf>,
        store: bool,
    ) -> Result<Vec<String>> {
        let hash = self.git().verb("hash-object --no-filters --stdin-paths");
        let names = String::from_iter(files.map(|it| quoted(&it)));
        let ids = hash.args(store.then_some("-w")).input(names).text().await?;
        Ok(ids.lines().map(String::from).collect())
    }

    /// Stages the raw content of each file that does not survive a round trip through Git's filters. A
    /// filter may strip a notebook's outputs or a local setting, and a merge then keeps those.
    pub(super) async fn keep_what_filters_drop(
        &self,
        files: &BTreeMap<&Path, String>,
    ) -> Result<()> {
        let list = self.git().verb("check-attr -z --stdin filter").input(terminated(files.keys()));
        let listed = list.run().await?;
        let listed = Vec::from_iter(raw_fields(&listed));
        let has_filter = |[_, _, value]: &&[&[u8]; 3]| !matches!(*value, b"unspecified" | b"unset");
        let filtered = listed.as_chunks().0.iter().filter(has_filter);
        let filtered = Vec::from_iter(filtered.map(|[name, ..]| path(name)));
        if filtered.is_empty() {
            return Ok(());
        }
        let copies = self.scratch.path().join("copies/");
        let prefix = OsString::from_iter(["--prefix=".as_ref(), copies.as_os_str()]);
        let copy = self.git().verb("checkout-index -z --stdin").arg(prefix);
        copy.input(terminated(&filtered)).run().await?;
        let copies = filtered.iter().map(|it| copies.join(self.directory.name_in_index(it)));
        let ids = self.hash(copies, false).await?;
        let lossy =
            filtered.iter().zip(ids).filter(|(path, id)| files.get(path.as_path()) != Some(id));
        let mut entries = Vec::new();
        for (path, _) in lossy {
            let file = self.directory.path.join(path);
            let mode = if file.metadata()?.mode() & 0o100 == 0 { "100644" } else { "100755" };
            let id = self.hash([file].into_iter(), true).await?.concat();
            entries.push((path.as_path(), Entry { mode: mode.into(), id }));
        }
        self.set(entries.iter().map(|(path, entry)| (*path, entry))).await
    }

    pub(super) async fn gitlinks(&self) -> Result<Vec<String>> {
        let listed = self.git().verb("ls-files --stage -z").run().await?;
        let links = fields(&listed).filter(|entry| entry.starts_with("160000 "));
        Ok(links.filter_map(|entry| Some(format!("{}/", entry.split_once('\t')?.1))).collect())
    }
}

pub(super) fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// A path on a line of its own, as `--stdin-paths` reads it.
fn quoted(path: &Path) -> String {
    let octal = path.as_os_str().as_bytes().iter().map(|byte| format!("\\{byte:03o}"));
    format!("\"{}\"\n", String::from_iter(octal))
}
