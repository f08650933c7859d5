//! Root filesystems: imported once, stored by digest, and shared by every VM that uses them.

mod archive;
mod blob;
mod erofs;
mod layers;
mod oci;
#[cfg(feature = "registry")]
mod registry;
mod saved;
mod source;
mod tree;

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

pub use oci::Config;
use space_core::{
    Context, Digest, ErrorKind, Progress, Registries, Result, Shelf, Storage, Volume, blocking,
};

use self::{
    blob::{Blob, Hashed, Metered},
    layers::{IMAGE, Stack},
    oci::{Layout, Repository, Resolved},
    source::Source,
};
use crate::Draft;

/// A file that changed this recently could change again without its timestamps showing it.
const MIN_FILE_AGE: Duration = Duration::from_secs(2);

/// A read-only root filesystem.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// Follows from the content of its archive or its layers.
    pub digest: Digest,
    /// How to run it.
    pub config: Config,
    /// Why it may be out of date, if its registry could not be asked.
    pub notice: Option<String>,
}

/// The images in a storage.
#[derive(Clone, Debug)]
pub struct Images {
    storage: Arc<dyn Storage>,
    cache: PathBuf,
    progress: Progress,
    /// Whoever makes an image holds the lock that its digest picks, so that a layer is pulled once.
    making: Arc<Locks>,
    user: Option<Arc<dyn CacheUser>>,
    #[cfg(feature = "registry")]
    registries: Arc<registry::Shared>,
}

/// A lock for each digest. Some digests share one, so hold no two of a set.
#[derive(Debug, Default)]
struct Locks([tokio::sync::Mutex<()>; 32]);

impl Locks {
    async fn lock(&self, digest: Digest) -> tokio::sync::MutexGuard<'_, ()> {
        let index = usize::from_str_radix(&digest.hex()[..2], 16).unwrap_or(0);
        self.0[index % self.0.len()].lock().await
    }
}

/// The caller of an import, which pins the volumes that the import uses against eviction.
#[async_trait::async_trait]
pub trait CacheUser: std::fmt::Debug + Send + Sync {
    /// Once this has returned, the volume is not removed, whether it is there yet or not.
    async fn keep(&self, volume: Volume);
}

impl Images {
    /// `cache` is a directory for the digests of files already read, and for what registries have
    /// said. It may be deleted at any time.
    pub fn new(storage: Arc<dyn Storage>, cache: PathBuf, progress: Progress) -> Self {
        Self {
            #[cfg(feature = "registry")]
            registries: Arc::new(registry::Shared::new(&cache)),
            storage,
            cache,
            progress,
            making: Arc::default(),
            user: None,
        }
    }

    /// The same images, for work that reports to `progress`, and that `user` keeps the volumes of.
    #[must_use]
    pub fn used_by(&self, user: Arc<dyn CacheUser>, progress: Progress) -> Self {
        Self { progress, user: Some(user), ..self.clone() }
    }

    async fn keep(&self, digests: &[Digest]) -> Result<()> {
        if let Some(user) = &self.user {
            for digest in digests {
                user.keep(Self::volume(*digest)?).await;
            }
        }
        Ok(())
    }

    /// The name of the EROFS file in an image's volume.
    pub const FILE: &str = IMAGE;

    /// Where an image is kept. The key carries the version of the format.
    pub fn volume(digest: Digest) -> Result<Volume> {
        Volume::new(Shelf::Images, format!("v1-{}", digest.hex()))
    }

    /// The EROFS file of an image, if it is stored.
    pub fn path(&self, digest: Digest) -> Option<PathBuf> {
        Some(self.storage.path(&Self::volume(digest).ok()?).join(IMAGE))
            .filter(|path| path.exists())
    }

    /// Imports what `source` names now, reusing what is stored. That is a registry reference,
    /// `oci:DIR[:TAG]`, `docker-archive:FILE[:TAG]`, `tar:FILE` or `scratch`.
    pub async fn import(&self, source: &str) -> Result<Image> {
        self.import_with(source, &Registries::default()).await
    }

    /// As [`import`](Self::import), with a pull policy and mirrors.
    pub async fn import_with(&self, source: &str, registries: &Registries) -> Result<Image> {
        let scratch = Draft::create(&self.storage).await?;
        let imported = self.import_in(source, registries, scratch.path()).await;
        scratch.discard().await;
        imported.map_err(|error| error.during(format!("cannot import {source:?}")))
    }

    /// Drops the cached manifests and tags of evicted images. This blocks.
    pub fn forget_evicted(&self) {
        #[cfg(feature = "registry")]
        self.registries.manifests.retain(|contents| self.path(top_of(contents)).is_some());
    }

    #[cfg_attr(not(feature = "registry"), expect(unused_variables))]
    async fn import_in(
        &self,
        source: &str,
        registries: &Registries,
        scratch: PathBuf,
    ) -> Result<Image> {
        match Source::parse(source)? {
            Source::Tar(path) => {
                let digest = self.import_tar(path).await?;
                Ok(Image { digest, config: Config::default(), notice: None })
            }
            Source::Empty => {
                self.stack(&[], None, |_| async { unreachable!("it has no layer") }).await
            }
            Source::Layout(path, tag) => {
                let layout = Layout(path);
                let top = layout.find(tag.as_deref()).await?;
                self.pull(&layout, &oci::resolve(&layout, &top).await?).await
            }
            Source::DockerArchive(path, tag) => {
                let (image, layers) =
                    blocking(move || saved::open(&path, tag.as_deref(), &scratch)).await?;
                self.stack(image.contents(), image.config.clone(), |n| {
                    std::future::ready(Ok(layers[n].clone()))
                })
                .await
            }
            #[cfg(feature = "registry")]
            Source::Registry(name) => registry::import(self, &name, registries, &scratch).await,
            #[cfg(not(feature = "registry"))]
            Source::Registry(_) => Err(space_core::Error::new(
                ErrorKind::Unsupported,
                "this program was built without the feature `download`",
            )),
        }
    }

    async fn pull(&self, repository: &dyn Repository, resolved: &Resolved) -> Result<Image> {
        let image = resolved.description()?;
        let layers = &resolved.layers;
        self.stack(image.contents(), image.config.clone(), |n| repository.blob(&layers[n])).await
    }

    /// Builds an image by applying the remaining layers to the longest cached prefix of them.
    async fn stack<F: Future<Output = Result<Blob>>>(
        &self,
        contents: &[Digest],
        config: Option<Config>,
        fetch: impl Fn(usize) -> F,
    ) -> Result<Image> {
        let chain = layers::chain(contents);
        let count = contents.len();
        self.keep(&chain).await?;
        let mut stored = chain.iter().rposition(|digest| self.path(*digest).is_some());
        while stored != Some(count) {
            let from = stored.unwrap_or(0);
            // Without reflinks, keeping each step would copy all the layers before it.
            let to = if self.storage.info().reflinks { count.min(from + 1) } else { count };
            let _making = self.making.lock(chain[to]).await;
            if self.path(chain[to]).is_some() {
                stored = Some(to);
                continue;
            }
            let parent = stored.and_then(|stored| self.path(chain[stored]));
            let draft = Draft::create(&self.storage).await?;
            let fill = async {
                let mut stack = self.begin(draft.path(), parent).await?;
                for (n, &content) in contents.iter().enumerate().take(to).skip(from) {
                    let name = format!("layer {} of {count}", n + 1);
                    let layer = fetch(n).await.map_err(|error| error.during(&name))?;
                    let input = self.metered(format!("unpacking {name}"), Some(layer.left), layer);
                    let added = blocking(move || stack.add_layer(input, content).map(|()| stack));
                    stack = added.await.map_err(|error| error.during(&name))?;
                }
                blocking(|| stack.finish()).await.map(|()| chain[to])
            };
            let filled = fill.await;
            Self::publish(draft, filled).await?;
            stored = Some(to);
        }
        Ok(Image { digest: chain[count], config: config.unwrap_or_default(), notice: None })
    }

    async fn begin(&self, directory: PathBuf, parent: Option<PathBuf>) -> Result<Stack> {
        if let Some(parent) = &parent {
            self.storage.clone_file(&File::open(parent)?, &directory.join(IMAGE)).await?;
        }
        blocking(move || Stack::open(directory, parent.as_deref().and_then(Path::parent))).await
    }

    async fn publish(draft: Draft, filled: Result<Digest>) -> Result<Digest> {
        let digest = match filled {
            Ok(digest) => digest,
            Err(error) => {
                draft.discard().await;
                return Err(error);
            }
        };
        match draft.publish_if(Ok(()), &Self::volume(digest)?).await {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(digest),
        }
    }

    async fn import_tar(&self, path: PathBuf) -> Result<Digest> {
        let task = format!("importing {}", path.display());
        let file = blocking(|| File::open(path)).await?;
        let metadata = file.metadata()?;
        let note = fingerprint(&metadata).map(|name| self.cache.join(name));
        let known = note.as_ref().and_then(|note| fs::read_to_string(note).ok()?.parse().ok());
        self.keep(known.as_slice()).await?;
        if let Some(digest) = known.filter(|digest| self.path(*digest).is_some()) {
            return Ok(digest);
        }

        let mut input =
            Hashed::new(self.metered(task, metadata.is_file().then_some(metadata.len()), file));
        let draft = Draft::create(&self.storage).await?;
        let directory = draft.path();
        let filled = blocking(move || {
            let mut stack = Stack::open(directory, None)?;
            stack.add_root(&mut input)?;
            stack.finish().and_then(|()| input.finish())
        });
        let filled = filled.await;
        self.keep(filled.as_ref().ok().copied().as_slice()).await?;
        let digest = Self::publish(draft, filled).await?;
        if let Some(note) = note {
            fs::create_dir_all(&self.cache)
                .and_then(|()| fs::write(note, digest.to_string()))
                .context(|| "cannot note its digest")?;
        }
        Ok(digest)
    }

    fn metered<R>(&self, task: String, total: Option<u64>, input: R) -> Metered<R> {
        Metered { input, task, done: 0, total, progress: self.progress.clone() }
    }
}

/// The digest of the image that has these layers.
#[cfg(feature = "registry")]
fn top_of(contents: &[Digest]) -> Digest {
    layers::chain(contents)[contents.len()]
}

/// A name that changes whenever the file does.
fn fingerprint(file: &fs::Metadata) -> Option<String> {
    let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
    (file.is_file() && (UNIX_EPOCH + changed).elapsed().ok()? > MIN_FILE_AGE)
        .then(|| format!("{}-{}-{}-{}", file.dev(), file.ino(), file.len(), changed.as_nanos()))
}
