//! Templates: what they are made of, and how they are kept.

mod boot;
mod builder;
mod context;
mod dockerfile;
mod steps;
mod words;

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

pub use builder::BuildTemplate;
use serde::{Deserialize, Serialize};
use space_core::{
    Digest, Error, ErrorKind, Name, Resources, Result, Shelf, Size, Volume, blocking,
};
use space_store::Images;

use crate::{
    Runtime, cache,
    instance::{Origin, Spec},
    record,
    settings::{Settings, Sizes},
};

/// An image with its build steps done, booted and saved, so that sandboxes start from it at once.
///
/// It stays usable for as long as its name stands for it. After that, for as long as it is cached.
#[derive(Clone, Debug, PartialEq)]
pub struct Template(Arc<Record>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    name: String,
    spec: Spec,
    /// The key of the disk that its last step left.
    disk: Option<Digest>,
    service: Service,
}

/// What runs in a template when it is saved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Service {
    start: Option<Vec<String>>,
    ready: Option<Vec<String>>,
    ready_timeout: Option<Duration>,
}

impl Template {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Identifies the content of its image.
    pub fn image(&self) -> Digest {
        self.0.spec.image
    }

    /// The size that its sandboxes have by default.
    pub fn resources(&self) -> Resources {
        self.0.spec.resources
    }

    /// The template of that name, or else one that is only an image and has no name of its own.
    pub(crate) async fn find(runtime: &Runtime, source: &str) -> Result<Self> {
        if source != "scratch" && source.parse::<Name>().is_ok() {
            return runtime.templates().get(source).await;
        }
        let image = runtime.0.images.import(source).await?;
        let settings = Settings::of_image(image.config)?;
        let spec = Spec { image: image.digest, resources: Resources::default(), settings };
        Ok(Self(Arc::new(Record {
            name: source.to_owned(),
            spec,
            disk: None,
            service: Service::default(),
        })))
    }

    /// Its saved VM for this backend and size, which is booted now if there is none.
    pub(crate) async fn prepare(&self, runtime: &Runtime, sizes: Sizes) -> Result<(Spec, Origin)> {
        let spec = Spec { resources: sizes.over(self.resources())?, ..self.0.spec.clone() };
        let key = self.key(runtime, &spec)?;
        let (volume, _turn) = (volume(key)?, runtime.turn_to_make(key).await);
        let path = runtime.0.storage.path(&volume);
        cache::mark_used(runtime, &volume);
        cache::mark_used(runtime, &Images::volume(spec.image)?);
        if !path.exists() {
            runtime.0.progress.report(&format!("booting {}", self.name()), 0, None);
            let booted = boot::boot(
                runtime,
                spec.clone(),
                origin(runtime, self.0.disk)?,
                &self.0.service,
                volume,
            )
            .await;
            booted.map_err(|error| error.during(format!("cannot boot {}", self.name())))?;
        }
        let with_memory = runtime.isolation().memory_checkpoints;
        Ok((spec, if with_memory { Origin::Whole(path) } else { Origin::Disk(path) }))
    }

    fn key(&self, runtime: &Runtime, spec: &Spec) -> Result<Digest> {
        record::digest(&(spec, self.0.disk, &self.0.service, runtime.isolation()))
    }

    /// What must not be evicted while it has its name.
    pub(crate) fn volumes(&self, runtime: &Runtime) -> Result<Vec<Volume>> {
        let keys = self.0.disk.into_iter().chain([self.key(runtime, &self.0.spec)?]);
        keys.map(volume).chain([Images::volume(self.image())]).collect()
    }
}

fn volume(key: Digest) -> Result<Volume> {
    Volume::new(Shelf::Templates, key.hex())
}

fn origin(runtime: &Runtime, disk: Option<Digest>) -> Result<Origin> {
    disk.map_or(Ok(Origin::Blank), |key| Ok(Origin::Disk(runtime.0.storage.path(&volume(key)?))))
}

/// The templates in a home.
#[derive(Clone, Debug)]
pub struct Templates(pub(crate) Runtime);

impl Templates {
    /// Builds the template `name`, in place of any that has that name.
    ///
    /// A name has 1 to 63 letters, digits, `-`, `_` and `.`.
    pub fn build(&self, name: impl Into<String>) -> BuildTemplate {
        BuildTemplate::new(self.clone(), name.into())
    }

    /// The template with this name.
    pub async fn get(&self, name: &str) -> Result<Template> {
        let path = self.path(name)?;
        let record = blocking(move || record::read(&path)).await;
        Ok(Template(Arc::new(record.map_err(|error| missing(error, name))?)))
    }

    /// Every template, in order of name.
    pub async fn list(&self) -> Result<Vec<Template>> {
        let directory = self.0.0.home.join("templates");
        blocking(move || {
            fs::create_dir_all(&directory)?;
            let mut templates = Vec::new();
            for entry in fs::read_dir(directory)? {
                let path = entry?.path();
                if path.extension().is_some_and(|extension| extension == "json") {
                    templates.push(Template(Arc::new(record::read(&path)?)));
                }
            }
            templates.sort_by(|a, b| a.name().cmp(b.name()));
            Ok(templates)
        })
        .await
    }

    /// Removes a template. Its sandboxes and their checkpoints are not affected, and what it was
    /// made of stays in the cache.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let path = self.path(name)?;
        blocking(|| fs::remove_file(path)).await.map_err(|error| missing(error.into(), name))
    }

    /// Empties the cache of all that no template, checkpoint or sandbox needs, and returns how many
    /// entries went. It waits for builds and creations that are under way.
    pub async fn prune(&self) -> Result<usize> {
        let runtime = self.0.clone();
        let prune = async move {
            // Waiting in line for the lock would hold up the rewinds that come later.
            let _cache = loop {
                match runtime.0.cache.try_write() {
                    Ok(cache) => break cache,
                    Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
                }
            };
            cache::trim(&runtime, Size::bytes(0)).await
        };
        self.0.finish(prune).await
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.0.home.join("templates").join(format!("{}.json", name.parse::<Name>()?)))
    }
}

fn missing(error: Error, name: &str) -> Error {
    match error.kind() {
        ErrorKind::NotFound => {
            Error::new(ErrorKind::NotFound, format!("there is no template {name:?}"))
                .with_remedy(format!("for an image, write {name}:latest, or tar:FILE"))
        }
        _ => error,
    }
}
