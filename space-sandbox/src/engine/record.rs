//! What is stored of a sandbox.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId, Digest, Error, ErrorKind, GrantId, IsolationInfo, Name, Result, SandboxId, Shelf,
    Volume,
};

use super::{
    Desired,
    instance::{DISK_REMEDY, Spec},
    workspaces::checkout::Checkout,
};
use crate::{Ancestor, Grant, Idle, RecoverFrom, Recovery, Timeline};

pub(super) const KIND: &str = "sandbox";
const MAX_NOTICES: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(super) id: SandboxId,
    pub(super) namespace: Name,
    pub(super) name: Option<Name>,
    /// The idempotency key that it was created under, and the digest of that request.
    pub(super) key: Option<(String, Digest)>,
    pub(super) durable: bool,
    /// Whether it is there only to have its files read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) frozen: bool,
    /// Whether its working directory may be one that its source lacks.
    #[serde(skip)]
    pub(super) make_workdir: bool,
    /// Whether its checkout is one that its source may lack.
    #[serde(skip)]
    pub(super) make_checkout: bool,
    #[serde(with = "humantime_serde")]
    pub(super) created: SystemTime,
    #[serde(with = "humantime_serde")]
    pub(super) used: SystemTime,
    #[serde(with = "humantime_serde")]
    pub(super) expires: Option<SystemTime>,
    /// A time that has passed stays until the sandbox is woken.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub(super) suspends: Option<SystemTime>,
    pub(super) habits: Habits,
    #[serde(default)]
    pub(super) rights: space_net::Rights,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) grants: Vec<Grant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) checkout: Option<Checkout>,
    pub(super) spec: Spec,
    pub(super) desired: Desired,
    /// The VM that holds its present. Without one, that is in its head.
    pub(super) vm: Option<Vm>,
    /// What it goes on from when it has no VM. An ephemeral fork begins with none.
    pub(super) head: Option<Head>,
    pub(super) origin: Option<Ancestor>,
    /// The parent of its next checkpoint.
    pub(super) latest: Option<Ancestor>,
    pub(super) recovery: Option<Recovery>,
    /// What its next caller is to be told.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) notices: Vec<String>,
    /// Whether it has stood still since its checkout was last saved, or its work may be destroyed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) work_is_saved: bool,
    /// Whether its last VM was ended for a failure of its disk. It is not started until it is used.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_disk_failed: bool,
    #[serde(default, skip_serializing_if = "Abroad::is_empty")]
    pub(super) abroad: Abroad,
}

/// What another node of a cluster needs to carry a sandbox on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Abroad {
    /// The last head that is in the bucket, while a later one is not yet.
    pub(super) fallback: Option<Box<(Head, Spec)>>,
    /// The values of its own secrets, encrypted.
    pub(super) secrets: Option<String>,
    /// How many handles each session had when an ephemeral sandbox left its node.
    pub(super) holds: Vec<(u64, usize)>,
}

impl Abroad {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// What a sandbox can be found by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mention<'a> {
    Agent(&'a str),
    Grant(GrantId),
    Workspace(&'a Name),
    /// It is a fork of this one that was passed to an agent.
    Delegated(SandboxId),
}

/// What goes along to a fork, and to another home.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Habits {
    pub(super) labels: BTreeMap<String, String>,
    /// `None` leaves it to the storage.
    pub(super) timeline: Option<Timeline>,
    pub(super) idle: Idle,
    #[serde(default)]
    pub(super) recover_from: RecoverFrom,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Vm {
    /// Its volume, on the scratch shelf.
    pub(super) key: String,
    pub(super) backend: IsolationInfo,
}

impl Vm {
    pub(super) fn volume(&self) -> Result<Volume> {
        Volume::new(Shelf::Scratch, &self.key)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Head {
    pub(super) saved: Saved,
    /// Whether its memory counts.
    pub(super) memory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Saved {
    Template(Digest),
    Checkpoint(CheckpointId),
}

impl Record {
    pub(super) fn mentions(&self) -> impl Iterator<Item = Mention<'_>> {
        let grants = self.grants.iter().flat_map(|grant| {
            let original = grant.forked_from.map(Mention::Delegated);
            [Mention::Agent(&grant.agent), Mention::Grant(grant.id)].into_iter().chain(original)
        });
        grants.chain(self.checkout.iter().map(|it| Mention::Workspace(&it.workspace)))
    }

    /// Whether the next runtime of a home must know of it. An ephemeral sandbox dies with its
    /// runtime, but its disk may have work that was not saved.
    pub(super) fn is_stored(&self) -> bool {
        self.durable || self.checkout.is_some()
    }

    /// The line of sandboxes whose masks it shares.
    pub(super) fn line(&self) -> SandboxId {
        self.spec.line(self.id)
    }

    /// The agent that holds it.
    pub(super) fn holder(&self) -> Option<&str> {
        self.grants.last().map(|grant| &*grant.agent)
    }

    /// What its commits are signed with.
    pub(super) fn author(&self) -> String {
        let name = self.holder().or(self.name.as_ref().map(Name::as_str));
        name.map_or_else(|| self.id.to_string(), String::from)
    }

    pub(super) fn head_checkpoint(&self) -> Option<CheckpointId> {
        match self.head?.saved {
            Saved::Checkpoint(id) => Some(id),
            Saved::Template(_) => None,
        }
    }

    /// The last checkpoint of its line that has its processes, as far as the record knows.
    pub(super) fn last_with_memory(&self) -> Option<CheckpointId> {
        match self.head?.memory {
            true => self.head_checkpoint(),
            false => {
                let recovery = self.recovery.as_ref();
                recovery.filter(|it| it.checkpoint == self.head_checkpoint())?.memory
            }
        }
    }

    pub(super) fn disk_failure(&self) -> Option<Error> {
        let recovery = self.recovery.as_ref().filter(|_| self.has_disk_failed)?;
        Some(Error::new(ErrorKind::VmFailed, &recovery.cause).with_remedy(DISK_REMEDY))
    }

    /// Keeps something to tell its next caller. The oldest go if nobody asks.
    pub(super) fn notify(&mut self, notice: String) {
        self.notices.drain(..self.notices.len().saturating_sub(MAX_NOTICES - 1));
        self.notices.push(notice);
    }

    pub(super) fn note_recovery(&mut self, recovery: Recovery) {
        self.notify(recovery.to_string());
        self.recovery = Some(recovery);
    }

    /// Its timeline, on a host that gives durable sandboxes this `default`.
    pub(super) fn timeline(&self, default: Timeline) -> Timeline {
        let default = if self.durable { default } else { Timeline::off() };
        self.habits.timeline.unwrap_or(default)
    }
}
