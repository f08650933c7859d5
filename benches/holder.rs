//! A Python process that holds data in its memory, and reads or writes that when it is told to.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use space_sandbox::{ProcessId, Sandbox, Size, Stdio};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Bench;

/// It answers its start, and each line, with one byte.
const PROGRAM: &str = "
import os, sys
PAGE = 4096
held, written = map(int, sys.argv[1:])
data = bytearray(b'x') * held
os.write(1, b'.')
for line in sys.stdin:
    verb, turn = line.split()
    if verb == 'read':
        assert 0 not in data[::PAGE]
    elif verb == 'write':
        start = int(turn) % (held // written) * written
        data[start : start + written : PAGE] = bytes([int(turn) % 100 + 1]) * (written // PAGE)
    os.write(1, b'.')
";

/// How much a guest holds. Either kind has twice the memory that a loaded one holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Load {
    /// No more than one write covers.
    Empty,
    Loaded,
}

impl Bench {
    /// What a guest writes between two checkpoints: 10 MiB for each GiB that a loaded one holds.
    pub(crate) fn written(&self) -> Size {
        Size::bytes((self.held.as_bytes() * 10 / 1024).next_multiple_of(4096))
    }

    /// A sandbox with twice the memory that a loaded one holds.
    pub(crate) async fn create_large(&self) -> Result<Sandbox> {
        let memory = Size::bytes(2 * self.held.as_bytes());
        Ok(self.runtime.sandboxes().create(&self.template).memory(memory).await?)
    }
}

pub(crate) struct Holder {
    pub(crate) sandbox: Sandbox,
    process: ProcessId,
    /// How many answers it has given.
    answers: u64,
}

impl Holder {
    pub(crate) async fn start(bench: &Bench, load: Load) -> Result<Self> {
        let sandbox = bench.create_large().await?;
        let held = if load == Load::Loaded { bench.held } else { bench.written() };
        let sizes = [held, bench.written()].map(|size| size.as_bytes().to_string());
        let mut python = sandbox.command("python3");
        python.args(["-c", PROGRAM]).args(sizes).stdin(Stdio::piped()).detached(true);
        let mut child = python.spawn().await?;
        child.stdout.as_mut().context("no output")?.read_u8().await?;
        Ok(Self { process: child.id(), sandbox, answers: 1 })
    }

    pub(crate) async fn fork(&self) -> Result<Self> {
        Ok(self.copy_in(self.sandbox.fork().await?))
    }

    /// The same process in a sandbox that started from this one's present state.
    pub(crate) fn copy_in(&self, sandbox: Sandbox) -> Self {
        Self { sandbox, ..*self }
    }

    /// Reads each page.
    pub(crate) async fn read(&mut self) -> Result<Duration> {
        self.ask("read 0").await
    }

    /// Writes to each page of a part that depends on `turn`.
    pub(crate) async fn write(&mut self, turn: u32) -> Result<Duration> {
        self.ask(&format!("write {turn}")).await
    }

    /// Only answers.
    pub(crate) async fn ping(&mut self) -> Result<Duration> {
        self.ask("ping 0").await
    }

    async fn ask(&mut self, line: &str) -> Result<Duration> {
        let start = Instant::now();
        let mut child = self.sandbox.attach(self.process).await?;
        let output = child.stdout.as_mut().context("no output")?;
        output.seek(self.answers);
        child.stdin.as_mut().context("no input")?.write_all(format!("{line}\n").as_bytes()).await?;
        ensure!(output.read_u8().await? == b'.');
        self.answers += 1;
        Ok(start.elapsed())
    }
}
