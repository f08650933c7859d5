use std::{
    fmt,
    time::{Duration, SystemTime},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId, IsolationInfo, Resources, Result, SandboxId,
    schema::{Span, Time},
};

use crate::{
    Change, Files, Runtime, Sandbox,
    api::{
        op,
        requests::{Nothing, OnCheckpoint},
    },
};

/// A sandbox's disk, memory and processes at one instant.
///
/// It is on disk before it is returned, and never changes. One that was asked for outlives its
/// sandbox and its runtime.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Checkpoint {
    pub(crate) id: CheckpointId,
    pub(crate) sandbox: SandboxId,
    pub(crate) parent: Option<Ancestor>,
    pub(crate) label: Option<String>,
    pub(crate) reason: Reason,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Time")]
    pub(crate) created: SystemTime,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Span")]
    pub(crate) pause: Duration,
    pub(crate) has_memory: bool,
    pub(crate) resources: Resources,
    pub(crate) isolation: Box<IsolationInfo>,
    #[serde(default)]
    pub(crate) uploaded: Uploaded,
}

/// Where a checkpoint is, which is no part of what it is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub(crate) struct Uploaded(pub(crate) bool);

impl PartialEq for Uploaded {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Why a checkpoint was taken. All but those that were asked for are thinned, and go with their
/// sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// [`Sandbox::checkpoint`] was called.
    Asked,
    /// Its [`Timeline`](crate::Timeline) was due.
    Timeline,
    /// It was suspended.
    Suspend,
    /// It was stopped.
    Stop,
    /// A durable fork was made of it.
    Fork,
    /// It was exported, pushed, imported or pulled.
    Move,
    /// It was about to be rewound.
    Undo,
    /// Its VM had died, and left this disk.
    Crash,
    /// One that a newer server has.
    #[doc(hidden)]
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A checkpoint that something came from. It may have been removed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Ancestor {
    /// Its id.
    pub checkpoint: CheckpointId,
    /// The sandbox that it was taken of.
    pub sandbox: SandboxId,
    /// When it was taken.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Time")]
    pub created: SystemTime,
}

impl Checkpoint {
    /// Its id, by which any later runtime on this home finds it.
    pub fn id(&self) -> CheckpointId {
        self.id
    }

    /// The sandbox that it was taken of.
    pub fn sandbox(&self) -> SandboxId {
        self.sandbox
    }

    /// The checkpoint before it in its line of history. It does not need that one.
    pub fn parent(&self) -> Option<Ancestor> {
        self.parent
    }

    /// The label that it was given.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// Why it was taken.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// When it was taken.
    pub fn created(&self) -> SystemTime {
        self.created
    }

    /// How long the guest stood still for it.
    pub fn pause(&self) -> Duration {
        self.pause
    }

    /// Whether it has memory and processes. One that has only a disk is booted.
    pub fn has_memory(&self) -> bool {
        self.has_memory
    }

    /// Whether a cluster's bucket had it when this was asked for. Until then it is local: it is on
    /// one node, and out of reach while that is.
    pub fn is_uploaded(&self) -> bool {
        self.uploaded.0
    }

    /// The size of the VM.
    pub fn resources(&self) -> Resources {
        self.resources
    }

    /// The backend that took it. Its memory can be restored only by the same.
    pub fn isolation(&self) -> &IsolationInfo {
        &self.isolation
    }
}

/// The checkpoints of a namespace.
#[derive(Clone, Debug)]
pub struct Checkpoints(pub(crate) Runtime);

impl Checkpoints {
    /// The checkpoint with this id.
    pub async fn get(&self, id: CheckpointId) -> Result<Checkpoint> {
        self.0.call::<op::GetCheckpoint>(OnCheckpoint { checkpoint: id }).await
    }

    /// Every checkpoint that can be read, the oldest first. [`get`](Self::get) says what is wrong
    /// with any other.
    pub async fn list(&self) -> Result<Vec<Checkpoint>> {
        self.0.call::<op::ListCheckpoints>(Nothing {}).await
    }

    /// Removes a checkpoint, if it exists. Nothing that was made from it is affected.
    pub async fn remove(&self, id: CheckpointId) -> Result<()> {
        self.0.call::<op::RemoveCheckpoint>(OnCheckpoint { checkpoint: id }).await
    }

    /// The files of a checkpoint, as root sees them in a throwaway fork whose processes are frozen.
    /// That counts against the quota until the last of its handles goes. Writing changes only it.
    pub async fn browse(&self, id: CheckpointId) -> Result<Files> {
        Ok(self.fork(id).await?.fs().user("0"))
    }

    /// The files that differ between two checkpoints, in order of path. A file differs if it was
    /// written or its metadata was changed, even back to what it was.
    pub async fn changes(&self, from: CheckpointId, to: CheckpointId) -> Result<Vec<Change>> {
        let survey = async |id| {
            let fork = self.fork(id).await?;
            let survey = fork.fs().user("0").survey().await;
            fork.remove().await.and(survey)
        };
        let (from, to) = (survey(from).await?, survey(to).await?);
        Ok(from.changes_to(to))
    }

    async fn fork(&self, id: CheckpointId) -> Result<Sandbox> {
        self.0.hand_out::<op::BrowseCheckpoint>(OnCheckpoint { checkpoint: id }).await
    }
}
