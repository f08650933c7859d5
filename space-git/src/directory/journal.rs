//! Changes many files as one.
//!
//! The new files wait in a staging directory beside the user's. A journal in the workspace lists the
//! renames that put the old files aside and the new ones in place. Renaming that journal is the
//! commit: until then a failure or the next call undoes the moves, and afterwards it only tidies up.
//! Nothing is deleted before the commit. All of this blocks.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File, Metadata},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use space_core::{Context, Error, ErrorKind, Result};

#[cfg(test)]
use super::tests::injected_fault;
use crate::{Commit, Mark};

const FORMAT: u32 = 1;
const BEGUN: &str = "space-apply.json";
const COMMITTED: &str = "space-applied.json";

/// A file's size and mtime, to detect writes. A rename does not change them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub(super) fn of(file: &Metadata) -> Self {
        Self { size: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    /// Moves the user's file into the staging directory.
    SetAside(Stamp),
    /// The same, of a directory in which no file is left.
    SetDirectoryAside,
    MakeDirectory,
    /// Moves a new file out of the staging directory.
    Place(Stamp),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Move {
    /// From the top of the directory. It need not be UTF-8.
    pub(super) path: OsString,
    pub(super) action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Journal {
    format: u32,
    /// The user's directory.
    pub(super) root: PathBuf,
    /// Its place in its repository, which Git puts before the names of the new files.
    prefix: PathBuf,
    pub(super) mark: Mark,
    pub(super) work: Commit,
    moves: Vec<Move>,
    /// The directory that has this journal.
    #[serde(skip)]
    home: PathBuf,
}

#[cfg(not(test))]
fn injected_fault(_root: &Path) -> io::Result<()> {
    Ok(())
}

/// What is at `path` below `root`. No link is followed, so there is nothing behind one.
pub(super) fn inspect(root: &Path, path: &Path) -> Result<Option<Metadata>> {
    let mut at = root.to_owned();
    let mut found = None::<Metadata>;
    for name in path {
        if found.is_some_and(|parent| !parent.is_dir()) {
            return Ok(None);
        }
        at.push(name);
        found = match at.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            found => Some(found.context(|| format!("cannot look at {path:?}"))?),
        };
    }
    Ok(found)
}

/// The first file, or link, below a directory for which `is_wanted` holds.
pub(super) fn find_file(
    directory: &Path,
    is_wanted: &impl Fn(&Path) -> bool,
) -> io::Result<Option<PathBuf>> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let found = match entry.file_type()?.is_dir() {
            true => find_file(&entry.path(), is_wanted)?,
            false => Some(entry.path()).filter(|path| is_wanted(path)),
        };
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

pub(super) fn changed_meanwhile(path: &Path) -> Error {
    Error::new(ErrorKind::Conflict, format!("{path:?} was changed meanwhile"))
        .with_remedy("apply again")
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

impl Journal {
    pub(super) fn new(home: &Path, root: &Path, prefix: PathBuf, mark: Mark, work: Commit) -> Self {
        let home = home.into();
        let root = root.into();
        Self { format: FORMAT, root, prefix, mark, work, moves: Vec::new(), home }
    }

    /// The journal in `home`, if there is one, and whether it is committed.
    pub(super) fn find(home: &Path) -> Result<Option<(Self, bool)>> {
        let Some(name) = [BEGUN, COMMITTED].into_iter().find(|it| exists(&home.join(it))) else {
            return Ok(None);
        };
        let path = home.join(name);
        let damaged = |error| {
            Error::new(ErrorKind::Corrupt, format!("{} is damaged", path.display()))
                .caused_by(error)
        };
        let fields: serde_json::Value =
            serde_json::from_slice(&fs::read(&path)?).map_err(damaged)?;
        if fields["format"] != FORMAT {
            let message = format!("{} has format {}", path.display(), fields["format"]);
            return Err(
                Error::new(ErrorKind::Incompatible, message).with_remedy("use a newer release")
            );
        }
        let journal = serde_json::from_value(fields).map_err(damaged)?;
        Ok(Some((Self { home: home.into(), ..journal }, name == COMMITTED)))
    }

    pub(super) fn is_in(home: &Path) -> bool {
        [BEGUN, COMMITTED].iter().any(|name| exists(&home.join(name)))
    }

    fn stage(&self) -> PathBuf {
        self.root.join(format!(".space-apply-{:.12}", self.mark))
    }

    /// The directory that Git writes the new files into.
    pub(super) fn new_files(&self) -> PathBuf {
        self.stage().join("new/")
    }

    pub(super) fn new_file(&self, path: &Path) -> PathBuf {
        self.new_files().join(&self.prefix).join(path)
    }

    fn old_file(&self, number: usize) -> PathBuf {
        self.stage().join(format!("old-{number}"))
    }

    fn write(&self) -> io::Result<()> {
        injected_fault(&self.root)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.home)?;
        draft.write_all(&serde_json::to_vec(self)?)?;
        draft.as_file().sync_all()?;
        draft.persist(self.home.join(BEGUN))?;
        File::open(&self.home)?.sync_all()
    }

    /// Makes the staging directory, and returns its metadata, which has the filesystem's time.
    pub(super) fn begin(&self) -> Result<Metadata> {
        self.write().context(|| "cannot write the journal")?;
        let begin = || {
            injected_fault(&self.root)?;
            DirBuilder::new().mode(0o700).create(self.stage())?;
            injected_fault(&self.root)?;
            fs::write(self.stage().join(".gitignore"), "*")?;
            self.stage().metadata()
        };
        begin().context(|| format!("cannot write in {}", self.root.display()))
    }

    /// A locked file with this content. A Git that has it as its input may outlive a process that
    /// is killed, and [`remove_stage`](Self::remove_stage) then waits for that.
    pub(super) fn locked_list(&self, content: &[u8]) -> Result<File> {
        injected_fault(&self.root)?;
        let path = self.stage().join("list");
        let list = fs::write(&path, content).and_then(|()| File::open(path))?;
        list.lock()?;
        Ok(list)
    }

    /// Makes the moves, and commits.
    pub(super) fn perform(&mut self, moves: Vec<Move>) -> Result<()> {
        self.moves = moves;
        self.sync()?;
        self.write().context(|| "cannot write the journal")?;
        for (number, Move { path, action }) in self.moves.iter().enumerate() {
            self.make(number, path.as_ref(), *action)?;
        }
        self.sync()?;
        injected_fault(&self.root)?;
        fs::rename(self.home.join(BEGUN), self.home.join(COMMITTED))?;
        Ok(File::open(&self.home)?.sync_all()?)
    }

    fn sync(&self) -> Result<()> {
        let sync = || {
            injected_fault(&self.root)?;
            io::Result::Ok(rustix::fs::syncfs(File::open(&self.root)?)?)
        };
        sync().context(|| format!("cannot sync {}", self.root.display()))
    }

    /// Whether each directory above `path` is a real one, so that nothing is moved through a link.
    fn has_parent(&self, path: &Path) -> Result<bool> {
        match path.parent().filter(|parent| parent != &Path::new("")) {
            Some(parent) => Ok(inspect(&self.root, parent)?.is_some_and(|it| it.is_dir())),
            None => Ok(true),
        }
    }

    fn make(&self, number: usize, path: &Path, action: Action) -> Result<()> {
        let target = self.root.join(path);
        let is_as_planned = match (action, inspect(&self.root, path)?) {
            (Action::SetAside(stamp), Some(file)) => !file.is_dir() && Stamp::of(&file) == stamp,
            (Action::SetDirectoryAside, Some(directory)) => {
                directory.is_dir() && find_file(&target, &|_| true)?.is_none()
            }
            (Action::MakeDirectory | Action::Place(_), None) => self.has_parent(path)?,
            _ => false,
        };
        if !is_as_planned {
            return Err(changed_meanwhile(path));
        }
        let make = || {
            injected_fault(&self.root)?;
            match action {
                Action::MakeDirectory => fs::create_dir(&target),
                Action::Place(_) => fs::rename(self.new_file(path), &target),
                _ => fs::rename(&target, self.old_file(number)),
            }
        };
        make().context(|| format!("cannot change {path:?}"))
    }

    /// Takes back the moves that were made, which the staging directory shows. It can be repeated.
    pub(super) fn undo(&self) -> Result<()> {
        self.root.metadata().context(|| format!("cannot open {}", self.root.display()))?;
        if !exists(&self.stage()) {
            return Ok(());
        }
        for (number, Move { path, action }) in self.moves.iter().enumerate().rev() {
            let taken_back = self.take_back(number, path.as_ref(), *action);
            taken_back.map_err(|error| {
                let remedy = format!("the files from before are in {}", self.stage().display());
                error.during(format!("cannot put {path:?} back")).with_remedy(remedy)
            })?;
        }
        self.sync()
    }

    /// A file that the user has written since a crash stays, and the old one is put beside it.
    fn take_back(&self, number: usize, path: &Path, action: Action) -> Result<()> {
        let target = self.root.join(path);
        let found = inspect(&self.root, path)?;
        let old = self.old_file(number);
        let new = self.new_file(path);
        injected_fault(&self.root)?;
        match action {
            Action::Place(stamp) => {
                if found.is_some_and(|it| !it.is_dir() && Stamp::of(&it) == stamp) && !exists(&new)
                {
                    fs::rename(target, new)?;
                }
            }
            Action::MakeDirectory => {
                if found.is_some_and(|it| it.is_dir()) && fs::read_dir(&target)?.next().is_none() {
                    fs::remove_dir(target)?;
                }
            }
            _ if !exists(&old) => {}
            _ if found.is_none() && self.has_parent(path)? => fs::rename(old, target)?,
            _ => {
                let mut beside = match self.has_parent(path)? {
                    true => target,
                    false => self.root.join(path.file_name().unwrap_or_default()),
                };
                beside.as_mut_os_string().push(format!(".before-apply-{:.4}-{number}", self.mark));
                fs::rename(old, &beside)?;
                tracing::warn!(?beside, "a file was edited after an apply was cut short");
            }
        }
        Ok(())
    }

    /// Removes the directories that the moves have left empty, as Git does.
    pub(super) fn prune(&self) -> Result<()> {
        let is_removal = |it: &&Move| matches!(it.action, Action::SetAside(_));
        for Move { path, .. } in self.moves.iter().filter(is_removal) {
            for parent in Path::new(path).ancestors().skip(1) {
                injected_fault(&self.root)?;
                if inspect(&self.root, parent)?.is_some_and(|it| it.is_dir()) {
                    let _ = fs::remove_dir(self.root.join(parent));
                }
            }
        }
        Ok(())
    }

    pub(super) fn remove_stage(&self) -> Result<()> {
        let stage = self.stage();
        if let Ok(list) = File::open(stage.join("list")) {
            list.lock()?;
        }
        injected_fault(&self.root)?;
        if exists(&stage) {
            fs::remove_dir_all(&stage).context(|| format!("cannot remove {}", stage.display()))?;
        }
        Ok(())
    }

    pub(super) fn remove(&self, is_committed: bool) -> Result<()> {
        injected_fault(&self.root)?;
        Ok(fs::remove_file(self.home.join(if is_committed { COMMITTED } else { BEGUN }))?)
    }
}
