//! Debian's packages: from apt, which checks them against its signed index, and what is in them.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    process::Command,
};

use space_core::{Error, ErrorKind, Progress, Result, blocking};

use super::{Pin, scratch_beside};
use crate::programs::write_durably;

/// Runs one of apt's programs in `scratch`, and returns what it has printed.
pub(super) fn apt(program: &str, arguments: &[&str], scratch: &Path) -> io::Result<String> {
    let output =
        Command::new(program).args(arguments).env("LC_ALL", "C").current_dir(scratch).output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
    }
}

/// Has apt put a package into `scratch`, which is empty.
pub(super) fn download(package: &str, scratch: &Path) -> io::Result<PathBuf> {
    apt("apt-get", &["download", package], scratch)?;
    Ok(fs::read_dir(scratch)?.next().ok_or(io::ErrorKind::NotFound)??.path())
}

/// Calls `visit` with the path and the content of each file in a package.
pub(super) fn unpack(
    package: &[u8],
    mut visit: impl FnMut(&Path, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut members = ar::Archive::new(package);
    while let Some(member) = members.next_entry().transpose()? {
        if !member.header().identifier().starts_with(b"data.tar") {
            continue;
        }
        let (data, _) = niffler::get_reader(Box::new(member)).map_err(io::Error::other)?;
        for entry in tar::Archive::new(data).entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            visit(&path, &mut entry)?;
        }
    }
    Ok(())
}

/// A static program that Debian has in a package of the same name.
#[derive(Clone, Copy, Debug)]
pub struct PackagedProgram<'a> {
    name: &'static str,
    version: &'static str,
    pinned: Pin<'a>,
}

impl<'a> PackagedProgram<'a> {
    /// The program `name`, in any package whose version begins with `version`. Where apt has none, it comes
    /// from the package at `url`, which must have the digest `sha256`.
    pub const fn new(
        name: &'static str,
        version: &'static str,
        url: &'a str,
        sha256: &'a str,
    ) -> Self {
        Self { name, version, pinned: Pin { name, url, sha256 } }
    }

    /// Gets the package, and copies the program alone to `path`. That needs no root.
    pub async fn install(&self, path: &Path, progress: &Progress) -> Result<()> {
        let Self { name, version, pinned } = *self;
        let scratch = scratch_beside(path)?;
        progress.report(&format!("getting {name} from the package manager"), 0, None);
        let directory = scratch.path().to_owned();
        let from_apt = move || {
            let listing = apt("apt-cache", &["madison", name], &directory)?;
            let mut versions = listing.lines().filter_map(|it| Some(it.split('|').nth(1)?.trim()));
            let version = versions.find(|it| it.starts_with(version));
            let version = version.ok_or_else(|| io::Error::other("apt knows no such version"))?;
            download(&format!("{name}={version}"), &directory)
        };
        let package = match blocking(from_apt).await {
            Ok(package) => package,
            Err(error) => {
                tracing::info!(%error, "the package manager has no {name}");
                let package = scratch.path().join("pinned.deb");
                pinned.download(&package, progress).await.map(|()| package)?
            }
        };
        let path = path.to_owned();
        blocking(move || {
            let mut program = Vec::new();
            unpack(&fs::read(package)?, |path, content| {
                let is_wanted = path.ends_with(Path::new("bin").join(name));
                if is_wanted { content.read_to_end(&mut program).map(drop) } else { Ok(()) }
            })?;
            if program.is_empty() {
                return Err(Error::new(ErrorKind::Corrupt, format!("the package has no {name}")));
            }
            Ok(write_durably(&path, &program)?)
        })
        .await
    }
}

#[cfg(all(test, feature = "download"))]
#[allow(clippy::unwrap_used)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use sha2::{Digest, Sha256};

    use super::*;
    use crate::setup::download::tests::serve;

    /// Installs a program that apt does not know, from a package with a file at each of `paths`.
    async fn install(paths: &[&str], to: &Path) -> Result<()> {
        let mut data = tar::Builder::new(Vec::new());
        for path in paths {
            let mut header = tar::Header::new_gnu();
            header.set_size(path.len() as u64);
            data.append_data(&mut header, path, path.as_bytes())?;
        }
        let data = data.into_inner()?;
        let mut package = ar::Builder::new(Vec::new());
        package.append(&ar::Header::new(b"data.tar".into(), data.len() as u64), &data[..])?;
        let package = package.into_inner()?;
        let url = serve(&[("200 OK", &package)]).await;
        let digest = hex::encode(Sha256::digest(&package));
        PackagedProgram::new("space-sample", "1", &url, &digest)
            .install(to, &Progress::default())
            .await
    }

    #[tokio::test]
    async fn only_the_program_is_taken_from_a_pinned_package() {
        let tools = tempfile::tempdir().unwrap();
        let program = tools.path().join("program");
        let lacking = install(&["usr/share/doc/space-sample"], &program).await.unwrap_err();
        assert_eq!((lacking.kind(), program.exists()), (ErrorKind::Corrupt, false));
        install(&["usr/share/doc/space-sample", "usr/bin/space-sample"], &program).await.unwrap();
        assert_eq!(fs::read(&program).unwrap(), b"usr/bin/space-sample");
        assert_eq!(program.metadata().unwrap().permissions().mode() & 0o100, 0o100);
        assert_eq!(fs::read_dir(tools.path()).unwrap().count(), 1);
    }
}
