//! The tools for whole sandboxes, their history, workspaces and notes. Their doc comments are what a model reads.

use std::time::Duration;

// The macro `tool` finds the schema of a tool's arguments by the very name `Parameters`.
use rmcp::{handler::server::wrapper::Parameters, tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use space_sandbox::{
    Checkpoint, CheckpointId, CreateSandbox, Fork, PutNote, Submission, TakeCheckpoint,
};

use super::{
    DEFAULT_TEMPLATE, Tools, arguments,
    excerpt::lines,
    failure::{Failure, Text},
};

arguments! {
    pub(super) struct OnSandbox {
        /// The name of the sandbox.
        pub(super) sandbox: String,
    }

    struct Create {
        /// A template from `list_sandboxes`, or the id of a checkpoint. By default the template `default`.
        template: Option<String>,
        /// A name for it, of letters, digits and `-`.
        name: String,
        /// A workspace to check out in /workspace.
        workspace: Option<String>,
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

#[tool_router(router = sandbox_tools, vis = "pub(super)")]
impl Tools {
    /// Lists your sandboxes, the templates that you can start one from, and what you are permitted.
    #[tool(annotations(read_only_hint = true))]
    async fn list_sandboxes(&self) -> Text {
        let sandboxes = self.runtime.sandboxes().list().await?.into_iter();
        let sandboxes =
            sandboxes.map(|it| format!("{} ({})", it.name.unwrap_or(it.id.to_string()), it.state));
        let templates =
            self.runtime.templates().list().await?.into_iter().map(|it| it.name().into());
        let unbuilt = self.default_image.iter().map(|_| DEFAULT_TEMPLATE.to_owned());
        let templates = std::collections::BTreeSet::from_iter(templates.chain(unbuilt));
        let ceiling = self.runtime.agents().list().await?.into_values().map(|it| it.to_string());
        let [sandboxes, templates, ceiling] = [lines(sandboxes), lines(templates), lines(ceiling)];
        Ok(format!("Sandboxes:\n{sandboxes}\n\nTemplates:\n{templates}\n\nPermissions:\n{ceiling}"))
    }

    /// Starts a Linux machine of your own. It stays, with its files and processes, until it is removed.
    #[tool(annotations(destructive_hint = false))]
    async fn create_sandbox(
        &self,
        Parameters(Create { template, name, workspace }): Parameters<Create>,
    ) -> Text {
        let template = template.unwrap_or(DEFAULT_TEMPLATE.into());
        if let Some(image) = self.default_image.as_ref().filter(|_| template == DEFAULT_TEMPLATE) {
            image.build().await?;
        }
        let idle = space_sandbox::Idle::default().suspend_after(Duration::from_secs(900));
        let create = self.runtime.sandboxes().create(template).name(&name).idle(idle);
        let created = workspace.into_iter().fold(create, CreateSandbox::workspace).await;
        created.map_err(Failure::if_missing("`list_sandboxes` shows what you can start from"))?;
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
                let advice = "call `sync`, edit the marked files, and submit again";
                Err(Failure::new(rejected.to_string(), advice))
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
        let put =
            tags.into_iter().fold(self.runtime.notes().put(&notebook, &key, text), PutNote::tag);
        Ok(format!("That is version {} of the note.", put.await?))
    }

    /// Searches long-term memory, and gives the best notes first.
    #[tool(annotations(read_only_hint = true))]
    async fn recall(&self, Parameters(Recall { query }): Parameters<Recall>) -> Text {
        let notes = self.runtime.notes().search(query).limit(10).await?;
        Ok(lines(
            notes.iter().map(|note| format!("## {}/{}\n{}\n", note.notebook, note.key, note.text)),
        ))
    }
}
