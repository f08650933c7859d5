//! Measures how much memory the host really has left.

use std::{fs, path::Path};

use space_core::{Isolation, Room, Size};

const CGROUPS: &str = "/sys/fs/cgroup";

/// The memory that the VMs of `isolation` draw on. `None` if it cannot be told.
pub(crate) fn room(isolation: &dyn Isolation) -> Option<Room> {
    isolation.memory_room().or_else(|| room_of_host(|path| fs::read_to_string(path).ok()))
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
            // Version 1 does not say how much of the kernel's memory is cache. After a walk of many
            // files nearly all is, and it shrinks only when something else needs the room.
            let kernel = number("memory.kmem.usage_in_bytes");
            let reclaimable = cached.into_iter().chain([kernel]).flatten().sum();
            let used = number(usage).unwrap_or(0).saturating_sub(reclaimable);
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
            ("/sys/fs/cgroup/memory/memory.kmem.usage_in_bytes", "30\n"),
        ];
        assert_eq!(room(&first_version), (1530, 9000));
    }

    #[test]
    fn this_host_can_be_measured() {
        let room = room_of_host(|path| fs::read_to_string(path).ok()).unwrap();
        assert!(Size::mib(1) < room.free && room.free <= room.capacity, "{room:?}");
    }
}
