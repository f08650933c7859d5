//! The calls on a process that has started.

use base64::prelude::*;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_sandbox::{
    Child, ChildOutput, ErrorKind, ExitStatus, ProcessId, ProcessInfo, Result, Signal,
};
use tokio::io::AsyncWriteExt;

use super::{commands::Started, done, route};
use crate::{
    call::{Answer, Call, invalid, ok},
    lines,
    lists::Selection,
    route::{About, Done, Route},
};

pub(super) fn routes() -> Vec<Route> {
    let list_about = "Lists the processes that were started through SPACE, the oldest first.";
    let follow_about = "Gives a process's output from the given offsets, and then its exit. It runs on if the client hangs up.";
    let input_about = "Writes the body to a process's input, and returns once that has arrived.";
    let signal_about = "Sends a signal to a process, and to all that it started.";
    vec![
        route(
            "GET",
            "/processes",
            list,
            About::of::<Done, Processes>("ListProcesses", list_about).in_pages(),
        ),
        route(
            "GET",
            "/processes/{process}/output",
            follow,
            About::of::<Offsets, ProcessEvent>("FollowProcess", follow_about).in_lines(),
        ),
        route(
            "GET",
            "/processes/{process}/exit",
            wait,
            About::of::<Done, Exit>("WaitForProcess", "Waits until a process ends."),
        ),
        route(
            "POST",
            "/processes/{process}/input",
            send,
            About::of::<Input, Done>("SendInput", input_about).taking_bytes(),
        ),
        route(
            "POST",
            "/processes/{process}/signal",
            signal,
            About::of::<SignalNumber, Done>("SignalProcess", signal_about),
        ),
        route(
            "PUT",
            "/processes/{process}/terminal",
            resize,
            About::of::<Window, Done>("ResizeTerminal", "Resizes a process's terminal."),
        ),
    ]
}

/// The size of a terminal.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    pub(super) rows: u16,
    pub(super) columns: u16,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Offsets {
    #[serde(default)]
    stdout_offset: u64,
    #[serde(default)]
    stderr_offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Input {
    /// Closes the input afterwards, or types Ctrl-D on a terminal.
    #[serde(default)]
    close: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SignalNumber {
    /// Its number in Linux, such as 9 to kill or 15 to ask for an end.
    #[schemars(range(min = 1, max = 31))]
    signal: i32,
}

/// How a process ended.
#[derive(Serialize, JsonSchema)]
pub(super) struct Exit {
    code: Option<i32>,
    signal: Option<i32>,
    timed_out: bool,
    out_of_memory: bool,
}

impl From<ExitStatus> for Exit {
    fn from(status: ExitStatus) -> Self {
        Self {
            code: status.code(),
            signal: status.signal(),
            timed_out: status.timed_out(),
            out_of_memory: status.out_of_memory(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Processes {
    items: Vec<Process>,
}

/// A process that was started through SPACE.
#[derive(Serialize, JsonSchema)]
struct Process {
    #[schemars(with = "u64")]
    process: ProcessId,
    /// Its id in the guest's kernel.
    pid: u32,
    /// The first 256 bytes of each of its first 64 words.
    command: Vec<String>,
    /// How it ended, if it has.
    exit: Option<Exit>,
    /// How many bytes it has written. Follow it from there to get only what is new.
    stdout_length: u64,
    stderr_length: u64,
    has_terminal: bool,
}

impl From<ProcessInfo> for Process {
    fn from(info: ProcessInfo) -> Self {
        Self {
            process: info.id,
            pid: info.pid,
            command: info.command.iter().map(|word| word.to_string_lossy().into()).collect(),
            exit: info.status.map(Exit::from),
            stdout_length: info.stdout_len,
            stderr_length: info.stderr_len,
            has_terminal: info.has_terminal,
        }
    }
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum OutputStream {
    Stdout,
    Stderr,
}

/// What a process has done.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum ProcessEvent {
    /// The first event of `StreamCommand`.
    Started {
        #[serde(flatten)]
        process: Started,
    },
    /// Bytes in Base64, and the offset of the first.
    Output { stream: OutputStream, offset: u64, data: String },
    /// Bytes that the guest no longer has.
    Gap { stream: OutputStream, offset: u64, length: u64 },
    /// The last event.
    Exited {
        #[serde(flatten)]
        exit: Exit,
    },
}

fn events_of_output(
    name: OutputStream,
    output: Option<ChildOutput>,
) -> impl Stream<Item = Result<ProcessEvent>> {
    stream::unfold(output, move |output| async move {
        let mut output = output?;
        let offset = output.offset();
        let event = match output.next().await? {
            Ok(data) => Ok(ProcessEvent::Output {
                stream: name,
                offset,
                data: BASE64_STANDARD.encode(data),
            }),
            Err(error) if error.kind() == ErrorKind::Lagged => {
                Ok(ProcessEvent::Gap { stream: name, offset, length: output.offset() - offset })
            }
            Err(error) => Err(error),
        };
        Some((event, Some(output)))
    })
}

/// Its output, and then its exit.
pub(super) fn events_of(mut child: Child) -> impl Stream<Item = Result<ProcessEvent>> {
    let stdout = events_of_output(OutputStream::Stdout, child.stdout.take());
    let stderr = events_of_output(OutputStream::Stderr, child.stderr.take());
    let exit = async move { Ok(ProcessEvent::Exited { exit: child.wait().await?.into() }) };
    stream::select(stdout, stderr).chain(stream::once(exit))
}

async fn attach(call: &Call) -> Result<Child> {
    call.sandbox().await?.attach(call.part("process").parse()?).await
}

async fn list(call: Call) -> Answer {
    let processes = call.sandbox().await?.processes().await?;
    let all = Processes { items: processes.into_iter().map(Process::from).collect() };
    ok(Selection::of(&call, Processes::json_schema)?.apply(serde_json::json!(all))?)
}

async fn follow(call: Call) -> Answer {
    let mut child = attach(&call).await?;
    let from: Offsets = call.parameters()?;
    child.stdout.iter_mut().for_each(|output| output.seek(from.stdout_offset));
    child.stderr.iter_mut().for_each(|output| output.seek(from.stderr_offset));
    Ok(lines::results(events_of(child)))
}

async fn wait(call: Call) -> Answer {
    ok(Exit::from(attach(&call).await?.wait().await?))
}

async fn send(call: Call) -> Answer {
    let mut child = attach(&call).await?;
    let Input { close } = call.parameters()?;
    let mut body = call.take_body().into_data_stream();
    while let Some(data) = body.try_next().await.map_err(|_| invalid("the body is cut short"))? {
        child.send(data).await?;
    }
    if let Some(mut input) = child.stdin.take().filter(|_| close) {
        input.shutdown().await?;
    }
    done()
}

async fn signal(call: Call) -> Answer {
    let child = attach(&call).await?;
    child.signal(Signal::from_number(call.json::<SignalNumber>().await?.signal)).await?;
    done()
}

async fn resize(call: Call) -> Answer {
    let child = attach(&call).await?;
    let Window { rows, columns } = call.json().await?;
    child.resize(rows, columns).await?;
    done()
}
