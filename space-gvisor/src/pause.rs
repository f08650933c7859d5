//! Whether a sentry is paused.
//!
//! A pause does not finish while the file server waits for room on the host, which may be for hours. So each step
//! is noted, and a change that was given up goes on from there at the next one.

use space_core::Result;

use crate::{control::Call, gofer::Gofer, sentry::Sentry};

#[derive(Debug)]
pub(crate) enum PauseState {
    /// As an earlier runtime has left it.
    Unknown,
    /// A pause of our own is to outlast any that the earlier runtime has under way.
    Probing(Call),
    Running,
    Pausing(Call),
    Paused,
}

impl PauseState {
    /// Takes the steps that lead to `Paused` or to `Running`, or stops short if `gofer` is stalled.
    pub(crate) async fn reach(
        &mut self,
        paused: bool,
        sentry: &Sentry,
        gofer: &Gofer,
    ) -> Result<()> {
        loop {
            if let Self::Probing(call) | Self::Pausing(call) = self
                && gofer.unless_stalled(sentry.answer(call)).await?.is_none()
            {
                return Ok(());
            }
            *self = match self {
                Self::Unknown => Self::Probing(sentry.begin_pause().await?),
                Self::Probing(_) => {
                    sentry.resume().await?;
                    if sentry.is_paused().await? { Self::Paused } else { Self::Running }
                }
                Self::Running if paused => Self::Pausing(sentry.begin_pause().await?),
                Self::Pausing(_) => Self::Paused,
                Self::Paused if !paused => sentry.resume().await.map(|()| Self::Running)?,
                Self::Running | Self::Paused => return Ok(()),
            }
        }
    }
}
