//! The three ways to start a command: to its end, as a stream, and in the background.

use std::{collections::BTreeMap, time::Duration};

use base64::prelude::*;
use futures::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::schema::Span;
use space_sandbox::{Child, Command, ProcessId, Result, Stdio};

use super::{
    processes::{Exit, ProcessEvent, Window, events_of},
    route,
};
use crate::{
    call::{Answer, Call, invalid, ok},
    lines,
    refusal::Refusal,
    route::{About, Route},
};

const DEFAULT_OUTPUT: usize = 8 << 20;
const MAX_OUTPUT: usize = 64 << 20;

pub(super) fn routes() -> Vec<Route> {
    let run_about = "Runs a command to its end. It is killed if the client hangs up.";
    let stream_about = "Runs a command, and gives all its output as that comes. It waits for a slow client, and is killed if the client hangs up.";
    let start_about = "Starts a command in the background.";
    vec![
        route("POST", "/commands", run, About::of::<Run, Ran>("RunCommand", run_about)),
        route(
            "POST",
            "/commands/stream",
            stream,
            About::of::<Run, ProcessEvent>("StreamCommand", stream_about).in_lines(),
        ),
        route("POST", "/processes", start, About::of::<Run, Started>("StartProcess", start_about)),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    command: Line,
    #[serde(default)]
    env: BTreeMap<String, String>,
    workdir: Option<String>,
    user: Option<String>,
    /// All of its standard input.
    input: Option<String>,
    /// Leaves its input open for `SendInput`. That of a terminal always is.
    #[serde(default)]
    open_input: bool,
    /// The form of `input`, and of the outputs in the reply of `RunCommand`.
    #[serde(default)]
    encoding: Encoding,
    /// How many bytes of each output `RunCommand` keeps: by default 8 MiB, and at most 64.
    max_output: Option<usize>,
    /// Gives it a terminal, which has both outputs as `stdout`.
    terminal: Option<Window>,
    /// Keeps all its output on the sandbox's disk, and not only the latest 1 MiB.
    #[serde(default)]
    spool: bool,
    /// Keeps the sandbox from being idle while it runs.
    #[serde(default)]
    keep_awake: bool,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Span>")]
    timeout: Option<Duration>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "a command is a shell line, or a list of a program and its arguments"
)]
enum Line {
    /// A line for the template's shell.
    Shell(String),
    /// A program and its arguments.
    Words(Vec<String>),
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    /// Bytes that are not UTF-8 are replaced.
    #[default]
    Text,
    /// Every byte is kept.
    Base64,
}

impl Encoding {
    fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Text => String::from_utf8_lossy(bytes).into(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }

    fn decode(self, text: String) -> Result<Vec<u8>> {
        match self {
            Self::Text => Ok(text.into()),
            Self::Base64 => {
                BASE64_STANDARD.decode(text).map_err(|_| invalid("the input is not Base64"))
            }
        }
    }
}

/// How a command ended, and its outputs.
#[derive(Serialize, JsonSchema)]
struct Ran {
    #[serde(flatten)]
    exit: Exit,
    stdout: String,
    stderr: String,
    /// Whether some output is missing, as it is past `max_output`.
    truncated: bool,
}

/// A process that has started.
#[derive(Serialize, JsonSchema)]
pub(super) struct Started {
    /// What the other calls take.
    #[schemars(with = "u64")]
    process: ProcessId,
    /// Its id in the guest's kernel.
    pid: Option<u32>,
}

impl Started {
    fn of(child: &Child) -> Self {
        Self { process: child.id(), pid: child.pid() }
    }
}

async fn command(call: &Call) -> Result<(Command, Encoding), Refusal> {
    let sandbox = call.sandbox().await?;
    let run: Run = call.json().await?;
    let mut command = match run.command {
        Line::Shell(line) => sandbox.shell(line),
        Line::Words(words) => {
            let (program, arguments) =
                words.split_first().ok_or(invalid("the command is empty"))?;
            sandbox.command(program).args(arguments).clone()
        }
    };
    let max_output = run.max_output.unwrap_or(DEFAULT_OUTPUT);
    if max_output > MAX_OUTPUT {
        return Err(invalid("`max_output` is over 64 MiB")
            .with_remedy("stream the command")
            .into());
    } else if run.open_input && run.input.is_some() {
        return Err(invalid("`input` closes the input that `open_input` would leave open").into());
    }
    command.envs(run.env).max_output(max_output).spool(run.spool).keep_awake(run.keep_awake);
    command.stdin(if run.open_input { Stdio::piped() } else { Stdio::null() });
    run.workdir.map(|workdir| command.current_dir(workdir));
    run.user.map(|user| command.user(user));
    run.timeout.map(|timeout| command.timeout(timeout));
    run.terminal.map(|window| command.terminal(window.rows, window.columns));
    if let Some(input) = run.input {
        command.input(run.encoding.decode(input)?);
    }
    Ok((command, run.encoding))
}

async fn run(call: Call) -> Answer {
    let (mut command, encoding) = command(&call).await?;
    let output = command.output().await?;
    ok(Ran {
        exit: output.status.into(),
        stdout: encoding.encode(&output.stdout),
        stderr: encoding.encode(&output.stderr),
        truncated: output.truncated,
    })
}

async fn stream(call: Call) -> Answer {
    let child = command(&call).await?.0.kill_on_drop(true).spawn().await?;
    let started = ProcessEvent::Started { process: Started::of(&child) };
    Ok(lines::results(stream::iter([Ok(started)]).chain(events_of(child))))
}

async fn start(call: Call) -> Answer {
    ok(Started::of(&command(&call).await?.0.detached(true).spawn().await?))
}
