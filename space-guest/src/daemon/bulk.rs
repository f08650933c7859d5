//! Lets a program that downloads a lot finish with what it has, before the daemon brings it more.
//!
//! Otherwise each interrupt from the host takes the processor away from it, and the two take turns
//! for every few segments. A daemon that always waited for its turn would be slow to answer calls.

use std::{io, time::Duration};

use tokio::{sync::Notify, time::timeout};

/// So much at once shows that data comes faster than the guest takes it.
const BACKLOG: usize = 64 << 10;
/// After this long with no backlog, the daemon goes first again.
const QUIET: Duration = Duration::from_millis(50);

static BACKLOG_SEEN: Notify = Notify::const_new();

/// Notes how many bytes a connection has had waiting.
pub(crate) fn note(waiting: usize) {
    if waiting >= BACKLOG {
        BACKLOG_SEEN.notify_one();
    }
}

/// Runs for ever, on the daemon's main thread.
pub(crate) async fn yield_during_downloads() {
    loop {
        BACKLOG_SEEN.notified().await;
        let _ = set_policy(libc::SCHED_BATCH);
        while timeout(QUIET, BACKLOG_SEEN.notified()).await.is_ok() {}
        let _ = schedule_as_usual();
    }
}

/// A new process calls this too, as it has inherited the daemon's policy.
pub(crate) fn schedule_as_usual() -> io::Result<()> {
    set_policy(libc::SCHED_OTHER)
}

fn set_policy(policy: i32) -> io::Result<()> {
    // SAFETY: the call reads the one structure, which outlives it.
    match unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
