//! Kills the largest process when memory runs out, as Linux would. gVisor lets its guest grow until the host
//! ends the whole sandbox.

use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal};

use super::numbered;

/// The fastest that a guest is taken to fill memory, in bytes per millisecond.
const GROWTH: u64 = 2 << 20;
/// How far it may get past its size before that is noticed. The host allows more.
const OVERSHOOT: u64 = 96 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(2);

static KILLS: AtomicU64 = AtomicU64::new(0);

pub(crate) fn kills() -> u64 {
    KILLS.load(Ordering::Relaxed)
}

fn free_memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.freeram * u64::from(system.mem_unit)
}

fn largest_process() -> Option<Pid> {
    let resident = |(id, path): (i32, std::path::PathBuf)| {
        let pages = fs::read_to_string(path.join("statm")).ok()?.split(' ').nth(1)?.parse::<u64>();
        Some((pages.ok()?, id))
    };
    let others = numbered("/proc").into_iter().filter(|(id, _)| *id != 1);
    Pid::from_raw(others.filter_map(resident).max()?.1)
}

pub(super) fn watch() {
    loop {
        let free = free_memory();
        if free == 0
            && let Some(victim) = largest_process()
        {
            KILLS.fetch_add(1, Ordering::Relaxed);
            let _ = rustix::process::kill_process(victim, Signal::KILL);
            give_back(victim);
            continue;
        }
        let wait = Duration::from_millis((free + OVERSHOOT) / GROWTH);
        thread::sleep(wait.min(LONGEST_WAIT));
    }
}

/// Gives gVisor time to free a dead process's pages, so that a second one does not die for them.
fn give_back(victim: Pid) {
    for _ in 0..20 {
        thread::sleep(Duration::from_millis(5));
        if rustix::process::test_kill_process(victim).is_err() && free_memory() > 0 {
            return;
        }
    }
}
