//! Kills the largest process when memory runs out, as Linux would. gVisor lets its guest grow until the host
//! ends the whole sandbox.

use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};

use super::{numbered, signal_all};

/// The fastest that a guest is taken to fill memory, in bytes per millisecond.
const GROWTH: u64 = 2 << 20;
/// How far it may get past its size before that is noticed. The host allows more.
const OVERSHOOT: u64 = 96 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const FREEING: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_millis(400);
const SINGLE_KILLS: u32 = 2;

static KILLS: AtomicU64 = AtomicU64::new(0);

pub(crate) fn kills() -> u64 {
    KILLS.load(Ordering::Relaxed)
}

fn free_memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.freeram * u64::from(system.mem_unit)
}

/// The pages of a process. One that has ended has none.
fn resident(process: i32) -> u64 {
    let sizes = fs::read_to_string(format!("/proc/{process}/statm")).unwrap_or_default();
    sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0)
}

/// Stops all processes once the watcher is late, as gVisor gives it no more time than it gives each of them.
/// They go on when this is dropped.
struct Hurry {
    due: Instant,
    has_stopped_all: bool,
}

impl Hurry {
    /// A process that is being forked misses the signal, so that is sent again and again.
    fn check(&mut self) {
        if Instant::now() > self.due {
            self.due = Instant::now() + Duration::from_millis(50);
            self.has_stopped_all = true;
            signal_all(libc::SIGSTOP);
        }
    }
}

impl Drop for Hurry {
    fn drop(&mut self) {
        if self.has_stopped_all {
            signal_all(libc::SIGCONT);
        }
    }
}

fn largest_processes(count: usize, hurry: &mut Hurry) -> Vec<i32> {
    hurry.check();
    let others = numbered("/proc").into_iter().map(|(id, _)| id).filter(|id| *id != 1);
    let sizes = others.inspect(|_| hurry.check()).map(|id| (resident(id), id));
    let mut sizes = Vec::from_iter(sizes.filter(|(pages, _)| *pages > 0));
    sizes.sort_unstable();
    sizes.into_iter().rev().take(count).map(|(_, id)| id).collect()
}

pub(super) fn watch() {
    loop {
        let wait = Duration::from_millis((free_memory() + OVERSHOOT) / GROWTH).min(LONGEST_WAIT);
        let due = Instant::now() + wait + PATIENCE;
        thread::sleep(wait);
        if free_memory() == 0 {
            make_room(Hurry { due, has_stopped_all: false });
        }
    }
}

/// Where one kill after another is not enough, as under a fork bomb, each round takes twice as many.
fn make_room(mut hurry: Hurry) {
    for round in 0_u32.. {
        let count = 1 << round.saturating_sub(SINGLE_KILLS - 1).min(15);
        let victims = largest_processes(count, &mut hurry);
        KILLS.fetch_add(victims.len() as u64, Ordering::Relaxed);
        for victim in victims.iter().filter_map(|id| Pid::from_raw(*id)) {
            let _ = rustix::process::kill_process(victim, Signal::KILL);
        }
        // No other is to die for pages that gVisor is still freeing.
        wait_until(LONGEST_WAIT, || {
            hurry.check();
            victims.iter().all(|id| resident(*id) == 0)
        });
        if victims.is_empty() || wait_until(FREEING, || free_memory() > 0) {
            return;
        }
    }
}

fn wait_until(timeout: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() {
        if began.elapsed() > timeout {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}
