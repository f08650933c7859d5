//! A confined process that cannot outlive its owner, unless it is released.

mod launcher;

use std::{
    io::{self, PipeReader, PipeWriter},
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    path::{Path, PathBuf},
    process::ExitStatus,
    time::Duration,
};

use rustix::process::Signal;
use space_core::{Context, Error, ErrorKind, Result, Wall, blocking};
use tokio::{io::unix::AsyncFd, net::unix::pipe, sync::watch};

pub use self::launcher::{Launcher, Slot};
use crate::{
    adoption::{ConfinedProcess, NOTE, Note},
    console::Console,
    walls::Role,
};

/// What the sockets of a process that is ending give, and its files in `/proc`.
const SIGNS_OF_EXIT: [ErrorKind; 4] =
    [ErrorKind::Io, ErrorKind::Unavailable, ErrorKind::NotFound, ErrorKind::PermissionDenied];
/// How long such an error waits for the VMM's exit, which would explain it better.
const EXIT_GRACE: Duration = Duration::from_secs(1);

fn note_path(role: Role, directory: &Path) -> PathBuf {
    directory.join(if role == Role::Helper { "helper.json" } else { NOTE })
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

/// A confined process. It is killed when this is dropped or its runtime dies, unless it was released.
#[derive(Debug)]
pub struct Process {
    name: &'static str,
    pub(crate) confined: ConfinedProcess,
    pub(crate) console: Console,
    handle: OwnedFd,
    /// Why it has ended, and its exit code if it has one.
    exited: watch::Receiver<Option<(Error, Option<i32>)>>,
    lifeline: Option<(PipeReader, PipeWriter)>,
}

/// The processes that gVisor has started are in it too, and end a moment after gVisor.
fn remove_cgroup(cgroup: &Path) {
    let began = std::time::Instant::now();
    while std::fs::remove_dir(cgroup).is_err_and(|it| it.kind() == io::ErrorKind::ResourceBusy)
        && began.elapsed() < Duration::from_secs(10)
    {
        std::thread::sleep(Duration::from_millis(1));
    }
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
            blocking(move || cgroups.iter().for_each(|it| remove_cgroup(it))).await;
            let code = status.as_ref().ok().and_then(ExitStatus::code);
            exit.send_replace(Some((explain(name, status, &console), code)));
        });
        process
    }

    /// Watches a process that is not a child.
    pub(crate) fn from_note(name: &'static str, note: &Note, handle: OwnedFd) -> io::Result<Self> {
        let output = pipe::Receiver::from_file(note.open(1)?)?;
        // SAFETY: an `OwnedFd` keeps its descriptor open, and the same, until it is dropped.
        let death = unsafe { AsyncFd::register(handle.try_clone()?) }?;
        let status = async move {
            drop(death.readable().await?);
            Err(io::Error::other("the exit status of an adopted process is not available"))
        };
        Ok(Self::watch(name, note.process.clone(), handle, output, status))
    }

    /// The process that an earlier runtime has [released](Self::release) with the same arguments, if it still
    /// lives. This fails if the VM in `directory` is another backend's.
    pub fn adopt(name: &'static str, role: Role, directory: &Path) -> Result<Option<Self>> {
        let Some((note, handle)) = Note::find(&note_path(role, directory))? else {
            return Ok(None);
        };
        match note.check_name(name).and_then(|()| Ok(Self::from_note(name, &note, handle)?)) {
            Err(_) if note.is_ending() => Ok(None),
            adopted => adopted.map(Some),
        }
    }

    /// Lets it outlive this handle and this runtime, and notes it in its VM's `directory`. A VM can have one
    /// helper that is released.
    pub fn release(&self, role: Role, directory: &Path) -> Result<()> {
        let note = Note::new(self.name, self.confined.clone(), 0);
        let noted = note.and_then(|note| note.write(&note_path(role, directory)));
        noted.and_then(|()| self.untie()).context(|| format!("cannot release {}", self.name))
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.confined.pid
    }

    /// The kinds of confinement that it is under.
    pub fn walls(&self) -> Vec<Wall> {
        self.confined.walls.clone()
    }

    /// The last lines that it has printed, safe to show.
    pub fn console(&self) -> String {
        self.console.tail()
    }

    /// Lets it outlive this process, by clearing `O_ASYNC` on the pipe's shared read end.
    pub(crate) fn untie(&self) -> io::Result<()> {
        let Some((tether, _)) = &self.lifeline else { return Ok(()) };
        Ok(rustix::fs::fcntl_setfl(tether, rustix::fs::OFlags::empty())?)
    }

    async fn end(&self) -> Option<(Error, Option<i32>)> {
        self.exited.clone().wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Waits until it is gone, as is each child that has its console, and says why.
    pub async fn exited(&self) -> Error {
        let lost = || Error::new(ErrorKind::VmFailed, "the async runtime has shut down");
        self.end().await.map_or_else(lost, |(reason, _)| reason)
    }

    /// The same, but it returns the exit code. An adopted process has none, nor does one that was killed.
    pub async fn exit_code(&self) -> Option<i32> {
        self.end().await?.1
    }

    pub(crate) fn start_killing(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
    }

    /// Ends it at once, and waits until it is gone.
    pub async fn kill(&self) {
        self.start_killing();
        self.exited().await;
    }

    /// Runs an exchange with it, which fails with the reason if it ends. If that takes over `limit`, its state is unknown: it is killed.
    pub async fn within<T>(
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
