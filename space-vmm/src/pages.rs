//! Finds the pages that a guest has changed, from outside its VMM.
//!
//! Guest memory is a private mapping of the checkpoint's file, so the pages written since the
//! restore are those that have become anonymous. A hash of each tells which of them have changed
//! again since the last capture. Hashing after the pause would mean copying all of them during it,
//! which takes longer.

use std::{collections::HashMap, fs::File, io};

use twox_hash::XxHash3_128;

use crate::{
    mapping,
    memory::{BATCH, PAGE, write_pages},
    vm::VmmProcess,
};

/// Captures the memory of any VMM that maps all of [`Slot::Memory`](crate::kit::Slot::Memory) privately,
/// in one piece.
#[derive(Debug)]
pub struct ChangedPages {
    pid: u32,
    size: u64,
    /// By offset, what the captures so far hold.
    captured: HashMap<u64, u128>,
}

impl ChangedPages {
    /// For a VMM that has not been captured yet.
    pub fn new(process: &VmmProcess) -> Self {
        Self { pid: process.pid, size: process.memory, captured: HashMap::new() }
    }

    /// Copies the changed pages of the stopped VM, or all if `whole`, to their places in `changes`.
    /// This blocks.
    pub fn capture(&mut self, changes: &File, whole: bool) -> io::Result<()> {
        let memory = mapping::list(self.pid)?
            .into_iter()
            .find(|it| (it.offset, it.length) == (0, self.size));
        let memory =
            memory.ok_or_else(|| io::Error::other("the VMM has not mapped the guest's memory"))?;
        let mut offsets = Vec::new();
        if whole {
            offsets.extend((0..self.size).step_by(PAGE));
        } else {
            memory.scan(self.pid, |page| offsets.extend(page.is_written.then_some(page.offset)))?;
        }
        let mut buffer = vec![0; BATCH];
        for batch in offsets.chunks(BATCH / PAGE) {
            let runs: Vec<_> = batch.chunk_by(|a, b| a + PAGE as u64 == *b).collect();
            let mut data = &mut buffer[..batch.len() * PAGE];
            read(
                self.pid,
                runs.iter().map(|run| (memory.address + run[0], run.len() * PAGE)),
                data,
            )?;
            for run in runs {
                let (pages, rest) = data.split_at_mut(run.len() * PAGE);
                write_pages(changes, run[0], pages, |offset, page| {
                    let hash = XxHash3_128::oneshot(page);
                    self.captured.insert(offset, hash) != Some(hash) || whole
                })?;
                data = rest;
            }
        }
        Ok(())
    }
}

/// Fills `buffer` from these addresses and lengths in a process. `/proc/PID/mem` would copy twice.
fn read(pid: u32, ranges: impl Iterator<Item = (u64, usize)>, buffer: &mut [u8]) -> io::Result<()> {
    let range = |(address, iov_len)| libc::iovec { iov_base: address as *mut _, iov_len };
    let theirs: Vec<_> = ranges.map(range).collect();
    let ours = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: the call writes only to `buffer`, and the other addresses are not this process's.
    let count = unsafe {
        libc::process_vm_readv(pid.cast_signed(), &ours, 1, theirs.as_ptr(), theirs.len() as u64, 0)
    };
    match usize::try_from(count) {
        Ok(count) if count == buffer.len() => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
