//! Ends what a session keeps alive: its loans, and the ephemeral sandboxes that it has handles to.

use std::sync::Arc;

use space_api::Caller;
use space_core::{Name, Result};

use crate::{
    lifecycle::Lifecycle,
    sandboxes::{SandboxEntry, Sandboxes},
};

#[derive(Debug)]
pub(crate) struct Sessions {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) lifecycle: Arc<Lifecycle>,
}

impl Sessions {
    pub(crate) async fn end(&self, session: u64) -> Result<()> {
        self.sandboxes.close_session(session);
        let entries = self.sandboxes.all();
        for entry in &entries {
            let loans: Vec<_> =
                entry.state().loans.extract_if(.., |it| it.session == session).collect();
            loans.into_iter().for_each(|loan| entry.gate.end_loan(loan.id));
        }
        let released = entries.into_iter().map(|entry| self.release(entry, session, usize::MAX));
        futures::future::join_all(released).await.into_iter().collect()
    }

    pub(crate) async fn release_handle(&self, caller: &Caller, sandbox: &Name) -> Result<()> {
        match self.sandboxes.look_up(&caller.namespace, sandbox).zip(caller.session) {
            Some((entry, session)) => self.release(entry, session, 1).await,
            None => Ok(()),
        }
    }

    /// Gives back some of a session's handles, and removes a sandbox that has none left.
    async fn release(&self, entry: Arc<SandboxEntry>, session: u64, count: usize) -> Result<()> {
        let is_unused = {
            let handles = &mut entry.state().handles;
            let Some(held) = handles.get_mut(&session) else { return Ok(()) };
            *held = held.saturating_sub(count);
            let is_unused = handles.values().all(|held| *held == 0);
            // The last session stays listed, so that its end waits for a removal that is under way.
            handles.retain(|_, held| is_unused || *held > 0);
            is_unused
        };
        if is_unused { self.lifecycle.remove(&entry).await } else { Ok(()) }
    }
}
