//! Checkpoints and forks of a guest that holds much data, beside those of an empty one of its size.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::FutureExt;

use crate::{
    Bench, TRUE,
    holder::{Holder, Load},
    lifecycle,
    table::{self, Row},
};

const LINES: u32 = 4;
const DEPTH: u32 = 5;

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    let mut loaded = first_checkpoint(bench).await?;
    later_checkpoints(bench, &mut loaded).await?;
    first_read(bench, &mut loaded).await?;
    loaded.sandbox.remove().await?;
    sharing(bench).await?;
    let loaded = Holder::start(bench, Load::Loaded).await?;
    lifecycle::restore(bench, loaded.sandbox, "Loaded: ").await.map(drop)
}

/// How long the host takes to copy `bytes` between pages that it has touched before.
fn host_copy(bytes: u64) -> Result<Row> {
    let from = vec![1_u8; bytes.try_into()?];
    let mut to = from.clone();
    let mut row = Row::default();
    for _ in 0..5 {
        let start = Instant::now();
        black_box(&mut to).copy_from_slice(black_box(&from));
        row.add(TRUE, start.elapsed());
    }
    Ok(row)
}

/// Returns the last of its guests.
async fn first_checkpoint(bench: &Bench) -> Result<Holder> {
    let copy = host_copy(bench.held.as_bytes())?;
    let [mut pause, mut silence, mut total]: [Row; 3] = Default::default();
    let mut samples_left = bench.samples.div_ceil(10);
    let holder = loop {
        let mut holder = Holder::start(bench, Load::Loaded).await?;
        let sandbox = holder.sandbox.clone();
        let start = Instant::now();
        let mut saving = tokio::spawn(async move { sandbox.checkpoint().await });
        let mut longest = Duration::ZERO;
        let checkpoint = loop {
            longest = longest.max(holder.ping().await?);
            if let Some(saved) = (&mut saving).now_or_never() {
                break saved??;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        };
        total.add(TRUE, start.elapsed());
        pause.add(TRUE, checkpoint.pause());
        silence.add(TRUE, longest);
        bench.runtime.checkpoints().remove(checkpoint.id()).await?;
        samples_left -= 1;
        if samples_left == 0 {
            break holder;
        }
        holder.sandbox.remove().await?;
    };
    copy.print(&format!("The host copies {}", bench.held));
    pause.print_over("Loaded: first checkpoint: the pause", &copy, "that copy");
    silence.print_over("Loaded: first checkpoint: the slowest answer", &copy, "that copy");
    total.print("Loaded: first checkpoint: until it is on disk");
    Ok(holder)
}

async fn later_checkpoints(bench: &Bench, loaded: &mut Holder) -> Result<()> {
    let mut empty = Holder::start(bench, Load::Empty).await?;
    let checkpoint = async |holder: &Holder| {
        let start = Instant::now();
        let checkpoint = holder.sandbox.checkpoint().await?;
        let total = start.elapsed();
        bench.runtime.checkpoints().remove(checkpoint.id()).await?;
        anyhow::Ok((checkpoint.pause(), total))
    };
    let mut guests = [&mut empty, loaded];
    for holder in &mut guests {
        holder.read().await?;
        checkpoint(holder).await?;
    }
    let [mut idle_pause, mut idle_total, mut written_pause]: [[Row; 2]; 3] = Default::default();
    for _ in 0..bench.samples {
        for (at, holder) in guests.iter().enumerate() {
            let (pause, total) = checkpoint(holder).await?;
            idle_pause[at].add(TRUE, pause);
            idle_total[at].add(TRUE, total);
        }
    }
    for turn in 0..bench.samples {
        for (at, holder) in guests.iter_mut().enumerate() {
            holder.write(turn).await?;
            written_pause[at].add(TRUE, checkpoint(holder).await?.0);
        }
    }
    let written = format!("checkpoint after {} KiB: the pause", bench.written().as_bytes() >> 10);
    for (name, [empty, loaded]) in [
        ("idle checkpoint: the pause", idle_pause),
        ("idle checkpoint: until it is on disk", idle_total),
        (&written, written_pause),
    ] {
        empty.print(&format!("Empty: {name}"));
        loaded.print_over(&format!("Loaded: {name}"), &empty, "empty");
    }
    Ok(empty.sandbox.remove().await?)
}

/// Each fork is taken at another instant, writes to a part of its own, and reads all the data.
async fn sharing(bench: &Bench) -> Result<()> {
    let mut all = vec![Holder::start(bench, Load::Loaded).await?];
    for line in 0..LINES {
        for depth in 0..DEPTH {
            let mut fork = all[if depth == 0 { 0 } else { all.len() - 1 }].fork().await?;
            fork.write(line * DEPTH + depth).await?;
            fork.read().await?;
            all.push(fork);
        }
    }
    all[0].read().await?;
    let mut memory = 0;
    for holder in &all {
        memory += holder.sandbox.usage().await?.memory.as_mib();
    }
    let name = format!("Loaded: {} forks and their original: MiB", LINES * DEPTH);
    table::value(&name, memory as f64);
    for holder in all {
        holder.sandbox.remove().await?;
    }
    Ok(())
}

async fn first_read(bench: &Bench, loaded: &mut Holder) -> Result<()> {
    let [mut forked, mut cached, mut woken]: [Row; 3] = Default::default();
    for turn in 0..bench.samples.div_ceil(5) {
        loaded.write(turn).await?;
        let checkpoint = loaded.sandbox.checkpoint().await?;
        // The second finds all that it reads in the page cache.
        let mut forks = Vec::new();
        for row in [&mut forked, &mut cached] {
            let mut fork = loaded.copy_in(bench.runtime.sandboxes().create(&checkpoint).await?);
            row.add(TRUE, fork.read().await?);
            forks.push(fork);
        }
        for fork in forks {
            fork.sandbox.remove().await?;
        }
        bench.runtime.checkpoints().remove(checkpoint.id()).await?;
        loaded.sandbox.suspend().await?;
        loaded.sandbox.resume().await?;
        woken.add(TRUE, loaded.read().await?);
    }
    cached.print("Loaded: first read, after another fork's");
    forked.print_over("Loaded: first read in a fork", &cached, "that");
    woken.print_over("Loaded: first read after a wake", &cached, "that");
    Ok(())
}
