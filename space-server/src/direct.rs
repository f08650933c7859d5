//! Commands and files, for clients that do not speak the guest's protocol.

use std::{collections::BTreeMap, path::Path, time::Duration};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use space_core::schema::Span;
use space_sandbox::{FileReader, Files, Result, Role};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use crate::{
    call::{Answer, Call, invalid, ok},
    route::{About, Need, Route},
};

const MAX_OUTPUT: usize = 8 << 20;
const BYTES: &str = "application/octet-stream";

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

/// How a command ended, and up to 8 MiB of each output. Bytes that are not UTF-8 are replaced.
#[derive(Serialize, JsonSchema)]
struct Ran {
    code: Option<i32>,
    signal: Option<i32>,
    timed_out: bool,
    out_of_memory: bool,
    stdout: String,
    stderr: String,
    truncated: bool,
}

/// It only describes the query.
#[derive(JsonSchema)]
#[expect(dead_code)]
struct OnFile {
    path: String,
    user: Option<String>,
}

pub(crate) fn routes() -> Vec<Route> {
    let need = Need::Key(Role::Agent);
    let files = "/v1/sandboxes/{sandbox}/file";
    let about = |name, about| About {
        request: Some(OnFile::json_schema),
        ..About::other(name, about, BYTES)
    };
    vec![
        Route::new("POST", "/v1/sandboxes/{sandbox}/commands", need, run).about(About::json(
            "RunCommand",
            "Runs a command to its end. It is killed if the client hangs up.",
            Run::json_schema,
            SchemaGenerator::subschema_for::<Ran>,
        )),
        Route::new("GET", files, need, read).about(about("ReadFile", "The content of a file.")),
        Route::new("PUT", files, need, write).about(About {
            takes_bytes: true,
            reply: Ok(|_| schemars::json_schema!({ "type": "object" })),
            ..about(
                "WriteFile",
                "Replaces a file in one step, and makes the directories that it lacks.",
            )
        }),
    ]
}

async fn run(call: Call) -> Answer {
    let sandbox = call.sandbox().await?;
    let Run { command, env, workdir, user, input, timeout } = call.json().await?;
    let mut command = match command {
        Line::Shell(line) => sandbox.shell(line),
        Line::Words(words) => {
            let (program, arguments) =
                words.split_first().ok_or(invalid("the command is empty"))?;
            sandbox.command(program).args(arguments).clone()
        }
    };
    command.envs(env).max_output(MAX_OUTPUT);
    workdir.map(|workdir| command.current_dir(workdir));
    user.map(|user| command.user(user));
    input.map(|input| command.input(input));
    timeout.map(|timeout| command.timeout(timeout));
    let output = command.output().await?;
    ok(Ran {
        code: output.status.code(),
        signal: output.status.signal(),
        timed_out: output.status.timed_out(),
        out_of_memory: output.status.out_of_memory(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
        truncated: output.truncated,
    })
}

async fn file(call: &Call) -> Result<(Files, String)> {
    let files = call.query("user").into_iter().fold(call.sandbox().await?.fs(), Files::user);
    Ok((files, call.query("path").ok_or(invalid("the query has no path"))?))
}

async fn read(call: Call) -> Answer {
    let (files, path) = file(&call).await?;
    Ok(download(files.open(path).await?))
}

async fn write(call: Call) -> Answer {
    let (files, path) = file(&call).await?;
    upload(&files, path.as_ref(), call.reader()).await?;
    ok(serde_json::json!({}))
}

pub(crate) fn download(file: FileReader) -> Response {
    let body = Body::from_stream(ReaderStream::with_capacity(file, 64 << 10));
    ([(header::CONTENT_TYPE, BYTES)], body).into_response()
}

/// An upload that is cut short leaves the old file.
pub(crate) async fn upload(files: &Files, path: &Path, content: impl AsyncRead) -> Result<()> {
    let mut file = files.create(path).await?;
    let content = std::pin::pin!(content);
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(64 << 10, content), &mut file)
        .await?;
    file.finish().await
}
