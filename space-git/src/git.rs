//! Runs the `git` program.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use space_core::{Error, ErrorKind, Result};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};

const MAX_OUTPUT: u64 = 512 << 20;
const MAX_STDERR: usize = 4096;
/// Timeout for commands on a client's objects, a few of which can expand to billions of paths.
const TIMEOUT: Duration = Duration::from_secs(120);
/// For work with a server, or with a user's own files.
const LONG_TIMEOUT: Duration = Duration::from_secs(3600);
const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";

const SETTINGS: [&str; 8] = [
    // Otherwise `apply` could write files that turn a directory into a bare repository with its own config.
    "safe.bareRepository=explicit",
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.fsync=committed,reference",
    "core.fsyncMethod=batch",
    "gc.autoDetach=false",
    "maintenance.auto=false",
    "merge.conflictStyle=merge",
];
/// A hook that runs this process has set these for its own repository.
const INHERITED: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
];

#[must_use]
pub(crate) struct Git {
    command: Command,
    verb: String,
    input: Vec<u8>,
    time_limit: Duration,
}

impl Git {
    /// Git in a bare repository, with no configuration but that repository's.
    pub(crate) fn sealed(repository: &Path) -> Self {
        let mut git = Self::new(TIMEOUT);
        // With `env_clear`, each spawn would be a `fork` of the whole embedding process.
        let others = std::env::vars_os().filter(|(name, _)| name != "PATH");
        others.for_each(|(name, _)| _ = git.command.env_remove(name));
        git.env("GIT_DIR", repository)
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_NO_REPLACE_OBJECTS", "1")
            .env("GIT_ATTR_NOSYSTEM", "1")
            // A `.gitattributes` that was pushed has no say in a merge.
            .env("GIT_ATTR_SOURCE", EMPTY_TREE)
            .env("GIT_ALLOC_LIMIT", "1g")
            .signed("SPACE")
    }

    /// Git in `directory`, with the credentials, filters and ignore rules of this process's user.
    pub(crate) fn as_user(directory: &Path) -> Self {
        let mut git = Self::new(LONG_TIMEOUT);
        INHERITED.iter().for_each(|name| _ = git.command.env_remove(name));
        git.command.arg("-C").arg(directory);
        git.env("GIT_TERMINAL_PROMPT", "0")
            .env("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh")
            .env("LC_ALL", "C")
    }

    fn new(time_limit: Duration) -> Self {
        let mut command = Command::new("git");
        command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting])).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, verb: String::new(), input: Vec::new(), time_limit }
    }

    pub(crate) fn with_long_timeout(self) -> Self {
        Self { time_limit: LONG_TIMEOUT, ..self }
    }

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets who commits are by.
    pub(crate) fn signed(self, author: &str) -> Self {
        self.env("GIT_AUTHOR_NAME", author)
            .env("GIT_AUTHOR_EMAIL", "space@localhost")
            .env("GIT_COMMITTER_NAME", "SPACE")
            .env("GIT_COMMITTER_EMAIL", "space@localhost")
    }

    /// This comes before the [verb](Self::verb).
    pub(crate) fn setting(self, setting: impl AsRef<OsStr>) -> Self {
        self.arg("-c").arg(setting)
    }

    /// A subcommand and its fixed options, with spaces between them.
    pub(crate) fn verb(mut self, words: &'static str) -> Self {
        self.verb = words.split(' ').take(1).collect();
        self.args(words.split(' '))
    }

    pub(crate) fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub(crate) fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub(crate) fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Its input is this open file, so a lock on that lasts until Git has ended.
    pub(crate) fn input_file(mut self, file: std::fs::File) -> Self {
        self.command.stdin(file);
        self
    }

    /// Its streams are piped.
    pub(crate) fn spawn(&mut self) -> Result<Child> {
        self.command.spawn().map_err(|error| {
            Error::new(ErrorKind::HostSetup, "cannot run git on the host")
                .caused_by(error)
                .with_remedy("workspaces need Git 2.38 or later")
        })
    }

    /// Its output, if it succeeds.
    pub(crate) async fn run(mut self) -> Result<Vec<u8>> {
        let input = std::mem::take(&mut self.input);
        self.feed(&*input).await
    }

    /// The same, of a command that knows where its input ends.
    pub(crate) async fn feed(mut self, input: impl AsyncRead + Unpin) -> Result<Vec<u8>> {
        match self.finish(input).await? {
            (status, output, _) if status.success() => Ok(output),
            (status, _, complaint) => Err(self.failure(status, &complaint)),
        }
    }

    /// As [`run`](Self::run), of a command that only warns of a directory that it cannot read.
    pub(crate) async fn run_on_all_files(mut self) -> Result<Vec<u8>> {
        let (status, output, complaint) = self.finish(tokio::io::empty()).await?;
        let has_skipped = String::from_utf8_lossy(&complaint).contains("could not open directory");
        match status.success() && !has_skipped {
            true => Ok(output),
            false => Err(self.failure(status, &complaint)),
        }
    }

    pub(crate) async fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.run().await?).trim_end_matches('\n').into())
    }

    /// Runs a yes/no command. Returns `true` for exit status 0 and `false` for 1, with the output.
    pub(crate) async fn ask(mut self) -> Result<(bool, Vec<u8>)> {
        match self.finish(tokio::io::empty()).await? {
            (status, output, _) if matches!(status.code(), Some(0 | 1)) => {
                Ok((status.success(), output))
            }
            (status, _, complaint) => Err(self.failure(status, &complaint)),
        }
    }

    async fn finish(
        &mut self,
        mut input: impl AsyncRead + Unpin,
    ) -> Result<(ExitStatus, Vec<u8>, Vec<u8>)> {
        let mut child = self.spawn()?;
        let stdin = child.stdin.take();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let write = async {
            if let Some(mut stdin) = stdin {
                // Its status says why it stopped reading.
                let _ = tokio::io::copy(&mut input, &mut stdin).await;
                let _ = stdin.shutdown().await;
            }
            std::future::pending().await
        };
        let read = async {
            let (output, complaint) = tokio::try_join!(read(stdout), read(stderr))?;
            Ok((child.wait().await?, output, complaint))
        };
        let late = || format!("git {} took over {:?}", self.verb, self.time_limit);
        tokio::select! {
            never = write => never,
            outcome = tokio::time::timeout(self.time_limit, read) => {
                outcome.map_err(|_| Error::new(ErrorKind::TimedOut, late()))?
            }
        }
    }

    fn failure(&self, status: ExitStatus, complaint: &[u8]) -> Error {
        let complaint = &complaint[complaint.len().saturating_sub(MAX_STDERR)..];
        let complaint = String::from_utf8_lossy(complaint);
        let lines = complaint.lines().filter(|line| !line.is_empty() && !line.starts_with("hint:"));
        let kind = match complaint.contains("No space left on device") {
            true => ErrorKind::StorageFull,
            false => ErrorKind::CommandFailed,
        };
        let reason = lines.map(str::trim).collect::<Vec<_>>().join("; ");
        let reason = if reason.is_empty() { status.to_string() } else { reason };
        Error::new(kind, format!("git {} failed: {reason}", self.verb))
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream
        && stream.take(MAX_OUTPUT + 1).read_to_end(&mut bytes).await? as u64 > MAX_OUTPUT
    {
        let message = format!("git's answer is over the limit of {} MiB", MAX_OUTPUT >> 20);
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(bytes)
}

/// The fields of output that was asked for with `-z`.
pub(crate) fn raw_fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.strip_suffix(b"\0").into_iter().flat_map(|it| it.split(|byte| *byte == 0))
}

/// The same as text.
pub(crate) fn fields(output: &[u8]) -> impl Iterator<Item = String> {
    raw_fields(output).map(|it| String::from_utf8_lossy(it).into())
}

/// The input of a command that reads paths with `-z`.
pub(crate) fn terminated(paths: impl IntoIterator<Item: AsRef<OsStr>>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [path.as_ref().as_bytes(), b"\0"].concat()).collect()
}
