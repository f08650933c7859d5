//! The time of day, as a test can simulate it.

use std::time::{Duration, Instant, SystemTime};

/// The system's time. If a test has paused Tokio's clock and advanced it, this is as far ahead.
pub fn now() -> SystemTime {
    let simulated = tokio::time::Instant::now().into_std();
    SystemTime::now() + simulated.saturating_duration_since(Instant::now())
}

/// How long ago `time` was, or zero if it is still to come.
pub fn since(time: SystemTime) -> Duration {
    now().duration_since(time).unwrap_or_default()
}
