//! Keeps VMs from taking the host's last memory. [`Pressure`] says what is done at each level.

use std::{collections::HashMap, sync::Arc, time::Duration};

use space_api::types::event;
use space_core::{ErrorKind, Result, Room, Size, since};

use super::{Upkeep, due};
use crate::{
    capacity::{Pressure, no_memory},
    record::Desired,
    sandboxes::{EntryState, OperationLock, plan::Observed},
    vm::Processors,
};

/// The assumed most that all guests together take in a second, in bytes.
const GROWTH_RATE: f64 = 8e9;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// A sandbox that has been idle for this long may be suspended.
const IDLE: Duration = Duration::from_secs(60);
/// An idle guest takes less than this, as its kernel does its chores.
const GROWTH: Size = Size::mib(8);
const SUSPENDED: &str = "it was suspended while it was idle, as the host was low on memory";

/// What each VM had of its own when memory became scarce, by the address of its processors.
pub(super) type Sizes = HashMap<usize, Size>;

fn may_suspend(state: &EntryState) -> bool {
    let record = &state.record;
    record.durable
        && record.desired < Desired::Suspended
        && state.is_visible()
        && state.pause_reason().is_none()
        && state.instance().is_some_and(|it| it.backend.memory_checkpoints)
        && since(state.activity.used) >= IDLE
        && due::may_retry(state)
}

impl Upkeep {
    fn free_memory(&self) -> Option<Room> {
        let has_vms = !self.lifecycle.vms.all_processors().is_empty();
        has_vms.then(|| self.lifecycle.capacity.free_memory.measure()).flatten()
    }

    /// Pauses the guests that grow while memory is exhausted, and lets them go on once it is not
    /// scarce. Returns how soon to do so again.
    pub(super) async fn hold_growing_guests(&self, sizes: &mut Sizes) -> Duration {
        let Some(room) = self.free_memory() else { return LONGEST_INTERVAL };
        let pressure = Pressure::of(&room);
        let earlier = std::mem::take(sizes);
        for processors in self.lifecycle.vms.all_processors() {
            let held = processors.held().map(|reason| reason.kind());
            let mut change = None;
            if pressure < Pressure::Scarce {
                change = (held == Some(ErrorKind::HostFull)).then_some(None);
            } else if let Some(size) = processors.own_memory().await {
                let key = Arc::<Processors>::as_ptr(&processors).addr();
                let before = earlier.get(&key).map_or(size, |before| size.min(*before));
                sizes.insert(key, before);
                let has_grown = size.as_bytes() > before.as_bytes() + GROWTH.as_bytes();
                if has_grown && held.is_none() && pressure == Pressure::Exhausted {
                    change = Some(Some(
                        no_memory(&room).with_remedy("suspend, stop or remove a sandbox"),
                    ));
                }
            }
            if let Some(reason) = change {
                tokio::spawn(self.sandboxes.clone().set_hold(processors, reason));
            }
        }
        let time_left = Duration::from_secs_f64(room.free.as_bytes() as f64 / GROWTH_RATE);
        (time_left / 2).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    /// If memory is low, has the pools emptied. If it `was_low` at the last call too, suspends the durable
    /// sandbox that has been idle the longest. Returns how soon to do so again.
    pub(super) async fn free_some_memory(&self, was_low: &mut bool) -> Duration {
        let is_low = self.free_memory().is_some_and(|it| Pressure::of(&it) >= Pressure::Low);
        let is_first = !std::mem::replace(was_low, is_low);
        if !is_low {
            return LONGEST_INTERVAL;
        }
        if is_first || !self.pools.stocked().is_empty() {
            self.pools.replan();
            return LONGEST_INTERVAL;
        }
        let mut idle = self.sandboxes.all();
        idle.retain(|entry| may_suspend(&entry.state()));
        idle.sort_by_cached_key(|entry| entry.state().activity.used);
        for entry in idle {
            let Some(lock) = entry.try_lock() else { continue };
            match self.suspend_if_idle(&lock).await {
                Ok(true) => return SHORTEST_INTERVAL,
                Ok(false) => {}
                Err(error) => {
                    entry.state().activity.failed = Some(space_core::now());
                    self.sandboxes.emit_failure(&entry, error);
                }
            }
        }
        LONGEST_INTERVAL
    }

    async fn suspend_if_idle(&self, lock: &OperationLock) -> Result<bool> {
        let entry = &lock.entry;
        let Some(instance) = entry.instance().filter(|_| self.tasks.check_open().is_ok()) else {
            return Ok(false);
        };
        let is_running = entry.state().observed() == Observed::Running;
        self.poll(entry, is_running.then_some(&*instance)).await?;
        let is_suspended =
            self.go_idle(lock, |it| may_suspend(it).then_some(Desired::Suspended)).await?;
        if is_suspended {
            self.sandboxes.emit(entry, event::notice(SUSPENDED.into()));
        }
        Ok(is_suspended)
    }
}
