//! Counts the clients that are connected.

use std::{sync::Arc, time::Duration};

use space_sandbox::{Error, ErrorKind, Result, serve::Served};
use tokio::sync::watch;

/// How long the client that started the server has to connect.
const FIRST: Duration = Duration::from_secs(10);
/// How often to check whether the last VM has exited.
const TICK: Duration = Duration::from_secs(1);

/// The number of open sessions, or `None` once new ones are refused.
#[derive(Debug)]
pub(crate) struct Sessions(watch::Sender<Option<usize>>);

impl Default for Sessions {
    fn default() -> Self {
        Self(watch::Sender::new(Some(0)))
    }
}

impl Sessions {
    /// The id of a new session, which lasts until the other result is dropped.
    pub(crate) async fn open(
        self: Arc<Self>,
        served: &Served,
    ) -> Result<(String, impl Send + use<>)> {
        let (id, end) = served.open_session().await?;
        if !self.0.send_if_modified(|count| count.as_mut().map(|count| *count += 1).is_some()) {
            return Err(Error::new(ErrorKind::Unavailable, "the runtime is closing"));
        }
        let (guard, dropped) = tokio::sync::oneshot::channel::<()>();
        tokio::spawn(async move {
            let _ = dropped.await;
            if let Err(error) = end.await {
                tracing::warn!(%error, "a client's sandboxes were not all removed");
            }
            self.0.send_modify(|count| *count = count.map(|count| count - 1));
        });
        Ok((id, guard))
    }

    /// Waits until there is neither a session nor work, and lets no more in.
    pub(crate) async fn idle(&self, has_work: impl Fn() -> bool) {
        let mut changes = self.0.subscribe();
        let mut patience = FIRST;
        loop {
            let _ = tokio::time::timeout(std::mem::replace(&mut patience, TICK), changes.changed())
                .await;
            if self.0.send_if_modified(|count| {
                count.take_if(|count| *count == 0 && !has_work()).is_some()
            }) {
                return;
            }
        }
    }
}
