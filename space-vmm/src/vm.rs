//! The part of a backend that is the same for every VMM: its files, its confinement, its adoption
//! by a later runtime, and the saving of its memory.

use std::{
    ffi::OsStr,
    fmt,
    fs::File,
    io::{self, Read, Seek},
    marker::PhantomData,
    os::{
        fd::AsRawFd,
        unix::{fs::PermissionsExt, net::UnixListener},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use space_core::{
    Adopt, Context, Error, ErrorKind, Launch, Machine, Result, Save, Transport, Wall, blocking,
};
use tokio::{net::UnixStream, sync::Mutex};

use crate::{
    adoption::Note,
    kernel::Kernel,
    memory::{Memory, file_in_ram},
    prefetch,
    process::{Launcher, Process, Slot},
    walls::{READ, WRITE, Walls},
};

const MEMORY: &str = "memory";
const STATE: &str = "state";
const MAX_STATE: u64 = 64 << 20;

/// Controls the process of one VM. This is the part of a [`Machine`] that differs between VMMs.
///
/// If a call takes too long, the process is killed. If the process ends, the call fails with why.
#[async_trait]
pub trait Driver: Sized + fmt::Debug + Send + Sync + 'static {
    /// What errors call the VMM. A process is adopted only by a driver of the same name.
    const NAME: &str;
    /// Whether a capture finds all that differs from the mapped memory file, as
    /// [`ChangedPages`](crate::kit::ChangedPages) does, and not only what has changed since the last capture.
    const COMPARES_WITH_FILE: bool;
    /// Whether [`start`](Self::start) makes the VMM keep to [`Launch::disk_rate`].
    const LIMITS_DISK_RATE: bool = false;

    /// The driver of a process that has just been spawned, or that is being adopted.
    fn new(process: VmmProcess) -> io::Result<Self>;

    /// Takes a new process to a running VM: it boots, or loads [`Slot::SavedState`].
    async fn start(&self, launch: &Launch) -> Result<()>;

    /// See [`Machine::connect`].
    async fn connect(&self) -> Result<UnixStream>;

    /// See [`Machine::pause`] and [`Machine::resume`].
    async fn set_paused(&self, paused: bool) -> Result<()>;

    /// See [`Machine::can_wait_for_room`].
    fn can_wait_for_room(&self) -> bool {
        false
    }

    /// See [`Machine::waits_for_room`].
    async fn waits_for_room(&self) -> Result<bool> {
        Ok(false)
    }

    /// Writes the paused VM's device state to [`Slot::NewState`], and its changed pages to their
    /// offsets in `changes`, which is also [`Slot::Changes`]. With `whole`, it writes every page.
    ///
    /// This is called only if the backend declares memory checkpoints.
    async fn capture(&self, _changes: Arc<File>, _whole: bool) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, format!("{} cannot save a VM's memory", Self::NAME)))
    }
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
        File::open(format!("/proc/{}/cwd", self.pid)).map(Sockets)
    }
}

/// A directory that has Unix sockets.
#[derive(Debug)]
pub struct Sockets(pub(crate) File);

impl Sockets {
    /// A path to the socket `name` that is short enough for an address, however deep the directory lies.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

/// A VMM's program and its guest kernel, with the confinement that this host can put it under.
///
/// The program must exit with success when it is given `--version`. It can read its libraries, the
/// firmware of QEMU and its [slots](Slot), and can neither start a process nor reach the network.
#[derive(Debug)]
pub struct Vmm<D> {
    program: PathBuf,
    kernel: Kernel,
    walls: Arc<Walls>,
    driver: PhantomData<D>,
}

/// The confinement that a VMM with this driver is really under.
fn walls_of<D: Driver>(mut walls: Vec<Wall>) -> Vec<Wall> {
    walls.retain(|wall| *wall != Wall::DiskRateLimit || D::LIMITS_DISK_RATE);
    walls
}

impl<D: Driver> Vmm<D> {
    /// Runs `program`, which is an absolute path, to find the best confinement that works. This blocks.
    pub fn new(program: PathBuf, kernel: Kernel) -> Result<Self> {
        Ok(Self { walls: Arc::new(Walls::probe(&program)?), program, kernel, driver: PhantomData })
    }

    /// The same with another build of the program.
    pub(crate) fn with_program(&self, program: PathBuf) -> Self {
        Self {
            program,
            kernel: self.kernel.clone(),
            walls: self.walls.clone(),
            driver: PhantomData,
        }
    }

    /// The answer to [`Isolation::walls`](space_core::Isolation::walls).
    pub fn walls(&self) -> Vec<Wall> {
        walls_of::<D>(self.walls.active())
    }

    /// Opens the files that the VMM of a launch inherits.
    pub async fn prepare(&self, launch: &Launch) -> Result<NewVm<D>> {
        let vmm = self.with_program(self.program.clone());
        let launch = launch.clone();
        blocking(move || vmm.open_files(launch)).await
    }

    /// The answer to [`Isolation::adopt`](space_core::Isolation::adopt).
    pub fn adopt(&self, request: Adopt) -> Result<Option<Box<dyn Machine>>> {
        Vm::<D>::adopt(request)
    }

    /// A VMM that runs as a user of its own must be able to open the file again.
    fn open(&self, path: &Path, write: bool) -> Result<File> {
        let open = || {
            let file = File::options().read(true).write(write).open(path)?;
            let mode = file.metadata()?.permissions().mode();
            if self.walls.examine(Wall::OwnUser).is_ok() && !write && mode & 0o004 == 0 {
                file.set_permissions(PermissionsExt::from_mode(mode | 0o004))?;
            }
            io::Result::Ok(file)
        };
        open().context(|| format!("cannot open {} for the VMM", path.display()))
    }

    fn open_files(&self, launch: Launch) -> Result<NewVm<D>> {
        let directory = File::open(&launch.dir)?;
        let plan = self.walls.plan(&self.program, launch.resources)?;
        let mut launcher = Launcher::new(D::NAME, &self.program, &directory, plan)?;
        launcher.share(Slot::Base, self.open(&launch.base, false)?, READ)?;
        launcher.share(Slot::Disk, self.open(&launch.disk, true)?, WRITE)?;
        let size = launch.resources.memory().as_bytes();
        let mut baseline = None;
        if let Some(checkpoint) = &launch.restore {
            let file = self.open(&checkpoint.join(MEMORY), false)?;
            if file.metadata()?.len() != size {
                return Err(Error::new(ErrorKind::Corrupt, "the memory file has the wrong size"));
            }
            launcher.share(Slot::Memory, file.try_clone()?, READ)?;
            launcher.share(Slot::SavedState, self.open(&checkpoint.join(STATE), false)?, READ)?;
            let checkpoint = checkpoint.clone();
            let memory = file.try_clone()?;
            tokio::task::spawn_blocking(move || prefetch::start(&checkpoint, &memory));
            baseline = Some(file);
        } else {
            File::create_new(launch.dir.join(MEMORY))?.set_len(size)?;
            launcher.share(Slot::Memory, self.open(&launch.dir.join(MEMORY), false)?, READ)?;
            launcher.share(Slot::Kernel, self.open(&self.kernel.image(), false)?, READ)?;
            launcher.give(Slot::Initramfs, self.kernel.initramfs()?);
        }
        let memory = Memory::new(size, baseline, file_in_ram("changes")?)?;
        let state = file_in_ram(STATE)?;
        launcher.give(Slot::Changes, memory.changes.try_clone()?);
        launcher.give(Slot::NewState, state.try_clone()?);
        let saved = Saved { memory: Mutex::new(memory), state };
        Ok(NewVm { launcher, sockets: Sockets(directory), saved, launch, driver: PhantomData })
    }
}

/// A VM whose files are open, and whose process is about to be spawned.
pub struct NewVm<D> {
    launcher: Launcher,
    sockets: Sockets,
    saved: Saved,
    launch: Launch,
    driver: PhantomData<D>,
}

impl<D> fmt::Debug for NewVm<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewVm").field("launch", &self.launch).finish_non_exhaustive()
    }
}

impl<D: Driver> NewVm<D> {
    /// Gives the VMM a socket that already listens, so that there is nothing to poll for. Returns the
    /// path to connect to. A driver finds it again as `name` in [`VmmProcess::sockets`].
    pub fn listen(&mut self, slot: Slot, name: &str) -> Result<PathBuf> {
        let path = self.sockets.path(name);
        self.launcher.give(slot, UnixListener::bind(&path)?);
        Ok(path)
    }

    /// Gives the VMM one more file to read.
    pub fn share(&mut self, slot: Slot, file: File) -> Result<()> {
        self.launcher.share(slot, file, READ)
    }

    /// Spawns the VMM, confined from its first instruction, and has a new driver
    /// [start](Driver::start) it. `init` gets that driver first. On failure no process is left.
    pub async fn spawn(
        self,
        arguments: &[impl AsRef<OsStr>],
        init: impl FnOnce(&mut D),
    ) -> Result<Box<dyn Machine>> {
        let Self { launcher, sockets, saved, launch, .. } = self;
        let process = launcher.spawn(arguments).await?;
        let memory = launch.resources.memory().as_bytes();
        let driver = D::new(VmmProcess { pid: process.confined.pid, memory, sockets });
        // If creating the driver failed because the VMM exited, report the exit instead.
        let mut driver = process.within(Duration::MAX, async { Ok(driver?) }).await?;
        init(&mut driver);
        let vm = Vm { process, driver, saved, directory: launch.dir.clone(), memory };
        if let Err(error) = vm.process.within(vm.timeout(), vm.driver.start(&launch)).await {
            vm.process.kill().await;
            return Err(error.with_console(vm.process.console.tail()));
        }
        Ok(Box::new(vm))
    }
}

#[derive(Debug)]
struct Saved {
    memory: Mutex<Memory>,
    state: File,
}

#[derive(Debug)]
struct Vm<D> {
    process: Process,
    driver: D,
    saved: Saved,
    directory: PathBuf,
    memory: u64,
}

impl<D: Driver> Vm<D> {
    fn adopt(Adopt { dir: directory, .. }: Adopt) -> Result<Option<Box<dyn Machine>>> {
        let Some((note, handle)) = Note::find(&directory)? else { return Ok(None) };
        let pid = note.process.pid;
        let memory = note.memory;
        let adopt = || {
            let baseline = note.open(Slot::Memory.fd())?;
            let state = note.open_in_ram(Slot::NewState.fd())?;
            if note.vmm != D::NAME {
                let message = format!("it runs on {}, and this runtime uses {}", note.vmm, D::NAME);
                return Err(Error::new(ErrorKind::Incompatible, message)
                    .with_remedy("open the home with that backend, and stop its sandboxes first"));
            }
            let saved = Memory::new(memory, Some(baseline), note.open_in_ram(Slot::Changes.fd())?)?;
            let saved = if D::COMPARES_WITH_FILE { saved } else { saved.lost() };
            let saved = Saved { memory: Mutex::new(saved), state };
            let process = Process::adopt(D::NAME, note.process.clone(), handle, note.open(1)?)?;
            let driver =
                D::new(VmmProcess { pid, memory, sockets: Sockets(File::open(&directory)?) })?;
            Ok(Self { process, driver, saved, directory, memory })
        };
        match adopt() {
            Ok(vm) => Ok(Some(Box::new(vm))),
            // A process that is ending has no descriptors, and no program.
            Err(_)
                if std::fs::read_link(format!("/proc/{pid}/exe"))
                    .is_err_and(|gone| gone.kind() == io::ErrorKind::NotFound) =>
            {
                Ok(None)
            }
            Err(error) => Err(error.during(format!("cannot adopt the VMM with process id {pid}"))),
        }
    }

    /// The longest that the VMM may take to answer: enough to copy all memory at 50 MB/s.
    fn timeout(&self) -> Duration {
        Duration::from_secs(60 + (self.memory >> 20) / 50)
    }
}

#[async_trait]
impl<D: Driver> Machine for Vm<D> {
    async fn connect(&self) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.process.within(Duration::MAX, self.driver.connect()).await?))
    }

    async fn pause(&self) -> Result<()> {
        self.process.within(self.timeout(), self.driver.set_paused(true)).await
    }

    async fn resume(&self) -> Result<()> {
        self.process.within(self.timeout(), self.driver.set_paused(false)).await
    }

    async fn capture(&self) -> Result<()> {
        let mut memory = self.saved.memory.lock().await;
        let changes = memory.changes.clone();
        let whole = memory.begin_capture();
        self.process.within(self.timeout(), self.driver.capture(changes, whole)).await?;
        memory.end_capture();
        Ok(())
    }

    async fn save(&self, request: Save<'_>) -> Result<()> {
        self.saved.memory.lock().await.save(request.storage, &request.dir.join(MEMORY)).await?;
        let mut state = self.saved.state.try_clone()?;
        let path = request.dir.join(STATE);
        let copy = move || {
            state.rewind()?;
            match io::copy(&mut state.take(MAX_STATE), &mut File::create_new(path)?)? {
                MAX_STATE => Err(io::Error::other("their state is over the limit of 64 MiB")),
                _ => Ok(()),
            }
        };
        blocking(copy).await.context(|| "cannot save the VM's devices")?;
        let pid = self.process.confined.pid;
        let size = self.memory;
        let directory = request.dir.to_owned();
        let record = blocking(move || prefetch::record(pid, size, &directory));
        record.await.context(|| "cannot note which memory the VM has touched")
    }

    fn can_wait_for_room(&self) -> bool {
        self.driver.can_wait_for_room()
    }

    async fn waits_for_room(&self) -> bool {
        self.process.within(self.timeout(), self.driver.waits_for_room()).await.unwrap_or(false)
    }

    fn release(&self) -> Result<()> {
        let noted =
            Note::write(&self.directory, D::NAME, self.process.confined.clone(), self.memory);
        noted.and_then(|()| self.process.release()).context(|| "cannot release the VMM")
    }

    async fn exited(&self) -> Error {
        self.process.exited().await
    }

    async fn kill(&self) {
        self.process.kill().await;
    }

    fn console(&self) -> String {
        self.process.console.tail()
    }

    fn pid(&self) -> Option<u32> {
        Some(self.process.confined.pid)
    }

    fn walls(&self) -> Vec<Wall> {
        walls_of::<D>(self.process.confined.walls.clone())
    }
}
