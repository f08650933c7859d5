//! Loads kernel modules: at boot, and as the kernel's `modprobe` when a program needs one.

use std::{fs, io, os::unix::fs::FileExt, path::Path};

use rustix::{
    fs::{CWD, FileType, Mode},
    io::Errno,
};
use space_guest::modules;
use space_protocol::message::Failure;

use crate::Result;

/// Where the initramfs's modules are seen once the image is the root.
pub(crate) const MOUNTED: &str = "/dev/.modules";
const COMPRESSED: libc::c_int = 4;

pub(crate) fn load(directory: &Path, alias: &str) -> Result<()> {
    let index = fs::read_to_string(directory.join(modules::INDEX))?;
    let alias = alias.replace('-', "_");
    let chain = index.lines().find_map(|line| line.strip_prefix(&alias)?.strip_prefix(' '));
    for name in chain.ok_or(Errno::NOENT)?.split_whitespace() {
        // A module's file is removed once it is loaded.
        let Ok(file) = fs::File::open(directory.join(name)) else { continue };
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, 0)?;
        match rustix::system::finit_module(
            file,
            c"",
            if &magic == b"\x7fELF" { 0 } else { COMPRESSED },
        ) {
            Ok(()) | Err(Errno::EXIST) => drop(fs::remove_file(directory.join(name))),
            Err(errno) => return Err(Failure::from(errno).about(format!("the module {name}"))),
        }
    }
    Ok(())
}

/// Has the kernel run this program for a missing module, and makes the devices whose use loads one.
pub(crate) fn offer() -> io::Result<()> {
    let _ = fs::write("/proc/sys/kernel/modprobe", "/proc/1/exe");
    fs::create_dir_all("/dev/net")?;
    for (path, minor, mode) in
        [("/dev/net/tun", 200, 0o666), ("/dev/fuse", 229, 0o666), ("/dev/loop-control", 237, 0o600)]
    {
        let mode = Mode::from_raw_mode(mode);
        let device = rustix::fs::makedev(10, minor);
        // A driver that is built in has made its own.
        let _ = rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, mode, device);
        rustix::fs::chmod(path, mode)?;
    }
    Ok(())
}
