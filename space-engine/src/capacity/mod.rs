//! Admission control: whether a VM fits in its namespace's quota, in the host's memory budget, and in
//! the memory that is really free.
//!
//! For the first two a VM counts at its configured size, as its guest may use all of it. Only increases are
//! checked, so lowering a limit does not block the sandboxes that already run.

mod free_memory;
mod quota;

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use space_core::{Error, ErrorKind, Isolation, Name, Resources, Result, Size, lock};
use tokio::time::Instant;

use self::free_memory::{FreeMemory, MEMORY_POLL, Starting};
pub(crate) use self::free_memory::{Pressure, no_memory};
use crate::{
    access::Quotas,
    home::Budgets,
    sandboxes::{EntryState, SandboxEntry, Sandboxes},
    tasks::{KeyedLock, Tasks},
};

/// This host's share of multi-host work. The default methods are for a single host.
pub trait HostShare: fmt::Debug + Send + Sync {
    /// Fails with [`ErrorKind::HostFull`] while the host is to start no more VMs.
    fn check_accepting(&self) -> Result<()> {
        Ok(())
    }

    /// How many of `count` members of the pool `id` this host keeps. With no id, the largest share.
    fn pool_share(&self, _id: Option<&str>, count: u32) -> u32 {
        count
    }
}

/// All of the host's memory.
pub fn host_memory() -> Size {
    let host = rustix::system::sysinfo();
    Size::mib((host.totalram * u64::from(host.mem_unit)) >> 20)
}

/// Until when a request waits for room.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    began: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        Self { began: Instant::now(), timeout: timeout.unwrap_or_default() }
    }

    fn left(self) -> Duration {
        self.timeout.saturating_sub(self.began.elapsed())
    }
}

#[derive(Debug)]
pub(crate) struct Capacity {
    memory_budget: Option<Size>,
    pool_budget: Size,
    pub(crate) free_memory: FreeMemory,
    /// The bytes of the memory budget that are reserved for sandboxes to come. It is held while a
    /// sandbox is admitted, so that two cannot take the same room.
    reserved: Mutex<u64>,
    /// Makes requests that wait for memory take it in FIFO order.
    queue: tokio::sync::Mutex<()>,
    /// One lock per kind of work and namespace. Under a quota, such work runs one at a time.
    exclusive: KeyedLock<(&'static str, Name)>,
    pub(crate) share: Arc<dyn HostShare>,
    sandboxes: Arc<Sandboxes>,
    quotas: Arc<Quotas>,
    tasks: Arc<Tasks>,
}

/// A share of the memory budget, held for a sandbox that does not exist yet.
pub(crate) struct Reservation {
    capacity: Arc<Capacity>,
    bytes: u64,
    starting: Option<Starting>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            *lock(&self.capacity.reserved) -= self.bytes;
            self.capacity.sandboxes.usage_changed.send_replace(());
        }
    }
}

/// Reserves quota and memory for a sandbox's next VM, until its record includes that VM.
pub(crate) struct Admission<'a> {
    sandboxes: &'a Sandboxes,
    entry: &'a SandboxEntry,
    _starting: Option<Starting>,
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.entry.state().admitted = None;
        self.sandboxes.usage_changed.send_replace(());
    }
}

/// The memory of the VM that a sandbox has, or is about to have.
fn memory_of(state: &EntryState) -> u64 {
    let has_vm = state.record.desired.needs_vm() || state.record.vm.is_some();
    let sizes = state.admitted.into_iter().chain(has_vm.then_some(state.record.spec.resources));
    sizes.map(|resources| resources.memory().as_bytes()).max().unwrap_or(0)
}

impl Capacity {
    pub(crate) fn new(
        budgets: Budgets,
        isolation: Arc<dyn Isolation>,
        share: Arc<dyn HostShare>,
        sandboxes: Arc<Sandboxes>,
        quotas: Arc<Quotas>,
        tasks: Arc<Tasks>,
    ) -> Self {
        Self {
            memory_budget: budgets.memory,
            pool_budget: budgets.pools.unwrap_or_else(|| Size::mib(host_memory().as_mib() / 2)),
            free_memory: FreeMemory::new(isolation),
            reserved: Mutex::default(),
            queue: Default::default(),
            exclusive: KeyedLock::default(),
            share,
            sandboxes,
            quotas,
            tasks,
        }
    }

    pub(crate) fn has_memory_budget(&self) -> bool {
        self.memory_budget.is_some()
    }

    fn memory_in_use(&self) -> u64 {
        self.sandboxes.all().iter().map(|entry| memory_of(&entry.state())).sum()
    }

    /// Checks the memory budget for a sandbox that goes from `has` bytes to `wanted`.
    fn check_budget(&self, reserved: u64, has: u64, wanted: Size) -> Result<()> {
        let Some(budget) = self.memory_budget.filter(|_| wanted.as_bytes() > has) else {
            return Ok(());
        };
        self.share.check_accepting()?;
        let others = (self.memory_in_use() + reserved).saturating_sub(has);
        if others + wanted.as_bytes() <= budget.as_bytes() {
            return Ok(());
        } else if wanted > budget {
            let message = format!("{wanted} is more than the host's memory budget of {budget}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let message = format!(
            "the host has no room for {wanted}: sandboxes have {} of its memory budget of {budget}",
            Size::bytes(others)
        );
        Err(Error::new(ErrorKind::HostFull, message)
            .with_remedy("suspend or remove a sandbox, or create with `wait`"))
    }

    /// Grants a sandbox a VM of this size, in place of any that it has.
    pub(crate) fn admit<'a>(
        &'a self,
        entry: &'a SandboxEntry,
        size: Resources,
    ) -> Result<Admission<'a>> {
        let reserved = lock(&self.reserved);
        self.check_quota(entry, size, true)?;
        let has = memory_of(&entry.state());
        self.check_budget(*reserved, has, size.memory())?;
        // A rewind ends a VM for the one that it starts, and so may be what frees memory.
        let _starting = (has == 0).then(|| self.free_memory.start()).transpose()?;
        entry.state().admitted = Some(size);
        Ok(Admission { sandboxes: &self.sandboxes, entry, _starting })
    }

    /// Adds a new sandbox in the place of its reservation. An ephemeral one gets a handle in `session`.
    /// Keep what this returns until its VM has started.
    pub(crate) fn admit_new(
        &self,
        entry: &Arc<SandboxEntry>,
        session: Option<u64>,
        mut reservation: Reservation,
    ) -> Result<Option<Starting>> {
        let size = entry.state().record.spec.resources;
        let admit = || {
            let mut reserved = lock(&self.reserved);
            *reserved -= std::mem::take(&mut reservation.bytes);
            self.check_quota(entry, size, true)?;
            self.check_budget(*reserved, 0, size.memory())?;
            self.sandboxes.insert_new(entry, session)
        };
        let admitted = { admit }();
        self.sandboxes.usage_changed.send_replace(());
        admitted.map(|()| reservation.starting.take())
    }

    async fn try_reserve(self: &Arc<Self>, wanted: Size) -> Result<Reservation> {
        let starting = Some(self.free_memory.start_in_turn().await?);
        let mut reserved = lock(&self.reserved);
        self.check_budget(*reserved, 0, wanted)?;
        let bytes = self.memory_budget.map_or(0, |_| wanted.as_bytes());
        *reserved += bytes;
        Ok(Reservation { capacity: self.clone(), bytes, starting })
    }

    /// Waits until the host has room for a new sandbox, or the deadline passes.
    pub(crate) async fn reserve(
        self: &Arc<Self>,
        size: Resources,
        deadline: Deadline,
    ) -> Result<Reservation> {
        let reserve = || self.try_reserve(size.memory());
        if deadline.left().is_zero() {
            return reserve().await;
        }
        let wait = async {
            let _place = self.queue.lock().await;
            let mut usage = self.sandboxes.usage_changed.subscribe();
            loop {
                match reserve().await {
                    Err(error) if error.kind() == ErrorKind::HostFull => {
                        _ = tokio::time::timeout(MEMORY_POLL, usage.changed()).await
                    }
                    outcome => return outcome,
                }
            }
        };
        let waited = tokio::time::timeout(deadline.left(), self.tasks.while_open(wait)).await;
        match waited {
            Ok(outcome) => outcome,
            Err(_) => reserve().await,
        }
    }

    /// The memory that pools may use. Reservations are not subtracted: they may still claim a member.
    pub(crate) fn room_for_pools(&self) -> Size {
        if !self.free_memory.has_room_for_pools() {
            return Size::bytes(0);
        }
        let left =
            |budget: Size| Size::bytes(budget.as_bytes().saturating_sub(self.memory_in_use()));
        self.memory_budget.map(left).into_iter().fold(self.pool_budget, Size::min)
    }

    /// Refuses a pool that could never have `count` members.
    pub(crate) fn check_pool_budget(&self, count: u32, member: Resources) -> Result<()> {
        let budget = self.memory_budget.into_iter().fold(self.pool_budget, Size::min);
        let each = member.memory();
        if u64::from(count) * each.as_bytes() <= budget.as_bytes() {
            return Ok(());
        }
        let message = format!("{count} members of {each} are over the pools' budget of {budget}");
        Err(Error::new(ErrorKind::InvalidInput, message)
            .with_remedy("ask for fewer, or raise it with `pool_budget`"))
    }
}
