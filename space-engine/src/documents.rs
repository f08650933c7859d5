//! The stored documents that belong to no one sandbox: quotas, agents, keys, templates and the like.
//!
//! Each component caches its documents in memory, updated only by `Subscriber::apply`: at startup,
//! after a write, and after a write by another host that shares the state store.

use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
};

use async_trait::async_trait;
use space_core::{Document, Result, StateStore, lock};

/// A part that keeps documents in memory.
pub(crate) trait Subscriber: Send + Sync {
    /// Makes a document take effect. One with an empty body was removed.
    fn apply(&self, document: &Document) -> Result<()>;

    /// Called for a document that cannot be read. By default its older version stops applying.
    fn discard(&self, document: &Document) {
        let _ = self.apply(&Document::new(&document.kind, &document.id, document.generation, ""));
    }
}

/// How changes to the state store reach this process.
#[async_trait]
pub trait ChangeFeed: fmt::Debug + Send + Sync {
    /// Whether other hosts write to the store too.
    fn is_shared(&self) -> bool;

    /// Gives [`Documents::apply_remote`] all that has been stored since the last call, or ever.
    async fn catch_up(&self, documents: &Documents) -> Result<()>;
}

/// The feed of a store that no one else writes to.
#[derive(Debug)]
pub struct SingleWriter;

#[async_trait]
impl ChangeFeed for SingleWriter {
    fn is_shared(&self) -> bool {
        false
    }

    async fn catch_up(&self, _: &Documents) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Debug)]
struct Subscription {
    kind: &'static str,
    subscriber: Weak<dyn Subscriber>,
    /// Whether it wants the documents that exist at the start.
    preloads: bool,
}

/// Writes documents, and hands each change to the parts that subscribe to its kind.
#[derive(Debug)]
pub struct Documents {
    pub(crate) state: Arc<dyn StateStore>,
    feed: Arc<dyn ChangeFeed>,
    subscriptions: Mutex<Vec<Subscription>>,
}

impl Documents {
    /// The documents of `state`. Nothing is read before [`load`](Self::load).
    pub fn new(state: Arc<dyn StateStore>, feed: Arc<dyn ChangeFeed>) -> Arc<Self> {
        Arc::new(Self { state, feed, subscriptions: Mutex::default() })
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.feed.is_shared()
    }

    /// Has `subscriber` get every document of a kind, and each change.
    pub(crate) fn subscribe(
        &self,
        kind: &'static str,
        subscriber: &Arc<impl Subscriber + 'static>,
    ) {
        let subscriber = Arc::downgrade(subscriber) as _;
        lock(&self.subscriptions).push(Subscription { kind, subscriber, preloads: true });
    }

    /// Has `subscriber` get only the changes.
    pub(crate) fn watch(&self, kind: &'static str, subscriber: &Arc<impl Subscriber + 'static>) {
        let subscriber = Arc::downgrade(subscriber) as _;
        lock(&self.subscriptions).push(Subscription { kind, subscriber, preloads: false });
    }

    /// Gives the subscribers what is stored. Call it once, after all have subscribed.
    pub async fn load(&self) -> Result<()> {
        if self.is_shared() {
            return self.refresh().await;
        }
        let subscriptions = lock(&self.subscriptions).clone();
        for subscription in subscriptions.iter().filter(|it| it.preloads) {
            let documents = self.state.list(subscription.kind).await?;
            if let Some(subscriber) = subscription.subscriber.upgrade() {
                documents.iter().try_for_each(|document| subscriber.apply(document))?;
            }
        }
        Ok(())
    }

    fn subscribers(&self, kind: &str) -> Vec<Arc<dyn Subscriber>> {
        let subscriptions = lock(&self.subscriptions);
        let of_kind = subscriptions.iter().filter(|it| it.kind == kind);
        of_kind.filter_map(|it| it.subscriber.upgrade()).collect()
    }

    /// Makes a document take effect, without storing it.
    pub(crate) fn apply(&self, document: &Document) -> Result<()> {
        self.subscribers(&document.kind).iter().try_for_each(|it| it.apply(document))
    }

    /// Makes a document from the feed take effect. One that a later release has written, and that
    /// cannot be read, neither stops this process nor leaves an older permission in force.
    pub fn apply_remote(&self, document: &Document) {
        for subscriber in self.subscribers(&document.kind) {
            if let Err(error) = subscriber.apply(document) {
                tracing::warn!(%error, "a document cannot be read");
                subscriber.discard(document);
            }
        }
    }

    /// Writes a document, or removes one that has an empty body, and makes that take effect.
    pub(crate) async fn store(&self, document: Document) -> Result<()> {
        match document.body.is_empty() {
            true => self.state.remove(document.clone()).await?,
            false => self.state.write(document.clone()).await?,
        }
        // Only the feed has the changes of several writers in their order.
        if self.is_shared() { self.refresh().await } else { self.apply(&document) }
    }

    /// Applies what other hosts have stored until now.
    pub async fn refresh(&self) -> Result<()> {
        self.feed.catch_up(self).await
    }
}
