//! Passes a sandbox, or a fork of it, to an agent.

use std::sync::Arc;

use space_api::{
    Caller,
    errors::unexpected_reply,
    requests::{Fork, HandOff},
    types::{Grant, event},
};
use space_core::{Error, ErrorKind, Permissions, Result};
use space_net::Outcome;

use crate::{
    access::{Access, Handover, by},
    creation::Creator,
    sandboxes::{EntryState, SandboxEntry, Sandboxes},
};

const MAX_NOTE: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct Handoffs {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) access: Arc<Access>,
    pub(crate) creator: Arc<Creator>,
}

impl Handoffs {
    pub(crate) async fn hand_off(&self, caller: &Caller, request: HandOff) -> Result<Grant> {
        let HandOff { sandbox, to, only, note, fork } = request;
        let entry = self.sandboxes.find(caller, &sandbox)?;
        let handover = Handover { to: to.parse()?, only, note };
        handover.only.iter().try_for_each(Permissions::check)?;
        self.access.ceiling(&caller.namespace, &to)?;
        if handover.note.as_ref().is_some_and(|note| note.len() > MAX_NOTE) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the note is over the limit of 64 KiB",
            ));
        }
        let grant = match fork {
            Some(name) => {
                let request = Fork { name: Some(name), ..Fork::of(sandbox) };
                let fork = self.creator.fork(caller, request, Some(&handover)).await?.pop();
                fork.map(Result::from).transpose()?.and_then(|mut fork| fork.grants.pop())
            }
            None => self.transfer(caller, &entry, &handover).await?,
        };
        let grant = grant.ok_or_else(unexpected_reply)?;
        self.report(caller, entry, &grant);
        Ok(grant)
    }

    async fn transfer(
        &self,
        caller: &Caller,
        entry: &Arc<SandboxEntry>,
        handover: &Handover,
    ) -> Result<Option<Grant>> {
        let lock = self.sandboxes.begin_for(caller, entry).await?;
        if !entry.state().record.durable {
            let message = "an ephemeral sandbox cannot be handed off: it is removed when the sender drops its handles";
            return Err(Error::new(ErrorKind::InvalidInput, message)
                .with_remedy("create it with a name, or delegate a fork"));
        }
        let evict_sender = |state: &mut EntryState| {
            self.sandboxes.evict_holder(entry, state, &format!("handed to {}", handover.to));
            state.record.grants.last().cloned()
        };
        let hand_over = |record: &mut _| {
            self.access.check_holder(caller, record)?;
            self.access.hand_over(record, handover, None)
        };
        lock.run(self.sandboxes.try_commit(entry, hand_over, evict_sender)).await
    }

    /// Writes the audit logs of the original and of any fork, and sends the event.
    fn report(&self, caller: &Caller, original: Arc<SandboxEntry>, grant: &Grant) {
        let dropped: String = grant.dropped.iter().map(|it| format!("; dropped {it}")).collect();
        let action = format!("pass {} to {}, as {}", grant.sandbox, grant.agent, grant.id);
        let fork = self.sandboxes.get(grant.sandbox).filter(|it| it.id != original.id);
        for entry in [&original].into_iter().chain(&fork) {
            // The hand-off is already committed, so a failure to write the audit log is ignored.
            let _ = entry.gate.log(action.clone(), Outcome::Allowed, by(caller) + &dropped);
        }
        self.sandboxes.emit(&fork.unwrap_or(original), event::handed_off(grant.clone()));
    }
}
