//! `space run`.

use serde_json::json;
use space_sandbox::{
    ChildOutput, Command, CreateSandbox, ExitStatus, Result, Runtime, RuntimeBuilder, Stdio,
};
use tokio::{
    io::{self, AsyncWrite},
    signal::unix::{SignalKind, signal},
};

use crate::{arguments::Run, print, progress::Reporter, terminal};

const TIMED_OUT: u8 = 124;

pub(crate) async fn run(
    builder: RuntimeBuilder,
    options: Run,
    reporter: &Reporter,
    json: bool,
) -> Result<u8> {
    let runtime = builder.setup().await?.open().await?;
    let work = async { execute(&runtime, options, reporter, json).await.map(exit_code) };
    crate::interruptible(runtime.clone(), work).await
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
    let (mut resized, (rows, columns)) = (signal(SignalKind::window_change())?, terminal::size());
    if options.tty {
        command.terminal(rows, columns);
    }
    let raw = (options.tty && options.interactive).then(terminal::Raw::enter);
    let mut child = command
        .stdin(if options.interactive { Stdio::piped() } else { Stdio::null() })
        .spawn()
        .await?;
    if let Some(mut stdin) = child.stdin.take().filter(|_| options.interactive) {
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
    let follow_window = async {
        while options.tty && resized.recv().await.is_some() {
            let (rows, columns) = terminal::size();
            child.resize(rows, columns).await?;
        }
        std::future::pending::<Result<()>>().await
    };
    tokio::select! {
        relayed = async { tokio::try_join!(relay(stdout, io::stdout()), relay(stderr, io::stderr())) } => drop(relayed?),
        failed = follow_window => failed?,
    }
    let status = child.wait().await?;
    drop(raw);
    if status.timed_out() || status.out_of_memory() {
        eprintln!("space: {status}");
    }
    Ok(status)
}

async fn relay(from: Option<ChildOutput>, mut to: impl AsyncWrite + Unpin) -> Result<()> {
    let Some(mut from) = from else { return Ok(()) };
    match io::copy(&mut from, &mut to).await {
        // Whoever read our output has gone, so the command's pipe breaks too.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => from.close().await,
        copied => Ok(copied.map(drop)?),
    }
}

/// As a shell would give it.
fn exit_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    let code = code.and_then(|code| code.try_into().ok()).unwrap_or(crate::OWN_FAILURE);
    if status.timed_out() { TIMED_OUT } else { code }
}
