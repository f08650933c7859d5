//! What differs between VMMs: their arguments, and the protocol by which they are controlled.

use std::{fmt, fs::File, io, ops::Range, path::PathBuf};

use async_trait::async_trait;
use space_core::{Error, ErrorKind, Launch, Result};
use tokio::net::UnixStream;

use super::{NewVm, Slot};
use crate::memory::path_of;

/// Controls the process of one VM. This is the part of a [`Machine`](space_core::Machine) that differs
/// between VMMs.
///
/// If a call takes too long, the process is killed. If the process ends, the call fails with why.
/// The methods for restores and captures are called only if the backend declares memory checkpoints.
#[async_trait]
pub trait Driver: Sized + fmt::Debug + Send + Sync + 'static {
    /// What errors call the VMM. A process is adopted only by a driver of the same name.
    const NAME: &str;
    /// Whether the VMM logs its guest's writes, and [`capture`](Self::capture) has it save those pages.
    /// Otherwise the kit finds them, in a VMM that keeps all of [`Slot::Memory`] mapped.
    const LOGS_WRITES: bool = false;
    /// Whether a second process can run beside the first, and take its VM over. It can if all its sockets
    /// are from [`NewVm::listen`]. The kit does so once a guest has written much, to free those pages.
    const CAN_BE_REPLACED: bool = false;
    /// The bytes of guest memory that only the VMM writes, and that it renews in
    /// [`begin_restore`](Self::begin_restore). They are whole pages.
    const RENEWED_MEMORY: Range<u64> = 0..0;
    /// Whether the VMM is made to keep to [`Launch::disk_rate`].
    const LIMITS_DISK_RATE: bool = false;

    /// What [`arguments`](Self::arguments) needs to know of its backend.
    type Settings: fmt::Debug + Send + Sync;

    /// Gives a new VM its sockets and further files, and returns the arguments for its VMM.
    async fn arguments(settings: &Self::Settings, vm: &mut NewVm) -> Result<Vec<String>>;

    /// The driver of a process that has just been spawned, or that is being adopted.
    fn new(process: VmmProcess) -> io::Result<Self>;

    /// Takes a new process to a VM that is booting.
    async fn boot(&self, launch: &Launch) -> Result<()>;

    /// Returns once a new process has mapped [`Slot::Memory`], and before it has
    /// read any of that. The kit then writes the pages in which the checkpoint differs from the file.
    async fn begin_restore(&self) -> Result<()> {
        Err(no_memory_checkpoints::<Self>())
    }

    /// Loads the device state in [`Slot::SavedState`], and leaves the VM paused.
    async fn finish_restore(&self, _launch: &Launch) -> Result<()> {
        Err(no_memory_checkpoints::<Self>())
    }

    /// See [`Machine::connect`](space_core::Machine::connect).
    async fn connect(&self) -> Result<UnixStream>;

    /// See [`Machine::pause`](space_core::Machine::pause) and [`Machine::resume`](space_core::Machine::resume).
    async fn set_paused(&self, paused: bool) -> Result<()>;

    /// See [`Machine::can_wait_for_room`](space_core::Machine::can_wait_for_room).
    fn can_wait_for_room(&self) -> bool {
        false
    }

    /// See [`Machine::waits_for_room`](space_core::Machine::waits_for_room).
    async fn waits_for_room(&self) -> Result<bool> {
        Ok(false)
    }

    /// Writes the paused VM's device state to [`Slot::NewState`].
    ///
    /// A VMM that [logs writes](Self::LOGS_WRITES) also writes the pages that have changed since its last
    /// capture to their offsets in the slot `changes`, or with `whole`, every page.
    async fn capture(&self, _whole: bool, _changes: Slot) -> Result<()> {
        Err(no_memory_checkpoints::<Self>())
    }
}

fn no_memory_checkpoints<D: Driver>() -> Error {
    Error::new(ErrorKind::Unsupported, format!("{} cannot save a VM's memory", D::NAME))
}

/// What a [`Driver`] is told of its process.
#[derive(Debug)]
#[non_exhaustive]
pub struct VmmProcess {
    /// Its process id.
    pub pid: u32,
    /// The size of its guest's memory, in bytes.
    pub memory: u64,
    /// Where the sockets from [`NewVm::listen`] are.
    pub sockets: Sockets,
}

impl VmmProcess {
    /// Where the VMM makes sockets of its own, by relative paths. In a jail that is another directory.
    pub fn own_sockets(&self) -> io::Result<Sockets> {
        let directory = File::open(format!("/proc/{}/cwd", self.pid))?;
        Ok(Sockets { directory, is_second: false })
    }
}

/// The Unix sockets of one process.
#[derive(Debug)]
pub struct Sockets {
    pub(super) directory: File,
    /// A process and its replacement have one directory, and take turns with two sets of names.
    pub(super) is_second: bool,
}

impl Sockets {
    /// A path to the socket `name` that is short enough for an address, however deep the directory lies.
    pub fn path(&self, name: &str) -> PathBuf {
        path_of(&self.directory).join(if self.is_second {
            format!("second-{name}")
        } else {
            name.into()
        })
    }
}
