//! What can be known of a sandbox.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, SystemTime},
};

use humantime_serde::re::humantime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId, Digest, Error, Resources, SandboxId, Size, Wall,
    schema::{Span, Time},
};

use super::{Ancestor, Grant, Idle, RecoverFrom, Timeline, lenient};

/// What a sandbox is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It is being woken, adopted or recovered. Calls wait for that.
    Starting,
    /// Its processors run.
    Running,
    /// It keeps its memory and uses no processor time.
    Paused,
    /// Its memory and processes are on disk, and it has no process on the host.
    Suspended,
    /// Only its disk is kept.
    Stopped,
    /// Its VM has died or cannot start. [`SandboxInfo::failure`] says why. `resume` goes on from
    /// its disk, and a rewind from a checkpoint.
    Failed,
    /// It is gone for good.
    Removed,
    /// One that a newer server has.
    #[doc(hidden)]
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

reply! {
    /// A sandbox, as it was when this was asked for.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct SandboxInfo, built from SandboxInfoFields {
        /// Its id.
        pub id: SandboxId,
        /// Its name, which no other sandbox of its namespace has.
        pub name: Option<String>,
        /// What it is doing.
        pub state: State,
        /// Whether it outlives its handles and its runtime.
        pub durable: bool,
        /// Its labels.
        pub labels: BTreeMap<String, String>,
        /// Its processors, memory and disk.
        pub resources: Resources,
        /// Identifies the content of its image.
        pub image: Digest,
        /// Whom its commands run as, unless that is root by default.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub user: Option<String>,
        /// Where they start, unless that is `/` by default.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub workdir: Option<String>,
        /// When it was created.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Time")]
        pub created: SystemTime,
        /// When it was last seen not to be idle.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Time")]
        pub used: SystemTime,
        /// When its lifetime ends.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Time>")]
        pub expires: Option<SystemTime>,
        /// When it is to be suspended, or was, if nothing has woken it since.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Time>")]
        pub suspends: Option<SystemTime>,
        /// Its automatic checkpoints.
        #[serde(deserialize_with = "lenient")]
        pub timeline: Timeline,
        /// What happens when it is idle.
        #[serde(deserialize_with = "lenient")]
        pub idle: Idle,
        /// What it goes on from if its VM dies.
        #[serde(default)]
        pub recover_from: RecoverFrom,
        /// The checkpoint that it was created or forked from.
        pub origin: Option<Ancestor>,
        /// The checkpoint that its present comes from.
        pub latest: Option<Ancestor>,
        /// The last time that it came back after its VM had died.
        pub recovery: Option<Recovery>,
        /// The workspace that it has a checkout of.
        pub workspace: Option<String>,
        /// The branch that it submits to.
        pub branch: Option<String>,
        /// The agents that it has passed through. The last one holds it.
        pub grants: Vec<Grant>,
        /// The node of a cluster that has it. One at rest may have none.
        pub node: Option<String>,
        /// The process that runs its VM, on the runtime's host, for monitoring.
        pub vmm_pid: Option<u32>,
        /// The kinds of confinement that this process is under.
        pub walls: Vec<Wall>,
        /// Why it has [failed](State::Failed).
        pub failure: Option<Error>,
        /// Why the runtime has [paused](State::Paused) it: the host's disk or memory is full. It goes on by itself.
        pub pause_reason: Option<Error>,
    }
}

reply! {
    /// How a sandbox came back after its VM or its host had died. As text it says so in a few sentences.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Recovery, built from RecoveryFields {
        /// When the loss was found.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Time")]
        pub time: SystemTime,
        /// What is known of why.
        pub cause: String,
        /// What it went on from. `None` is its template.
        pub checkpoint: Option<CheckpointId>,
        /// How long before [`time`](Self::time) that was saved.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Span")]
        pub lost: Duration,
        /// Its disk as the dead VM left it.
        pub disk: Option<CheckpointId>,
        /// Whether it has gone back to an earlier disk, which may lack files that were synced.
        #[serde(default)]
        pub files_lost: bool,
        /// Whether it has booted, so that its processes and its memory are gone.
        #[serde(default)]
        pub processes_lost: bool,
        /// If so, the last checkpoint that has them. It is kept for a rewind.
        pub memory: Option<CheckpointId>,
    }
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = humantime::format_rfc3339_seconds(self.time);
        let from = self.checkpoint.map_or("its template".into(), |id| id.to_string());
        let age = humantime::format_duration(Duration::from_secs(self.lost.as_secs()));
        write!(f, "its VM died, and was restarted at {time} ({}). ", self.cause)?;
        match (self.files_lost, self.disk) {
            (false, _) => f.write_str(
                "It has all files that were synced, and may lack the writes of its last seconds.",
            )?,
            (true, None) => write!(f, "It has the files of {from}, from {age} before.")?,
            (true, Some(disk)) => write!(
                f,
                "It has the files of {from}, from {age} before, and {disk} has later ones."
            )?,
        }
        match (self.processes_lost, self.memory) {
            (false, _) => write!(f, " Its processes are those of {from}."),
            (true, None) => f.write_str(" Its processes are lost."),
            (true, Some(id)) => write!(
                f,
                " Its processes are lost: a rewind to {id} has them, with the files as they were then."
            ),
        }
    }
}

reply! {
    /// What a sandbox costs the host. The host measures it, so a guest cannot falsify it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Usage, built from UsageFields {
        /// Processor time since its VM started, its VMM's included.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Span")]
        pub cpu: Duration,
        /// Memory, its VMM's included. A page that it shares with its forks counts in equal parts.
        pub memory: Size,
        /// The part of its disk that has been written, even if a checkpoint shares that.
        pub disk: Size,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_newer_server_adds_is_passed_over() {
        let time = "2030-01-01T00:00:00Z";
        let zeros = "0".repeat(32);
        let info: SandboxInfo = serde_json::from_value(json!({
            "id": format!("sb-{zeros}"), "state": "migrating", "durable": true, "labels": {},
            "resources": Resources::default(), "image": format!("sha256:{zeros}{zeros}"),
            "created": time, "used": time, "expires": null, "suspends": null, "grants": [],
            "timeline": { "every": "5s", "keep": 3 }, "idle": { "nap_after": "1h" },
            "walls": ["seccomp", "moat"], "colour": "red",
        }))
        .unwrap();
        assert_eq!((info.state, info.walls), (State::Unknown, vec![Wall::Seccomp, Wall::Unknown]));
        assert_eq!(info.timeline.every, Some(Duration::from_secs(5)));
        let level: space_core::IsolationLevel = serde_json::from_value(json!("enclave")).unwrap();
        assert!(level < space_core::IsolationLevel::Emulated, "it meets no requirement");
    }
}
