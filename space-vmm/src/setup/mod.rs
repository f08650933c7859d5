//! Gets the guest kernel and Firecracker into a home directory.

mod download;
mod kernel;

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use space_core::{Context, Error, ErrorKind, Progress, Result, blocking};

/// Installs `source`, or else the package manager's kernel, or else the pinned one.
pub(crate) async fn kernel(
    source: Option<&Path>,
    directory: &Path,
    progress: &Progress,
) -> Result<()> {
    let (scratch, draft) = (scratch_beside(directory)?, scratch_beside(directory)?);
    let source = match source {
        Some(source) => source.to_owned(),
        None => {
            progress.report("getting a kernel from the package manager", 0, None);
            let path = scratch.path().to_owned();
            match blocking(move || kernel::from_apt(&path)).await {
                Ok(package) => package,
                Err(error) => {
                    tracing::info!(%error, "the package manager has no guest kernel");
                    let package = scratch.path().join("kernel.deb");
                    let downloaded = download::KERNEL.download(&package, progress).await;
                    downloaded
                        .map_err(|e| e.with_remedy("name a kernel with `space setup --kernel`"))?;
                    package
                }
            }
        }
    };
    progress.report("unpacking the kernel", 0, None);
    let directory = directory.to_owned();
    blocking(move || {
        kernel::install(&source, draft.path(), &directory).map_err(|error| {
            error.during(format!("cannot install the kernel {}", source.display()))
        })
    })
    .await
}

/// Installs the pinned Firecracker as `program`.
pub(crate) async fn firecracker(program: &Path, progress: &Progress) -> Result<()> {
    let (scratch, program) = (scratch_beside(program)?, program.to_owned());
    let release = scratch.path().join("release");
    download::FIRECRACKER.download(&release, progress).await?;
    blocking(move || unpack_firecracker(&release, &program)).await
}

fn unpack_firecracker(release: &Path, program: &Path) -> Result<()> {
    let draft = release.with_extension("program");
    let mut archive = tar::Archive::new(niffler::from_path(release).map_err(io::Error::other)?.0);
    for entry in archive.entries()? {
        let mut entry = entry?;
        if entry.path()?.ends_with("firecracker-v1.17.0-x86_64") {
            let mut file = File::create_new(&draft)?;
            io::copy(&mut entry, &mut file)?;
            file.set_permissions(fs::Permissions::from_mode(0o755))?;
            file.sync_all()?;
            return Ok(fs::rename(draft, program)?);
        }
    }
    Err(Error::new(ErrorKind::Corrupt, "the Firecracker release holds no program"))
}

fn scratch_beside(path: &Path) -> Result<tempfile::TempDir> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent)
        .and_then(|()| tempfile::tempdir_in(parent))
        .context(|| format!("cannot write to {}", parent.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_is_picked_from_a_release() {
        let directory = tempfile::tempdir().unwrap();
        let (release, program) = (directory.path().join("release"), directory.path().join("fc"));
        let mut archive = tar::Builder::new(File::create(&release).unwrap());
        for name in ["firecracker-v1.17.0-x86_64.debug", "firecracker-v1.17.0-x86_64"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            let path = format!("release-v1.17.0-x86_64/{name}");
            archive.append_data(&mut header, path, name.as_bytes()).unwrap();
        }
        archive.finish().unwrap();
        unpack_firecracker(&release, &program).unwrap();
        assert_eq!(fs::read_to_string(&program).unwrap(), "firecracker-v1.17.0-x86_64");
        assert_eq!(fs::metadata(program).unwrap().permissions().mode() & 0o777, 0o755);
    }
}
