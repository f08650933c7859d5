//! What a home keeps from one runtime to the next.

use serde::{Deserialize, Serialize};
use space_core::{Document, Result, Size, StateStore};

use super::record;
use crate::stored;

const KIND: &str = "home";

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HomeSettings {
    pub(crate) backend: String,
    #[serde(flatten)]
    pub(crate) budgets: Budgets,
    /// If it is a node's, the id of the cluster and that of the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) node: Option<(String, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Budgets {
    #[serde(rename = "disk_budget")]
    pub(crate) disk: Option<Size>,
    #[serde(rename = "memory_budget")]
    pub(crate) memory: Option<Size>,
    #[serde(rename = "pool_budget")]
    pub(crate) pools: Option<Size>,
}

/// What the runtime before had.
pub(crate) struct Chosen {
    pub(crate) settings: HomeSettings,
    /// The records of its sandboxes.
    pub(crate) records: Vec<Document>,
    generation: u64,
}

impl Chosen {
    pub(crate) async fn read(state: &dyn StateStore) -> Result<Self> {
        let document = state.list(KIND).await?.pop();
        let settings = document
            .as_ref()
            .map(|it| stored::decode(it.body.as_bytes(), "the record of the home"))
            .transpose()?;
        Ok(Self {
            settings: settings.unwrap_or_default(),
            records: state.list(record::KIND).await?,
            generation: document.map_or(0, |document| document.generation),
        })
    }

    /// Whether no runtime has had the home before.
    #[cfg(feature = "cluster")]
    pub(crate) fn is_new(&self) -> bool {
        self.generation == 0
    }

    pub(crate) async fn keep(self, state: &dyn StateStore, settings: HomeSettings) -> Result<()> {
        match settings == self.settings {
            true => Ok(()),
            false => {
                state
                    .write(Document::new(
                        KIND,
                        "settings",
                        self.generation + 1,
                        stored::encode(&settings)?,
                    ))
                    .await
            }
        }
    }
}
