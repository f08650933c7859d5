use std::{fs, io, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Result, Size, blocking, schema::Span};

/// Linux counts processor time for programs in these ticks.
const TICK: Duration = Duration::from_millis(10);

/// What a sandbox costs the host. The host measures it, so a guest cannot falsify it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Usage {
    /// Processor time since its VM started, its VMM's included.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Span")]
    pub cpu: Duration,
    /// Memory, its VMM's included. A page that it shares with its forks counts in equal parts.
    pub memory: Size,
    /// The part of its disk that has been written, even if a checkpoint shares that.
    pub disk: Size,
}

impl Usage {
    pub(crate) async fn measure(vmm: Option<u32>, disk: u64) -> Result<Self> {
        let disk = Size::bytes(disk);
        let Some(pid) = vmm else {
            return Ok(Self { cpu: Duration::ZERO, memory: Size::bytes(0), disk });
        };
        let measure = move || {
            let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}"));
            let (stat, memory) = (read("stat")?, read("smaps_rollup")?);
            // After the name come the state and ten fields, then user and system time.
            let times =
                stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
            let ticks =
                times.filter_map(|ticks| ticks.parse::<u32>().ok()).fold(0, u32::saturating_add);
            let kib = memory.lines().find_map(|line| {
                line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok()
            });
            let kib: u64 = kib.ok_or(io::ErrorKind::InvalidData)?;
            io::Result::Ok(Usage { cpu: TICK * ticks, memory: Size::bytes(kib << 10), disk })
        };
        Ok(blocking(measure).await?)
    }
}
