//! Periodic maintenance: automatic checkpoints, idle policies, lifetimes, and the host's free memory.

mod due;
mod memory;

use std::{
    collections::HashSet,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

pub(crate) use due::is_removal_due;
use space_api::types::Reason;
use space_core::{Capability, ErrorKind, Result, now, since};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::due::{DORMANT_INTERVAL, RETENTION_INTERVAL, TICK};
use crate::{
    checkpoints::Checkpoints,
    disk::Reclaimer,
    lifecycle::Lifecycle,
    loops::Loops,
    network::NetworkConfig,
    pools::Pools,
    record::Desired,
    sandboxes::{EntryState, OperationLock, SandboxEntry, Sandboxes, plan::Observed},
    saving::{SaveRequest, Saver},
    tasks::Tasks,
    vm::Instance,
    workspaces::Checkouts,
};

/// A workload that uses more than this share of one processor is not idle.
const BUSY_CPU_SHARE: f64 = 0.05;
/// How often the audit logs and the masks that nothing needs are removed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(crate) struct Upkeep {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) saver: Arc<Saver>,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) checkouts: Arc<Checkouts>,
    pub(crate) reclaimer: Arc<Reclaimer>,
    pub(crate) network: Arc<NetworkConfig>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) pools: Arc<Pools>,
    pub(crate) memory_watch: Loops,
}

/// What a tick has found to do for a sandbox.
enum Action {
    /// Its removal has failed, as on a full disk.
    FinishRemoval,
    /// Its lifetime has ended.
    Remove,
    Maintain(OperationLock),
}

/// Returns true, and resets `last`, if `interval` has passed since it last returned true.
fn is_time(last: &mut Option<Instant>, interval: Duration) -> bool {
    let is_time = last.is_none_or(|last| last.elapsed() >= interval);
    if is_time {
        *last = Some(Instant::now());
    }
    is_time
}

async fn run(upkeep: Weak<Upkeep>, closing: CancellationToken) {
    let mut last_round = None;
    let mut last_sweep = None;
    while closing.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
        let Some(upkeep) = upkeep.upgrade() else { return };
        // An invalid file is already logged, and fails the next create or build that has a policy.
        let _ = upkeep.network.reload().await;
        let is_round = is_time(&mut last_round, DORMANT_INTERVAL);
        for entry in upkeep.sandboxes.matching(|it| is_round || !it.dormant.load(Relaxed)) {
            upkeep.tick(entry);
        }
        if is_time(&mut last_sweep, SWEEP_INTERVAL) {
            upkeep.sweep().await;
        }
    }
}

impl Upkeep {
    pub(crate) fn start(self: &Arc<Self>) {
        tokio::spawn(run(Arc::downgrade(self), self.tasks.closing.clone()));
        self.memory_watch.repeat(self, |upkeep, mut sizes| async move {
            (upkeep.hold_growing_guests(&mut sizes).await, sizes)
        });
        self.memory_watch.repeat(self, |upkeep, mut was_low| async move {
            (upkeep.free_some_memory(&mut was_low).await, was_low)
        });
    }

    async fn sweep(&self) {
        self.network
            .gateway
            .sweep(self.sandboxes.all().iter().map(|it| it.id.to_string()).collect())
            .await;
        let Checkpoints { catalog, masks, .. } = &*self.checkpoints;
        let saved_lineages = async {
            let mut saved = HashSet::new();
            for pin in catalog.pin_all() {
                saved.insert(catalog.manifest(&pin).await?.spec.lineage_of(pin.sandbox));
            }
            Ok(saved)
        };
        if let Err(error) = self.tasks.while_open(masks.sweep(saved_lineages)).await {
            tracing::debug!(%error, "masks that nothing needs stay for another hour");
        }
    }

    /// Notes whether a sandbox is in use, and finds what is due for it.
    fn find_action(&self, entry: &Arc<SandboxEntry>) -> Option<Action> {
        let mut state = entry.state();
        let is_left_over = state.record.desired == Desired::Removed
            && state.generation > 0
            && state.failure.is_some();
        if is_left_over && due::may_retry(&state) {
            state.failure = None;
            state.activity.failed = Some(now());
            return Some(Action::FinishRemoval);
        } else if !state.is_visible() {
            return None;
        }
        entry.dormant.store(due::is_dormant(&state), Relaxed);

        // The runtime's own calls on the guest are made under the lock, and do not count as use.
        let lock = entry.try_lock();
        let has_calls = state.instance().is_some_and(|instance| instance.guest.channel.is_in_use());
        let is_called = lock.is_some() && has_calls && !state.checkout.is_saving();
        let waits_for_server = state.observed() == Observed::Running && entry.gate.is_busy();
        // A sandbox that is paused for a full disk is not idle, and its guest cannot be polled.
        let waits_for_room = state.pause_reason().is_some();
        if is_called || waits_for_server || waits_for_room {
            state.touch();
        }
        if due::has_expired(&state) {
            return Some(Action::Remove);
        }
        let needs_work = !waits_for_room && due::needs_work(&state);
        lock.filter(|_| needs_work).map(Action::Maintain)
    }

    fn tick(self: &Arc<Self>, entry: Arc<SandboxEntry>) {
        let Some(chore) = self.find_action(&entry) else { return };
        let upkeep = self.clone();
        self.tasks.spawn(async move {
            let outcome = match chore {
                Action::FinishRemoval => return upkeep.lifecycle.settle_later(entry),
                Action::Remove => upkeep.lifecycle.remove(&entry).await,
                Action::Maintain(lock) => upkeep.maintain(&lock).await,
            };
            if let Err(error) = outcome
                && upkeep.tasks.check_open().is_ok()
                && entry.state().is_visible()
            {
                entry.state().activity.failed = Some(now());
                upkeep.sandboxes.emit_failure(&entry, error);
            }
        });
    }

    async fn maintain(&self, lock: &OperationLock) -> Result<()> {
        let entry = &lock.entry;
        self.tasks.check_open()?;
        self.lifecycle.settle(lock).await?;
        let observed = entry.state().observed();
        let instance = entry.instance().filter(|_| observed != Observed::Lost);
        let polled =
            self.poll(entry, instance.as_deref().filter(|_| observed == Observed::Running)).await;
        self.tasks.check_open()?;
        // A guest that hangs is idle, so a failed poll does not stop this.
        if self.apply_idle_policy(lock).await? {
            return Ok(());
        }
        polled?;
        if let Some(instance) = instance.as_ref().filter(|it| it.is_trim_due()) {
            match instance.trim().await {
                Err(error) if instance.end_reason().is_some() => return Err(error),
                Err(error) => tracing::warn!(%error, "cannot trim the disk"),
                Ok(()) => {}
            }
        }
        self.checkouts.save_if_due(entry);
        if let Some(instance) = instance {
            let before = entry.state().activity.disk_saved;
            self.extend_timeline(lock, &instance).await.inspect_err(|_| {
                entry.state().activity.disk_saved = before;
                instance.forget_capture();
            })?;
        }
        if since(entry.state().activity.thinned) >= RETENTION_INTERVAL {
            self.saver.thin(entry).await;
        }
        Ok(())
    }

    /// Pauses, suspends or removes a sandbox if that is due, and says whether it was.
    async fn apply_idle_policy(&self, lock: &OperationLock) -> Result<bool> {
        self.go_idle(lock, due::idle_state).await
    }

    /// Takes a sandbox to the state that `decide` gives, and says whether that gave one.
    async fn go_idle(
        &self,
        lock: &OperationLock,
        decide: fn(&EntryState) -> Option<Desired>,
    ) -> Result<bool> {
        let desired = {
            let mut state = lock.entry.state();
            let Some(desired) = decide(&state) else { return Ok(false) };
            state.going_idle = true;
            desired
        };
        let outcome = self.lifecycle.drive(lock, desired).await;
        lock.entry.state().going_idle = false;
        outcome.map(|()| true)
    }

    /// Asks a running guest what it has been doing.
    async fn poll(&self, entry: &SandboxEntry, instance: Option<&Instance>) -> Result<()> {
        let time = now();
        let elapsed = since(std::mem::replace(&mut entry.state().activity.polled, time));
        let Some(instance) = instance.filter(|_| !entry.state().checkout.is_saving()) else {
            return Ok(());
        };
        let activity = self.tasks.while_open(instance.activity()).await?;
        let mut state = entry.state();
        let before = state.activity.cpu.replace(activity.cpu);
        // A first poll has nothing to compare with.
        let is_busy = before.is_none_or(|before| {
            activity.cpu.saturating_sub(before) > elapsed.mul_f64(BUSY_CPU_SHARE)
        });
        if is_busy || activity.keep_awake || instance.guest.channel.is_in_use() {
            state.touch();
        } else if before != Some(activity.cpu) {
            state.activity.changed = time;
        }
        Ok(())
    }

    async fn extend_timeline(&self, lock: &OperationLock, instance: &Instance) -> Result<()> {
        let entry = &lock.entry;
        let timeline = entry.state().record.timeline();
        let activity = entry.state().activity;
        // Without reflinks a checkpoint reads all that the disk has, however little has changed.
        let is_paced = !self.checkpoints.volumes.storage.info().reflinks
            && entry.state().record.options.timeline.is_none();
        if is_paced && since(activity.disk_saved) < due::rest_after(activity.timeline_cost) {
            return Ok(());
        }
        // A call may have gone on for a tick after it was last seen.
        let is_due = |every: Option<Duration>, saved: SystemTime| {
            every.is_some_and(|every| since(saved) + TICK >= every)
                && activity.changed + TICK > saved
        };
        let memory =
            is_due(timeline.every, activity.memory_saved) && now() >= activity.memory_rests_until;
        if !memory {
            if !is_due(timeline.disk_every, activity.disk_saved)
                || now() < activity.disk_rests_until
            {
                return Ok(());
            }
            entry.state().activity.disk_saved = now();
            entry.state().activity.timeline_cost = Duration::ZERO;
            if !instance.is_paused() {
                instance.sync().await?;
            }
            if !instance.disk_changed()? {
                return Ok(());
            }
        }
        self.reclaimer.make_room().await?;
        let request = SaveRequest { reason: Reason::Timeline, label: None, memory };
        let began = Instant::now();
        let saved = self.saver.checkpoint(lock, request).await;
        let activity = &mut entry.state().activity;
        // A guest whose memory cannot be saved for now still gets its disk saved.
        if saved.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
            let rest = due::rest_after_pause(began.elapsed(), true);
            activity.memory_rests_until = now() + rest.max(2 * due::RETRY);
        }
        let (_, checkpoint) = saved?;
        activity.timeline_cost = began.elapsed();
        if !instance.backend.has(Capability::IncrementalCheckpoints) && !instance.is_paused() {
            let until = if memory {
                &mut activity.memory_rests_until
            } else {
                &mut activity.disk_rests_until
            };
            *until = now() + due::rest_after_pause(checkpoint.pause(), memory);
        }
        Ok(())
    }
}
