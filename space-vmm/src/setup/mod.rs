//! Gets the guest kernel and Firecracker into a home directory.

mod download;
mod kernel;

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use space_core::{Context, Error, ErrorKind, Progress, Result, blocking};

/// Installs `source`, or else the package manager's kernel, or else the pinned one.
pub(crate) async fn kernel(
    source: Option<&Path>,
    directory: &Path,
    progress: &Progress,
) -> Result<()> {
    match source {
        Some(source) => install_kernel(source, directory, progress).await,
        None => any_kernel(kernel::from_apt, &download::KERNEL, directory, progress).await,
    }
}

async fn any_kernel(
    from_packages: fn(&Path) -> Result<PathBuf>,
    pinned: &download::Pin<'_>,
    directory: &Path,
    progress: &Progress,
) -> Result<()> {
    let scratch = scratch_beside(directory)?;
    progress.report("getting a kernel from the package manager", 0, None);
    let packaged = async {
        let path = scratch.path().to_owned();
        install_kernel(&blocking(move || from_packages(&path)).await?, directory, progress).await
    };
    // The package may be there and hold no kernel, as in Debian 14.
    let Err(error) = packaged.await else { return Ok(()) };
    tracing::info!(%error, "the package manager has no guest kernel");
    let package = scratch.path().join("kernel.deb");
    let downloaded = pinned.download(&package, progress).await;
    downloaded.map_err(|error| error.with_remedy("name a kernel with `space setup --kernel`"))?;
    install_kernel(&package, directory, progress).await
}

async fn install_kernel(source: &Path, directory: &Path, progress: &Progress) -> Result<()> {
    progress.report("unpacking the kernel", 0, None);
    let draft = scratch_beside(directory)?;
    let (source, directory) = (source.to_owned(), directory.to_owned());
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

    #[cfg(feature = "download")]
    fn package(file: &str, content: &[u8]) -> Vec<u8> {
        let (mut data, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(content.len() as u64);
        data.append_data(&mut header, file, content).unwrap();
        let (data, mut package) = (data.into_inner().unwrap(), ar::Builder::new(Vec::new()));
        package.append(&ar::Header::new(b"data.tar".into(), data.len() as u64), &*data).unwrap();
        package.into_inner().unwrap()
    }

    #[cfg(feature = "download")]
    #[tokio::test]
    async fn the_pinned_kernel_stands_in_for_an_empty_metapackage() {
        use sha2::{Digest, Sha256};
        let empty = |scratch: &Path| {
            let path = scratch.join("linux-image.deb");
            fs::write(&path, package("usr/share/doc/copyright", b"GPL"))?;
            Ok(path)
        };
        let image = b"\x7fELF Linux version 6";
        let whole = package("boot/vmlinuz-6", image);
        let url = download::tests::serve(&[("200 OK", &whole)]).await;
        let sha256 = &hex::encode(Sha256::digest(&whole));
        let (tools, pin) =
            (tempfile::tempdir().unwrap(), download::Pin { name: "it", url: &url, sha256 });
        any_kernel(empty, &pin, &tools.path().join("kernel"), &Progress::default()).await.unwrap();
        assert_eq!(fs::read(tools.path().join("kernel/vmlinux")).unwrap(), image);
        assert_eq!(fs::read_dir(tools.path()).unwrap().count(), 1);
    }
}
