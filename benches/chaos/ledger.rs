//! What the runtime has acknowledged, what it may have done besides, and the checks against that.
//!
//! A sandbox's state is one number, which it has both in its memory and on its disk.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use space_sandbox::{CheckpointId, Recovery, Runtime, Sandbox, State, Timeline};

use crate::victim::Census;

pub(crate) const TEMPLATE: &str = "chaos";
const MAX_SANDBOXES: usize = 3;
const MAX_CHECKPOINTS: usize = 5;

#[derive(Clone, Debug)]
pub(crate) enum Operation {
    Create { name: String, from: Option<CheckpointId> },
    Checkpoint(String),
    Fork { of: String, name: String },
    Rewind(String, CheckpointId),
    Suspend(String),
    Remove(String),
}

impl Operation {
    pub(crate) fn kind(&self) -> String {
        format!("{self:?}")
            .chars()
            .take_while(char::is_ascii_alphabetic)
            .collect::<String>()
            .to_lowercase()
    }

    /// The sandboxes that it touches.
    pub(crate) fn subjects(&self) -> Vec<String> {
        match self.clone() {
            Self::Fork { of, name } => vec![of, name],
            Self::Create { name, .. }
            | Self::Checkpoint(name)
            | Self::Rewind(name, _)
            | Self::Suspend(name)
            | Self::Remove(name) => vec![name],
        }
    }

    pub(crate) async fn perform(&self, runtime: &Runtime) -> Result<Option<CheckpointId>> {
        let sandboxes = runtime.sandboxes();
        match self {
            Self::Create { name, from } => {
                let source = from.map_or(TEMPLATE.into(), |id| id.to_string());
                sandboxes.create(source).name(name).timeline(Timeline::off()).await?;
            }
            Self::Checkpoint(name) => {
                return Ok(Some(sandboxes.get(name).await?.checkpoint().await?.id()));
            }
            Self::Fork { of, name } => drop(sandboxes.get(of).await?.fork().name(name).await?),
            Self::Rewind(name, to) => drop(sandboxes.get(name).await?.rewind(*to).await?),
            Self::Suspend(name) => sandboxes.get(name).await?.suspend().await?,
            Self::Remove(name) => sandboxes.get(name).await?.remove().await?,
        }
        Ok(None)
    }
}

#[derive(Debug)]
struct Entry {
    /// What it may be now, if its VM has lived.
    now: BTreeSet<u64>,
    /// What it may return to, if its VM has died.
    saved: BTreeSet<u64>,
    /// Whether it may also not exist.
    is_doubtful: bool,
    recovery: Option<Recovery>,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    sandboxes: BTreeMap<String, Entry>,
    checkpoints: Vec<(CheckpointId, BTreeSet<u64>)>,
    /// The sandboxes whose VM may have died since the last check.
    pub(crate) struck: Vec<String>,
    last: u64,
    pub(crate) verified: usize,
}

async fn read(sandbox: &Sandbox) -> Result<u64> {
    let files = sandbox.fs();
    let (disk, memory) =
        tokio::try_join!(files.read_to_string("/number"), files.read_to_string("/dev/shm/number"))?;
    ensure!(disk == memory, "its disk has {disk} and its memory {memory}");
    Ok(disk.trim().parse()?)
}

impl Ledger {
    /// Chooses an operation, and gives the sandbox that it is on a state that no other has had.
    pub(crate) async fn prepare(
        &mut self,
        runtime: &Runtime,
        random: &mut Rng,
    ) -> Result<Operation> {
        self.last += 1;
        let (name, has_room) = (format!("box-{}", self.last), self.sandboxes.len() < MAX_SANDBOXES);
        let has_spare = self.sandboxes.len() > 1;
        let checkpoint = random.choice(&self.checkpoints).map(|(id, _)| *id);
        let Some((chosen, entry)) = random.choice(&mut self.sandboxes) else {
            return Ok(Operation::Create { name, from: checkpoint });
        };
        let files = runtime.sandboxes().get(chosen).await?.fs();
        tokio::try_join!(
            files.write("/number", self.last.to_string()),
            files.write("/dev/shm/number", self.last.to_string())
        )?;
        entry.now = [self.last].into();
        Ok(match (random.u8(..9), checkpoint) {
            (0, from) if has_room => {
                Operation::Create { name, from: from.filter(|_| random.bool()) }
            }
            (1, _) if has_room => Operation::Fork { of: chosen.clone(), name },
            (0..=2, _) if has_spare => Operation::Remove(chosen.clone()),
            (3 | 4, Some(to)) => Operation::Rewind(chosen.clone(), to),
            (5, _) => Operation::Suspend(chosen.clone()),
            _ => Operation::Checkpoint(chosen.clone()),
        })
    }

    /// What a sandbox was when an operation found it. Its VMM may have been killed before the call
    /// came, and then the call found what it had returned to.
    async fn present(
        &self,
        runtime: &Runtime,
        operation: &Operation,
        name: &String,
    ) -> Result<BTreeSet<u64>> {
        let (info, entry) =
            (runtime.sandboxes().get(name).await?.inspect().await?, &self.sandboxes[name]);
        let latest = info.latest.map(|latest| latest.checkpoint);
        // A suspend leaves no VM to die later, and saves nothing new of one that has not come back.
        let died_first = info.recovery != entry.recovery
            && (matches!(operation, Operation::Suspend(_))
                || info.recovery.is_some_and(|it| it.checkpoint != latest));
        Ok(if died_first { entry.saved.clone() } else { [self.last].into() })
    }

    /// Notes an operation that has its `reply`, or that may have been done in any part.
    pub(crate) async fn note(
        &mut self,
        runtime: &Runtime,
        operation: Operation,
        reply: Option<Option<CheckpointId>>,
        may_have_died_first: bool,
    ) -> Result<()> {
        let number_of = |id| {
            let known = self.checkpoints.iter().find(|(known, _)| *known == id);
            known.map_or([0].into(), |(_, numbers)| numbers.clone())
        };
        let present = match &operation {
            Operation::Fork { of: name, .. }
            | Operation::Checkpoint(name)
            | Operation::Suspend(name)
                if may_have_died_first =>
            {
                self.present(runtime, &operation, name).await?
            }
            _ => [self.last].into(),
        };
        let is_doubtful = reply.is_none();
        let (subject, becomes, new) = match &operation {
            Operation::Create { name, from } => {
                (None, from.map_or([0].into(), number_of), Some(name))
            }
            Operation::Fork { of, name } => (Some(of), present.clone(), Some(name)),
            Operation::Rewind(name, to) => (Some(name), number_of(*to), None),
            Operation::Checkpoint(name) | Operation::Suspend(name) => {
                (Some(name), present.clone(), None)
            }
            Operation::Remove(name) if is_doubtful => {
                self.sandboxes.get_mut(name).context("it is known")?.is_doubtful = true;
                return Ok(());
            }
            Operation::Remove(name) => {
                return self.sandboxes.remove(name).map(drop).context("it is known");
            }
        };
        match subject.and_then(|name| self.sandboxes.get_mut(name)) {
            Some(entry) if is_doubtful => {
                entry.now.extend(&becomes);
                entry.saved.extend(present.union(&becomes));
            }
            Some(entry) => (entry.now, entry.saved) = (becomes.clone(), becomes.clone()),
            None => {}
        }
        let entry =
            || Entry { now: becomes.clone(), saved: becomes.clone(), is_doubtful, recovery: None };
        self.sandboxes.extend(new.map(|name| (name.clone(), entry())));
        self.checkpoints.extend(reply.flatten().map(|id| (id, present)));
        Ok(())
    }

    /// Each sandbox must be what it was told to be, or say that it has recovered and be what it had
    /// saved.
    pub(crate) async fn check(&mut self, runtime: &Runtime) -> Result<()> {
        let listed = runtime.sandboxes().list().await?;
        let exists = |name: &String| listed.iter().any(|info| info.name.as_ref() == Some(name));
        self.sandboxes.retain(|name, entry| !entry.is_doubtful || exists(name));
        ensure!(
            self.sandboxes.keys().all(exists) && listed.len() == self.sandboxes.len(),
            "there are {listed:?}"
        );
        for (name, entry) in &mut self.sandboxes {
            let sandbox = runtime.sandboxes().get(name).await?;
            let number = match read(&sandbox).await {
                // The call may have come before the runtime knew of the death.
                Err(error)
                    if self.struck.contains(name) && error.downcast_ref().is_some_and(is_death) =>
                {
                    read(&sandbox).await
                }
                number => number,
            };
            let (number, recovery) =
                (number.with_context(|| name.clone())?, sandbox.inspect().await?.recovery);
            let has_recovered = recovery != entry.recovery;
            ensure!(
                !has_recovered || self.struck.contains(name),
                "{name} lost its VM: {recovery:?}"
            );
            ensure!(
                if has_recovered { &entry.saved } else { &entry.now }.contains(&number),
                "{name} is {number}, with {recovery:?}"
            );
            (entry.now, entry.is_doubtful, entry.recovery) = ([number].into(), false, recovery);
        }
        self.struck.clear();
        for (id, _) in &self.checkpoints {
            runtime.checkpoints().get(*id).await.context("an acknowledged checkpoint is lost")?;
        }
        self.verify(runtime, MAX_CHECKPOINTS).await
    }

    /// Restores and removes the oldest checkpoints, until `most` are left. So each is restored once.
    pub(crate) async fn verify(&mut self, runtime: &Runtime, most: usize) -> Result<()> {
        while self.checkpoints.len() > most {
            let (id, numbers) = self.checkpoints.remove(0);
            let sandbox = runtime.sandboxes().create(id).await?;
            ensure!(numbers.contains(&read(&sandbox).await?), "{id} is not {numbers:?}");
            sandbox.remove().await?;
            runtime.checkpoints().remove(id).await?;
            self.verified += 1;
        }
        Ok(())
    }
}

fn is_death(error: &space_sandbox::Error) -> bool {
    error.kind() == space_sandbox::ErrorKind::VmFailed
}

/// Each VMM and each working volume must be those of a sandbox.
pub(crate) async fn check_leaks(runtime: &Runtime, mut census: Census) -> Result<()> {
    let listed = runtime.sandboxes().list().await?;
    let mut vmms: Vec<_> = listed.iter().filter_map(|info| info.vmm_pid).collect();
    vmms.sort();
    census.vmms.sort();
    let is_settled = listed
        .iter()
        .all(|info| info.durable && matches!(info.state, State::Running | State::Suspended));
    ensure!(
        is_settled && census.vmms == vmms && census.scratch == vmms.len(),
        "{census:?} is not what {listed:?} need"
    );
    Ok(())
}
