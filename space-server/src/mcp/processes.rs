//! The tools for commands, background processes and ports. Their doc comments are what a model reads.

use std::{collections::BTreeSet, time::Duration};

use axum::{body::Body, http::Request};
use futures::{StreamExt, TryStreamExt};
use hyper_util::rt::TokioIo;
use rmcp::{handler::server::wrapper::Parameters, tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use space_sandbox::{Child, ChildOutput, Command, Error, ErrorKind, Sandbox, Stdio};
use tokio::io::AsyncReadExt;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Tools, arguments,
    excerpt::{Excerpt, lines},
    failure::{Failure, Text},
    sandboxes::OnSandbox,
};
use crate::{
    call::invalid,
    shell::{in_bash, line_in},
};

const TIMEOUT: u64 = 120;
const MAX_TIMEOUT: u64 = 3600;
/// How many seconds `read_output` waits by default.
const WAIT: u64 = 2;
/// How long a server has to answer, or a process to take input.
const PATIENCE: Duration = Duration::from_secs(30);
/// The state of a listening socket in `/proc/net/tcp`.
const LISTENING: &str = "0A";
/// Where the daemon takes outbound connections, as that table has it.
const DAEMON: &str = "0100007F:0001";

arguments! {
    struct Run {
        /// The name of the sandbox.
        sandbox: String,
        /// A line for bash, or for sh if the image has no bash.
        command: String,
        /// The directory to run it in.
        cwd: Option<String>,
        /// The seconds after which it is killed: by default 120, and at most 3600.
        timeout: Option<u64>,
    }

    struct Start {
        /// The name of the sandbox.
        sandbox: String,
        /// A line for bash, or for sh if the image has no bash. It needs no `&`.
        command: String,
        /// The directory to run it in.
        cwd: Option<String>,
    }

    struct Follow {
        /// The name of the sandbox.
        sandbox: String,
        /// A number from `start_process` or `list_processes`.
        process: u64,
        /// The byte to start at. Each result says where it has stopped.
        #[serde(default)]
        offset: u64,
        /// The most seconds to wait for it to end: by default 2, and at most 3600.
        wait: Option<u64>,
    }

    struct Input {
        /// The name of the sandbox.
        sandbox: String,
        /// A number from `start_process` or `list_processes`.
        process: u64,
        /// What to type. End a line with a line feed.
        text: String,
    }

    struct OnProcess {
        /// The name of the sandbox.
        sandbox: String,
        /// A number from `start_process` or `list_processes`.
        process: u64,
    }

    struct Fetch {
        /// The name of the sandbox.
        sandbox: String,
        /// The port that its server listens on.
        port: u16,
        /// The path and the query. By default `/`.
        path: Option<String>,
        /// By default GET.
        method: Option<String>,
        /// A body, which is sent as JSON.
        json: Option<String>,
    }
}

fn command(sandbox: &Sandbox, line: String, cwd: Option<String>) -> Command {
    let mut command = sandbox.shell(line);
    cwd.map(|cwd| command.current_dir(cwd));
    command
}

async fn gather(output: Option<ChildOutput>) -> Result<String, Error> {
    let mut excerpt = Excerpt::default();
    let mut output = futures::stream::iter(output).flatten();
    while let Some(data) = output.next().await {
        excerpt.add(&data?);
    }
    Ok(excerpt.text())
}

async fn listening_ports(sandbox: &Sandbox) -> BTreeSet<u16> {
    let mut text = String::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        if let Ok(mut file) = sandbox.fs().open(table).range(..4 << 20).await {
            let _ = file.read_to_string(&mut text).await;
        }
    }
    let port = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, DAEMON, ..] => None,
        [_, local, _, LISTENING, ..] => u16::from_str_radix(local.rsplit(':').next()?, 16).ok(),
        _ => None,
    };
    text.lines().filter_map(port).collect()
}

async fn fetch(sandbox: &Sandbox, Fetch { port, path, method, json, .. }: Fetch) -> Text {
    let request = Request::builder()
        .method(&*method.unwrap_or("GET".into()).to_uppercase())
        .uri(format!("/{}", path.unwrap_or_default().trim_start_matches('/')))
        .header("host", format!("localhost:{port}"));
    let request = json.iter().fold(request, |it, _| it.header("content-type", "application/json"));
    let request = request.body(Body::from(json.unwrap_or_default()));
    let request = request.map_err(|error| invalid("the request is wrong").caused_by(error))?;
    let stream = sandbox.connect(port).await.map_err(|error| {
        Failure::new(error.message(), "`list_processes` shows the ports that are open")
    })?;
    let broken = |error| invalid(format!("port {port} does not answer in HTTP")).caused_by(error);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, body) = sender.send_request(request).await.map_err(broken)?.into_parts();
    let mut excerpt = Excerpt::default();
    excerpt.add(format!("{}\n", head.status).as_bytes());
    for (name, value) in &head.headers {
        excerpt.add(&[name.as_str().as_bytes(), b": ", value.as_bytes(), b"\n"].concat());
    }
    excerpt.add(b"\n");
    let mut body = Body::new(body).into_data_stream();
    while let Some(data) = body.try_next().await.map_err(std::io::Error::other)? {
        excerpt.add(&data);
    }
    Ok(excerpt.text())
}

impl Tools {
    async fn attach(&self, sandbox: &str, process: u64) -> Result<Child, Failure> {
        let child = self.find(sandbox).await?.attach(process.to_string().parse()?).await;
        child.map_err(Failure::if_missing("`list_processes` shows those that there are"))
    }
}

#[tool_router(router = process_tools, vis = "pub(super)")]
impl Tools {
    /// Runs a command, and gives its status and the start and end of its output. For a server, use `start_process`.
    #[tool]
    async fn run_command(
        &self,
        Parameters(run): Parameters<Run>,
        cancelled: CancellationToken,
    ) -> Text {
        let seconds = run.timeout.unwrap_or(TIMEOUT).clamp(1, MAX_TIMEOUT);
        let mut command = command(&self.find(&run.sandbox).await?, in_bash(&run.command), run.cwd);
        let mut child = command.timeout(Duration::from_secs(seconds)).spawn().await?;
        let outputs =
            futures::future::try_join(gather(child.stdout.take()), gather(child.stderr.take()));
        let Some(outputs) = cancelled.run_until_cancelled(outputs).await else {
            child.kill().await?;
            return Err(Error::new(ErrorKind::Interrupted, "the command was cancelled").into());
        };
        let (stdout, stderr) = outputs?;
        let status = child.wait().await?;
        let status = match status.timed_out() {
            true => format!("killed after {seconds} s: raise `timeout`, or use `start_process`"),
            false => status.to_string(),
        };
        let outputs =
            [("stdout", stdout), ("stderr", stderr)].into_iter().filter(|it| !it.1.is_empty());
        Ok(outputs.fold(status, |all, (name, text)| format!("{all}\n<{name}>\n{text}</{name}>")))
    }

    /// Starts a command in the background, such as a server or a long build, and gives its number.
    #[tool]
    async fn start_process(&self, Parameters(start): Parameters<Start>) -> Text {
        let sandbox = self.find(&start.sandbox).await?;
        let mut command =
            command(&sandbox, format!("exec 2>&1; {}", in_bash(&start.command)), start.cwd);
        let child = command.stdin(Stdio::piped()).detached(true).spawn().await?;
        Ok(format!("Process {} has started. `read_output` gives what it prints.", child.id()))
    }

    /// Gives what a background process has printed, and says whether it has ended.
    #[tool(annotations(read_only_hint = true))]
    async fn read_output(
        &self,
        Parameters(follow): Parameters<Follow>,
        cancelled: CancellationToken,
    ) -> Text {
        let mut child = self.attach(&follow.sandbox, follow.process).await?;
        let mut output = child.stdout.take().ok_or_else(|| invalid("its output is not kept"))?;
        output.seek(follow.offset);
        let mut excerpt = Excerpt::default();
        let read = async {
            while let Some(data) = output.next().await {
                match data {
                    Err(error) if error.kind() == ErrorKind::Lagged => {
                        excerpt.add(b"[Some output is no longer kept.]\n");
                    }
                    data => excerpt.add(&data?),
                }
            }
            child.wait().await
        };
        let wait = Duration::from_secs(follow.wait.unwrap_or(WAIT).clamp(1, MAX_TIMEOUT));
        let state = match cancelled.run_until_cancelled(tokio::time::timeout(wait, read)).await {
            Some(Ok(status)) => format!("It has ended: {}.", status?),
            _ => format!("It is running. Read on with offset={}.", output.offset()),
        };
        Ok(format!("{}\n[{state}]", excerpt.text()))
    }

    /// Writes to the standard input of a background process.
    #[tool]
    async fn send_input(
        &self,
        Parameters(Input { sandbox, process, text }): Parameters<Input>,
    ) -> Text {
        let child = self.attach(&sandbox, process).await?;
        let sent = tokio::time::timeout(PATIENCE, child.send(text)).await;
        sent.map_err(|_| Failure::new("it has not read all of that", "write a file instead"))??;
        Ok("It was sent.".into())
    }

    /// Kills a background process, with all that it started.
    #[tool]
    async fn stop_process(
        &self,
        Parameters(OnProcess { sandbox, process }): Parameters<OnProcess>,
    ) -> Text {
        let mut child = self.attach(&sandbox, process).await?;
        child.kill().await?;
        Ok(format!("It has ended: {}.", child.wait().await?))
    }

    /// Lists the processes that you have started and that still run, and the TCP ports that are open.
    #[tool(annotations(read_only_hint = true))]
    async fn list_processes(
        &self,
        Parameters(OnSandbox { sandbox }): Parameters<OnSandbox>,
    ) -> Text {
        let sandbox = self.find(&sandbox).await?;
        let running = sandbox.processes().await?.into_iter().filter(|it| it.status.is_none());
        let processes = lines(running.map(|process| {
            let words = Vec::from_iter(process.command.iter().map(|it| it.to_string_lossy()));
            format!("{}: {}", process.id, line_in(&words.join(" ")))
        }));
        let ports = lines(listening_ports(&sandbox).await.iter().map(u16::to_string));
        Ok(format!("Processes:\n{processes}\n\nPorts:\n{ports}"))
    }

    /// Sends an HTTP request to a server in a sandbox, and gives the response.
    #[tool]
    async fn request_port(&self, Parameters(request): Parameters<Fetch>) -> Text {
        let sandbox = self.find(&request.sandbox).await?;
        let response = tokio::time::timeout(PATIENCE, fetch(&sandbox, request)).await;
        response.map_err(|_| Failure::new("the response took over 30 s", "see `read_output`"))?
    }
}
