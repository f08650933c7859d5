//! How short of memory the host is, and how many more VMs may start.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use space_core::{Error, ErrorKind, Isolation, Result, Room, lock};
use tokio::{sync::watch, time::Instant};

use crate::host_memory;

/// What a VM is taken to need until it has started. From then on it is measured with the rest.
const START_COST: u64 = 64 << 20;
/// One that takes longer than this is waiting for something else, such as a checkout.
const START_TIME: Duration = Duration::from_secs(10);
/// How often a request that waits looks at the free memory, which changes with no event.
pub(super) const MEMORY_POLL: Duration = Duration::from_millis(250);
/// Pools stay empty for this long after memory was last low, or they would fill and empty in turns.
const POOLS_STAY_EMPTY: Duration = Duration::from_secs(60);

/// How little memory is left. Each level includes what is done at those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    None,
    /// Pools are emptied, and idle durable sandboxes are suspended.
    Low,
    /// No VM starts.
    Scarce,
    /// Guests that take more are paused.
    Exhausted,
}

/// The free memory below which no VM starts.
fn floor(room: &Room) -> u64 {
    (room.capacity.as_bytes() / 16).clamp(128 << 20, 8 << 30)
}

impl Pressure {
    pub(crate) fn of(room: &Room) -> Self {
        match room.free.as_bytes() * 2 / floor(room) {
            0 => Self::Exhausted,
            1 => Self::Scarce,
            2 | 3 => Self::Low,
            _ => Self::None,
        }
    }
}

pub(crate) fn no_memory(room: &Room) -> Error {
    let message = format!("the host has only {} MiB of memory free", room.free.as_mib());
    Error::new(ErrorKind::HostFull, message)
        .with_remedy("suspend or remove a sandbox, or create with `wait`")
}

#[derive(Debug)]
pub(crate) struct FreeMemory {
    isolation: Arc<dyn Isolation>,
    /// When each VM that is starting began.
    starting: watch::Sender<Vec<Instant>>,
    last_low: Mutex<Option<Instant>>,
}

/// Counts a VM as starting.
#[derive(Debug)]
pub(crate) struct Starting(watch::Sender<Vec<Instant>>, Instant);

impl Drop for Starting {
    fn drop(&mut self) {
        self.0.send_modify(|all| {
            all.iter().position(|began| *began == self.1).map(|at| all.swap_remove(at));
        });
    }
}

impl FreeMemory {
    pub(crate) fn new(isolation: Arc<dyn Isolation>) -> Self {
        Self { isolation, starting: watch::Sender::default(), last_low: Mutex::default() }
    }

    /// `None` if it cannot be told, which stops nothing.
    pub(crate) fn measure(&self) -> Option<Room> {
        let room = host_memory::room(&*self.isolation)?;
        if Pressure::of(&room) >= Pressure::Low {
            *lock(&self.last_low) = Some(Instant::now());
        }
        Some(room)
    }

    pub(crate) fn has_room_for_pools(&self) -> bool {
        self.measure();
        lock(&self.last_low).is_none_or(|time| time.elapsed() >= POOLS_STAY_EMPTY)
    }

    /// Counts one more VM as starting, or fails if memory is scarce. With `in_turn`, it returns `None`
    /// if those that are starting already may take what is left.
    fn try_start(&self, in_turn: bool) -> Result<Option<Starting>> {
        let room = self.measure();
        if let Some(room) = room.filter(|room| Pressure::of(room) >= Pressure::Scarce) {
            return Err(no_memory(&room));
        }
        let spare = room.map_or(u64::MAX, |room| room.free.as_bytes() - floor(&room));
        let now = Instant::now();
        let add = |all: &mut Vec<Instant>| {
            all.retain(|began| now.duration_since(*began) < START_TIME);
            let fits = !in_turn || all.len() as u64 * START_COST <= spare;
            all.extend(fits.then_some(now));
            fits
        };
        Ok(self.starting.send_if_modified(add).then(|| Starting(self.starting.clone(), now)))
    }

    /// Counts one more VM as starting, or fails if memory is scarce.
    pub(crate) fn start(&self) -> Result<Starting> {
        Ok(self.try_start(false)?.expect("it need not wait"))
    }

    /// The same, once there is room for it beside those that are starting.
    pub(crate) async fn start_in_turn(&self) -> Result<Starting> {
        let mut starting = self.starting.subscribe();
        loop {
            match self.try_start(true)? {
                Some(started) => return Ok(started),
                None => _ = tokio::time::timeout(MEMORY_POLL, starting.changed()).await,
            }
        }
    }
}
