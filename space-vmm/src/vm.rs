//! What the two backends have in common: the files of a VM, and how it is saved.

use std::{
    fmt,
    fs::File,
    io::{self, Read, Seek},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use space_core::{Context, Error, ErrorKind, Launch, Machine, Result, Save, Transport, blocking};
use tokio::{net::UnixStream, sync::Mutex};

use crate::{
    confine::{READ, WRITE},
    kernel::Kernel,
    memory::{Memory, file_in_ram},
    process::{Launcher, Process, Slot},
};

const MEMORY: &str = "memory";
const STATE: &str = "state";
const MAX_STATE: u64 = 64 << 20;

/// The part of a [`Machine`] that differs from one VMM to the next.
#[async_trait]
pub(crate) trait Driver: fmt::Debug + Send + Sync + 'static {
    /// Takes the new process to a running VM.
    async fn start(&self, launch: &Launch) -> Result<()>;

    async fn connect(&self) -> Result<UnixStream>;

    async fn set_paused(&self, paused: bool) -> Result<()>;

    /// Writes device state to [`Slot::NewState`], and pages to `changes`: all of them if `whole`.
    async fn capture(&self, changes: Arc<File>, whole: bool) -> Result<()>;
}

/// A VM's directory, by a path that is short enough for a socket's address.
#[derive(Debug)]
pub(crate) struct Sockets(File);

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
        launch: &Launch,
    ) -> Result<Self> {
        let (program, kernel, launch) = (program.to_owned(), kernel.clone(), launch.clone());
        blocking(move || Self::open_now(name, &program, &kernel, &launch)).await
    }

    fn open_now(
        name: &'static str,
        program: &Path,
        kernel: &Kernel,
        launch: &Launch,
    ) -> Result<Self> {
        let open = |path: &Path, write| {
            let file = File::options().read(true).write(write).open(path);
            file.context(|| format!("cannot open {}", path.display()))
        };
        let directory = open(&launch.dir, false)?;
        let mut launcher = Launcher::new(name, program, &directory)?;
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
            baseline = Some(file);
        } else {
            let zeros = File::create_new(launch.dir.join(MEMORY))?;
            zeros.set_len(size)?;
            launcher.share(Slot::Memory, open(&launch.dir.join(MEMORY), false)?, READ)?;
            launcher.share(Slot::Kernel, open(&kernel.image(), false)?, READ)?;
            launcher.give(Slot::Initramfs, kernel.initramfs()?);
        }
        let (memory, state) = (Memory::new(size, baseline)?, file_in_ram(STATE)?);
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
    /// The longest that the VMM may take to answer.
    patience: Duration,
}

impl<D: Driver> Vm<D> {
    pub(crate) async fn start(
        process: Process,
        driver: D,
        saved: Saved,
        launch: &Launch,
    ) -> Result<Box<dyn Machine>> {
        // Enough to copy all memory at 50 MB/s.
        let patience = Duration::from_secs(60 + launch.resources.memory().as_mib() / 50);
        if let Err(error) = process.within(patience, driver.start(launch)).await {
            process.kill().await;
            return Err(error.with_console(process.console.tail()));
        }
        Ok(Box::new(Self { process, driver, saved, patience }))
    }
}

#[async_trait]
impl<D: Driver> Machine for Vm<D> {
    async fn connect(&self) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.process.within(Duration::MAX, self.driver.connect()).await?))
    }

    async fn pause(&self) -> Result<()> {
        self.process.within(self.patience, self.driver.set_paused(true)).await
    }

    async fn resume(&self) -> Result<()> {
        self.process.within(self.patience, self.driver.set_paused(false)).await
    }

    async fn capture(&self) -> Result<()> {
        let mut memory = self.saved.memory.lock().await;
        let (changes, whole) = (memory.changes.clone(), memory.begin_capture());
        self.process.within(self.patience, self.driver.capture(changes, whole)).await?;
        memory.end_capture();
        Ok(())
    }

    async fn save(&self, request: Save<'_>) -> Result<()> {
        self.saved.memory.lock().await.save(request.storage, &request.dir.join(MEMORY)).await?;
        let (mut state, path) = (self.saved.state.try_clone()?, request.dir.join(STATE));
        let copy = move || {
            state.rewind()?;
            io::copy(&mut state.take(MAX_STATE), &mut File::create_new(path)?).map(drop)
        };
        blocking(copy).await.context(|| "cannot save the VM's devices")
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
        Some(self.process.pid)
    }
}
