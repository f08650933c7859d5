//! The stored masks: of each namespace, and of each lineage of sandboxes.
//!
//! A lineage is a sandbox that was created, and all that came from it by forks and checkpoints. It is
//! named after its first sandbox.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, Weak},
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use space_core::{Document, ErrorKind, Name, Result, SandboxId, StateStore, lock};
use space_net::{MaskStore, Masks, SentSecrets};

use crate::{
    documents::{Documents, Subscriber},
    stored,
};

const LINEAGE: &str = "masks";
const NAMESPACE: &str = "namespace-masks";

#[derive(Default, Serialize, Deserialize)]
struct Content {
    sent: SentSecrets,
}

/// The document of one lineage or namespace.
#[derive(Debug)]
struct Store {
    state: Arc<dyn StateStore>,
    kind: &'static str,
    id: String,
    is_shared: bool,
}

impl Store {
    async fn read(&self) -> Result<(u64, Content)> {
        let Some(document) = self.state.get(self.kind, &self.id).await? else {
            return Ok(Default::default());
        };
        Ok((document.generation, stored::content(&document)?.unwrap_or_default()))
    }
}

#[async_trait]
impl MaskStore for Store {
    async fn load(&self) -> Result<SentSecrets> {
        Ok(self.read().await?.1.sent)
    }

    async fn add(&self, sent: &SentSecrets) -> Result<()> {
        loop {
            let (generation, mut content) = self.read().await?;
            if !content.sent.merge(sent) {
                return Ok(());
            }
            let body = stored::encode(&content)?;
            match self.state.write(Document::new(self.kind, &self.id, generation + 1, body)).await {
                // Another host has added something.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                written => return written,
            }
        }
    }

    fn is_shared(&self) -> bool {
        self.is_shared
    }
}

/// The documents of one kind.
#[derive(Debug)]
struct Loaded {
    kind: &'static str,
    /// The masks that something in this process is using, by the id of their document.
    in_use: Mutex<HashMap<String, Weak<Masks>>>,
    documents: Arc<Documents>,
}

impl Subscriber for Loaded {
    fn apply(&self, document: &Document) -> Result<()> {
        let content = stored::content::<Content>(document)?;
        if let Some((masks, content)) = self.in_use(&document.id).zip(content) {
            masks.absorb(&content.sent);
        }
        Ok(())
    }
}

impl Loaded {
    fn new(kind: &'static str, documents: &Arc<Documents>) -> Arc<Self> {
        let loaded =
            Arc::new(Self { kind, in_use: Mutex::default(), documents: documents.clone() });
        documents.watch(kind, &loaded);
        loaded
    }

    fn in_use(&self, id: &str) -> Option<Arc<Masks>> {
        lock(&self.in_use).get(id)?.upgrade()
    }

    fn get(&self, id: String) -> Arc<Masks> {
        let mut in_use = lock(&self.in_use);
        if let Some(masks) = in_use.get(&id).and_then(Weak::upgrade) {
            return masks;
        } else if in_use.len() == in_use.capacity() {
            in_use.retain(|_, masks| masks.strong_count() > 0);
        }
        let store = Store {
            state: self.documents.state.clone(),
            kind: self.kind,
            id: id.clone(),
            is_shared: self.documents.is_shared(),
        };
        let masks = Arc::new(Masks::stored_in(Box::new(store)));
        in_use.insert(id, Arc::downgrade(&masks));
        masks
    }
}

#[derive(Debug)]
pub(crate) struct MaskRegistry {
    lineages: Arc<Loaded>,
    namespaces: Arc<Loaded>,
    documents: Arc<Documents>,
}

impl MaskRegistry {
    pub(crate) fn new(documents: &Arc<Documents>) -> Arc<Self> {
        Arc::new(Self {
            lineages: Loaded::new(LINEAGE, documents),
            namespaces: Loaded::new(NAMESPACE, documents),
            documents: documents.clone(),
        })
    }

    pub(crate) fn of_lineage(&self, lineage: SandboxId) -> Arc<Masks> {
        self.lineages.get(lineage.to_string())
    }

    /// These are never removed, as a server may keep a value for ever.
    pub(crate) fn of_namespace(&self, namespace: &Name) -> Arc<Masks> {
        self.namespaces.get(namespace.to_string())
    }

    /// The masks of all secrets that a lineage has sent so far.
    pub(crate) async fn sent_by(&self, lineage: SandboxId) -> Result<SentSecrets> {
        let masks = self.of_lineage(lineage);
        masks.catch_up().await.map(|()| masks.known())
    }

    /// The masks to embed in a manifest. Only shared checkpoints, read without this store, need any.
    pub(crate) async fn for_manifest(&self, lineage: SandboxId) -> Result<SentSecrets> {
        if self.documents.is_shared() {
            self.sent_by(lineage).await
        } else {
            Ok(Default::default())
        }
    }

    /// Copies the masks of `other` to `lineage`, which is about to get the other's memory and files.
    pub(crate) async fn inherit(&self, lineage: SandboxId, other: SandboxId) -> Result<()> {
        if lineage == other {
            return Ok(());
        }
        self.of_lineage(lineage).inherit(&self.sent_by(other).await?).await
    }

    /// Removes the masks of each lineage that has no sandbox, and is not among the `saved` ones.
    /// Does nothing on a shared store, where no single host knows which lineages are unused.
    pub(crate) async fn sweep(
        &self,
        saved: impl Future<Output = Result<HashSet<SandboxId>>>,
    ) -> Result<()> {
        if self.documents.is_shared() {
            return Ok(());
        }
        let mut unused = Vec::new();
        for document in self.documents.state.list(LINEAGE).await? {
            let lineage = document.id.parse()?;
            unused.extend(
                self.lineages.in_use(&document.id).is_none().then_some((lineage, document)),
            );
        }
        if unused.is_empty() {
            return Ok(());
        }
        let saved = saved.await?;
        for (lineage, document) in unused {
            // A sandbox may have come from a checkpoint that has gone since.
            if !saved.contains(&lineage) && self.lineages.in_use(&document.id).is_none() {
                self.documents.state.remove(document).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::documents::SingleWriter;

    #[tokio::test]
    async fn the_stored_sample_of_a_namespace_opens() -> Result<()> {
        let home = tempfile::tempdir()?;
        let state = Arc::new(space_store::Sqlite::open(&home.path().join("state"))?);
        let sample = include_str!("../samples/namespace-masks-1.json");
        state.write(Document::new("namespace-masks", "default", 1, sample)).await?;
        let registry = MaskRegistry::new(&Documents::new(state, Arc::new(SingleWriter)));
        let masks = registry.of_namespace(&Name::default());
        masks.catch_up().await?;
        assert_eq!(masks.known().names(), ["TOKEN".to_owned()].into());
        Ok(())
    }
}
