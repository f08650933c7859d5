//! Which secrets have been sent where. A server may keep a value, and give it to another sandbox, or
//! a month later.

mod encodings;
mod long_words;
mod masker;
mod wrapping;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, UNIX_EPOCH},
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Result, Secret};
use tokio::sync::watch;

pub(crate) use self::masker::Messages;
pub use self::masker::{Mask, Masker};
use crate::fingerprint::Fingerprint;

/// How many values of one secret are masked: those that were sent last. A guest cannot push those of
/// another secret out.
const MAX_VALUES: usize = 64;
/// How many values of all secrets are masked.
const MAX_TOTAL: usize = 2048;
/// How stale a value's last-sent time may get, in seconds. This keeps writes to the store rare.
const TIME_SLACK: u64 = 600;
/// How many hosts and ports one value may go to.
const MAX_SERVERS: usize = 1024;
/// Timeout for reloading a shared store. While that is down, other nodes cannot add secrets to it.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Fingerprints of the secrets that have been sent. The values themselves are never serialized.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SentSecrets(Vec<Sent>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Sent {
    name: String,
    servers: BTreeSet<(String, u16)>,
    fingerprint: Fingerprint,
    /// When it was last sent, in seconds of Unix time.
    #[serde(default)]
    time: u64,
    /// Made from the value, if this process has had that. It is quicker.
    #[serde(skip)]
    mask: Option<Arc<Mask>>,
}

impl Sent {
    fn is_of(&self, secret: &Secret) -> bool {
        self.mask
            .as_ref()
            .map_or_else(|| self.fingerprint.is_of(secret.expose()), |it| it.is_of(secret))
    }
}

impl SentSecrets {
    /// Whether nothing has been sent.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds what `other` has, and says whether any of that was new.
    pub fn merge(&mut self, other: &Self) -> bool {
        let mut has_grown = false;
        for sent in &other.0 {
            let known = self.0.iter_mut().find(|own| own.fingerprint == sent.fingerprint);
            has_grown |= match known {
                Some(own) if sent.servers.is_subset(&own.servers) && sent.time <= own.time => false,
                Some(own) => {
                    own.servers.extend(sent.servers.iter().cloned());
                    own.time = own.time.max(sent.time);
                    true
                }
                None => self.add(sent.clone()),
            };
        }
        has_grown
    }

    /// Adds an entry. Over a limit, the oldest of the secret with the most values goes. Returns
    /// `false` if that is the new one.
    fn add(&mut self, sent: Sent) -> bool {
        let new = self.0.len();
        self.0.push(sent);
        let mut counts = HashMap::<&str, usize>::new();
        self.0.iter().for_each(|it| *counts.entry(&it.name).or_default() += 1);
        if new < MAX_TOTAL && counts[&*self.0[new].name] <= MAX_VALUES {
            return true;
        }
        let rank = |place: &usize| (counts[&*self.0[*place].name], Reverse(self.0[*place].time));
        let evicted = (0..=new).max_by_key(rank).unwrap_or(new);
        self.0.remove(evicted);
        evicted != new
    }

    /// Takes out the fingerprints of values that are short enough to be guessed from them.
    #[must_use]
    pub fn take_guessable(&mut self) -> Self {
        Self(self.0.extract_if(.., |sent| sent.fingerprint.is_guessable()).collect())
    }

    /// The names of the secrets.
    pub fn names(&self) -> BTreeSet<String> {
        self.0.iter().map(|sent| sent.name.clone()).collect()
    }

    /// The masks for `host` that are not among those `seen`, to which they are added.
    pub(crate) fn new_masks(&self, host: &str, seen: &mut Vec<Fingerprint>) -> Vec<Arc<Mask>> {
        let sent = self.0.iter().filter(|sent| sent.servers.iter().any(|(it, _)| it == host));
        let sent = Vec::from_iter(sent.filter(|it| !seen.contains(&it.fingerprint)));
        seen.extend(sent.iter().map(|it| it.fingerprint.clone()));
        let mask = |it: &Sent| it.mask.clone().unwrap_or_else(|| Mask::of(&it.fingerprint).into());
        sent.into_iter().map(mask).collect()
    }

    /// Whether one has gone to this host, and if one is named, to that port.
    fn went_to(&self, host: &str, port: Option<u16>) -> bool {
        let mut servers = self.0.iter().flat_map(|sent| &sent.servers);
        servers.any(|server| server.0 == host && port.is_none_or(|port| port == server.1))
    }

    /// Records that a secret is sent to `server`. Returns whether there is a change to persist.
    ///
    /// A new entry takes the fingerprint that `others` have for the value, so that it is masked once.
    fn note(
        &mut self,
        server: &(String, u16),
        name: &str,
        secret: &Secret,
        others: &Self,
    ) -> Result<bool> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        // Later than all others, whatever the clocks of other hosts have said.
        let time = self.0.iter().map(|it| it.time.saturating_add(1)).fold(now, u64::max);
        let Some(known) = self.0.iter_mut().rfind(|it| it.name == name && it.is_of(secret)) else {
            let mask = Mask::new(secret);
            let servers = [server.clone()].into();
            let other = others.0.iter().rfind(|it| it.name == name && it.is_of(secret));
            let fingerprint = other.map_or_else(|| mask.fingerprint(), |it| it.fingerprint.clone());
            self.add(Sent {
                name: name.into(),
                servers,
                fingerprint,
                time,
                mask: Some(mask.into()),
            });
            return Ok(true);
        };
        known.mask.get_or_insert_with(|| Mask::new(secret).into());
        if known.servers.len() >= MAX_SERVERS && !known.servers.contains(server) {
            let message = format!("the value of {name} has gone to {MAX_SERVERS} servers already");
            return Err(Error::new(ErrorKind::QuotaExceeded, message));
        }
        let is_stale = time.saturating_sub(known.time) > TIME_SLACK;
        if is_stale {
            known.time = time;
        }
        Ok(known.servers.insert(server.clone()) || is_stale)
    }
}

/// Persistent storage for [`Masks`].
#[async_trait]
pub trait MaskStore: fmt::Debug + Send + Sync {
    /// All that is stored.
    async fn load(&self) -> Result<SentSecrets>;

    /// Stores these beside what is stored.
    async fn add(&self, sent: &SentSecrets) -> Result<()>;

    /// Whether other processes add to it too.
    fn is_shared(&self) -> bool;
}

/// The masks shared by the gates of one lineage, or of one namespace. By default they are kept only in memory.
#[derive(Debug, Default)]
pub struct Masks {
    sent: watch::Sender<SentSecrets>,
    store: Option<Box<dyn MaskStore>>,
    is_loaded: AtomicBool,
    /// Whether `sent` has something that is not stored.
    is_unsaved: AtomicBool,
    saving: tokio::sync::Mutex<()>,
}

impl Masks {
    /// They are loaded at their first use.
    pub fn stored_in(store: Box<dyn MaskStore>) -> Self {
        Self { store: Some(store), ..Self::default() }
    }

    /// What has been sent, as far as this process knows.
    pub fn known(&self) -> SentSecrets {
        self.sent.borrow().clone()
    }

    /// Merges in entries that are already persisted.
    pub fn absorb(&self, stored: &SentSecrets) {
        self.sent.send_if_modified(|sent| sent.merge(stored));
    }

    /// Loads the store on first use, and reloads it (best effort) if other processes write to it too.
    pub async fn catch_up(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        if !self.is_loaded.load(SeqCst) {
            self.absorb(&store.load().await?);
            self.is_loaded.store(true, SeqCst);
        } else if store.is_shared()
            && let Ok(Ok(stored)) = tokio::time::timeout(TIMEOUT, store.load()).await
        {
            self.absorb(&stored);
        }
        Ok(())
    }

    /// Adds and persists the sent secrets of another lineage.
    pub async fn inherit(&self, other: &SentSecrets) -> Result<()> {
        self.catch_up().await?;
        self.sent.send_if_modified(|sent| self.mark(sent.merge(other)));
        self.save().await
    }

    /// Notes in memory that `secrets` are about to go to a server.
    fn note(
        &self,
        server: &(String, u16),
        secrets: &[(String, Secret)],
        others: &SentSecrets,
    ) -> Result<()> {
        let mut outcome = Ok(());
        self.sent.send_if_modified(|sent| {
            let mut is_new = false;
            outcome = secrets.iter().try_for_each(|(name, secret)| {
                sent.note(server, name, secret, others).map(|it| is_new |= it)
            });
            self.mark(is_new)
        });
        outcome
    }

    fn mark(&self, is_new: bool) -> bool {
        self.is_unsaved.fetch_or(is_new, SeqCst);
        is_new
    }

    /// Returns once all that was noted before the call is stored, by this call or by another.
    async fn save(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let _saving = self.saving.lock().await;
        if self.is_unsaved.load(SeqCst) {
            let mut stored = self.sent.subscribe();
            let sent = stored.borrow_and_update().clone();
            store.add(&sent).await?;
            // Holding the borrow prevents a change between the check and the flag update.
            self.is_unsaved.store(stored.borrow().has_changed(), SeqCst);
        }
        Ok(())
    }
}

/// All that one gate masks.
#[derive(Clone, Debug, Default)]
pub(crate) struct GateMasks {
    /// These move with a sandbox, and no other lineage can push one out.
    pub(crate) lineage: Arc<Masks>,
    /// These keep a server from showing a sandbox what another has sent.
    pub(crate) namespace: Arc<Masks>,
}

impl GateMasks {
    pub(crate) async fn catch_up(&self) -> Result<()> {
        tokio::try_join!(self.lineage.catch_up(), self.namespace.catch_up()).map(drop)
    }

    /// Notes that `secrets` are about to go to a server. They must not unless this succeeds.
    pub(crate) async fn note(
        &self,
        server: &(String, u16),
        secrets: &[(String, Secret)],
    ) -> Result<()> {
        self.namespace.note(server, secrets, &SentSecrets::default())?;
        self.lineage.note(server, secrets, &self.namespace.sent.borrow())?;
        tokio::try_join!(self.lineage.save(), self.namespace.save()).map(drop)
    }

    /// Whether a secret has gone to this host, and if one is named, to that port.
    pub(crate) fn went_to(&self, host: &str, port: Option<u16>) -> bool {
        [&self.lineage, &self.namespace].iter().any(|it| it.sent.borrow().went_to(host, port))
    }

    pub(crate) fn subscribe(&self) -> [watch::Receiver<SentSecrets>; 2] {
        [&self.lineage, &self.namespace].map(|it| it.sent.subscribe())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_keeps_the_values_that_were_sent_last() {
        let server = ("a.test".to_owned(), 443);
        let mut sent = SentSecrets::default();
        let mut early = sent.clone();
        for n in 0..2 * MAX_VALUES {
            let value = format!("value {n}").as_str().into();
            sent.note(&server, "TOKEN", &value, &SentSecrets::default()).unwrap();
            if n == MAX_VALUES - 1 {
                early = sent.clone();
            }
        }
        assert!(!sent.merge(&early) && early.merge(&sent));
        for both in [sent, early] {
            let has = |n| both.0.iter().any(|it| it.is_of(&format!("value {n}").as_str().into()));
            assert!((0..2 * MAX_VALUES).all(|n| has(n) == (n >= MAX_VALUES)));
        }
    }

    #[test]
    fn the_secret_with_the_most_values_gives_way_to_new_ones() {
        let server = ("a.test".to_owned(), 443);
        let mut sent = SentSecrets::default();
        let names = ["STEADY", "ROTATED", "ROTATED"].map(String::from).into_iter();
        for (n, name) in names.chain((2..MAX_TOTAL).map(|n| format!("OWN_{n}"))).enumerate() {
            let value = n.to_string().as_str().into();
            sent.note(&server, &name, &value, &SentSecrets::default()).unwrap();
        }
        let has = |value: &str| sent.0.iter().any(|it| it.is_of(&value.into()));
        assert_eq!(["0", "1", "2", "3"].map(has), [true, false, true, true]);
    }
}
