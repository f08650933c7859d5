//! Commands and terminals. E2B names a process by its id in the guest's kernel.

use std::collections::BTreeMap;

use base64::prelude::*;
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use space_sandbox::{
    Child, ChildOutput, Error, ErrorKind, ExitStatus, ProcessInfo, Result, Sandbox, Signal, Stdio,
};
use tokio::io::AsyncWriteExt;

use super::{guest, interpreter, rpc};
use crate::{
    call::{Answer, Call, invalid, ok},
    connect_rpc,
    refusal::{
        ErrorFormat::{Streaming, Unary},
        Refusal,
    },
    route::Route,
};

pub(super) fn routes() -> Vec<Route> {
    vec![
        rpc::route("/process.Process/Start", Streaming, start),
        rpc::route("/process.Process/Connect", Streaming, connect),
        rpc::route("/process.Process/List", Unary, list),
        rpc::route("/process.Process/SendInput", Unary, send_input),
        rpc::route("/process.Process/StreamInput", Streaming, stream_input),
        rpc::route("/process.Process/CloseStdin", Unary, close_input),
        rpc::route("/process.Process/SendSignal", Unary, signal),
        rpc::route("/process.Process/Update", Unary, resize),
    ]
}

/// The fields of every request. Protobuf's JSON leaves out whatever is empty or zero.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    process: Process,
    pty: Option<Terminal>,
    stdin: bool,
    input: Input,
    signal: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    pid: u32,
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Terminal {
    size: Window,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Window {
    rows: u16,
    cols: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Input {
    #[serde(alias = "pty")]
    stdin: String,
}

impl Input {
    fn bytes(&self) -> Result<Vec<u8>> {
        BASE64_STANDARD.decode(&self.stdin).map_err(|_| invalid("the input is not Base64"))
    }
}

fn event(event: Value) -> Value {
    json!({ "event": event })
}

fn end(status: ExitStatus) -> Result<Value> {
    if status.timed_out() {
        return Err(rpc::timed_out());
    }
    let code = status.code();
    let words = status.to_string();
    let mut end =
        json!({ "exitCode": code.unwrap_or(-1), "exited": code.is_some(), "status": words });
    if !status.success() {
        end["error"] = words.into();
    }
    Ok(event(json!({ "end": end })))
}

/// Its start, its output and its end. It runs on when the client hangs up.
fn follow(call: &Call, mut child: Child, pid: u32, is_terminal: bool) -> Answer {
    let lane = |name: &'static str, output: Option<ChildOutput>| {
        let kept =
            |data: &Result<_>| !data.as_ref().is_err_and(|it| it.kind() == ErrorKind::Lagged);
        let data = stream::iter(output).flatten().filter(move |data| ready(kept(data)));
        data.map_ok(move |data| event(json!({ "data": { name: BASE64_STANDARD.encode(data) } })))
    };
    let stdout = lane(if is_terminal { "pty" } else { "stdout" }, child.stdout.take());
    let output = stream::select(stdout, lane("stderr", child.stderr.take()));
    let start = stream::iter([Ok(event(json!({ "start": { "pid": pid } })))]);
    let end = stream::once(async move { end(child.wait().await?) });
    Ok(rpc::with_keepalive(call, event(json!({ "keepalive": {} })), start.chain(output).chain(end)))
}

async fn start(call: Call) -> Answer {
    let guest = guest(&call).await?;
    let request = rpc::message::<Request>(&call).await?;
    let Request { process: Process { cmd, args, envs, cwd, .. }, pty, stdin, .. } = request;
    let mut command = guest.command(&cmd, rpc::user(&call));
    // Only a detached process keeps its input open without its first handle.
    command.args(args).envs(envs).detached(stdin || pty.is_some());
    stdin.then(|| command.stdin(Stdio::piped()));
    (!cwd.is_empty()).then(|| command.current_dir(guest.path(&cwd)));
    pty.as_ref().map(|Terminal { size }| command.terminal(size.rows, size.cols));
    rpc::timeout(&call).map(|timeout| command.timeout(timeout));
    let child = command.spawn().await.map_err(|error| match error.kind() {
        ErrorKind::NotFound => invalid(error.message()),
        _ => error,
    })?;
    let pid = child.pid().unwrap_or_default();
    follow(&call, child, pid, pty.is_some())
}

/// The kernel uses ids again, so this is the latest.
async fn find(sandbox: &Sandbox, pid: u32, may_have_ended: bool) -> Result<(Child, ProcessInfo)> {
    let found = sandbox.processes().await?.into_iter().rfind(|process| process.pid == pid);
    let found = found.filter(|process| may_have_ended || process.status.is_none());
    let found = found
        .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no process {pid}")))?;
    Ok((sandbox.attach(found.id).await?, found))
}

async fn running(call: &Call) -> Result<(Child, Request), Refusal> {
    let sandbox = guest(call).await?.sandbox;
    let request = call.json::<Request>().await?;
    Ok((find(&sandbox, request.process.pid, false).await?.0, request))
}

/// One that runs gives its output from now on, as in E2B. One that has ended gives all that is kept.
async fn connect(call: Call) -> Answer {
    let sandbox = guest(&call).await?.sandbox;
    let request = rpc::message::<Request>(&call).await?;
    let (mut child, info) = find(&sandbox, request.process.pid, true).await?;
    if info.status.is_none() {
        child.stdout.iter_mut().for_each(|output| output.seek(info.stdout_len));
        child.stderr.iter_mut().for_each(|output| output.seek(info.stderr_len));
    }
    follow(&call, child, info.pid, info.has_terminal)
}

async fn list(call: Call) -> Answer {
    let mut processes = guest(&call).await?.sandbox.processes().await?;
    processes.retain(|process| process.status.is_none() && !interpreter::is(process));
    let describe = |process: &ProcessInfo| {
        let mut words = process.command.iter().map(|word| word.to_string_lossy());
        json!({ "pid": process.pid, "config": { "cmd": words.next(), "args": Vec::from_iter(words) } })
    };
    ok(json!({ "processes": Vec::from_iter(processes.iter().map(describe)) }))
}

async fn send_input(call: Call) -> Answer {
    let (child, request) = running(&call).await?;
    child.send(request.input.bytes()?).await?;
    ok(json!({}))
}

async fn stream_input(call: Call) -> Answer {
    #[derive(Deserialize)]
    struct Event {
        start: Option<Request>,
        data: Option<Request>,
    }
    let sandbox = guest(&call).await?.sandbox;
    let mut events = rpc::messages(&call);
    let mut child = None;
    while let Some(Event { start, data }) = events.try_next().await? {
        if let Some(start) = start {
            child = Some(find(&sandbox, start.process.pid, false).await?.0);
        } else if let Some(data) = data {
            child
                .as_ref()
                .ok_or(invalid("no process was named"))?
                .send(data.input.bytes()?)
                .await?;
        }
    }
    Ok(connect_rpc::stream(stream::iter([Ok(json!({}))])))
}

async fn close_input(call: Call) -> Answer {
    if let Some(mut input) = running(&call).await?.0.stdin.take() {
        input.shutdown().await?;
    }
    ok(json!({}))
}

async fn signal(call: Call) -> Answer {
    let (mut child, request) = running(&call).await?;
    match &*request.signal {
        "SIGNAL_SIGKILL" => child.kill().await?,
        "SIGNAL_SIGTERM" => child.signal(Signal::TERM).await?,
        other => return Err(invalid(format!("{other:?} is not a signal")).into()),
    }
    ok(json!({}))
}

async fn resize(call: Call) -> Answer {
    if let (child, Request { pty: Some(Terminal { size }), .. }) = running(&call).await? {
        child.resize(size.rows, size.cols).await?;
    }
    ok(json!({}))
}
