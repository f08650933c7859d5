//! Workspaces, and the checkouts of them that sandboxes have.
//!
//! A workspace is a Git repository in the home, and a document that says that it exists.

mod autosave;
mod checkouts;
mod operations;
mod owned;
mod store;

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

pub(crate) use checkouts::{CHECKOUT_DIRECTORY, Checkouts, checkout_of, nul_terminated, printed};
use serde::{Deserialize, Serialize};
use space_core::{Context, Document, Error, ErrorKind, Name, Result, blocking, git::Commit, lock};
use space_git::Repository;
pub use store::RepositoryStore;
use tokio::sync::OnceCell;

use crate::{
    access::{Access, SandboxDirectory},
    documents::{Documents, Subscriber},
    stored,
    tasks::{KeyedLock, Tasks},
};

const KIND: &str = "workspace";
/// The first and the longest wait between two attempts to finish an apply.
const FINISH_RETRY: Range<Duration> = Duration::from_millis(250)..Duration::from_secs(30);

/// What is stored of a workspace.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WorkspaceRecord {
    /// The id of its repository in the [`RepositoryStore`], if that is not in the home.
    #[serde(default, rename = "stored", skip_serializing_if = "Option::is_none")]
    shared_id: Option<Name>,
    upstream: Option<String>,
    /// The directory that it was taken from, and the commit that it was taken as.
    pub(crate) directory: Option<(PathBuf, Commit)>,
    /// The credentials and submodules of that directory, whose files it lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    left_out: Vec<String>,
    /// The paths that it has because they were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) included: Vec<PathBuf>,
    #[serde(skip)]
    repository: OnceCell<Repository>,
}

/// The workspaces of every namespace.
#[derive(Debug)]
pub struct Workspaces {
    /// By namespace and name.
    records: Mutex<BTreeMap<(Name, Name), Arc<WorkspaceRecord>>>,
    /// Held while a workspace is created or removed.
    changing: KeyedLock<(Name, Name)>,
    /// Held while a directory of the host is changed.
    pub(crate) applying: KeyedLock<PathBuf>,
    root: PathBuf,
    store: Arc<dyn RepositoryStore>,
    documents: Arc<Documents>,
    access: Arc<Access>,
    sandboxes: Arc<SandboxDirectory>,
    tasks: Arc<Tasks>,
}

impl Subscriber for Workspaces {
    fn apply(&self, document: &Document) -> Result<()> {
        let key = stored::names(document)?;
        match stored::content::<WorkspaceRecord>(document)? {
            Some(record) => lock(&self.records).insert(key, record.into()),
            None => lock(&self.records).remove(&key),
        };
        Ok(())
    }
}

/// Removes a directory with all that is in it, if it exists.
pub async fn remove_directory(path: &Path) -> Result<()> {
    let target = path.to_owned();
    match blocking(move || std::fs::remove_dir_all(target)).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.context(|| format!("cannot remove {}", path.display())),
    }
}

impl Workspaces {
    pub(crate) fn new(
        home: &Path,
        store: Arc<dyn RepositoryStore>,
        documents: &Arc<Documents>,
        sandboxes: Arc<SandboxDirectory>,
        tasks: Arc<Tasks>,
    ) -> Arc<Self> {
        let workspaces = Arc::new(Self {
            records: Mutex::default(),
            changing: KeyedLock::default(),
            applying: KeyedLock::default(),
            root: home.join("workspaces"),
            store,
            documents: documents.clone(),
            access: sandboxes.access.clone(),
            sandboxes,
            tasks,
        });
        documents.subscribe(KIND, &workspaces);
        workspaces
    }

    fn path(&self, namespace: &Name, name: &Name) -> PathBuf {
        self.root.join(format!("{namespace}/{name}.git"))
    }

    pub(crate) fn record(&self, namespace: &Name, name: &Name) -> Result<Arc<WorkspaceRecord>> {
        let record = lock(&self.records).get(&(namespace.clone(), name.clone())).cloned();
        record
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no workspace {name}")))
    }

    /// The repository of a workspace, up to date.
    pub(crate) async fn repository(&self, namespace: &Name, name: &Name) -> Result<Repository> {
        let record = self.record(namespace, name)?;
        let path = self.path(namespace, name);
        let open = || self.store.open(namespace, &path, record.shared_id.as_ref());
        let repository = record.repository.get_or_try_init(open).await?;
        repository.catch_up().await.map(|()| repository.clone())
    }

    /// Removes this host's copies of the shared repositories whose workspaces are gone.
    pub async fn evict_copies(&self) -> Result<()> {
        let in_use =
            || lock(&self.records).values().filter_map(|it| it.shared_id.clone()).collect();
        self.store.evict_copies(&in_use).await
    }

    /// Undoes or completes an apply from this workspace that was cut short.
    async fn finish_apply(&self, namespace: &Name, name: &Name) -> Result<()> {
        let record = self.record(namespace, name)?;
        let Some((directory, _)) = &record.directory else { return Ok(()) };
        if !Repository::has_unfinished_apply(&self.path(namespace, name)) || !directory.exists() {
            return Ok(());
        }
        let _applying = self.applying.lock(directory.clone()).await;
        self.repository(namespace, name).await?.finish_apply().await.map(drop)
    }

    /// Finishes each apply that the last runtime died in.
    pub(crate) async fn finish_applies(self: &Arc<Self>) {
        let all = Vec::from_iter(lock(&self.records).keys().cloned());
        for (namespace, name) in all {
            if let Err(error) = self.finish_apply(&namespace, &name).await {
                tracing::warn!(%error, %name, "an apply that was cut short is not finished");
                self.finish_apply_later(namespace, name);
            }
        }
    }

    /// Tries until it works, because what stopped an apply, such as a full disk, can stop its undoing too.
    pub(crate) fn finish_apply_later(self: &Arc<Self>, namespace: Name, name: Name) {
        let workspaces = Arc::downgrade(self);
        let closing = self.tasks.closing.clone();
        self.tasks.spawn(async move {
            let mut delay = FINISH_RETRY.start;
            loop {
                closing.run_until_cancelled(tokio::time::sleep(delay)).await?;
                let workspaces = workspaces.upgrade()?;
                workspaces.record(&namespace, &name).ok()?;
                if workspaces.finish_apply(&namespace, &name).await.is_ok() {
                    return Some(());
                }
                delay = FINISH_RETRY.end.min(delay * 2);
            }
        });
    }
}
