//! What a sandbox costs the host: its sentry, the processes in which that runs the guest, and its file server.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use space_core::Size;

/// The link to the file that has all of the guest's memory.
const MEMORY_FILE: &str = "/memfd:runsc-memory (deleted)";

/// The processor time of `roots` and of all their descendants. This blocks.
pub(crate) fn cpu(roots: [u32; 2]) -> Duration {
    let mut ticks = 0;
    let mut left = Vec::from(roots.map(|pid| pid.to_string()));
    while let Some(pid) = left.pop() {
        let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        // After the name come the state and ten fields, then its own times and those of its dead children.
        let times =
            status.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(4);
        ticks += times.filter_map(|it| it.parse::<u64>().ok()).sum::<u64>();
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            left.extend(children.split_whitespace().map(String::from));
        }
    }
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}

/// Measures the memory of a sandbox.
#[derive(Debug)]
pub(crate) struct Meter {
    pids: [u32; 2],
    /// The sentry's descriptors of such files. A restored one has two.
    memory_files: Vec<PathBuf>,
}

impl Meter {
    /// For a sentry whose guest runs, and its file server.
    pub(crate) fn new(pids: [u32; 2]) -> Self {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", pids[0])).into_iter().flatten().flatten();
        let is_memory = |it: &PathBuf| it.read_link().is_ok_and(|to| to.as_os_str() == MEMORY_FILE);
        Self { pids, memory_files: descriptors.map(|it| it.path()).filter(is_memory).collect() }
    }

    /// The guest's pages.
    pub(crate) fn guest(&self) -> Size {
        let files = self.memory_files.iter().filter_map(|link| link.metadata().ok());
        Size::bytes(files.map(|file| file.blocks() * 512).sum())
    }

    /// Those, and the heaps of both programs.
    pub(crate) fn all(&self) -> Size {
        let heap = |pid: u32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
            Some(kib.split_whitespace().next()?.parse::<u64>().ok()? << 10)
        };
        Size::bytes(self.guest().as_bytes() + self.pids.into_iter().filter_map(heap).sum::<u64>())
    }
}
