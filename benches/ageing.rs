//! Whether checkpoints slow down as memory and disk fragment.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use space_sandbox::Stdio;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    Bench,
    samples::{heading, row},
};

const COUNT: usize = 500;
const GROUP: usize = 50;
/// For each line of input it writes 256 random pages of its memory, and 256 of a file.
const SCATTER: &str = "
import os, random, sys
PAGE, PAGES = 4096, 32768
memory = bytearray(b'x') * (PAGE * PAGES)
file = os.open('/scattered', os.O_RDWR | os.O_CREAT)
os.write(file, memory)
random.seed(1)
for line in sys.stdin:
    for _ in range(256):
        memory[random.randrange(PAGES) * PAGE] = random.randrange(256)
        os.pwrite(file, random.randbytes(PAGE), random.randrange(PAGES) * PAGE)
    os.write(1, b'.')
";

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    let sandbox = bench.runtime.sandboxes().create(&bench.template).await?;
    let mut child =
        sandbox.command("python3").args(["-c", SCATTER]).stdin(Stdio::piped()).spawn().await?;
    let (mut input, mut output) = child.stdin.take().zip(child.stdout.take()).context("pipes")?;
    let mut times = Vec::new();
    let mut pauses = Vec::new();
    let mut taken = Vec::new();
    let mut used = 0;
    // The first checkpoint has all that the program filled, and is left out.
    for _ in 0..=COUNT {
        input.write_all(b"\n").await?;
        ensure!(output.read_u8().await? == b'.');
        let start = Instant::now();
        let checkpoint = sandbox.checkpoint().await?;
        times.push(start.elapsed());
        pauses.push(checkpoint.pause());
        taken.push(checkpoint.id());
        if taken.len() == 1 {
            used = bench.disk_used()?;
        }
    }
    let groups = [("1 to 50", 1..GROUP + 1), ("451 to 500", COUNT - GROUP + 1..COUNT + 1)];
    heading();
    for (name, group) in groups.clone() {
        row(&format!("Checkpoints {name}"), times[group.clone()].to_vec());
        row(&format!("Checkpoints {name}: the pause"), pauses[group].to_vec());
    }
    let [first, last] = groups.map(|(_, group)| times[group].iter().sum::<Duration>());
    println!(
        "\nThe last fifty take {:.2} times as long as the first fifty.",
        last.div_duration_f64(first)
    );
    let added = bench.disk_used()?.saturating_sub(used) / COUNT as u64;
    println!("Each checkpoint adds {} MiB of disk.", added >> 20);
    for id in taken {
        bench.runtime.checkpoints().remove(id).await?;
    }
    Ok(sandbox.remove().await?)
}
