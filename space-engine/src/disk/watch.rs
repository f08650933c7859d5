//! Follows the free space, and pauses the guests that write while there is too little of it.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use space_core::{ErrorKind, Room};

use super::{Reclaimer, reclaim::Rounds};
use crate::{
    loops::Loops,
    sandboxes::Sandboxes,
    vm::{Processors, Vms},
    volumes::{Level, no_room},
};

/// The assumed maximum write rate of all guests together, in bytes per second.
const WRITE_RATE: f64 = 4e9;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
/// How often VMMs are asked whether they have run out of room between two measurements.
const VMM_INTERVAL: Duration = Duration::from_secs(1);

/// The poll interval. It shrinks with free space, as the storage preallocates only a little ahead.
fn interval(room: &Room, has_changed: bool) -> Duration {
    let margin = room.free.as_bytes().saturating_sub(room.floor().as_bytes());
    let longest = if has_changed { 2 * SHORTEST_INTERVAL } else { LONGEST_INTERVAL };
    Duration::from_secs_f64(margin as f64 / WRITE_RATE).clamp(SHORTEST_INTERVAL, longest)
}

#[derive(Debug)]
pub(crate) struct DiskWatch {
    vms: Arc<Vms>,
    sandboxes: Arc<Sandboxes>,
    loops: Loops,
}

impl DiskWatch {
    pub(crate) fn new(vms: Arc<Vms>, sandboxes: Arc<Sandboxes>) -> Arc<Self> {
        Arc::new(Self { vms, sandboxes, loops: Loops::default() })
    }

    /// Each job has a task of its own, as none may wait for another.
    pub(crate) async fn start(self: &Arc<Self>, reclaimer: &Arc<Reclaimer>) {
        self.vms.volumes.storage.reserve().await;
        self.loops.repeat(self, |watch, last: Option<Room>| async move {
            let room = watch.vms.volumes.room().await;
            watch.pause_or_resume_writers(&room);
            (interval(&room, last != Some(room)), Some(room))
        });
        self.loops.repeat(self, |watch, last: Option<Room>| async move {
            watch.vms.volumes.storage.reserve().await;
            let room = watch.vms.volumes.room().await;
            (interval(&room, last != Some(room)), Some(room))
        });
        self.loops.repeat(self, |watch, ()| async move {
            watch.pause_vms_blocked_on_full_disk().await;
            (VMM_INTERVAL, ())
        });
        self.loops.repeat(reclaimer, |reclaimer, mut rounds: Rounds| async move {
            reclaimer.reclaim_if_due(&mut rounds).await;
            (LONGEST_INTERVAL, rounds)
        });
    }

    pub(crate) async fn stop(&self) {
        self.loops.stop().await;
    }

    fn pause_or_resume_writers(&self, room: &Room) {
        let level = Level::of(room);
        // A guest that begins to write now would get an error before the next measurement.
        let is_exhausted = room.free.as_bytes() < room.floor().as_bytes() / 4;
        for processors in self.vms.all_processors() {
            let is_at_risk =
                processors.has_written() || is_exhausted && !processors.can_wait_for_room();
            let held = processors.held().map(|reason| reason.kind());
            if level == Level::Full && is_at_risk && held.is_none() {
                tokio::spawn(self.sandboxes.clone().set_hold(processors, Some(no_room(room))));
            } else if level <= Level::Low && held == Some(ErrorKind::StorageFull) {
                tokio::spawn(self.sandboxes.clone().set_hold(processors, None));
            }
        }
    }

    /// Pauses the guests whose VMM is blocked on a full disk. One VMM that hangs delays no other.
    async fn pause_vms_blocked_on_full_disk(self: &Arc<Self>) {
        let ask = |processors: Arc<Processors>| {
            let watch = self.clone();
            async move {
                if processors.are_waiting_for_room().await {
                    let reason = no_room(&watch.vms.volumes.room().await);
                    watch.sandboxes.clone().set_hold(processors, Some(reason)).await;
                }
            }
        };
        let asked = join_all(self.vms.all_processors().into_iter().map(ask).map(tokio::spawn));
        let _ = tokio::time::timeout(VMM_INTERVAL, asked).await;
    }
}
