use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use space_core::{Digest, Error, ErrorKind, Name, Resources, Result, Shelf, Volume, blocking};

use crate::{
    Checkpoint, Pending, Runtime, Sandbox,
    instance::{Origin, Spec},
    record,
    settings::{Sizes, size_setters},
};

/// A root filesystem that has been booted and saved, so that sandboxes start from it at once.
#[derive(Clone, Debug, PartialEq)]
pub struct Template(Arc<Record>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    name: String,
    spec: Spec,
}

impl Template {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The digest of its image.
    pub fn image(&self) -> Digest {
        self.0.spec.image
    }

    /// The size that its sandboxes have by default.
    pub fn resources(&self) -> Resources {
        self.0.spec.resources
    }

    /// A template that is only an image, and is not kept under a name.
    pub(crate) async fn of_image(runtime: &Runtime, source: &str) -> Result<Self> {
        let path = source.strip_prefix("tar:").ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("{source:?} is not an image"))
                .with_remedy("write tar:FILE for a root filesystem")
        })?;
        let image = runtime.0.images.import_tar(path.as_ref(), &runtime.0.progress).await?.digest;
        let spec = Spec { image, resources: Resources::default(), settings: Default::default() };
        Ok(Self(Arc::new(Record { name: source.to_owned(), spec })))
    }

    /// Its saved VM for this backend and size, which is booted now if there is none.
    pub(crate) async fn prepare(&self, runtime: &Runtime, sizes: Sizes) -> Result<(Spec, Origin)> {
        let spec = Spec { resources: sizes.over(self.resources())?, ..self.0.spec.clone() };
        let key = record::digest(&(&spec, runtime.isolation()))?;
        let volume = Volume::new(Shelf::Templates, key.hex())?;
        let path = runtime.0.storage.path(&volume);
        let _turn = runtime.turn_to_make(key).await;
        if !path.exists() {
            runtime.0.progress.report(&format!("booting {}", self.name()), 0, None);
            let booted = boot(runtime, spec.clone(), volume).await;
            booted.map_err(|error| error.during(format!("cannot boot {}", self.name())))?;
        }
        let with_memory = runtime.isolation().memory_checkpoints;
        Ok((spec, if with_memory { Origin::Whole(path) } else { Origin::Disk(path) }))
    }
}

async fn boot(runtime: &Runtime, spec: Spec, volume: Volume) -> Result<()> {
    let sandbox = Sandbox::start(runtime, spec, Origin::Blank).await?;
    // What a first command reads is then in the saved memory. An image may lack a shell.
    let _ = sandbox.shell("exec true").timeout(runtime.0.guest_timeout).status().await;
    let runtime = runtime.clone();
    let saved = sandbox.in_turn(|sandbox, instance| async move {
        Checkpoint::take(&runtime, &instance, sandbox.id(), None, Some(volume)).await
    });
    let saved = saved.await;
    sandbox.remove().await.and(saved).map(drop)
}

/// The templates in a home.
#[derive(Clone, Debug)]
pub struct Templates(pub(crate) Runtime);

impl Templates {
    /// Builds the template `name`, in place of any that has that name.
    ///
    /// A name has 1 to 63 letters, digits, `-`, `_` and `.`.
    pub fn build(&self, name: impl Into<String>) -> BuildTemplate {
        BuildTemplate {
            templates: self.clone(),
            name: name.into(),
            image: None,
            sizes: Sizes::default(),
        }
    }

    /// The template with this name.
    pub async fn get(&self, name: &str) -> Result<Template> {
        let path = self.path(name)?;
        match blocking(move || record::read(&path)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::new(ErrorKind::NotFound, format!("there is no template {name:?}"))
                    .with_remedy("build it, or write tar:FILE for a root filesystem"))
            }
            record => Ok(Template(Arc::new(record?))),
        }
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.0.home.join("templates").join(format!("{}.json", name.parse::<Name>()?)))
    }
}

/// The request of [`Templates::build`]. Await it.
///
/// By default its sandboxes have 1 CPU, 512 MiB of memory and 4 GiB of disk.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct BuildTemplate {
    templates: Templates,
    name: String,
    image: Option<String>,
    sizes: Sizes,
}

impl BuildTemplate {
    size_setters!();

    /// The image to start from, written as a [`Source`](crate::Source) is.
    pub fn image(mut self, source: impl Into<String>) -> Self {
        self.image = Some(source.into());
        self
    }

    async fn build(self) -> Result<Template> {
        let (runtime, path) = (&self.templates.0, self.templates.path(&self.name)?);
        let resources = self.sizes.over(Resources::default())?;
        let source = self
            .image
            .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "a template needs an image"))?;
        let spec = Spec { resources, ..Template::of_image(runtime, &source).await?.0.spec.clone() };
        let template = Template(Arc::new(Record { name: self.name, spec }));
        template.prepare(runtime, Sizes::default()).await?;
        blocking(move || record::replace(&path, &*template.0).map(|()| template)).await
    }
}

impl IntoFuture for BuildTemplate {
    type Output = Result<Template>;
    type IntoFuture = Pending<Template>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.templates.0.clone().finish(self.build()).await })
    }
}
