//! The most that each namespace may have.

use std::{
    collections::HashMap,
    fmt::Display,
    sync::{Arc, Mutex},
};

use space_api::types::Quota;
use space_core::{Document, Error, ErrorKind, Name, Result, lock};

use crate::{
    documents::{Documents, Subscriber},
    stored,
    tasks::KeyedLock,
};

const KIND: &str = "quota";

/// The quota of each namespace.
#[derive(Debug)]
pub struct Quotas {
    /// Each with the generation of its document.
    quotas: Mutex<HashMap<Name, (u64, Quota)>>,
    setting: KeyedLock<Name>,
    documents: Arc<Documents>,
}

impl Subscriber for Quotas {
    fn apply(&self, document: &Document) -> Result<()> {
        let quota = (document.generation, stored::content(document)?.unwrap_or_default());
        lock(&self.quotas).insert(document.id.parse()?, quota);
        Ok(())
    }

    /// Keeps the previous quota if the new one cannot be read, which is safer than having no limit.
    fn discard(&self, _: &Document) {}
}

impl Quotas {
    /// Follows the quotas in `documents`.
    pub fn new(documents: &Arc<Documents>) -> Arc<Self> {
        let quotas = Arc::new(Self {
            quotas: Mutex::default(),
            setting: KeyedLock::default(),
            documents: documents.clone(),
        });
        documents.subscribe(KIND, &quotas);
        quotas
    }

    /// The quota of a namespace. By default it has no limit.
    pub fn of(&self, namespace: &Name) -> Quota {
        lock(&self.quotas).get(namespace).map(|(_, quota)| *quota).unwrap_or_default()
    }

    pub(crate) async fn set(&self, namespace: &Name, quota: Quota) -> Result<()> {
        let _setting = self.setting.lock(namespace.clone()).await;
        let last = lock(&self.quotas).get(namespace).map_or(0, |(generation, _)| *generation);
        self.documents
            .store(Document::new(KIND, namespace, last + 1, stored::encode(&quota)?))
            .await
    }
}

/// Fails if a namespace would have more of `what` than its quota's `limit`.
pub fn check_limit<T: Ord + Display>(
    namespace: &Name,
    what: &str,
    wanted: T,
    limit: Option<T>,
) -> Result<()> {
    let Some(limit) = limit.filter(|limit| wanted > *limit) else { return Ok(()) };
    let message = format!(
        "{what}: {wanted} would be over the quota of {limit} for the namespace {namespace}"
    );
    Err(Error::new(ErrorKind::QuotaExceeded, message))
}
