//! Finds the records of sandboxes, wherever those run.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use space_api::{Caller, types::SandboxInfo};
use space_core::{ErrorKind, Name, Result, SandboxId};

use super::Access;
use crate::record::{Mention, Record};

/// Where records are looked up.
#[async_trait]
pub trait RecordIndex: fmt::Debug + Send + Sync {
    /// The sandbox with this name or id, unless it is still being created or is being removed.
    async fn find(&self, namespace: &Name, sandbox: &Name) -> Result<Record>;

    /// The sandboxes of a namespace that refer to something.
    async fn mentioning(&self, namespace: &Name, mention: Mention<'_>) -> Result<Vec<Record>>;

    /// The sandboxes that the caller holds, the oldest first.
    async fn list(&self, caller: &Caller) -> Result<Vec<SandboxInfo>>;
}

/// A [`RecordIndex`] that shows each caller only what it holds.
#[derive(Debug)]
pub struct SandboxDirectory {
    /// The records, with no check of the caller.
    pub index: Arc<dyn RecordIndex>,
    pub(crate) access: Arc<Access>,
}

impl SandboxDirectory {
    /// The sandbox with this name or id, if the caller holds it.
    pub async fn find(&self, caller: &Caller, sandbox: &Name) -> Result<Record> {
        let record = self.index.find(&caller.namespace, sandbox).await?;
        self.access.check_holder(caller, &record).map(|()| record)
    }

    /// Whether the caller may see what belongs to a sandbox. The operator may, even once that is gone.
    pub(crate) async fn may_see(&self, caller: &Caller, sandbox: SandboxId) -> Result<bool> {
        if caller.agent.is_none() {
            return Ok(true);
        }
        match self.find(caller, &sandbox.to_string().parse()?).await {
            Err(it) if matches!(it.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                Ok(false)
            }
            found => found.map(|_| true),
        }
    }
}
