//! Workspaces in a cluster. The database has the refs, the bucket the objects, and a node a mirror.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use space_core::{Error, ErrorKind, Name, Result, random};
use space_git::{Commit, Ledger, Repository};
use space_store::fleet::{Changes, Upload};
use tempfile::TempDir;

use super::Fleet;
use crate::engine::{Engine, workspaces::clear};

const MIRRORS: &str = "mirrors";
/// After this many changes, one pack takes the place of all, so that a new mirror needs few.
const REPACKING: i64 = 256;

#[derive(Clone, Debug)]
struct Stored {
    fleet: Arc<Fleet>,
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

impl Fleet {
    async fn send_objects(
        &self,
        (namespace, id): (&Name, &Name),
        directory: &Path,
    ) -> Result<Upload> {
        self.vault.send((namespace, &format!("git-{id}")), directory, &[], &|| self.permit()).await
    }

    /// Stores a new repository for the workspace `document`, and gives its id.
    pub(in crate::engine) async fn upload_repository(
        &self,
        namespace: &Name,
        document: &str,
        repository: &Repository,
    ) -> Result<Name> {
        let id: Name = format!("{:032x}", u128::from_ne_bytes(random())).parse()?;
        let (refs, bundle) = (repository.refs().await?, scratch(repository)?);
        repository.bundle(bundle.path(), &targets(&refs), &[]).await?;
        let upload = self.send_objects((namespace, &id), bundle.path()).await?;
        self.db.move_refs((id.as_str(), document), &upload, &refs, None).await.map(|_| id)
    }
}

impl Stored {
    /// The objects of the parcel `own` are here already.
    async fn follow(&self, mirror: &Repository, own: Option<&str>) -> Result<()> {
        let mut seq = self.seq.lock().await;
        let Changes { seq: last, parcels, refs } =
            self.fleet.db.ref_changes(self.id.as_str(), *seq).await?;
        let receive = async |parcel: String| {
            let bundle = scratch(mirror)?;
            self.fleet.vault.receive(&self.namespace, &parcel, bundle.path()).await?;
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

    /// A Git that is killed leaves locks, so this runs to its end.
    async fn follow_whole(&self, mirror: &Repository, own: Option<String>) -> Result<()> {
        let (stored, mirror) = (self.clone(), mirror.clone());
        let follow = async move {
            match stored.follow(&mirror, own.as_deref()).await {
                // A repack has taken a parcel's place meanwhile.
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
        let upload = self.fleet.send_objects((&self.namespace, &self.id), bundle.path()).await?;
        self.fleet.db.repack(self.id.as_str(), &upload, seq).await
    }
}

#[async_trait]
impl Ledger for Stored {
    async fn catch_up(&self, mirror: &Repository) -> Result<()> {
        self.follow_whole(mirror, None).await
    }

    async fn swap(
        &self,
        mirror: &Repository,
        reference: &str,
        old: Option<&Commit>,
        new: &Commit,
    ) -> Result<bool> {
        let losses = || self.fleet.node().map(|node| node.losses.load(Relaxed));
        let before = losses();
        // Branches only go forward, so no repack drops what they have. Other refs may go anywhere.
        let (branches, bundle) = (mirror.branches().await?, scratch(mirror)?);
        let had = Vec::from_iter(branches.values().chain(old).map(ToString::to_string));
        mirror.bundle(bundle.path(), &[new.to_string()], &had).await?;
        let upload = self.fleet.send_objects((&self.namespace, &self.id), bundle.path()).await?;
        let (refs, old) = ([(reference.into(), new.to_string())], old.map_or("", Commit::as_str));
        let moved = match losses() == before {
            true => {
                self.fleet.db.move_refs((self.id.as_str(), ""), &upload, &refs, Some(old)).await
            }
            false => {
                Err(Error::new(ErrorKind::Unavailable, "its node was taken for lost meanwhile"))
            }
        };
        if !matches!(moved, Ok(Some(_))) {
            self.fleet.vault.discard(&upload).await;
        }
        let Some(seq) = moved? else { return self.catch_up(mirror).await.map(|()| false) };
        // It has happened, whether or not the mirror can follow now.
        if self.follow_whole(mirror, Some(upload.id)).await.is_ok() && seq % REPACKING == 0 {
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

impl Engine {
    fn mirrors(&self) -> PathBuf {
        self.home.join(MIRRORS)
    }

    /// One from before a restart may be in any state, and is made anew.
    pub(in crate::engine) async fn mirror(
        &self,
        fleet: &Arc<Fleet>,
        namespace: &Name,
        id: &Name,
    ) -> Result<Repository> {
        let path = self.mirrors().join(id.as_str());
        clear(&path).await?;
        let stored = Stored {
            fleet: fleet.clone(),
            namespace: namespace.clone(),
            id: id.clone(),
            seq: Arc::default(),
        };
        Repository::mirror(&path, Arc::new(stored)).await
    }

    /// Removes the mirrors of workspaces that are gone.
    pub(in crate::engine) async fn evict_mirrors(&self) -> Result<()> {
        let mirrors =
            Vec::from_iter(std::fs::read_dir(self.mirrors()).into_iter().flatten().flatten());
        let known = self.workspaces.stored();
        for mirror in
            mirrors.iter().filter(|it| known.iter().all(|id| it.file_name() != id.as_str()))
        {
            clear(&mirror.path()).await?;
        }
        Ok(())
    }
}
