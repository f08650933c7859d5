//! What the runtime has acknowledged, what it may have done besides, and the checks against that.
//!
//! A sandbox's state is one number, which it has in its memory, and in a file that it has synced.
//! No blow may take that file back. One that ends its VM may cost its memory, if the runtime says so.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use space_sandbox::{CheckpointId, Recovery, Runtime, Sandbox, Size, State, Timeline};

use crate::{project, victim::SandboxCount};

pub(crate) const TEMPLATE: &str = "chaos";
const MAX_SANDBOXES: usize = 3;
const MAX_CHECKPOINTS: usize = 5;
/// What a sandbox has in its memory after a boot.
const BOOTED: &str = "booted";

pub(crate) async fn build_template(runtime: &Runtime, root: &str) -> Result<()> {
    let build =
        runtime.templates().build(TEMPLATE).image(format!("tar:{root}")).memory(Size::mib(128));
    build.run("echo 0 > /number").ready(format!("echo {BOOTED} > /dev/shm/number")).await?;
    Ok(())
}

/// So close together that blows fall into automatic checkpoints too.
pub(crate) fn timeline() -> Timeline {
    let seconds = Duration::from_secs;
    Timeline::default().every(seconds(4)).disk_every(seconds(1)).reach(seconds(20))
}

#[derive(Clone, Debug)]
pub(crate) enum Operation {
    Create { name: String, from: Option<CheckpointId> },
    Checkpoint(String),
    Fork { of: String, name: String },
    Rewind(String, CheckpointId),
    Suspend(String),
    Remove(String),
    Apply,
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
            Self::Apply => vec![project::WORKER.into()],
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
                sandboxes.create(source).name(name).timeline(timeline()).await?;
            }
            Self::Checkpoint(name) => {
                return Ok(Some(sandboxes.get(name).await?.checkpoint().await?.id()));
            }
            Self::Fork { of, name } => drop(sandboxes.get(of).await?.fork().name(name).await?),
            Self::Rewind(name, to) => drop(sandboxes.get(name).await?.rewind(*to).await?),
            Self::Suspend(name) => sandboxes.get(name).await?.suspend().await?,
            Self::Remove(name) => sandboxes.get(name).await?.remove().await?,
            Self::Apply => {
                let applied = sandboxes.get(project::WORKER).await?.apply().await?;
                ensure!(applied.conflicts.is_empty() && applied.deleted.is_empty(), "{applied:?}");
            }
        }
        Ok(None)
    }
}

/// What a sandbox or a checkpoint may be.
#[derive(Clone, Debug)]
struct Expected {
    numbers: BTreeSet<u64>,
    may_have_booted: bool,
}

impl Expected {
    fn of_template() -> Self {
        Self { numbers: [0].into(), may_have_booted: true }
    }

    fn allow(&mut self, other: &Self) {
        self.numbers.extend(&other.numbers);
        self.may_have_booted |= other.may_have_booted;
    }

    /// Checks a sandbox, and returns what it is.
    async fn check(&self, sandbox: &Sandbox) -> Result<Self> {
        let files = sandbox.fs();
        let (disk, memory) = tokio::try_join!(
            files.read_to_string("/number"),
            files.read_to_string("/dev/shm/number")
        )?;
        let number = disk.trim().parse()?;
        let has_booted = memory.trim() == BOOTED;
        ensure!(self.numbers.contains(&number), "its synced file has {number}, and not {self:?}");
        ensure!(has_booted || memory == disk, "its disk has {disk} and its memory {memory}");
        Ok(Self { numbers: [number].into(), may_have_booted: has_booted })
    }
}

#[derive(Debug)]
struct Entry {
    expected: Expected,
    /// Whether it may also not exist.
    is_doubtful: bool,
    recovery: Option<Recovery>,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    sandboxes: BTreeMap<String, Entry>,
    checkpoints: Vec<(CheckpointId, Expected)>,
    /// The sandboxes whose VM may have died since the last check.
    pub(crate) struck: Vec<String>,
    pub(crate) last: u64,
    pub(crate) verified: usize,
    /// How often a sandbox came back from a crash with its synced file.
    pub(crate) recoveries: usize,
}

impl Ledger {
    /// Chooses an operation, and gives the sandbox that it is on a state that no other has had.
    pub(crate) async fn prepare(
        &mut self,
        runtime: &Runtime,
        random: &mut Rng,
    ) -> Result<Operation> {
        self.last += 1;
        if random.u8(..8) == 0 {
            return project::edit(runtime, self.last).await.map(|()| Operation::Apply);
        }
        let name = format!("box-{}", self.last);
        let has_room = self.sandboxes.len() < MAX_SANDBOXES;
        let has_spare = self.sandboxes.len() > 1;
        let checkpoint = random.choice(&self.checkpoints).map(|(id, _)| *id);
        let Some((chosen, entry)) = random.choice(&mut self.sandboxes) else {
            return Ok(Operation::Create { name, from: checkpoint });
        };
        let write = format!("echo {} | tee /number /dev/shm/number && sync", self.last);
        let written = runtime.sandboxes().get(chosen).await?.shell(write).output().await?;
        ensure!(written.status.success(), "{written:?}");
        entry.expected = Expected { numbers: [self.last].into(), may_have_booted: false };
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

    /// Notes an operation that has its `reply`, or that may have been done in any part. If a VMM was
    /// killed, the call may have come later, and have found a sandbox that had booted.
    pub(crate) fn note(
        &mut self,
        operation: Operation,
        reply: Option<Option<CheckpointId>>,
        may_have_died_first: bool,
    ) -> Result<()> {
        let saved = |id| {
            let known = self.checkpoints.iter().find(|(known, _)| *known == id);
            known.map(|(_, expected)| expected.clone()).context("the checkpoint is known")
        };
        let present =
            Expected { numbers: [self.last].into(), may_have_booted: may_have_died_first };
        let is_doubtful = reply.is_none();
        let new = |expected| Entry { expected, is_doubtful, recovery: None };
        match operation {
            Operation::Create { name, from } => {
                let expected = from.map_or(Ok(Expected::of_template()), saved)?;
                self.sandboxes.insert(name, new(expected));
            }
            Operation::Fork { name, .. } => drop(self.sandboxes.insert(name, new(present))),
            Operation::Rewind(name, to) => {
                let to = saved(to)?;
                let entry = self.sandboxes.get_mut(&name).context("it is known")?;
                if is_doubtful { entry.expected.allow(&to) } else { entry.expected = to }
            }
            Operation::Checkpoint(_) => {
                self.checkpoints.extend(reply.flatten().map(|id| (id, present)))
            }
            Operation::Remove(name) if is_doubtful => {
                self.sandboxes.get_mut(&name).context("it is known")?.is_doubtful = true
            }
            Operation::Remove(name) => drop(self.sandboxes.remove(&name).context("it is known")?),
            Operation::Suspend(_) | Operation::Apply => {}
        }
        Ok(())
    }

    /// Each sandbox must have what it has synced. It must have its memory too, or say that it has recovered.
    pub(crate) async fn check(&mut self, runtime: &Runtime) -> Result<()> {
        let mut listed = runtime.sandboxes().list().await?;
        listed.retain(|info| info.name.as_deref() != Some(project::WORKER));
        let exists = |name: &String| listed.iter().any(|info| info.name.as_ref() == Some(name));
        self.sandboxes.retain(|name, entry| !entry.is_doubtful || exists(name));
        ensure!(
            self.sandboxes.keys().all(exists) && listed.len() == self.sandboxes.len(),
            "there are {listed:?}"
        );
        for (name, entry) in &mut self.sandboxes {
            let sandbox = runtime.sandboxes().get(name).await?;
            let found = match entry.expected.check(&sandbox).await {
                // The call may have come before the runtime knew of the death.
                Err(error)
                    if self.struck.contains(name) && error.downcast_ref().is_some_and(is_death) =>
                {
                    entry.expected.check(&sandbox).await
                }
                found => found,
            };
            let recovery = sandbox.inspect().await?.recovery;
            let found = found.with_context(|| format!("{name}, with {recovery:?}"))?;
            let has_recovered = recovery != entry.recovery;
            ensure!(
                !has_recovered || self.struck.contains(name),
                "{name} lost its VM: {recovery:?}"
            );
            let says_so = has_recovered && recovery.as_ref().is_some_and(|it| it.processes_lost);
            ensure!(
                !found.may_have_booted || entry.expected.may_have_booted || says_so,
                "{name} has lost its memory, with {recovery:?}"
            );
            self.recoveries += usize::from(has_recovered);
            *entry = Entry { expected: found, is_doubtful: false, recovery };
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
            let (id, expected) = self.checkpoints.remove(0);
            let sandbox = runtime.sandboxes().create(id).await?;
            let found = expected.check(&sandbox).await.with_context(|| id)?;
            ensure!(!found.may_have_booted || expected.may_have_booted, "{id} lacks its memory");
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
pub(crate) async fn check_leaks(runtime: &Runtime, mut census: SandboxCount) -> Result<()> {
    let listed = runtime.sandboxes().list().await?;
    let mut vmms: Vec<_> = listed.iter().filter_map(|info| info.vmm_pid).collect();
    vmms.sort();
    census.vmms.sort();
    let is_settled = listed.iter().all(|info| {
        info.durable && matches!(info.state, State::Running | State::Suspended | State::Stopped)
    });
    ensure!(
        is_settled && census.vmms == vmms && census.scratch == vmms.len(),
        "{census:?} is not what {listed:?} need"
    );
    Ok(())
}
