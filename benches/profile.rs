//! Where a guest's processor spends its time, by its kernel's own accounting.

use std::fmt;

use anyhow::{Context, Result};
use space_sandbox::Sandbox;

use crate::shell;

/// Clock ticks, since the boot or between two readings.
#[derive(Clone, Copy)]
pub(crate) struct Profile {
    daemon: u64,
    other_programs: u64,
    kernel: u64,
    idle: u64,
}

impl Profile {
    pub(crate) async fn read(sandbox: &Sandbox) -> Result<Self> {
        // The first line has the whole machine's times, and the fourteenth field is a process's own code.
        let line = "head -n 1 /proc/stat | cut -c 4-; cut -d ' ' -f 14 /proc/1/stat";
        let text = shell(sandbox, line).await?;
        let ticks: Vec<u64> = text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        let [user, nice, system, idle, waiting, interrupts, deferred] =
            *ticks.first_chunk().context("too few times")?;
        let daemon = ticks[ticks.len() - 1];
        Ok(Self {
            daemon,
            other_programs: (user + nice).saturating_sub(daemon),
            kernel: system + interrupts + deferred,
            idle: idle + waiting,
        })
    }

    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            daemon: self.daemon.saturating_sub(earlier.daemon),
            other_programs: self.other_programs.saturating_sub(earlier.other_programs),
            kernel: self.kernel.saturating_sub(earlier.kernel),
            idle: self.idle.saturating_sub(earlier.idle),
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [self.daemon, self.other_programs, self.kernel, self.idle];
        let all = parts.iter().sum::<u64>().max(1);
        let [daemon, others, kernel, idle] = parts.map(|part| (100 * part + all / 2) / all);
        write!(f, "daemon {daemon}%, other programs {others}%, kernel {kernel}%, idle {idle}%")
    }
}
