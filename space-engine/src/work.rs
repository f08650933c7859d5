//! The operations on the work in a sandbox's checkout: submit, sync, save, diff, apply and keep.

use std::{
    collections::HashSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use space_api::{
    Caller,
    errors::unexpected_reply,
    guest::{Output, Target},
    requests::{KeepWork, Submit},
    types::{Applied, AppliedFields, Synced, SyncedFields},
};
use space_core::{Error, ErrorKind, Name, Result};
use space_git::{Changes, Commit, Directory, Mark, Repository, Submission};

use crate::{
    lifecycle::{Lifecycle, RunningSandbox},
    sandboxes::{SandboxEntry, Sandboxes},
    tasks::Tasks,
    vm::Instance,
    workspaces::{Checkouts, Workspaces, checkout_of, nul_terminated, printed},
};

const MAX_MESSAGE: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct Work {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) checkouts: Arc<Checkouts>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) tasks: Arc<Tasks>,
}

/// The checkout of a sandbox that runs.
struct OpenCheckout<'a> {
    checkouts: &'a Checkouts,
    entry: Arc<SandboxEntry>,
    instance: Arc<Instance>,
    guest: Target,
}

/// Work that has just been saved.
struct SavedWork {
    repository: Repository,
    commit: Commit,
    /// The marker of the last apply that this work descends from.
    mark: Option<Mark>,
}

impl OpenCheckout<'_> {
    async fn run(&self, verb: &str, argument: &str, input: impl Into<Vec<u8>>) -> Result<Output> {
        self.checkouts.run_script(&self.entry, &self.guest, verb, argument, input).await
    }

    async fn save(&self) -> Result<SavedWork> {
        let mark = self.checkouts.save(&self.entry, &self.instance, &self.guest).await?;
        let repository = self.checkouts.repository(&self.entry).await?;
        let commit = self.checkouts.saved_work(&self.entry, &repository).await?;
        Ok(SavedWork { repository, commit, mark })
    }

    async fn base(&self, work: &SavedWork) -> Result<Commit> {
        self.checkouts.base(&self.entry, &work.repository, &work.commit).await
    }

    /// Fails with a conflict that names the files which a crash may have cut short or damaged.
    async fn check_no_file_is_torn(&self) -> Result<()> {
        if self.entry.state().record.spec.last_crash.is_none() {
            return Ok(());
        }
        printed(self.run("torn", "", "").await?).map(drop)
    }

    /// Checks the files that an apply would empty or delete on the host, and returns the base to apply
    /// from. The base omits files that the guest still has but now ignores, so they are not deleted.
    async fn verify_deletions(
        &self,
        work: &SavedWork,
        taken: &Commit,
        base: &Commit,
    ) -> Result<Commit> {
        self.check_no_file_is_torn().await?;
        let mut deleted = work.repository.deleted_files(base, &work.commit).await?;
        let output = self.run("deleted", taken.as_str(), nul_terminated(&deleted)).await?;
        let present = output.stdout.split(|byte| *byte == 0).map(OsStr::from_bytes);
        let present = HashSet::<_>::from_iter(present.map(Path::new));
        deleted.retain(|path| present.contains(&**path));
        printed(output)?;
        work.repository.check_uncommitted_work_is_kept(taken, base, &work.commit).await?;
        work.repository.without(base, &deleted, &[base]).await
    }

    /// Saves the work, and leaves `mark` in the guest. Returns the base to apply from, and the work.
    async fn prepare_apply(&self, taken: &Commit, mark: &Mark) -> Result<(Commit, Commit)> {
        let work = self.save().await?;
        let base = self.base(&work).await?;
        let from = self.verify_deletions(&work, taken, &base).await?;
        let last = work.mark.unwrap_or_else(Mark::random);
        work.repository.set_marked(&last, &base).await?;
        // A disk that has the mark after a crash must have the files too.
        self.instance.sync().await?;
        printed(self.run("mark", "", format!("{mark}\n{last}\n")).await?)?;
        self.instance.sync().await.map(|()| (from, work.commit))
    }
}

fn applied(Changes { added, changed, deleted }: Changes) -> Applied {
    let mut paths = [&added[..], &changed, &deleted].concat();
    paths.sort();
    AppliedFields { paths, added, changed, deleted, conflicts: Vec::new() }.build()
}

impl Work {
    /// Wakes a sandbox that has a checkout.
    async fn open(&self, caller: &Caller, sandbox: &Name) -> Result<OpenCheckout<'_>> {
        checkout_of(&*self.sandboxes.find(caller, sandbox)?)?;
        let RunningSandbox { entry, instance, guest, .. } =
            self.lifecycle.wake(caller, sandbox).await?;
        Ok(OpenCheckout { checkouts: &self.checkouts, entry, instance, guest: Target::Vm(guest) })
    }

    pub(crate) async fn submit(&self, caller: &Caller, request: Submit) -> Result<Submission> {
        let Submit { sandbox, message } = request;
        if message.trim().is_empty() || message.len() > MAX_MESSAGE || message.contains('\0') {
            let message = "a submission needs a message, of up to 1 MiB of text";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let checkout = self.open(caller, &sandbox).await?;
        let git_lock = checkout.entry.state().checkout.git_lock.clone();
        let _exclusive = git_lock.lock().await;
        checkout.entry.state().checkout.outcomes.clear();
        let output = checkout.run("submit", "", format!("{}\n", message.trim())).await?;
        let outcomes = std::mem::take(&mut checkout.entry.state().checkout.outcomes);
        let is_own =
            |(work, _): &(Commit, _)| work.as_str().as_bytes() == output.stdout.trim_ascii();
        let Some((work, outcome)) = outcomes.into_iter().rfind(is_own) else {
            return printed(output).and(Err(unexpected_reply()));
        };
        // Its own commit would otherwise be merged again with its next work.
        if let Ok(Submission::AlreadyThere { commit, .. }) = &outcome
            && *commit != work
        {
            printed(checkout.run("follow", commit.as_str(), "").await?)?;
        }
        outcome
    }

    pub(crate) async fn sync(&self, caller: &Caller, sandbox: &Name) -> Result<Synced> {
        let checkout = self.open(caller, sandbox).await?;
        let git_lock = checkout.entry.state().checkout.git_lock.clone();
        let _exclusive = git_lock.lock().await;
        let printed = printed(checkout.run("sync", "", "").await?)?;
        checkout.instance.sync().await?;
        let (head, conflicts) = printed.split_once('\n').unwrap_or_default();
        let conflicts = conflicts.split_terminator('\0').map(String::from).collect();
        Ok(SyncedFields { head: head.parse()?, conflicts }.build())
    }

    pub(crate) async fn save(&self, caller: &Caller, sandbox: &Name) -> Result<Commit> {
        Ok(self.open(caller, sandbox).await?.save().await?.commit)
    }

    /// A patch, in Base64.
    pub(crate) async fn diff(&self, caller: &Caller, sandbox: &Name) -> Result<String> {
        let checkout = self.open(caller, sandbox).await?;
        let work = checkout.save().await?;
        let base = checkout.base(&work).await?;
        Ok(BASE64_STANDARD.encode(work.repository.diff(&base, &work.commit).await?))
    }

    pub(crate) async fn apply(&self, caller: &Caller, sandbox: &Name) -> Result<Applied> {
        let entry = self.sandboxes.find(caller, sandbox)?;
        let Some((path, taken)) = self.checkouts.directory(&entry)? else {
            let message = format!("the workspace of {sandbox} did not come from a directory");
            return Err(Error::new(ErrorKind::InvalidInput, message).with_remedy("submit instead"));
        };
        let _applying = self.workspaces.applying.lock(path.clone()).await;
        let repository = self.checkouts.repository(&entry).await?;
        repository.finish_apply().await?;
        let mark = Mark::random();
        let prepare =
            async { self.open(caller, sandbox).await?.prepare_apply(&taken, &mark).await };
        let (base, work) = self.tasks.while_open(prepare).await?;

        let outcome = Directory::open(&path).await?.apply(&repository, &base, &work, &mark).await;
        if Repository::has_unfinished_apply(repository.path()) {
            let workspace = checkout_of(&entry)?.workspace;
            self.workspaces.finish_apply_later(entry.namespace.clone(), workspace);
        }
        let changes = match outcome? {
            Ok(changes) => changes,
            Err(conflicts) => {
                return Ok(
                    AppliedFields { conflicts, ..AppliedFields::of(Applied::default()) }.build()
                );
            }
        };
        if let Err(error) = repository.set_applied(entry.id, &work).await {
            tracing::warn!(%error, "cannot record the applied work; the next save will retry");
        }
        Ok(applied(changes))
    }

    /// Puts the work on a new branch, and returns the repository that has that.
    pub(crate) async fn keep(&self, caller: &Caller, request: KeepWork) -> Result<Option<PathBuf>> {
        let KeepWork { sandbox, branch } = request;
        let checkout = self.tasks.while_open(self.open(caller, &sandbox)).await?;
        let saved = self.tasks.while_open(checkout.save()).await?;
        let entry = &checkout.entry;
        if !self.checkouts.is_new(entry, &saved.repository, &saved.commit).await? {
            return Ok(None);
        }
        // A new branch overwrites nothing, so files damaged by a crash give a notice and not an error.
        match checkout.check_no_file_is_torn().await {
            Err(torn) if torn.kind() == ErrorKind::Conflict => {
                let files = torn.message().split_once('\n').unwrap_or_default().1;
                let notice = format!(
                    "a crash may have cut short or damaged these files of {branch}:\n{files}"
                );
                self.sandboxes.commit(entry, |record| record.notify(notice)).await?;
            }
            checked => checked?,
        }
        self.checkouts.put_on_branch(entry, saved.commit, &branch).await
    }
}
