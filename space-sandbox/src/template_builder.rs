//! The steps and the settings of a template that is to be built.

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use space_api::{
    OutputListener, Pending, op,
    requests::{Build, Instruction},
    settings::Settings,
    types::absolute,
};
use space_core::{PullPolicy, Result};

use crate::{
    Runtime, Template,
    setters::{access_setters, size_setters},
};

/// The request of [`Templates::build`](crate::Templates::build). Await it.
///
/// Steps run in order, in a VM. The disk after each is cached by the image's content, the steps so
/// far and the content that they copied, so a rebuild begins at the first change. By default the
/// template's sandboxes have 1 CPU, 512 MiB of memory and 4 GiB of disk.
#[must_use = "nothing happens until this is awaited"]
pub struct BuildTemplate {
    runtime: Runtime,
    request: Build,
    listener: Option<OutputListener>,
}

impl BuildTemplate {
    pub(crate) fn new(runtime: Runtime, name: String) -> Self {
        Self { runtime, request: Build { name, ..Build::default() }, listener: None }
    }

    size_setters!();
    access_setters!(
        "What its steps and its start command may reach. Its sandboxes do not inherit this."
    );

    /// The image or the template to start from, written as a [`Source`](crate::Source) is. It takes
    /// the place of a Dockerfile's `FROM`.
    pub fn image(mut self, source: impl Into<String>) -> Self {
        self.request.image = Some(self.runtime.locate(source.into()));
        self
    }

    /// When the registry is asked for its image. By default as [`Network::pull`](crate::Network::pull) says.
    pub fn pull(mut self, policy: PullPolicy) -> Self {
        self.request.pull = Some(policy);
        self
    }

    /// A single-stage Dockerfile, whose steps come before any others.
    pub fn dockerfile(mut self, path: impl Into<PathBuf>) -> Self {
        self.request.dockerfile = Some(absolute(path));
        self
    }

    /// The only directory that the Dockerfile can copy from. By default the one that holds it.
    pub fn context(mut self, directory: impl Into<PathBuf>) -> Self {
        self.request.context = Some(absolute(directory));
        self
    }

    /// The value of one of the Dockerfile's `ARG`s.
    pub fn build_arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.arguments.insert(name.into(), value.into());
        self
    }

    fn step(mut self, step: Instruction) -> Self {
        self.request.steps.push(step);
        self
    }

    /// Runs a shell line, which must succeed. Jobs that it leaves in the background are killed.
    pub fn run(self, line: impl Into<String>) -> Self {
        self.step(Instruction::Run(line.into()))
    }

    /// As [`run`](Self::run), but as this `user` or `user:group`, who is not kept for later steps.
    pub fn run_as(self, user: impl Into<String>, line: impl Into<String>) -> Self {
        self.step(Instruction::RunAs { user: user.into(), line: line.into() })
    }

    /// Copies a file or a directory's content from the host, to be owned by root. A file goes into
    /// `to` if that is a directory or ends with a slash.
    pub fn copy(self, from: impl Into<PathBuf>, to: impl Into<PathBuf>) -> Self {
        self.step(Instruction::Copy { from: absolute(from), to: to.into() })
    }

    /// Sets a variable, for later steps and for sandboxes.
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.step(Instruction::Set(Settings {
            env: [(name.into(), value.into())].into(),
            ..Settings::default()
        }))
    }

    /// Replaces `$NAME` and `${NAME}` in what [`env`](Self::env) and [`workdir`](Self::workdir) are
    /// given, where the image or an earlier step has set that variable.
    pub fn expand_variables(mut self) -> Self {
        self.request.expand_variables = true;
        self
    }

    /// Sets the `user` or `user:group`, for later steps and for sandboxes.
    pub fn user(self, user: impl Into<String>) -> Self {
        self.step(Instruction::Set(Settings { user: Some(user.into()), ..Settings::default() }))
    }

    /// Sets the working directory, for later steps and for sandboxes. It is made if it is missing.
    pub fn workdir(self, workdir: impl Into<String>) -> Self {
        self.step(Instruction::Set(Settings {
            workdir: Some(workdir.into()),
            ..Settings::default()
        }))
    }

    /// A shell line that is started before the template is saved, and so is running in each sandbox.
    /// Its input stays open, and [`Sandbox::processes`](crate::Sandbox::processes) lists it first.
    pub fn start(mut self, line: impl Into<String>) -> Self {
        self.request.start = Some(line.into());
        self
    }

    /// A shell line that is run again and again, until it succeeds, before the template is saved.
    pub fn ready(mut self, line: impl Into<String>) -> Self {
        self.request.ready = Some(line.into());
        self
    }

    /// How long the template may take to become [`ready`](Self::ready). By default 5 minutes.
    pub fn ready_timeout(mut self, timeout: Duration) -> Self {
        self.request.ready_timeout = Some(timeout);
        self
    }

    /// A shell line that runs whenever a sandbox starts from saved memory, before any other call: when
    /// it is created, forked, rewound, woken or recovered. It can tell a warm process to reseed.
    ///
    /// If it fails, so does the making of a new sandbox. One that exists gets an event.
    pub fn after_restore(mut self, line: impl Into<String>) -> Self {
        self.request.after_restore = Some(line.into());
        self
    }

    /// Describes the template. Its sandboxes, and templates that are built from it, do not get this.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.labels.insert(key.into(), value.into());
        self
    }

    /// Calls `listener` with what the steps print. It must not block.
    pub fn on_output(mut self, listener: impl Fn(&[u8]) + Send + Sync + 'static) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }
}

impl IntoFuture for BuildTemplate {
    type Output = Result<Template>;
    type IntoFuture = Pending<Template>;

    /// Dropping the future ends the build. The steps that are done stay cached.
    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            self.runtime.call_with::<op::BuildTemplate>(self.request, self.listener).await
        })
    }
}

impl fmt::Debug for BuildTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BuildTemplate").field("name", &self.request.name).finish_non_exhaustive()
    }
}
