//! What happens to sandboxes.

use std::{
    fmt,
    pin::Pin,
    sync::Mutex,
    task::{Context, Poll},
    time::{Duration, SystemTime},
};

use futures::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    Approval, CheckpointId, Error, Result, SandboxId,
    git::Submission,
    lock,
    schema::{Span, Time},
};

use super::{Checkpoint, Grant, Recovery, State};

reply! {
    /// Something that happened to a sandbox.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Event, built from EventFields {
        /// When.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Time")]
        pub time: SystemTime,
        /// The sandbox's namespace.
        pub namespace: String,
        /// The sandbox.
        pub sandbox: SandboxId,
        /// The agent that holds it.
        pub agent: Option<String>,
        /// What.
        #[serde(flatten)]
        pub kind: EventKind,
    }
}

/// What an [`Event`] tells.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventKind {
    /// It was created, forked or imported.
    Created,
    /// It is in another state.
    #[non_exhaustive]
    Changed {
        /// That state.
        state: State,
    },
    /// A checkpoint of it is on disk.
    #[non_exhaustive]
    Checkpointed {
        /// That checkpoint.
        checkpoint: Checkpoint,
    },
    /// It was rewound.
    #[non_exhaustive]
    Rewound {
        /// What it is now.
        to: CheckpointId,
        /// What it was before, if that was saved.
        undo: Option<CheckpointId>,
        /// Whether that has the disk alone, so that the sandbox has booted.
        #[serde(default)]
        processes_lost: bool,
    },
    /// Its VM died, and it goes on from saved state.
    #[non_exhaustive]
    Recovered {
        /// From which, and what was lost.
        recovery: Recovery,
    },
    /// Its VM, which an earlier runtime left running, was taken over.
    Adopted,
    /// An `ask` rule holds one of its requests, or one of a template's build.
    #[non_exhaustive]
    Asked {
        /// That request.
        approval: Approval,
    },
    /// It has submitted work, by a call or by `git push`.
    #[non_exhaustive]
    Submitted {
        /// To which branch.
        branch: String,
        /// What came of that.
        submission: Submission,
        /// How long the host took, from the start of the push.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Span")]
        took: Duration,
    },
    /// It has passed to an agent.
    #[non_exhaustive]
    HandedOff {
        /// How.
        grant: Grant,
    },
    /// Something of it was left behind or thrown away, as by an import or for room on the disk.
    #[non_exhaustive]
    Notice {
        /// What, as a sentence.
        text: String,
    },
    /// Work that no call was waiting for has failed, such as an automatic checkpoint.
    #[non_exhaustive]
    Failed {
        /// Why.
        error: Error,
    },
}

/// Constructors of the variants of [`EventKind`] that have fields.
pub mod event {
    use super::*;

    macro_rules! constructors {
        ($($function:ident = $variant:ident { $($field:ident: $type:ty),* };)*) => {$(
            #[doc = concat!("[`EventKind::", stringify!($variant), "`].")]
            pub fn $function($($field: $type),*) -> EventKind {
                EventKind::$variant { $($field),* }
            }
        )*};
    }

    constructors! {
        changed = Changed { state: State };
        checkpointed = Checkpointed { checkpoint: Checkpoint };
        rewound = Rewound { to: CheckpointId, undo: Option<CheckpointId>, processes_lost: bool };
        recovered = Recovered { recovery: Recovery };
        asked = Asked { approval: Approval };
        submitted = Submitted { branch: String, submission: Submission, took: Duration };
        handed_off = HandedOff { grant: Grant };
        notice = Notice { text: String };
        failed = Failed { error: Error };
    }
}

/// A `Stream` of the [`Event`]s of a namespace, which ends when the runtime closes.
///
/// A reader that is over 4096 events behind gets [`Lagged`](space_core::ErrorKind::Lagged), and can read on.
pub struct Events(Mutex<stream::BoxStream<'static, Result<Event>>>);

/// Wraps a stream as [`Events`].
pub fn event_stream(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Events {
    Events(events.fuse().boxed().into())
}

impl Stream for Events {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        lock(&self.0).poll_next_unpin(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
