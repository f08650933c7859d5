//! Finds the moves that take a directory from one tree to another, or what is in their way.

use std::{
    collections::BTreeSet,
    fs::{self, Metadata, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
};

use space_core::{Context, Error, ErrorKind, Result};

use super::{
    Changes,
    journal::{Action, Journal, Move, Stamp, changed_meanwhile, find_file, inspect},
};
use crate::tree::{Difference, Entry};

/// How many paths a refusal names.
const MAX_PATHS_SHOWN: usize = 20;

/// The moves so far, and what they will have done.
struct Plan<'a> {
    journal: &'a Journal,
    moves: Vec<Move>,
    set_aside: BTreeSet<PathBuf>,
    made: BTreeSet<PathBuf>,
    in_the_way: BTreeSet<PathBuf>,
}

/// The new files must be staged. `began` has the time before the user's files were read. This blocks.
pub(super) fn plan(
    journal: &Journal,
    differences: &[Difference],
    began: &Metadata,
) -> Result<(Vec<Move>, Changes)> {
    let (moves, set_aside, made, in_the_way) = Default::default();
    let mut plan = Plan { journal, moves, set_aside, made, in_the_way };
    let mut changes = Changes::default();
    let name = |path: &Path| path.to_string_lossy().into_owned();
    for Difference { path, .. } in differences.iter().filter(|it| it.new.is_none()) {
        if plan.set_file_aside(path, began)?.is_some() {
            changes.deleted.push(name(path));
        }
    }
    for Difference { path, old, new } in differences {
        let Some(new) = new else { continue };
        let replaced = if old.is_some() { plan.set_file_aside(path, began)? } else { None };
        if let Some((file, old)) = replaced.as_ref().zip(old.as_ref()) {
            inherit(&journal.new_file(path), file, old, new)
                .context(|| format!("cannot keep the permissions of {path:?}"))?;
        }
        if plan.place(path)? {
            if replaced.is_some() { &mut changes.changed } else { &mut changes.added }
                .push(name(path));
        }
    }
    if plan.in_the_way.is_empty() {
        return Ok((plan.moves, changes));
    }
    let named: Vec<_> = plan.in_the_way.iter().take(MAX_PATHS_SHOWN).collect();
    let message = format!("files that are ignored or left out are in the way: {named:?}");
    Err(Error::new(ErrorKind::Conflict, message)
        .with_remedy("move them away, or remove those paths in the sandbox"))
}

impl Plan<'_> {
    fn push(&mut self, path: &Path, action: Action) {
        self.moves.push(Move { path: path.into(), action });
    }

    /// What will be at `path` after the moves so far.
    fn remaining(&self, path: &Path) -> Result<Option<Metadata>> {
        match path.ancestors().any(|it| self.set_aside.contains(it)) {
            true => Ok(None),
            false => inspect(&self.journal.root, path),
        }
    }

    /// Returns the file, unless it is gone already.
    fn set_file_aside(&mut self, path: &Path, began: &Metadata) -> Result<Option<Metadata>> {
        let Some(file) = inspect(&self.journal.root, path)? else { return Ok(None) };
        if file.is_dir() || (file.ctime(), file.ctime_nsec()) > (began.ctime(), began.ctime_nsec())
        {
            return Err(changed_meanwhile(path));
        }
        self.push(path, Action::SetAside(Stamp::of(&file)));
        self.set_aside.insert(path.into());
        Ok(Some(file))
    }

    /// Says whether the new file is to be moved there. One that is there already is not.
    fn place(&mut self, path: &Path) -> Result<bool> {
        let root = &self.journal.root;
        let new = self.journal.new_file(path);
        let parents = path.ancestors().skip(1).filter(|it| *it != Path::new(""));
        for parent in Vec::from_iter(parents).into_iter().rev() {
            match self.remaining(parent)? {
                Some(found) if !found.is_dir() => {
                    self.in_the_way.insert(parent.into());
                    return Ok(false);
                }
                None if self.made.insert(parent.into()) => self.push(parent, Action::MakeDirectory),
                _ => {}
            }
        }
        let staged = new.symlink_metadata()?;
        let target = root.join(path);
        let is_clear = match self.remaining(path)? {
            None => true,
            Some(found) if found.is_dir() => {
                let stays =
                    |it: &Path| it.strip_prefix(root).is_ok_and(|it| !self.set_aside.contains(it));
                let file =
                    find_file(&target, &stays).context(|| format!("cannot list {path:?}"))?;
                self.push(path, Action::SetDirectoryAside);
                file.is_none()
            }
            Some(found) if is_same(&target, &found, &new, &staged) => return Ok(false),
            Some(_) => false,
        };
        if !is_clear {
            self.in_the_way.insert(path.into());
        }
        self.push(path, Action::Place(Stamp::of(&staged)));
        Ok(true)
    }
}

fn is_same(one: &Path, its: &Metadata, other: &Path, others: &Metadata) -> bool {
    let content = |path: &Path| match its.is_symlink() {
        true => fs::read_link(path).map(|it| it.into_os_string().into_encoded_bytes()),
        false => fs::read(path),
    };
    (its.file_type(), its.len()) == (others.file_type(), others.len())
        && matches!((content(one), content(other)), (Ok(one), Ok(other)) if one == other)
}

/// Git knows one bit of a mode. The rest stays, so that a private file does not become public.
fn inherit(staged: &Path, replaced: &Metadata, old: &Entry, new: &Entry) -> std::io::Result<()> {
    // Best effort: only root can change a file's owner, and other users do not need to.
    let _ = lchown(staged, Some(replaced.uid()), Some(replaced.gid()));
    let file = staged.symlink_metadata()?;
    if !replaced.is_file() || !file.is_file() {
        return Ok(());
    }
    let mode = replaced.mode() & 0o777;
    let mode = match (old.is_executable(), new.is_executable()) {
        (false, true) => mode | (mode & 0o444) >> 2,
        (true, false) => mode & !0o111,
        _ => mode,
    };
    match file.mode() & 0o777 == mode {
        true => Ok(()),
        false => fs::set_permissions(staged, Permissions::from_mode(mode)),
    }
}
