//! Readies a disk for a cold boot, as a VM's kernel would. The tools read what a guest wrote, so they are confined.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use space_core::{Error, ErrorKind, Launch, Result};
use space_vmm::kit::{Program, Role, Walls, find_program};

const BLOCK_COUNT: u64 = 1028;
const BLOCK: u64 = 4096;

/// Replays its journal, frees its orphans, and extends its filesystem to the end of the file.
pub(crate) async fn recover_and_grow(walls: &Walls, launch: &Launch) -> Result<()> {
    // Its code 1 says that it has mended something.
    run(walls, launch, "e2fsck", &["-p", "-E", "journal_only"], 1).await?;
    let mut blocks = [0; 4];
    File::open(&launch.disk)?.read_exact_at(&mut blocks, BLOCK_COUNT)?;
    if u64::from(u32::from_le_bytes(blocks)) * BLOCK < launch.resources.disk().as_bytes() {
        run(walls, launch, "resize2fs", &["-f"], 0).await?;
    }
    Ok(())
}

pub(crate) fn find_tool(name: &str) -> Result<Program> {
    // Debian leaves these off an ordinary user's path.
    let usual = Path::new("/sbin").join(name);
    let default = if usual.exists() { &usual } else { Path::new(name) };
    let variable = format!("SPACE_{}", name.to_uppercase());
    find_program(&variable, default, "install the package e2fsprogs").map(Program::At)
}

async fn run(
    walls: &Walls,
    launch: &Launch,
    name: &'static str,
    options: &[&str],
    worst_code: i32,
) -> Result<()> {
    let mut launcher =
        walls.launcher(name, &find_tool(name)?, Role::Helper, &launch.dir, launch.resources)?;
    launcher.set_variable("EXT2FS_NO_MTAB_OK", "1");
    // Holes read as zeros, so no new table needs to be cleared.
    launcher.set_variable("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1");
    let disk = launcher.share_disk(File::options().read(true).write(true).open(&launch.disk)?)?;
    let process = launcher.spawn(&[options, &[&disk]].concat()).await?;
    if process.exit_code().await.is_some_and(|code| code <= worst_code) {
        return Ok(());
    }
    let message = format!("{name} cannot make the disk ready to boot");
    Err(Error::new(ErrorKind::VmFailed, message).with_console(process.console()))
}
