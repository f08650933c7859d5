//! Starts a program in the state that a container runtime would give it.

use std::{
    collections::BTreeMap,
    ffi::{CString, OsStr},
    fs::File,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use space_protocol::message::{Failure, Spawn};

use crate::{Result, exec::Program, fd::Fd, platform, terminal, user::User};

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

    let directory = CString::new(cwd.as_os_str().as_bytes());
    let host = rustix::system::uname();
    let directory = directory.map_err(io::Error::from)?;
    let mut env = BTreeMap::<&[u8], &[u8]>::new();
    env.extend([(&b"PATH"[..], PATH.as_bytes()), (b"HOME", user.home.as_bytes())]);
    env.insert(b"HOSTNAME", host.nodename().to_bytes());
    env.extend(spec.terminal.map(|_| (&b"TERM"[..], &b"xterm"[..])));
    env.extend(spec.env.iter().map(|(name, value)| (&name[..], &value[..])));
    let path = env[&b"PATH"[..]];
    let program = Program::new(&spec.argv, env, path)?;

    let terminal = spec.terminal.map(|window| terminal::open(window, &user)).transpose()?;
    let [(stdin, input), (stdout, output), (stderr, errors)] = match &terminal {
        Some((master, theirs)) => {
            let ours = || Fd::new(master.try_clone()?).map(Some);
            [
                (ours()?, theirs.try_clone()?),
                (ours()?, theirs.try_clone()?),
                (None, theirs.try_clone()?),
            ]
        }
        None => [
            pipe(spec.stdin, true, &user)?,
            pipe(spec.stdout, false, &user)?,
            pipe(spec.stderr, false, &user)?,
        ],
    };
    let (terminal, theirs) = terminal.unzip();
    let as_tty = terminal.as_ref().filter(|_| !platform::is_vm());
    let as_tty = as_tty.map(|master| rustix::pty::ptsname(master, Vec::new())).transpose()?;
    let prepare = || {
        as_tty.as_deref().map_or(Ok(()), terminal::mount_as_tty)?;
        rustix::stdio::dup2_stdin(&input)?;
        rustix::stdio::dup2_stdout(&output)?;
        rustix::stdio::dup2_stderr(&errors)?;
        rustix::process::chdir(directory.as_c_str())?;
        rustix::io::write(&cgroup, b"0")?;
        rustix::process::setsid()?;
        theirs.as_ref().map_or(Ok(()), rustix::process::ioctl_tiocsctty)?;
        user.assume()
    };
    // SAFETY: `prepare` makes system calls and nothing else.
    let pid = unsafe { program.start(prepare) }?;
    Ok(Spawned { pid, stdin, stdout, stderr, terminal })
}

/// The daemon's end, and the program's.
fn pipe(wanted: bool, is_input: bool, user: &User) -> io::Result<(Option<Fd>, OwnedFd)> {
    if !wanted {
        return Ok((
            None,
            File::options().read(is_input).write(!is_input).open("/dev/null")?.into(),
        ));
    }
    let (reader, writer) = io::pipe()?;
    // Opening `/dev/stdout` checks the pipe's owner.
    if user.ids() != (0, 0) {
        rustix::fs::fchown(&reader, Some(user.uid), Some(user.gid))?;
    }
    let reader = OwnedFd::from(reader);
    let writer = OwnedFd::from(writer);
    let (theirs, ours) = if is_input { (reader, writer) } else { (writer, reader) };
    Ok((Some(Fd::new(ours)?), theirs))
}
