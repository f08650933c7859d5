use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use space_core::{Error, ErrorKind, Result};
use space_protocol::{
    message::{Reply, Request, Spawn, Window},
    packet::{Lane, Packet},
};
use tokio::io::AsyncWriteExt;

use super::{Child, ExitStatus, Output, ProcessId, child::keep};
use crate::{
    guest::call::{Call, Guest, Target, bytes, unexpected_reply},
    settings::{Settings, check_variable},
};

pub(super) const MAX_OUTPUT: usize = 64 << 20;

/// What one of a process's standard streams is connected to.
#[derive(Clone, Debug)]
pub struct Stdio(bool);

impl Stdio {
    /// A pipe to or from the host.
    pub const fn piped() -> Self {
        Self(true)
    }

    /// `/dev/null`.
    pub const fn null() -> Self {
        Self(false)
    }
}

/// A process to run in a sandbox. Make one with `command` or
/// `shell`.
///
/// By default it has the sandbox's user, directory and environment, no input, and piped output.
#[derive(Clone, Debug)]
pub struct Command {
    target: Target,
    /// Whether the first of `spawn.argv` is a line for the shell.
    in_shell: bool,
    spawn: Spawn,
    /// `None` removes a variable.
    env: BTreeMap<Bytes, Option<Bytes>>,
    inherit_env: bool,
    cwd: Option<PathBuf>,
    input: Option<Bytes>,
    max_output: usize,
}

impl Command {
    pub(crate) fn new(target: Target, program: &OsStr) -> Self {
        Self {
            target,
            in_shell: false,
            spawn: Spawn {
                argv: vec![bytes(program)],
                stdout: true,
                stderr: true,
                ..Spawn::default()
            },
            env: BTreeMap::new(),
            inherit_env: true,
            cwd: None,
            input: None,
            max_output: MAX_OUTPUT,
        }
    }

    pub(crate) fn in_shell(self) -> Self {
        Self { in_shell: true, ..self }
    }

    /// Adds an argument. No shell sees it.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.spawn.argv.extend(arguments.into_iter().map(bytes));
        self
    }

    /// Sets an environment variable.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.envs([(name, value)])
    }

    /// Sets environment variables.
    pub fn envs(
        &mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> &mut Self {
        self.env
            .extend(variables.into_iter().map(|(name, value)| (bytes(name), Some(bytes(value)))));
        self
    }

    /// Leaves a variable out. `PATH`, `HOME` and `HOSTNAME` then get their defaults.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.env.insert(bytes(name), None);
        self
    }

    /// Leaves out every variable set so far, the sandbox's included.
    pub fn env_clear(&mut self) -> &mut Self {
        self.env.clear();
        self.inherit_env = false;
        self
    }

    /// The working directory. A relative one starts from the sandbox's.
    pub fn current_dir(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.cwd = Some(directory.as_ref().to_owned());
        self
    }

    /// Who runs it: `user` or `user:group`, by name or number.
    pub fn user(&mut self, user: impl Into<String>) -> &mut Self {
        self.spawn.actor.user = Some(user.into());
        self
    }

    /// Kills it, with all that it started, once it has run this long.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.spawn.timeout = Some(timeout);
        self
    }

    /// Its standard input, for [`spawn`](Self::spawn).
    pub fn stdin(&mut self, stdin: Stdio) -> &mut Self {
        self.spawn.stdin = stdin.0;
        self
    }

    /// Its standard output.
    pub fn stdout(&mut self, stdout: Stdio) -> &mut Self {
        self.spawn.stdout = stdout.0;
        self
    }

    /// Its standard error.
    pub fn stderr(&mut self, stderr: Stdio) -> &mut Self {
        self.spawn.stderr = stderr.0;
        self
    }

    /// All of its input. It need not read it.
    pub fn input(&mut self, input: impl Into<Vec<u8>>) -> &mut Self {
        self.input = Some(input.into().into());
        self
    }

    /// How many bytes of each output are collected, by default 64 MiB. The process is not stopped.
    pub fn max_output(&mut self, bytes: usize) -> &mut Self {
        self.max_output = bytes;
        self
    }

    /// Whether dropping the [`Child`] kills it and all that it started. By default it runs on.
    pub fn kill_on_drop(&mut self, kill: bool) -> &mut Self {
        self.spawn.kill_on_drop = kill;
        self
    }

    /// Lets it live apart from its [`Child`]: it never waits for a reader that has not begun, and
    /// its input stays open until that is shut down.
    pub fn detached(&mut self, detached: bool) -> &mut Self {
        self.spawn.detached = detached;
        self
    }

    /// Gives it a terminal of this size, which [`Child::stdin`] types on and [`Child::stdout`] shows.
    pub fn terminal(&mut self, rows: u16, columns: u16) -> &mut Self {
        self.spawn.terminal = Some(Window { rows, columns });
        self
    }

    /// Keeps all its output on the sandbox's disk, and not only the latest 1 MiB, so that it waits
    /// for no reader and none misses anything. Once the disk is full, it is as if this were off.
    pub fn spool(&mut self, spool: bool) -> &mut Self {
        self.spawn.spool = spool;
        self
    }

    /// Keeps the sandbox from being [idle](crate::types::Idle) while it runs, as an agent needs that waits
    /// for its model with nobody attached.
    pub fn keep_awake(&mut self, keep: bool) -> &mut Self {
        self.spawn.keep_awake = keep;
        self
    }

    /// Starts it.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// use tokio::io::{AsyncBufReadExt, BufReader};
    ///
    /// let mut child = sandbox.command("make").spawn().await?;
    /// let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    /// while let Some(line) = lines.next_line().await? {
    ///     println!("{line}");
    /// }
    /// assert!(child.wait().await?.success());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if the program or the directory does not exist, and `PermissionDenied` if it may not
    /// be run.
    pub async fn spawn(&mut self) -> Result<Child> {
        let stdin = self.spawn.stdin || self.input.is_some() || self.spawn.terminal.is_some();
        let spawn = Spawn { stdin, ..self.spawn.clone() };
        let (guest, call, id, pid) = self.start(spawn.clone()).await?;
        let mut child = Child::new(guest.clone(), id, call, self.max_output);
        child.pid = Some(pid);
        child
            .connect(
                spawn.stdin && self.input.is_none(),
                spawn.stdout,
                spawn.stderr,
                !spawn.detached,
            )
            .await?;
        if let Some(input) = self.input.clone() {
            let guest = guest.weak();
            tokio::spawn(async move { feed(&guest, id, input).await });
        }
        Ok(child)
    }

    /// Runs it, and collects what it prints until it exits. Background jobs live on.
    ///
    /// Dropping the future kills it and all that it started.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let output = sandbox.command("sort").input("b\na\n").output().await?;
    /// assert!(output.status.success());
    /// assert_eq!(output.stdout, b"a\nb\n");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`spawn`](Self::spawn), and `Interrupted` if the sandbox is rewound or suspended
    /// meanwhile. A status other than zero is no error, and neither is a [`timeout`](Self::timeout):
    /// see [`Output::status`].
    pub async fn output(&mut self) -> Result<Output> {
        self.collect(self.spawn.clone()).await
    }

    /// Runs it as [`output`](Self::output) does, and discards what it prints.
    pub async fn status(&mut self) -> Result<ExitStatus> {
        Ok(self.collect(Spawn { stdout: false, stderr: false, ..self.spawn.clone() }).await?.status)
    }

    async fn collect(&self, spawn: Spawn) -> Result<Output> {
        let spawn = Spawn { collect: true, detached: false, stdin: self.input.is_some(), ..spawn };
        let (guest, mut call, id, _) = self.start(spawn).await?;
        let write = async {
            // A terminal has no `/dev/null` behind it, so it is told that there is no input.
            if let Some(input) = self.input.clone().or(self.spawn.terminal.map(|_| Bytes::new())) {
                feed(&guest, id, input).await;
            }
            std::future::pending().await
        };
        let read = async {
            let mut stdout = Vec::new();
            let mut stderr = Vec::new();
            let mut truncated = false;
            loop {
                match call.next().await? {
                    Packet::Data(lane, data) => {
                        let kept = if lane == Lane::Main { &mut stdout } else { &mut stderr };
                        truncated |= keep(kept, &data, self.max_output);
                    }
                    Packet::Message(Reply::Gap { .. }) => truncated = true,
                    Packet::Message(Reply::Ended(_)) => {}
                    Packet::Message(Reply::Exited(exit)) => {
                        return Ok(Output { status: ExitStatus(exit), stdout, stderr, truncated });
                    }
                    Packet::Message(_) => return Err(unexpected_reply()),
                }
            }
        };
        tokio::select! {
            output = read => output,
            never = write => never,
        }
    }

    fn request(&self, mut spawn: Spawn, settings: &Settings) -> Result<Spawn> {
        if self.in_shell {
            spawn.argv.splice(..0, settings.shell().iter().map(bytes));
        }
        let inherited = settings.env.iter().filter(|_| self.inherit_env);
        let mut env: BTreeMap<_, _> =
            inherited.map(|(name, value)| (bytes(name), Some(bytes(value)))).collect();
        env.extend(self.env.clone());
        spawn.env = env.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        spawn.env.iter().try_for_each(|(name, value)| check_variable(name, value))?;
        if spawn.argv[0].is_empty() || spawn.argv.iter().any(|argument| argument.contains(&0)) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the program has no name, or an argument has a NUL",
            ));
        }
        spawn.actor = settings.actor(spawn.actor.user.as_deref());
        spawn.actor.cwd =
            self.cwd.as_ref().map(|cwd| bytes(settings.resolve(cwd))).or(spawn.actor.cwd);
        Ok(spawn)
    }

    async fn start(&self, spawn: Spawn) -> Result<(Guest, Call, ProcessId, u32)> {
        let guest = self.target.guest().await?;
        let spawn = self.request(spawn, &guest.settings)?;
        let program = spawn.argv[0].clone();
        let start = async {
            let mut call = guest.call(&Request::Spawn(spawn)).await?;
            match call.reply().await? {
                Reply::Started { id, pid } => Ok((guest, call, ProcessId(id), pid)),
                _ => Err(unexpected_reply()),
            }
        };
        let program = String::from_utf8_lossy(&program);
        start.await.map_err(|error: Error| error.during(format!("cannot run {program:?}")))
    }
}

/// A process may end without reading its input, so a failure here is none of the command's.
async fn feed(guest: &Guest, id: ProcessId, input: Bytes) {
    if let Ok(mut call) = guest.call(&Request::Input { id: id.0, close_on_drop: true }).await {
        let _ = call.write_all(&input).await;
        let _ = call.shutdown().await;
    }
}
