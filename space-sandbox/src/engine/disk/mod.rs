//! Keeps a home from filling the host's disk, and its guests safe when something else does.
//!
//! [`watch`] follows the free space, and holds the guests that write while there is too little.
//! [`reclaim`] frees room, at the cost of the cache and then of automatic checkpoints. [`trim`] gives
//! the host the blocks that a guest has freed.

mod reclaim;
mod trim;
mod watch;

use std::{fs::File, time::Instant};

use space_core::{Error, ErrorKind, Result, Room, Size};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::Engine;

#[derive(Debug)]
pub(super) struct Keeper {
    /// The one that was given. Without one, a home keeps to what is free beside it.
    pub(super) budget: Option<Size>,
    /// Until when the home counts as within its budget. It is held while room is reclaimed.
    fits_until: tokio::sync::Mutex<Instant>,
    /// The watch goes on while the runtime closes, as suspending writes a lot.
    stop: CancellationToken,
    watchers: TaskTracker,
}

impl Keeper {
    pub(super) fn new(budget: Option<Size>) -> Self {
        let (stop, watchers) = Default::default();
        Self { budget, fits_until: Instant::now().into(), stop, watchers }
    }
}

/// How much room there is. The later, the less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Plenty,
    /// The cache and automatic checkpoints give way.
    Low,
    /// Nothing new is made either, and guests that are held stay so.
    Scarce,
    /// Guests that write are held.
    Full,
}

impl Level {
    fn of(room: &Room) -> Self {
        let (free, floor) = (room.free.as_bytes(), room.floor().as_bytes());
        let levels =
            [(floor, Self::Full), (floor + floor / 2, Self::Scarce), (2 * floor, Self::Low)];
        levels.into_iter().find(|(below, _)| free < *below).map_or(Self::Plenty, |(_, level)| level)
    }
}

fn no_room(room: &Room) -> Error {
    let message = format!("the host's disk is full: {} MiB are free", room.free.as_mib());
    let needed = room.floor().as_mib() * 3 / 2 + 1;
    Error::new(ErrorKind::StorageFull, message).with_remedy(format!(
        "delete files of the host, sandboxes, checkpoints or templates, until {needed} MiB are free"
    ))
}

impl Engine {
    /// What is left below the floor is for the writes that guests have begun.
    pub(super) async fn check_disk_is_not_full(&self) -> Result<()> {
        let room = self.disk_room().await;
        if Level::of(&room) == Level::Full { Err(no_room(&room)) } else { Ok(()) }
    }

    /// That of the storage, unless the filesystem of the home, which has the state, is worse off.
    async fn disk_room(&self) -> Room {
        let home = File::open(&self.home).and_then(|home| space_store::room_of(&home)).ok();
        let rooms = home.into_iter().chain(self.storage.room().await);
        rooms.max_by_key(Level::of).unwrap_or(Room::new(Size::bytes(0), Size::bytes(0)))
    }
}
