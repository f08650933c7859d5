//! How much memory the host really has left, and how many more VMs may start in that.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use space_core::{Error, ErrorKind, Isolation, Result, Room, Size, lock};
use tokio::{sync::watch, time::Instant};

/// What a VM is taken to need until it has started. From then on it is measured with the rest.
const START_COST: u64 = 64 << 20;
/// One that takes longer than this is waiting for something else, such as a checkout.
const START_TIME: Duration = Duration::from_secs(10);
/// How often a request that waits looks at the free memory, which changes with no event.
pub(super) const MEMORY_POLL: Duration = Duration::from_millis(250);
/// Pools stay empty for this long after memory was last low, or they would fill and empty in turns.
const POOLS_STAY_EMPTY: Duration = Duration::from_secs(60);
const CGROUPS: &str = "/sys/fs/cgroup";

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
        let read = |path: &Path| fs::read_to_string(path).ok();
        let room = self.isolation.memory_room().or_else(|| room_of_host(read))?;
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

/// The number after `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| words.next().filter(|it| *it == name).and(words.next())?.parse().ok())
}

/// The room of the host, or that of the tightest cgroup around this process. The page cache counts as free.
fn room_of_host(read: impl Fn(&Path) -> Option<String>) -> Option<Room> {
    let host = read(Path::new("/proc/meminfo"))?;
    let mut free = field(&host, "MemAvailable:")? << 10;
    let mut capacity = field(&host, "MemTotal:")? << 10;
    for line in read(Path::new("/proc/self/cgroup")).unwrap_or_default().lines() {
        let (top, own, [limit, usage, prefix]) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", own] => ("", own, ["memory.max", "memory.current", ""]),
            [_, "memory", own] => {
                ("memory", own, ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"])
            }
            _ => continue,
        };
        for group in Path::new(own.trim_start_matches('/')).ancestors() {
            let group = Path::new(CGROUPS).join(top).join(group);
            let number = |name| read(&group.join(name))?.trim().parse::<u64>().ok();
            let Some(limit) = number(limit).filter(|limit| *limit <= capacity) else { continue };
            let stat = read(&group.join("memory.stat")).unwrap_or_default();
            let cached = ["active_file", "inactive_file", "slab_reclaimable"]
                .map(|it| field(&stat, &format!("{prefix}{it}")));
            let used =
                number(usage).unwrap_or(0).saturating_sub(cached.into_iter().flatten().sum());
            free = free.min(limit.saturating_sub(used));
            capacity = limit;
        }
    }
    Some(Room::new(Size::bytes(free), Size::bytes(capacity)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(files: &[(&str, &str)]) -> (u64, u64) {
        let host = [("/proc/meminfo", "MemTotal: 100 kB\nMemFree: 1 kB\nMemAvailable:   60 kB\n")];
        let read = |path: &Path| {
            files.iter().chain(&host).find(|it| Path::new(it.0) == path).map(|it| it.1.to_owned())
        };
        let room = room_of_host(read).unwrap();
        (room.free.as_bytes(), room.capacity.as_bytes())
    }

    #[test]
    fn the_tightest_cgroup_counts_and_its_page_cache_does_not() {
        assert_eq!(room(&[]), (60 << 10, 100 << 10));
        let second_version = [
            ("/proc/self/cgroup", "0::/pod/runtime\n"),
            ("/sys/fs/cgroup/pod/runtime/memory.max", "max\n"),
            ("/sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("/sys/fs/cgroup/pod/memory.current", "8000\n"),
            ("/sys/fs/cgroup/pod/memory.stat", "file 7000\ninactive_file 100\nactive_file 20\n"),
        ];
        assert_eq!(room(&second_version), (1120, 9000));
        // A container is told the host's name for the cgroup that it has at the top.
        let first_version = [
            ("/proc/self/cgroup", "4:memory:/docker/a\n1:cpu:/\n0::/\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("/sys/fs/cgroup/memory/memory.usage_in_bytes", "8000\n"),
            ("/sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 500\n"),
        ];
        assert_eq!(room(&first_version), (1500, 9000));
    }

    #[test]
    fn this_host_can_be_measured() {
        let room = room_of_host(|path| fs::read_to_string(path).ok()).unwrap();
        assert!(Size::mib(1) < room.free && room.free <= room.capacity, "{room:?}");
    }
}
