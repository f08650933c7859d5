//! `space workspace`, the commands on a checkout, and the options that give one.

use std::{
    hash::{BuildHasher, RandomState},
    io::Write,
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use serde_json::json;
use space_sandbox::{
    CreateSandbox, ErrorKind, PullWorkspace, PushWorkspace, Result, Runtime, Sandbox, Submission,
    Workspace, Workspaces,
};

use crate::{
    access::from_shell,
    output::{Output, plain, plain_lines, remark, table},
};

/// The status of a command that has found a conflict.
const CONFLICT: u8 = 1;

#[derive(Clone, Debug, Default, Args)]
pub(crate) struct Checkout {
    /// Check a workspace out in /workspace: its name, or the path or URL of a repository
    #[arg(long, value_name = "REPO")]
    workspace: Option<String>,
    /// Bring a directory into /workspace, with its uncommitted work and without its ignored files
    #[arg(long, value_name = "PATH", conflicts_with = "workspace")]
    dir: Option<PathBuf>,
    /// The branch to work on
    #[arg(long)]
    branch: Option<String>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum WorkspaceAction {
    /// Make a workspace, empty or from a repository
    Create {
        name: String,
        /// The path or URL of its upstream
        #[arg(long, value_name = "REPO")]
        from: Option<String>,
        #[arg(long = "token-env", value_name = "VARIABLE", help = TOKEN)]
        token: Option<String>,
    },
    /// List the workspaces
    Ls,
    /// Remove a workspace, with all the work that is saved in it
    Rm { name: String },
    /// Land a branch of the upstream
    Pull(Exchange),
    /// Move a branch of the upstream forward
    Push(Exchange),
}

const TOKEN: &str = "This shell's variable that has the upstream's password";

#[derive(Debug, Args)]
pub(crate) struct Exchange {
    name: String,
    /// By default the workspace's own
    #[arg(long)]
    branch: Option<String>,
    #[arg(long = "token-env", value_name = "VARIABLE", help = TOKEN)]
    token: Option<String>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum WorkAction {
    /// Commit a sandbox's changes, and land them on its branch. Exits with 1 on a conflict
    Submit {
        name: String,
        #[arg(short, long)]
        message: String,
    },
    /// Bring others' work into a sandbox. Exits with 1 if that leaves conflict markers
    Sync { name: String },
    /// Print what a sandbox has changed, as a patch
    Diff { name: String },
    /// Make those changes in the directory that was given with --dir. Exits with 1 on a conflict
    Apply { name: String },
}

/// A name from the end of a path or a URL, that no other workspace is likely to have.
fn name_for(location: &Path) -> String {
    let last = location.file_stem().unwrap_or_default().to_string_lossy();
    let last: String = last.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    let unique = RandomState::new().hash_one(location) >> 32;
    format!("{last}-{unique:08x}").trim_start_matches('-').into()
}

/// The workspace that has this name or this upstream, which is made if need be.
async fn find(workspaces: &Workspaces, repository: &str) -> Result<String> {
    if !repository.contains(['/', ':']) && !repository.starts_with('.') {
        match workspaces.get(repository).await {
            Err(error) if error.kind() == ErrorKind::NotFound && Path::new(repository).exists() => {
            }
            found => return Ok(found?.name),
        }
    }
    let location = std::fs::canonicalize(repository).unwrap_or(repository.into());
    let is_meant = |it: &Workspace| it.upstream.as_deref() == location.to_str();
    if let Some(known) = workspaces.list().await?.into_iter().find(is_meant) {
        return Ok(known.name);
    }
    Ok(workspaces.create(name_for(&location)).upstream(location.to_string_lossy()).await?.name)
}

impl Checkout {
    /// Creates the sandbox. A workspace that was made for a directory goes again if that fails.
    pub(crate) async fn create(&self, runtime: &Runtime, create: CreateSandbox) -> Result<Sandbox> {
        let workspaces = runtime.workspaces();
        let create = self.branch.iter().fold(create, CreateSandbox::branch);
        match (&self.workspace, &self.dir) {
            (Some(repository), _) => create.workspace(find(&workspaces, repository).await?).await,
            (None, Some(path)) => {
                let name = name_for(&std::path::absolute(path)?);
                workspaces.create(&name).directory(path).await?;
                let created = create.workspace(&name).await;
                if created.is_err() {
                    let _ = workspaces.remove(&name).await;
                }
                created
            }
            (None, None) => create.await,
        }
    }

    /// Leaves the work of `space run` on a branch, and removes the sandbox.
    pub(crate) async fn finish(&self, runtime: &Runtime, sandbox: &Sandbox) -> Result<()> {
        if self.workspace.is_none() && self.dir.is_none() {
            return Ok(());
        }
        let workspace = sandbox.inspect().await?.workspace.unwrap_or_default();
        let branch = format!("space/{}", &sandbox.id().hex()[..8]);
        let kept = match sandbox.keep_work(&branch).await {
            // An agent's work is saved as the sandbox is removed.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(()),
            kept => kept?,
        };
        if let Some(repository) = &kept {
            remark(format!("the work is on the branch {branch} of {}", repository.display()));
        }
        sandbox.remove().await?;
        let workspaces = runtime.workspaces();
        if self.dir.is_some() && kept != Some(workspaces.get(&workspace).await?.path) {
            workspaces.remove(&workspace).await?;
        }
        Ok(())
    }
}

fn show(submission: &Submission, output: &Output) -> u8 {
    output.show(submission, plain_lines(submission));
    if matches!(submission, Submission::Rejected { .. }) { CONFLICT } else { 0 }
}

pub(crate) async fn manage(
    workspaces: &Workspaces,
    action: WorkspaceAction,
    output: &Output,
) -> Result<u8> {
    match action {
        WorkspaceAction::Create { name, from, token } => {
            let create =
                from.into_iter().fold(workspaces.create(name), |it, from| it.upstream(from));
            let token = token.as_deref().map(from_shell).transpose()?;
            let workspace = token.into_iter().fold(create, |it, token| it.token(token)).await?;
            output.show(&workspace, workspace.path.display());
        }
        WorkspaceAction::Ls => {
            let all = workspaces.list().await?;
            let row = |it: &Workspace| {
                let from = it.directory.as_ref().map(|path| path.display().to_string());
                let from = from.or(it.upstream.clone()).unwrap_or_default();
                [it.name.clone(), it.branch.clone(), from, it.path.display().to_string()]
            };
            output.show(&all, table(["NAME", "BRANCH", "FROM", "PATH"], all.iter().map(row)));
        }
        WorkspaceAction::Rm { name } => {
            workspaces.remove(&name).await?;
            output.show(&json!({ "removed": name }), "");
        }
        WorkspaceAction::Pull(ref exchange) | WorkspaceAction::Push(ref exchange) => {
            let Exchange { name, branch, token } = exchange;
            let token = token.as_deref().map(from_shell).transpose()?;
            if matches!(action, WorkspaceAction::Pull(_)) {
                let pull = branch.iter().fold(workspaces.pull(name), PullWorkspace::branch);
                return Ok(show(
                    &token.into_iter().fold(pull, PullWorkspace::token).await?,
                    output,
                ));
            }
            let push = branch.iter().fold(workspaces.push(name), PushWorkspace::branch);
            let head = token.into_iter().fold(push, PushWorkspace::token).await?;
            output.show(&json!({ "head": head }), head.as_str());
        }
    }
    Ok(0)
}

impl WorkspaceAction {
    pub(crate) fn token(&self) -> Option<&str> {
        match self {
            Self::Create { token, .. }
            | Self::Pull(Exchange { token, .. })
            | Self::Push(Exchange { token, .. }) => token.as_deref(),
            Self::Ls | Self::Rm { .. } => None,
        }
    }
}

pub(crate) async fn work(runtime: &Runtime, action: WorkAction, output: &Output) -> Result<u8> {
    use WorkAction::*;
    let (Submit { name, .. } | Sync { name } | Diff { name } | Apply { name }) = &action;
    let sandbox = runtime.sandboxes().get(name).await?;
    let has_conflict = match action {
        Submit { message, .. } => return Ok(show(&sandbox.submit(message).await?, output)),
        Sync { .. } => {
            let synced = sandbox.sync().await?;
            let conflicts =
                synced.conflicts.iter().map(|path| format!("\nconflict: {}", plain(path)));
            output.show(&synced, format!("at {:.12}{}", synced.head, String::from_iter(conflicts)));
            !synced.conflicts.is_empty()
        }
        Diff { .. } => {
            let patch = sandbox.diff().await?;
            let text = String::from_utf8_lossy(&patch);
            match output.json || std::io::IsTerminal::is_terminal(&std::io::stdout()) {
                true => output.show(&json!({ "patch": text }), plain_lines(text.trim_end())),
                false => drop(std::io::stdout().write_all(&patch)),
            }
            false
        }
        Apply { .. } => {
            let applied = sandbox.apply().await?;
            let paths = applied.paths.iter().map(|path| plain(path));
            let lines: Vec<_> = paths.chain(applied.conflicts.iter().map(plain_lines)).collect();
            output.show(&applied, lines.join("\n"));
            !applied.conflicts.is_empty()
        }
    };
    Ok(if has_conflict { CONFLICT } else { 0 })
}
