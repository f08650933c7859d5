//! Passes a sandbox, or a fork of it, to an agent.

use std::sync::Arc;

use space_core::{Error, ErrorKind, Name, Permissions, Result, SandboxId, lock};
use space_net::Outcome;

use crate::{
    EventKind, Grant,
    api::requests::{Fork, HandOff},
    engine::{
        Caller,
        cell::{Cell, Live},
        record::Record,
    },
};

const MAX_NOTE: usize = 64 << 10;
const MAX_GRANTS: usize = 1024;

/// To whom a sandbox passes, and on what terms.
pub(in crate::engine) struct Passing {
    to: Name,
    only: Option<Permissions>,
    note: Option<String>,
}

impl Caller {
    /// Makes `record` the receiver's.
    pub(in crate::engine) fn pass(
        &self,
        record: &mut Record,
        Passing { to, only, note }: &Passing,
        forked_from: Option<SandboxId>,
    ) -> Result<()> {
        if record.grants.len() >= MAX_GRANTS {
            let message = format!("a sandbox changes hands at most {MAX_GRANTS} times");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (roster, namespace) = (lock(&self.roster), &self.namespace);
        let held = roster.apply(namespace, &record.rights, &record.grants);
        let workspace = record.checkout.as_ref().map(|checkout| &checkout.workspace);
        let (rights, dropped) =
            roster.pass(namespace, held, workspace, to.as_str(), only.as_ref())?;
        let (from, note) = (record.holder().map(String::from), note.clone());
        if let Some(last) = record.grants.last_mut() {
            (last.note, last.dropped) = (None, Vec::new());
        }
        let grant =
            Grant { from, forked_from, note, dropped, ..Grant::new(to.as_str(), record.id) };
        record.grants.push(grant);
        record.rights = rights;
        Ok(())
    }

    pub(crate) async fn hand_off(self, request: HandOff) -> Result<Grant> {
        let HandOff { sandbox, to, only, note, fork } = request;
        let (cell, passing) = (self.find(&sandbox)?, Passing { to: to.parse()?, only, note });
        passing.only.iter().try_for_each(Permissions::check)?;
        lock(&self.roster).ceiling(&self.namespace, &to)?;
        if passing.note.as_ref().is_some_and(|note| note.len() > MAX_NOTE) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the note is over the limit of 64 KiB",
            ));
        }
        let grant = match fork {
            Some(name) => {
                let request = Fork { name: Some(name), ..Fork::of(sandbox) };
                let fork = self.fork_for(request, Some(&passing)).await?.pop();
                Result::from(fork.ok_or_else(crate::call::out_of_place)?)?.grants.pop()
            }
            None => self.in_turn(&cell, self.transfer(&cell, &passing)).await?,
        };
        let grant = grant.ok_or_else(crate::call::out_of_place)?;

        let dropped = grant.dropped.iter().map(|it| format!("; dropped {it}")).collect::<String>();
        let action = format!("pass {} to {to}, as {}", grant.sandbox, grant.id);
        let fork = self.cell(grant.sandbox).filter(|it| it.id != cell.id);
        for cell in [&cell].into_iter().chain(&fork) {
            // It has happened, whether or not the log can be written.
            let _ = cell.gate.log(action.clone(), Outcome::Allowed, self.by() + &dropped);
        }
        self.emit(&fork.unwrap_or(cell), EventKind::HandedOff { grant: grant.clone() });
        Ok(grant)
    }

    async fn transfer(&self, cell: &Arc<Cell>, passing: &Passing) -> Result<Option<Grant>> {
        if !cell.live().record.durable {
            let message = "an ephemeral sandbox would go with the sender's handles";
            return Err(Error::new(ErrorKind::InvalidInput, message)
                .with_remedy("create it with a name, or delegate a fork"));
        }
        let dismiss = |live: &mut Live| {
            self.end_hold(cell, live, &format!("handed to {}", passing.to));
            live.record.grants.last().cloned()
        };
        self.try_commit(cell, |record| self.pass(record, passing, None), dismiss).await
    }
}
