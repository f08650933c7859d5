//! What E2B knows of a sandbox and the runtime does not. It is kept in a label, so forks have it too.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use space_sandbox::{Result, Sandbox, SandboxInfo, State};

pub(super) const LABEL: &str = "space.e2b";
pub(super) const TIMEOUT: u64 = 300;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct E2bState {
    pub(super) template: String,
    /// In seconds, for when it is resumed by traffic.
    pub(super) timeout: u64,
    pub(super) auto_pause: bool,
    pub(super) auto_resume: bool,
    /// Whether a client paused it. A sandbox suspended by a server shutdown still counts as running.
    pub(super) paused: bool,
    /// Its working directory, if commands run as E2B's default account.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) home: Option<String>,
    /// Whether its ports need no token, on a server that permits that.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) public: bool,
}

impl E2bState {
    /// `None` if E2B did not make it.
    pub(super) fn of(info: &SandboxInfo) -> Option<Self> {
        serde_json::from_str(info.labels.get(LABEL)?).ok()
    }

    pub(super) fn text(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub(super) fn is_paused(&self, info: &SandboxInfo) -> bool {
        self.paused && info.state != State::Running
            || info.suspends.is_some_and(|time| time <= SystemTime::now())
    }

    /// Its lifetime, and the time until it is suspended.
    pub(super) fn ends(&self, seconds: u64) -> (Duration, Duration) {
        let timeout = Duration::from_secs(seconds);
        if self.auto_pause { (Duration::MAX, timeout) } else { (timeout, Duration::MAX) }
    }

    /// Saves this state in the sandbox's label, and restarts the timeout.
    pub(super) async fn store(&self, sandbox: &Sandbox, seconds: u64) -> Result<()> {
        let (lifetime, suspension) = self.ends(seconds);
        sandbox.update().label(LABEL, self.text()).lifetime(lifetime).suspend_in(suspension).await
    }

    /// One that cannot be woken stays paused, and so is not removed by its timeout.
    pub(super) async fn resume(self, sandbox: &Sandbox, seconds: u64) -> Result<()> {
        sandbox.resume().await?;
        Self { paused: false, ..self }.store(sandbox, seconds).await
    }

    /// Resumes for incoming traffic. The timeout then pauses it again, regardless of `auto_pause`.
    pub(super) async fn wake_for_traffic(self, sandbox: &Sandbox) -> Result<()> {
        sandbox.resume().await?;
        let timeout = Duration::from_secs(self.timeout.max(TIMEOUT));
        sandbox
            .update()
            .label(LABEL, Self { paused: false, ..self }.text())
            .suspend_in(timeout)
            .await
    }
}
