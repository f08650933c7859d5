//! Where a VMM has mapped its guest's memory file, and which pages of that it has touched.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
};

use crate::memory::PAGE;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
/// How many pages are looked up at once.
const STRIDE: usize = 1 << 13;

/// A private mapping of part of the file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mapping {
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) offset: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Page {
    /// Its place in the file.
    pub(crate) offset: u64,
    /// Whether the process has a copy of its own.
    pub(crate) is_written: bool,
}

pub(crate) fn list(pid: u32) -> io::Result<Vec<Mapping>> {
    let parse = |line: &str| {
        let (range, rest) = line.split_once(" rw-p ")?;
        let (start, end) = range.split_once('-')?;
        let (offset, _) = rest.split_once(' ')?;
        let [start, end, offset] =
            [start, end, offset].map(|hex| u64::from_str_radix(hex, 16).ok());
        let mapping = Mapping { address: start?, length: end? - start?, offset: offset? };
        line.trim_end_matches(" (deleted)").ends_with("/memory").then_some(mapping)
    };
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    Ok(String::from_utf8_lossy(&maps).lines().filter_map(parse).collect())
}

impl Mapping {
    /// Visits the pages that have been touched, in order.
    pub(crate) fn scan(&self, pid: u32, mut visit: impl FnMut(Page)) -> io::Result<()> {
        let table = File::open(format!("/proc/{pid}/pagemap"))?;
        let mut entries = vec![0; STRIDE * 8];
        for start in (0..self.length).step_by(STRIDE * PAGE) {
            let left = usize::try_from((self.length - start) / PAGE as u64).unwrap_or(STRIDE);
            let entries = &mut entries[..left.min(STRIDE) * 8];
            table.read_exact_at(entries, (self.address + start) / PAGE as u64 * 8)?;
            for (entry, offset) in
                entries.as_chunks().0.iter().zip((self.offset + start..).step_by(PAGE))
            {
                let entry = u64::from_ne_bytes(*entry);
                if entry & (PRESENT | SWAPPED) != 0 {
                    visit(Page { offset, is_written: entry & FROM_FILE == 0 });
                }
            }
        }
        Ok(())
    }
}
