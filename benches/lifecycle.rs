//! Create, command, checkpoint, fork, rewind and wake, each in turn with its floor.

use std::time::Instant;

use anyhow::{Context, Result};
use space_sandbox::{Sandbox, backend::Shelf};

use crate::{
    Bench, TRUE,
    bare::Bare,
    result,
    table::{self, Row},
};

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    create(bench).await?;
    checkpoint(bench).await?;
    bench.plot.add("Fork", &restore(bench, bench.create().await?, "").await?);
    Ok(())
}

async fn create(bench: &Bench) -> Result<()> {
    let bare = Bare::new(bench).await?;
    let size = bench.template.resources().memory().as_bytes();
    let volumes = bench.storage.list(Shelf::Templates).await?;
    let booted = volumes.iter().map(|volume| bench.storage.path(volume));
    let mut booted =
        booted.filter(|it| it.join("memory").metadata().is_ok_and(|it| it.len() == size));
    let booted = booted.next().context("the template is not booted")?;
    let [mut floor, mut create, mut command] = Default::default();
    for argv in bench.commands() {
        let (vm, time) = bare.restore(&booted, argv).await?;
        Row::add(&mut floor, argv, time);
        vm.end().await;

        let start = Instant::now();
        let sandbox = bench.create().await?;
        Row::add(&mut create, argv, result(&sandbox, argv, start).await?);
        result(&sandbox, argv, start).await?;
        Row::add(&mut command, argv, result(&sandbox, argv, Instant::now()).await?);
        sandbox.remove().await?;
    }
    bench.plot.add("Bare VMM", &floor);
    bench.plot.add("Create, with no pool", &create);
    floor.print("Bare VMM: restore the template");
    create.print_over("Create, with no pool", &floor, "bare restore");
    command.print("Command, warm");
    Ok(())
}

async fn checkpoint(bench: &Bench) -> Result<()> {
    let sandbox = bench.create().await?;
    result(&sandbox, TRUE, Instant::now()).await?;
    let before = bench.storage.used().await?.as_bytes();
    let [mut pause, mut stored, mut answered]: [Row; 3] = Default::default();
    for _ in 0..bench.samples {
        let start = Instant::now();
        pause.add(TRUE, sandbox.checkpoint().await?.pause());
        stored.add(TRUE, start.elapsed());
        answered.add(TRUE, result(&sandbox, TRUE, start).await?);
    }
    let added =
        bench.storage.used().await?.as_bytes().saturating_sub(before) / u64::from(bench.samples);
    answered.print("Checkpoint, idle");
    pause.print("Checkpoint, idle: the pause");
    stored.print("Checkpoint, idle: until it is on disk");
    table::value("Checkpoint, idle: KiB of disk", (added >> 10) as f64);
    Ok(sandbox.remove().await?)
}

/// Rewinds, forks and wakes `sandbox`, and removes it. Each row begins with `prefix`. Returns the forks'.
pub(crate) async fn restore(bench: &Bench, sandbox: Sandbox, prefix: &str) -> Result<Row> {
    result(&sandbox, TRUE, Instant::now()).await?;
    let checkpoint = sandbox.checkpoint().await?;
    let bare = Bare::new(bench).await?.sized_as(&checkpoint);
    let saved = bare.flatten(&checkpoint).await?;

    let [mut floor, mut with_save, mut end, mut snapshot, mut pause]: [Row; 5] = Default::default();
    let [mut fork, mut rewind, mut discard, mut wake]: [Row; 4] = Default::default();
    for argv in bench.commands() {
        let (vm, time) = bare.restore(&saved.path(), argv).await?;
        floor.add(argv, time);
        end.add(argv, vm.end().await);
        let (vm, _) = bare.restore(&saved.path(), argv).await?;
        snapshot.add(argv, bare.pause_for_snapshot(&vm).await?);
        vm.end().await;
        let (vm, _) = bare.restore(&saved.path(), TRUE).await?;
        let (copy, saving) = bare.save(&vm).await?;
        with_save.add(argv, saving + time);
        copy.discard().await;
        vm.end().await;

        let start = Instant::now();
        sandbox.rewind(&checkpoint).await?;
        rewind.add(argv, result(&sandbox, argv, start).await?);
        let start = Instant::now();
        sandbox.rewind(&checkpoint).discard().await?;
        discard.add(argv, result(&sandbox, argv, start).await?);
        let next = sandbox.checkpoint().await?;
        pause.add(argv, next.pause());

        sandbox.rewind(&checkpoint).discard().await?;
        bench.runtime.checkpoints().remove(next.id()).await?;
        result(&sandbox, TRUE, start).await?;
        let start = Instant::now();
        let child = sandbox.fork().await?;
        fork.add(argv, result(&child, argv, start).await?);
        child.remove().await?;

        sandbox.suspend().await?;
        wake.add(argv, result(&sandbox, argv, Instant::now()).await?);
    }
    let name = |row: &str| match prefix {
        "" => row.to_owned(),
        _ => format!("{prefix}{}{}", row[..1].to_lowercase(), &row[1..]),
    };
    floor.print(&name("Bare VMM: restore a checkpoint"));
    end.print(&name("Bare VMM: end its process"));
    discard.print_over(&name("Rewind, discarding the present"), &floor, "bare restore");
    wake.print_over(&name("Wake from suspension"), &floor, "bare restore");
    with_save.print(&name("Bare VMM: save, and restore a checkpoint"));
    rewind.print_over(&name("Rewind, saving the present"), &with_save, "bare save and restore");
    fork.print_over(&name("Fork"), &with_save, "bare save and restore");
    snapshot.print(&name("Bare VMM: the pause of a diff snapshot"));
    pause.print_over(&name("Checkpoint after a command: the pause"), &snapshot, "that");
    saved.discard().await;
    sandbox.remove().await?;
    bench.runtime.checkpoints().remove(checkpoint.id()).await?;
    Ok(fork)
}
