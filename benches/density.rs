//! What idle forks of a sandbox with a live Python process cost the host.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use space_sandbox::Stdio;
use tokio::io::AsyncReadExt;

use crate::{Bench, TRUE, result, table};

/// Long enough for a guest's own housekeeping to have touched what it touches.
const IDLE: Duration = Duration::from_secs(30);

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    let sandbox = bench.create().await?;
    let count = bench.samples;
    let mut python = sandbox.command("python3");
    python.args(["-c", "print(flush=True); input()"]).stdin(Stdio::piped());
    let mut python = python.spawn().await?;
    python.stdout.as_mut().context("no output")?.read_u8().await?;

    let before = bench.disk_used()?;
    let start = Instant::now();
    let forks = sandbox.fork().many(count.try_into()?).await?;
    let forks = forks.into_iter().collect::<Result<Vec<_>, _>>()?;
    let forking = start.elapsed() / count;
    for fork in &forks {
        result(fork, TRUE, start).await?;
    }
    tokio::time::sleep(IDLE).await;
    let mut memory = 0;
    let disk = bench.disk_used()?.saturating_sub(before);
    for fork in &forks {
        memory += fork.usage().await?.memory.as_bytes();
    }
    let each = |bytes: u64| bytes as f64 / f64::from(count) / f64::from(1 << 20);
    table::value(&format!("{count} forks at once: each"), forking.as_secs_f64() * 1000.0);
    table::value(&format!("{count} idle forks: MiB of memory each"), each(memory));
    table::value(&format!("{count} idle forks: MiB of disk each"), each(disk));
    for sandbox in forks.iter().chain([&sandbox]) {
        sandbox.remove().await?;
    }
    Ok(())
}
