//! One sandbox: its sentry and its file server, which live and end together.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    os::fd::AsFd,
    time::Duration,
};

use async_trait::async_trait;
use rustix::fs::MemfdFlags;
use space_core::{
    BeforeCapture, Context, Error, ErrorKind, Machine, MachineUsage, Result, Save, Size, Transport,
    Wall, blocking,
};
use space_gofer::Command;
use space_vmm::kit::Role;
use tokio::{io::AsyncReadExt, net::unix::pipe, sync::Mutex};

use crate::{
    control::printable,
    gofer::Gofer,
    memory::Pages,
    pause::PauseState,
    sentry::Sentry,
    state,
    usage::{self, Meter},
};

/// The files of a checkpoint that have the kernel's objects, and the layout of its memory.
pub(crate) const STATE_FILES: [&str; 2] = ["state", "layout"];

/// How gVisor says that a process still uses a file that was removed.
const REMOVED_FILE_IN_USE: &str = "deleted and invalidated dentries can't be restored";
const NAMING_TIMEOUT: Duration = Duration::from_secs(30);
/// How often memory is measured where a cgroup limits it, and where none does.
const MEMORY_CHECKS: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(100)];
/// How long the daemon gets to end a process, once its guest has more than this beyond its size.
const OVERSHOOT: (Duration, Size) = (Duration::from_secs(10), Size::mib(32));
/// How long the file server gets for its last commit.
const LAST_COMMIT: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Memory {
    pages: Pages,
    /// The state files of a capture that is yet to be saved.
    captured: Option<[File; 2]>,
}

#[derive(Debug)]
pub(crate) struct Sandbox {
    sentry: Sentry,
    gofer: Gofer,
    meter: Meter,
    pause: Mutex<PauseState>,
    memory: Mutex<Memory>,
}

impl Sandbox {
    pub(crate) fn new(sentry: Sentry, gofer: Gofer, pages: Pages, pause: PauseState) -> Self {
        let memory = Memory { pages, captured: None }.into();
        let meter = Meter::new([sentry.process.pid(), gofer.process.pid()]);
        Self { sentry, gofer, meter, pause: pause.into(), memory }
    }

    /// Has the file server commit, and fails if the host has no room for that.
    async fn commit(&self, command: Command) -> Result<()> {
        let done = self.gofer.unless_stalled(self.gofer.obey(command)).await?;
        done.map(drop).ok_or_else(no_room)
    }

    /// Has the paused sentry write its state, and takes its pages in as they come.
    async fn try_capture(&self, memory: &mut Memory) -> Result<()> {
        let in_memory = |name| rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
        let [state, layout] = STATE_FILES.map(|name| in_memory(name).map_err(io::Error::from));
        let files = [state?, layout?];
        let (source, sink) = io::pipe()?;
        let _ = rustix::pipe::fcntl_setpipe_size(&sink, 1 << 20);
        let old = memory.pages.clone();
        let receive = blocking(move || old.remove_unused().map(|()| old.receive(source))?);
        let save = async {
            let sink = sink;
            self.sentry.save([files[0].as_fd(), files[1].as_fd(), sink.as_fd()]).await
        };
        let (pages, saved) = tokio::join!(receive, save);
        // A failure to store the pages also fails the save, and explains it better.
        let pages = pages.map_err(|error| error.during("cannot store the guest's memory"));
        let pages = pages.and_then(|pages| saved.map(|()| pages));
        let pages = pages.inspect_err(|_| _ = memory.pages.remove_unused())?;
        *memory = Memory { pages, captured: Some(files) };
        Ok(())
    }

    /// gVisor cannot save a process that has a removed file open or mapped. So a program in the guest stops
    /// all processes, and moves them to a new name of that file. They stay stopped until it is killed, or
    /// until a restore, which it does not survive.
    async fn capture_after_naming(&self, memory: &mut Memory) -> Result<()> {
        let (output, printed) = io::pipe()?;
        let id = self.sentry.start_naming(printed.as_fd()).await?;
        drop(printed);
        let capture = async {
            let mut complaint = String::new();
            let mut output = pipe::Receiver::from_owned_fd(output.into())?.take(1024);
            self.resume().await?;
            let named = tokio::time::timeout(NAMING_TIMEOUT, output.read_to_string(&mut complaint));
            let is_done = matches!(named.await, Ok(Ok(0)));
            self.pause().await?;
            let captured = if is_done { self.try_capture(memory).await } else { Ok(()) };
            if is_done && !is_about_removed_file(&captured) {
                return captured;
            }
            let reason = captured.err().map_or(printable(complaint.trim()), |it| it.to_string());
            let message =
                format!("gVisor cannot save a process that uses a removed file: {reason}");
            Err(Error::new(ErrorKind::Unsupported, message).with_remedy(
                "end that process, save the disk alone, or use the backend firecracker or qemu",
            ))
        };
        let captured = capture.await;
        self.sentry.kill_in_guest(id).await;
        captured
    }

    /// Returns once the guest has kept more memory than its size, or has taken more than a cgroup would allow.
    async fn outgrown(&self) -> Error {
        let size = self.sentry.resources.memory();
        let most = Role::UserKernel.memory_limit(self.sentry.resources);
        let has_cgroup = self.sentry.process.walls().contains(&Wall::MemoryLimit);
        let interval = MEMORY_CHECKS[usize::from(!has_cgroup)];
        let mut over_for = Duration::ZERO;
        while over_for < OVERSHOOT.0 && (has_cgroup || self.meter.all() <= most) {
            tokio::time::sleep(interval).await;
            let is_over = self.meter.guest().as_bytes() > size.as_bytes() + OVERSHOOT.1.as_bytes();
            let is_running =
                self.pause.try_lock().is_ok_and(|it| matches!(*it, PauseState::Running));
            over_for = if is_over && is_running { over_for + interval } else { Duration::ZERO };
        }
        Error::new(
            ErrorKind::VmFailed,
            format!("its guest has taken more than its {size} of memory"),
        )
        .with_remedy("give the sandbox more memory")
    }
}

fn no_room() -> Error {
    Error::new(
        ErrorKind::StorageFull,
        "the host's disk is too full for what the sandbox has written",
    )
}

fn is_about_removed_file(outcome: &Result<()>) -> bool {
    outcome.as_ref().is_err_and(|error| error.message().contains(REMOVED_FILE_IN_USE))
}

#[async_trait]
impl Machine for Sandbox {
    async fn connect(&self) -> Result<Box<dyn Transport>> {
        self.sentry.directory.channel().context(|| "cannot open the channel")
    }

    async fn pause(&self) -> Result<()> {
        self.pause.lock().await.reach(true, &self.sentry, &self.gofer).await?;
        // The disk of a server that is stalled is as after a crash, and stays so.
        self.gofer.unless_stalled(self.gofer.obey(Command::Hold)).await.map(drop)
    }

    async fn resume(&self) -> Result<()> {
        self.gofer.obey(Command::Release).await?;
        self.pause.lock().await.reach(false, &self.sentry, &self.gofer).await
    }

    async fn before_capture(&self, request: BeforeCapture<'_>) -> Result<()> {
        if request.from_scratch {
            self.memory.lock().await.pages.forget();
        }
        self.commit(Command::Commit).await
    }

    async fn capture(&self) -> Result<()> {
        let mut memory = self.memory.lock().await;
        if self.waits_for_room().await {
            return Err(no_room());
        }
        let mut captured = self.try_capture(&mut memory).await;
        if is_about_removed_file(&captured) {
            captured = self.capture_after_naming(&mut memory).await;
        }
        self.commit(Command::Hold).await.and(captured)
    }

    /// gVisor writes the pages of mapped files back, and leaves them out of its state.
    fn capture_writes_disk(&self) -> bool {
        true
    }

    async fn save(&self, request: Save<'_>) -> Result<()> {
        let mut memory = self.memory.lock().await;
        let files = memory.captured.take().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        let directory = request.dir.to_owned();
        let pages = memory.pages.clone();
        let write = move || {
            let [state, layout] = files.map(|mut file| {
                let mut content = Vec::new();
                file.rewind().and_then(|()| file.read_to_end(&mut content)).map(|_| content)
            });
            for (content, name) in [state::mend(&state?)?, layout?].iter().zip(STATE_FILES) {
                File::create_new(directory.join(name))?.write_all(content)?;
            }
            pages.remove_unused()
        };
        blocking(write).await?;
        memory.pages.save(request.dir, request.storage).await
    }

    async fn usage(&self) -> Result<Option<MachineUsage>> {
        let pids = [self.sentry.process.pid(), self.gofer.process.pid()];
        let cpu = blocking(move || usage::cpu(pids)).await;
        Ok(Some(MachineUsage::new(cpu, self.meter.all())))
    }

    fn can_wait_for_room(&self) -> bool {
        true
    }

    async fn waits_for_room(&self) -> bool {
        self.gofer.obey(Command::Stall).await.unwrap_or(false)
    }

    fn release(&self) -> Result<()> {
        let directory = &self.sentry.directory.path;
        // A file server whose sentry has died ends by itself.
        self.gofer.process.release(Role::Helper, directory)?;
        self.sentry.process.release(Role::UserKernel, directory)
    }

    async fn exited(&self) -> Error {
        let gofer_failed = async {
            match self.gofer.process.exit_code().await {
                // It has seen the sentry end.
                Some(0) => std::future::pending().await,
                _ => self.gofer.process.exited().await,
            }
        };
        let reason = tokio::select! {
            biased;
            reason = self.sentry.process.exited() => reason,
            reason = gofer_failed => reason,
            reason = self.outgrown() => reason,
        };
        self.sentry.process.kill().await;
        let _ = tokio::time::timeout(LAST_COMMIT, self.gofer.process.exited()).await;
        self.gofer.process.kill().await;
        reason
    }

    async fn kill(&self) {
        tokio::join!(biased; self.sentry.process.kill(), self.gofer.process.kill());
    }

    fn console(&self) -> String {
        [self.sentry.process.console(), self.gofer.process.console()].join("\n").trim().into()
    }

    fn pid(&self) -> Option<u32> {
        Some(self.sentry.process.pid())
    }

    fn walls(&self) -> Vec<Wall> {
        self.sentry.process.walls()
    }
}
