//! What a template runs by itself: at a cold boot, and after a restore.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use space_api::guest::{ExitStatus, Stdio, Target};
use space_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

const READY_TIMEOUT: Duration = Duration::from_secs(300);
const READY_INTERVAL: Duration = Duration::from_millis(100);
/// How much of a failed command's output its error has.
pub(crate) const TAIL: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Startup {
    pub(crate) start: Option<Vec<String>>,
    pub(crate) ready: Option<Vec<String>>,
    #[serde(with = "humantime_serde")]
    pub(crate) ready_timeout: Option<Duration>,
    pub(crate) after_restore: Option<Vec<String>>,
}

impl Startup {
    /// Runs the after-restore hook, if there is one.
    pub(crate) async fn run_after_restore(&self, guest: &Target, limit: Duration) -> Result<()> {
        let Some(hook) = &self.after_restore else { return Ok(()) };
        let output = guest.command_of(hook).timeout(limit).output().await?;
        match output.status.success() {
            true => Ok(()),
            false => Err(command_failed(
                "the after-restore hook",
                output.status,
                &[output.stdout, output.stderr].concat(),
            )),
        }
    }

    /// Runs the start command, and waits until it is ready.
    pub(crate) async fn start(&self, guest: &Target) -> Result<()> {
        let mut child = match &self.start {
            Some(argv) => {
                Some(guest.command_of(argv).stdin(Stdio::piped()).detached(true).spawn().await?)
            }
            None => None,
        };
        let Some(ready) = &self.ready else { return Ok(()) };
        let limit = self.ready_timeout.unwrap_or(READY_TIMEOUT);
        let began = Instant::now();
        let mut last = None;
        loop {
            let check = guest
                .command_of(ready)
                .timeout(limit.saturating_sub(began.elapsed()))
                .output()
                .await?;
            if check.status.success() {
                return Ok(());
            }
            // A start command that exits with 0 is no failure: it may have left a daemon running.
            let status = child.as_mut().map_or(Ok(None), |child| child.try_wait())?;
            if let Some(failed) = child.take_if(|_| status.is_some_and(|status| !status.success()))
            {
                let output = failed.wait_with_output().await?;
                return Err(command_failed(
                    "the start command",
                    output.status,
                    &[output.stdout, output.stderr].concat(),
                ));
            }
            // If the deadline killed this check, report the previous one, whose output is more useful.
            let check = last.take().filter(|_| check.status.timed_out()).unwrap_or(check);
            if began.elapsed() >= limit {
                let cause = command_failed(
                    "the readiness check",
                    check.status,
                    &[check.stdout, check.stderr].concat(),
                );
                return Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("it was not ready in {limit:?}"),
                )
                .caused_by(cause));
            }
            last = Some(check);
            sleep(READY_INTERVAL).await;
        }
    }
}

/// The error for a command that had to succeed, with the end of its output.
pub(crate) fn command_failed(what: &str, status: ExitStatus, output: &[u8]) -> Error {
    let mut tail =
        String::from_utf8_lossy(&output[output.len().saturating_sub(TAIL)..]).into_owned();
    tail.retain(|c| c == '\n' || !c.is_control());
    Error::new(ErrorKind::CommandFailed, format!("{what} failed ({status})\n{tail}").trim_end())
}
