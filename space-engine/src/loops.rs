//! Background loops that watch the host.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

const AFTER_PANIC: Duration = Duration::from_secs(1);

/// Background loops that go on while the runtime closes, because suspending writes a lot.
#[derive(Debug, Default)]
pub(crate) struct Loops {
    stop: CancellationToken,
    tracker: TaskTracker,
}

impl Loops {
    /// Calls `round` until `owner` is dropped. Each call returns the next delay and the next state.
    pub(crate) fn repeat<T: Send + Sync + 'static, S, F>(
        &self,
        owner: &Arc<T>,
        round: impl Fn(Arc<T>, S) -> F + Send + 'static,
    ) where
        S: Default + Send,
        F: Future<Output = (Duration, S)> + Send,
    {
        let owner = Arc::downgrade(owner);
        let stop = self.stop.clone();
        self.tracker.spawn(async move {
            let mut state = S::default();
            while let Some(owner) = owner.upgrade() {
                let round = AssertUnwindSafe(round(owner, state)).catch_unwind();
                // A user's `Storage` runs in these rounds, and one panic must not end the watch for good.
                let (delay, next) = round.await.unwrap_or_else(|_| {
                    tracing::error!("a watch on the host has panicked, and starts again");
                    (AFTER_PANIC, S::default())
                });
                state = next;
                stop.run_until_cancelled(tokio::time::sleep(delay)).await?;
            }
            Some(())
        });
    }

    pub(crate) async fn stop(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Semaphore;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_loop_goes_on_after_a_panic() {
        let loops = Loops::default();
        let rounds = Arc::new(Semaphore::new(0));
        loops.repeat(&rounds, |rounds, ()| async move {
            rounds.add_permits(1);
            panic!("a storage's fault")
        });
        let third = tokio::time::timeout(10 * AFTER_PANIC, rounds.acquire_many(3));
        assert!(third.await.is_ok());
        loops.stop().await;
    }
}
