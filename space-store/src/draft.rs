use std::{path::PathBuf, sync::Arc};

use space_core::{Result, Shelf, Storage, Volume};

/// A writable volume that is removed unless it is published.
///
/// Dropping it removes it in the background. What a crash leaves is collected at the next start.
#[derive(Debug)]
pub struct Draft {
    storage: Arc<dyn Storage>,
    volume: Volume,
    gone: bool,
}

impl Draft {
    /// An empty volume under a key of its own.
    pub async fn create(storage: &Arc<dyn Storage>) -> Result<Self> {
        let draft = Self { storage: storage.clone(), volume: scratch_volume()?, gone: false };
        storage.create(&draft.volume).await?;
        Ok(draft)
    }

    /// Its directory.
    pub fn path(&self) -> PathBuf {
        self.storage.path(&self.volume)
    }

    /// Publishes it as `volume` if `filled` is a success. If either fails, it is removed.
    pub async fn publish_if<T>(mut self, filled: Result<T>, volume: &Volume) -> Result<T> {
        let published = match filled {
            Ok(value) => self.storage.publish(&self.volume, volume).await.map(|()| value),
            failed => failed,
        };
        self.gone = published.is_ok();
        self.discard().await;
        published
    }

    /// Leaves it where it is, for the caller to remove.
    pub fn keep(mut self) -> Volume {
        self.gone = true;
        self.volume.clone()
    }

    /// Removes it now.
    pub async fn discard(mut self) {
        if !std::mem::replace(&mut self.gone, true) {
            remove(self.storage.clone(), self.volume.clone()).await;
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.gone, tokio::runtime::Handle::try_current()) {
            runtime.spawn(remove(self.storage.clone(), self.volume.clone()));
        }
    }
}

async fn remove(storage: Arc<dyn Storage>, volume: Volume) {
    if let Err(error) = storage.remove(&volume).await {
        tracing::warn!(%error, "cannot remove a temporary volume until the next start");
    }
}

pub(crate) fn scratch_volume() -> Result<Volume> {
    Volume::new(Shelf::Scratch, hex::encode(space_core::random::<16>()))
}
