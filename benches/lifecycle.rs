//! Create, command, checkpoint, fork and rewind, each up to the result of `true`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use space_sandbox::Sandbox;

use crate::{
    Bench,
    samples::{heading, row},
};

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    let create = async || Ok(bench.runtime.sandboxes().create(&bench.template).await?);
    let sandbox = create().await?;
    first_result(&sandbox).await?;
    heading();
    row("Create", repeat(bench, &sandbox, create).await?);
    row("Command, warm", repeat(bench, &sandbox, async || Ok(sandbox.clone())).await?);

    let before = bench.disk_used()?;
    let (mut pauses, mut totals) = (Vec::new(), Vec::new());
    let checkpoint = async || {
        let start = Instant::now();
        pauses.push(sandbox.checkpoint().await?.pause());
        totals.push(start.elapsed());
        Ok(sandbox.clone())
    };
    let answered = repeat(bench, &sandbox, checkpoint).await?;
    let added = bench.disk_used()?.saturating_sub(before) / u64::from(bench.samples);
    row("Checkpoint, idle: the pause", pauses);
    row("Checkpoint, idle: until it is on disk", totals);
    row("Checkpoint, idle", answered);

    row("Fork", repeat(bench, &sandbox, async || Ok(sandbox.fork().await?)).await?);
    let saved = sandbox.checkpoint().await?;
    let rewind = async || Ok(sandbox.rewind(&saved).await.map(|_| sandbox.clone())?);
    row("Rewind", repeat(bench, &sandbox, rewind).await?);
    let rewind = async || Ok(sandbox.rewind(&saved).discard().await.map(|_| sandbox.clone())?);
    row("Rewind, discarding the present", repeat(bench, &sandbox, rewind).await?);
    let mut wakes = Vec::new();
    for _ in 0..bench.samples {
        sandbox.suspend().await?;
        let start = Instant::now();
        first_result(&sandbox).await?;
        wakes.push(start.elapsed());
    }
    row("Wake from suspension", wakes);
    println!("\nAn idle checkpoint adds {} KiB of disk.", added >> 10);
    Ok(sandbox.remove().await?)
}

/// Times `operation` and a command in the sandbox that it gives, which goes unless it is `kept`.
async fn repeat(
    bench: &Bench,
    kept: &Sandbox,
    mut operation: impl AsyncFnMut() -> Result<Sandbox>,
) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for _ in 0..bench.samples {
        let start = Instant::now();
        let sandbox = operation().await?;
        first_result(&sandbox).await?;
        times.push(start.elapsed());
        if sandbox.id() != kept.id() {
            sandbox.remove().await?;
        }
    }
    Ok(times)
}

async fn first_result(sandbox: &Sandbox) -> Result<()> {
    ensure!(sandbox.command("true").output().await?.status.success());
    Ok(())
}
