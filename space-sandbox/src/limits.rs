//! What can be chosen for a sandbox's long life, and for a namespace.

use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Result, Size, schema::Span};

/// `None` is never. A century is as good as that, and much more cannot be written as a date.
pub(crate) fn from_now(span: Duration) -> Option<SystemTime> {
    (span.as_secs() < 100 * 365 * 86_400).then(|| SystemTime::now() + span)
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
    /// [keep-awake](crate::Command::keep_awake) process runs, it waits for a server, or its processes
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
/// minutes for a day, and then one in 6 hours. A durable sandbox on a storage with reflinks has the
/// default timeline, and any other has none.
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

    pub(crate) fn is_off(&self) -> bool {
        self.every.or(self.disk_every).is_none()
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self
            .every
            .into_iter()
            .chain(self.disk_every)
            .any(|interval| interval < Duration::from_secs(1))
        {
            true => {
                Err(Error::new(ErrorKind::InvalidInput, "a timeline saves at most once a second"))
            }
            false => Ok(()),
        }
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

/// Gives a builder with a field `request.choices` its setters.
macro_rules! choice_setters {
    () => {
        /// Sets a label. There can be 128, each of up to 4096 bytes.
        pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
            self.request.choices.labels.insert(key.into(), Some(value.into()));
            self
        }

        /// Its automatic checkpoints.
        pub fn timeline(mut self, timeline: crate::Timeline) -> Self {
            self.request.choices.timeline = Some(timeline);
            self
        }

        /// What happens when it is idle.
        pub fn idle(mut self, idle: crate::Idle) -> Self {
            self.request.choices.idle = Some(idle);
            self
        }

        /// What it goes on from if its VM dies. By default that is its disk.
        pub fn recover_from(mut self, choice: crate::RecoverFrom) -> Self {
            self.request.choices.recover_from = Some(choice);
            self
        }

        /// Suspends it this long from now, once, whatever it is doing. `Duration::MAX` is never.
        pub fn suspend_in(mut self, delay: std::time::Duration) -> Self {
            self.request.choices.suspend_in = Some(delay);
            self
        }

        /// Removes it this long from now, whatever it is doing. `Duration::MAX` is for ever.
        pub fn lifetime(mut self, lifetime: std::time::Duration) -> Self {
            self.request.choices.lifetime = Some(lifetime);
            self
        }
    };
}
pub(crate) use choice_setters;
