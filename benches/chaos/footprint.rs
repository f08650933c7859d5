//! What this process holds of the host.

use std::fs;

use anyhow::{Context, Result};

/// The number on a line of the process's status. Memory is in KiB.
pub(crate) fn status(name: &str) -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    Ok(line.and_then(|line| line.split_whitespace().next()).context("no such line")?.parse()?)
}

/// By default glibc keeps megabytes of free memory in each thread's arena, which `trim` leaves.
/// That would hide a leak of the same size.
pub(crate) fn keep_no_spare() {
    // SAFETY: the call takes no pointer.
    unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 10) };
}

/// Gives free memory back to the kernel, and starts `VmHWM` anew.
pub(crate) fn trim() -> Result<()> {
    // SAFETY: the call takes no pointer.
    unsafe { libc::malloc_trim(0) };
    Ok(fs::write("/proc/self/clear_refs", "5")?)
}

/// The KiB that are allocated.
pub(crate) fn heap() -> u64 {
    // SAFETY: the call takes no pointer.
    let usage = unsafe { libc::mallinfo2() };
    (usage.uordblks + usage.hblkhd) as u64 >> 10
}

/// The KiB of those that are SQLite's, which is mostly its cache of pages.
pub(crate) fn sqlite_heap() -> u64 {
    // SAFETY: the call takes no pointer.
    unsafe { rusqlite::ffi::sqlite3_memory_used() }.cast_unsigned() >> 10
}

pub(crate) fn descriptors() -> Result<u64> {
    Ok(fs::read_dir("/proc/self/fd")?.count() as u64)
}

/// Those that have ended and were not waited for count too.
pub(crate) fn children() -> Result<u64> {
    let tasks = fs::read_dir("/proc/self/task")?.flatten();
    let lists = tasks.flat_map(|task| fs::read_to_string(task.path().join("children")));
    Ok(lists.map(|list| list.split_whitespace().count() as u64).sum())
}
