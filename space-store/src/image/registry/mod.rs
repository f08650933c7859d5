//! Decides whether a registry must be asked for an image, which server to ask, and what to do if none answers.

mod client;
mod http;
mod login;
mod manifests;

use std::{path::Path, time::Duration};

use oci_spec::distribution::Reference;
use space_core::{Digest, Error, ErrorKind, PullPolicy, Registries, RegistryHost, Result};

use self::{
    client::{Client, Connections, TRIES, retry},
    manifests::Manifests,
};
use super::{Image, Images, Locks, blob, oci, top_of, tree::invalid};

/// How long a server has to say what a tag names, if there is a stored image to fall back on.
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// What all pulls of a runtime share.
#[derive(Debug)]
pub(super) struct Shared {
    pub(super) manifests: Manifests,
    connections: Connections,
    /// Held while a manifest is fetched, so that pulls at the same time fetch it once.
    fetching: Locks,
}

impl Shared {
    pub(super) fn new(cache: &Path) -> Self {
        let manifests = Manifests::new(cache);
        Self { manifests, connections: Connections::default(), fetching: Locks::default() }
    }
}

/// An image's name, in full.
#[derive(Debug)]
struct ImageName {
    registry: RegistryHost,
    repository: String,
    tag: String,
    digest: Option<Digest>,
}

impl ImageName {
    fn parse(text: &str) -> Result<Self> {
        let wrong = || {
            invalid("that is not an image's name").with_remedy(
                "write [HOST/]NAME[:TAG][@sha256:64 DIGITS], with no scheme, and NAME in lower case",
            )
        };
        let reference: Reference = text.parse().map_err(|error| wrong().caused_by(error))?;
        let registry = RegistryHost::try_from(reference.registry().to_owned());
        Ok(Self {
            registry: registry.map_err(|error| wrong().caused_by(error))?,
            repository: reference.repository().into(),
            tag: reference.tag().unwrap_or("latest").into(),
            digest: reference.digest().map(str::parse).transpose()?,
        })
    }

    fn tagged(&self) -> String {
        format!("{}/{}:{}", self.registry.as_str(), self.repository, self.tag)
    }
}

pub(super) async fn import(
    images: &Images,
    text: &str,
    registries: &Registries,
    scratch: &Path,
) -> Result<Image> {
    let name = ImageName::parse(text)?;
    let stored = match (find_stored(images, &name).await?, registries.pull) {
        (None, PullPolicy::Never) => {
            let message = "this host has not pulled it, or its registry has since withdrawn the tag, \
                           and the pull policy is `never`";
            return Err(Error::new(ErrorKind::NotFound, message)
                .with_remedy("use it once with `--pull missing`"));
        }
        (Some(image), policy) if policy != PullPolicy::Always || name.digest.is_some() => {
            return Ok(image);
        }
        (stored, _) => stored,
    };
    let pull = Pull { images, name: &name, scratch, has_fallback: stored.is_some() };
    match (pull.ask_in_order(registries).await, stored) {
        (Err(error), Some(image)) if error.kind() == ErrorKind::Unavailable => {
            let notice =
                format!("using the stored {text}, which may be out of date: {}", error.message());
            tracing::warn!("{notice}");
            Ok(Image { notice: Some(notice), ..image })
        }
        (Err(error), _) if error.kind() == ErrorKind::NotFound && name.digest.is_none() => {
            // A tag that was withdrawn must not come back during an outage.
            images.registries.manifests.forget_tag(&name.tagged());
            Err(error)
        }
        (pulled, _) => pulled,
    }
}

/// The image that `name` stood for when it was last pulled, unless that has been evicted.
async fn find_stored(images: &Images, name: &ImageName) -> Result<Option<Image>> {
    let manifests = &images.registries.manifests;
    let resolved = name.digest.or_else(|| manifests.tag(&name.tagged()));
    let resolved = resolved.and_then(|digest| manifests.get(digest));
    let Some(description) = resolved.and_then(|it| it.description().ok()) else { return Ok(None) };
    let digest = top_of(description.contents());
    images.keep(&[digest]).await?;
    let config = description.config.unwrap_or_default();
    Ok(images.path(digest).map(|_| Image { digest, config, notice: None }))
}

struct Pull<'a> {
    images: &'a Images,
    name: &'a ImageName,
    scratch: &'a Path,
    has_fallback: bool,
}

impl Pull<'_> {
    /// Tries each mirror, and then the registry. The error has the kind of the registry's.
    async fn ask_in_order(&self, registries: &Registries) -> Result<Image> {
        use ErrorKind::{Corrupt, NotFound, PermissionDenied, Unavailable};
        let mut failures = Vec::new();
        for mirror in registries.mirrors.get(&self.name.registry).into_iter().flatten() {
            match self.ask(&Client::new(self, Some(mirror))).await {
                Err(error)
                    if matches!(
                        error.kind(),
                        Corrupt | NotFound | PermissionDenied | Unavailable
                    ) =>
                {
                    tracing::warn!(%error, "the mirror {} did not give the image", mirror.host);
                    let place = format!("{}/{}", mirror.host, mirror.prefix);
                    failures.push(format!("{} ({})", place.trim_end_matches('/'), error.message()));
                }
                outcome => return outcome,
            }
        }
        self.ask(&Client::new(self, None)).await.map_err(|error| match failures.is_empty() {
            true => error,
            false => error.during(format!("after the mirror {}", failures.join(", and "))),
        })
    }

    async fn ask(&self, client: &Client<'_>) -> Result<Image> {
        let Shared { manifests, fetching, .. } = &*self.images.registries;
        let (digest, top) = match self.name.digest {
            Some(digest) => (digest, None),
            None => self.look_up_tag(client).await?,
        };
        let fetching = fetching.lock(digest).await;
        let resolved = match manifests.get(digest) {
            Some(resolved) => resolved,
            None => {
                let top = match top {
                    Some(top) => top,
                    None => client.manifest_by_digest(digest).await?,
                };
                let resolved = oci::resolve(client, &top).await?;
                manifests.put(digest, &resolved);
                resolved
            }
        };
        drop(fetching);
        let image = self.images.pull(client, &resolved).await?;
        // An eviction during the pull drops the manifest of an image that is not stored yet.
        manifests.put(digest, &resolved);
        if self.name.digest.is_none() {
            manifests.put_tag(&self.name.tagged(), digest);
        }
        Ok(image)
    }

    /// The digest that the tag names now, and the manifest if that had to be fetched to find out.
    async fn look_up_tag(&self, client: &Client<'_>) -> Result<(Digest, Option<Vec<u8>>)> {
        let look_up = || async {
            match client.digest_of_tag(&self.name.tag).await? {
                Some(digest) => Ok((digest, None)),
                None => {
                    let top = client.get_manifest(&self.name.tag).await?;
                    Ok((blob::digest_of(&top), Some(top)))
                }
            }
        };
        if !self.has_fallback {
            self.images.progress.report(&format!("asking for {}", self.name.tagged()), 0, None);
            return retry(TRIES, look_up).await;
        }
        let late = |_| client::unavailable(format!("no answer in {CHECK_TIMEOUT:?}"));
        tokio::time::timeout(CHECK_TIMEOUT, retry(2, look_up)).await.map_err(late)?
    }
}
