//! How full the host's disk is.

use std::fs::File;

use space_core::{Error, ErrorKind, Result, Room, Size};

use super::Volumes;

/// How much room there is. Later levels have less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Plenty,
    /// The cache and automatic checkpoints are removed.
    Low,
    /// Nothing new is made either, and guests that were paused for a full disk stay paused.
    Scarce,
    /// Guests that write are paused.
    Full,
}

impl Level {
    pub(crate) fn of(room: &Room) -> Self {
        let free = room.free.as_bytes();
        let floor = room.floor().as_bytes();
        let levels =
            [(floor, Self::Full), (floor + floor / 2, Self::Scarce), (2 * floor, Self::Low)];
        levels.into_iter().find(|(below, _)| free < *below).map_or(Self::Plenty, |(_, level)| level)
    }
}

pub(crate) fn no_room(room: &Room) -> Error {
    let message = format!("the host's disk is full: {} MiB are free", room.free.as_mib());
    let needed = room.floor().as_mib() * 3 / 2 + 1;
    Error::new(ErrorKind::StorageFull, message).with_remedy(format!(
        "delete files of the host, sandboxes, checkpoints or templates, until {needed} MiB are free"
    ))
}

impl Volumes {
    /// Fails if free space is below the floor, which is reserved for guest writes in progress.
    pub(crate) async fn check_not_full(&self) -> Result<()> {
        let room = self.room().await;
        if Level::of(&room) == Level::Full { Err(no_room(&room)) } else { Ok(()) }
    }

    /// The room in the storage, or in the home's filesystem, which has the state, if that is fuller.
    pub(crate) async fn room(&self) -> Room {
        let home = File::open(&self.home).and_then(|home| space_store::room_of(&home)).ok();
        let rooms = home.into_iter().chain(self.storage.room().await);
        rooms.max_by_key(Level::of).unwrap_or(Room::new(Size::bytes(0), Size::bytes(0)))
    }
}
