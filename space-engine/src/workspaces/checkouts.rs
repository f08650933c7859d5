//! Has a guest's own Git make and save its checkout. The host believes only what arrives in the
//! repository.

use std::{
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use space_api::{
    Caller,
    errors::unexpected_reply,
    guest::{Command, Output, Target},
    requests::CheckoutOptions,
    types::{PendingWork, PendingWorkFields},
};
use space_core::{
    Aspect, Error, ErrorKind, Name, Result, Role,
    git::{Branch, Commit},
    now,
};
use space_git::{Directory, Mark, Repository};
use space_net::Rights;

use super::Workspaces;
use crate::{
    record::{Checkout, Record, command_failed},
    sandboxes::{SandboxEntry, Sandboxes},
    tasks::Tasks,
    vm::Instance,
};

pub(crate) const CHECKOUT_DIRECTORY: &str = "/workspace";
const SCRIPT: &str = concat!(
    include_str!("checkout/prelude.sh"),
    include_str!("checkout/crash.sh"),
    include_str!("checkout/files.sh"),
    include_str!("checkout/commits.sh"),
    include_str!("checkout/verbs.sh"),
);
/// The script's status when something in the checkout is in the way.
const CONFLICT: i32 = 3;
const TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) fn checkout_of(entry: &SandboxEntry) -> Result<Checkout> {
    entry.state().record.checkout.clone().ok_or_else(|| {
        Error::new(ErrorKind::InvalidInput, format!("{} has no workspace", entry.id))
            .with_remedy("give one when the sandbox is created")
    })
}

/// Paths as `xargs -0` reads them.
pub(crate) fn nul_terminated(paths: &[PathBuf]) -> Vec<u8> {
    paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect()
}

/// One verb of the script in `checkout/`, for the guest of a sandbox that has this record.
pub(super) fn script(record: &Record, guest: &Target, verb: &str, argument: &str) -> Command {
    // A detached checkout has no branch on the host.
    let branch = record.checkout.as_ref().map_or("HEAD".into(), |it| it.branch.to_string());
    let crash = record.spec.last_crash.and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    let crash = crash.map(|it| it.as_millis().to_string()).unwrap_or_default();
    let mut command = guest.command("/bin/sh");
    command.args(["-c", SCRIPT, verb, verb, &branch, &record.author(), &crash, argument]);
    command.current_dir("/");
    command
}

/// What the script printed, if it succeeded.
pub(crate) fn printed(output: Output) -> Result<String> {
    let failure = command_failed("Git in the guest", output.status, &output.stderr);
    match output.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Some(CONFLICT) => {
            let (_, said) = failure.message().split_once('\n').unwrap_or_default();
            Err(Error::new(ErrorKind::Conflict, said))
        }
        _ => Err(failure),
    }
}

#[derive(Debug)]
pub(crate) struct Checkouts {
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) tasks: Arc<Tasks>,
}

impl Checkouts {
    /// The checkout that a new sandbox is to have, if `rights` permit it.
    pub(crate) async fn plan(
        &self,
        caller: &Caller,
        options: &CheckoutOptions,
        rights: &Rights,
    ) -> Result<Option<Checkout>> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        let Some(workspace) = options.workspace.as_deref().map(str::parse::<Name>).transpose()?
        else {
            if options.branch.is_some() || options.save_every.is_some() {
                return invalid("a branch or an interval for saving needs a workspace");
            } else if options.owns_workspace {
                return invalid("a sandbox can only own a workspace that it is given");
            }
            return Ok(None);
        };
        let check = |aspect, name: &str| {
            rights.check(aspect, name).map_err(|why| {
                let message = format!("{name} cannot be checked out: {why}");
                Error::new(ErrorKind::PermissionDenied, message)
            })
        };
        check(Aspect::Workspace, workspace.as_str())?;
        let repository = self.workspaces.repository(&caller.namespace, &workspace).await?;
        let owns_workspace = options.owns_workspace;
        if owns_workspace {
            caller.require(Role::Admin)?;
            if self.workspaces.record(&caller.namespace, &workspace)?.directory.is_none() {
                return invalid("a sandbox can only own a workspace that came from a directory");
            }
        }
        let branch = match &options.branch {
            Some(branch) => branch.parse()?,
            None => repository.default_branch().await?,
        };
        check(Aspect::Branch, branch.as_str())?;
        let save_every = options.save_every.unwrap_or(Duration::from_secs(60));
        if save_every < Duration::from_secs(1) {
            return invalid("work is saved at most once a second");
        }
        Ok(Some(Checkout { workspace, branch, save_every, owns_workspace }))
    }

    /// Runs one verb of the script in `checkout/` in a sandbox's guest.
    pub(crate) async fn run_script(
        &self,
        entry: &SandboxEntry,
        guest: &Target,
        verb: &str,
        argument: &str,
        input: impl Into<Vec<u8>>,
    ) -> Result<Output> {
        let mut command = script(&entry.state().record, guest, verb, argument);
        let run = command.input(input).output();
        let late =
            |_| Error::new(ErrorKind::TimedOut, format!("Git took over {TIMEOUT:?} in the guest"));
        entry.state().checkout.outage = None;
        let output = tokio::time::timeout(TIMEOUT, run).await.map_err(late)??;
        let outage = entry.state().checkout.outage.clone().filter(|_| !output.status.success());
        outage.map_or(Ok(output), Err)
    }

    /// Makes the checkout in a new sandbox.
    pub(crate) async fn make(&self, entry: &SandboxEntry, guest: &Target) -> Result<()> {
        let Checkout { workspace, branch, .. } = checkout_of(entry)?;
        let make = async {
            let repository = self.repository(entry).await?;
            let record = self.workspaces.record(&entry.namespace, &workspace)?;
            let taken = record.directory.as_ref().map(|(_, commit)| format!(", taken as {commit}"));
            let wanted = format!("{branch} of {workspace}{}\n", taken.unwrap_or_default());
            let input = [wanted.into(), nul_terminated(&record.included)].concat();
            let start = match repository.head(&branch).await? {
                Some(_) => branch,
                None => repository.default_branch().await?,
            };
            let user = entry.state().record.spec.settings.user.clone();
            guest.create_dir_for(CHECKOUT_DIRECTORY.as_ref(), user).await?;
            printed(self.run_script(entry, guest, "make", start.as_str(), input).await?).map(drop)
        };
        let made = self.tasks.while_open(make).await;
        made.map_err(|error| error.during(format!("cannot check {workspace} out")))
    }

    pub(crate) async fn repository(&self, entry: &SandboxEntry) -> Result<Repository> {
        self.workspaces.repository(&entry.namespace, &checkout_of(entry)?.workspace).await
    }

    /// The directory that its workspace came from, and the commit that it was taken as.
    pub(crate) fn directory(&self, entry: &SandboxEntry) -> Result<Option<(PathBuf, Commit)>> {
        let workspace = checkout_of(entry)?.workspace;
        Ok(self.workspaces.record(&entry.namespace, &workspace)?.directory.clone())
    }

    /// The last commit applied to the host directory, or else the commit that it was imported as.
    async fn last_applied(&self, entry: &SandboxEntry) -> Result<Option<Commit>> {
        let Some((_, taken)) = self.directory(entry)? else { return Ok(None) };
        Ok(Some(self.repository(entry).await?.applied(entry.id).await?.unwrap_or(taken)))
    }

    /// Saves a checkout to its workspace. Returns the mark of the applied work that it descends from,
    /// if it has one. The processor time that this takes does not count as the workload's.
    pub(crate) async fn save(
        &self,
        entry: &SandboxEntry,
        instance: &Instance,
        guest: &Target,
    ) -> Result<Option<Mark>> {
        let save_lock = entry.state().checkout.save_lock.clone();
        let mut last_state = save_lock.lock().await;
        entry.state().checkout.saved = Some(now());
        // A repository in the home keeps the work that a save replaces in its reflog.
        if self.workspaces.store.is_shared() && entry.state().checkout.was_rolled_back {
            self.repository(entry).await?.keep_saved_work(entry.id).await?;
            entry.state().checkout.was_rolled_back = false;
        }
        let applied = self.last_applied(entry).await?;
        let input = applied.as_ref().map(|commit| format!("{commit}\n")).unwrap_or_default();

        let before = instance.activity().await?.cpu;
        let saved =
            self.run_script(entry, guest, "save", &std::mem::take(&mut *last_state), input).await;
        let spent = instance.activity().await?.cpu.saturating_sub(before);
        entry.state().activity.cpu.iter_mut().for_each(|cpu| *cpu = cpu.saturating_add(spent));

        let printed = printed(saved?)?;
        let (state, marks) = printed.split_once('\n').unwrap_or_default();
        *last_state = state.chars().take(128).collect();
        match applied {
            Some(applied) => self.follow_marks(entry, &applied, marks).await,
            None => Ok(None),
        }
    }

    /// Makes sure that the host has all the work in a checkout. A detached one cannot be saved, so that
    /// fails unless it has nothing that its workspace lacked.
    pub(crate) async fn secure(
        &self,
        entry: &SandboxEntry,
        instance: &Instance,
        guest: &Target,
    ) -> Result<()> {
        let detached = entry.state().record.detached_checkout.clone();
        if let Some(workspace) = detached {
            let save_lock = entry.state().checkout.save_lock.clone();
            let _no_other_save = save_lock.lock().await;
            let output = self.run_script(entry, guest, "detached", workspace.as_str(), "").await?;
            return printed(output).map(drop);
        }
        self.save(entry, instance, guest).await?;
        self.saved_work(entry, &self.repository(entry).await?).await.map(drop)
    }

    /// The work that was last saved of a sandbox, which has just saved some.
    pub(crate) async fn saved_work(
        &self,
        entry: &SandboxEntry,
        repository: &Repository,
    ) -> Result<Commit> {
        repository.saved_work(entry.id).await?.ok_or_else(unexpected_reply)
    }

    /// Sets the last applied commit to the one that the guest's `marks` name, and returns its mark.
    ///
    /// The marks are stored in the guest, so a rewind rolls them back too. A file that was applied and
    /// then undone by a rewind is therefore not mistaken for one that the guest deleted.
    async fn follow_marks(
        &self,
        entry: &SandboxEntry,
        applied: &Commit,
        marks: &str,
    ) -> Result<Option<Mark>> {
        let directory = self.directory(entry)?.filter(|_| marks.trim() != "unmarked");
        let Some((_, mut base)) = directory else { return Ok(None) };
        let repository = self.repository(entry).await?;
        let mut found = None;
        for mark in marks.lines().take(2).filter_map(|line| line.parse::<Mark>().ok()) {
            if let Some(work) = repository.marked(&mark).await? {
                found = Some(mark);
                base = work;
                break;
            }
        }
        if base != *applied {
            repository.set_applied(entry.id, &base).await?;
        }
        Ok(found)
    }

    /// The base commit for diffs: the last applied one, or else the merge base or the branch's head.
    pub(crate) async fn base(
        &self,
        entry: &SandboxEntry,
        repository: &Repository,
        work: &Commit,
    ) -> Result<Commit> {
        if let Some(applied) = self.last_applied(entry).await? {
            return Ok(applied);
        }
        let head = match repository.head(&checkout_of(entry)?.branch).await? {
            None => repository.resolve("HEAD").await?,
            head => head,
        };
        let head = head.unwrap_or(work.clone());
        match repository.base(&head, work).await {
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(head),
            base => base,
        }
    }

    /// Whether saved work has anything new, if only commits that undo each other.
    pub(crate) async fn is_new(
        &self,
        entry: &SandboxEntry,
        repository: &Repository,
        work: &Commit,
    ) -> Result<bool> {
        let base = self.base(entry, repository, work).await?;
        Ok(repository.count_changes(&base, work).await? > 0
            || !repository.contains(&base, work).await?)
    }

    /// Puts saved work on a new branch if it has anything new. Returns the repository that has the
    /// branch: the one that the workspace was taken from if it can, and else the workspace.
    pub(crate) async fn put_on_branch(
        &self,
        entry: &SandboxEntry,
        work: Commit,
        branch: &Branch,
    ) -> Result<Option<PathBuf>> {
        let repository = self.repository(entry).await?;
        if !self.is_new(entry, &repository, &work).await? {
            return Ok(None);
        }
        let workspace = self.workspaces.record(&entry.namespace, &checkout_of(entry)?.workspace)?;
        let mut place = repository.path().to_owned();
        if let Some((path, taken)) = &workspace.directory
            && let Some(head) =
                repository.without_included(taken, &work, &workspace.included).await?
            && Directory::open(path).await?.leave(&repository, &head, branch).await?
        {
            place.clone_from(path);
            entry.state().checkout.in_directory = Some(head);
        } else {
            repository.add_branch(branch, &work).await?;
        }
        entry.state().checkout.on_branch = Some(work);
        Ok(Some(place))
    }

    /// Its saved work, if any of that is neither applied nor submitted.
    pub(crate) async fn pending_work(&self, entry: &SandboxEntry) -> Result<Option<PendingWork>> {
        let Ok(checkout) = checkout_of(entry) else { return Ok(None) };
        let repository = self.repository(entry).await?;
        let Some(commit) = repository.saved_work(entry.id).await? else { return Ok(None) };
        let base = self.base(entry, &repository, &commit).await?;
        let is_on_branch = entry.state().checkout.on_branch.as_ref() == Some(&commit);
        let files = if is_on_branch { 0 } else { repository.count_changes(&base, &commit).await? };
        let branches = repository.saved_branches(entry.id).await?;
        let pending = PendingWorkFields {
            workspace: checkout.workspace.to_string(),
            repository: repository.path().into(),
            directory: self.directory(entry)?.map(|(path, _)| path),
            base,
            commit,
            files,
            branches,
        };
        Ok((pending.files > 0 || pending.branches.is_some()).then(|| pending.build()))
    }
}
