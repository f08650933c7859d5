//! A bare repository, and what can be read of it.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak, atomic::AtomicU32},
};

use async_trait::async_trait;
use space_core::{Context, Error, ErrorKind, Result, SandboxId, blocking};

use crate::{Branch, Commit, Mark, git::Git};

/// A workspace's repository. Clones of this share its queues, so a process opens it once.
#[derive(Clone, Debug)]
pub struct Repository(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    path: PathBuf,
    /// Tokio's mutex is fair, so that it is a queue.
    pub(crate) queues: Mutex<HashMap<Branch, Weak<tokio::sync::Mutex<()>>>>,
    pub(crate) pushes: AtomicU32,
    pub(crate) ref_store: Option<Arc<dyn RefStore>>,
}

/// What decides where the refs of a mirror point.
#[async_trait]
pub trait RefStore: std::fmt::Debug + Send + Sync {
    /// Brings the mirror up to date.
    async fn catch_up(&self, mirror: &Repository) -> Result<()>;

    /// Stores a move of a ref with its objects, and says whether the ref was at `old`. The mirror is
    /// up to date afterwards either way.
    async fn swap(
        &self,
        mirror: &Repository,
        reference: &str,
        old: Option<&Commit>,
        new: &Commit,
    ) -> Result<bool>;
}

impl Repository {
    /// Makes a repository at `path`, with what `fill` puts in it. A failure leaves nothing.
    ///
    /// `fill` returns the default branch. If it has not made that, the branch gets an empty commit,
    /// which gives all first submissions a base in common.
    pub(crate) async fn make(
        path: &Path,
        fill: impl AsyncFnOnce(&Self) -> Result<Branch>,
    ) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let parent = path.parent().unwrap_or(&path);
        let draft = tempfile::Builder::new().prefix(".draft").tempdir_in(parent);
        let draft = draft.context(|| format!("cannot make {}", path.display()))?;
        let repository = Self::at(draft.path().into(), None);
        repository.git().verb("init --quiet --bare --template=").run().await?;
        let branch = fill(&repository).await?;
        if repository.head(&branch).await?.is_none() {
            let tree = repository.git().verb("mktree").text().await?;
            let first = repository.commit(&tree, &[], "SPACE", "Begin the workspace").await?;
            repository.set(&branch.reference(), &first).await?;
        }
        repository.git().verb("symbolic-ref HEAD").arg(branch.reference()).run().await?;
        // Each push walks the history, which is several times as fast with this. `gc` keeps it up.
        repository.git().with_long_timeout().verb("commit-graph write --reachable").run().await?;
        let parent = parent.to_owned();
        let target = path.clone();
        let publish = move || {
            walk(draft.path(), &mut |path| fs::File::open(path)?.sync_all())?;
            fs::rename(draft.path(), target)?;
            fs::File::open(parent)?.sync_all()
        };
        blocking(publish).await.context(|| format!("cannot make {}", path.display()))?;
        Ok(Self::at(path, None))
    }

    /// Makes an empty repository.
    pub async fn create(path: &Path, branch: Branch) -> Result<Self> {
        Self::make(path, async |_| Ok(branch)).await
    }

    /// Opens one that no other process is writing, and clears the locks that a power cut has left.
    pub async fn open(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let root = path.clone();
        let clear = move || {
            let mut clear = |path: &Path| match path.extension().is_some_and(|it| it == "lock") {
                true => fs::remove_file(path),
                false => Ok(()),
            };
            fs::read_dir(&root)?.try_for_each(|entry| clear(&entry?.path()))?;
            walk(&root.join("refs"), &mut clear)
        };
        blocking(clear).await.context(|| format!("cannot open {}", path.display()))?;
        Ok(Self::at(path, None))
    }

    pub(crate) fn at(path: PathBuf, ref_store: Option<Arc<dyn RefStore>>) -> Self {
        Self(Arc::new(Shared {
            path,
            queues: Mutex::default(),
            pushes: AtomicU32::new(0),
            ref_store,
        }))
    }

    /// Where it is. Any Git can clone from there.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub(crate) fn git(&self) -> Git {
        Git::sealed(self.path())
    }

    /// The branch that a checkout begins on.
    pub async fn default_branch(&self) -> Result<Branch> {
        let reference = self.git().verb("symbolic-ref HEAD").text().await?;
        reference.strip_prefix("refs/heads/").unwrap_or(&reference).parse()
    }

    /// Each branch, with its head.
    pub async fn branches(&self) -> Result<BTreeMap<Branch, Commit>> {
        let list = self.git().verb("for-each-ref --format=%(objectname):%(refname:strip=2)");
        let list = list.arg("refs/heads").text().await?;
        let parse = |line: &str| {
            let (head, branch) = line.split_once(':')?;
            Some((branch.parse().ok()?, head.parse().ok()?))
        };
        Ok(list.lines().filter_map(parse).collect())
    }

    /// The head of a branch, if there is one of that name.
    pub async fn head(&self, branch: &Branch) -> Result<Option<Commit>> {
        self.resolve(&branch.reference()).await
    }

    /// The work in progress that a sandbox has last saved.
    pub async fn saved_work(&self, sandbox: SandboxId) -> Result<Option<Commit>> {
        self.resolve(&saved_reference(sandbox)).await
    }

    /// Whether `commit` is `head`, or in its history.
    pub async fn contains(&self, head: &Commit, commit: &Commit) -> Result<bool> {
        Ok(self.git().verb("merge-base --is-ancestor").args([commit, head]).ask().await?.0)
    }

    /// Whether any ref has a commit that is not in the history of `known`. The last commit that
    /// `sandbox` has saved does not count, nor do its [other branches](Self::saved_branches).
    pub async fn has_more_than(&self, known: &[Commit], sandbox: SandboxId) -> Result<bool> {
        let saved = saved_reference(sandbox);
        let list = self.git().verb("rev-list --max-count=1");
        let list = list.arg(format!("--exclude={saved}"));
        let list = list.arg(format!("--exclude={}", branches_reference(sandbox))).arg("--all");
        let parents = self.resolve(&saved).await?.map(|work| format!("{work}^@"));
        let revisions = parents.into_iter().chain(known.iter().map(|it| format!("^{it}")));
        Ok(!revisions.fold(list, |list, it| list.arg(it)).text().await?.is_empty())
    }

    /// Copies the saved work to a ref of its own, because a mirror has no reflog.
    pub async fn keep_saved_work(&self, sandbox: SandboxId) -> Result<()> {
        let Some(work) = self.saved_work(sandbox).await? else { return Ok(()) };
        self.set(&format!("refs/space/{sandbox}/kept/{work}"), &work).await
    }

    /// A commit whose parents are the local branches and stashes that a sandbox had beside that
    /// work, if it had any. Its message names them.
    pub async fn saved_branches(&self, sandbox: SandboxId) -> Result<Option<Commit>> {
        let others = self.resolve(&branches_reference(sandbox)).await?;
        let Some(others) = others else { return Ok(None) };
        Ok(self.resolve(&format!("{others}^")).await?.map(|_| others))
    }

    /// The work that was applied to a directory under this mark, if any was.
    pub async fn marked(&self, mark: &Mark) -> Result<Option<Commit>> {
        self.resolve(&mark.reference()).await
    }

    /// Notes what [`marked`](Self::marked) gives.
    pub async fn set_marked(&self, mark: &Mark, work: &Commit) -> Result<()> {
        self.set(&mark.reference(), work).await
    }

    /// The applied work that a sandbox's saved work descends from.
    pub async fn applied(&self, sandbox: SandboxId) -> Result<Option<Commit>> {
        self.resolve(&format!("refs/space/{sandbox}/applied")).await
    }

    /// Notes what [`applied`](Self::applied) gives.
    pub async fn set_applied(&self, sandbox: SandboxId, work: &Commit) -> Result<()> {
        self.set(&format!("refs/space/{sandbox}/applied"), work).await
    }

    /// Makes a new branch.
    pub async fn add_branch(&self, branch: &Branch, head: &Commit) -> Result<()> {
        if self.head(branch).await?.is_some() {
            let message = format!("the workspace has a branch {branch} already");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        self.swap(&branch.reference(), None, head).await
    }

    /// Moves a ref, and fails unless that is at `old`.
    pub(crate) async fn swap(
        &self,
        reference: &str,
        old: Option<&Commit>,
        new: &Commit,
    ) -> Result<()> {
        let Some(ref_store) = &self.0.ref_store else {
            let swap = self.git().verb("update-ref").arg(reference).arg(new);
            return swap.arg(old.map_or("", Commit::as_str)).run().await.map(drop);
        };
        let moved = || Error::new(ErrorKind::Conflict, format!("{reference} has moved meanwhile"));
        ref_store.swap(self, reference, old, new).await?.then_some(()).ok_or_else(moved)
    }

    /// The commit that a ref or an id stands for.
    pub async fn resolve(&self, name: &str) -> Result<Option<Commit>> {
        let parse = self.git().verb("rev-parse --quiet --verify --end-of-options");
        let (is_known, id) = parse.arg(format!("{name}^{{commit}}")).ask().await?;
        is_known.then(|| String::from_utf8_lossy(&id).trim().parse()).transpose()
    }

    /// The latest commit that both descend from.
    pub async fn base(&self, one: &Commit, other: &Commit) -> Result<Commit> {
        match self.git().verb("merge-base").args([one, other]).ask().await? {
            (true, id) => String::from_utf8_lossy(&id).trim().parse(),
            (false, _) => Err(unrelated()),
        }
    }

    /// The changes between two commits, as a patch that `git apply` takes.
    pub async fn diff(&self, from: &Commit, to: &Commit) -> Result<Vec<u8>> {
        self.git().verb("diff-tree -r --patch --binary --find-renames").args([from, to]).run().await
    }

    pub(crate) async fn commit(
        &self,
        tree: &str,
        parents: &[&Commit],
        author: &str,
        message: &str,
    ) -> Result<Commit> {
        let parents = parents.iter().flat_map(|parent| ["-p", parent.as_str()]);
        let commit = self.git().signed(author).verb("commit-tree").args(parents).arg(tree);
        commit.input(format!("{message}\n")).text().await?.parse()
    }

    /// The ref's log keeps what it had before, such as work that a rewind has undone.
    pub(crate) async fn set(&self, reference: &str, commit: &Commit) -> Result<()> {
        if let Some(ref_store) = &self.0.ref_store {
            while !ref_store
                .swap(self, reference, self.resolve(reference).await?.as_ref(), commit)
                .await?
            {}
            return Ok(());
        }
        let set = self.git().setting("core.filesRefLockTimeout=10000").signed("SPACE");
        set.verb("update-ref --create-reflog").arg(reference).arg(commit).run().await.map(drop)
    }
}

pub(crate) fn saved_reference(sandbox: SandboxId) -> String {
    format!("refs/space/{sandbox}/saved")
}

pub(crate) fn branches_reference(sandbox: SandboxId) -> String {
    format!("refs/space/{sandbox}/branches")
}

pub(crate) fn unrelated() -> Error {
    Error::new(ErrorKind::InvalidInput, "the work has no history in common with the workspace")
}

/// Visits all below `path`, and then `path`.
fn walk(path: &Path, visit: &mut impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| walk(&entry?.path(), visit))?;
    }
    visit(path)
}
