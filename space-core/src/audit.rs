//! The entries of an audit log.

use std::{fmt, time::SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Attempt, schema::Time};

/// One entry of an audit log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Decision {
    /// When it was made.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Time")]
    pub time: SystemTime,
    /// What the sandbox tried.
    #[serde(flatten)]
    pub attempt: Attempt,
    /// What came of that.
    pub outcome: Outcome,
    /// The rule, or whatever else decided it, in words.
    pub reason: String,
    /// The names of the secrets that went with it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
}

/// What came of an [`Attempt`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// A rule allowed it.
    Allowed,
    /// A rule held it, and it was approved.
    Approved,
    /// It did not go out.
    Refused,
    /// It was under way when its permission was withdrawn.
    Cut,
    /// It was permitted, and the server or a secret could not be had.
    Failed,
    /// One that a newer server has.
    #[doc(hidden)]
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A [`Decision`] that is made now, on a request with no secret.
pub fn decision(attempt: Attempt, outcome: Outcome, reason: String) -> Decision {
    Decision { time: SystemTime::now(), attempt, outcome, reason, secrets: Vec::new() }
}
