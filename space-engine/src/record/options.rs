//! What an owner chooses for a sandbox, and can change later.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use space_api::{
    requests::OptionChanges,
    types::{Idle, RecoverFrom, Timeline, from_now},
};
use space_core::{Error, ErrorKind, Result};

const MAX_LABELS: usize = 128;
const MAX_LABEL: usize = 4096;

/// The choices that a fork inherits, and that move with a sandbox to another home.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub(crate) labels: BTreeMap<String, String>,
    /// `None` is the host's default.
    pub(crate) timeline: Option<Timeline>,
    /// What happens when it is idle.
    pub idle: Idle,
    /// What it goes on from if its VM dies.
    #[serde(default)]
    pub recover_from: RecoverFrom,
}

/// When a sandbox is removed or suspended, whatever it is doing. A fork does not inherit these.
#[derive(Default)]
pub(crate) struct Deadlines {
    pub(crate) expires: Option<SystemTime>,
    pub(crate) suspends: Option<SystemTime>,
}

pub(crate) fn is_off(timeline: Timeline) -> bool {
    timeline.every.or(timeline.disk_every).is_none()
}

impl Options {
    /// Makes `changes` to these options and to the `deadlines`, or says what is wrong with them.
    pub(crate) fn apply(
        &mut self,
        changes: &OptionChanges,
        deadlines: &mut Deadlines,
    ) -> Result<()> {
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidInput, message));
        for (key, value) in &changes.labels {
            match value {
                Some(value) if key.is_empty() || key.len() + value.len() > MAX_LABEL => {
                    return invalid(format!(
                        "a label needs a key, and has at most {MAX_LABEL} bytes"
                    ));
                }
                Some(value) => self.labels.insert(key.clone(), value.clone()),
                None => self.labels.remove(key),
            };
        }
        if self.labels.len() > MAX_LABELS {
            return invalid(format!("a sandbox has at most {MAX_LABELS} labels"));
        }
        self.timeline = changes.timeline.or(self.timeline);
        self.idle = changes.idle.unwrap_or(self.idle);
        self.recover_from = changes.recover_from.unwrap_or(self.recover_from);
        let intervals = self.timeline.iter().flat_map(|it| [it.every, it.disk_every]);
        if intervals.flatten().any(|interval| interval < Duration::from_secs(1)) {
            return invalid("a timeline saves at most once a second".into());
        }
        deadlines.expires = changes.lifetime.map_or(deadlines.expires, from_now);
        deadlines.suspends = changes.suspend_in.map_or(deadlines.suspends, from_now);
        Ok(())
    }
}
