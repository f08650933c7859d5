//! Where a VM's changed pages wait between a capture and its save.
//!
//! RAM gives the shortest pause. But a guest may have written more than the host has left, and then
//! the pages go to a file on disk, whose cache the kernel can take back.

use std::{
    fs::File,
    io,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use space_core::{Error, ErrorKind, Result, blocking};

use super::Changes;

/// The name of that file in a VM's directory.
pub(crate) const ON_DISK: &str = "changes";

/// The bytes of RAM that the captures of this process may still take, or have not given back yet.
static RESERVED: AtomicU64 = AtomicU64::new(0);

#[derive(Debug)]
struct Reservation(u64);

impl Reservation {
    /// All captures together get half of the `free` memory.
    fn new(bytes: u64, free: u64) -> Option<Self> {
        let add = |reserved: u64| Some(reserved + bytes).filter(|sum| *sum <= free / 2);
        RESERVED.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Self(bytes))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Relaxed);
    }
}

#[derive(Debug)]
pub(crate) struct Staging {
    in_ram: Changes,
    /// While there is one, it has all the pages.
    on_disk: Option<Changes>,
    /// Where that goes. `None` for a VMM of an earlier release, which cannot write there.
    path: Option<PathBuf>,
    reservation: Option<Reservation>,
}

impl Staging {
    pub(crate) fn new(in_ram: Changes, path: Option<PathBuf>) -> Self {
        Self { in_ram, on_disk: None, path, reservation: None }
    }

    /// The pages, wherever they are now.
    pub(crate) fn changes(&self) -> &Changes {
        self.on_disk.as_ref().unwrap_or(&self.in_ram)
    }

    pub(crate) fn is_on_disk(&self) -> bool {
        self.on_disk.is_some()
    }

    /// Moves to the disk, unless `bytes` more fit into the host's `free` memory.
    pub(crate) async fn make_room(&mut self, bytes: u64, free: u64) -> Result<()> {
        self.reservation = None;
        if self.is_on_disk() {
            return Ok(());
        }
        self.reservation = Reservation::new(bytes, free);
        let path = match self.path.clone() {
            Some(path) if self.reservation.is_none() => path,
            None if bytes > free => {
                let message = format!("the host has no {} MiB of memory for a copy", bytes >> 20);
                return Err(Error::new(ErrorKind::HostFull, message)
                    .with_remedy("suspend or remove another sandbox"));
            }
            _ => return Ok(()),
        };
        let in_ram = self.in_ram.clone();
        let spill = move || {
            let mut options = File::options();
            let file = options.read(true).write(true).create(true).truncate(false).open(path)?;
            let on_disk = in_ram.like(file)?;
            // A save that failed has left its pages.
            in_ram.move_to(&on_disk).inspect_err(|_| _ = on_disk.clear())?;
            io::Result::Ok(on_disk)
        };
        self.on_disk = Some(blocking(spill).await?);
        Ok(())
    }

    /// Ends a save. One that has succeeded has emptied the changes.
    pub(crate) fn end_save(&mut self, has_succeeded: bool) {
        self.reservation = None;
        self.on_disk.take_if(|_| has_succeeded);
    }

    /// Drops the pages, as the next capture is whole.
    pub(crate) async fn discard(&mut self) {
        let changes = self.changes().clone();
        let is_empty = blocking(move || changes.clear()).await.is_ok();
        self.end_save(is_empty);
    }
}
