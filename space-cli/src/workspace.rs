//! `space workspace`, the commands on a checkout, and the options that give one.

use std::{
    hash::{BuildHasher, RandomState},
    io::Write,
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use serde_json::json;
use space_sandbox::{
    CreateSandbox, CreateWorkspace, ErrorKind, PullWorkspace, PushWorkspace, Result, Runtime,
    Sandbox, State, Submission, Workspace, Workspaces,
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
    /// Bring a directory into /workspace, with its uncommitted work and without its ignored files.
    /// With --url it is a directory on the server's host, and needs an admin's key
    #[arg(long, value_name = "PATH", conflicts_with = "workspace")]
    dir: Option<PathBuf>,
    /// Bring this part of --dir too, though it is ignored, or a credential such as .env
    #[arg(long, value_name = "PATH", requires = "dir")]
    include: Vec<PathBuf>,
    /// The branch to work on
    #[arg(long)]
    branch: Option<String>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum WorkspaceAction {
    /// Make a workspace, empty or from a repository
    Create {
        /// The workspace's name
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
    Rm {
        /// The workspace's name
        name: String,
    },
    /// Merge a branch of the upstream repository into the workspace
    Pull(Exchange),
    /// Push a branch to the upstream repository (fast-forward only)
    Push(Exchange),
}

const TOKEN: &str = "This shell's variable that has the upstream's password";

#[derive(Debug, Args)]
pub(crate) struct Exchange {
    /// The workspace's name
    name: String,
    /// The branch [default: the workspace's default branch]
    #[arg(long)]
    branch: Option<String>,
    #[arg(long = "token-env", value_name = "VARIABLE", help = TOKEN)]
    token: Option<String>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum WorkAction {
    /// Commit a sandbox's changes, and land them on its branch. Exits with 1 on a conflict
    Submit {
        /// The sandbox's name or id
        name: String,
        /// The commit's message
        #[arg(short, long)]
        message: String,
    },
    /// Bring others' work into a sandbox. Exits with 1 if that leaves conflict markers
    Sync {
        /// The sandbox's name or id
        name: String,
    },
    /// Print what a sandbox has changed and is not applied or submitted, as a patch
    Diff {
        /// The sandbox's name or id
        name: String,
    },
    /// Make a sandbox's changes in the directory that was given with --dir. Exits with 1 on a conflict
    Apply {
        /// The sandbox's name or id
        name: String,
    },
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
    /// The workspace to check out, which is made if need be.
    pub(crate) async fn workspace(&self, runtime: &Runtime) -> Result<Option<String>> {
        let workspaces = runtime.workspaces();
        let path = match (&self.workspace, &self.dir) {
            (Some(repository), _) => return find(&workspaces, repository).await.map(Some),
            (None, Some(path)) => path,
            (None, None) => return Ok(None),
        };
        let create = workspaces.create(name_for(&std::path::absolute(path)?)).directory(path);
        let workspace = self.include.iter().fold(create, CreateWorkspace::include).await?;
        for path in &workspace.left_out {
            remark(match path.ends_with('/') {
                true => format!("left out {}, which is a submodule", plain(path)),
                false => {
                    format!("left out {}, which is a credential: --include brings it", plain(path))
                }
            });
        }
        Ok(Some(workspace.name))
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.dir.is_some()
    }

    /// Removes a workspace that was made for a directory. That fails while a sandbox has it.
    pub(crate) async fn discard(&self, runtime: &Runtime, workspace: Option<&str>) -> Result<()> {
        match workspace.filter(|_| self.dir.is_some()) {
            Some(workspace) => runtime.workspaces().remove(workspace).await,
            None => Ok(()),
        }
    }

    /// Creates the sandbox. A workspace that was made for a directory goes again if that fails.
    pub(crate) async fn create(
        &self,
        runtime: &Runtime,
        create: CreateSandbox,
        workspace: Option<&str>,
    ) -> Result<Sandbox> {
        let create = self.branch.iter().fold(create, CreateSandbox::branch);
        let created = workspace.into_iter().fold(create, CreateSandbox::workspace).await;
        if created.is_err() {
            let _ = self.discard(runtime, workspace).await;
        }
        created
    }

    /// Leaves the work of `space run` on a branch, removes the sandbox, and says where the work is.
    pub(crate) async fn finish(
        &self,
        runtime: &Runtime,
        sandbox: &Sandbox,
        workspace: &str,
        output: &Output,
    ) -> Result<()> {
        // The disk of a VM that has died has the work.
        if sandbox.state().await? == State::Failed && sandbox.resume().await.is_ok() {
            output.notices(sandbox).await;
        }
        let branch = sandbox.id().work_branch();
        let kept = match sandbox.keep_work(&branch).await {
            Ok(kept) => kept,
            Err(error) => {
                output.about(sandbox, sandbox.removal().keep_disk().await?);
                // Only an admin makes branches, and the work of others stays in the workspace.
                let is_refused = error.kind() == ErrorKind::PermissionDenied && self.dir.is_none();
                return if is_refused { Ok(()) } else { Err(error) };
            }
        };
        if let Some(repository) = &kept {
            remark(format!("the work is on the branch {branch} of {}", repository.display()));
        }
        output.notices(sandbox).await;
        output.about(sandbox, sandbox.removal().keep_disk().await?);
        if self.is_directory()
            && let Ok(Workspace { path, .. }) = runtime.workspaces().get(workspace).await
            && kept.as_ref() != Some(&path)
        {
            let log = format!("git -C {} log --all", path.display());
            remark(format!("the workspace {workspace} stays, as it has more work: see `{log}`"));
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

impl WorkAction {
    pub(crate) fn sandbox(&self) -> &str {
        use WorkAction::*;
        let (Submit { name, .. } | Sync { name } | Diff { name } | Apply { name }) = self;
        name
    }
}

pub(crate) async fn work(runtime: &Runtime, action: WorkAction, output: &Output) -> Result<u8> {
    use WorkAction::*;
    let sandbox = runtime.sandboxes().get(action.sandbox()).await?;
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
            output.notices(&sandbox).await;
            let applied = sandbox.apply().await?;
            let kinds = [
                ("added", &applied.added),
                ("changed", &applied.changed),
                ("deleted", &applied.deleted),
            ];
            let paths = kinds.into_iter().flat_map(|(kind, paths)| {
                paths.iter().map(move |path| format!("{kind:8}{}", plain(path)))
            });
            let lines: Vec<_> = paths.chain(applied.conflicts.iter().map(plain_lines)).collect();
            output.show(&applied, lines.join("\n"));
            if !applied.conflicts.is_empty() {
                remark(
                    "no file was changed: make your side, `present`, and the sandbox's, `proposed`, agree in these places",
                );
            } else if lines.is_empty() {
                remark("there is nothing new to apply");
            }
            !applied.conflicts.is_empty()
        }
    };
    Ok(if has_conflict { CONFLICT } else { 0 })
}
