//! Has a guest's own Git make, submit, sync and save its checkout. The host believes only what
//! arrives in the repository.

use std::{
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use space_core::{Aspect, CheckpointId, Error, ErrorKind, Name, Result};
use space_git::{Branch, Commit, Mark, Repository, Submission};

use crate::{
    EventKind, Output, Synced,
    api::requests::{Enlist, OnSandbox, Submit},
    call::Target,
    engine::{
        Caller, Engine, cell::Cell, instance::Instance, service::failure, supervisor::silence,
    },
};

pub(in crate::engine) const DIRECTORY: &str = "/workspace";
const SCRIPT: &str = include_str!("checkout.sh");
const IN_THE_WAY: i32 = 3;
const MAX_MESSAGE: usize = 1 << 20;
/// For a call that someone has asked for.
const LIMIT: Duration = Duration::from_secs(3600);
/// For a save that a pause or a removal waits for.
const SAVE_LIMIT: Duration = Duration::from_secs(60);

/// What a sandbox's record says of its workspace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::engine) struct Checkout {
    pub(in crate::engine) workspace: Name,
    pub(in crate::engine) branch: Branch,
    #[serde(with = "humantime_serde")]
    pub(in crate::engine) save_every: Duration,
}

/// What goes on in a checkout.
#[derive(Debug, Default)]
pub(in crate::engine) struct Work {
    /// Held throughout a submit or a sync.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Held throughout a save. It has what the script printed at the last one.
    saving: Arc<tokio::sync::Mutex<String>>,
    /// When the last save began.
    saved: Option<SystemTime>,
    /// Whether the work that was last saved may be later than its present.
    pub(in crate::engine) has_gone_back: bool,
    /// Why its Git was turned away, if the repository of a cluster could not be had.
    pub(super) outage: Option<Error>,
    pub(super) outcomes: Vec<(Commit, Result<Submission>)>,
    /// The work that was last put on a branch.
    pub(super) on_branch: Option<Commit>,
    /// The checkpoint of its disk, if it was removed with work that could not be saved.
    pub(in crate::engine) kept_disk: Option<CheckpointId>,
}

impl Work {
    pub(in crate::engine) fn is_saving(&self) -> bool {
        self.saving.try_lock().is_err()
    }
}

impl Cell {
    pub(super) fn checkout(&self) -> Result<Checkout> {
        self.live().record.checkout.clone().ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("{} has no workspace", self.id))
                .with_remedy("give one when the sandbox is created")
        })
    }

    pub(super) async fn run(
        &self,
        guest: &Target,
        verb: &str,
        argument: &str,
        input: impl Into<Vec<u8>>,
    ) -> Result<Output> {
        let (branch, author) = (self.checkout()?.branch, self.live().record.author());
        let words = ["/bin/sh", "-c", SCRIPT, verb, verb, branch.as_str(), &author, argument];
        let mut command = guest.command_of(&words.map(String::from));
        let run = command.current_dir("/").input(input).output();
        let late =
            |_| Error::new(ErrorKind::TimedOut, format!("Git took over {LIMIT:?} in the guest"));
        self.live().work.outage = None;
        let output = tokio::time::timeout(LIMIT, run).await.map_err(late)??;
        let outage = self.live().work.outage.clone().filter(|_| !output.status.success());
        outage.map_or(Ok(output), Err)
    }
}

/// Paths as `xargs -0` reads them.
pub(super) fn terminated(paths: &[PathBuf]) -> Vec<u8> {
    paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect()
}

/// What it printed.
pub(super) fn succeeded(output: Output) -> Result<String> {
    let failure = failure("Git in the guest", output.status, &output.stderr);
    match output.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Some(IN_THE_WAY) => {
            let (_, said) = failure.message().split_once('\n').unwrap_or_default();
            Err(Error::new(ErrorKind::Conflict, said))
        }
        _ => Err(failure),
    }
}

impl Engine {
    pub(in crate::engine) async fn make_checkout(&self, cell: &Cell, guest: &Target) -> Result<()> {
        let Checkout { workspace, branch, .. } = cell.checkout()?;
        let make = async {
            let repository = self.repository(&cell.namespace, &workspace).await?;
            let entry = self.entry(&cell.namespace, &workspace)?;
            let taken = entry.directory.as_ref();
            let taken = taken.map(|(_, commit)| format!(", taken as {commit}")).unwrap_or_default();
            let wanted = format!("{branch} of {workspace}{taken}\n");
            let wanted = [wanted.into(), terminated(&entry.included)].concat();
            let start = match repository.head(&branch).await? {
                Some(_) => branch,
                None => repository.default_branch().await?,
            };
            let user = cell.live().record.spec.settings.user.clone();
            guest.fs().user("0").create_dir_for(DIRECTORY.as_ref(), user).await?;
            succeeded(cell.run(guest, "make", start.as_str(), wanted).await?).map(drop)
        };
        self.while_open(make)
            .await
            .map_err(|error| error.during(format!("cannot check {workspace} out")))
    }

    /// Returns the mark of the applied work that the checkout descends from, if it has one. The
    /// processor time that this takes does not count as the workload's.
    pub(super) async fn save_checkout(
        &self,
        cell: &Cell,
        instance: &Instance,
        guest: &Target,
    ) -> Result<Option<Mark>> {
        let saving = cell.live().work.saving.clone();
        let mut last = saving.lock().await;
        cell.live().work.saved = Some(SystemTime::now());
        if self.is_in_cluster() && cell.live().work.has_gone_back {
            self.repository_of(cell).await?.keep_saved_work(cell.id).await?;
            cell.live().work.has_gone_back = false;
        }
        let applied = self.last_applied(cell).await?;
        let input = applied.as_ref().map(|commit| format!("{commit}\n")).unwrap_or_default();
        let before = instance.activity().await?.cpu;
        let saved = cell.run(guest, "save", &std::mem::take(&mut *last), input).await;
        let spent = instance.activity().await?.cpu.saturating_sub(before);
        cell.live().pulse.cpu.iter_mut().for_each(|cpu| *cpu = cpu.saturating_add(spent));
        let printed = succeeded(saved?)?;
        let (state, marks) = printed.split_once('\n').unwrap_or_default();
        *last = state.chars().take(128).collect();
        match applied {
            Some(applied) => self.follow_history(cell, &applied, marks).await,
            None => Ok(None),
        }
    }

    /// Saves the work of a VM that runs, if it has a checkout, and says whether it has. A failure
    /// gives an event, and holds nothing up.
    pub(in crate::engine) async fn keep_work_safe(&self, cell: &Cell) -> bool {
        let (instance, settings) = {
            let live = cell.live();
            let is_due = live.record.checkout.is_some() && live.generation > 0;
            let runs = |it: &&Arc<Instance>| is_due && !it.is_paused() && it.fate().is_none();
            let Some(instance) = live.instance().filter(runs) else { return false };
            (instance.clone(), live.record.spec.settings.clone())
        };
        let guest = instance.with(&settings);
        let saved =
            tokio::time::timeout(SAVE_LIMIT, self.save_checkout(cell, &instance, &guest)).await;
        match saved.unwrap_or_else(|_| Err(silence(&*instance.machine, SAVE_LIMIT))) {
            Ok(_) => return true,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => {
                self.emit(cell, EventKind::Failed { error: error.during("cannot save its work") })
            }
        }
        false
    }

    /// Begins a save if one is due. That takes no turn, so no checkpoint waits for it.
    pub(in crate::engine) fn save_work_if_due(self: &Arc<Self>, cell: &Arc<Cell>) {
        let is_due = {
            let live = cell.live();
            let (saved, every) =
                (live.work.saved.unwrap_or(live.record.created), &live.record.checkout);
            let is_old = |it: &Checkout| saved.elapsed().is_ok_and(|age| age >= it.save_every);
            every.as_ref().is_some_and(is_old)
                && live.pulse.stirred > saved
                && !live.work.is_saving()
        };
        if is_due {
            let (engine, cell) = (self.clone(), cell.clone());
            self.tasks.spawn(async move { engine.keep_work_safe(&cell).await });
        }
    }
}

impl Caller {
    /// The checkout that a new sandbox is to have, if `rights` let it.
    pub(in crate::engine) async fn enlist(
        &self,
        request: &Enlist,
        rights: &space_net::Rights,
    ) -> Result<Option<Checkout>> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        let Some(workspace) = request.workspace.as_deref().map(str::parse::<Name>).transpose()?
        else {
            let is_plain = request.branch.is_none() && request.save_every.is_none();
            return if is_plain {
                Ok(None)
            } else {
                invalid("a branch or an interval for saving needs a workspace")
            };
        };
        let check = |aspect, name: &str| {
            rights.check(aspect, name).map_err(|why| {
                Error::new(
                    ErrorKind::PermissionDenied,
                    format!("{name} cannot be checked out: {why}"),
                )
            })
        };
        check(Aspect::Workspace, workspace.as_str())?;
        let repository = self.repository(&self.namespace, &workspace).await?;
        let branch = match &request.branch {
            Some(branch) => branch.parse()?,
            None => repository.default_branch().await?,
        };
        check(Aspect::Branch, branch.as_str())?;
        let save_every = request.save_every.unwrap_or(Duration::from_secs(60));
        if save_every < Duration::from_secs(1) {
            return invalid("work is saved at most once a second");
        }
        Ok(Some(Checkout { workspace, branch, save_every }))
    }

    /// Wakes a sandbox that has a checkout.
    pub(super) async fn at_work(
        &self,
        sandbox: Name,
    ) -> Result<(Arc<Cell>, Arc<Instance>, Target)> {
        let cell = self.find(&sandbox)?;
        cell.checkout()?;
        let (instance, guest, _) = self.running(OnSandbox { sandbox }).await?;
        Ok((cell, instance, Target::Vm(guest)))
    }

    pub(crate) async fn submit(self, Submit { sandbox, message }: Submit) -> Result<Submission> {
        if message.trim().is_empty() || message.len() > MAX_MESSAGE || message.contains('\0') {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a submission needs a message, of up to 1 MiB of text",
            ));
        }
        let (cell, _, guest) = self.at_work(sandbox).await?;
        let turn = cell.live().work.turn.clone();
        let _turn = turn.lock().await;
        cell.live().work.outcomes.clear();
        let output = cell.run(&guest, "submit", "", format!("{}\n", message.trim())).await?;
        let is_own =
            |(work, _): &(Commit, _)| work.as_str().as_bytes() == output.stdout.trim_ascii();
        let outcome = std::mem::take(&mut cell.live().work.outcomes).into_iter().rfind(is_own);
        let Some((work, outcome)) = outcome else {
            return succeeded(output).and(Err(crate::call::out_of_place()));
        };
        // Its own commit would otherwise be merged again with its next work.
        if let Ok(Submission::AlreadyThere { commit, .. }) = &outcome
            && *commit != work
        {
            succeeded(cell.run(&guest, "follow", commit.as_str(), "").await?)?;
        }
        outcome
    }

    pub(crate) async fn sync(self, request: OnSandbox) -> Result<Synced> {
        let (cell, instance, guest) = self.at_work(request.sandbox).await?;
        let turn = cell.live().work.turn.clone();
        let _turn = turn.lock().await;
        let printed = succeeded(cell.run(&guest, "sync", "", "").await?)?;
        instance.sync(true).await?;
        let (head, conflicts) = printed.split_once('\n').unwrap_or_default();
        Ok(Synced {
            head: head.parse()?,
            conflicts: conflicts.split_terminator('\0').map(String::from).collect(),
        })
    }

    /// Saves a sandbox's work, and returns that.
    pub(in crate::engine) async fn present(
        &self,
        sandbox: Name,
    ) -> Result<(Arc<Cell>, Repository, Commit)> {
        let (cell, instance, guest) = self.at_work(sandbox).await?;
        self.save_checkout(&cell, &instance, &guest).await?;
        let repository = self.repository_of(&cell).await?;
        let work = repository.saved_work(cell.id).await?.ok_or_else(crate::call::out_of_place)?;
        Ok((cell, repository, work))
    }

    pub(crate) async fn save_work(self, request: OnSandbox) -> Result<Commit> {
        Ok(self.present(request.sandbox).await?.2)
    }
}
