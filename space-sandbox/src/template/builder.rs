use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use space_core::{Error, ErrorKind, Result, blocking};

use super::{
    Record, Template, Templates,
    dockerfile::Dockerfile,
    steps::{Build, Copy, Listener, Step},
};
use crate::{
    Pending, cache, record,
    settings::{Settings, Sizes, size_setters},
};

/// The request of [`Templates::build`]. Await it.
///
/// Steps run in order, in a VM. The disk after each is cached by the image's content, the steps so
/// far and the content that they copied, so a rebuild begins at the first change. By default the
/// template's sandboxes have 1 CPU, 512 MiB of memory and 4 GiB of disk.
#[must_use = "nothing happens until this is awaited"]
pub struct BuildTemplate {
    templates: Templates,
    name: String,
    image: Option<String>,
    dockerfile: Option<PathBuf>,
    context: Option<PathBuf>,
    arguments: BTreeMap<String, String>,
    steps: Vec<Step>,
    start: Option<String>,
    ready: Option<String>,
    ready_timeout: Option<Duration>,
    sizes: Sizes,
    listener: Option<Listener>,
}

impl BuildTemplate {
    pub(super) fn new(templates: Templates, name: String) -> Self {
        let (
            image,
            dockerfile,
            context,
            arguments,
            steps,
            start,
            ready,
            ready_timeout,
            sizes,
            listener,
        ) = Default::default();
        Self {
            templates,
            name,
            image,
            dockerfile,
            context,
            arguments,
            steps,
            start,
            ready,
            ready_timeout,
            sizes,
            listener,
        }
    }

    size_setters!();

    /// The image or the template to start from, written as a [`Source`](crate::Source) is. It takes
    /// the place of a Dockerfile's `FROM`.
    pub fn image(mut self, source: impl Into<String>) -> Self {
        self.image = Some(source.into());
        self
    }

    /// A single-stage Dockerfile, whose steps come before any others.
    pub fn dockerfile(mut self, path: impl Into<PathBuf>) -> Self {
        self.dockerfile = Some(path.into());
        self
    }

    /// The only directory that the Dockerfile can copy from. By default the one that holds it.
    pub fn context(mut self, directory: impl Into<PathBuf>) -> Self {
        self.context = Some(directory.into());
        self
    }

    /// The value of one of the Dockerfile's `ARG`s.
    pub fn build_arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    fn step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Runs a shell line, which must succeed. Jobs that it leaves in the background are killed.
    pub fn run(self, line: impl Into<String>) -> Self {
        self.step(Step::Shell(line.into()))
    }

    /// Copies a file or a directory's content from the host, to be owned by root. A file goes into
    /// `to` if that is a directory or ends with a slash.
    pub fn copy(self, from: impl Into<PathBuf>, to: impl Into<PathBuf>) -> Self {
        let from = from.into();
        let name = from.file_name().filter(|_| !from.is_dir()).map(PathBuf::from);
        self.step(Step::Copy(Copy { from, to: to.into(), name, ..Copy::default() }))
    }

    /// Sets a variable, for later steps and for sandboxes.
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.step(Step::Set(Settings {
            env: [(name.into(), value.into())].into(),
            ..Settings::default()
        }))
    }

    /// Sets the `user` or `user:group`, for later steps and for sandboxes.
    pub fn user(self, user: impl Into<String>) -> Self {
        self.step(Step::Set(Settings { user: Some(user.into()), ..Settings::default() }))
    }

    /// Sets the working directory, for later steps and for sandboxes. It is made if it is missing.
    pub fn workdir(self, workdir: impl Into<String>) -> Self {
        self.step(Step::Set(Settings { workdir: Some(workdir.into()), ..Settings::default() }))
    }

    /// A shell line that is started before the template is saved, and so is running in each sandbox.
    /// Its input stays open, and [`Sandbox::processes`](crate::Sandbox::processes) lists it first.
    pub fn start(mut self, line: impl Into<String>) -> Self {
        self.start = Some(line.into());
        self
    }

    /// A shell line that is run again and again, until it succeeds, before the template is saved.
    pub fn ready(mut self, line: impl Into<String>) -> Self {
        self.ready = Some(line.into());
        self
    }

    /// How long the template may take to become [`ready`](Self::ready). By default 5 minutes.
    pub fn ready_timeout(mut self, timeout: Duration) -> Self {
        self.ready_timeout = Some(timeout);
        self
    }

    /// Calls `listener` with what the steps print. It must not block.
    pub fn on_output(mut self, listener: impl Fn(&[u8]) + Send + Sync + 'static) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    async fn build(self) -> Result<Template> {
        let (runtime, path) = (&self.templates.0, self.templates.path(&self.name)?);
        runtime.check_open()?;
        self.sizes.over(Default::default())?;
        let read = self
            .dockerfile
            .map(|path| blocking(|| Dockerfile::read(path, self.context, self.arguments)));
        let dockerfile = futures::future::OptionFuture::from(read).await.transpose()?;
        let source = match (self.image, &dockerfile) {
            (Some(source), _) => source,
            (None, Some(dockerfile)) => dockerfile.source(&self.templates, &self.name).await,
            (None, None) => {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "a template needs an image or a Dockerfile",
                ));
            }
        };

        let _cache = runtime.0.cache.read().await;
        let mut record =
            Record { name: self.name, ..(*Template::find(runtime, &source).await?.0).clone() };
        record.spec.resources = self.sizes.over(record.spec.resources)?;
        let mut steps = match dockerfile {
            Some(dockerfile) => dockerfile.plan(&record.spec.settings, &mut record.service)?,
            None => Vec::new(),
        };
        steps.extend(self.steps);
        Build {
            runtime,
            record: &mut record,
            listener: self.listener,
            sandbox: None,
            workdirs: Vec::new(),
        }
        .run(steps)
        .await?;

        let (service, shell) = (&mut record.service, record.spec.settings.shell());
        let argv = |line: Option<String>| line.map(|line| [&shell[..], &[line]].concat());
        service.start = argv(self.start).or(service.start.take());
        service.ready = argv(self.ready).or(service.ready.take());
        service.ready_timeout = self.ready_timeout.or(service.ready_timeout);
        let template = Template(Arc::new(record));
        template.prepare(runtime, Sizes::default()).await?;
        blocking(move || record::replace(&path, &*template.0).map(|()| template)).await
    }
}

impl IntoFuture for BuildTemplate {
    type Output = Result<Template>;
    type IntoFuture = Pending<Template>;

    /// Dropping the future ends the build. The steps that are done stay cached.
    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            let (runtime, built) = (self.templates.0.clone(), self.build().await);
            cache::trim_if_grown(&runtime).await;
            built
        })
    }
}

impl fmt::Debug for BuildTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BuildTemplate").field("name", &self.name).finish_non_exhaustive()
    }
}
