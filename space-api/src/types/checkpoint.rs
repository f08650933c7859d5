//! Checkpoints, and what a rewind reports.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId, IsolationInfo, Resources, SandboxId,
    schema::{Span, Time},
};

reply! {
    /// A sandbox's disk, memory and processes at one instant.
    ///
    /// It is on disk before it is returned, and never changes. One that was asked for outlives its
    /// sandbox and its runtime.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
    pub struct Checkpoint, built from CheckpointFields {
        id: CheckpointId,
        sandbox: SandboxId,
        parent: Option<Ancestor>,
        label: Option<String>,
        reason: Reason,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Time")]
        created: SystemTime,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Span")]
        pause: Duration,
        has_memory: bool,
        resources: Resources,
        isolation: Box<IsolationInfo>,
        #[serde(default)]
        uploaded: Uploaded,
    }
}

/// Where a checkpoint is, which is no part of what it is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct Uploaded(pub bool);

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
    /// `Sandbox::checkpoint` was called.
    Asked,
    /// Its [`Timeline`](super::Timeline) was due.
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

reply! {
    /// A checkpoint that something came from. It may have been removed since.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Ancestor, built from AncestorFields {
        /// Its id.
        pub checkpoint: CheckpointId,
        /// The sandbox that it was taken of.
        pub sandbox: SandboxId,
        /// When it was taken.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Time")]
        pub created: SystemTime,
    }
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

reply! {
    /// What a rewind has done. As text it says so in a sentence or two.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Rewound, built from RewoundFields {
        /// Where it has landed.
        pub to: Checkpoint,
        /// Whether that has the disk alone, so that the sandbox has booted.
        pub processes_lost: bool,
        /// A later checkpoint of the disk alone, which a rewind to a time passed over for one with memory.
        pub skipped: Option<CheckpointId>,
        /// The present that it has left, if that was saved.
        #[schemars(with = "Nullable<Checkpoint>")]
        pub undo: Option<Checkpoint>,
    }
}

/// A field that is always there, and may be null.
#[derive(JsonSchema)]
#[schemars(inline)]
struct Nullable<T>(Option<T>);

impl fmt::Display for Rewound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = humantime_serde::re::humantime::format_rfc3339_seconds(self.to.created);
        write!(f, "rewound to {}, of {time}, ", self.to.id)?;
        f.write_str(match self.processes_lost {
            true => "which has the disk alone: its processes are lost, and it has booted",
            false => "with its processes",
        })?;
        self.skipped.iter().try_for_each(|later| {
            write!(f, "; {later} has later files but no processes, and was passed over")
        })
    }
}
