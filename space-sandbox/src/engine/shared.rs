//! The documents that belong to no one sandbox. The engine has all of them in memory, and they get
//! there in one way: at the start, after a write, and in a cluster after another member's write.

use std::sync::Arc;

use space_core::{Document, Result};

use super::{Engine, admission, agents, keys, masks, pools, workspaces};
use crate::template;

const KINDS: [&str; 8] = [
    admission::KIND,
    agents::AGENT,
    agents::REVOKED,
    keys::KEY,
    keys::SIGNER,
    template::KIND,
    pools::KIND,
    workspaces::KIND,
];

impl Engine {
    pub(super) async fn read_shared(&self) -> Result<()> {
        for kind in KINDS {
            self.state.list(kind).await?.iter().try_for_each(|document| self.absorb(document))?;
        }
        Ok(())
    }

    /// Makes a document take effect. One with an empty body was removed.
    pub(super) fn absorb(&self, document: &Document) -> Result<()> {
        match &*document.kind {
            admission::KIND => self.limits.absorb(document),
            agents::AGENT => self.absorb_agent(document),
            agents::REVOKED => self.absorb_revocation(document),
            keys::KEY | keys::SIGNER => self.keyring.absorb(document),
            template::KIND => self.absorb_template(document),
            pools::KIND => self.pools.absorb(document),
            workspaces::KIND => self.workspaces.absorb(document),
            masks::KIND => self.lines.absorb(document),
            _ => Ok(()),
        }
    }

    /// Writes a document, or removes one that has an empty body, and makes that take effect.
    pub(crate) async fn store(self: &Arc<Self>, document: Document) -> Result<()> {
        match document.body.is_empty() {
            true => self.state.remove(document.clone()).await?,
            false => self.state.write(document.clone()).await?,
        }
        if self.is_in_cluster() { self.refresh().await } else { self.absorb(&document) }
    }

    /// Takes in what the other members of a cluster have stored until now.
    pub(crate) async fn refresh(self: &Arc<Self>) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return self.read_news(fleet).await;
        }
        Ok(())
    }

    pub(crate) fn is_in_cluster(&self) -> bool {
        cfg_select! {
            feature = "cluster" => self.fleet.is_some(),
            _ => false,
        }
    }
}
