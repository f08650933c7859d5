//! The host's memory budget. A VM counts at its size, as that is what its guest may come to use.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use space_core::{Error, ErrorKind, Resources, Result, Size, lock};
use tokio::sync::Notify;

use super::{
    Budgets, Engine,
    cell::{Cell, Live},
    registry::Registry,
};

#[derive(Debug)]
pub(super) struct Budget {
    pub(super) memory: Option<Size>,
    pools: Size,
    /// Those who wait do so in order.
    line: tokio::sync::Mutex<()>,
    changed: Notify,
}

pub(crate) fn host_memory() -> Size {
    let host = rustix::system::sysinfo();
    Size::mib((host.totalram * u64::from(host.mem_unit)) >> 20)
}

impl Budget {
    pub(super) fn new(budgets: Budgets) -> Self {
        let half = Size::mib(host_memory().as_mib() / 2);
        let (pools, line, changed) = (budgets.pools.unwrap_or(half), ().into(), Notify::new());
        Self { memory: budgets.memory, pools, line, changed }
    }
}

/// Until when a request waits for room.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    began: Instant,
    patience: Duration,
}

impl Deadline {
    pub(super) fn after(patience: Option<Duration>) -> Self {
        Self { began: Instant::now(), patience: patience.unwrap_or_default() }
    }
}

/// A share of the budget, held for a sandbox until that is enrolled.
pub(super) struct Room {
    engine: Arc<Engine>,
    bytes: u64,
}

impl Room {
    pub(super) fn give_up(&mut self, registry: &mut Registry) {
        registry.reserved -= std::mem::take(&mut self.bytes);
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if self.bytes > 0 {
            lock(&self.engine.registry).reserved -= self.bytes;
            self.engine.recount();
        }
    }
}

impl Live {
    /// The memory of the VM that it has, or is about to have.
    fn memory(&self) -> u64 {
        let has_vm = self.record.desired.needs_vm() || self.record.vm.is_some();
        let sizes = self.admitted.into_iter().chain(has_vm.then_some(self.record.spec.resources));
        sizes.map(|resources| resources.memory().as_bytes()).max().unwrap_or(0)
    }
}

impl Registry {
    fn memory(&self) -> u64 {
        self.cells.values().map(|cell| cell.live().memory()).sum()
    }
}

impl Engine {
    /// Only what grows is checked, so that a budget that was lowered strands nothing.
    pub(super) fn check_budget(
        &self,
        registry: &Registry,
        cell: Option<&Cell>,
        wanted: Resources,
    ) -> Result<()> {
        let Some(budget) = self.budget.memory else { return Ok(()) };
        let has = cell.map_or(0, |cell| cell.live().memory());
        let others = (registry.memory() + registry.reserved).saturating_sub(has);
        let wanted = wanted.memory();
        #[cfg(feature = "cluster")]
        if wanted.as_bytes() > has && self.node().is_some_and(|(_, node)| node.is_draining()) {
            return Err(Error::new(ErrorKind::HostFull, "the node is draining"));
        }
        if wanted.as_bytes() <= has || others + wanted.as_bytes() <= budget.as_bytes() {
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

    /// Waits until the host has room for a new sandbox, or the deadline passes.
    pub(super) async fn room(
        self: &Arc<Self>,
        wanted: Resources,
        deadline: Deadline,
    ) -> Result<Room> {
        let reserve = || {
            let mut registry = lock(&self.registry);
            self.check_budget(&registry, None, wanted)?;
            let bytes = self.budget.memory.map_or(0, |_| wanted.memory().as_bytes());
            registry.reserved += bytes;
            Ok(Room { engine: self.clone(), bytes })
        };
        let left = deadline.patience.saturating_sub(deadline.began.elapsed());
        if left.is_zero() {
            return reserve();
        }
        let wait = async {
            let _place = self.budget.line.lock().await;
            loop {
                let changed = self.budget.changed.notified();
                match reserve() {
                    Err(error) if error.kind() == ErrorKind::HostFull => changed.await,
                    outcome => return outcome,
                }
            }
        };
        tokio::time::timeout(left, self.while_open(wait)).await.unwrap_or_else(|_| reserve())
    }

    /// Called when a sandbox may have taken or freed some of the budget.
    pub(super) fn recount(&self) {
        if self.budget.memory.is_some() {
            self.budget.changed.notify_waiters();
            self.pools.nudge();
        }
    }

    /// Room that is only reserved still counts: its sandbox is about to claim a member.
    pub(super) fn room_for_pools(&self) -> Size {
        let left = |budget: Size| budget.as_bytes().saturating_sub(lock(&self.registry).memory());
        self.budget.memory.map(left).map(Size::bytes).into_iter().fold(self.budget.pools, Size::min)
    }

    /// Refuses a pool that could never have `count` members.
    pub(super) fn check_pool_budget(&self, count: u32, resources: Resources) -> Result<()> {
        let budget = self.budget.memory.into_iter().fold(self.budget.pools, Size::min);
        let each = resources.memory();
        if u64::from(count) * each.as_bytes() <= budget.as_bytes() {
            return Ok(());
        }
        let message = format!("{count} members of {each} are over the pools' budget of {budget}");
        Err(Error::new(ErrorKind::InvalidInput, message)
            .with_remedy("ask for fewer, or raise it with `pool_budget`"))
    }
}
