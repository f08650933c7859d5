//! Create, command, checkpoint, fork, rewind and wake, each in turn with its floor.

use std::time::Instant;

use anyhow::{Context, Result};
use space_sandbox::backend::Shelf;

use crate::{
    Bench, TRUE,
    bare::Bare,
    result,
    table::{self, Row},
};

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    create(bench).await?;
    checkpoint(bench).await?;
    restore(bench).await
}

async fn create(bench: &Bench) -> Result<()> {
    let bare = Bare::new(bench)?;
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

async fn restore(bench: &Bench) -> Result<()> {
    let bare = Bare::new(bench)?;
    let sandbox = bench.create().await?;
    result(&sandbox, TRUE, Instant::now()).await?;
    let checkpoint = sandbox.checkpoint().await?;
    let volumes = bench.storage.list(Shelf::Checkpoints).await?;
    let saved = volumes.iter().find(|it| it.key().starts_with(&checkpoint.id().to_string()));
    let saved = bench.storage.path(saved.context("the checkpoint is gone")?);
    // This also warms the page cache.
    bare.restore(&saved, crate::PYTHON).await?.0.end().await;

    let [mut floor, mut with_save, mut cold, mut cold_with_save]: [Row; 4] = Default::default();
    let [mut fork, mut rewind, mut discard, mut wake]: [Row; 4] = Default::default();
    for argv in bench.commands() {
        let (vm, time) = bare.restore(&saved, argv).await?;
        floor.add(argv, time);
        vm.end().await;
        let (vm, _) = bare.restore(&saved, TRUE).await?;
        let (saving, restoring) = bare.fork(&vm, argv).await?;
        with_save.add(argv, saving + time);
        cold.add(argv, restoring);
        cold_with_save.add(argv, saving + restoring);
        vm.end().await;

        let start = Instant::now();
        sandbox.rewind(&checkpoint).await?;
        rewind.add(argv, result(&sandbox, argv, start).await?);
        let start = Instant::now();
        sandbox.rewind(&checkpoint).discard().await?;
        discard.add(argv, result(&sandbox, argv, start).await?);

        sandbox.rewind(&checkpoint).discard().await?;
        result(&sandbox, TRUE, start).await?;
        let start = Instant::now();
        let child = sandbox.fork().await?;
        fork.add(argv, result(&child, argv, start).await?);
        child.remove().await?;

        sandbox.suspend().await?;
        wake.add(argv, result(&sandbox, argv, Instant::now()).await?);
    }
    bench.plot.add("Fork", &fork);
    floor.print("Bare VMM: restore a checkpoint");
    discard.print_over("Rewind, discarding the present", &floor, "bare restore");
    cold.print_over("Bare VMM: restore a new, uncached checkpoint", &floor, "bare restore");
    wake.print_over("Wake from suspension", &floor, "bare restore");
    with_save.print("Bare VMM: save, and restore a checkpoint");
    rewind.print_over("Rewind, saving the present", &with_save, "bare save and restore");
    cold_with_save.print_over(
        "Bare VMM: save, and restore that",
        &with_save,
        "bare save and restore",
    );
    fork.print_over("Fork", &with_save, "bare save and restore");
    Ok(sandbox.remove().await?)
}
