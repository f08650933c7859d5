//! The pause of a checkpoint with 10 MB dirty, in a small guest and in a large one.

use anyhow::{Context, Result};
use space_sandbox::{Size, Stdio};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Bench, TRUE, table::Row};

const DIRTY: &str = "
import sys
memory = bytearray(10_000_000)
for turn, _ in enumerate(sys.stdin):
    memory[::4096] = bytes([turn % 255 + 1]) * len(memory[::4096])
    print(flush=True)
";

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    let mut guests = Vec::new();
    for memory in [Size::mib(512), Size::gib(4)] {
        let sandbox = bench.runtime.sandboxes().create(&bench.template).memory(memory).await?;
        let mut python = sandbox.command("python3");
        let child = python.args(["-c", DIRTY]).stdin(Stdio::piped()).spawn().await?;
        guests.push((sandbox, child, Row::default()));
    }
    for _ in 0..bench.samples {
        for (sandbox, child, row) in &mut guests {
            child.stdin.as_mut().context("no input")?.write_all(b"\n").await?;
            child.stdout.as_mut().context("no output")?.read_u8().await?;
            let checkpoint = sandbox.checkpoint().await?;
            row.add(TRUE, checkpoint.pause());
            bench.runtime.checkpoints().remove(checkpoint.id()).await?;
        }
    }
    let small = &guests[0].2;
    let large = &guests[1].2;
    small.print("Pause with 10 MB dirty, of 512 MiB");
    large.print_over("Pause with 10 MB dirty, of 4 GiB", small, "that of 512 MiB");
    for (sandbox, ..) in guests {
        sandbox.remove().await?;
    }
    Ok(())
}
