//! `space run`, `exec`, `attach` and `ps`.

use std::ffi::OsStr;

use serde_json::{Value, json};
use space_sandbox::{
    Capability, Child, ChildOutput, Command, Error, ErrorKind, ExitStatus, ProcessId, ProcessInfo,
    Result, Runtime, Sandbox, Stdio,
};
use tokio::{
    io::{self, AsyncWrite},
    signal::unix::{SignalKind, signal},
};

use crate::{
    arguments::{Exec, Settings, Streams},
    output::{Output, print, remark, table},
    terminal,
};

const TIMED_OUT: u8 = 124;
/// As a shell gives them.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// What a program in a command line is known to need of its backend.
fn needed_by(command: &[impl AsRef<OsStr>]) -> Option<Capability> {
    let line = Vec::from_iter(command.iter().map(|word| word.as_ref().to_string_lossy())).join(" ");
    line.split([' ', '/', ';', '&', '|', '\n']).find_map(|word| match word {
        "podman" | "docker" | "dockerd" | "containerd" | "buildah" => Some(Capability::Containers),
        "modprobe" | "insmod" | "losetup" => Some(Capability::LinuxKernel),
        "sudo" => Some(Capability::Setuid),
        _ => None,
    })
}

/// A detached process is printed with the name of its sandbox if that `is_new`.
pub(crate) async fn execute(
    runtime: &Runtime,
    sandbox: &Sandbox,
    settings: Settings,
    options: Exec,
    output: &Output,
    is_new: bool,
) -> Result<u8> {
    let mut command = sandbox.command(&options.command[0]);
    command.args(&options.command[1..]).envs(settings.env).keep_awake(options.keep_awake);
    command.detached(options.detach).spool(options.detach).kill_on_drop(!options.detach);
    command.stdin(if options.streams.interactive { Stdio::piped() } else { Stdio::null() });
    options.timeout.into_iter().fold(&mut command, Command::timeout);
    settings.user.into_iter().fold(&mut command, Command::user);
    settings.cwd.into_iter().fold(&mut command, Command::current_dir);
    if options.streams.tty {
        let (rows, columns) = terminal::size();
        command.terminal(rows, columns);
    }
    let child = match command.spawn().await {
        Err(error) if error.is_from_guest() => {
            output.error(&error);
            return Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN });
        }
        spawned => spawned?,
    };
    if !options.detach {
        let status = follow(child, options.streams, output).await?;
        let needed = needed_by(&options.command).filter(|_| !status.success());
        if let Some(Err(lacking)) = needed.map(|it| runtime.isolation().require(it)) {
            remark(lacking);
        }
        return Ok(exit_code(status));
    }
    let name = sandbox.name().map_or(sandbox.id().to_string(), String::from);
    let id = child.id();
    output.show(
        &json!({ "sandbox": name, "process": id }),
        if is_new { format!("{name} {id}") } else { id.to_string() },
    );
    Ok(0)
}

pub(crate) async fn attach(
    sandbox: &Sandbox,
    id: ProcessId,
    streams: Streams,
    output: &Output,
) -> Result<u8> {
    let child = sandbox.attach(id).await?;
    if streams.tty {
        let (rows, columns) = terminal::size();
        child.resize(rows, columns).await?;
    }
    follow(child, streams, output).await.map(exit_code)
}

pub(crate) async fn list(sandbox: &Sandbox, output: &Output) -> Result<()> {
    let processes = sandbox.processes().await?;
    let words = |process: &ProcessInfo| {
        process.command.iter().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>()
    };
    let object = |it: &ProcessInfo| json!({ "id": it.id, "pid": it.pid, "command": words(it), "status": it.status.map(describe) });
    let row = |it: &ProcessInfo| {
        [
            it.id.to_string(),
            it.pid.to_string(),
            it.status.map_or("running".into(), |status| status.to_string()),
            words(it).join(" "),
        ]
    };
    output.show(
        &processes.iter().map(object).collect::<Value>(),
        table(["PROCESS", "PID", "STATUS", "COMMAND"], processes.iter().map(row)),
    );
    Ok(())
}

fn describe(status: ExitStatus) -> Value {
    json!({ "code": status.code(), "signal": status.signal(), "timed_out": status.timed_out(), "out_of_memory": status.out_of_memory() })
}

/// Joins a process to our own streams until it ends.
async fn follow(mut child: Child, options: Streams, output: &Output) -> Result<ExitStatus> {
    output.reporter.clear();
    let mut resized = signal(SignalKind::window_change())?;
    let raw = (options.tty && options.interactive).then(terminal::Raw::enter);
    if let Some(mut stdin) = child.stdin.take().filter(|_| options.interactive) {
        tokio::spawn(async move { io::copy(&mut io::stdin(), &mut stdin).await });
    }
    if output.json {
        let output = child.wait_with_output().await?;
        let mut result = describe(output.status);
        (result["stdout"], result["stderr"]) = (
            String::from_utf8_lossy(&output.stdout).into(),
            String::from_utf8_lossy(&output.stderr).into(),
        );
        result["truncated"] = output.truncated.into();
        print(result);
        return Ok(output.status);
    }
    let stdout = child.stdout.take();
    let stderr = child.stderr.take();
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
        remark(status);
    }
    Ok(status)
}

async fn relay(from: Option<ChildOutput>, mut to: impl AsyncWrite + Unpin) -> Result<()> {
    let Some(mut from) = from else { return Ok(()) };
    loop {
        match io::copy(&mut from, &mut to).await {
            Ok(_) => return Ok(()),
            // Whoever read our output has gone, so the command's pipe breaks too.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return from.close().await,
            Err(error) => match Error::from(error) {
                gap if gap.kind() == ErrorKind::Lagged => remark(gap),
                error => return Err(error),
            },
        }
    }
}

/// As a shell would give it.
fn exit_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    let code = code.and_then(|code| code.try_into().ok()).unwrap_or(crate::OWN_FAILURE);
    if status.timed_out() { TIMED_OUT } else { code }
}
