//! Starts a confined process with the descriptors that it is to have.

use std::{
    ffi::OsStr,
    fmt,
    fs::{self, File},
    io::{self, PipeReader, PipeWriter, Write},
    os::fd::{AsRawFd, OwnedFd, RawFd},
    path::{Path, PathBuf},
    process::Stdio,
};

use command_fds::{CommandFdExt, FdMapping};
use landlock::{AccessFs, BitFlags};
use rustix::process::{Pid, PidfdFlags};
use space_core::{Context, Resources, Result, blocking, random};
use tokio::{net::unix::pipe, process::Command};

use super::Process;
use crate::{
    adoption::ConfinedProcess,
    programs::Program,
    walls::{self, Plan, Role, Walls},
};

const F_SETSIG: libc::c_int = 10;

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
/// The first number for a descriptor that has no slot.
const FIRST_FREE: RawFd = 120;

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

/// A process that is being given its descriptors. It can open no file but those that its [`Role`] allows.
pub struct Launcher {
    name: &'static str,
    program: PathBuf,
    directory: File,
    plan: Plan,
    console: (PipeReader, PipeWriter),
    descriptors: Vec<FdMapping>,
    environment: Vec<(&'static str, String)>,
}

impl fmt::Debug for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launcher").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Walls {
    /// Begins to start `program` for the guest that has `directory` and `resources`. Errors call it `name`.
    pub fn launcher(
        &self,
        name: &'static str,
        program: &Program,
        role: Role,
        directory: &Path,
        resources: Resources,
    ) -> Result<Launcher> {
        let path = match program {
            Program::At(path) => Some(path.as_path()),
            Program::InMemory(_) => None,
        };
        let mut launcher = Launcher {
            name,
            program: path.map_or_else(|| Slot::Extra.path().into(), PathBuf::from),
            directory: File::open(directory)?,
            plan: self.plan(path, role, resources)?,
            console: io::pipe()?,
            descriptors: Vec::new(),
            environment: Vec::new(),
        };
        if let Program::InMemory(file) = program {
            launcher.give(Slot::Extra, file.try_clone()?);
        }
        if role == Role::Vmm {
            launcher.plan.allow(&launcher.directory, walls::LISTEN)?;
        }
        Ok(launcher)
    }
}

impl Launcher {
    /// Hands over a descriptor, and returns the number that the process will have it as.
    pub fn pass(&mut self, descriptor: impl Into<OwnedFd>) -> RawFd {
        let taken = self.descriptors.iter().map(|it| it.child_fd);
        let number = taken.fold(FIRST_FREE, |free, taken| free.max(taken + 1));
        self.map(number, descriptor.into());
        number
    }

    /// Gives it one more descriptor of its console, and returns the number of that.
    pub fn pass_console(&mut self) -> io::Result<RawFd> {
        Ok(self.pass(self.console.1.try_clone()?))
    }

    /// Hands over a disk, and returns a path by which the process can open it for writing.
    pub fn share_disk(&mut self, disk: File) -> Result<String> {
        self.share(Slot::Disk, disk, walls::WRITE).map(|()| Slot::Disk.path())
    }

    /// Sets a variable. The process inherits none.
    pub fn set_variable(&mut self, name: &'static str, value: impl Into<String>) {
        self.environment.push((name, value.into()));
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

    /// Starts it, confined from its first instruction. Its standard output and error are its console.
    pub async fn spawn(mut self, arguments: &[impl AsRef<OsStr>]) -> Result<Process> {
        let output = self.console.0.try_clone()?;
        let printed = self.console.1.try_clone()?;
        let (tether, lifeline) = io::pipe()?;
        // While no runtime reads, a line on its console would be a SIGPIPE, which ends Firecracker.
        self.map(OUTPUT, output.try_clone()?.into());
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        let tether_fd = tether.as_raw_fd();
        self.map(LIFELINE, tether.try_clone()?.into());
        let (confinement, limits) = self.plan.seal()?;

        // A process that starts others must be in its cgroups before it does.
        let early_name = (limits.role == Role::UserKernel)
            .then(|| format!("{}-{}", std::process::id(), hex::encode(random::<8>())));
        let entrances = early_name.as_ref().map(|name| limits.make_cgroups(name)).transpose()?;
        let processors = limits.processors();
        let directory = self.directory;
        let prepare = move || {
            entrances.iter().flatten().try_for_each(|mut entrance| entrance.write_all(b"0"))?;
            processors.map_or(Ok(()), |set| rustix::thread::sched_setaffinity(None, &set))?;
            rustix::process::setsid()?;
            rustix::process::fchdir(&directory)?;
            tie_to_owner(tether_fd)?;
            // Under Yama, only this lets a runtime that is not its parent read the guest's memory.
            let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
            confinement.enter()
        };
        let mut command = Command::new(&self.program);
        command.args(arguments).env_clear().envs(self.environment);
        if self.program == Path::new(&Slot::Extra.path()) {
            command.arg0(self.name);
        }
        command.stdin(Stdio::null()).stdout(printed.try_clone()?).stderr(printed);
        // SAFETY: `prepare` makes system calls and nothing else, which is safe after a fork.
        unsafe { command.pre_exec(prepare) };
        command.fd_mappings(self.descriptors).map_err(io::Error::other)?;
        // Handing descriptors over takes numbers that are above the limit.
        let lowered = limits.clone();
        // SAFETY: as above.
        unsafe { command.pre_exec(move || lowered.lower()) };
        let spawned = blocking(move || command.spawn()).await.inspect_err(|_| {
            let made = early_name.iter().flat_map(|name| limits.cgroups(name));
            made.for_each(|cgroup| _ = fs::remove_dir(cgroup));
        });
        let mut child = spawned.context(|| format!("cannot run {}", self.name))?;

        let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
        let pid = pid.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        let handle =
            rustix::process::pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from)?;
        let pid = pid.as_raw_pid().cast_unsigned();
        let is_in_cgroups = early_name.is_some();
        let name = early_name.unwrap_or_else(|| pid.to_string());
        let confined =
            ConfinedProcess { pid, walls: limits.walls.clone(), cgroups: limits.cgroups(&name) };
        // Any other is moved there while its guest starts, and is killed if that fails.
        let enter = move || {
            let entrances = if is_in_cgroups { Vec::new() } else { limits.make_cgroups(&name)? };
            let entered = entrances.iter().try_for_each(|mut it| it.write_all(name.as_bytes()));
            entered.context(|| "cannot put the process in a cgroup")
        };
        let status = async move {
            let entered = blocking(enter).await;
            let is_running = entered.is_err() && matches!(child.try_wait(), Ok(None));
            match entered {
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
