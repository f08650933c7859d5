//! Starts a program in the state that a container runtime would give it.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    path::Path,
    process::{Command, Stdio},
};

use space_guest::message::{Failure, Spawn};

use crate::{Result, fd::Fd, terminal, user::User};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A running program, and the daemon's ends of its pipes.
pub(crate) struct Spawned {
    pub(crate) pid: u32,
    pub(crate) stdin: Option<Fd>,
    pub(crate) stdout: Option<Fd>,
    pub(crate) stderr: Option<Fd>,
    pub(crate) terminal: Option<OwnedFd>,
}

/// `cgroup` is the `cgroup.procs` that the program joins.
pub(crate) fn spawn(spec: &Spawn, cgroup: File) -> Result<Spawned> {
    let user = User::resolve(spec.actor.user.as_deref())?;
    let cwd = Path::new(OsStr::from_bytes(spec.actor.cwd.as_deref().unwrap_or(b"/")));
    // Checked apart, because a failed `exec` does not say which path was missing.
    rustix::fs::stat(cwd.join(".")).map_err(|errno| {
        Failure::from(errno).about(format!("the working directory {}", cwd.display()))
    })?;

    let mut argv = spec.argv.iter().map(|argument| OsStr::from_bytes(argument));
    let mut command = Command::new(argv.next().unwrap_or_default());
    command.args(argv).current_dir(cwd).env_clear().env("PATH", PATH).env("HOME", &user.home);
    command.env("HOSTNAME", OsStr::from_bytes(rustix::system::uname().nodename().to_bytes()));
    command.envs(spec.terminal.map(|_| ("TERM", "xterm")));
    command.envs(spec.env.iter().map(|(k, v)| (OsStr::from_bytes(k), OsStr::from_bytes(v))));

    let terminal = spec.terminal.map(|window| terminal::open(window, &user)).transpose()?;
    let (stdin, stdout, stderr) = match &terminal {
        Some((master, theirs)) => {
            command
                .stdin(theirs.try_clone()?)
                .stdout(theirs.try_clone()?)
                .stderr(theirs.try_clone()?);
            (Some(Fd::new(master.try_clone()?)?), Some(Fd::new(master.try_clone()?)?), None)
        }
        None => (
            pipe(spec.stdin, true, &user, |end| _ = command.stdin(end))?,
            pipe(spec.stdout, false, &user, |end| _ = command.stdout(end))?,
            pipe(spec.stderr, false, &user, |end| _ = command.stderr(end))?,
        ),
    };
    let (terminal, theirs) = terminal.unzip();
    let prepare = move || {
        rustix::io::write(&cgroup, b"0")?;
        rustix::process::setsid()?;
        theirs.as_ref().map_or(Ok(()), rustix::process::ioctl_tiocsctty)?;
        user.assume()
    };
    // SAFETY: `prepare` makes system calls and nothing else, which is safe after a fork.
    unsafe { command.pre_exec(prepare) };
    Ok(Spawned { pid: command.spawn()?.id(), stdin, stdout, stderr, terminal })
}

fn pipe(
    wanted: bool,
    is_input: bool,
    user: &User,
    give: impl FnOnce(Stdio),
) -> io::Result<Option<Fd>> {
    if !wanted {
        give(Stdio::null());
        return Ok(None);
    }
    let (reader, writer) = io::pipe()?;
    // Opening `/dev/stdout` checks the pipe's owner.
    rustix::fs::fchown(&reader, Some(user.uid), Some(user.gid))?;
    let (reader, writer) = (OwnedFd::from(reader), OwnedFd::from(writer));
    let (theirs, ours) = if is_input { (reader, writer) } else { (writer, reader) };
    give(theirs.into());
    Fd::new(ours).map(Some)
}
