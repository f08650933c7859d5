//! Pauses a VM while the host has no room for what its guest does, and tells its sandbox's users.

use std::sync::Arc;

use space_api::types::event;
use space_core::Error;

use super::Sandboxes;
use crate::vm::Processors;

impl Sandboxes {
    /// Holds `processors` for `reason`, or with `None` lets them go.
    pub(crate) async fn set_hold(
        self: Arc<Self>,
        processors: Arc<Processors>,
        reason: Option<Error>,
    ) {
        let reason = reason.map(|it| it.during("paused until there is room"));
        // A VM that cannot be paused has died, and that is reported elsewhere.
        if !processors.set_hold(reason.clone()).await.unwrap_or(false) {
            return;
        }
        let mut entries = self.all().into_iter();
        let owner = entries
            .find(|it| it.instance().is_some_and(|it| Arc::ptr_eq(&it.processors, &processors)));
        owner.iter().for_each(|entry| self.announce(entry));
        match (owner, reason) {
            (Some(entry), Some(reason)) => self.emit(&entry, event::notice(reason.to_string())),
            (None, Some(error)) => tracing::warn!(%error, "the VM of a build or a pool is paused"),
            (_, None) => {}
        }
    }
}
