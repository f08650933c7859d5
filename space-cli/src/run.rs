//! `space run`.

use serde_json::json;
use space_sandbox::{
    ChildOutput, Command, CreateSandbox, ExitStatus, Result, Runtime, RuntimeBuilder, Signal, Stdio,
};
use tokio::{
    io::{self, AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
};

use crate::{arguments::Run, print, progress::Reporter};

const TIMED_OUT: u8 = 124;
const SIGPIPE: i32 = 13;

pub(crate) async fn run(
    builder: RuntimeBuilder,
    options: Run,
    reporter: &Reporter,
    json: bool,
) -> Result<u8> {
    let runtime = builder.setup().await?.open().await?;
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let status = tokio::select! {
        status = execute(&runtime, options, reporter, json) => status,
        // The VM goes with this process, and the next runtime collects its files.
        _ = interrupt.recv() => return Ok(128 + 2),
        _ = terminate.recv() => return Ok(128 + 15),
    };
    runtime.close().await?;
    status.map(exit_code)
}

async fn execute(
    runtime: &Runtime,
    options: Run,
    reporter: &Reporter,
    json: bool,
) -> Result<ExitStatus> {
    let mut create = runtime.sandboxes().create(&options.source);
    create = options.sizes.cpus.into_iter().fold(create, CreateSandbox::cpus);
    create = options.sizes.memory.into_iter().fold(create, CreateSandbox::memory);
    create = options.sizes.disk.into_iter().fold(create, CreateSandbox::disk);
    create = options.user.into_iter().fold(create, CreateSandbox::user);
    create = options.cwd.into_iter().fold(create, CreateSandbox::workdir);
    create = options.env.into_iter().fold(create, |create, (name, value)| create.env(name, value));
    let sandbox = create.await?;
    reporter.clear();

    let mut command = sandbox.command(&options.command[0]);
    command.args(&options.command[1..]);
    options.timeout.into_iter().fold(&mut command, Command::timeout);
    let mut child = command
        .stdin(if options.interactive { Stdio::piped() } else { Stdio::null() })
        .spawn()
        .await?;
    if let Some(mut stdin) = child.stdin.take() {
        tokio::spawn(async move { io::copy(&mut io::stdin(), &mut stdin).await });
    }
    if json {
        let output = child.wait_with_output().await?;
        print(json!({
            "code": output.status.code(),
            "signal": output.status.signal(),
            "timed_out": output.status.timed_out(),
            "out_of_memory": output.status.out_of_memory(),
            "stdout": String::from_utf8_lossy(&output.stdout),
            "stderr": String::from_utf8_lossy(&output.stderr),
            "truncated": output.truncated,
        }));
        return Ok(output.status);
    }
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    match tokio::try_join!(relay(stdout, io::stdout()), relay(stderr, io::stderr())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            child.signal(Signal::from_number(SIGPIPE)).await?;
        }
        relayed => _ = relayed?,
    }
    let status = child.wait().await?;
    if status.timed_out() || status.out_of_memory() {
        eprintln!("space: {status}");
    }
    Ok(status)
}

async fn relay(from: Option<ChildOutput>, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    if let Some(mut from) = from {
        io::copy(&mut from, &mut to).await?;
    }
    to.flush().await
}

/// As a shell would give it.
fn exit_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    let code = code.and_then(|code| code.try_into().ok()).unwrap_or(crate::OWN_FAILURE);
    if status.timed_out() { TIMED_OUT } else { code }
}
