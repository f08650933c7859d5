//! Follows the free space, and holds the guests that write while there is too little of it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use space_core::{Error, Room, lock};

use super::{Level, no_room};
use crate::{
    EventKind,
    engine::{Engine, processors::Processors},
};

/// What all guests together are taken to write at most, in bytes a second.
const WRITE_RATE: f64 = 4e9;
/// The shortest and the longest time between two looks.
const INTERVALS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(250));
/// How often VMMs are asked whether they have run out of room between two looks.
const ASKING: Duration = Duration::from_secs(1);

/// The less there is, the sooner it is looked at again. A storage reserves only moments ahead.
fn interval(room: &Room, has_changed: bool) -> Duration {
    let margin = room.free.as_bytes().saturating_sub(room.floor().as_bytes());
    let longest = if has_changed { 2 * INTERVALS.0 } else { INTERVALS.1 };
    Duration::from_secs_f64(margin as f64 / WRITE_RATE).clamp(INTERVALS.0, longest)
}

impl Engine {
    /// Each job has a task of its own, as none may wait for another.
    pub(in crate::engine) async fn watch_disk(self: &Arc<Self>) {
        self.storage.reserve().await;
        self.repeat_while_watching(|engine, last: Option<Room>| async move {
            let room = engine.disk_room().await;
            engine.hold_writers(&room);
            (interval(&room, last != Some(room)), Some(room))
        });
        self.repeat_while_watching(|engine, last: Option<Room>| async move {
            engine.storage.reserve().await;
            let room = engine.disk_room().await;
            (interval(&room, last != Some(room)), Some(room))
        });
        self.repeat_while_watching(|engine, ()| async move {
            engine.hold_those_that_are_stuck().await;
            (ASKING, ())
        });
        self.repeat_while_watching(|engine, mut rounds: super::reclaim::Rounds| async move {
            engine.reclaim_if_due(&mut rounds).await;
            (INTERVALS.1, rounds)
        });
    }

    pub(in crate::engine) async fn stop_watching_disk(&self) {
        self.disk.stop.cancel();
        self.disk.watchers.close();
        self.disk.watchers.wait().await;
    }

    /// `job` gives the time until its next turn, and what it wants to know then.
    fn repeat_while_watching<S, F>(
        self: &Arc<Self>,
        job: impl Fn(Arc<Self>, S) -> F + Send + 'static,
    ) where
        S: Default + Send,
        F: Future<Output = (Duration, S)> + Send,
    {
        let (engine, stop) = (Arc::downgrade(self), self.disk.stop.clone());
        self.disk.watchers.spawn(async move {
            let mut state = S::default();
            while let Some(engine) = engine.upgrade() {
                let (rest, next) = job(engine, state).await;
                state = next;
                stop.run_until_cancelled(tokio::time::sleep(rest)).await?;
            }
            Some(())
        });
    }

    fn all_processors(&self) -> Vec<Arc<Processors>> {
        let mut all = lock(&self.processors);
        all.retain(|it| it.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }

    fn hold_writers(self: &Arc<Self>, room: &Room) {
        let level = Level::of(room);
        // A guest that begins to write now would get an error before the next look.
        let is_exhausted = room.free.as_bytes() < room.floor().as_bytes() / 4;
        for processors in self.all_processors() {
            let (has_written, is_held) = (processors.has_written(), processors.held().is_some());
            let is_at_risk = has_written || is_exhausted && !processors.can_wait_for_room();
            if level == Level::Full && is_at_risk && !is_held {
                tokio::spawn(self.clone().set_hold(processors, Some(no_room(room))));
            } else if level <= Level::Low && is_held {
                tokio::spawn(self.clone().set_hold(processors, None));
            }
        }
    }

    /// A VMM that hangs holds nothing up.
    async fn hold_those_that_are_stuck(self: &Arc<Self>) {
        let ask = |processors: Arc<Processors>| {
            let engine = self.clone();
            async move {
                if processors.are_stuck().await {
                    let reason = no_room(&engine.disk_room().await);
                    engine.set_hold(processors, Some(reason)).await;
                }
            }
        };
        let asked = join_all(self.all_processors().into_iter().map(ask).map(tokio::spawn));
        let _ = tokio::time::timeout(ASKING, asked).await;
    }

    async fn set_hold(self: Arc<Self>, processors: Arc<Processors>, reason: Option<Error>) {
        let reason = reason.map(|it| it.during("paused until there is room"));
        // A VM that cannot be paused has died, and that is told elsewhere.
        if !processors.set_hold(reason.clone()).await.unwrap_or(false) {
            return;
        }
        let is_its =
            |it: &Arc<crate::engine::instance::Instance>| Arc::ptr_eq(&it.processors, &processors);
        match self.cells().into_iter().find(|cell| cell.instance().as_ref().is_some_and(is_its)) {
            Some(cell) => {
                self.announce(&cell);
                reason
                    .into_iter()
                    .for_each(|it| self.emit(&cell, EventKind::Notice { text: it.to_string() }));
            }
            None => reason
                .into_iter()
                .for_each(|error| tracing::warn!(%error, "a build or a pool waits")),
        }
    }
}
