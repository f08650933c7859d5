//! What the two backends have in common: the files of a VM, and how it is saved.

use std::{
    fmt,
    fs::File,
    io::{self, Read, Seek},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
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

/// The part of a [`Machine`] that differs from one VMM to the next.
#[async_trait]
pub(crate) trait Driver: Sized + fmt::Debug + Send + Sync + 'static {
    const NAME: &str;
    /// Whether a capture finds all that differs from the mapped memory file, and not only what has
    /// changed since the capture before.
    const COMPARES_WITH_FILE: bool;

    /// The driver of a process that runs, from the VM's `directory`.
    fn new(directory: Sockets, process: &Process, memory: u64) -> io::Result<Self>;

    /// Takes the new process to a running VM.
    async fn start(&self, launch: &Launch) -> Result<()>;

    async fn connect(&self) -> Result<UnixStream>;

    async fn set_paused(&self, paused: bool) -> Result<()>;

    /// See [`Machine::can_wait_for_room`].
    fn can_wait_for_room(&self) -> bool {
        false
    }

    /// See [`Machine::waits_for_room`].
    async fn waits_for_room(&self) -> Result<bool> {
        Ok(false)
    }

    /// Writes device state to [`Slot::NewState`], and pages to `changes`: all of them if `whole`.
    async fn capture(&self, changes: Arc<File>, whole: bool) -> Result<()>;
}

/// A directory, by a path that is short enough for a socket's address.
#[derive(Debug)]
pub(crate) struct Sockets(pub(crate) File);

impl Sockets {
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

/// The files of a VM that is about to start.
pub(crate) struct Files {
    pub(crate) launcher: Launcher,
    pub(crate) sockets: Sockets,
    pub(crate) saved: Saved,
}

#[derive(Debug)]
pub(crate) struct Saved {
    memory: Mutex<Memory>,
    state: File,
}

impl Files {
    /// Opens everything that the VMM is to inherit.
    pub(crate) async fn open(
        name: &'static str,
        program: &Path,
        kernel: &Kernel,
        walls: &Arc<Walls>,
        launch: &Launch,
    ) -> Result<Self> {
        let (program, kernel, launch) = (program.to_owned(), kernel.clone(), launch.clone());
        let walls = walls.clone();
        blocking(move || Self::open_now(name, &program, &kernel, &walls, &launch)).await
    }

    fn open_now(
        name: &'static str,
        program: &Path,
        kernel: &Kernel,
        walls: &Walls,
        launch: &Launch,
    ) -> Result<Self> {
        let is_foreign = walls.examine(Wall::OwnUser).is_ok();
        let open = |path: &Path, write: bool| {
            let open = || {
                let file = File::options().read(true).write(write).open(path)?;
                let mode = file.metadata()?.permissions().mode();
                if is_foreign && !write && mode & 0o004 == 0 {
                    file.set_permissions(PermissionsExt::from_mode(mode | 0o004))?;
                }
                io::Result::Ok(file)
            };
            open().context(|| format!("cannot open {} for the VMM", path.display()))
        };
        let (directory, plan) = (File::open(&launch.dir)?, walls.plan(program, launch.resources)?);
        let mut launcher = Launcher::new(name, program, &directory, plan)?;
        launcher.share(Slot::Base, open(&launch.base, false)?, READ)?;
        launcher.share(Slot::Disk, open(&launch.disk, true)?, WRITE)?;
        let size = launch.resources.memory().as_bytes();
        let mut baseline = None;
        if let Some(checkpoint) = &launch.restore {
            let file = open(&checkpoint.join(MEMORY), false)?;
            if file.metadata()?.len() != size {
                return Err(Error::new(ErrorKind::Corrupt, "the memory file has the wrong size"));
            }
            launcher.share(Slot::Memory, file.try_clone()?, READ)?;
            launcher.share(Slot::SavedState, open(&checkpoint.join(STATE), false)?, READ)?;
            let (checkpoint, memory) = (checkpoint.clone(), file.try_clone()?);
            tokio::task::spawn_blocking(move || prefetch::start(&checkpoint, &memory));
            baseline = Some(file);
        } else {
            let zeros = File::create_new(launch.dir.join(MEMORY))?;
            zeros.set_len(size)?;
            launcher.share(Slot::Memory, open(&launch.dir.join(MEMORY), false)?, READ)?;
            launcher.share(Slot::Kernel, open(&kernel.image(), false)?, READ)?;
            launcher.give(Slot::Initramfs, kernel.initramfs()?);
        }
        let (memory, state) =
            (Memory::new(size, baseline, file_in_ram("changes")?)?, file_in_ram(STATE)?);
        launcher.give(Slot::Changes, memory.changes.try_clone()?);
        launcher.give(Slot::NewState, state.try_clone()?);
        let saved = Saved { memory: Mutex::new(memory), state };
        Ok(Self { launcher, sockets: Sockets(directory), saved })
    }
}

#[derive(Debug)]
pub(crate) struct Vm<D> {
    process: Process,
    driver: D,
    saved: Saved,
    directory: PathBuf,
    memory: u64,
}

impl<D: Driver> Vm<D> {
    pub(crate) async fn start(
        process: Process,
        driver: io::Result<D>,
        saved: Saved,
        launch: &Launch,
    ) -> Result<Box<dyn Machine>> {
        let driver = process.within(Duration::MAX, async { Ok(driver?) }).await?;
        let (directory, memory) = (launch.dir.clone(), launch.resources.memory().as_bytes());
        let vm = Self { process, driver, saved, directory, memory };
        if let Err(error) = vm.process.within(vm.patience(), vm.driver.start(launch)).await {
            vm.process.kill().await;
            return Err(error.with_console(vm.process.console.tail()));
        }
        Ok(Box::new(vm))
    }

    pub(crate) fn adopt(Adopt { dir: directory, .. }: Adopt) -> Result<Option<Box<dyn Machine>>> {
        let Some((note, handle)) = Note::find(&directory)? else { return Ok(None) };
        let (pid, memory) = (note.process.pid, note.memory);
        let adopt = || {
            let (baseline, state) =
                (note.open(Slot::Memory as i32)?, note.open_in_ram(Slot::NewState as i32)?);
            if note.vmm != D::NAME {
                let message = format!("it runs on {}, and this runtime uses {}", note.vmm, D::NAME);
                return Err(Error::new(ErrorKind::Incompatible, message)
                    .with_remedy("open the home with that backend, and stop its sandboxes first"));
            }
            let saved =
                Memory::new(memory, Some(baseline), note.open_in_ram(Slot::Changes as i32)?)?;
            let saved = if D::COMPARES_WITH_FILE { saved } else { saved.lost() };
            let saved = Saved { memory: Mutex::new(saved), state };
            let process = Process::adopt(D::NAME, &note, handle)?;
            let driver = D::new(Sockets(File::open(&directory)?), &process, memory)?;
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
    fn patience(&self) -> Duration {
        Duration::from_secs(60 + (self.memory >> 20) / 50)
    }
}

#[async_trait]
impl<D: Driver> Machine for Vm<D> {
    async fn connect(&self) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.process.within(Duration::MAX, self.driver.connect()).await?))
    }

    async fn pause(&self) -> Result<()> {
        self.process.within(self.patience(), self.driver.set_paused(true)).await
    }

    async fn resume(&self) -> Result<()> {
        self.process.within(self.patience(), self.driver.set_paused(false)).await
    }

    async fn capture(&self) -> Result<()> {
        let mut memory = self.saved.memory.lock().await;
        let (changes, whole) = (memory.changes.clone(), memory.begin_capture());
        self.process.within(self.patience(), self.driver.capture(changes, whole)).await?;
        memory.end_capture();
        Ok(())
    }

    async fn save(&self, request: Save<'_>) -> Result<()> {
        self.saved.memory.lock().await.save(request.storage, &request.dir.join(MEMORY)).await?;
        let (mut state, path) = (self.saved.state.try_clone()?, request.dir.join(STATE));
        let copy = move || {
            state.rewind()?;
            match io::copy(&mut state.take(MAX_STATE), &mut File::create_new(path)?)? {
                MAX_STATE => Err(io::Error::other("their state is over the limit of 64 MiB")),
                _ => Ok(()),
            }
        };
        blocking(copy).await.context(|| "cannot save the VM's devices")?;
        let (pid, size, directory) = (self.process.walled.pid, self.memory, request.dir.to_owned());
        let record = blocking(move || prefetch::record(pid, size, &directory));
        record.await.context(|| "cannot note which memory the VM has touched")
    }

    fn can_wait_for_room(&self) -> bool {
        self.driver.can_wait_for_room()
    }

    async fn waits_for_room(&self) -> bool {
        self.process.within(self.patience(), self.driver.waits_for_room()).await.unwrap_or(false)
    }

    fn release(&self) -> Result<()> {
        let noted = Note::write(&self.directory, D::NAME, self.process.walled.clone(), self.memory);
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
        Some(self.process.walled.pid)
    }

    fn walls(&self) -> Vec<Wall> {
        self.process.walled.walls.clone()
    }
}
