use std::{
    fmt,
    pin::Pin,
    sync::Mutex,
    task::{Context, Poll},
    time::SystemTime,
};

use futures::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId, Error, ErrorKind, Name, Result, SandboxId, lock,
    schema::{Span, Time},
};
use tokio::sync::broadcast::error::RecvError;

use crate::{Checkpoint, Recovery, State, engine::Caller};

/// Something that happened to a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Event {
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
        approval: space_core::Approval,
    },
    /// It has submitted work, by a call or by `git push`.
    #[non_exhaustive]
    Submitted {
        /// To which branch.
        branch: String,
        /// What came of that.
        submission: crate::Submission,
        /// How long the host took, from the start of the push.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Span")]
        took: std::time::Duration,
    },
    /// It has passed to an agent.
    #[non_exhaustive]
    HandedOff {
        /// How.
        grant: crate::Grant,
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

/// A `Stream` of the [`Event`]s of a namespace, which ends when the runtime closes.
///
/// A reader that is over 4096 events behind gets [`ErrorKind::Lagged`], and can read on.
pub struct Events(Mutex<stream::BoxStream<'static, Result<Event>>>);

impl Events {
    pub(crate) fn new(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Self {
        Self(events.fuse().boxed().into())
    }

    pub(crate) async fn of(caller: &Caller) -> Result<Self> {
        #[cfg(feature = "cluster")]
        if caller.control().is_some() {
            return caller.events_everywhere().await;
        }
        let party = (caller.namespace.to_string(), caller.agent.as_ref().map(Name::to_string));
        let state = (caller.events.subscribe(), caller.left.clone(), party);
        Ok(Self::new(stream::unfold(state, async |(mut events, left, party)| {
            loop {
                let event = tokio::select! {
                    biased;
                    event = events.recv() => event,
                    () = left.cancelled() => return None,
                };
                let item = match event {
                    Ok(event) if event.namespace != party.0 => continue,
                    Ok(event) if party.1.is_some() && event.agent != party.1 => continue,
                    Ok(event) => Ok(event),
                    Err(RecvError::Lagged(count)) => Err(Error::new(
                        ErrorKind::Lagged,
                        format!("up to {count} events were missed"),
                    )),
                    Err(RecvError::Closed) => return None,
                };
                return Some((item, (events, left, party)));
            }
        })))
    }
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
