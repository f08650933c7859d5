//! A parcel's files on this node, with their chunks. The next parcel of the same sandbox has mostly
//! the same ones, which then are neither read for an upload nor downloaded.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use space_core::{Name, Result, Storage, blocking};

use crate::{Images, transfer::Layout};

/// Tells a file from another that has taken its path.
#[derive(Debug, PartialEq)]
struct Identity {
    inode: u64,
    modified: SystemTime,
}

impl Identity {
    fn of(file: &File) -> io::Result<Self> {
        let status = file.metadata()?;
        Ok(Self { inode: status.ino(), modified: status.modified()? })
    }
}

/// The files of a directory, which do not change. It holds none of them open, and they may be removed.
#[derive(Debug)]
pub struct LocalFiles {
    directory: PathBuf,
    files: BTreeMap<Name, (Layout, Identity)>,
}

/// A new file, and the chunks that it still lacks.
pub(super) struct Unfinished {
    pub(super) file: Arc<File>,
    pub(super) missing: Layout,
}

impl LocalFiles {
    /// Reads the files in `directory`, except what each shares with its namesake in `relative`. With
    /// one of those, both must be published volumes of one storage.
    pub async fn describe(directory: &Path, relative: Option<Arc<Self>>) -> Result<Self> {
        let directory = directory.to_owned();
        blocking(move || {
            let describe = |entry: io::Result<fs::DirEntry>| {
                let entry = entry?;
                let name: Name = entry.file_name().to_string_lossy().parse()?;
                let file = File::open(entry.path())?;
                let layout = match relative.as_ref().and_then(|it| it.reopen(&name)) {
                    Some((namesake, layout)) => layout.of_relative(&namesake, &file)?,
                    None => Layout::of(&file, name.as_str() != Images::FILE)?,
                };
                Ok((name, (layout, Identity::of(&file)?)))
            };
            let files = fs::read_dir(&directory)?.map(describe).collect::<Result<_>>()?;
            Ok(Self { directory, files })
        })
        .await
    }

    /// The files in `directory`, which have just been written from `layouts`.
    pub(super) fn written(directory: &Path, layouts: BTreeMap<Name, Layout>) -> Result<Self> {
        let identify = |(name, layout): (Name, _)| {
            let identity = Identity::of(&File::open(directory.join(name.as_str()))?)?;
            Ok((name, (layout, identity)))
        };
        let files = layouts.into_iter().map(identify).collect::<Result<_>>()?;
        Ok(Self { directory: directory.into(), files })
    }

    /// The same files, once their directory has been renamed.
    #[must_use]
    pub fn moved_to(self, directory: PathBuf) -> Self {
        Self { directory, ..self }
    }

    pub(super) fn layouts(&self) -> impl Iterator<Item = (&Name, &Layout)> {
        self.files.iter().map(|(name, (layout, _))| (name, layout))
    }

    pub(super) fn open(&self, name: &Name) -> io::Result<File> {
        File::open(self.directory.join(name.as_str()))
    }

    /// A file with its layout, if it is still there.
    fn reopen(&self, name: &Name) -> Option<(File, &Layout)> {
        let (layout, identity) = self.files.get(name)?;
        let file = self.open(name).ok()?;
        (Identity::of(&file).ok()? == *identity).then_some((file, layout))
    }
}

/// Earlier files to begin a download from, and the storage that can clone them.
pub type Relative<'a> = (&'a LocalFiles, &'a dyn Storage);

impl Unfinished {
    /// Creates the file `name` in `directory`, as a clone of its namesake in `relative` if there is one.
    pub(super) async fn create(
        directory: &Path,
        (name, wanted): (&Name, &Layout),
        relative: Option<Relative<'_>>,
    ) -> Result<Self> {
        let path = directory.join(name.as_str());
        let namesake = relative.and_then(|(files, storage)| Some((files.reopen(name)?, storage)));
        let Some(((namesake, layout), storage)) = namesake else {
            let file = File::create_new(path)?;
            file.set_len(wanted.length)?;
            return Ok(Self { file: file.into(), missing: wanted.clone() });
        };
        storage.clone_file(&namesake, &path).await?;
        let file = File::options().write(true).open(path)?;
        let (layout, wanted) = (layout.clone(), wanted.clone());
        blocking(move || {
            let missing = layout.prepare_for(&wanted, &file)?;
            Ok(Self { file: file.into(), missing })
        })
        .await
    }
}
