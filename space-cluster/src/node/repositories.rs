//! Workspaces in a cluster. The database has the refs, the bucket the objects, and a node a mirror.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use space_core::{Error, ErrorKind, Name, Result, random};
use space_engine::workspaces::{RepositoryStore, remove_directory};
use space_git::{Commit, RefStore, Repository};
use space_store::fleet::{Changes, LocalFiles, Upload};
use tempfile::TempDir;

use super::NodeState;
use crate::shared::Shared;

const MIRRORS: &str = "mirrors";
/// After this many changes, one pack takes the place of all, so that a new mirror needs few.
const REPACK_EVERY: i64 = 256;

#[derive(Clone, Debug)]
pub(super) struct Repositories {
    /// The directory that has a mirror for each id.
    mirrors: PathBuf,
    shared: Arc<Shared>,
    state: Arc<NodeState>,
}

/// The refs of one repository, as the database has them.
#[derive(Clone, Debug)]
struct Stored {
    store: Repositories,
    namespace: Name,
    id: Name,
    /// The number of the last change that the mirror has. It is held while that changes.
    seq: Arc<tokio::sync::Mutex<i64>>,
}

fn scratch(repository: &Repository) -> Result<TempDir> {
    Ok(tempfile::tempdir_in(repository.path())?)
}

fn targets(refs: &[(String, String)]) -> Vec<String> {
    refs.iter().filter(|(name, _)| name != "HEAD").map(|(_, id)| id.clone()).collect()
}

impl Repositories {
    pub(super) fn new(home: &Path, shared: Arc<Shared>, state: Arc<NodeState>) -> Self {
        Self { mirrors: home.join(MIRRORS), shared, state }
    }

    async fn send_objects(&self, namespace: &Name, id: &Name, directory: &Path) -> Result<Upload> {
        let name = format!("git-{id}");
        let files = LocalFiles::describe(directory, None).await?;
        self.shared
            .cluster_bucket
            .send((namespace, &name), &files, &[], &|| self.state.check_lease())
            .await
    }

    async fn upload(
        &self,
        namespace: &Name,
        document: &str,
        repository: &Repository,
    ) -> Result<Name> {
        let id: Name = format!("{:032x}", u128::from_ne_bytes(random())).parse()?;
        let refs = repository.refs().await?;
        let bundle = scratch(repository)?;
        repository.bundle(bundle.path(), &targets(&refs), &[]).await?;
        let upload = self.send_objects(namespace, &id, bundle.path()).await?;
        self.shared.db.move_refs((id.as_str(), document), &upload, &refs, None).await.map(|_| id)
    }
}

impl Stored {
    /// Updates the mirror from the database and the bucket. Skips the upload `own`, which it has.
    async fn follow(&self, mirror: &Repository, own: Option<&str>) -> Result<()> {
        let mut seq = self.seq.lock().await;
        let Changes { seq: last, parcels, refs } =
            self.store.shared.db.ref_changes(self.id.as_str(), *seq).await?;
        let receive = async |parcel: String| {
            let bundle = scratch(mirror)?;
            self.store
                .shared
                .cluster_bucket
                .receive(&self.namespace, &parcel, bundle.path(), None)
                .await?;
            mirror.absorb(bundle.path())
        };
        let others =
            Vec::from_iter(parcels.into_iter().filter(|it| Some(&**it) != own).map(receive));
        stream::iter(others).buffer_unordered(8).try_collect::<()>().await?;
        if !refs.is_empty() {
            mirror.set_refs(&refs).await?;
        }
        *seq = last;
        Ok(())
    }

    /// Runs `follow` without cancellation, because a killed Git leaves lock files behind.
    async fn follow_uninterrupted(&self, mirror: &Repository, own: Option<String>) -> Result<()> {
        let stored = self.clone();
        let mirror = mirror.clone();
        let follow = async move {
            match stored.follow(&mirror, own.as_deref()).await {
                // A repack has replaced one of the uploads meanwhile, so read the changes again.
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    stored.follow(&mirror, None).await
                }
                followed => followed,
            }
        };
        space_core::uninterrupted(follow).await
    }

    async fn repack(self, mirror: Repository) -> Result<()> {
        let (seq, refs) = {
            let seq = self.seq.lock().await;
            (*seq, mirror.refs().await?)
        };
        let bundle = scratch(&mirror)?;
        mirror.bundle(bundle.path(), &targets(&refs), &[]).await?;
        let upload = self.store.send_objects(&self.namespace, &self.id, bundle.path()).await?;
        self.store.shared.db.repack(self.id.as_str(), &upload, seq).await
    }
}

#[async_trait]
impl RefStore for Stored {
    async fn catch_up(&self, mirror: &Repository) -> Result<()> {
        self.follow_uninterrupted(mirror, None).await
    }

    async fn swap(
        &self,
        mirror: &Repository,
        reference: &str,
        old: Option<&Commit>,
        new: &Commit,
    ) -> Result<bool> {
        let losses = || self.store.state.losses.load(Relaxed);
        let before = losses();
        // Branches only go forward, so no repack drops what they have. Other refs may go anywhere.
        let branches = mirror.branches().await?;
        let bundle = scratch(mirror)?;
        let had = Vec::from_iter(branches.values().chain(old).map(ToString::to_string));
        mirror.bundle(bundle.path(), &[new.to_string()], &had).await?;
        let upload = self.store.send_objects(&self.namespace, &self.id, bundle.path()).await?;
        let refs = [(reference.into(), new.to_string())];
        let old = old.map_or("", Commit::as_str);
        let moved = match losses() == before {
            true => {
                self.store
                    .shared
                    .db
                    .move_refs((self.id.as_str(), ""), &upload, &refs, Some(old))
                    .await
            }
            false => Err(Error::new(
                ErrorKind::Unavailable,
                "the node's lease expired during the operation",
            )),
        };
        if !matches!(moved, Ok(Some(_))) {
            self.store.shared.cluster_bucket.discard(&upload).await;
        }
        let Some(seq) = moved? else { return self.catch_up(mirror).await.map(|()| false) };
        // The ref update is committed, so a failure to update the mirror is no error.
        if self.follow_uninterrupted(mirror, Some(upload.id)).await.is_ok()
            && seq % REPACK_EVERY == 0
        {
            let repack = self.clone().repack(mirror.clone());
            tokio::spawn(async {
                repack
                    .await
                    .unwrap_or_else(|error| tracing::warn!(%error, "a workspace was not repacked"))
            });
        }
        Ok(true)
    }
}

#[async_trait]
impl RepositoryStore for Repositories {
    /// A mirror from before a restart may be in any state, and is made anew.
    async fn open(&self, namespace: &Name, path: &Path, id: Option<&Name>) -> Result<Repository> {
        let Some(id) = id else { return Repository::open(path).await };
        let path = self.mirrors.join(id.as_str());
        remove_directory(&path).await?;
        let stored = Stored {
            store: self.clone(),
            namespace: namespace.clone(),
            id: id.clone(),
            seq: Arc::default(),
        };
        Repository::mirror(&path, Arc::new(stored)).await
    }

    async fn share(
        &self,
        namespace: &Name,
        document: &str,
        new: &Repository,
    ) -> Result<Option<Name>> {
        let uploaded = self.upload(namespace, document, new).await;
        remove_directory(new.path()).await.and(uploaded).map(Some)
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn check_upstream_allowed(&self) -> Result<()> {
        self.state.check_lease()
    }

    async fn evict_copies(&self, in_use: &(dyn Fn() -> Vec<Name> + Sync)) -> Result<()> {
        let mirrors =
            Vec::from_iter(std::fs::read_dir(&self.mirrors).into_iter().flatten().flatten());
        let in_use = in_use();
        for mirror in
            mirrors.iter().filter(|it| in_use.iter().all(|id| it.file_name() != id.as_str()))
        {
            remove_directory(&mirror.path()).await?;
        }
        Ok(())
    }
}
