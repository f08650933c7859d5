//! The operations that only a cluster has.
#![cfg_attr(not(feature = "cluster"), expect(unused_variables))]

use space_core::{Error, ErrorKind, Result};

use super::Caller;
use crate::{
    NodeInfo,
    api::requests::{Nothing, OnNode, OnSandbox},
};

fn alone<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Unsupported, "this runtime is not one of a cluster"))
}

impl Caller {
    pub(crate) async fn nodes(self, _: Nothing) -> Result<Vec<NodeInfo>> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return fleet.describe_nodes().await;
        }
        alone()
    }

    pub(crate) async fn drain_node(self, request: OnNode) -> Result<()> {
        #[cfg(feature = "cluster")]
        if self.node().is_some_and(|(_, node)| node.name == request.node.as_str()) {
            return self.drain().await;
        }
        alone()
    }

    pub(crate) async fn admit_node(self, request: OnNode) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            for node in fleet.named(&request.node).await? {
                fleet.db.set_draining(&node.id, false).await?;
            }
            return Ok(());
        }
        alone()
    }

    pub(crate) async fn relocate(self, request: OnSandbox) -> Result<()> {
        let cell = self.find(&request.sandbox)?;
        #[cfg(feature = "cluster")]
        if let Some((fleet, node)) = self.node() {
            if fleet.db.peers().await?.iter().all(|other| *other == node.id) {
                return Err(Error::new(ErrorKind::HostFull, "no other node takes sandboxes"));
            }
            return self.engine.release(cell).await;
        }
        alone()
    }
}
