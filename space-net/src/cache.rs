//! Secrets that have been fetched, for as long as each is valid.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use space_core::{Credentials, Error, ErrorKind, Result, Secret, SecretRequest, lock};
use tokio::{
    sync::OnceCell,
    time::{sleep, timeout},
};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ENTRIES: usize = 4096;

/// With the time at which it was asked for. That is wall time, which goes on while a laptop sleeps.
type Slot = OnceCell<Option<(Secret, SystemTime)>>;
type Slots = HashMap<(String, String), Arc<Slot>>;

#[derive(Debug, Default)]
pub(crate) struct Cache(Arc<Mutex<Slots>>);

fn is_stale(slot: &Slot) -> bool {
    let is_valid = |(secret, since): &(Secret, SystemTime)| {
        since.elapsed().is_ok_and(|age| age < secret.lifetime())
    };
    slot.get().is_some_and(|fetched| !fetched.as_ref().is_some_and(is_valid))
}

impl Cache {
    /// Requests of one name and `scope` that overlap share a fetch.
    pub(crate) async fn get(
        &self,
        source: &dyn Credentials,
        request: &SecretRequest,
        scope: &str,
    ) -> Result<Option<Secret>> {
        let slot = {
            let mut slots = lock(&self.0);
            let is_full = slots.len() >= MAX_ENTRIES;
            slots.retain(|_, slot| !is_full && !is_stale(slot));
            slots.entry((request.name.clone(), scope.into())).or_default().clone()
        };
        let fetch = async || {
            let since = SystemTime::now();
            let slots = Arc::downgrade(&self.0);
            let secret = source.fetch(request).await?;
            if let Some(lifetime) = secret.as_ref().map(Secret::lifetime).filter(|it| !it.is_zero())
            {
                tokio::spawn(async move {
                    sleep(lifetime).await;
                    slots.upgrade().inspect(|slots| lock(slots).retain(|_, slot| !is_stale(slot)));
                });
            }
            Ok::<_, Error>(secret.map(|secret| (secret, since)))
        };
        let late = |_| Error::new(ErrorKind::TimedOut, format!("it took over {TIMEOUT:?}"));
        let fetched = timeout(TIMEOUT, slot.get_or_try_init(fetch)).await.map_err(late)??;
        lock(&self.0).retain(|_, slot| !is_stale(slot));
        Ok(fetched.as_ref().map(|(secret, _)| secret.clone()))
    }

    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }

    pub(crate) fn forget(&self, name: &str) {
        lock(&self.0).retain(|(other, _), _| other != name);
    }
}
