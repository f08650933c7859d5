//! The newest checkpoint of each sandbox that this node has lately uploaded or downloaded.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use space_core::{SandboxId, Volume, lock};
use space_engine::checkpoints::CheckpointKey;
use space_store::fleet::LocalFiles;

/// Longer than any default timeline waits. Each takes about 0.6 MiB of memory for each GiB of data.
const RETENTION: Duration = Duration::from_secs(900);

#[derive(Debug)]
struct Newest {
    created: SystemTime,
    noted: Instant,
    files: Arc<LocalFiles>,
}

#[derive(Debug, Default)]
pub(super) struct Relatives(Mutex<HashMap<SandboxId, Newest>>);

impl Relatives {
    /// The files of another checkpoint of the same sandbox, if `volume` is a checkpoint.
    pub(super) fn of(&self, volume: &Volume) -> Option<Arc<LocalFiles>> {
        let key = CheckpointKey::parse(volume.key())?;
        lock(&self.0).get(&key.sandbox).map(|newest| newest.files.clone())
    }

    /// Notes the files of `volume`, if that is a checkpoint with memory. One without has no relative
    /// for the next one's largest file.
    pub(super) fn note(&self, volume: &Volume, files: LocalFiles) {
        let Some(key) = CheckpointKey::parse(volume.key()).filter(|key| key.memory) else { return };
        let mut all = lock(&self.0);
        if all.get(&key.sandbox).is_none_or(|newest| newest.created <= key.created) {
            let newest =
                Newest { created: key.created, noted: Instant::now(), files: files.into() };
            all.insert(key.sandbox, newest);
        }
    }

    pub(super) fn forget_old(&self) {
        lock(&self.0).retain(|_, newest| newest.noted.elapsed() < RETENTION);
    }
}
