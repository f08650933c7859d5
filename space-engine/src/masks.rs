//! The secrets that the gateway masks in responses, for each lineage of sandboxes.
//!
//! A lineage is a sandbox that was created, and all that came from it by forks and checkpoints. It is
//! named after its first sandbox, and has one document.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, Weak},
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use space_core::{Document, ErrorKind, Result, SandboxId, StateStore, lock};
use space_net::{MaskStore, Masks, SentSecrets};

use crate::{
    documents::{Documents, Subscriber},
    stored,
};

const KIND: &str = "masks";

#[derive(Default, Serialize, Deserialize)]
struct Content {
    sent: SentSecrets,
}

/// The document of one lineage.
#[derive(Debug)]
struct Store {
    state: Arc<dyn StateStore>,
    lineage: String,
    is_shared: bool,
}

impl Store {
    async fn read(&self) -> Result<(u64, Content)> {
        let Some(document) = self.state.get(KIND, &self.lineage).await? else {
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
            match self.state.write(Document::new(KIND, &self.lineage, generation + 1, body)).await {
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

#[derive(Debug)]
pub(crate) struct Lineages {
    /// The masks that something in this process is using.
    in_use: Mutex<HashMap<SandboxId, Weak<Masks>>>,
    documents: Arc<Documents>,
}

impl Subscriber for Lineages {
    fn apply(&self, document: &Document) -> Result<()> {
        let content = stored::content::<Content>(document)?;
        if let Some((masks, content)) = self.in_use(document.id.parse()?).zip(content) {
            masks.absorb(&content.sent);
        }
        Ok(())
    }
}

impl Lineages {
    pub(crate) fn new(documents: &Arc<Documents>) -> Arc<Self> {
        let lineages = Arc::new(Self { in_use: Mutex::default(), documents: documents.clone() });
        documents.watch(KIND, &lineages);
        lineages
    }

    fn in_use(&self, lineage: SandboxId) -> Option<Arc<Masks>> {
        lock(&self.in_use).get(&lineage)?.upgrade()
    }

    pub(crate) fn masks(&self, lineage: SandboxId) -> Arc<Masks> {
        let mut in_use = lock(&self.in_use);
        if let Some(masks) = in_use.get(&lineage).and_then(Weak::upgrade) {
            return masks;
        } else if in_use.len() == in_use.capacity() {
            in_use.retain(|_, masks| masks.strong_count() > 0);
        }
        let store = Store {
            state: self.documents.state.clone(),
            lineage: lineage.to_string(),
            is_shared: self.documents.is_shared(),
        };
        let masks = Arc::new(Masks::stored_in(Box::new(store)));
        in_use.insert(lineage, Arc::downgrade(&masks));
        masks
    }

    /// The masks of all secrets that a lineage has sent so far.
    pub(crate) async fn sent_by(&self, lineage: SandboxId) -> Result<SentSecrets> {
        let masks = self.masks(lineage);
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
        self.masks(lineage).inherit(&self.sent_by(other).await?).await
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
        for document in self.documents.state.list(KIND).await? {
            let lineage = document.id.parse()?;
            unused.extend(self.in_use(lineage).is_none().then_some((lineage, document)));
        }
        if unused.is_empty() {
            return Ok(());
        }
        let saved = saved.await?;
        for (lineage, document) in unused {
            // A sandbox may have come from a checkpoint that has gone since.
            if !saved.contains(&lineage) && self.in_use(lineage).is_none() {
                self.documents.state.remove(document).await?;
            }
        }
        Ok(())
    }
}
