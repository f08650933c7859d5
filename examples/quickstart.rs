//! Forks a running Python three ways, wrecks the machine, and rewinds it.
//!
//! Run it with `cargo xtask demo`, or give it any image that has Python: `quickstart tar:ROOT`.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use space_sandbox::{IsolationLevel, ProcessId, Runtime, Sandbox, Stdio};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Its count is in no file: it is only in the process's memory.
const COUNTER: &str = "
import sys
count = 0
for line in sys.stdin:
    count += int(line)
    print(f'{count:7}', flush=True)
";

#[tokio::main]
async fn main() -> Result<()> {
    let image = std::env::args().nth(1).context("name an image, such as tar:debian.tar")?;
    let runtime = Runtime::builder().setup().await?.open().await?;
    println!("backend: {}, storage: {}", runtime.isolation(), runtime.storage().name);
    if runtime.isolation().level == IsolationLevel::UserKernel {
        println!("These sandboxes run on gVisor, a security boundary that needs no KVM.");
    }

    let python =
        timed("build the template", runtime.templates().build("python").image(image)).await?;
    let sandbox = timed("create a sandbox", runtime.sandboxes().create(&python)).await?;
    let mut command = sandbox.command("python3");
    command.args(["-c", COUNTER]).stdin(Stdio::piped()).detached(true);
    let counter = command.spawn().await?.id();
    ensure!(timed("start Python, count to 41", add(&sandbox, counter, 0, 41)).await? == 41);

    let before = timed("checkpoint", sandbox.checkpoint().label("at 41")).await?;
    let forks = timed("fork three ways", sandbox.fork().many(3)).await?;
    for (step, fork) in (1..).zip(forks) {
        let count = add(&fork?, counter, 1, step).await?;
        println!("{:14}fork {step} adds {step} and has {count}", "");
        ensure!(count == 41 + step);
    }

    ensure!(add(&sandbox, counter, 1, 1000).await? == 1041);
    timed("delete /usr", sandbox.command("rm").args(["-rf", "/usr"]).status()).await?;
    let gone = sandbox.command("python3").status().await.err().context("Python is still there")?;
    println!("{:14}{gone}", "");

    timed("rewind", sandbox.rewind(&before)).await?;
    let version = sandbox.command("python3").arg("--version").output().await?;
    let count = add(&sandbox, counter, 1, 1).await?;
    println!(
        "{:14}{} is back, and the process counts on to {count}",
        "",
        str::from_utf8(&version.stdout)?.trim()
    );
    ensure!(version.status.success() && count == 42);

    runtime.checkpoints().remove(before.id()).await?;
    Ok(runtime.close().await?)
}

/// Finds the counter in `sandbox`, skips the `answers` that it has given, and has it add `step`.
async fn add(sandbox: &Sandbox, counter: ProcessId, answers: u64, step: u32) -> Result<u32> {
    let mut child = sandbox.attach(counter).await?;
    let (mut input, mut output) =
        child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
    let mut answer = [0; 8];
    output.seek(answers * answer.len() as u64);
    input.write_all(format!("{step}\n").as_bytes()).await?;
    output.read_exact(&mut answer).await?;
    Ok(str::from_utf8(&answer)?.trim().parse()?)
}

async fn timed<T>(what: &str, step: impl IntoFuture<Output = T>) -> T {
    let start = Instant::now();
    let result = step.await;
    println!("{:>7} ms  {what}", start.elapsed().as_millis());
    result
}
