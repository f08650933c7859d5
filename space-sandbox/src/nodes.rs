//! The nodes of a cluster, as its admin sees them.

use space_api::{
    op,
    requests::{Nothing, OnNode},
};
use space_core::Result;

use crate::{NodeInfo, Runtime, Sandbox};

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
