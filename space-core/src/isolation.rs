use std::{
    any::Any,
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    Capability, Digest, Disk, Error, ErrorKind, Resources, Result, Room, Salvage, Size, Storage,
    Wall,
};

/// A way to run VMs.
///
/// A backend supplies a machine with two disks and one byte channel to the guest daemon.
/// Checkpoints, forks and rewinds are built on that once, by the runtime, for every backend.
#[async_trait]
pub trait Isolation: fmt::Debug + Send + Sync {
    /// What this backend is and can do.
    fn info(&self) -> &IsolationInfo;

    /// Boots or restores a VM, and returns once it runs.
    ///
    /// On failure no process is left. On success the machine must keep working even if the
    /// directory that it was restored from is removed.
    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>>;

    /// The kinds of confinement that each VMM which it starts will be under.
    fn walls(&self) -> Vec<Wall> {
        Vec::new()
    }

    /// The memory that its VMs draw on, if that is not this host's. This is asked many times a second,
    /// so it must be quick.
    fn memory_room(&self) -> Option<Room> {
        None
    }

    /// What runs a VM that is restored from memory that `saved` wrote, or `None` if nothing can.
    fn restorer(&self, saved: &IsolationInfo) -> Option<IsolationInfo> {
        let own = self.info();
        (own.is_like(saved) && own.version == saved.version).then(|| own.clone())
    }

    /// Writes the files of a [`Machine::save`] in `checkpoint` again, without what they still have of
    /// earlier saves. An export takes these, as a guest may have wiped a secret since. Returns `false`,
    /// and writes nothing, if they have no such thing.
    async fn compact(&self, _checkpoint: &Path, _to: Save<'_>) -> Result<bool> {
        Ok(false)
    }

    /// Finds the VM that an earlier runtime [released](Machine::release), if it still lives. It may
    /// be paused, or hang: do not wait for it.
    async fn adopt(&self, _request: Adopt) -> Result<Option<Box<dyn Machine>>> {
        Ok(None)
    }

    /// Saves the disk that a dead VM has left, and says whether it has left one. This is called only
    /// if the backend has a [disk format](IsolationInfo::disk_format) of its own.
    ///
    /// Without it, a sandbox whose VM dies goes back to its last checkpoint, and its next caller is
    /// told that files were lost.
    async fn salvage_disk(&self, _request: Salvage<'_>) -> Result<bool> {
        Ok(false)
    }
}

/// One VM. Dropping it, or the death of this process, ends the VM unless it was released.
///
/// The runtime never overlaps calls to `pause`, `resume`, `before_capture`, `capture` and `save`, and never
/// abandons one. The exception is a host with no room, for which it may pause and resume during a `before_capture` or a `save`.
/// The other methods may be called at any time.
#[async_trait]
pub trait Machine: fmt::Debug + Send + Sync {
    /// Opens the byte channel to the guest daemon, waiting as long as the VM is paused or booting.
    ///
    /// The channel may end at any byte and may begin with stale ones. The runtime then calls this
    /// again and resumes, so a backend that breaks the channel must make it end.
    async fn connect(&self) -> Result<Box<dyn Transport>>;

    /// Stops the processors. When this returns, the disk file holds every completed write.
    async fn pause(&self) -> Result<()>;

    /// Starts the processors again, unless they run.
    async fn resume(&self) -> Result<()>;

    /// Comes before each [`capture`](Self::capture). While the VM still runs, it can do what shortens the pause.
    /// If the capture is called off, this is called again for a VM that does not run on, to free what it holds.
    async fn before_capture(&self, _request: BeforeCapture<'_>) -> Result<()> {
        Ok(())
    }

    /// Takes the memory and device state of the paused VM and holds them for [`save`](Self::save).
    ///
    /// The guest is waiting, so leave all that can be done later to `save`.
    async fn capture(&self) -> Result<()> {
        Err(no_memory_checkpoints())
    }

    /// Whether a [`capture`](Self::capture) writes to the disk. The runtime then saves that after it, and not beside it.
    fn capture_writes_disk(&self) -> bool {
        false
    }

    /// Writes the last capture as files that need no earlier checkpoint. The VM may be running.
    ///
    /// The names `disk` and `manifest.json` are the runtime's. If a capture or a save fails, or its
    /// files are thrown away, the next one must still be whole. A file whose name ends in `.local` is for
    /// what a backend must be able to trust: no export has it, and no import can bring one.
    async fn save(&self, _request: Save<'_>) -> Result<()> {
        Err(no_memory_checkpoints())
    }

    /// A handle that keeps what the last [`save`](Self::save) wrote quick to restore, as by holding a file
    /// open. The runtime keeps those of the sandboxes that it has suspended last.
    fn saved_memory(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        None
    }

    /// Its writable disk, if the backend has a [format](IsolationInfo::disk_format) of its own.
    fn disk(&self) -> Option<Arc<dyn Disk>> {
        None
    }

    /// What it costs the host. With `None`, the runtime measures the [process](Self::pid).
    async fn usage(&self) -> Result<Option<MachineUsage>> {
        Ok(None)
    }

    /// Whether the VM stops at a write for which the host has no room. If it would die instead, or
    /// its guest get an error, the runtime pauses it on a full disk even while it is idle.
    fn can_wait_for_room(&self) -> bool {
        false
    }

    /// Whether the VM has stopped by itself, because the host had no room for a write. A
    /// [`resume`](Self::resume) then tries that write again.
    async fn waits_for_room(&self) -> bool {
        false
    }

    /// Lets the VM outlive this handle and this process, for [`Isolation::adopt`] to find. Without
    /// this, the end of a runtime is a crash to its durable sandboxes.
    fn release(&self) -> Result<()> {
        Ok(())
    }

    /// Waits until the VM is gone, for any reason, and says why.
    async fn exited(&self) -> Error;

    /// Ends the VM at once and waits until it is gone.
    async fn kill(&self);

    /// The last lines of the VM's console.
    fn console(&self) -> String {
        String::new()
    }

    /// The host process that runs the VM, if there is one. After a capture it may be another.
    fn pid(&self) -> Option<u32> {
        None
    }

    /// The processor time of the processes that ran the VM before that one.
    fn earlier_cpu(&self) -> Duration {
        Duration::ZERO
    }

    /// The kinds of confinement that this process is under.
    fn walls(&self) -> Vec<Wall> {
        Vec::new()
    }
}

fn no_memory_checkpoints() -> Error {
    Error::new(ErrorKind::Unsupported, "this backend cannot save a VM's memory")
}

/// The result of [`Machine::usage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MachineUsage {
    /// Processor time since the VM started.
    pub cpu: Duration,
    /// The host's memory that it takes.
    pub memory: Size,
}

impl MachineUsage {
    /// This much processor time and memory.
    pub fn new(cpu: Duration, memory: Size) -> Self {
        Self { cpu, memory }
    }
}

/// The byte channel between host and guest.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// What separates a guest from the host. Stronger levels compare greater.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum IsolationLevel {
    /// An emulated processor. Every feature works, but it is not a security boundary.
    Emulated = 100,
    /// A kernel in user space, such as gVisor, that stands between the guest and the host's kernel. It is a
    /// security boundary, and needs no KVM.
    UserKernel = 150,
    /// The processor's own virtualization.
    Hardware = 200,
    /// One that a newer server has.
    #[doc(hidden)]
    #[serde(other)]
    #[schemars(skip)]
    Unknown = 0,
}

impl fmt::Display for IsolationLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Emulated => "emulated",
            Self::UserKernel => "user_kernel",
            Self::Hardware => "hardware",
            Self::Unknown => "unknown",
        })
    }
}

/// The identity and capabilities of an [`Isolation`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct IsolationInfo {
    /// The backend, such as `firecracker`.
    pub name: String,
    /// The version of its saved state; for Firecracker, its own version.
    pub version: String,
    /// Identifies the VMM's program, if that is kept for the checkpoints that it took.
    pub program: Option<Digest>,
    /// What separates a guest from the host.
    pub level: IsolationLevel,
    /// The processor that guests see.
    pub cpu: String,
    /// The extensions of that processor which guests may use, as `/proc/cpuinfo` names them, with
    /// spaces between. Firmware, microcode and an outer hypervisor can each take some away.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cpu_flags: String,
    /// The series of the host's kernel, such as `6.1`, if saved state depends on it, as with KVM.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub host_kernel: String,
    /// Identifies what a cold boot runs. Templates are booted again when it changes.
    pub boot: String,
    /// Whether [`Machine::capture`] works. Without it a checkpoint holds the disk alone, and
    /// starting from one is a cold boot.
    pub memory_checkpoints: bool,
    /// The name of the format in which the backend saves a writable disk. `None` is an ext4 image,
    /// which the runtime makes, saves and measures. A saved disk boots only on a backend of its format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_format: Option<String>,
    /// What a VM can do, and this backend cannot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lacks: Vec<Capability>,
}

impl IsolationInfo {
    /// A VM with no memory checkpoints. Set the other fields as they apply.
    pub fn new(name: impl Into<String>, version: impl Into<String>, level: IsolationLevel) -> Self {
        Self {
            name: name.into(),
            version: version.into(),
            program: None,
            level,
            cpu: String::new(),
            cpu_flags: String::new(),
            host_kernel: String::new(),
            boot: String::new(),
            memory_checkpoints: false,
            disk_format: None,
            lacks: Vec::new(),
        }
    }

    /// Whether it does not [lack](Self::lacks) `capability`.
    pub fn has(&self, capability: Capability) -> bool {
        !self.lacks.contains(&capability)
    }

    /// Fails with `Unsupported` if it lacks `capability`. The remedy names the backends that have it.
    pub fn require(&self, capability: Capability) -> Result<()> {
        if self.has(capability) { Ok(()) } else { Err(capability.refusal(&self.name)) }
    }

    /// Whether `other` is the same backend, in any version, on the same processor, and has no
    /// [flag](Self::cpu_flags) that this one lacks.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.name, self.level, &self.cpu) == (&other.name, other.level, &other.cpu)
            && self.missing_flags(other).is_empty()
    }

    /// The processor flags that `other` has and this one lacks.
    pub fn missing_flags<'a>(&self, other: &'a Self) -> Vec<&'a str> {
        let has = |flag: &str| self.cpu_flags.split_whitespace().any(|own| own == flag);
        other.cpu_flags.split_whitespace().filter(|flag| !has(flag)).collect()
    }

    /// The numbers of the [host's kernel](Self::host_kernel), if that is known.
    pub fn kernel_series(&self) -> Option<(u32, u32)> {
        let mut numbers = self.host_kernel.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        numbers.next()?.ok().zip(numbers.next()?.ok())
    }
}

impl fmt::Display for IsolationInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ({})", self.name, self.version, self.level)
    }
}

/// The request of [`Isolation::start`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// A directory for this VM alone, removed after it.
    pub dir: PathBuf,
    /// The read-only EROFS image, shared with other VMs: the guest's first disk.
    pub base: PathBuf,
    /// The writable ext4 image, inside `dir`: the guest's second disk. For a backend with a
    /// [disk format](IsolationInfo::disk_format) of its own, there is no such file.
    pub disk: PathBuf,
    /// For such a backend, the file from [`Disk::save`] to start with, or `None` for an empty disk.
    /// It must not be changed.
    pub saved_disk: Option<PathBuf>,
    /// Processors and memory.
    pub resources: Resources,
    /// How much the guest may read and write in a second, on each disk.
    pub disk_rate: Size,
    /// A directory written by [`Machine::save`], or `None` for a cold boot.
    pub restore: Option<PathBuf>,
    /// The program of the [`restorer`](Isolation::restorer), if it has one.
    pub program: Option<Digest>,
    /// The storage that holds `dir`, for cheap copies.
    pub storage: Option<Arc<dyn Storage>>,
}

// A storage is shared among tasks that may panic, so it keeps itself consistent.
impl UnwindSafe for Launch {}
impl RefUnwindSafe for Launch {}

impl Launch {
    /// A cold boot, with a disk rate of 1 GiB.
    pub fn new(dir: PathBuf, base: PathBuf, disk: PathBuf, resources: Resources) -> Self {
        Self {
            dir,
            base,
            disk,
            saved_disk: None,
            resources,
            disk_rate: Size::gib(1),
            restore: None,
            program: None,
            storage: None,
        }
    }
}

/// The request of [`Isolation::adopt`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adopt {
    /// The directory of its [`Launch`], maybe by another path.
    pub dir: PathBuf,
    /// Its disks and sizes, as a launch would give them now. `None` for a VM that is only to be ended.
    pub launch: Option<Launch>,
}

impl Adopt {
    /// The VM that ran from `dir`.
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, launch: None }
    }
}

/// The request of [`Machine::before_capture`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BeforeCapture<'a> {
    /// The storage that holds the VM's directory, for cheap copies.
    pub storage: &'a dyn Storage,
    /// Whether the VM runs on after the capture. If not, it is paused already and nothing waits for it.
    pub runs_on: bool,
    /// How much memory the host has left, if that is known. A capture must not take it all.
    pub free_memory: Option<Size>,
    /// Whether memory that was saved earlier has been found damaged. The capture must not build on it.
    pub from_scratch: bool,
}

impl<'a> BeforeCapture<'a> {
    /// For a VM that runs on, with no word on the host's memory.
    pub fn new(storage: &'a dyn Storage) -> Self {
        Self { storage, runs_on: true, free_memory: None, from_scratch: false }
    }
}

/// The request of [`Machine::save`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Save<'a> {
    /// The directory to write into. The runtime syncs it.
    pub dir: &'a Path,
    /// The storage that holds `dir`, for cheap copies.
    pub storage: &'a dyn Storage,
}

impl<'a> Save<'a> {
    /// A save into `dir`.
    pub fn new(dir: &'a Path, storage: &'a dyn Storage) -> Self {
        Self { dir, storage }
    }
}
