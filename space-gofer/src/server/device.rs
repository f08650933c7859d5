//! The file that holds the writable disk.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    process,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use rustix::fs::FallocateFlags;

use crate::metadata::{Result, damaged};

const ROOM_RETRY: Duration = Duration::from_millis(100);

/// What the one thread that may write is doing: one of the next three.
static WRITER: AtomicU8 = AtomicU8::new(FREE);
const FREE: u8 = 0;
/// The host had no room for its write, which it will try again.
const WAITING: u8 = 1;
/// It does not try again before [`end_stall`].
const STALLED: u8 = 2;

fn wait_for_room() {
    WRITER.store(WAITING, SeqCst);
    thread::sleep(ROOM_RETRY);
    while WRITER.compare_exchange(WAITING, FREE, SeqCst, SeqCst).is_err() {
        thread::sleep(ROOM_RETRY);
    }
}

/// Keeps a write that waits for room from going on, so that the disk stays as it is. Returns whether there is one.
pub(crate) fn stall() -> bool {
    WRITER.compare_exchange(WAITING, STALLED, SeqCst, SeqCst) != Err(FREE)
}

pub(crate) fn end_stall() {
    let _ = WRITER.compare_exchange(STALLED, WAITING, SeqCst, SeqCst);
}

/// A write does not fail. gVisor tells a program that its `fsync` has worked, whatever the server
/// answers. So a device that cannot write ends the server, and with it the sandbox.
pub(crate) trait Device: Send {
    fn read(&self, buffer: &mut [u8], at: u64) -> Result<()>;
    fn write(&self, data: &[u8], at: u64);
    /// Returns once all earlier writes would survive a power cut.
    fn flush(&self);
    /// Gives the host the room of a range whose content no longer matters.
    fn discard(&self, range: Range<u64>);
}

impl Device for Arc<File> {
    fn read(&self, buffer: &mut [u8], at: u64) -> Result<()> {
        self.read_exact_at(buffer, at).map_err(|error| damaged(format!("the disk ({error})")))
    }

    fn write(&self, data: &[u8], at: u64) {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        while let Err(error) = self.write_all_at(data, at) {
            match error.kind() {
                StorageFull | QuotaExceeded => wait_for_room(),
                _ => give_up(error),
            }
        }
    }

    fn flush(&self) {
        self.sync_data().unwrap_or_else(|error| give_up(error));
    }

    fn discard(&self, range: Range<u64>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(self, flags, range.start, range.end - range.start);
    }
}

/// Ends the server. The disk stays as its last commit has left it.
pub(crate) fn give_up(reason: impl std::fmt::Display) -> ! {
    eprintln!("space-gofer: the disk has failed: {reason}");
    process::exit(1)
}
