//! What is stored of a sandbox.

mod options;
mod secrets;
mod startup;

use std::time::{Duration, SystemTime};

pub use options::Options;
pub(crate) use options::{Deadlines, is_off};
use serde::{Deserialize, Serialize};
use space_api::{
    settings::Settings,
    types::{Ancestor, Grant, Recovery, SandboxInfoFields, State, Timeline},
};
use space_core::{
    CheckpointId, Digest, Error, ErrorKind, GrantId, IsolationInfo, Name, Resources, Result,
    SandboxId, Shelf, Volume, git::Branch,
};
use space_net::{Authority, Rights};
pub(crate) use startup::{Startup, TAIL, command_failed};

pub(crate) const KIND: &str = "sandbox";
pub(crate) const DISK_REMEDY: &str =
    "see that the host's disk works and has room, and `resume` to boot with all that was synced";
const MAX_NOTICES: usize = 16;

/// The stored state of one sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Its id.
    pub id: SandboxId,
    /// Its tenant.
    pub namespace: Name,
    /// Its name.
    pub name: Option<Name>,
    /// The idempotency key that it was created under, and the digest of that request.
    pub key: Option<(String, Digest)>,
    /// Whether it outlives its handles and its runtime.
    pub durable: bool,
    /// Whether its processes are frozen, because it exists only to have its files read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub frozen: bool,
    /// Whether to create the working directory at the first start, as the source may lack it.
    #[serde(skip)]
    pub(crate) make_workdir: bool,
    /// Whether to create the checkout at the first start, as the source may lack it.
    #[serde(skip)]
    pub(crate) make_checkout: bool,
    /// When it was created.
    #[serde(with = "humantime_serde")]
    pub created: SystemTime,
    /// When it was last used, as of the last change to the record.
    #[serde(with = "humantime_serde")]
    pub used: SystemTime,
    /// When it is to be removed.
    #[serde(with = "humantime_serde")]
    pub expires: Option<SystemTime>,
    /// When it is to be suspended. A time that has passed stays until the sandbox is woken.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub(crate) suspends: Option<SystemTime>,
    /// What its owner has chosen for it.
    #[serde(rename = "habits")]
    pub options: Options,
    /// What it is permitted, before the ceilings of its agents apply.
    #[serde(default)]
    pub rights: Rights,
    /// The agents that it has passed through. The last one holds it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) grants: Vec<Grant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) checkout: Option<Checkout>,
    /// The workspace of a checkout that was imported without one, and so has nowhere to be saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) detached_checkout: Option<Name>,
    /// What its VM is.
    pub spec: Spec,
    /// The state that it is meant to be in.
    pub desired: Desired,
    /// The VM that has its current state. Without one, that is in its head.
    pub vm: Option<VmRecord>,
    /// What it starts from when it has no VM. An ephemeral fork begins with none.
    pub head: Option<Head>,
    /// The checkpoint that it was created or forked from.
    pub(crate) origin: Option<Ancestor>,
    /// The parent of its next checkpoint.
    pub latest: Option<Ancestor>,
    /// The last time that it came back after its VM had died.
    pub recovery: Option<Recovery>,
    /// What its next caller is to be told.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) notices: Vec<String>,
    /// True if nothing can have changed its checkout since that was saved, or if its work may be discarded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub work_is_saved: bool,
    /// Whether its last VM was ended for a failure of its disk. It is not started until it is used.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_disk_failed: bool,
    /// What another host needs to take it over.
    #[serde(default, rename = "abroad", skip_serializing_if = "Migration::is_empty")]
    pub migration: Migration,
}

/// The state that a sandbox is meant to be in. Later ones use less of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Desired {
    /// Its processors run.
    Running,
    /// It has a VM, whose processors are stopped.
    Paused,
    /// Its memory and disk are saved.
    Suspended,
    /// Only its disk is saved.
    Stopped,
    /// Nothing is left of it.
    Removed,
}

impl Desired {
    /// Whether a sandbox in this state has a VM.
    pub fn needs_vm(self) -> bool {
        self <= Self::Paused
    }
}

/// A VM's configuration: everything except its disk and memory contents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    /// Its root filesystem.
    pub image: Digest,
    /// Its size.
    pub resources: Resources,
    /// What its commands start with.
    pub(crate) settings: Settings,
    #[serde(rename = "service")]
    pub(crate) startup: Startup,
    /// The certificate authority that its processes trust. The private key goes wherever their
    /// memory does, and never into a guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) authority: Option<Authority>,
    /// The first sandbox of its lineage, whose masks it shares, unless it is that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<SandboxId>,
    /// When a VM last died with this disk. A fork or an export has the files that this tore too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_crash: Option<SystemTime>,
}

impl Spec {
    /// The lineage of `sandbox`, which has this spec or was saved with it.
    pub(crate) fn lineage_of(&self, sandbox: SandboxId) -> SandboxId {
        self.lineage.unwrap_or(sandbox)
    }

    /// Becomes the spec of a checkpoint, but keeps the settings and the lineage, as a rewind does.
    pub fn go_back_to(&mut self, saved: Self) {
        *self =
            Self { settings: std::mem::take(&mut self.settings), lineage: self.lineage, ..saved };
    }
}

/// The workspace that a sandbox has a checkout of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checkout {
    pub(crate) workspace: Name,
    pub(crate) branch: Branch,
    #[serde(with = "humantime_serde")]
    pub(crate) save_every: Duration,
    /// Whether the workspace goes with the sandbox. A fork's never does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) owns_workspace: bool,
}

/// What another host needs to take a sandbox over. The engine only carries it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    /// The last uploaded head, which other hosts fall back to until the current head is uploaded.
    pub fallback: Option<Box<(Head, Spec)>>,
    /// The values of its own secrets, encrypted.
    pub secrets: Option<String>,
    /// How many handles each session had when an ephemeral sandbox left its host.
    pub holds: Vec<(u64, usize)>,
}

impl Migration {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A secondary index key: something that a record refers to, and can be looked up by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mention<'a> {
    /// It has passed through this agent.
    Agent(&'a str),
    /// It has this grant.
    Grant(GrantId),
    /// It has a checkout of this workspace.
    Workspace(&'a Name),
    /// It is a fork of this sandbox that was passed to an agent.
    Delegated(SandboxId),
}

/// The VM that a record names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmRecord {
    /// The key of its volume, on the scratch shelf.
    pub(crate) key: String,
    /// What runs it.
    pub backend: IsolationInfo,
}

impl VmRecord {
    pub(crate) fn volume(&self) -> Result<Volume> {
        Volume::new(Shelf::Scratch, &self.key)
    }
}

/// The saved state that a sandbox starts from when it has no VM.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    /// Where that is.
    pub saved: Saved,
    /// Whether its memory is to be restored too.
    pub memory: bool,
}

/// A saved VM.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Saved {
    /// A booted template, by its key.
    Template(Digest),
    /// A checkpoint.
    Checkpoint(CheckpointId),
}

impl Record {
    /// Whether a removal must look after work in its `/workspace`.
    pub(crate) fn has_checkout(&self) -> bool {
        self.checkout.is_some() || self.detached_checkout.is_some()
    }

    /// Its secondary index keys.
    pub fn mentions(&self) -> impl Iterator<Item = Mention<'_>> {
        let grants = self.grants.iter().flat_map(|grant| {
            let original = grant.forked_from.map(Mention::Delegated);
            [Mention::Agent(&grant.agent), Mention::Grant(grant.id)].into_iter().chain(original)
        });
        grants.chain(self.checkout.iter().map(|it| Mention::Workspace(&it.workspace)))
    }

    /// The first sandbox of its lineage: itself, or the one that it came from by forks and checkpoints.
    pub(crate) fn lineage(&self) -> SandboxId {
        self.spec.lineage_of(self.id)
    }

    /// The agent that holds it.
    pub fn holder(&self) -> Option<&str> {
        self.grants.last().map(|grant| &*grant.agent)
    }

    /// Its name, or else its id.
    pub(crate) fn display_name(&self) -> String {
        self.name.as_ref().map_or_else(|| self.id.to_string(), Name::to_string)
    }

    /// The author of its commits.
    pub(crate) fn author(&self) -> String {
        self.holder().map_or_else(|| self.display_name(), String::from)
    }

    /// Its head, if that is a checkpoint.
    pub fn head_checkpoint(&self) -> Option<CheckpointId> {
        match self.head?.saved {
            Saved::Checkpoint(id) => Some(id),
            Saved::Template(_) => None,
        }
    }

    /// Whether it starts with memory and processes from its head.
    pub fn head_has_memory(&self) -> bool {
        self.head.is_some_and(|head| head.memory)
    }

    /// The last checkpoint of its history that has its processes, as far as the record knows.
    pub fn last_with_memory(&self) -> Option<CheckpointId> {
        if self.head?.memory {
            return self.head_checkpoint();
        }
        self.recovery.as_ref().filter(|it| it.checkpoint == self.head_checkpoint())?.memory
    }

    pub(crate) fn disk_failure(&self) -> Option<Error> {
        let recovery = self.recovery.as_ref().filter(|_| self.has_disk_failed)?;
        Some(Error::new(ErrorKind::VmFailed, &recovery.cause).with_remedy(DISK_REMEDY))
    }

    /// Keeps something to tell its next caller. The oldest notices go if nobody asks.
    pub(crate) fn notify(&mut self, notice: String) {
        self.notices.drain(..self.notices.len().saturating_sub(MAX_NOTICES - 1));
        self.notices.push(notice);
    }

    /// Notes a recovery, and that its next caller is to be told.
    pub fn note_recovery(&mut self, recovery: Recovery) {
        self.notify(recovery.to_string());
        self.spec.last_crash = Some(recovery.time);
        self.recovery = Some(recovery);
    }

    /// The timeline that it was given, or else the default one if it is durable.
    pub(crate) fn timeline(&self) -> Timeline {
        let default = if self.durable { Timeline::default() } else { Timeline::off() };
        self.options.timeline.unwrap_or(default)
    }

    /// What follows from the record alone. It does not know which grants are revoked.
    pub(crate) fn describe(&self, state: State) -> SandboxInfoFields {
        SandboxInfoFields {
            id: self.id,
            name: self.name.as_ref().map(Name::to_string),
            state,
            durable: self.durable,
            labels: self.options.labels.clone(),
            resources: self.spec.resources,
            image: self.spec.image,
            user: self.spec.settings.user.clone(),
            workdir: self.spec.settings.workdir.clone(),
            created: self.created,
            used: self.used,
            expires: self.expires,
            suspends: self.suspends,
            timeline: self.timeline(),
            idle: self.options.idle,
            recover_from: self.options.recover_from,
            origin: self.origin,
            latest: self.latest,
            recovery: self.recovery.clone(),
            workspace: self.checkout.as_ref().map(|it| it.workspace.to_string()),
            branch: self.checkout.as_ref().map(|it| it.branch.to_string()),
            grants: self.grants.clone(),
            node: None,
            vmm_pid: None,
            walls: Vec::new(),
            failure: self.disk_failure(),
            pause_reason: None,
        }
    }
}
