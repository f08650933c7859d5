//! Finds the pages that a guest has changed, from outside QEMU.
//!
//! Guest memory is a private mapping of the checkpoint's file, so the pages written since the
//! restore are those that have become anonymous. A hash of each tells which of them have changed
//! again since the last capture.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
};

use twox_hash::XxHash3_128;

use crate::memory::{BATCH, PAGE, write_pages};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
/// How many pages are looked up at once.
const STRIDE: usize = 1 << 15;

#[derive(Debug)]
pub(super) struct Pages {
    pid: u32,
    size: u64,
    /// By offset, what the captures so far hold.
    captured: HashMap<u64, u128>,
}

impl Pages {
    pub(super) fn new(pid: u32, size: u64) -> Self {
        Self { pid, size, captured: HashMap::new() }
    }

    /// Copies the changed pages of the stopped VM, or all if `whole`, to their places in `changes`.
    pub(super) fn capture(&mut self, changes: &File, whole: bool) -> io::Result<()> {
        let open = |name| File::open(format!("/proc/{}/{name}", self.pid));
        let (table, memory, address) = (open("pagemap")?, open("mem")?, self.address()?);
        let (mut entries, mut buffer) = (vec![0; STRIDE * 8], vec![0; BATCH]);
        for mut offset in (0..self.size).step_by(STRIDE * PAGE) {
            let left = usize::try_from((self.size - offset) / PAGE as u64).unwrap_or(STRIDE);
            let entries = &mut entries[..left.min(STRIDE) * 8];
            table.read_exact_at(entries, (address + offset) / PAGE as u64 * 8)?;
            let written = |entry: &[u8; 8]| {
                let entry = u64::from_ne_bytes(*entry);
                whole || entry & (PRESENT | SWAPPED) != 0 && entry & FROM_FILE == 0
            };
            let runs = entries.as_chunks().0.chunk_by(|a, b| written(a) == written(b));
            for run in runs.flat_map(|run| run.chunks(BATCH / PAGE)) {
                let data = &mut buffer[..run.len() * PAGE];
                if written(&run[0]) {
                    memory.read_exact_at(data, address + offset)?;
                    write_pages(changes, offset, data, |offset, page| {
                        let hash = XxHash3_128::oneshot(page);
                        self.captured.insert(offset, hash) != Some(hash) || whole
                    })?;
                }
                offset += data.len() as u64;
            }
        }
        Ok(())
    }

    /// Where QEMU has mapped the memory file.
    fn address(&self) -> io::Result<u64> {
        let maps = fs::read(format!("/proc/{}/maps", self.pid))?;
        let mapping = String::from_utf8_lossy(&maps).lines().find_map(|line| {
            let (start, end) = line.split_once(" rw-p 00000000 ")?.0.split_once('-')?;
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).ok());
            let is_memory = line.trim_end_matches(" (deleted)").ends_with("/memory");
            start.filter(|start| is_memory && end == Some(start + self.size))
        });
        mapping.ok_or_else(|| io::Error::other("QEMU has not mapped the guest's memory"))
    }
}
