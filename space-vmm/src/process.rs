//! A confined VMM process that cannot outlive its owner, unless it is released.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, PipeReader, PipeWriter},
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::process::ExitStatusExt,
    },
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use command_fds::{CommandFdExt, FdMapping};
use landlock::{AccessFs, BitFlags};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};
use space_core::{Context, Error, ErrorKind, Result, Wall, blocking};
use tokio::{io::unix::AsyncFd, net::unix::pipe, process::Command, sync::watch};

use crate::{
    console::Console,
    walls::{self, Plan},
};

const F_SETSIG: libc::c_int = 10;
/// What the sockets of a process that is ending give, and its files in `/proc`.
const SIGNS_OF_EXIT: [ErrorKind; 4] =
    [ErrorKind::Io, ErrorKind::Unavailable, ErrorKind::NotFound, ErrorKind::PermissionDenied];
/// How long such an error waits for the VMM's exit, which would explain it better.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// The descriptors that a VMM inherits. It knows its files by these numbers alone, so the paths
/// in its saved state are right wherever that is restored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Slot {
    /// The read-only root filesystem, which must be attached as a read-only virtio disk.
    Base = 100,
    /// The writable disk, which must be a virtio disk too.
    Disk,
    /// Its memory, which the VMM must map privately. For a cold boot this is all zeros.
    Memory,
    /// For a cold boot, the kernel as an uncompressed ELF file.
    Kernel,
    /// For a cold boot, the initramfs, which has the daemon.
    Initramfs,
    /// For a restore, the device state to load.
    SavedState,
    /// Where a capture writes device state.
    NewState,
    /// Where a VMM that logs writes saves the changed pages.
    Changes,
    /// Free for a socket by which the VMM is controlled.
    Control,
    /// Free for a socket that leads to the guest's daemon.
    Channel,
    /// Free for a file of the VMM's own, such as its seccomp filter.
    Extra = 112,
    /// Takes the place of [`Changes`](Self::Changes), which is in RAM, while the host is short of that.
    ChangesOnDisk,
}

/// The pipe that makes the kernel kill the VMM when its runtime exits.
const LIFELINE: RawFd = 110;
/// The reading end of its console.
const OUTPUT: RawFd = 111;

impl Slot {
    /// Its number in the VMM.
    pub fn fd(self) -> RawFd {
        self as RawFd
    }

    /// The path by which the VMM opens it.
    pub fn path(self) -> String {
        format!("/proc/self/fd/{}", self.fd())
    }
}

pub(crate) struct Launcher {
    name: &'static str,
    program: PathBuf,
    directory: File,
    plan: Plan,
    descriptors: Vec<FdMapping>,
}

impl Launcher {
    pub(crate) fn new(
        name: &'static str,
        program: &Path,
        directory: &File,
        mut plan: Plan,
    ) -> Result<Self> {
        plan.allow(directory, walls::LISTEN)?;
        let program = program.to_owned();
        let directory = directory.try_clone()?;
        Ok(Self { name, program, directory, plan, descriptors: Vec::new() })
    }

    /// Hands over a socket, or a file that lives in memory.
    pub(crate) fn give(&mut self, slot: Slot, descriptor: impl Into<OwnedFd>) {
        self.map(slot.fd(), descriptor.into());
    }

    fn map(&mut self, child_fd: RawFd, parent_fd: OwnedFd) {
        self.descriptors.push(FdMapping { parent_fd, child_fd });
    }

    /// Hands over a file, with the right to open it again.
    pub(crate) fn share(
        &mut self,
        slot: Slot,
        file: File,
        access: BitFlags<AccessFs>,
    ) -> Result<()> {
        self.plan.allow(&file, access)?;
        self.give(slot, file);
        Ok(())
    }

    pub(crate) async fn spawn(mut self, arguments: &[impl AsRef<OsStr>]) -> Result<Process> {
        let (output, printed) = io::pipe()?;
        let (tether, lifeline) = io::pipe()?;
        // While no runtime reads, a line on its console would be a SIGPIPE, which ends Firecracker.
        self.map(OUTPUT, output.try_clone()?.into());
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        let tether_fd = tether.as_raw_fd();
        self.map(LIFELINE, tether.try_clone()?.into());
        let (confinement, limits) = self.plan.seal()?;
        let directory = self.directory;
        let prepare = move || {
            rustix::process::setsid()?;
            rustix::process::fchdir(&directory)?;
            tie_to_owner(tether_fd)?;
            // Under Yama, only this lets a runtime that is not its parent read the guest's memory.
            let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
            confinement.enter()
        };
        let mut command = Command::new(&self.program);
        command.args(arguments).env_clear();
        command.stdin(Stdio::null()).stdout(printed.try_clone()?).stderr(printed);
        // SAFETY: `prepare` makes system calls and nothing else, which is safe after a fork.
        unsafe { command.pre_exec(prepare) };
        command.fd_mappings(self.descriptors).map_err(io::Error::other)?;
        // Handing descriptors over takes numbers that are above the limit.
        let lowered = limits.clone();
        // SAFETY: as above.
        unsafe { command.pre_exec(move || lowered.lower()) };
        let mut child = blocking(move || command.spawn())
            .await
            .context(|| format!("cannot run {}", self.program.display()))?;

        let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
        let pid = pid.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        let handle =
            rustix::process::pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from)?;
        let pid = pid.as_raw_pid().cast_unsigned();
        let confined =
            ConfinedProcess { pid, walls: limits.walls.clone(), cgroups: limits.cgroups(pid) };
        // Apply the cgroups while the guest starts, and kill the VMM if that fails.
        let status = async move {
            let imposed = blocking(move || limits.impose(pid)).await;
            let is_running = imposed.is_err() && matches!(child.try_wait(), Ok(None));
            match imposed {
                Err(error) if is_running => child.kill().await.and(Err(error.into())),
                _ => child.wait().await,
            }
        };
        let process = Process::watch(self.name, confined, handle, output, status);
        Ok(Process { lifeline: Some((tether, lifeline)), ..process })
    }
}

/// Has the kernel kill the calling process when the pipe's other end closes, as it does when the
/// owner dies. A parent-death signal would follow the thread that forked, which may retire at any
/// time. Every descriptor that is not handed over on purpose is closed too.
fn tie_to_owner(pipe: RawFd) -> io::Result<()> {
    // SAFETY: none of these calls takes a pointer or closes a descriptor before `exec`.
    let failed = unsafe {
        libc::fcntl(pipe, libc::F_SETOWN, libc::getpid()) != 0
            || libc::fcntl(pipe, F_SETSIG, libc::SIGKILL) != 0
            || libc::fcntl(pipe, libc::F_SETFL, libc::O_ASYNC) != 0
            || libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn explain(name: &str, status: io::Result<ExitStatus>, console: &Console) -> Error {
    // Whatever sent that signal, the console does not explain it.
    let was_killed = status.as_ref().is_ok_and(|it| it.signal() == Some(libc::SIGKILL));
    let tail = if was_killed && console.panic().is_none() { String::new() } else { console.tail() };
    let message = match (console.panic(), status) {
        (Some(reason), _) => format!("the guest's kernel panicked: {reason}"),
        (None, Ok(status)) if status.success() => "the guest shut down".to_owned(),
        (None, Ok(status)) => format!("{name} ended ({status})"),
        (None, Err(error)) => format!("{name} is gone: {error}"),
    };
    Error::new(ErrorKind::VmFailed, message).with_console(tail)
}

/// A process, and the confinement that it is under.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ConfinedProcess {
    pub(crate) pid: u32,
    pub(crate) walls: Vec<Wall>,
    cgroups: Vec<PathBuf>,
}

#[derive(Debug)]
pub(crate) struct Process {
    name: &'static str,
    pub(crate) confined: ConfinedProcess,
    pub(crate) console: Console,
    handle: OwnedFd,
    exited: watch::Receiver<Option<Error>>,
    lifeline: Option<(PipeReader, PipeWriter)>,
}

impl Process {
    fn watch(
        name: &'static str,
        confined: ConfinedProcess,
        handle: OwnedFd,
        output: pipe::Receiver,
        status: impl Future<Output = io::Result<ExitStatus>> + Send + 'static,
    ) -> Self {
        let console = Console::default();
        let (exit, exited) = watch::channel(None);
        let cgroups = confined.cgroups.clone();
        let process =
            Self { name, confined, console: console.clone(), handle, exited, lifeline: None };
        tokio::spawn(async move {
            let record = async {
                // Once this handle is gone, the console is for whoever adopts the process.
                tokio::select! { () = console.record(output) => {}, () = exit.closed() => {} }
            };
            let (status, ()) = tokio::join!(status, record);
            blocking(move || cgroups.iter().for_each(|it| _ = std::fs::remove_dir(it))).await;
            exit.send_replace(Some(explain(name, status, &console)));
        });
        process
    }

    /// Watches a process that is not a child.
    pub(crate) fn adopt(
        name: &'static str,
        confined: ConfinedProcess,
        handle: OwnedFd,
        output: File,
    ) -> io::Result<Self> {
        let output = pipe::Receiver::from_file(output)?;
        // SAFETY: an `OwnedFd` keeps its descriptor open, and the same, until it is dropped.
        let death = unsafe { AsyncFd::register(handle.try_clone()?) }?;
        let status = async move {
            drop(death.readable().await?);
            Err(io::Error::other("the exit status of an adopted process is not available"))
        };
        Ok(Self::watch(name, confined, handle, output, status))
    }

    /// Lets the VMM outlive this process, by clearing `O_ASYNC` on the pipe's shared read end.
    pub(crate) fn release(&self) -> io::Result<()> {
        let Some((tether, _)) = &self.lifeline else { return Ok(()) };
        Ok(rustix::fs::fcntl_setfl(tether, rustix::fs::OFlags::empty())?)
    }

    pub(crate) async fn exited(&self) -> Error {
        let mut exited = self.exited.clone();
        let exit = exited.wait_for(Option::is_some).await.ok().and_then(|exit| exit.clone());
        exit.unwrap_or_else(|| Error::new(ErrorKind::VmFailed, "the async runtime has shut down"))
    }

    pub(crate) fn start_killing(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
    }

    pub(crate) async fn kill(&self) {
        self.start_killing();
        self.exited().await;
    }

    /// Runs an exchange with the VMM. If that takes over `limit`, its state is unknown: it is killed.
    pub(crate) async fn within<T>(
        &self,
        limit: Duration,
        exchange: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = tokio::select! {
            biased;
            outcome = tokio::time::timeout(limit, exchange) => outcome,
            exit = self.exited() => return Err(exit),
        };
        match outcome {
            Ok(Err(error)) if SIGNS_OF_EXIT.contains(&error.kind()) => {
                let exit = tokio::time::timeout(EXIT_GRACE, self.exited()).await;
                Err(exit.unwrap_or_else(|_| error.with_console(self.console.tail())))
            }
            Ok(outcome) => outcome,
            Err(_) => {
                self.kill().await;
                let message = format!("{} gave no answer in {limit:.0?} and was killed", self.name);
                Err(Error::new(ErrorKind::TimedOut, message).with_console(self.console.tail()))
            }
        }
    }
}

/// What `program --version` prints after `marker`.
pub(crate) fn version_of(program: &Path, marker: &str) -> Result<semver::Version> {
    let output = std::process::Command::new(program).arg("--version").output();
    let unusable = |what| Error::new(ErrorKind::HostSetup, format!("{what} {}", program.display()));
    let output = output.map_err(|error| unusable("cannot run").caused_by(error))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let version = text.split_once(marker).and_then(|(_, rest)| rest.split_whitespace().next());
    version.and_then(|text| text.parse().ok()).ok_or_else(|| unusable("cannot tell the version of"))
}
