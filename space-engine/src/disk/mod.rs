//! Keeps a home from filling the host's disk, and its guests safe when something else does.
//!
//! `watch` follows the free space, and pauses the guests that write while there is too little.
//! `reclaim` frees room, at the cost of the cache and then of automatic checkpoints. `cache` knows
//! which cached volumes are still needed.

mod cache;
mod reclaim;
mod watch;

use std::sync::Arc;

pub(crate) use cache::CacheKeeper;
pub(crate) use reclaim::Reclaimer;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub(crate) use watch::DiskWatch;

/// Background loops that go on while the runtime closes, because suspending writes a lot.
#[derive(Debug, Default)]
struct Loops {
    stop: CancellationToken,
    tracker: TaskTracker,
}

impl Loops {
    /// Calls `round` until `owner` is dropped. Each call returns the next delay and the next state.
    fn repeat<T: Send + Sync + 'static, S, F>(
        &self,
        owner: &Arc<T>,
        round: impl Fn(Arc<T>, S) -> F + Send + 'static,
    ) where
        S: Default + Send,
        F: Future<Output = (std::time::Duration, S)> + Send,
    {
        let owner = Arc::downgrade(owner);
        let stop = self.stop.clone();
        self.tracker.spawn(async move {
            let mut state = S::default();
            while let Some(owner) = owner.upgrade() {
                let (delay, next) = round(owner, state).await;
                state = next;
                stop.run_until_cancelled(tokio::time::sleep(delay)).await?;
            }
            Some(())
        });
    }

    async fn stop(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
