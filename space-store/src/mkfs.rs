//! New filesystems, made by their own tools.

use std::{fs::File, path::Path, process::Command};

use space_core::{Context, Error, ErrorKind, Result, Size};

/// Makes the new, sparse file `path` an empty ext4 filesystem: a VM's writable disk. This blocks.
pub fn make_disk(path: &Path, size: Size) -> Result<()> {
    File::create_new(path)
        .and_then(|file| file.set_len(size.as_bytes()))
        .context(|| "cannot create a disk")?;
    // Holes read as zeros, so nothing needs to be cleared.
    let options = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0";
    let arguments = ["-t", "ext4", "-Fq", "-m0", "-b4096", "-I256", "-i8192", "-E", options];
    run("mke2fs", &arguments, Some(path)).map(drop)
}

#[cfg(feature = "btrfs")]
pub(crate) fn btrfs(path: &Path) -> Result<()> {
    // A second copy of the metadata in the same file would protect nothing.
    run("mkfs.btrfs", &["--quiet", "--nodiscard", "--metadata=single"], Some(path)).map(drop)
}

pub(crate) fn version(program: &str) -> Result<String> {
    Ok(run(program, &["-V"], None)?.lines().next().unwrap_or_default().to_owned())
}

/// Returns what the program said on standard error.
fn run(program: &str, arguments: &[&str], path: Option<&Path>) -> Result<String> {
    let package = if program == "mke2fs" { "e2fsprogs" } else { "btrfs-progs" };
    // Debian leaves these off an ordinary user's path.
    let mut search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    search.push(":/usr/sbin:/sbin");
    let output = Command::new(program).env("PATH", search).args(arguments).args(path).output();
    let output = output.map_err(|error| {
        Error::new(ErrorKind::HostSetup, format!("cannot run {program}"))
            .caused_by(error)
            .with_remedy(format!("install the package {package}"))
    })?;
    let said = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        return Ok(said.into_owned());
    }
    Err(Error::new(ErrorKind::Io, format!("{program} failed: {}", said.trim())))
}
