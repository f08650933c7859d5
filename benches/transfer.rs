//! Moves a large file into a sandbox and out again, against the raw transport.

use std::{
    fs,
    io::{Read, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use space_sandbox::Size;
use tokio::io::{AsyncWriteExt, BufReader, copy_buf, sink};

use crate::{Bench, profile::Profile, raw};

const BLOCK: usize = 1 << 20;

pub(crate) async fn run(bench: &Bench, size: Size) -> Result<()> {
    let bytes = size.as_mib() << 20;
    let from = bench.home.join("from");
    let back = bench.home.join("back");
    let mut block = vec![0; BLOCK];
    let mut file = fs::File::create(&from)?;
    fs::File::open("/dev/urandom")?.read_exact(&mut block)?;
    (0..size.as_mib()).try_for_each(|_| file.write_all(&block))?;
    file.sync_all()?;
    let raw = raw::measure(bench, bytes).await?;
    let sandbox = bench.runtime.sandboxes().create(&bench.template).await?;
    let files = sandbox.fs();

    let at_start = Profile::read(&sandbox).await?;
    let [inward] = raw::best_of_three(async || {
        let start = Instant::now();
        let mut null = files.create("/dev/null").await?;
        for _ in 0..size.as_mib() {
            null.write_all(&block).await?;
        }
        null.finish().await?;
        Ok([start.elapsed()])
    })
    .await?;
    let halfway = Profile::read(&sandbox).await?;
    let [outward] = raw::best_of_three(async || {
        let start = Instant::now();
        let zeros = files.open("/dev/zero").range(..bytes).await?;
        ensure!(copy_buf(&mut BufReader::with_capacity(BLOCK, zeros), &mut sink()).await? == bytes);
        Ok([start.elapsed()])
    })
    .await?;
    let device = [inward, outward];
    let at_end = Profile::read(&sandbox).await?;

    // This makes the peak start again from the present.
    fs::write("/proc/self/clear_refs", "5")?;
    let before = peak_kib()?;
    let start = Instant::now();
    files.upload(&from, "/file").await?;
    let inward = start.elapsed();
    files.download("/file", &back).await?;
    let disk = [inward, start.elapsed() - inward];
    let added = peak_kib()?.saturating_sub(before);
    ensure!(std::process::Command::new("cmp").args([&from, &back]).status()?.success());

    println!("| {:34} | {:>12} | {:>12} |", format!("MB/s for {size}"), "In", "Out");
    println!("|{:-<36}|{:->14}|{:->14}|", "", ":", ":");
    for (name, times) in [
        ("Raw transport", raw),
        ("File calls on a device", device),
        ("File calls on the guest's disk", disk),
    ] {
        let rate = |time: Duration| bytes as f64 / 1e6 / time.as_secs_f64();
        let [inward, outward] = [0, 1].map(|n| {
            format!("{:.0} ({:.0}%)", rate(times[n]), 100.0 * raw[n].div_duration_f64(times[n]))
        });
        println!("| {name:34} | {inward:>12} | {outward:>12} |");
    }
    println!("\nTo a device: {}.", halfway.since(at_start));
    println!("From a device: {}.", at_end.since(halfway));
    println!("Moving the file added {added} KiB to this process's peak memory.");
    Ok(sandbox.remove().await?)
}

fn peak_kib() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(peak.context("no peak memory")?.parse()?)
}
