//! Idle policies, timelines, recovery and quotas.

use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Size, now, schema::Span};

/// The time `span` from now. A century or more gives `None`, for never, as it may not fit in a date.
pub fn from_now(span: Duration) -> Option<SystemTime> {
    (span.as_secs() < 100 * 365 * 86_400).then(|| now() + span)
}

/// Defines a struct of optional values, each with a setter of its name.
macro_rules! options {
    ($(#[$about:meta])* $name:ident { $($(#[doc = $doc:literal])* $(#[serde $serde:tt] #[schemars $schema:tt])? $field:ident: $type:ty,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[doc = $doc])* $(#[serde $serde] #[schemars $schema])? pub $field: Option<$type>,)*
        }

        impl $name {
            $($(#[doc = $doc])* #[must_use] pub fn $field(self, value: $type) -> Self {
                Self { $field: Some(value), ..self }
            })*
        }
    };
}

options! {
    /// What happens to a sandbox that is idle. By default nothing does.
    ///
    /// It is not idle while a call or a stream on it is open, a
    /// [keep-awake](crate::guest::Command::keep_awake) process runs, it waits for a server, or its processes
    /// use over 5% of a processor. Each time counts from its last use.
    Idle {
        /// Pauses it after this long.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pause_after: Duration,
        /// Suspends it after this long.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        suspend_after: Duration,
        /// Removes it after this long.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        remove_after: Duration,
    }
}

options! {
    /// The most that a namespace may have. By default there is no limit.
    Quota {
        /// The number of sandboxes, in any state.
        sandboxes: u32,
        /// The processors of those that are running or paused.
        cpus: u32,
        /// The memory of those that are running or paused.
        memory: Size,
        /// The sizes of the disks of all its sandboxes.
        disk: Size,
        /// The number of checkpoints that were asked for.
        checkpoints: u32,
    }
}

/// The checkpoints that a sandbox takes by itself, when something in it has changed.
///
/// They are thinned as they age: all stay for 15 minutes, one in 5 minutes for 2 hours, one in 30
/// minutes for a day, and then one in 6 hours. A durable sandbox has the default timeline, and an
/// ephemeral one has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Timeline {
    /// How often its memory and disk are saved.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Span>")]
    pub every: Option<Duration>,
    /// How often its disk alone is saved.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Span>")]
    pub disk_every: Option<Duration>,
    /// How far back they reach.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Span")]
    pub reach: Duration,
}

/// Memory each minute, the disk every 20 seconds, and a week back.
impl Default for Timeline {
    fn default() -> Self {
        Self {
            every: Some(Duration::from_secs(60)),
            disk_every: Some(Duration::from_secs(20)),
            reach: Duration::from_secs(7 * 86_400),
        }
    }
}

impl Timeline {
    /// No automatic checkpoints.
    pub fn off() -> Self {
        Self::default().every(None).disk_every(None)
    }

    /// How often memory and disk are saved: at most once a second, or with `None` never.
    #[must_use]
    pub fn every(self, interval: impl Into<Option<Duration>>) -> Self {
        Self { every: interval.into(), ..self }
    }

    /// How often the disk alone is saved: at most once a second, or with `None` never.
    #[must_use]
    pub fn disk_every(self, interval: impl Into<Option<Duration>>) -> Self {
        Self { disk_every: interval.into(), ..self }
    }

    /// How far back they reach.
    #[must_use]
    pub fn reach(self, reach: Duration) -> Self {
        Self { reach, ..self }
    }
}

/// What a sandbox goes on from when its VM has died, and its disk is newer than its last checkpoint
/// with memory. The other of the two is kept as a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RecoverFrom {
    /// It boots from its disk, as any machine would. It keeps what was synced, and loses its processes.
    #[default]
    Disk,
    /// It returns to that checkpoint. It keeps the processes of then, and loses the files since.
    Memory,
}
