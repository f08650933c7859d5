//! Frees room: first the cache that nothing uses, then the oldest automatic checkpoints.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use space_api::types::{Reason, event};
use space_core::{Error, ErrorKind, Result, SandboxId, Size, since};
use tokio::time::Instant;

use super::CacheKeeper;
use crate::{
    checkpoints::{Catalog, CheckpointKey},
    sandboxes::Sandboxes,
    tasks::Tasks,
    vm::WarmMemory,
    volumes::{Level, Volumes, no_room},
};

/// The default budget leaves checkpoints of this age alone, as the disk is still half free.
const MIN_RECLAIM_AGE: Duration = Duration::from_secs(15 * 60);
/// The least time between two rounds in the background, while there is little room.
const URGENT_INTERVAL: Duration = Duration::from_secs(2);
/// The minimum time between two background rounds while disk space is not low.
const INTERVAL: Duration = Duration::from_secs(10);
/// A smaller change of the free space is no reason for a round.
const MIN_SPACE_CHANGE: u64 = 64 << 20;
const HISTORY_LOST: &str =
    "some of its oldest automatic checkpoints were removed, for room on the disk";

/// When the next round is due, and what the last one left.
#[derive(Debug, Default)]
pub(super) struct Rounds {
    not_before: Option<Instant>,
    free: u64,
    unreleased: u64,
}

/// The target that reclaiming disk space tries to meet.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    FreeSpace,
    Budget(Size),
    /// The home may use at most as much space as remains free on its filesystem.
    DefaultBudget,
}

#[derive(Debug)]
pub(crate) struct Reclaimer {
    /// The configured disk budget. Without one, `Goal::DefaultBudget` applies.
    pub(crate) budget: Option<Size>,
    /// Until this time the budget check is skipped, as it passed recently. Locked while reclaiming.
    pub(crate) fits_until: tokio::sync::Mutex<Instant>,
    pub(crate) cache: Arc<CacheKeeper>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) warm: Arc<WarmMemory>,
}

impl Reclaimer {
    /// Frees disk space before a write if needed. Fails if space stays scarce or over the budget.
    pub(crate) async fn make_room(&self) -> Result<()> {
        if Level::of(&self.volumes.room().await) >= Level::Scarce {
            let _reclaiming = self.fits_until.lock().await;
            self.reclaim(Goal::FreeSpace).await?;
            let room = self.volumes.room().await;
            if Level::of(&room) >= Level::Scarce {
                return Err(no_room(&room));
            }
        }
        let Some(budget) = self.budget else { return Ok(()) };
        let mut fits_until = self.fits_until.lock().await;
        let began = Instant::now();
        if began < *fits_until {
            return Ok(());
        } else if !self.misses_goal(Goal::Budget(budget)).await? {
            // Measuring takes at most a tenth of the time.
            *fits_until = began + began.elapsed() * 10;
        } else if !self.reclaim(Goal::Budget(budget)).await? {
            let used = self.volumes.storage.used().await?.as_mib();
            let message =
                format!("the home takes {used} MiB, which is over its disk budget of {budget}");
            return Err(Error::new(ErrorKind::StorageFull, message)
                .with_remedy("remove sandboxes, checkpoints or templates"));
        }
        Ok(())
    }

    /// Reclaims space in the background, because guests' own writes never go through `make_room`.
    pub(super) async fn reclaim_if_due(&self, rounds: &mut Rounds) {
        let room = self.volumes.room().await;
        let began = Instant::now();
        let is_low = Level::of(&room) >= Level::Low;
        let has_changed = room.free.as_bytes().abs_diff(rounds.free) > MIN_SPACE_CHANGE;
        rounds.unreleased = rounds.unreleased.min(room.unreleased.as_bytes());
        let can_release = room.unreleased.as_bytes() > rounds.unreleased + MIN_SPACE_CHANGE;
        let not_before = rounds.not_before.get_or_insert(began + INTERVAL);
        // When space is low, do not wait out the longer delay that was scheduled earlier.
        let is_due = began >= *not_before || is_low && has_changed;
        if !is_due || !(is_low || has_changed || can_release) || self.tasks.check_open().is_err() {
            return;
        }

        let goal = match self.budget {
            _ if is_low => Goal::FreeSpace,
            budget => budget.map_or(Goal::DefaultBudget, Goal::Budget),
        };
        if can_release {
            self.volumes.storage.release().await;
        }
        let reclaiming = self.fits_until.lock().await;
        if let Err(error) = self.reclaim(goal).await
            && error.kind() != ErrorKind::Unsupported
        {
            tracing::warn!(%error, "no room was made");
        }
        drop(reclaiming);

        let room = self.volumes.room().await;
        let took = began.elapsed();
        let delay = if is_low { URGENT_INTERVAL.max(took) } else { INTERVAL.max(took * 10) };
        *rounds = Rounds {
            not_before: Some(Instant::now() + delay),
            free: room.free.as_bytes(),
            unreleased: room.unreleased.as_bytes(),
        };
    }

    async fn misses_goal(&self, goal: Goal) -> Result<bool> {
        let room = self.volumes.room().await;
        let storage = &self.volumes.storage;
        Ok(match goal {
            Goal::FreeSpace => Level::of(&room) >= Level::Low,
            Goal::Budget(budget) => storage.used().await? > budget,
            Goal::DefaultBudget => {
                room.free.as_bytes() < room.capacity.as_bytes() / 2
                    && storage.used().await? > room.free
            }
        })
    }

    /// Checks the goal, releasing freed blocks to the host if needed, to avoid deleting too much.
    async fn is_met(&self, goal: Goal) -> Result<bool> {
        if !self.misses_goal(goal).await? {
            return Ok(true);
        } else if matches!(goal, Goal::Budget(_)) {
            return Ok(false);
        }
        self.volumes.storage.release().await;
        self.misses_goal(goal).await.map(|is_short| !is_short)
    }

    /// Evicts the cache, then old automatic checkpoints, until `goal` is met. Returns whether it is.
    async fn reclaim(&self, goal: Goal) -> Result<bool> {
        if self.is_met(goal).await? {
            return Ok(true);
        }
        self.warm.release_all();
        match self.cache.prune().await {
            Ok(1..) if self.is_met(goal).await? => return Ok(true),
            Ok(_) => {}
            // Do not delete checkpoints instead of cache entries while cache eviction can still be retried.
            Err(error) if Level::of(&self.volumes.room().await) < Level::Scarce => {
                return Err(error);
            }
            Err(error) => tracing::warn!(%error, "cannot empty the cache"),
        }
        while self.tasks.check_open().is_ok() && self.drop_oldest_checkpoints(goal).await? {
            if self.is_met(goal).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Deletes the oldest eighth of the automatic checkpoints, with notices. Returns whether any went.
    ///
    /// Undo and pre-crash checkpoints are deleted last, and never for the default budget.
    async fn drop_oldest_checkpoints(&self, goal: Goal) -> Result<bool> {
        let is_default_budget = goal == Goal::DefaultBudget;
        let mut automatic = self.catalog.listed();
        automatic.retain(|key| {
            let is_spared = is_default_budget && since(key.created) < MIN_RECLAIM_AGE;
            !is_spared && !matches!(key.reason, Reason::Asked | Reason::Crash)
        });
        let entries = self.sandboxes.all().into_iter();
        let before_crashes: BTreeSet<_> =
            entries.filter_map(|entry| entry.state().record.recovery.as_ref()?.memory).collect();
        let is_protected =
            |key: &CheckpointKey| key.reason == Reason::Undo || before_crashes.contains(&key.id);
        let drop_some = |promised: bool| {
            let chosen = automatic.iter().filter(|key| is_protected(key) == promised);
            self.catalog.unlist_unpinned(chosen.map(|key| key.id), automatic.len().div_ceil(8)) > 0
        };
        if !drop_some(false) && (is_default_budget || !drop_some(true)) {
            return Ok(false);
        }
        self.catalog.collect_garbage().await?;
        let dropped = automatic.iter().filter(|key| self.catalog.find(key.id).is_none());
        for sandbox in dropped.map(|key| key.sandbox).collect::<BTreeSet<_>>() {
            self.report_lost_history(sandbox).await;
        }
        Ok(true)
    }

    async fn report_lost_history(&self, sandbox: SandboxId) {
        let Some(entry) = self.sandboxes.get(sandbox) else { return };
        self.sandboxes.emit(&entry, event::notice(HISTORY_LOST.into()));
        if !entry.state().record.notices.iter().any(|it| it == HISTORY_LOST) {
            // The disk may be too full for that.
            let _ = self.sandboxes.commit(&entry, |it| it.notify(HISTORY_LOST.into())).await;
        }
    }
}
