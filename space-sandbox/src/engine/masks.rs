//! The masks of each line of sandboxes: one that was created, and all that came from it by forks and
//! checkpoints. A line is named after its first sandbox, and has one document.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, Weak},
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use space_core::{Document, ErrorKind, Result, SandboxId, StateStore, lock};
use space_net::{MaskStore, Masks, SentSecrets};

use super::{Engine, instance::Spec};
use crate::stored;

pub(super) const KIND: &str = "masks";

/// The masks that something in this process is using.
#[derive(Debug, Default)]
pub(super) struct Lines(Mutex<HashMap<SandboxId, Weak<Masks>>>);

#[derive(Default, Serialize, Deserialize)]
struct Content {
    sent: SentSecrets,
}

#[derive(Debug)]
struct Store {
    state: Arc<dyn StateStore>,
    line: String,
    is_shared: bool,
}

impl Store {
    async fn read(&self) -> Result<(u64, Content)> {
        let Some(document) = self.state.get(KIND, &self.line).await? else {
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
            let document =
                Document::new(KIND, &self.line, generation + 1, stored::encode(&content)?);
            match self.state.write(document).await {
                // Another node has added something.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                written => return written,
            }
        }
    }

    fn is_shared(&self) -> bool {
        self.is_shared
    }
}

impl Spec {
    /// The line of the sandbox that has this, or that this was saved from.
    pub(super) fn line(&self, sandbox: SandboxId) -> SandboxId {
        self.lineage.unwrap_or(sandbox)
    }
}

impl Lines {
    fn in_use(&self, line: SandboxId) -> Option<Arc<Masks>> {
        lock(&self.0).get(&line)?.upgrade()
    }

    pub(super) fn absorb(&self, document: &Document) -> Result<()> {
        let content = stored::content::<Content>(document)?;
        if let Some((masks, content)) = self.in_use(document.id.parse()?).zip(content) {
            masks.absorb(&content.sent);
        }
        Ok(())
    }
}

impl Engine {
    pub(super) fn masks_of(&self, line: SandboxId) -> Arc<Masks> {
        let mut lines = lock(&self.lines.0);
        if let Some(masks) = lines.get(&line).and_then(Weak::upgrade) {
            return masks;
        } else if lines.len() == lines.capacity() {
            lines.retain(|_, masks| masks.strong_count() > 0);
        }
        let (state, is_shared) = (self.state.clone(), self.is_in_cluster());
        let store = Store { state, line: line.to_string(), is_shared };
        let masks = Arc::new(Masks::stored_in(Box::new(store)));
        lines.insert(line, Arc::downgrade(&masks));
        masks
    }

    /// All that a line has sent until now.
    pub(super) async fn sent_by(&self, line: SandboxId) -> Result<SentSecrets> {
        let masks = self.masks_of(line);
        masks.catch_up().await.map(|()| masks.known())
    }

    /// Has one line mask what another has sent, as it is about to have that one's memory and files.
    pub(super) async fn join_lines(&self, line: SandboxId, other: SandboxId) -> Result<()> {
        match line == other {
            true => Ok(()),
            false => self.masks_of(line).inherit(&self.sent_by(other).await?).await,
        }
    }

    /// Removes the masks of each line of which no sandbox and no checkpoint is left.
    pub(super) async fn sweep_masks(&self) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return if fleet.node().is_none() { fleet.db.sweep_masks().await } else { Ok(()) };
        }
        let mut unused = Vec::new();
        for document in self.state.list(KIND).await? {
            let line = document.id.parse()?;
            unused.extend(self.lines.in_use(line).is_none().then_some((line, document)));
        }
        if unused.is_empty() {
            return Ok(());
        }
        let mut saved = HashSet::new();
        for pin in self.catalog.on_disk() {
            saved.insert(self.manifest(&pin).await?.spec.line(pin.sandbox));
        }
        for (line, document) in unused {
            // A sandbox may have come from a checkpoint that has gone since.
            if !saved.contains(&line) && self.lines.in_use(line).is_none() {
                self.state.remove(document).await?;
            }
        }
        Ok(())
    }
}
