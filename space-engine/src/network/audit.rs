//! Where audit logs are read from.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use space_core::{Name, Result, audit::Decision};
use space_net::Gateway;

/// The name of the log of a template's builds. That of a sandbox is its id.
pub(crate) fn template_log(name: &Name) -> String {
    format!("template.{name}")
}

/// Reads the gateway's decisions.
#[async_trait]
pub trait AuditLog: fmt::Debug + Send + Sync {
    /// The `last` entries of a log, the oldest first, or `None` if there is no such log.
    async fn read(&self, namespace: &Name, log: &str, last: usize)
    -> Result<Option<Vec<Decision>>>;
}

/// The files in the home.
#[derive(Debug)]
pub(crate) struct LocalAudit(pub(crate) Arc<Gateway>);

#[async_trait]
impl AuditLog for LocalAudit {
    async fn read(
        &self,
        namespace: &Name,
        log: &str,
        last: usize,
    ) -> Result<Option<Vec<Decision>>> {
        self.0.audit(namespace, log, last).await
    }
}
