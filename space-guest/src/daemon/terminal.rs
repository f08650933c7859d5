//! Pseudo-terminals.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    pty::{self, OpenptFlags},
    termios::{self, Winsize},
};
use space_protocol::message::Window;

use crate::user::User;

/// The master, and the terminal that the process gets.
pub(crate) fn open(window: Window, user: &User) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    resize(&master, window)?;
    let terminal = pty::ioctl_tiocgptpeer(&master, flags)?;
    rustix::fs::fchown(&terminal, Some(user.uid), None)?;
    Ok((master, terminal))
}

pub(crate) fn resize(master: impl AsFd, Window { rows, columns }: Window) -> io::Result<()> {
    Ok(termios::tcsetwinsize(
        master,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}
