//! The repositories on the host that sandboxes work on together.

use std::path::PathBuf;

use space_api::{
    Pending, op,
    requests::{self, Nothing, OnWork, OnWorkspace, SecretValue, UpstreamBranch},
    types::absolute,
};
use space_core::{Result, SandboxId, Secret};

use crate::{Commit, Runtime, Submission, Workspace};

/// The workspaces of a namespace. They need Git 2.38 or later on the host.
#[derive(Clone, Debug)]
pub struct Workspaces(Runtime);

impl Runtime {
    /// The workspaces of the namespace.
    pub fn workspaces(&self) -> Workspaces {
        Workspaces(self.clone())
    }
}

impl Workspaces {
    /// Makes a workspace, named as a sandbox is. By default it is empty, with the branch `main`.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// runtime.workspaces().create("app").upstream("https://git.example.test/app.git").await?;
    /// let sandbox = runtime.sandboxes().create("python").workspace("app").branch("fix").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the name is taken, and `HostSetup` if the host has no Git that is new enough.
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
        self.0.call::<op::ListWorkspaces>(Nothing {}).await
    }

    /// Removes one that no sandbox has, with all the work that is saved in it.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.0.call::<op::RemoveWorkspace>(OnWorkspace { workspace: name.parse()? }).await
    }

    /// The work in progress that a sandbox last saved there. It outlives the sandbox.
    pub async fn saved_work(&self, name: &str, sandbox: SandboxId) -> Result<Option<Commit>> {
        self.0.call::<op::GetSavedWork>(OnWork { workspace: name.parse()?, sandbox }).await
    }

    /// Lands a branch of the upstream on the one of the same name, as a submission.
    pub fn pull(&self, name: impl Into<String>) -> PullWorkspace {
        PullWorkspace { runtime: self.0.clone(), name: name.into(), branch: None, token: None }
    }

    /// Moves a branch of the upstream forward to the one of the same name, and returns its head. If
    /// the upstream has moved on, this fails with [`Conflict`](crate::ErrorKind::Conflict).
    pub fn push(&self, name: impl Into<String>) -> PushWorkspace {
        PushWorkspace { runtime: self.0.clone(), name: name.into(), branch: None, token: None }
    }
}

macro_rules! exchange {
    ($(#[doc = $about:literal] $name:ident -> $reply:ty;)*) => {$(
        #[doc = $about]
        #[derive(Debug)]
        #[must_use = "nothing happens until this is awaited"]
        pub struct $name {
            runtime: Runtime,
            name: String,
            branch: Option<String>,
            token: Option<SecretValue>,
        }

        impl $name {
            /// By default the workspace's own [branch](Workspace::branch).
            pub fn branch(self, branch: impl Into<String>) -> Self {
                Self { branch: Some(branch.into()), ..self }
            }

            /// The upstream's password over HTTP. It is not stored. Without one, Git uses the
            /// credential helpers and keys of the runtime's user.
            pub fn token(self, token: impl Into<Secret>) -> Self {
                Self { token: Some(SecretValue(token.into())), ..self }
            }
        }

        impl IntoFuture for $name {
            type Output = Result<$reply>;
            type IntoFuture = Pending<$reply>;

            fn into_future(self) -> Self::IntoFuture {
                let Self { runtime, name, branch, token } = self;
                Box::pin(async move {
                    let branch = match branch {
                        Some(branch) => branch,
                        None => runtime.workspaces().get(&name).await?.branch,
                    };
                    let request =
                        UpstreamBranch { workspace: name.parse()?, branch: branch.parse()?, token };
                    runtime.call::<op::$name>(request).await
                })
            }
        }
    )*};
}

exchange! {
    /// The request of [`Workspaces::pull`]. Await it.
    PullWorkspace -> Submission;
    /// The request of [`Workspaces::push`]. Await it.
    PushWorkspace -> Commit;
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
        self.request.token = Some(SecretValue(token.into()));
        self
    }

    /// Takes a directory as it is now, with its uncommitted work and without its ignored files.
    /// Untracked credentials, such as `.env` and private keys, are [left out](Workspace::left_out) too.
    /// [`Sandbox::apply`](crate::Sandbox::apply) brings changes back.
    pub fn directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.request.directory = Some(absolute(path));
        self
    }

    /// Takes a file or a part of that directory even if it is ignored or a credential. The path is
    /// from the top of the directory.
    pub fn include(mut self, path: impl Into<PathBuf>) -> Self {
        self.request.include.push(path.into());
        self
    }
}

impl IntoFuture for CreateWorkspace {
    type Output = Result<Workspace>;
    type IntoFuture = Pending<Workspace>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.runtime.call::<op::CreateWorkspace>(self.request).await })
    }
}
