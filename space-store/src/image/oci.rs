//! OCI and Docker images: from a name to a configuration and a list of layers.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use space_core::{Digest, Error, ErrorKind, Result, blocking};

use super::{
    blob::{self, Blob},
    erofs::MAX_SIZE,
    tree::invalid,
};

const MAX_LAYERS: usize = 256;
const MAX_INDEXES: usize = 4;
const TAG: &str = "org.opencontainers.image.ref.name";

/// What an image says about running it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Config {
    /// Each is `NAME=VALUE`.
    pub env: Option<Vec<String>>,
    /// `user` or `user:group`.
    pub user: Option<String>,
    /// The working directory.
    pub working_dir: Option<String>,
    /// What runs a shell line.
    pub shell: Option<Vec<String>>,
    /// What comes before the command.
    pub entrypoint: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Descriptor {
    pub(super) digest: Digest,
    pub(super) size: u64,
    #[serde(skip_serializing)]
    platform: Option<Platform>,
    #[serde(skip_serializing)]
    annotations: Option<HashMap<String, String>>,
}

#[derive(Clone, Debug, Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    fn fits(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }
}

/// An index or a manifest.
#[derive(Deserialize)]
struct Listing {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// An image's configuration file.
#[derive(Deserialize)]
pub(super) struct Description {
    #[serde(flatten)]
    platform: Platform,
    pub(super) config: Option<Config>,
    rootfs: Root,
}

#[derive(Deserialize)]
struct Root {
    diff_ids: Option<Vec<Digest>>,
}

impl Description {
    pub(super) fn parse(text: &[u8], layers: usize) -> Result<Self> {
        let description: Self = blob::parse("configuration", text)?;
        if !description.platform.fits() {
            return Err(foreign([&description.platform]));
        } else if layers > MAX_LAYERS {
            return Err(invalid(format!("its {layers} layers are over the limit of {MAX_LAYERS}")));
        } else if layers != description.contents().len() {
            return Err(Error::new(
                ErrorKind::Corrupt,
                "its manifest and configuration differ on its layers",
            ));
        }
        Ok(description)
    }

    /// The digest of each layer, uncompressed.
    pub(super) fn contents(&self) -> &[Digest] {
        self.rootfs.diff_ids.as_deref().unwrap_or_default()
    }
}

fn foreign<'a>(platforms: impl IntoIterator<Item = &'a Platform>) -> Error {
    let names: Vec<_> =
        platforms.into_iter().map(|it| format!("{}/{}", it.os, it.architecture)).collect();
    Error::new(ErrorKind::Incompatible, format!("it is for {names:?}, and not for linux/amd64"))
}

/// Where manifests and blobs are, by digest. What it gives has been checked against that.
#[async_trait]
pub(super) trait Repository: Send + Sync {
    async fn blob(&self, descriptor: &Descriptor) -> Result<Blob>;

    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.blob(descriptor).await?.document()
    }
}

/// One platform's image.
#[derive(Serialize, Deserialize)]
pub(super) struct Resolved {
    /// The whole configuration file.
    config: serde_json::Value,
    pub(super) layers: Vec<Descriptor>,
}

impl Resolved {
    pub(super) fn description(&self) -> Result<Description> {
        Description::parse(self.config.to_string().as_bytes(), self.layers.len())
    }
}

/// Follows an index or a manifest to this platform's image.
pub(super) async fn resolve(repository: &dyn Repository, top: &[u8]) -> Result<Resolved> {
    let mut listing: Listing = blob::parse("manifest", top)?;
    for _ in 0..MAX_INDEXES {
        let Some(entries) = &listing.manifests else { break };
        let entry = entries.iter().find(|entry| entry.platform.as_ref().is_none_or(Platform::fits));
        let entry =
            entry.ok_or_else(|| foreign(entries.iter().flat_map(|entry| &entry.platform)))?;
        listing = blob::parse("manifest", &repository.manifest(entry).await?)?;
    }
    let config = listing.config.filter(|config| config.size <= blob::MAX_DOCUMENT);
    let config =
        config.ok_or_else(|| invalid("its manifest is not that of an OCI or Docker image"))?;
    let layers = listing.layers.unwrap_or_default();
    if layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add) > MAX_SIZE.as_bytes() {
        return Err(invalid(format!("the image is over the limit of {MAX_SIZE}")));
    }
    let config = blob::parse("configuration", &repository.blob(&config).await?.document()?)?;
    Ok(Resolved { config, layers })
}

/// A directory in the OCI image layout.
pub(super) struct Layout(pub(super) PathBuf);

impl Layout {
    /// The index or manifest that has this tag, or the only one.
    pub(super) async fn find(&self, tag: Option<&str>) -> Result<Vec<u8>> {
        let index = Blob::open(&self.0.join("index.json"))?.document()?;
        let entries = blob::parse::<Listing>("index", &index)?.manifests.unwrap_or_default();
        let name = |entry: &Descriptor| entry.annotations.as_ref()?.get(TAG).cloned();
        if tag.is_none() && entries.len() > 1 && entries.iter().all(|entry| name(entry).is_none()) {
            return Ok(index);
        }
        self.manifest(choose(&entries, tag, |entry| name(entry).into_iter().collect())?).await
    }
}

#[async_trait]
impl Repository for Layout {
    async fn blob(&self, descriptor: &Descriptor) -> Result<Blob> {
        let digest = descriptor.digest;
        let path = Path::join(&self.0, "blobs/sha256").join(digest.hex());
        blocking(move || Blob::open(&path)?.verified(digest)).await
    }
}

/// The entry that has `tag`, or else the only one.
pub(super) fn choose<'a, T>(
    entries: &'a [T],
    tag: Option<&str>,
    tags: impl Fn(&T) -> Vec<String>,
) -> Result<&'a T> {
    let chosen = match (tag, entries) {
        (Some(tag), _) => entries.iter().find(|entry| tags(entry).iter().any(|has| has == tag)),
        (None, [only]) => Some(only),
        (None, _) => None,
    };
    chosen.ok_or_else(|| {
        let all: Vec<_> = entries.iter().flat_map(tags).collect();
        Error::new(ErrorKind::NotFound, format!("it has the tags {all:?}"))
            .with_remedy("name one after a colon")
    })
}
