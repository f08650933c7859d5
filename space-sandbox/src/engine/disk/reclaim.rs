//! Frees room: first the cache that nothing uses, then the oldest automatic checkpoints.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use space_core::{Error, ErrorKind, Result, Size};

use super::{Level, no_room};
use crate::{
    EventKind, Reason,
    engine::{Engine, cache, record::Record},
};

/// The default budget leaves checkpoints of this age alone, as the disk is still half free.
const RECENT: Duration = Duration::from_secs(15 * 60);
/// The least time between two rounds in the background, with little room and with plenty.
const ROUNDS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));
/// A smaller change of the free space is no reason for a round.
const NOTICEABLE: u64 = 64 << 20;
const HISTORY_LOST: &str =
    "some of its oldest automatic checkpoints were removed, for room on the disk";

/// When the next round is due, and what the last one left.
#[derive(Debug, Default)]
pub(super) struct Rounds {
    not_before: Option<Instant>,
    free: u64,
    unreleased: u64,
}

/// What room is wanted for.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    FreeSpace,
    Budget(Size),
    /// The home takes no more than is free beside it.
    DefaultBudget,
}

impl Engine {
    /// Makes sure that there is room for something new.
    pub(in crate::engine) async fn make_room(self: &Arc<Self>) -> Result<()> {
        if Level::of(&self.disk_room().await) >= Level::Scarce {
            let _alone = self.disk.fits_until.lock().await;
            self.reclaim(Goal::FreeSpace).await?;
            let room = self.disk_room().await;
            if Level::of(&room) >= Level::Scarce {
                return Err(no_room(&room));
            }
        }
        let Some(budget) = self.disk.budget else { return Ok(()) };
        let mut fits_until = self.disk.fits_until.lock().await;
        let began = Instant::now();
        if began < *fits_until {
            return Ok(());
        } else if !self.is_short_of(Goal::Budget(budget)).await? {
            // Measuring takes at most a tenth of the time.
            *fits_until = began + began.elapsed() * 10;
        } else if !self.reclaim(Goal::Budget(budget)).await? {
            let used = self.storage.used().await?.as_mib();
            let message =
                format!("the home takes {used} MiB, which is over its disk budget of {budget}");
            return Err(Error::new(ErrorKind::StorageFull, message)
                .with_remedy("remove sandboxes, checkpoints or templates"));
        }
        Ok(())
    }

    /// Guests write without asking, so the same is done in the background.
    pub(super) async fn reclaim_if_due(self: &Arc<Self>, rounds: &mut Rounds) {
        let (room, began) = (self.disk_room().await, Instant::now());
        let is_low = Level::of(&room) >= Level::Low;
        let has_changed = room.free.as_bytes().abs_diff(rounds.free) > NOTICEABLE;
        rounds.unreleased = rounds.unreleased.min(room.unreleased.as_bytes());
        let can_release = room.unreleased.as_bytes() > rounds.unreleased + NOTICEABLE;
        let not_before = rounds.not_before.get_or_insert(began + ROUNDS.1);
        // Little room does not wait for a round that was planned while there was plenty.
        let is_due = began >= *not_before || is_low && has_changed;
        if !is_due || !(is_low || has_changed || can_release) || self.check_open().is_err() {
            return;
        }
        let goal = match self.disk.budget {
            _ if is_low => Goal::FreeSpace,
            budget => budget.map_or(Goal::DefaultBudget, Goal::Budget),
        };
        let round = async {
            if can_release {
                self.storage.release().await;
            }
            let _alone = self.disk.fits_until.lock().await;
            self.reclaim(goal).await
        };
        match round.await {
            Err(error) if error.kind() != ErrorKind::Unsupported => {
                tracing::warn!(%error, "no room was made")
            }
            _ => {}
        }
        let room = self.disk_room().await;
        let rest =
            if is_low { ROUNDS.0.max(began.elapsed()) } else { ROUNDS.1.max(began.elapsed() * 10) };
        let (free, unreleased) = (room.free.as_bytes(), room.unreleased.as_bytes());
        *rounds = Rounds { not_before: Some(Instant::now() + rest), free, unreleased };
    }

    async fn is_short_of(&self, goal: Goal) -> Result<bool> {
        let room = self.disk_room().await;
        Ok(match goal {
            Goal::FreeSpace => Level::of(&room) >= Level::Low,
            Goal::Budget(budget) => self.storage.used().await? > budget,
            Goal::DefaultBudget => {
                room.free.as_bytes() < room.capacity.as_bytes() / 2
                    && self.storage.used().await? > room.free
            }
        })
    }

    /// Says whether the goal is met.
    async fn reclaim(self: &Arc<Self>, goal: Goal) -> Result<bool> {
        // Free space shows only once it is released, and more would otherwise go than has to.
        let is_met = async || {
            if !self.is_short_of(goal).await? {
                return Ok(true);
            } else if matches!(goal, Goal::Budget(_)) {
                return Ok(false);
            }
            self.storage.release().await;
            self.is_short_of(goal).await.map(|is_short| !is_short)
        };
        if is_met().await? {
            return Ok(true);
        }
        match cache::trim(self, Size::bytes(0)).await {
            Ok(1..) if is_met().await? => return Ok(true),
            Ok(_) => {}
            // History does not go in the place of a cache while there is time to try again.
            Err(error) if Level::of(&self.disk_room().await) < Level::Scarce => return Err(error),
            Err(error) => tracing::warn!(%error, "cannot empty the cache"),
        }
        while self.check_open().is_ok() && self.drop_some_history(goal).await? {
            if is_met().await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Removes the oldest eighth, and tells their sandboxes. Says whether there were any.
    ///
    /// A checkpoint that a caller was told it can go back to goes last, and not for the default budget.
    async fn drop_some_history(&self, goal: Goal) -> Result<bool> {
        let is_gentle = goal == Goal::DefaultBudget;
        let mut automatic = self.catalog.listed();
        automatic.retain(|entry| {
            let is_spared = is_gentle && entry.created.elapsed().unwrap_or_default() < RECENT;
            !is_spared && !matches!(entry.reason, Reason::Asked | Reason::Crash)
        });
        let recovered = self.cells().into_iter();
        let before_crashes: BTreeSet<_> =
            recovered.filter_map(|cell| cell.live().record.recovery.as_ref()?.memory).collect();
        let drop_some = |promised: bool| {
            let chosen = automatic.iter().filter(|entry| {
                promised == (entry.reason == Reason::Undo || before_crashes.contains(&entry.id))
            });
            self.catalog.drop_spare(chosen.map(|entry| entry.id), automatic.len().div_ceil(8)) > 0
        };
        if !drop_some(false) && (is_gentle || !drop_some(true)) {
            return Ok(false);
        }
        self.collect().await?;
        let dropped = automatic.iter().filter(|entry| self.catalog.find(entry.id).is_err());
        let owners: BTreeSet<_> = dropped.map(|entry| entry.sandbox).collect();
        for cell in owners.into_iter().filter_map(|id| self.cell(id)) {
            self.emit(&cell, EventKind::Notice { text: HISTORY_LOST.into() });
            if !cell.live().record.notices.iter().any(|it| it == HISTORY_LOST) {
                let notify = |record: &mut Record| record.notify(HISTORY_LOST.into());
                // The disk may be too full for that.
                let _ = self.commit(&cell, notify, |_| ()).await;
            }
        }
        Ok(true)
    }
}
