//! Periodic background tasks of nodes and control planes.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use space_core::Result;
use tokio_util::sync::CancellationToken;

/// Starts loops that run until their owner is gone or has closed.
pub(crate) struct Loops<'a, T> {
    pub(crate) owner: &'a Arc<T>,
    pub(crate) closed: &'a CancellationToken,
}

impl<T: Send + Sync + 'static> Loops<'_, T> {
    pub(crate) fn every<F>(
        &self,
        interval: Duration,
        what: &'static str,
        work: impl FnMut(Arc<T>) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        self.after(move || Box::pin(tokio::time::sleep(interval)), what, work);
    }

    /// Does `work` now, and again after each `wait`. A lasting failure is logged once.
    pub(crate) fn after<F>(
        &self,
        wait: impl Fn() -> BoxFuture<'static, ()> + Send + 'static,
        what: &'static str,
        mut work: impl FnMut(Arc<T>) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        let owner = Arc::downgrade(self.owner);
        let run = async move {
            let mut has_failed = false;
            while let Some(owner) = owner.upgrade() {
                let outcome = work(owner).await;
                match (&outcome, std::mem::replace(&mut has_failed, outcome.is_err())) {
                    (Err(error), false) => {
                        tracing::warn!(%error, "{what} has failed, and is tried again")
                    }
                    (Ok(()), true) => tracing::info!("{what} works again"),
                    _ => {}
                }
                wait().await;
            }
        };
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(run));
    }
}
