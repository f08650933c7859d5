//! Pseudo-terminals.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    pty::{self, OpenptFlags},
    termios::{self, Winsize},
    thread::UnshareFlags,
};
use space_protocol::message::Window;

use crate::{platform, user::User};

/// The master, and the terminal that the process gets.
pub(crate) fn open(window: Window, user: &User) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    resize(&master, window)?;
    let terminal = match platform::is_vm() {
        true => pty::ioctl_tiocgptpeer(&master, flags)?,
        false => rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags.into(), 0.into())?,
    };
    rustix::fs::fchown(&terminal, Some(user.uid), None)?;
    Ok((master, terminal))
}

/// gVisor's `/dev/tty` never opens. So the calling process gets mounts of its own, with its `terminal` there.
/// This allocates nothing.
pub(crate) fn mount_as_tty(terminal: &CStr) -> io::Result<()> {
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    Ok(rustix::mount::mount_bind(terminal, c"/dev/tty")?)
}

pub(crate) fn resize(master: impl AsFd, Window { rows, columns }: Window) -> io::Result<()> {
    Ok(termios::tcsetwinsize(
        master,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}
