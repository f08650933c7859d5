//! Gets the guest kernel, Firecracker and other programs into a home directory.

mod debian;
mod download;
mod kernel;

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use space_core::{Context, Error, ErrorKind, Progress, Result, blocking};

pub use self::debian::PackagedProgram;
use self::download::Pin;
use crate::{firecracker::seccomp, kernel::Kernel};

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
    pinned: &Pin<'_>,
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
    let source = source.to_owned();
    let directory = directory.to_owned();
    blocking(move || {
        kernel::install(&source, draft.path(), &directory).map_err(|error| {
            error.during(format!("cannot install the kernel {}", source.display()))
        })
    })
    .await
}

/// Installs the pinned Firecracker as `program`, with its seccomp filter beside it.
pub(crate) async fn firecracker(program: &Path, progress: &Progress) -> Result<()> {
    let scratch = scratch_beside(program)?;
    let program = program.to_owned();
    let release = scratch.path().join("release");
    download::FIRECRACKER.download(&release, progress).await?;
    blocking(move || unpack_firecracker(&release, &program)).await
}

fn unpack_firecracker(release: &Path, program: &Path) -> Result<()> {
    const WANTED: [&str; 3] = [
        "firecracker-v1.17.0-x86_64",
        "seccompiler-bin-v1.17.0-x86_64",
        "seccomp-filter-v1.17.0-x86_64.json",
    ];
    let mut archive = tar::Archive::new(niffler::from_path(release).map_err(io::Error::other)?.0);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(name) = WANTED.into_iter().find(|name| path.ends_with(name)) {
            let mut file = File::create_new(release.with_file_name(name))?;
            io::copy(&mut entry, &mut file)?;
            file.set_permissions(fs::Permissions::from_mode(0o755))?;
            file.sync_all()?;
        }
    }
    let [draft, compiler, rules] = WANTED.map(|name| release.with_file_name(name));
    if !draft.exists() {
        return Err(Error::new(ErrorKind::Corrupt, "the Firecracker release holds no program"));
    }
    let filter = seccomp::filter_of(&draft);
    seccomp::compile(&compiler, &rules, &filter)
        .map_err(|error| error.during("cannot make Firecracker's seccomp filter"))?;
    File::open(&filter)?.sync_all()?;
    fs::rename(filter, seccomp::filter_of(program))?;
    Ok(fs::rename(draft, program)?)
}

fn scratch_beside(path: &Path) -> Result<tempfile::TempDir> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent)
        .and_then(|()| tempfile::tempdir_in(parent))
        .context(|| format!("cannot write to {}", parent.display()))
}

impl Kernel {
    /// Opens the kernel in `directory`, after getting one from the package manager or the pinned
    /// one if there is none. The built-in backends keep theirs in `kernel` in the tools' directory.
    pub async fn install(directory: &Path) -> Result<Self> {
        if Self::open(directory).is_err() {
            kernel(None, directory, &Progress::default()).await?;
        }
        Self::open(directory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_gives_the_program_and_a_filter_that_lets_its_allocator_work() {
        let directory = tempfile::tempdir().unwrap();
        let release = directory.path().join("release");
        let program = directory.path().join("fc");
        let mut archive = tar::Builder::new(File::create(&release).unwrap());
        let rules = r#"{"api": {"filter": []}, "vcpu": {"filter": [{"syscall": "brk"}]}, "vmm": {"filter": []}}"#;
        for (name, content) in [
            ("firecracker-v1.17.0-x86_64.debug", "symbols"),
            ("firecracker-v1.17.0-x86_64", "program"),
            ("seccompiler-bin-v1.17.0-x86_64", "#!/bin/sh\ncp $4 $6"),
            ("seccomp-filter-v1.17.0-x86_64.json", rules),
        ] {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            let path = format!("release-v1.17.0-x86_64/{name}");
            archive.append_data(&mut header, path, content.as_bytes()).unwrap();
        }
        archive.finish().unwrap();
        unpack_firecracker(&release, &program).unwrap();
        assert_eq!(fs::read_to_string(&program).unwrap(), "program");
        assert_eq!(fs::metadata(&program).unwrap().permissions().mode() & 0o777, 0o755);

        let filter = fs::read(directory.path().join("fc.seccomp")).unwrap();
        let filter: serde_json::Value = serde_json::from_slice(&filter).unwrap();
        let calls = |thread: &str| {
            let rules = filter[thread]["filter"].as_array().unwrap().iter();
            Vec::from_iter(rules.map(|rule| rule["syscall"].as_str().unwrap())).join(" ")
        };
        assert_eq!(["api", "vcpu", "vmm"].map(calls), ["mmap mprotect", "brk mmap mprotect", ""]);
    }

    #[cfg(feature = "download")]
    fn package(file: &str, content: &[u8]) -> Vec<u8> {
        let mut data = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        data.append_data(&mut header, file, content).unwrap();
        let data = data.into_inner().unwrap();
        let mut package = ar::Builder::new(Vec::new());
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
        let tools = tempfile::tempdir().unwrap();
        let pin = download::Pin { name: "it", url: &url, sha256 };
        any_kernel(empty, &pin, &tools.path().join("kernel"), &Progress::default()).await.unwrap();
        assert_eq!(fs::read(tools.path().join("kernel/vmlinux")).unwrap(), image);
        assert_eq!(fs::read_dir(tools.path()).unwrap().count(), 1);
    }
}
