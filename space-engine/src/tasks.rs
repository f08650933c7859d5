//! The work that is under way, and how closing the runtime ends it or waits for it.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, Weak},
};

use space_api::{Completion, Pending, errors::closed};
use space_core::{Result, lock, uninterrupted};
use tokio::sync::OwnedMutexGuard;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

/// Tracks the work of one runtime.
#[derive(Debug, Default)]
pub struct Tasks {
    pub(crate) tracker: TaskTracker,
    /// Cancelled when the runtime begins to close.
    pub closing: CancellationToken,
    /// Cancelled once it has let go of its home.
    pub closed: CancellationToken,
}

impl Tasks {
    /// Fails once the runtime has begun to close.
    pub fn check_open(&self) -> Result<()> {
        if self.closing.is_cancelled() { Err(closed()) } else { Ok(()) }
    }

    /// Runs work in the background. Closing waits for it.
    pub(crate) fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) {
        self.tracker.spawn(work);
    }

    /// Runs work to its end, even if the returned future is dropped. Closing waits for it.
    pub fn finish<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = T> + use<T, F> {
        uninterrupted(self.tracker.track_future(work.in_current_span()))
    }

    /// Runs work that ends when it is dropped, or when the runtime closes.
    pub async fn while_open<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let work = self.tracker.track_future(self.closing.run_until_cancelled(work));
        work.await.unwrap_or_else(|| Err(closed()))
    }

    /// Runs an operation with the cancellation behavior that its `Completion` specifies.
    pub fn run<T: Send + 'static>(
        self: Arc<Self>,
        completion: Completion,
        operation: Pending<T>,
    ) -> Pending<T> {
        Box::pin(async move {
            if completion != Completion::Always {
                self.check_open()?;
            }
            match completion {
                Completion::Finish => self.finish(operation).await,
                Completion::Abort => self.while_open(operation).await,
                Completion::Always => uninterrupted(operation).await,
            }
        })
    }

    /// Waits until all tracked work is done.
    pub async fn wait(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// One lock for each key, which exists while it is held or waited for.
#[derive(Debug)]
pub struct KeyedLock<K>(Mutex<HashMap<K, Weak<tokio::sync::Mutex<()>>>>);

impl<K> Default for KeyedLock<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> KeyedLock<K> {
    /// Waits until nobody else holds the lock of `key`.
    pub async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        let mutex = {
            let mut locks = lock(&self.0);
            locks.retain(|_, mutex| mutex.strong_count() > 0);
            let mutex = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key, Arc::downgrade(&mutex));
            mutex
        };
        mutex.lock_owned().await
    }
}

/// The number of the host's processors.
pub fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
