//! The repositories on the host that sandboxes work on together.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Result, SandboxId, Secret};
use space_git::{Commit, Submission};

use crate::{
    Pending, Runtime,
    api::{
        op,
        requests::{self, Exchange, Nothing, OnWork, OnWorkspace, Value, absolute},
    },
};

/// The workspaces of a namespace. They need Git 2.38 or later on the host.
#[derive(Clone, Debug)]
pub struct Workspaces(Runtime);

/// A Git repository on the host, of which sandboxes have [checkouts](crate::CreateSandbox::workspace).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Workspace {
    /// Its name.
    pub name: String,
    /// The bare repository, on the runtime's host. Any Git can clone it.
    pub path: PathBuf,
    /// The branch that a checkout is on by default.
    pub branch: String,
    /// The head of each branch.
    pub heads: BTreeMap<String, Commit>,
    /// The repository that it was taken from.
    pub upstream: Option<String>,
    /// The directory that it was taken from.
    pub directory: Option<PathBuf>,
}

impl Runtime {
    /// The workspaces of the namespace.
    pub fn workspaces(&self) -> Workspaces {
        Workspaces(self.clone())
    }
}

impl Workspaces {
    /// Makes a workspace, named as a sandbox is. By default it is empty, with the branch `main`.
    pub fn create(&self, name: impl Into<String>) -> CreateWorkspace {
        let request = requests::CreateWorkspace { workspace: name.into(), ..Default::default() };
        CreateWorkspace { runtime: self.0.clone(), request }
    }

    /// The workspace of this name, as it is now.
    pub async fn get(&self, name: &str) -> Result<Workspace> {
        self.0.call::<op::GetWorkspace>(OnWorkspace { workspace: name.parse()? }).await
    }

    /// Every workspace, in order of name.
    pub async fn list(&self) -> Result<Vec<Workspace>> {
        self.0.call::<op::Workspaces>(Nothing {}).await
    }

    /// Removes one that no sandbox has, with all the work that is saved in it.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.0.call::<op::RemoveWorkspace>(OnWorkspace { workspace: name.parse()? }).await
    }

    /// The work in progress that a sandbox last saved there. It outlives the sandbox.
    pub async fn saved_work(&self, name: &str, sandbox: SandboxId) -> Result<Option<Commit>> {
        self.0.call::<op::SavedWork>(OnWork { workspace: name.parse()?, sandbox }).await
    }

    /// Lands a branch of the upstream on the one of the same name, as a submission.
    ///
    /// The `token` is the password over HTTP, and is not stored. Without one, Git uses the credential
    /// helpers and keys of the runtime's user.
    pub async fn pull(
        &self,
        name: &str,
        branch: &str,
        token: Option<Secret>,
    ) -> Result<Submission> {
        self.0.call::<op::PullWorkspace>(exchange(name, branch, token)?).await
    }

    /// Moves a branch of the upstream forward to the one of the same name, and returns its head. If
    /// the upstream has moved on, this fails with [`Conflict`](crate::ErrorKind::Conflict).
    pub async fn push(&self, name: &str, branch: &str, token: Option<Secret>) -> Result<Commit> {
        self.0.call::<op::PushWorkspace>(exchange(name, branch, token)?).await
    }
}

fn exchange(name: &str, branch: &str, token: Option<Secret>) -> Result<Exchange> {
    Ok(Exchange { workspace: name.parse()?, branch: branch.parse()?, token: token.map(Value) })
}

/// The request of [`Workspaces::create`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct CreateWorkspace {
    runtime: Runtime,
    request: requests::CreateWorkspace,
}

impl CreateWorkspace {
    /// Takes the branches and tags of the repository at a path or a URL. That can name any file or
    /// server that the host reaches, so check text that comes from someone else.
    pub fn upstream(mut self, location: impl Into<String>) -> Self {
        let location = location.into();
        // To Git, a colon before any slash makes it a URL.
        let is_url = location.split('/').next().is_some_and(|start| start.contains(':'));
        let path = || absolute(&location).to_string_lossy().into_owned();
        self.request.upstream = Some(if is_url { location.clone() } else { path() });
        self
    }

    /// The upstream's password over HTTP. It is not stored.
    pub fn token(mut self, token: impl Into<Secret>) -> Self {
        self.request.token = Some(Value(token.into()));
        self
    }

    /// Takes a directory as it is now, with its uncommitted work and without its ignored files.
    /// [`Sandbox::apply`](crate::Sandbox::apply) brings changes back.
    pub fn directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.request.directory = Some(absolute(path));
        self
    }
}

impl IntoFuture for CreateWorkspace {
    type Output = Result<Workspace>;
    type IntoFuture = Pending<Workspace>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.runtime.call::<op::MakeWorkspace>(self.request).await })
    }
}
