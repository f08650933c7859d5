//! Has gVisor tell its file server which files it has closed. It otherwise waits until those are a hundred, and
//! until then a file that was removed keeps its room and its content on the disk.

use std::{
    fs::{self, File},
    io, thread,
    time::Duration,
};

use rustix::fs::{CWD, FileType, Mode};

use crate::platform;

const INTERVAL: Duration = Duration::from_millis(500);

/// The directory must be sticky. Only then does gVisor look a file up as it removes it, and that makes it tell.
pub(crate) fn send_if_wanted() {
    let Some(platform::Prepared { private, wants_closes }) = platform::prepared() else { return };
    if rustix::fs::getxattr(private, wants_closes, &mut [0u8; 0][..]).is_ok() {
        let path = private.join("closes");
        let _ = rustix::fs::mknodat(CWD, &path, FileType::RegularFile, Mode::empty(), 0);
        let _ = fs::remove_file(path);
    }
}

pub(super) fn keep_sending(private: &File) -> io::Result<()> {
    rustix::fs::fchmod(private, Mode::from_raw_mode(0o1755))?;
    let send = || {
        loop {
            thread::sleep(INTERVAL);
            send_if_wanted();
        }
    };
    thread::Builder::new().spawn(send).map(drop)
}
