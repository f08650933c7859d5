//! A storage of one's own, written on public items alone, and the conformance suite run against it.
//!
//! Give it an image that has Debian's essential packages and Python: `own_storage tar:ROOT`.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use rustix::{
    fs::{CWD, RenameFlags, SeekFrom, renameat_with, seek},
    io::Errno,
};
use space_sandbox::{
    Result, Runtime, Size, StorageInfo, async_trait,
    backend::{Shelf, Storage, Volume},
    conformance::{ISOLATION, STORAGE, Subject},
};

/// All volumes side by side in one directory, each named `SHELF.KEY`.
#[derive(Debug)]
struct Flat {
    root: PathBuf,
    info: StorageInfo,
}

impl Flat {
    fn open(root: PathBuf) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&root)?;
        Ok(Self { root, info: StorageInfo::new("flat") })
    }
}

async fn blocking(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> Result<()> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(io::Error::other)??)
}

fn copy_with_holes(from: &File, to: &File) -> io::Result<()> {
    let mut at = 0;
    let mut buffer = vec![0; 1 << 20];
    loop {
        at = match seek(from, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => return to.set_len(from.metadata()?.len()),
            data => data?,
        };
        let left = usize::try_from(seek(from, SeekFrom::Hole(at))? - at).unwrap_or(usize::MAX);
        let count = from.read_at(&mut buffer[..left.min(1 << 20)], at)?;
        to.write_all_at(&buffer[..count], at)?;
        at += count as u64;
    }
}

#[async_trait]
impl Storage for Flat {
    fn info(&self) -> &StorageInfo {
        &self.info
    }

    fn path(&self, volume: &Volume) -> PathBuf {
        self.root.join(format!("{}.{}", volume.shelf().name(), volume.key()))
    }

    async fn create(&self, volume: &Volume) -> Result<()> {
        Ok(fs::create_dir(self.path(volume))?)
    }

    async fn clone_file(&self, from: &File, to: &Path) -> Result<()> {
        let from = from.try_clone()?;
        let to = File::create_new(to)?;
        blocking(move || copy_with_holes(&from, &to)).await
    }

    async fn publish(&self, draft: &Volume, volume: &Volume) -> Result<()> {
        let from = self.path(draft);
        let to = self.path(volume);
        let root = self.root.clone();
        blocking(move || {
            for file in fs::read_dir(&from)? {
                File::open(file?.path())?.sync_all()?;
            }
            File::open(&from)?.sync_all()?;
            renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?;
            File::open(root)?.sync_all()
        })
        .await
    }

    async fn remove(&self, volume: &Volume) -> Result<()> {
        let path = self.path(volume);
        let root = self.root.clone();
        blocking(move || {
            // It goes in one step. What a crash leaves of it is scratch, which the runtime clears.
            let bin = tempfile::Builder::new().prefix("scratch.bin-").tempdir_in(root)?;
            match fs::rename(path, &bin) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
                _ => bin.close(),
            }
        })
        .await
    }

    async fn list(&self, shelf: Shelf) -> Result<Vec<Volume>> {
        let prefix = format!("{}.", shelf.name());
        let mut volumes = Vec::new();
        for entry in fs::read_dir(&self.root)? {
            if let Some(key) = entry?.file_name().to_string_lossy().strip_prefix(&prefix) {
                volumes.push(Volume::new(shelf, key)?);
            }
        }
        Ok(volumes)
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let image = std::env::args().nth(1).context("name an image, such as tar:debian.tar")?;
    let home = tempfile::tempdir()?;
    for case in STORAGE {
        case.run(Arc::new(Flat::open(home.path().join(case.name()))?)).await?;
        println!("ok {}", case.name());
    }

    // The cases of checkpoints, on real VMs whose files it keeps.
    let storage = Arc::new(Flat::open(home.path().join("volumes"))?);
    let runtime =
        Runtime::builder().home(home.path()).storage(storage).setup().await?.open().await?;
    let template = runtime.templates().build("debian").image(image).memory(Size::mib(256)).await?;
    for case in ISOLATION.iter().filter(|case| case.name().starts_with("snapshots::")) {
        case.run(Subject::new(runtime.clone(), template.clone())).await?;
        println!("ok {}", case.name());
    }
    Ok(runtime.close().await?)
}
