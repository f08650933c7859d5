//! Which sandboxes there are, by id, name and key, and whose handles keep the ephemeral ones alive.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use space_core::{Error, ErrorKind, Name, Result, Role, SandboxId, lock, random};

use super::{
    Caller, Engine,
    cell::Cell,
    record::{Mention, Record},
};
use crate::{
    SandboxInfo,
    api::{
        Census,
        requests::{Nothing, OnSandbox},
    },
};

#[derive(Debug, Default)]
pub(super) struct Registry {
    pub(super) cells: BTreeMap<SandboxId, Arc<Cell>>,
    aliases: HashMap<(Name, Alias), SandboxId>,
    pub(super) sessions: HashSet<u64>,
    /// Bytes of the memory budget that are held for sandboxes to come.
    pub(super) reserved: u64,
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

pub(super) fn absent(sandbox: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no sandbox {sandbox}, or it was removed"))
}

impl Registry {
    pub(super) fn by_alias(&self, namespace: &Name, alias: Alias) -> Option<Arc<Cell>> {
        self.cells.get(self.aliases.get(&(namespace.clone(), alias))?).cloned()
    }

    pub(super) fn check_name(&self, namespace: &Name, name: Option<&Name>) -> Result<()> {
        match name.filter(|name| self.by_alias(namespace, Alias::Name((*name).clone())).is_some()) {
            Some(name) => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("there is a sandbox named {name} already"),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn insert(&mut self, cell: Arc<Cell>) {
        self.aliases.extend(aliases(&cell.live().record).map(|alias| (alias, cell.id)));
        self.cells.insert(cell.id, cell);
    }

    pub(super) fn remove(&mut self, cell: &Cell) {
        // It may have moved away and come back, as another cell.
        if self.cells.get(&cell.id).is_some_and(|it| std::ptr::eq(&**it, cell)) {
            self.cells.remove(&cell.id);
            aliases(&cell.live().record).for_each(|alias| _ = self.aliases.remove(&alias));
        }
    }
}

impl Engine {
    pub(super) fn cells(&self) -> Vec<Arc<Cell>> {
        lock(&self.registry).cells.values().cloned().collect()
    }

    /// In a cluster, a session that is still open is `resumed`.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables, unused_mut))]
    pub(crate) async fn open_session(&self, resumed: Option<u64>) -> Result<u64> {
        let mut session = u64::from_ne_bytes(random());
        #[cfg(feature = "cluster")]
        if let Some((fleet, control)) = self.control() {
            match resumed {
                Some(id) if fleet.db.resume_session(id, fleet.lease).await? => session = id,
                _ => fleet.db.renew_sessions(&[session], fleet.lease).await?,
            }
            control.own_session.get_or_init(|| session);
        }
        lock(&self.registry).sessions.insert(session);
        Ok(session)
    }

    /// Removes the ephemeral sandboxes that only this session had handles to.
    pub(crate) async fn end_session(self: Arc<Self>, session: u64) -> Result<()> {
        lock(&self.registry).sessions.remove(&session);
        #[cfg(feature = "cluster")]
        if self.control().is_some() {
            // If it is this end that hangs up, the client has a lease to find another.
            return if self.check_open().is_ok() {
                self.close_session(session).await
            } else {
                Ok(())
            };
        }
        self.end_loans(session);
        let released = self.cells().into_iter().map(|cell| self.let_go(cell, session, usize::MAX));
        futures::future::join_all(released).await.into_iter().collect()
    }

    /// Whether a VM or a pool needs this runtime, or a secret would be lost with it.
    pub(crate) fn has_work(&self) -> bool {
        !self.pools.is_empty()
            || self.cells().iter().any(|cell| {
                let record = &cell.live().record;
                record.desired.needs_vm() || record.vm.is_some() || !cell.gate.bound().is_empty()
            })
    }

    async fn let_go(self: &Arc<Self>, cell: Arc<Cell>, session: u64, handles: usize) -> Result<()> {
        let unheld = {
            let mut live = cell.live();
            let Some(held) = live.holds.get_mut(&session) else { return Ok(()) };
            *held = held.saturating_sub(handles);
            let unheld = live.holds.values().all(|held| *held == 0);
            // The last session stays named, so that its end waits for a removal that is under way.
            live.holds.retain(|_, held| unheld || *held > 0);
            unheld
        };
        if unheld { self.remove(&cell).await } else { Ok(()) }
    }
}

impl Caller {
    /// The sandbox of this namespace that has this id or name, even if it is being removed.
    pub(super) fn look_up(&self, sandbox: &Name) -> Option<Arc<Cell>> {
        let registry = lock(&self.registry);
        let cell = match sandbox.as_str().parse() {
            Ok(id) => registry.cells.get(&id).cloned(),
            Err(_) => registry.by_alias(&self.namespace, Alias::Name(sandbox.clone())),
        };
        cell.filter(|cell| cell.namespace == self.namespace && cell.live().generation > 0)
    }

    pub(super) fn find(&self, sandbox: &Name) -> Result<Arc<Cell>> {
        let cell = self.look_up(sandbox).filter(|cell| cell.live().is_visible());
        let cell = cell.ok_or_else(|| absent(sandbox))?;
        self.check_holder(&cell.live().record)?;
        Ok(cell)
    }

    /// As [`find`](Self::find), of a sandbox that may be on another node.
    pub(super) async fn find_record(&self, sandbox: &Name) -> Result<Record> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = self.fleet.as_ref().filter(|_| self.look_up(sandbox).is_none()) {
            return Ok(self.stored_sandbox(fleet, sandbox).await?.0);
        }
        Ok(self.find(sandbox)?.record())
    }

    /// The records of the namespace that mention something, on any node.
    pub(super) async fn records(&self, mention: Mention<'_>) -> Result<Vec<Record>> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return fleet.records(&self.namespace, mention).await;
        }
        let is_meant = |it: &&Arc<Cell>| {
            it.namespace == self.namespace && it.live().record.mentions().any(|it| it == mention)
        };
        Ok(self.cells().iter().filter(is_meant).map(|cell| cell.record()).collect())
    }

    /// Counts one more handle of this session, if that is open and the sandbox is ephemeral.
    pub(super) fn hold(&self, registry: &Registry, cell: &Cell) -> bool {
        let mut live = cell.live();
        let session = self
            .session
            .filter(|session| !live.record.durable && registry.sessions.contains(session));
        session.map(|session| *live.holds.entry(session).or_default() += 1).is_some()
    }

    /// Describes a sandbox for a new handle.
    pub(super) fn hand_out(&self, cell: &Cell) -> SandboxInfo {
        // A viewer keeps nothing alive.
        if self.role > Role::Viewer {
            self.hold(&lock(&self.registry), cell);
        }
        self.describe(cell)
    }

    pub(crate) async fn inspect(self, request: OnSandbox) -> Result<SandboxInfo> {
        Ok(self.describe(&*self.find(&request.sandbox)?))
    }

    pub(crate) async fn acquire(self, request: OnSandbox) -> Result<SandboxInfo> {
        Ok(self.hand_out(&*self.find(&request.sandbox)?))
    }

    pub(crate) async fn release(self, request: OnSandbox) -> Result<()> {
        match self.look_up(&request.sandbox).zip(self.session) {
            Some((cell, session)) => self.let_go(cell, session, 1).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn leave_session(self, _: Nothing) -> Result<()> {
        match self.session {
            Some(session) => self.engine.end_session(session).await,
            None => Ok(()),
        }
    }

    fn is_listed(&self, cell: &Cell) -> bool {
        let live = cell.live();
        live.is_visible() && !live.record.frozen && self.check_holder(&live.record).is_ok()
    }

    pub(crate) async fn census(&self) -> Result<Vec<Census>> {
        #[cfg(feature = "cluster")]
        if let Some((fleet, _)) = self.control() {
            return self.count_stored(fleet).await;
        }
        let is_known = |it: &Arc<Cell>| self.oversees(it.namespace.as_str()) && self.is_listed(it);
        let count = |cell: Arc<Cell>| Census::of(&cell.namespace, &self.describe(&cell));
        Ok(self.cells().into_iter().filter(is_known).map(count).collect())
    }

    pub(crate) async fn list(self, _: Nothing) -> Result<Vec<SandboxInfo>> {
        #[cfg(feature = "cluster")]
        if let Some((fleet, _)) = self.control() {
            return self.list_stored(fleet).await;
        }
        let is_listed = |it: &Arc<Cell>| it.namespace == self.namespace && self.is_listed(it);
        let mut all: Vec<_> =
            self.cells().into_iter().filter(is_listed).map(|cell| self.describe(&cell)).collect();
        all.sort_by_key(|info| info.created);
        Ok(all)
    }
}
