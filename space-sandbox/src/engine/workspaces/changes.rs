//! What a sandbox has changed in its checkout, and the ways in which that gets to a directory.

use std::{
    collections::HashSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use space_core::{Error, ErrorKind, Result};
use space_git::{Commit, Directory, Losses, Mark, Repository};

use super::checkout::{succeeded, terminated};
use crate::{
    Applied, PendingWork,
    api::requests::{KeepWork, OnSandbox},
    call::Target,
    engine::{Caller, Engine, cell::Cell},
};

impl Cell {
    /// Asks the guest about the files that would lose their content on the host, and returns the base
    /// to apply from. That lacks the files which are only ignored now, so they are not deleted.
    async fn confirm_losses(
        &self,
        guest: &Target,
        repository: &Repository,
        [taken, base, work]: [&Commit; 3],
    ) -> Result<Commit> {
        let Losses { mut deleted, emptied } = repository.losses(base, work).await?;
        let crash = self.live().record.recovery.as_ref().map(|it| it.time);
        if let Some(crash) = crash.filter(|_| !emptied.is_empty()) {
            let seconds = crash.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() + 1;
            let seconds = seconds.to_string();
            succeeded(self.run(guest, "emptied", &seconds, terminated(&emptied)).await?)?;
        }
        let output = self.run(guest, "deleted", taken.as_str(), terminated(&deleted)).await?;
        let present = output.stdout.split(|byte| *byte == 0).map(OsStr::from_bytes);
        let present = HashSet::<_>::from_iter(present.map(Path::new));
        deleted.retain(|path| present.contains(&**path));
        succeeded(output)?;
        repository.check_uncommitted_work_is_kept(taken, base, work).await?;
        repository.without(base, &deleted, &[base]).await
    }
}

impl Engine {
    pub(super) async fn repository_of(&self, cell: &Cell) -> Result<Repository> {
        self.repository(&cell.namespace, &cell.checkout()?.workspace).await
    }

    /// The directory that its workspace came from, with the commit that it was taken as.
    fn directory(&self, cell: &Cell) -> Result<Option<(PathBuf, Commit)>> {
        Ok(self.entry(&cell.namespace, &cell.checkout()?.workspace)?.directory.clone())
    }

    /// What its saved work has in common with the directory, if its workspace came from one.
    pub(super) async fn last_applied(&self, cell: &Cell) -> Result<Option<Commit>> {
        let Some((_, taken)) = self.directory(cell)? else { return Ok(None) };
        Ok(Some(self.repository_of(cell).await?.applied(cell.id).await?.unwrap_or(taken)))
    }

    /// Makes the work that the guest's `marks` name the last that was applied, and returns its mark.
    ///
    /// The marks go back in time with the guest's files. So a file that was applied, and that a
    /// rewind then took from the guest, does not look as if the guest had deleted it.
    pub(super) async fn follow_history(
        &self,
        cell: &Cell,
        applied: &Commit,
        marks: &str,
    ) -> Result<Option<Mark>> {
        let directory = self.directory(cell)?.filter(|_| marks.trim() != "unmarked");
        let Some((_, taken)) = directory else { return Ok(None) };
        let repository = self.repository_of(cell).await?;
        let mut found = (None, taken);
        for mark in marks.lines().take(2).filter_map(|line| line.parse::<Mark>().ok()) {
            if let Some(work) = repository.marked(&mark).await? {
                found = (Some(mark), work);
                break;
            }
        }
        let (mark, base) = found;
        if base != *applied {
            repository.set_applied(cell.id, &base).await?;
        }
        Ok(mark)
    }

    /// What its changes are counted from. Work with a history of its own is counted from the branch.
    async fn base(&self, cell: &Cell, repository: &Repository, work: &Commit) -> Result<Commit> {
        if let Some(applied) = self.last_applied(cell).await? {
            return Ok(applied);
        }
        let head = match repository.head(&cell.checkout()?.branch).await? {
            None => repository.resolve("HEAD").await?,
            head => head,
        };
        let head = head.unwrap_or(work.clone());
        match repository.base(&head, work).await {
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(head),
            base => base,
        }
    }

    /// Its saved work, if any of that is neither applied nor submitted.
    pub(in crate::engine) async fn pending_work(&self, cell: &Cell) -> Result<Option<PendingWork>> {
        let Ok(checkout) = cell.checkout() else { return Ok(None) };
        let repository = self.repository_of(cell).await?;
        let Some(commit) = repository.saved_work(cell.id).await? else { return Ok(None) };
        let base = self.base(cell, &repository, &commit).await?;
        let is_on_branch = cell.live().work.on_branch.as_ref() == Some(&commit);
        let files = if is_on_branch { 0 } else { repository.count_changes(&base, &commit).await? };
        let branches = repository.saved_branches(cell.id).await?;
        let directory = self.directory(cell)?;
        Ok((files > 0 || branches.is_some()).then(|| PendingWork {
            workspace: checkout.workspace.to_string(),
            repository: repository.path().into(),
            directory: directory.map(|(path, _)| path),
            base,
            commit,
            files,
            branches,
        }))
    }
}

impl Caller {
    pub(crate) async fn diff(self, request: OnSandbox) -> Result<String> {
        let (cell, repository, work) = self.present(request.sandbox).await?;
        let base = self.base(&cell, &repository, &work).await?;
        Ok(BASE64_STANDARD.encode(repository.diff(&base, &work).await?))
    }

    pub(crate) async fn apply(self, OnSandbox { sandbox }: OnSandbox) -> Result<Applied> {
        let cell = self.find(&sandbox)?;
        let Some((path, taken)) = self.directory(&cell)? else {
            let message = format!("the workspace of {sandbox} did not come from a directory");
            return Err(Error::new(ErrorKind::InvalidInput, message).with_remedy("submit instead"));
        };
        let _turn = self.turn_to_make(crate::stored::digest(&("apply", &path))?).await;
        let repository = self.repository_of(&cell).await?;
        repository.finish_apply().await?;
        let mark = Mark::random();
        let prepare = async {
            let (_, instance, guest) = self.at_work(sandbox).await?;
            let last = self.save_checkout(&cell, &instance, &guest).await?;
            let work =
                repository.saved_work(cell.id).await?.ok_or_else(crate::call::out_of_place)?;
            let base = self.base(&cell, &repository, &work).await?;
            let from = cell.confirm_losses(&guest, &repository, [&taken, &base, &work]).await?;
            let last = last.unwrap_or_else(Mark::random);
            repository.set_marked(&last, &base).await?;
            // A disk that has the mark after a crash must have the files too.
            instance.sync(true).await?;
            succeeded(cell.run(&guest, "mark", "", format!("{mark}\n{last}\n")).await?)?;
            instance.sync(true).await.map(|()| (from, work))
        };
        let (base, work) = self.while_open(prepare).await?;
        let outcome = Directory::open(&path).await?.apply(&repository, &base, &work, &mark).await;
        if Repository::has_unfinished_apply(repository.path()) {
            self.finish_apply_later(cell.namespace.clone(), cell.checkout()?.workspace.clone());
        }
        let changes = match outcome? {
            Ok(changes) => changes,
            Err(conflicts) => return Ok(Applied { conflicts, ..Applied::default() }),
        };
        if let Err(error) = repository.set_applied(cell.id, &work).await {
            tracing::warn!(%error, "the next save notes what was applied");
        }
        Ok(changes.into())
    }

    pub(crate) async fn keep_work(
        self,
        KeepWork { sandbox, branch }: KeepWork,
    ) -> Result<Option<PathBuf>> {
        let (cell, repository, work) = self.while_open(self.present(sandbox)).await?;
        let base = self.base(&cell, &repository, &work).await?;
        if repository.count_changes(&base, &work).await? == 0 {
            return Ok(None);
        }
        let entry = self.entry(&cell.namespace, &cell.checkout()?.workspace)?;
        let mut place = repository.path().to_owned();
        if let Some((path, taken)) = &entry.directory
            && let Some(work) = repository.without_included(taken, &work, &entry.included).await?
            && Directory::open(path).await?.leave(&repository, &work, &branch).await?
        {
            place.clone_from(path);
        } else {
            repository.add_branch(&branch, &work).await?;
        }
        cell.live().work.on_branch = Some(work);
        Ok(Some(place))
    }
}
