use space_core::{CheckpointId, Error, ErrorKind, Result, SandboxId, lock};

use crate::{
    Checkpoint, Pending, Runtime, Sandbox, Template, cache,
    instance::{Origin, Spec},
    settings::{Settings, Sizes, size_setters},
};

/// The sandboxes of a runtime.
#[derive(Clone, Debug)]
pub struct Sandboxes(pub(crate) Runtime);

impl Sandboxes {
    /// Starts a sandbox from a [`Template`], a [`Checkpoint`], or text that names a [`Source`].
    pub fn create(&self, source: impl Into<Source>) -> CreateSandbox {
        let (settings, sizes) = Default::default();
        CreateSandbox {
            runtime: self.0.clone(),
            source: source.into(),
            settings,
            sizes,
            cold: false,
        }
    }

    /// Another handle to a sandbox.
    pub async fn get(&self, id: SandboxId) -> Result<Sandbox> {
        let shared = lock(&self.0.0.sandboxes).get(&id).and_then(std::sync::Weak::upgrade);
        shared
            .map(Sandbox)
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no sandbox {id}")))
    }

    /// Every sandbox, in order of id.
    pub async fn list(&self) -> Result<Vec<Sandbox>> {
        Ok(self.running())
    }

    pub(crate) fn running(&self) -> Vec<Sandbox> {
        lock(&self.0.0.sandboxes)
            .values()
            .filter_map(|shared| shared.upgrade().map(Sandbox))
            .collect()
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
pub struct Source(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Template(Template),
    Checkpoint(Checkpoint),
    Text(String),
}

impl From<&Template> for Source {
    fn from(template: &Template) -> Self {
        Self(Kind::Template(template.clone()))
    }
}

impl From<&Checkpoint> for Source {
    fn from(checkpoint: &Checkpoint) -> Self {
        Self(Kind::Checkpoint(checkpoint.clone()))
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
        Self(Kind::Text(text))
    }
}

/// The request of [`Sandboxes::create`]. Await it.
///
/// Sizes default to the template's. The first sandbox of a new size boots the template again.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct CreateSandbox {
    runtime: Runtime,
    source: Source,
    settings: Settings,
    sizes: Sizes,
    cold: bool,
}

impl CreateSandbox {
    size_setters!();

    /// Sets a variable for its commands. The value is saved in its checkpoints, so keep secrets out.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.env.insert(name.into(), value.into());
        self
    }

    /// Who runs its commands and file calls: `user` or `user:group`, by name or number.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.settings.user = Some(user.into());
        self
    }

    /// Where its commands and relative paths start. It is made if it is missing.
    pub fn workdir(mut self, workdir: impl Into<String>) -> Self {
        self.settings.workdir = Some(workdir.into());
        self
    }

    /// Boots a checkpoint's disk, without its memory and processes. This works on any backend, and
    /// with other CPUs and memory or a larger disk.
    pub fn cold_boot(mut self) -> Self {
        self.cold = true;
        self
    }

    async fn create(self) -> Result<Sandbox> {
        let runtime = &self.runtime;
        runtime.check_open()?;
        let cache = runtime.0.cache.read().await;
        // Mistakes in the request are reported before any slow work.
        self.sizes.over(Default::default())?;
        Settings::default().apply(self.settings.clone())?;
        let (mut spec, origin) = match &self.source.0 {
            Kind::Template(template) => template.prepare(runtime, self.sizes).await?,
            Kind::Checkpoint(checkpoint) => self.restoring(checkpoint)?,
            Kind::Text(text) => match text.parse::<CheckpointId>() {
                Ok(id) => self.restoring(&runtime.checkpoints().get(id).await?)?,
                Err(_) => Template::find(runtime, text).await?.prepare(runtime, self.sizes).await?,
            },
        };
        let has_workdir = self.settings.workdir.is_some();
        spec.settings.apply(self.settings)?;
        let sandbox = Sandbox::start(runtime, spec, origin).await?;
        if has_workdir {
            sandbox.make_workdir().await?;
        }
        drop(cache);
        cache::trim_if_grown(runtime).await;
        Ok(sandbox)
    }

    fn restoring(&self, checkpoint: &Checkpoint) -> Result<(Spec, Origin)> {
        let (then, origin) = (checkpoint.resources(), checkpoint.origin(&self.runtime, self.cold)?);
        let resources = self.sizes.over(then)?;
        if resources != then && matches!(origin, Origin::Whole(_)) {
            return Err(Error::new(ErrorKind::InvalidInput, "a checkpoint keeps its size")
                .with_remedy(
                    "with `cold_boot` it can have other CPUs and memory, and a larger disk",
                ));
        }
        Ok((Spec { resources, ..checkpoint.0.spec.clone() }, origin))
    }
}

impl IntoFuture for CreateSandbox {
    type Output = Result<Sandbox>;
    type IntoFuture = Pending<Sandbox>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.runtime.clone().finish(self.create()).await })
    }
}
