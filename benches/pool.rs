//! Creations from a pool of four, at a steady rate, whether they find a member or not.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::{
    Bench, PYTHON, TRUE, result,
    table::{self, Row},
};

const SIZE: u32 = 4;

pub(crate) async fn run(bench: &Bench, interval: Duration) -> Result<()> {
    let pools = bench.runtime.pools();
    let few = bench.samples.div_ceil(5);
    let [mut whole, mut alone, mut durable, mut warmed]: [Row; 4] = Default::default();
    pools.set(&bench.template, SIZE).await?;
    (whole.plain, alone.plain) = claims(bench, 2 * bench.samples, interval, TRUE, false).await?;
    let misses = pools.list().await?.pop().context("the pool is gone")?.misses;
    (durable.plain, _) = claims(bench, few, interval, TRUE, true).await?;
    // Under emulation, Python's first start takes longer than one interval.
    (whole.python, _) = claims(bench, few, 3 * interval, PYTHON, false).await?;
    pools.set(&bench.template, SIZE).warm(PYTHON.join(" ")).await?;
    (warmed.plain, _) = claims(bench, few, 3 * interval, TRUE, false).await?;
    (warmed.python, _) = claims(bench, few, 3 * interval, PYTHON, false).await?;

    bench.plot.add("Create, from a pool", &whole);
    whole.print("Create, from a pool");
    alone.print("Create, from a pool: the claim alone");
    table::value("Create, from a pool: misses", misses as f64);
    durable.print("Create, from a pool, durable");
    warmed.print("Create, from a pool that warms Python");
    Ok(pools.remove(bench.template.name()).await?)
}

/// The times up to the result, and up to the handle. A claim is made on time, however long the one
/// before it takes.
async fn claims(
    bench: &Bench,
    count: u32,
    interval: Duration,
    argv: &[&str],
    durable: bool,
) -> Result<(Vec<Duration>, Vec<Duration>)> {
    let claim = async |number: u32| {
        tokio::time::sleep(interval * number).await;
        let start = Instant::now();
        let sandbox = bench.runtime.sandboxes().create(&bench.template).durable(durable).await?;
        let claimed = start.elapsed();
        let answered = result(&sandbox, argv, start).await?;
        sandbox.remove().await?;
        anyhow::Ok((answered, claimed))
    };
    Ok(futures::future::try_join_all((1..=count).map(claim)).await?.into_iter().unzip())
}
