//! Creates, finds and lists sandboxes.

use std::{fmt::Display, time::Duration};

use space_api::{
    Operation, Pending, op,
    requests::{self, Create, Nothing, OnSandbox},
};
use space_core::{CheckpointId, Permissions, PullPolicy, Result, uninterrupted};

use crate::{
    Checkpoint, Runtime, Sandbox, SandboxInfo, Template,
    setters::{access_setters, choice_setters, size_setters},
};

/// The sandboxes of a namespace.
#[derive(Clone, Debug)]
pub struct Sandboxes(pub(crate) Runtime);

impl Runtime {
    /// The sandboxes of the namespace.
    pub fn sandboxes(&self) -> Sandboxes {
        Sandboxes(self.clone())
    }

    /// Makes a call that returns a counted handle. It cannot be cancelled, so the count never leaks.
    pub(crate) async fn call_for_handle<O: Operation<Reply = SandboxInfo>>(
        &self,
        request: O::Request,
    ) -> Result<Sandbox> {
        let runtime = self.clone();
        uninterrupted(async move { Sandbox::new(&runtime, runtime.call::<O>(request).await?) })
            .await
    }
}

impl Sandboxes {
    /// Starts a sandbox from a [`Template`], a [`Checkpoint`], or text that names a [`Source`].
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// use space_sandbox::Size;
    ///
    /// let sandbox = runtime.sandboxes().create("python:3.12-slim").name("analyst").memory(Size::gib(1)).await?;
    /// assert_eq!(sandbox.name(), Some("analyst"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such template, checkpoint or image, and `AlreadyExists` if the name is
    /// taken. `QuotaExceeded`, `HostFull` or `StorageFull` if there is no room. `Incompatible` if this
    /// host cannot restore a checkpoint's memory. A call that fails leaves no sandbox.
    pub fn create(&self, source: impl Into<Source>) -> CreateSandbox {
        self.create_from(requests::Source::Text(self.0.locate(source.into().0)))
    }

    pub(crate) fn create_from(&self, source: requests::Source) -> CreateSandbox {
        CreateSandbox { runtime: self.0.clone(), request: Create::of(source) }
    }

    /// A handle to the sandbox with this name or id. This does not wake it.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// let sandbox = runtime.sandboxes().get("analyst").await?;
    /// println!("{} is {:?}", sandbox.id(), sandbox.state().await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if the namespace has no such sandbox, and `PermissionDenied` if another agent holds
    /// it.
    pub async fn get(&self, sandbox: impl Display) -> Result<Sandbox> {
        let request = OnSandbox { sandbox: sandbox.to_string().parse()? };
        self.0.call_for_handle::<op::AcquireHandle>(request).await
    }

    /// Every sandbox, the oldest first.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// for info in runtime.sandboxes().list().await? {
    ///     println!("{} {:?}", info.id, info.state);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn list(&self) -> Result<Vec<SandboxInfo>> {
        self.0.call::<op::ListSandboxes>(Nothing {}).await
    }
}

/// What a sandbox starts from.
///
/// As text it is a template's name, a checkpoint's id, or an image:
///
/// - A registry reference that has a tag or a slash, such as `python:3.12-slim`, or `docker://NAME`.
/// - `oci:DIR[:TAG]`, a directory in the OCI layout.
/// - `docker-archive:FILE[:TAG]`, from `docker save`.
/// - `tar:FILE`, a root filesystem, plain or compressed with gzip, zstd or xz.
///
/// Such text can name files of the host, so check any that comes from someone else.
#[derive(Clone, Debug)]
pub struct Source(pub(crate) String);

impl From<&Template> for Source {
    fn from(template: &Template) -> Self {
        template.name().into()
    }
}

impl From<&Checkpoint> for Source {
    fn from(checkpoint: &Checkpoint) -> Self {
        checkpoint.id().into()
    }
}

impl From<CheckpointId> for Source {
    fn from(id: CheckpointId) -> Self {
        id.to_string().into()
    }
}

impl From<&str> for Source {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<&String> for Source {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<String> for Source {
    fn from(text: String) -> Self {
        Self(text)
    }
}

/// The request of [`Sandboxes::create`]. Await it.
///
/// Sizes default to the template's. The first sandbox of a new size boots the template again.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct CreateSandbox {
    runtime: Runtime,
    request: Create,
}

impl CreateSandbox {
    size_setters!();
    choice_setters!();
    access_setters!(
        "What it may reach. By default nothing, or all that its permissions or its agent's ceiling name."
    );

    /// A name that no other sandbox of the namespace has, which makes it durable by default. It has 1
    /// to 63 letters, digits, `-`, `_` and `.`, and begins with a letter or a digit.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.request.name = Some(name.into());
        self
    }

    /// When the registry is asked for its image. By default as [`Network::pull`](crate::Network::pull) says.
    pub fn pull(mut self, policy: PullPolicy) -> Self {
        self.request.pull = Some(policy);
        self
    }

    /// Whether it outlives its handles and its runtime.
    pub fn durable(mut self, durable: bool) -> Self {
        self.request.durable = Some(durable);
        self
    }

    /// Makes a retry safe: while the sandbox exists, the same request with the same key gives that
    /// sandbox, and another fails with [`Conflict`](crate::ErrorKind::Conflict). Up to 256 bytes.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.request.key = Some(key.into());
        self
    }

    /// Sets a variable for its commands. The value is saved in its checkpoints, so keep secrets out.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.settings.env.insert(name.into(), value.into());
        self
    }

    /// Who runs its commands and file calls: `user` or `user:group`, by name or number.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.request.settings.user = Some(user.into());
        self
    }

    /// Where its commands and relative paths start. It is made if it is missing.
    pub fn workdir(mut self, workdir: impl Into<String>) -> Self {
        self.request.settings.workdir = Some(workdir.into());
        self
    }

    /// Gives it a checkout of a [`Workspace`](crate::Workspace) in `/workspace`, which becomes its
    /// default working directory. The image needs `git`. A checkout that its source has is kept.
    pub fn workspace(mut self, name: impl Into<String>) -> Self {
        self.request.checkout.workspace = Some(name.into());
        self
    }

    /// The branch that it works on. A new one begins from the workspace's default.
    pub fn branch(mut self, branch: impl Into<String>) -> Self {
        self.request.checkout.branch = Some(branch.into());
        self
    }

    /// Makes its [`workspace`](Self::workspace), which must have come from a directory, go with it,
    /// unless that has the only copy of any work. However the sandbox is removed, also after this
    /// program was killed, its changes are first [put on](Sandbox::keep_work) its
    /// [`work_branch`](crate::SandboxId::work_branch). This needs an admin.
    pub fn owns_workspace(mut self) -> Self {
        self.request.checkout.owns_workspace = true;
        self
    }

    /// How often its work in progress is [saved](Sandbox::save_work). By default every minute.
    pub fn save_work_every(mut self, interval: Duration) -> Self {
        self.request.checkout.save_every = Some(interval);
        self
    }

    /// The most that it and its forks may ever do. Without this or an agent, it has all branches and
    /// paths of its workspace, and no notebook.
    pub fn permissions(mut self, permissions: Permissions) -> Self {
        self.request.permissions = Some(permissions);
        self
    }

    /// Boots a checkpoint's disk, without its memory and processes. This works on any backend, and
    /// with other CPUs and memory or a larger disk.
    pub fn cold_boot(mut self) -> Self {
        self.request.cold_boot = true;
        self
    }

    /// How long to wait for room in the host's [memory budget](crate::RuntimeBuilder::memory_budget),
    /// before it fails with [`HostFull`](crate::ErrorKind::HostFull). By default it does not wait.
    pub fn wait(mut self, timeout: Duration) -> Self {
        self.request.wait = Some(timeout);
        self
    }
}

impl IntoFuture for CreateSandbox {
    type Output = Result<Sandbox>;
    type IntoFuture = Pending<Sandbox>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(
            async move { self.runtime.call_for_handle::<op::CreateSandbox>(self.request).await },
        )
    }
}
