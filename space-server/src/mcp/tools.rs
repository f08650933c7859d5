//! The tools. Their doc comments are what a model reads.

use std::time::Duration;

use futures::StreamExt;
use rmcp::{
    ErrorData,
    RoleServer,
    ServerHandler,
    // The macro `tool` finds the schema of a tool's arguments by this very name.
    handler::server::{tool::ToolCallContext, wrapper::Parameters},
    model::{CallToolRequestParams, CallToolResponse, ContentBlock, IntoContents},
    service::RequestContext,
    tool,
    tool_handler,
    tool_router,
};
use schemars::JsonSchema;
use serde::Deserialize;
use space_sandbox::{
    Checkpoint, CheckpointId, ChildOutput, CreateSandbox, Error, ErrorKind, FileKind, Fork,
    PutNote, Runtime, Sandbox, Submission, TakeCheckpoint,
};
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;

use super::excerpt::{Excerpt, HALF};
use crate::call::invalid;

const TIMEOUT: u64 = 120;
const MAX_TIMEOUT: u64 = 3600;

pub(super) struct Tools(pub(super) Runtime);

/// A failure is a result that the model reads, and not one of the protocol.
struct Failure(Error);

type Text = Result<String, Failure>;

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoContents for Failure {
    fn into_contents(self) -> Vec<ContentBlock> {
        Excerpt::of(self.0.to_string()).into_contents()
    }
}

macro_rules! arguments {
    ($($item:item)*) => {
        $(#[derive(Deserialize, JsonSchema)] #[serde(deny_unknown_fields)] $item)*
    };
}

arguments! {
    struct OnSandbox {
        /// The name of the sandbox.
        sandbox: String,
    }

    struct Create {
        /// A template from `list_sandboxes`, or the id of a checkpoint.
        template: String,
        /// A name for it, of letters, digits and `-`.
        name: String,
        /// A workspace to check out in /workspace.
        workspace: Option<String>,
    }

    struct Run {
        /// The name of the sandbox.
        sandbox: String,
        /// A shell line. Start a server with `nohup ... > log 2>&1 &`.
        command: String,
        /// The directory to run it in.
        cwd: Option<String>,
        /// The seconds after which it is killed: by default 120, and at most 3600.
        timeout: Option<u64>,
    }

    struct Read {
        /// The name of the sandbox.
        sandbox: String,
        /// An absolute path, or one from the working directory.
        path: String,
        /// The byte to start at.
        #[serde(default)]
        offset: u64,
    }

    struct Write {
        /// The name of the sandbox.
        sandbox: String,
        /// An absolute path, or one from the working directory.
        path: String,
        /// The whole text of the file.
        content: String,
    }

    struct List {
        /// The name of the sandbox.
        sandbox: String,
        /// An absolute path, or one from the working directory.
        path: String,
    }

    struct Save {
        /// The name of the sandbox.
        sandbox: String,
        /// A few words to know it by.
        label: Option<String>,
    }

    struct Branch {
        /// The name of the sandbox.
        sandbox: String,
        /// The name of the new sandbox.
        name: String,
        /// A checkpoint to go on from, in place of the present.
        checkpoint: Option<String>,
    }

    struct Rewind {
        /// The name of the sandbox.
        sandbox: String,
        /// An id from `checkpoint` or `list_checkpoints`.
        checkpoint: String,
    }

    struct Submit {
        /// The name of the sandbox.
        sandbox: String,
        /// The commit message.
        message: String,
    }

    struct Remember {
        /// A notebook that you may write in.
        notebook: String,
        /// What the note is about, in one line. A note with the same key is replaced.
        key: String,
        /// The note.
        text: String,
        /// Words to find it by.
        #[serde(default)]
        tags: Vec<String>,
    }

    struct Recall {
        /// Words to look for. With none, the latest notes are given.
        #[serde(default)]
        query: String,
    }
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    let text = Vec::from_iter(lines).join("\n");
    if text.is_empty() { "(none)".into() } else { Excerpt::of(text) }
}

async fn gather(output: Option<ChildOutput>) -> Result<String, Error> {
    let mut excerpt = Excerpt::default();
    let mut output = futures::stream::iter(output).flatten();
    while let Some(data) = output.next().await {
        excerpt.add(&data?);
    }
    Ok(excerpt.text())
}

impl Tools {
    async fn find(&self, name: &str) -> Result<Sandbox, Error> {
        self.0
            .sandboxes()
            .get(name)
            .await
            .map_err(|it| it.with_remedy("`list_sandboxes` shows yours"))
    }
}

#[tool_router]
impl Tools {
    /// Lists your sandboxes, the templates that you can start one from, and what you are permitted.
    #[tool(annotations(read_only_hint = true))]
    async fn list_sandboxes(&self) -> Text {
        let sandboxes = self.0.sandboxes().list().await?.into_iter();
        let sandboxes =
            sandboxes.map(|it| format!("{} ({})", it.name.unwrap_or(it.id.to_string()), it.state));
        let templates = self.0.templates().list().await?.into_iter().map(|it| it.name().into());
        let ceiling = self.0.agents().list().await?.into_values().map(|it| it.to_string());
        let [sandboxes, templates, ceiling] = [lines(sandboxes), lines(templates), lines(ceiling)];
        Ok(format!("Sandboxes:\n{sandboxes}\n\nTemplates:\n{templates}\n\nPermissions:\n{ceiling}"))
    }

    /// Starts a Linux machine of your own. It stays, with its files and processes, until it is removed.
    #[tool(annotations(destructive_hint = false))]
    async fn create_sandbox(
        &self,
        Parameters(Create { template, name, workspace }): Parameters<Create>,
    ) -> Text {
        let idle = space_sandbox::Idle::default().suspend_after(Duration::from_secs(900));
        let create = self.0.sandboxes().create(template).name(&name).idle(idle);
        workspace.into_iter().fold(create, CreateSandbox::workspace).await?;
        Ok(format!("The sandbox {name} is running."))
    }

    /// Removes a sandbox for good. Submit first, if its work in /workspace is to land.
    #[tool]
    async fn remove_sandbox(
        &self,
        Parameters(OnSandbox { sandbox }): Parameters<OnSandbox>,
    ) -> Text {
        let removed = self.find(&sandbox).await?.removal().keep_disk().await?;
        Ok(format!("The sandbox {sandbox} is gone.\n{removed}").trim_end().into())
    }

    /// Runs a shell line, and gives its status and the start and end of its output.
    #[tool]
    async fn run_command(
        &self,
        Parameters(run): Parameters<Run>,
        cancelled: CancellationToken,
    ) -> Text {
        let seconds = run.timeout.unwrap_or(TIMEOUT).clamp(1, MAX_TIMEOUT);
        let mut command = self.find(&run.sandbox).await?.shell(run.command);
        run.cwd.map(|cwd| command.current_dir(cwd));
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
            true => {
                format!("killed after {seconds} s: raise `timeout`, or run it in the background")
            }
            false => status.to_string(),
        };
        let outputs =
            [("stdout", stdout), ("stderr", stderr)].into_iter().filter(|it| !it.1.is_empty());
        Ok(outputs.fold(status, |all, (name, text)| format!("{all}\n<{name}>\n{text}</{name}>")))
    }

    /// Reads up to 16 KiB of a text file.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(
        &self,
        Parameters(Read { sandbox, path, offset }): Parameters<Read>,
    ) -> Text {
        let files = self.find(&sandbox).await?.fs();
        let mut data = Vec::new();
        let range = offset..=offset.saturating_add(2 * HALF as u64);
        files.open(&path).range(range).await?.read_to_end(&mut data).await?;
        if data.contains(&0) {
            let binary = invalid(format!("{path} is not text"));
            return Err(binary.with_remedy("look at it with `run_command`").into());
        } else if data.len() <= 2 * HALF {
            return Ok(String::from_utf8_lossy(&data).into());
        }
        // No character is cut in two.
        let end =
            (2 * HALF - 3..=2 * HALF).rfind(|at| data[*at] & 0xc0 != 0x80).unwrap_or(2 * HALF);
        let text = String::from_utf8_lossy(&data[..end]);
        let next = offset + end as u64;
        Ok(format!("{text}\n[There is more. Read on with offset={next}.]"))
    }

    /// Replaces a file, and makes the directories that it lacks.
    #[tool]
    async fn write_file(
        &self,
        Parameters(Write { sandbox, path, content }): Parameters<Write>,
    ) -> Text {
        self.find(&sandbox).await?.fs().write(&path, &content).await?;
        Ok(format!("{path} has {} bytes.", content.len()))
    }

    /// Lists a directory.
    #[tool(annotations(read_only_hint = true))]
    async fn list_files(&self, Parameters(List { sandbox, path }): Parameters<List>) -> Text {
        let files = self.find(&sandbox).await?.fs().list(path).await?;
        Ok(lines(files.iter().map(|file| match (file.kind, &file.target) {
            (FileKind::Directory, _) => format!("{}/", file.name.display()),
            (_, Some(target)) => format!("{} -> {}", file.name.display(), target.display()),
            _ => format!("{} ({} bytes)", file.name.display(), file.size),
        })))
    }

    /// Saves a sandbox's files, memory and processes, to rewind to or fork from. Do it before a risky step.
    #[tool(annotations(destructive_hint = false))]
    async fn checkpoint(&self, Parameters(Save { sandbox, label }): Parameters<Save>) -> Text {
        let take = self.find(&sandbox).await?.checkpoint();
        Ok(label.into_iter().fold(take, TakeCheckpoint::label).await?.id().to_string())
    }

    /// Lists a sandbox's checkpoints, the oldest first. Some are taken by themselves.
    #[tool(annotations(read_only_hint = true))]
    async fn list_checkpoints(
        &self,
        Parameters(OnSandbox { sandbox }): Parameters<OnSandbox>,
    ) -> Text {
        let line = |it: &Checkpoint| {
            let time = humantime::format_rfc3339_seconds(it.created());
            let content = if it.has_memory() { "with processes" } else { "disk only" };
            let label = it.label().unwrap_or_default();
            format!("{} {time} {} ({content}) {label}", it.id(), it.reason())
        };
        Ok(lines(self.find(&sandbox).await?.timeline().await?.iter().map(line)))
    }

    /// Copies a sandbox with its running processes, to try something without changing the original.
    #[tool(annotations(destructive_hint = false))]
    async fn fork(
        &self,
        Parameters(Branch { sandbox, name, checkpoint }): Parameters<Branch>,
    ) -> Text {
        let from = checkpoint.map(|id| id.parse::<CheckpointId>()).transpose()?;
        from.into_iter().fold(self.find(&sandbox).await?.fork().name(&name), Fork::from).await?;
        Ok(format!("The sandbox {name} is running."))
    }

    /// Returns a sandbox to a checkpoint. What it has submitted or sent out is not undone.
    #[tool]
    async fn rewind(&self, Parameters(Rewind { sandbox, checkpoint }): Parameters<Rewind>) -> Text {
        let rewind = self.find(&sandbox).await?.rewind(checkpoint.parse::<CheckpointId>()?);
        let rewound = rewind.report().await?;
        let undo = rewound.undo.as_ref().map(|it| format!(" To undo that, rewind to {}.", it.id()));
        Ok(format!("It was {rewound}.{}", undo.unwrap_or_default()))
    }

    /// Commits all changes in /workspace, and lands them on its branch, merged with the work of others.
    #[tool]
    async fn submit(&self, Parameters(Submit { sandbox, message }): Parameters<Submit>) -> Text {
        match self.find(&sandbox).await?.submit(message).await? {
            rejected @ Submission::Rejected { .. } => {
                let conflict = Error::new(ErrorKind::Conflict, rejected.to_string());
                Err(conflict
                    .with_remedy("call `sync`, edit the marked files, and submit again")
                    .into())
            }
            landed => Ok(landed.to_string()),
        }
    }

    /// Merges the work of others into /workspace, and names the files that have conflict markers.
    #[tool]
    async fn sync(&self, Parameters(OnSandbox { sandbox }): Parameters<OnSandbox>) -> Text {
        let synced = self.find(&sandbox).await?.sync().await?;
        Ok(format!(
            "It has merged {}. Files with conflicts:\n{}",
            synced.head,
            lines(synced.conflicts)
        ))
    }

    /// Keeps a note in long-term memory, where no rewind or removal touches it.
    #[tool(annotations(destructive_hint = false))]
    async fn remember(
        &self,
        Parameters(Remember { notebook, key, text, tags }): Parameters<Remember>,
    ) -> Text {
        let put = tags.into_iter().fold(self.0.notes().put(&notebook, &key, text), PutNote::tag);
        Ok(format!("That is version {} of the note.", put.await?))
    }

    /// Searches long-term memory, and gives the best notes first.
    #[tool(annotations(read_only_hint = true))]
    async fn recall(&self, Parameters(Recall { query }): Parameters<Recall>) -> Text {
        let notes = self.0.notes().search(query).limit(10).await?;
        Ok(lines(
            notes.iter().map(|note| format!("## {}/{}\n{}\n", note.notebook, note.key, note.text)),
        ))
    }
}

#[tool_handler(
    name = "space",
    instructions = "Each sandbox is a Linux machine of your own. Begin with `list_sandboxes`. \
                    You cannot change what it may reach: if a request is refused or held, tell the user."
)]
impl ServerHandler for Tools {
    /// A result also tells what has happened to its sandbox, such as a restart after a crash.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = request.arguments.as_ref();
        let name = arguments.and_then(|it| Some(it.get("sandbox")?.as_str()?.to_owned()));
        let call = ToolCallContext::new(self, request, context);
        let mut response = Self::tool_router().call(call).await?;
        if let (Some(name), CallToolResponse::Complete(result)) = (name, &mut response) {
            let notices = async { self.find(&name).await?.take_notices().await };
            let notices = notices.await.unwrap_or_default().into_iter();
            result
                .content
                .extend(notices.map(|it| ContentBlock::text(format!("Note on {name}: {it}"))));
        }
        Ok(response)
    }
}
