//! The nodes of a cluster, as its admin sees them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{IsolationInfo, Result, Size};

use crate::{
    Runtime, Sandbox,
    api::{
        op,
        requests::{Nothing, OnNode},
    },
};

/// A node at one instant.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Its name.
    pub name: String,
    /// Where control planes reach it. It has none until it listens, or while its lease has run out.
    pub url: Option<String>,
    /// Whether it is giving its sandboxes away, and takes none.
    pub draining: bool,
    /// Its backend.
    pub isolation: IsolationInfo,
    /// Its memory budget.
    pub memory: Size,
    /// How much of that its running and paused sandboxes have.
    pub used: Size,
    /// How many sandboxes it has, in any state.
    pub sandboxes: u64,
    /// How many of its checkpoints are not in the bucket yet.
    pub local_checkpoints: u64,
}

/// The nodes of a cluster. These calls are an admin's, and outside a cluster they fail with
/// [`Unsupported`](crate::ErrorKind::Unsupported).
#[derive(Clone, Debug)]
pub struct Nodes(Runtime);

impl Runtime {
    /// The nodes of its cluster.
    pub fn nodes(&self) -> Nodes {
        Nodes(self.clone())
    }
}

impl Nodes {
    /// Every node, by name.
    pub async fn list(&self) -> Result<Vec<NodeInfo>> {
        self.0.call::<op::ListNodes>(Nothing {}).await
    }

    /// Moves every sandbox off a node, as [`Sandbox::relocate`] would, and uploads its checkpoints.
    ///
    /// It goes on if this fails or is dropped. The node takes no sandbox until it is restarted or
    /// [admitted](Self::admit).
    pub async fn drain(&self, name: &str) -> Result<()> {
        self.0.call::<op::DrainNode>(OnNode { node: name.parse()? }).await
    }

    /// Has a node that was drained take sandboxes again.
    pub async fn admit(&self, name: &str) -> Result<()> {
        self.0.call::<op::AdmitNode>(OnNode { node: name.parse()? }).await
    }
}

impl Sandbox {
    /// Moves it to another node of its cluster, with its processes. This is an admin's call.
    ///
    /// Calls and streams that are open end as at a [`suspend`](Self::suspend).
    pub async fn relocate(&self) -> Result<()> {
        self.call::<op::RelocateSandbox>().await
    }
}
