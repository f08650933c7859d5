//! The file server of one gVisor sandbox. It ends when gVisor does.

mod device;
mod erofs;
mod ext4;
mod fields;
mod lisafs;
mod metadata;
mod overlay;
mod shared;
#[cfg(test)]
mod tests;

use std::{
    error::Error,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{FromRawFd, OwnedFd, RawFd},
        unix::net::{UnixListener, UnixStream},
    },
    process::ExitCode,
    sync::Arc,
    thread,
};

use space_gofer::Command;

use crate::{erofs::Image, ext4::Filesystem, lisafs::Server, overlay::Overlay, shared::Shared};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("space-gofer: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<(), Box<dyn Error>> {
    rustix::thread::set_name(c"space-gofer")?;
    let numbers = std::env::args().skip(1).map(|argument| argument.parse::<RawFd>());
    let numbers = <[RawFd; 4]>::try_from(numbers.collect::<Result<Vec<_>, _>>()?);
    let numbers = numbers.map_err(|_| "it takes the numbers of four descriptors")?;
    // SAFETY: the process has inherited these, and nothing else in it uses them.
    let [image, disk, gvisor, control] = numbers.map(|it| unsafe { OwnedFd::from_raw_fd(it) });

    let disk = Arc::new(File::from(disk));
    let filesystem = Filesystem::open(Box::new(disk.clone()));
    let filesystem = filesystem.map_err(|reason| format!("cannot use the disk: {reason}"))?;
    let overlay = Overlay::open(Image::open(image.into())?, filesystem)?;
    let shared = &*Box::leak(Box::new(Shared::new(Server::new(overlay), disk)));
    thread::spawn(move || shared.keep_committing());
    thread::spawn(move || {
        for connection in UnixListener::from(control).incoming().flatten() {
            let _ = obey(connection, shared);
        }
    });
    let ended = lisafs::serve(gvisor.into(), shared);
    shared.commit();
    match ended {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error.into()),
        _ => Ok(()),
    }
}

/// Carries out one command of the runtime. A commit may wait for room, and must not hold the next command up.
fn obey(mut connection: UnixStream, shared: &'static Shared) -> io::Result<()> {
    let mut command = [0];
    connection.read_exact(&mut command)?;
    let is = |it: Command| command[0] == it as u8;
    if is(Command::Stall) {
        return connection.write_all(&[device::stall().into()]);
    } else if is(Command::Release) {
        shared.set_held(false);
        device::end_stall();
        return connection.write_all(&[1]);
    } else if is(Command::Hold) {
        shared.set_held(true);
    }
    let commit = move || {
        shared.commit();
        connection.write_all(&[1])
    };
    thread::Builder::new().spawn(commit).map(drop)
}
