//! Starts a confined VMM with its files, or finds one that an earlier runtime has left.

use std::{
    fmt,
    fs::File,
    io,
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use space_core::{Adopt, Context, Launch, Machine, Result, Wall, blocking, lock};

use super::{Driver, Running, STATE, Slot, Sockets, Vm, VmmProcess, saver::Saver};
use crate::{
    adoption::{NOTE, Note},
    kernel::Kernel,
    memory::{
        self, Base, Changes, GuestMemory, Image, ON_DISK, Restored, Staging, Writer, file_in_ram,
        pages_in, path_of, prefetch,
    },
    process::{Launcher, Process},
    programs::Program,
    walls::{READ, RESIZE, Role, WRITE, Walls},
};

/// The file of zeros that a booting VM maps. A guest's memory is found in its VMM by this name.
const ZEROS: &str = "memory";

/// A VMM's program and its guest kernel, with the confinement that this host can put it under.
///
/// The program must exit with success when it is given `--version`. It can read its libraries, the
/// firmware of QEMU and its [slots](Slot), and can neither start a process nor reach the network.
#[derive(Debug)]
pub struct Vmm<D: Driver> {
    program: PathBuf,
    pub(super) shared: Arc<Shared<D>>,
}

#[derive(Debug)]
pub(super) struct Shared<D: Driver> {
    kernel: Kernel,
    walls: Walls,
    settings: D::Settings,
    pub(super) restored: Arc<Restored>,
    /// Whether pages can be written into its processes.
    takes_pages: bool,
}

/// The confinement that a VMM with this driver is really under.
pub(super) fn walls_of<D: Driver>(mut walls: Vec<Wall>) -> Vec<Wall> {
    walls.retain(|wall| *wall != Wall::DiskRateLimit || D::LIMITS_DISK_RATE);
    walls
}

/// The files of a new process, other than its disks.
pub(super) struct Files {
    /// `None` for a cold boot.
    pub(super) base: Option<Arc<Base>>,
    pub(super) saved_state: SavedState,
    pub(super) new_state: Arc<File>,
    pub(super) changes: Changes,
    pub(super) has_second_sockets: bool,
}

pub(super) enum SavedState {
    /// That of the checkpoint in the launch, if it has one.
    OfLaunch,
    /// What the VM's present process will have written as its new state.
    NextCapture,
}

impl<D: Driver> Vmm<D> {
    const WRITER: Writer = if D::LOGS_WRITES { Writer::Vmm } else { Writer::Runtime };

    /// Runs `program`, which is an absolute path, to find the best confinement that works. This blocks.
    pub fn new(program: PathBuf, kernel: Kernel, settings: D::Settings) -> Result<Self> {
        let walls = Walls::probe(&program, Role::Vmm)?;
        let takes_pages = memory::may_write_to_children();
        let shared = Shared { kernel, walls, settings, restored: Arc::default(), takes_pages };
        Ok(Self { program, shared: shared.into() })
    }

    /// The same with another build of the program.
    pub(crate) fn with_program(&self, program: PathBuf) -> Self {
        Self { program, shared: self.shared.clone() }
    }

    fn duplicate(&self) -> Self {
        self.with_program(self.program.clone())
    }

    /// The answer to [`Isolation::walls`](space_core::Isolation::walls).
    pub fn walls(&self) -> Vec<Wall> {
        walls_of::<D>(self.shared.walls.active(Role::Vmm))
    }

    /// The answer to [`Isolation::start`](space_core::Isolation::start). The VMM is confined from its
    /// first instruction.
    pub async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        let size = launch.resources.memory().as_bytes();
        let mut image = Image::new(size, None);
        let mut siblings = None;
        if let Some(checkpoint) = launch.restore.clone() {
            let Shared { restored, takes_pages, .. } = &*self.shared;
            let storage = launch.storage.as_deref();
            let opened =
                restored.open(&checkpoint, size, &launch.dir, storage, *takes_pages).await?;
            (image, siblings) = (opened.0, Some(opened.1));
            let base = image.base.clone();
            tokio::task::spawn_blocking(move || {
                let blocks = prefetch::read(&checkpoint, size)?;
                base.map_or(Ok(()), |base| prefetch::start(&blocks, &base.file))
            });
        }
        let state = Arc::new(file_in_ram(STATE)?);
        let changes = Changes::new(file_in_ram("changes")?, size, Self::WRITER)?;
        let files = Files {
            base: image.base.clone(),
            saved_state: SavedState::OfLaunch,
            new_state: state.clone(),
            changes: changes.clone(),
            has_second_sockets: false,
        };
        let running = self.spawn(&launch, files).await?;
        let Running { process, driver, .. } = &running;
        let start = async {
            if launch.restore.is_none() {
                return driver.boot(&launch).await;
            }
            running.begin_restore(&image).await?;
            driver.finish_restore(&launch).await?;
            driver.set_paused(false).await
        };
        if let Err(error) = process.within(running.timeout(), start).await {
            process.kill().await;
            return Err(error.with_console(process.console.tail()));
        }
        let staging = Staging::new(changes, Some(launch.dir.join(ON_DISK)));
        let saver =
            Saver::new(self.duplicate(), launch.dir.clone(), Some(launch), image, staging, state);
        Ok(Box::new(Vm::new(running, saver, siblings)))
    }

    pub(super) async fn spawn(&self, launch: &Launch, files: Files) -> Result<Running<D>> {
        let mapped = files.base.clone();
        let has_second_sockets = files.has_second_sockets;
        let vmm = self.duplicate();
        let launch = launch.clone();
        let mut vm = blocking(move || vmm.open_files(launch, files)).await?;
        let arguments = D::arguments(&self.shared.settings, &mut vm).await?;

        let NewVm { launcher, sockets, launch, .. } = vm;
        let process = launcher.spawn(&arguments).await?;
        let size = launch.resources.memory().as_bytes();
        let driver = D::new(VmmProcess { pid: process.confined.pid, memory: size, sockets });
        // If creating the driver failed because the VMM exited, report the exit instead.
        let driver = process.within(Duration::MAX, async { Ok(driver?) }).await?;
        Ok(Running { process, driver, size, mapped, has_second_sockets, comparer: Arc::default() })
    }

    /// A VMM that runs as a user of its own must be able to open the file again.
    fn open(&self, path: &Path, write: bool) -> Result<File> {
        let open = || {
            let file = File::options().read(true).write(write).open(path)?;
            let mode = file.metadata()?.permissions().mode();
            if self.shared.walls.examine(Wall::OwnUser).is_ok() && !write && mode & 0o004 == 0 {
                file.set_permissions(PermissionsExt::from_mode(mode | 0o004))?;
            }
            io::Result::Ok(file)
        };
        open().context(|| format!("cannot open {} for the VMM", path.display()))
    }

    fn open_files(&self, launch: Launch, files: Files) -> Result<NewVm> {
        let Shared { walls, kernel, .. } = &*self.shared;
        let directory = File::open(&launch.dir)?;
        let program = Program::At(self.program.clone());
        let mut launcher =
            walls.launcher(D::NAME, &program, Role::Vmm, &launch.dir, launch.resources)?;
        launcher.share(Slot::Base, self.open(&launch.base, false)?, READ)?;
        launcher.share(Slot::Disk, self.open(&launch.disk, true)?, WRITE)?;
        if let Some(base) = &files.base {
            launcher.share(Slot::Memory, self.open(&path_of(&base.file), false)?, READ)?;
        } else {
            let zeros = launch.dir.join(ZEROS);
            File::create_new(&zeros)?.set_len(launch.resources.memory().as_bytes())?;
            launcher.share(Slot::Memory, self.open(&zeros, false)?, READ)?;
            launcher.share(Slot::Kernel, self.open(&kernel.image(), false)?, READ)?;
            launcher.give(Slot::Initramfs, kernel.initramfs()?);
        }
        match (files.saved_state, &launch.restore) {
            (SavedState::NextCapture, _) => {
                launcher.give(Slot::SavedState, files.new_state.try_clone()?)
            }
            (SavedState::OfLaunch, Some(checkpoint)) => launcher.share(
                Slot::SavedState,
                self.open(&checkpoint.join(STATE), false)?,
                READ,
            )?,
            (SavedState::OfLaunch, None) => {}
        }
        launcher.give(Slot::NewState, files.new_state.try_clone()?);
        if D::LOGS_WRITES {
            launcher.give(Slot::Changes, files.changes.file.try_clone()?);
            let on_disk = File::create(launch.dir.join(ON_DISK))?;
            launcher.share(Slot::ChangesOnDisk, on_disk, WRITE | RESIZE)?;
        }
        let sockets = Sockets { directory, is_second: files.has_second_sockets };
        Ok(NewVm { launcher, sockets, launch, program: self.program.clone() })
    }

    /// The answer to [`Isolation::compact`](space_core::Isolation::compact).
    pub async fn compact(&self, checkpoint: &Path, to: space_core::Save<'_>) -> Result<bool> {
        if !self.shared.restored.flatten(checkpoint, to.dir, to.storage).await? {
            return Ok(false);
        }
        for name in
            [STATE, prefetch::TOUCHED].into_iter().filter(|name| checkpoint.join(name).exists())
        {
            to.storage.clone_file(&File::open(checkpoint.join(name))?, &to.dir.join(name)).await?;
        }
        Ok(true)
    }

    /// The answer to [`Isolation::adopt`](space_core::Isolation::adopt).
    pub fn adopt(&self, request: Adopt) -> Result<Option<Box<dyn Machine>>> {
        let Some((note, handle)) = Note::find(&request.dir.join(NOTE))? else { return Ok(None) };
        let pid = note.process.pid;
        match self.adopt_process(request, &note, handle) {
            Ok(vm) => Ok(Some(Box::new(vm))),
            Err(_) if note.is_ending() => Ok(None),
            Err(error) => Err(error.during(format!("cannot adopt the VMM with process id {pid}"))),
        }
    }

    fn adopt_process(
        &self,
        request: Adopt,
        note: &Note,
        handle: std::os::fd::OwnedFd,
    ) -> Result<Vm<D>> {
        let Adopt { dir: directory, launch, .. } = request;
        note.check_name(D::NAME)?;
        let size = note.memory;
        let file = note.open(Slot::Memory.fd())?;
        let state = note.open_in_ram(Slot::NewState.fd())?;
        let changes = match D::LOGS_WRITES {
            true => note.open_in_ram(Slot::Changes.fd())?,
            false => file_in_ram("changes")?,
        };
        let bases = &self.shared.restored.bases;
        let mapped = note.base.map(|noted| bases.adopt(file, noted)).transpose()?.flatten();
        let image = Image::new(size, mapped.clone());
        let on_disk = Some(directory.join(ON_DISK)).filter(|it| !D::LOGS_WRITES || it.exists());
        // The last runtime may have ended with pages in there.
        on_disk.as_ref().filter(|it| it.exists()).map(File::create).transpose()?;
        let staging = Staging::new(Changes::new(changes, size, Self::WRITER)?, on_disk);
        let sockets =
            Sockets { directory: File::open(&directory)?, is_second: note.has_second_sockets };
        let mut saver =
            Saver::new(self.duplicate(), directory, launch, image, staging, state.into());
        // A VMM's own log began at a capture that is no longer known.
        saver.needs_whole_capture = D::LOGS_WRITES || mapped.is_none();

        let process = Process::from_note(D::NAME, note, handle)?;
        let driver = D::new(VmmProcess { pid: note.process.pid, memory: size, sockets })?;
        let has_second_sockets = note.has_second_sockets;
        let running =
            Running { process, driver, size, mapped, has_second_sockets, comparer: Arc::default() };
        Ok(Vm::new(running, saver, None).adopted(note.earlier_cpu))
    }
}

impl<D: Driver> Running<D> {
    /// Has a new process map the base of `image`, and writes the log into it.
    pub(super) async fn begin_restore(&self, image: &Image) -> Result<()> {
        self.driver.begin_restore().await?;
        if image.logged() == 0 {
            return Ok(());
        }
        let image = image.clone();
        let comparer = self.comparer.clone();
        let pid = self.process.confined.pid;
        let size = self.size;
        let write = move || {
            let renewed = pages_in(D::RENEWED_MEMORY.start)..pages_in(D::RENEWED_MEMORY.end);
            let mut comparer = lock(&comparer);
            GuestMemory::whole(pid, size)?.write_log(&image, &renewed, |pages, content| {
                if !D::LOGS_WRITES {
                    comparer.note(pages, content);
                }
            })
        };
        blocking(write).await.context(|| "cannot write the saved pages into the VM's memory")
    }
}

/// A VM whose files are open, and whose process is about to be spawned.
pub struct NewVm {
    launcher: Launcher,
    sockets: Sockets,
    launch: Launch,
    program: PathBuf,
}

impl fmt::Debug for NewVm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewVm").field("launch", &self.launch).finish_non_exhaustive()
    }
}

impl NewVm {
    /// What the VM is to be. The VMM knows the files in that only as [slots](Slot).
    pub fn launch(&self) -> &Launch {
        &self.launch
    }

    /// The VMM's program.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Gives the VMM a socket that already listens, so that there is nothing to poll for. A driver
    /// finds it as `name` in [`VmmProcess::sockets`].
    pub fn listen(&mut self, slot: Slot, name: &str) -> Result<()> {
        let path = self.sockets.path(name);
        memory::remove_if_present(&path)?;
        self.launcher.give(slot, UnixListener::bind(&path)?);
        Ok(())
    }

    /// Gives the VMM one more file to read.
    pub fn share(&mut self, slot: Slot, file: File) -> Result<()> {
        self.launcher.share(slot, file, READ)
    }
}
