//! The server that all threads take turns with, and the commits that no program has asked for.

use std::{
    fs::File,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{
    device::{Device, give_up},
    lisafs::Server,
};

/// How long a change may wait for its commit, as in Linux.
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
/// How long a write that lacks room waits for the daemon to have gVisor close what was removed.
const CLOSES_TIMEOUT: Duration = Duration::from_secs(3);
const CLOSES_CHECK: Duration = Duration::from_millis(10);

struct State {
    server: Server,
    is_commit_planned: bool,
}

pub(crate) struct Shared {
    state: Mutex<State>,
    commit_planned: Condvar,
    /// Whether the runtime may be copying the disk.
    is_held: AtomicBool,
    disk: Arc<File>,
}

impl Shared {
    pub(crate) fn new(server: Server, disk: Arc<File>) -> Self {
        let state = State { server, is_commit_planned: true };
        Self { state: state.into(), commit_planned: Condvar::new(), is_held: false.into(), disk }
    }

    /// A panic ends the process, so the lock is never poisoned.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Server) -> T) -> T {
        let mut state = self.lock();
        let outcome = work(&mut state.server);
        if !state.is_commit_planned && state.server.overlay.disk.has_changes() {
            state.is_commit_planned = true;
            self.commit_planned.notify_one();
        }
        outcome
    }

    pub(crate) fn wait_for_closes(&self) {
        let began = Instant::now();
        while self.lock().server.wants_closes && began.elapsed() < CLOSES_TIMEOUT {
            thread::sleep(CLOSES_CHECK);
        }
    }

    /// Does the longest part of a commit ahead, while requests are still answered.
    fn flush_content(&self) {
        if self.lock().server.overlay.disk.has_changes() {
            self.disk.flush();
        }
    }

    pub(crate) fn commit(&self) {
        self.flush_content();
        commit(&mut self.lock());
    }

    /// While the disk is held, only a program's `fsync` commits.
    pub(crate) fn set_held(&self, is_held: bool) {
        self.is_held.store(is_held, Ordering::SeqCst);
    }

    /// Commits each change in good time.
    pub(crate) fn keep_committing(&self) -> ! {
        loop {
            drop(self.commit_planned.wait_while(self.lock(), |state| !state.is_commit_planned));
            thread::sleep(COMMIT_INTERVAL);
            self.flush_content();
            let mut state = self.lock();
            if !self.is_held.load(Ordering::SeqCst) {
                commit(&mut state);
            }
            state.is_commit_planned = state.server.overlay.disk.has_changes();
        }
    }
}

fn commit(state: &mut State) {
    state.server.overlay.disk.commit().unwrap_or_else(|error| give_up(error));
}
