//! A notebook in a sandbox: a warm Python that keeps its variables, forked at a cell.
//!
//! `code_interpreter python:3.12-slim squares.csv` takes any OCI image that has Python.

use anyhow::{Context, Result, bail, ensure};
use space_sandbox::{ChildInput, ChildOutput, Runtime, Sandbox};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

/// Runs each cell that it is sent in one namespace. A NUL ends a cell, and what the cell printed.
const KERNEL: &str = r#"
import csv, statistics, sys, traceback
scope, cell = {"csv": csv, "statistics": statistics}, ""
open("/dev/shm/warm", "w").close()
while character := sys.stdin.read(1):
    if character != "\0":
        cell += character
        continue
    try:
        exec(cell, scope)
    except Exception:
        traceback.print_exc(file=sys.stdout)
    cell = ""
    print(end="\0", flush=True)
"#;

struct Notebook {
    sandbox: Sandbox,
    input: ChildInput,
    output: BufReader<ChildOutput>,
}

impl Notebook {
    /// Finds the template's Python, which has printed `offset` bytes so far.
    async fn open(sandbox: Sandbox, offset: u64) -> Result<Self> {
        let id = sandbox.processes().await?.first().context("Python is not running")?.id;
        let mut python = sandbox.attach(id).await?;
        let (input, mut output) =
            python.stdin.take().zip(python.stdout.take()).context("no pipes")?;
        output.seek(offset);
        Ok(Self { sandbox, input, output: BufReader::new(output) })
    }

    async fn run(&mut self, name: &str, cell: &str) -> Result<String> {
        self.input.write_all(format!("{cell}\0").as_bytes()).await?;
        let mut printed = Vec::new();
        self.output.read_until(0, &mut printed).await?;
        ensure!(printed.pop() == Some(0), "Python has ended");
        let printed = String::from_utf8(printed)?;
        print!("{name:>8}> {cell}\n{printed}");
        Ok(printed)
    }

    async fn fork(&self) -> Result<Self> {
        Self::open(self.sandbox.fork().await?, self.output.get_ref().offset()).await
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let [_, image, result] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("name an image that has Python, and a file to write");
    };
    let runtime = Runtime::builder().setup().await?.open().await?;
    let template =
        runtime.templates().build("notebook").image(image).workdir("/work").env("KERNEL", KERNEL);
    let template =
        template.start(r#"exec python3 -c "$KERNEL""#).ready("test -e /dev/shm/warm").await?;

    let mut original = Notebook::open(runtime.sandboxes().create(&template).await?, 0).await?;
    original.run("original", "numbers = [1, 2, 3, 6]").await?;
    ensure!(original.run("original", "print(statistics.mean(numbers))").await? == "3\n");

    let mut fork = original.fork().await?;
    ensure!(
        fork.run("fork", "numbers = [n * n for n in numbers]; print(numbers)").await?
            == "[1, 4, 9, 36]\n"
    );
    ensure!(original.run("original", "print(numbers)").await? == "[1, 2, 3, 6]\n");

    fork.run("fork", "with open('squares.csv', 'w') as file: csv.writer(file).writerow(numbers)")
        .await?;
    fork.sandbox.fs().download("squares.csv", result).await?;
    let copied = std::fs::read_to_string(result)?;
    println!("{result} has {}", copied.trim());
    ensure!(copied.trim() == "1,4,9,36" && !original.sandbox.fs().exists("squares.csv").await?);
    Ok(runtime.close().await?)
}
