//! Which sandboxes there are, by id, name and idempotency key, and which sessions are open.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use space_core::{Error, ErrorKind, Name, Result, SandboxId};

use super::SandboxEntry;
use crate::record::Record;

#[derive(Debug, Default)]
pub(super) struct Registry {
    pub(super) entries: BTreeMap<SandboxId, Arc<SandboxEntry>>,
    aliases: HashMap<(Name, Alias), SandboxId>,
    pub(super) sessions: HashSet<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Alias {
    Name(Name),
    Key(String),
}

fn aliases(record: &Record) -> impl Iterator<Item = (Name, Alias)> {
    let key = record.key.as_ref().map(|(key, _)| Alias::Key(key.clone()));
    let aliases = key.into_iter().chain(record.name.clone().map(Alias::Name));
    aliases.map(|alias| (record.namespace.clone(), alias))
}

impl Registry {
    pub(super) fn by_alias(&self, namespace: &Name, alias: Alias) -> Option<Arc<SandboxEntry>> {
        self.entries.get(self.aliases.get(&(namespace.clone(), alias))?).cloned()
    }

    pub(super) fn check_name(&self, namespace: &Name, name: Option<&Name>) -> Result<()> {
        let is_taken =
            |name: &&Name| self.by_alias(namespace, Alias::Name((*name).clone())).is_some();
        let Some(name) = name.filter(is_taken) else { return Ok(()) };
        Err(Error::new(
            ErrorKind::AlreadyExists,
            format!("there is a sandbox named {name} already"),
        ))
    }

    pub(super) fn insert(&mut self, entry: Arc<SandboxEntry>) {
        self.aliases.extend(aliases(&entry.state().record).map(|alias| (alias, entry.id)));
        self.entries.insert(entry.id, entry);
    }

    pub(super) fn remove(&mut self, entry: &SandboxEntry) {
        // It may have moved away and come back, as another entry.
        if self.entries.get(&entry.id).is_some_and(|it| std::ptr::eq(&**it, entry)) {
            self.entries.remove(&entry.id);
            aliases(&entry.state().record).for_each(|alias| _ = self.aliases.remove(&alias));
        }
    }

    /// Counts one more handle of a session, if that is open and the sandbox is ephemeral.
    pub(super) fn count_handle(&self, session: Option<u64>, entry: &SandboxEntry) -> bool {
        let mut state = entry.state();
        let session = session.filter(|it| !state.record.durable && self.sessions.contains(it));
        session.map(|session| *state.handles.entry(session).or_default() += 1).is_some()
    }
}
