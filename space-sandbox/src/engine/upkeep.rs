//! What happens by the clock: automatic checkpoints, idle policies and lifetimes.

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use space_core::{Result, lock};
use tokio_util::sync::CancellationToken;

use super::{
    Desired, Engine,
    cell::{Cell, Live},
    instance::Instance,
    plan::Observed,
};
use crate::{EventKind, Idle, Reason, Timeline};

const TICK: Duration = Duration::from_secs(1);
/// How often the timeline of a sandbox that takes no checkpoints is thinned.
const THINNING: Duration = Duration::from_secs(3600);
/// How often a dormant sandbox is looked at.
const ROUND: Duration = Duration::from_secs(60);
/// A workload that uses more than this share of one processor is not idle.
const BUSY: f64 = 0.05;

pub(super) async fn run(engine: Weak<Engine>, closing: CancellationToken) {
    let (mut swept, mut visited) = (SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH);
    while closing.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
        let Some(engine) = engine.upgrade() else { return };
        // A mistake has been logged, and the next create or build with a policy is told of it.
        let _ = engine.reload().await;
        let is_round = !visited.elapsed().is_ok_and(|time| time < ROUND);
        let due = |cell: &&Arc<Cell>| is_round || !cell.dormant.load(Relaxed);
        let cells: Vec<_> = lock(&engine.registry).cells.values().filter(due).cloned().collect();
        cells.into_iter().for_each(|cell| engine.tick(cell));
        visited = if is_round { SystemTime::now() } else { visited };
        if since(swept) >= THINNING {
            engine
                .gateway
                .sweep(engine.cells().iter().map(|cell| cell.id.to_string()).collect())
                .await;
            if let Err(error) = engine.while_open(engine.sweep_masks()).await {
                tracing::debug!(%error, "masks that nothing needs stay for another hour");
            }
            swept = SystemTime::now();
        }
    }
}

fn since(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

impl Idle {
    /// What a sandbox should be after so long.
    fn due(&self, idle: Duration) -> Desired {
        let stages = [
            (self.remove_after, Desired::Removed),
            (self.suspend_after, Desired::Suspended),
            (self.pause_after, Desired::Paused),
        ];
        let reached =
            stages.into_iter().find(|(after, _)| after.is_some_and(|after| idle >= after));
        reached.map_or(Desired::Running, |(_, desired)| desired)
    }

    fn first(&self) -> Option<Duration> {
        [self.pause_after, self.suspend_after, self.remove_after].into_iter().flatten().min()
    }
}

impl Live {
    /// The deeper state that its idle policy asks for now.
    fn rest(&self) -> Option<Desired> {
        let is_time = self.record.suspends.is_some_and(|time| time <= SystemTime::now());
        let idle = self.record.habits.idle.due(since(self.pulse.used));
        Some(if is_time { idle.max(Desired::Suspended) } else { idle })
            .filter(|due| *due > self.record.desired)
    }

    pub(super) fn is_settled(&self) -> bool {
        super::plan::next(self.record.desired, self.observed(), self.record.durable).is_none()
    }

    fn has_expired(&self) -> bool {
        self.record.expires.is_some_and(|expires| expires <= SystemTime::now())
    }

    /// Whether it is due to be removed.
    pub(super) fn is_over(&self) -> bool {
        self.has_expired() || self.rest() == Some(Desired::Removed)
    }

    /// Whether it is at rest, with nothing due before the next round.
    fn is_dormant(&self) -> bool {
        let (record, ahead) = (&self.record, 2 * ROUND);
        record.vm.is_none()
            && self.is_settled()
            && record.expires.is_none_or(|expires| expires > SystemTime::now() + ahead)
            && record.habits.idle.due(since(self.pulse.used) + ahead) <= record.desired
    }

    fn needs_a_look(&self, default: Timeline) -> bool {
        let (timeline, looked) = (self.record.timeline(default), since(self.pulse.looked));
        let intervals = [
            timeline.every,
            timeline.disk_every,
            self.record.checkout.as_ref().map(|checkout| checkout.save_every / 2),
            self.record.habits.idle.first().map(|first| first / 4),
        ];
        let is_watched = self.instance().is_some()
            && intervals.into_iter().flatten().any(|interval| looked + TICK / 2 >= interval);
        // After a failure, such as a full disk, the next try is not at once.
        let is_retried = self.pulse.failed.is_none_or(|failed| since(failed) >= 30 * TICK);
        is_retried
            && (!self.is_settled()
                || is_watched
                || self.instance().is_some_and(|it| it.fate().is_none() && it.is_trim_due())
                || self.rest().is_some()
                || since(self.pulse.thinned) >= THINNING)
    }
}

impl Engine {
    /// Without reflinks each checkpoint is a whole copy. On a node a few are worth that, as they
    /// are all that is left of a sandbox when the node is lost.
    pub(super) fn default_timeline(&self) -> Timeline {
        match (self.storage.info().reflinks, self.is_in_cluster()) {
            (true, _) => Timeline::default(),
            (false, true) => Timeline::off().every(Duration::from_secs(600)),
            (false, false) => Timeline::off(),
        }
    }

    fn tick(self: &Arc<Self>, cell: Arc<Cell>) {
        let mut live = cell.live();
        // A removal that has failed, as on a full disk, is tried again.
        let is_left_over = live.record.desired == Desired::Removed
            && live.generation > 0
            && live.failure.is_some()
            && live.pulse.failed.is_none_or(|failed| since(failed) >= 30 * TICK);
        if is_left_over {
            (live.failure, live.pulse.failed) = (None, Some(SystemTime::now()));
            drop(live);
            return self.clone().settle_later(cell);
        } else if !live.is_visible() {
            return;
        }
        cell.dormant.store(live.is_dormant(), Relaxed);
        // The runtime's own calls on the guest are made in a turn, and are no use.
        let turn = cell.turn.clone().try_lock_owned().ok();
        let is_called = live.instance().is_some_and(|instance| instance.guest.channel.is_in_use());
        // One that waits for room is not idle, and cannot be asked anything.
        let is_held = live.pause_reason().is_some();
        if is_held
            || turn.is_some() && is_called && !live.work.is_saving()
            || live.observed() == Observed::Running && cell.gate.is_busy()
        {
            live.touch();
        }
        let has_expired = live.has_expired();
        let turn =
            turn.filter(|_| !has_expired && !is_held && live.needs_a_look(self.default_timeline()));
        drop(live);
        if !has_expired && turn.is_none() {
            return;
        }
        let engine = self.clone();
        self.tasks.spawn(async move {
            let outcome = match turn {
                Some(_turn) => engine.tend(&cell).await,
                None => engine.remove(&cell).await,
            };
            cell.live().leaving = false;
            if let Err(error) = outcome
                && engine.check_open().is_ok()
                && cell.live().is_visible()
            {
                cell.live().pulse.failed = Some(SystemTime::now());
                engine.emit(&cell, EventKind::Failed { error });
            }
        });
    }

    async fn tend(self: &Arc<Self>, cell: &Arc<Cell>) -> Result<()> {
        self.check_open()?;
        self.settle(cell).await?;
        let (instance, observed) = (cell.instance(), cell.live().observed());
        let instance = instance.filter(|_| observed != Observed::Lost);
        // A guest that hangs is idle.
        let looked =
            self.look(cell, instance.as_deref().filter(|_| observed == Observed::Running)).await;
        self.check_open()?;
        let rest = {
            let mut live = cell.live();
            let rest = live.rest();
            live.leaving = rest.is_some();
            rest
        };
        if let Some(desired) = rest {
            let rested = self.drive(cell, desired).await;
            cell.live().leaving = false;
            return rested;
        }
        looked?;
        if let Some(instance) = instance.as_ref().filter(|it| it.is_trim_due()) {
            match instance.trim().await {
                Err(error) if instance.fate().is_some() => return Err(error),
                Err(error) => tracing::warn!(%error, "a disk keeps its free blocks"),
                Ok(()) => {}
            }
        }
        self.save_work_if_due(cell);
        if let Some(instance) = instance {
            let before = cell.live().pulse.disk_saved;
            self.extend_timeline(cell, &instance).await.inspect_err(|_| {
                cell.live().pulse.disk_saved = before;
                instance.forget_capture();
            })?;
        }
        if since(cell.live().pulse.thinned) >= THINNING {
            self.thin(cell).await;
        }
        Ok(())
    }

    /// Asks a running guest what it has been doing.
    async fn look(&self, cell: &Cell, instance: Option<&Instance>) -> Result<()> {
        let now = SystemTime::now();
        let elapsed = since(std::mem::replace(&mut cell.live().pulse.looked, now));
        let Some(instance) = instance.filter(|_| !cell.live().work.is_saving()) else {
            return Ok(());
        };
        let activity = self.while_open(instance.activity()).await?;
        let mut live = cell.live();
        let before = live.pulse.cpu.replace(activity.cpu);
        // A first look has nothing to compare with.
        let is_busy =
            before.is_none_or(|before| activity.cpu.saturating_sub(before) > elapsed.mul_f64(BUSY));
        if is_busy || activity.keep_awake || instance.guest.channel.is_in_use() {
            live.touch();
        } else if before != Some(activity.cpu) {
            live.pulse.stirred = now;
        }
        Ok(())
    }

    async fn extend_timeline(self: &Arc<Self>, cell: &Cell, instance: &Instance) -> Result<()> {
        let (timeline, pulse) = {
            let live = cell.live();
            (live.record.timeline(self.default_timeline()), live.pulse)
        };
        // A call may have gone on for a tick after it was last seen.
        let is_due = |every: Option<Duration>, saved| {
            every.is_some_and(|every| since(saved) + TICK >= every) && pulse.stirred + TICK > saved
        };
        let memory = is_due(timeline.every, pulse.saved);
        if !memory {
            if !is_due(timeline.disk_every, pulse.disk_saved) {
                return Ok(());
            }
            cell.live().pulse.disk_saved = SystemTime::now();
            if !instance.is_paused() {
                instance.sync(true).await?;
            }
            if !instance.disk_changed()? {
                return Ok(());
            }
        }
        self.make_room().await?;
        self.advance(cell, Reason::Timeline, None, memory).await.map(drop)
    }
}
