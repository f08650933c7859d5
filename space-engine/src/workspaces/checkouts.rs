//! Has a guest's own Git make and save its checkout. The host believes only what arrives in the
//! repository.

use std::{os::unix::ffi::OsStrExt, path::PathBuf, sync::Arc, time::Duration};

use space_api::{
    errors::unexpected_reply,
    guest::{Output, Target},
    requests::CheckoutOptions,
    types::{PendingWork, PendingWorkFields},
};
use space_core::{Aspect, Error, ErrorKind, Name, Result, git::Commit, now, since};
use space_git::{Mark, Repository};
use space_net::Rights;

use super::Workspaces;
use crate::{
    record::{Checkout, command_failed},
    sandboxes::{SandboxEntry, Sandboxes},
    tasks::Tasks,
    vm::{Instance, no_answer},
};

pub(crate) const CHECKOUT_DIRECTORY: &str = "/workspace";
const SCRIPT: &str = include_str!("checkout.sh");
/// The script's status when something in the checkout is in the way.
const CONFLICT: i32 = 3;
/// For a call that someone has asked for.
const TIMEOUT: Duration = Duration::from_secs(3600);
/// For a save that a pause or a removal waits for.
const SAVE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn checkout_of(entry: &SandboxEntry) -> Result<Checkout> {
    entry.state().record.checkout.clone().ok_or_else(|| {
        Error::new(ErrorKind::InvalidInput, format!("{} has no workspace", entry.id))
            .with_remedy("give one when the sandbox is created")
    })
}

/// The VM and the guest of a sandbox that runs, and has a checkout.
fn running_checkout(entry: &SandboxEntry) -> Option<(Arc<Instance>, Target)> {
    let state = entry.state();
    let has_checkout = state.record.checkout.is_some() && state.generation > 0;
    let runs = |it: &&Arc<Instance>| !it.is_paused() && it.end_reason().is_none();
    let instance = state.instance().filter(|it| has_checkout && runs(it))?.clone();
    let settings = state.record.spec.settings.clone();
    drop(state);
    let guest = instance.target(&settings);
    Some((instance, guest))
}

/// Paths as `xargs -0` reads them.
pub(crate) fn nul_terminated(paths: &[PathBuf]) -> Vec<u8> {
    paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect()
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
        namespace: &Name,
        options: &CheckoutOptions,
        rights: &Rights,
    ) -> Result<Option<Checkout>> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        let Some(workspace) = options.workspace.as_deref().map(str::parse::<Name>).transpose()?
        else {
            if options.branch.is_some() || options.save_every.is_some() {
                return invalid("a branch or an interval for saving needs a workspace");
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
        let repository = self.workspaces.repository(namespace, &workspace).await?;
        let branch = match &options.branch {
            Some(branch) => branch.parse()?,
            None => repository.default_branch().await?,
        };
        check(Aspect::Branch, branch.as_str())?;
        let save_every = options.save_every.unwrap_or(Duration::from_secs(60));
        if save_every < Duration::from_secs(1) {
            return invalid("work is saved at most once a second");
        }
        Ok(Some(Checkout { workspace, branch, save_every }))
    }

    /// Runs one verb of `checkout.sh` in a sandbox's guest.
    pub(crate) async fn run_script(
        &self,
        entry: &SandboxEntry,
        guest: &Target,
        verb: &str,
        argument: &str,
        input: impl Into<Vec<u8>>,
    ) -> Result<Output> {
        let branch = checkout_of(entry)?.branch;
        let author = entry.state().record.author();
        let mut command = guest.command("/bin/sh");
        command.args(["-c", SCRIPT, verb, verb, branch.as_str(), &author, argument]);
        let run = command.current_dir("/").input(input).output();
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

    /// Saves the checkout of a VM that runs, if it has one, and says whether it did. A failure gives
    /// an event, and holds nothing up.
    pub(crate) async fn try_save(&self, entry: &SandboxEntry) -> bool {
        let Some((instance, guest)) = running_checkout(entry) else { return false };
        self.attempt(entry, &instance, self.save(entry, &instance, &guest)).await.is_some()
    }

    /// As [`try_save`](Self::try_save), for a VM that takes no new calls and is about to be paused. It
    /// is true only if no process or open stream could change the checkout before that pause.
    pub(crate) async fn try_save_before_pause(&self, entry: &SandboxEntry) -> bool {
        let Some((instance, guest)) = running_checkout(entry) else { return false };
        let channel = &instance.guest.channel;
        let save = async {
            let is_alone = !channel.is_in_use()
                && self.run_script(entry, &guest, "alone", "", "").await?.status.success();
            self.save(entry, &instance, &guest).await?;
            Ok(is_alone && !channel.is_in_use())
        };
        self.attempt(entry, &instance, save).await == Some(true)
    }

    /// As [`try_save`](Self::try_save), for a sandbox that is being removed. It first ends all calls and
    /// processes, so that nothing is written after the save.
    pub(crate) async fn try_save_finally(&self, entry: &SandboxEntry) -> bool {
        let Some((instance, guest)) = running_checkout(entry) else { return false };
        instance.guest.channel.recall(Arc::new(entry.interrupted("removed")));
        let save = async {
            let save_lock = entry.state().checkout.save_lock.clone();
            let no_other_save = save_lock.lock().await;
            // This spares only the daemon and the shell itself. It fails if there is no other process.
            let mut kill = guest.command("/bin/sh");
            kill.args(["-c", "kill -9 -1"]).user("0:0").current_dir("/").status().await?;
            drop(no_other_save);
            self.save(entry, &instance, &guest).await
        };
        self.attempt(entry, &instance, save).await.is_some()
    }

    /// Gives a save that nobody waits for a time limit, and turns its failure into an event.
    async fn attempt<T>(
        &self,
        entry: &SandboxEntry,
        instance: &Instance,
        save: impl Future<Output = Result<T>>,
    ) -> Option<T> {
        let saved = tokio::time::timeout(SAVE_TIMEOUT, save).await;
        match saved.unwrap_or_else(|_| Err(no_answer(&*instance.machine, SAVE_TIMEOUT))) {
            Ok(saved) => return Some(saved),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => self.sandboxes.emit_failure(entry, error.during("cannot save its work")),
        }
        None
    }

    /// Begins a save if one is due. That takes no operation lock, so no checkpoint waits for it.
    pub(crate) fn save_if_due(self: &Arc<Self>, entry: &Arc<SandboxEntry>) {
        let is_due = {
            let state = entry.state();
            let saved = state.checkout.saved.unwrap_or(state.record.created);
            let is_old =
                state.record.checkout.as_ref().is_some_and(|it| since(saved) >= it.save_every);
            is_old && state.activity.changed > saved && !state.checkout.is_saving()
        };
        if is_due {
            let checkouts = self.clone();
            let entry = entry.clone();
            self.tasks.spawn(async move { checkouts.try_save(&entry).await });
        }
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
