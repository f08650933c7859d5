//! Measures what a VM costs the host.

use std::{fs, io, path::Path, time::Duration};

use space_api::types::{Usage, UsageFields};
use space_core::{MachineUsage, Result, Size, blocking};
use space_store::LayeredDisk;

use super::{DISK, Instance};

/// Linux counts processor time for programs in these ticks.
const TICK: Duration = Duration::from_millis(10);
const NOTHING: Size = Size::bytes(0);

impl Instance {
    pub(crate) async fn usage(&self) -> Result<Usage> {
        let mut measured = None;
        if self.end_reason().is_none() {
            measured = self.machine.usage().await?;
            if let Some(pid) = self.machine.pid().filter(|_| measured.is_none()) {
                let mut process = blocking(move || measure_process(pid)).await?;
                process.cpu += self.machine.earlier_cpu();
                measured = Some(process);
            }
        }
        let (cpu, memory) = measured.map_or((Duration::ZERO, NOTHING), |it| (it.cpu, it.memory));
        Ok(UsageFields { cpu, memory, disk: self.disk.used()? }.build())
    }
}

/// The usage of a sandbox that has no VM, and is saved in `directory`.
pub(crate) fn saved_usage(directory: &Path) -> Result<Usage> {
    let disk = LayeredDisk::open(&directory.join(DISK))?.used()?;
    Ok(UsageFields { cpu: Duration::ZERO, memory: NOTHING, disk }.build())
}

fn measure_process(pid: u32) -> io::Result<MachineUsage> {
    let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}"));
    let stat = read("stat")?;
    // After the name come the state and ten fields, then user and system time.
    let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
    let ticks = times.filter_map(|ticks| ticks.parse::<u32>().ok()).fold(0, u32::saturating_add);
    let proportional =
        |line: &str| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok();
    let kib: u64 =
        read("smaps_rollup")?.lines().find_map(proportional).ok_or(io::ErrorKind::InvalidData)?;
    Ok(MachineUsage::new(TICK * ticks, Size::bytes(kib << 10)))
}
