//! One server's process.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

const PATIENCE: Duration = Duration::from_secs(300);

/// A program that can be stopped and started again.
#[derive(Debug)]
pub struct Service {
    command: Command,
    /// What ends it at once.
    pub(crate) end: Signal,
    log: PathBuf,
    child: Option<Child>,
}

/// Ports that are free. They are below those that the kernel hands out, so that no client takes one
/// while its server is down.
pub(crate) fn ports<const N: usize>() -> [u16; N] {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = u16::try_from(std::process::id() % 200).unwrap_or(0) * 100;
    let next = || 12_000 + (first + NEXT.fetch_add(1, Relaxed)) % 20_000;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    [(); N].map(|()| std::iter::repeat_with(next).find(is_free).unwrap_or(0))
}

pub(crate) fn program(variable: &str, name: &str) -> Result<PathBuf> {
    let directory = std::env::var_os(variable).with_context(|| format!("{variable} is not set"))?;
    Ok(Path::new(&directory).join(name))
}

/// What it printed, if it succeeds.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let [printed, complaint] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    ensure!(output.status.success(), "{command:?} failed: {complaint}{printed}");
    Ok(printed.trim_end().into())
}

impl Service {
    /// Starts `command`, which writes to `log`.
    pub fn start(mut command: Command, log: PathBuf) -> Result<Self> {
        command.stdin(Stdio::null());
        let mut service = Self { command, end: Signal::KILL, log, child: None };
        service.restart().map(|()| service)
    }

    /// Ends it at once if it runs, and starts it.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let log = File::options().append(true).create(true).open(&self.log)?;
        let child = self.command.stdout(log.try_clone()?).stderr(log).spawn();
        self.child =
            Some(child.with_context(|| format!("cannot start {:?}", self.command.get_program()))?);
        Ok(())
    }

    /// Its process, while it runs.
    pub fn pid(&self) -> Option<Pid> {
        self.child.as_ref().map(Pid::from_child)
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        self.pid().map(|pid| kill_process(pid, signal));
    }

    /// Sends it a signal, waits for its end, and says whether that was a success.
    pub fn stop(&mut self, signal: Signal) -> bool {
        self.signal(signal);
        self.child.take().is_some_and(|mut child| child.wait().is_ok_and(|status| status.success()))
    }

    /// As [`stop`](Self::stop), with SIGTERM.
    pub fn terminate(&mut self) -> bool {
        self.stop(Signal::TERM)
    }

    /// Ends it with no warning.
    pub fn kill(&mut self) {
        self.stop(self.end);
    }

    /// All that it has written.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    /// Waits until `probe` succeeds, unless the program ends first.
    pub fn until<T>(&mut self, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            let error = match probe() {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let runs =
                self.child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)));
            if !runs {
                self.child = None;
            }
            ensure!(
                runs && began.elapsed() < PATIENCE,
                "it does not start: {error}\n{}",
                self.log()
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.kill();
    }
}
