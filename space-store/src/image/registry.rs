//! Pulls from a registry, with the credentials that `docker login` has stored.

use std::{io::Write, net::IpAddr, path::PathBuf, time::Duration};

use async_trait::async_trait;
use backon::{ExponentialBuilder, Retryable};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures::TryStreamExt;
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{ClientConfig, ClientProtocol},
    errors::{OciDistributionError as Fault, OciErrorCode},
    manifest,
    secrets::RegistryAuth,
};
use space_core::{Error, ErrorKind, Progress, Result, blocking, root_cause};

use super::{
    blob::{self, Blob},
    oci::{Descriptor, Repository},
    tree::invalid,
};

const PATIENCE: Duration = Duration::from_secs(30);
/// A blob this small gets no progress, so that the use of a cached image shows none.
const QUIET: u64 = 64 << 10;
const MANIFESTS: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub(super) struct Registry {
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
    scratch: PathBuf,
    progress: Progress,
}

impl Registry {
    /// Also returns the index or manifest that `name` stands for now.
    pub(super) async fn find(
        name: &str,
        scratch: PathBuf,
        progress: Progress,
    ) -> Result<(Self, Vec<u8>)> {
        let reference: Reference = name
            .parse()
            .map_err(|error| invalid("that is not an image's name").caused_by(error))?;
        let registry = blocking(move || {
            let host = reference.resolve_registry();
            let config = ClientConfig {
                protocol: if is_loopback(host) {
                    ClientProtocol::Http
                } else {
                    ClientProtocol::Https
                },
                connect_timeout: Some(PATIENCE),
                read_timeout: Some(PATIENCE),
                ..ClientConfig::default()
            };
            let (client, auth) = (Client::try_from(config).map_err(explain)?, credentials(host));
            Ok::<_, Error>(Self { client, auth, reference, scratch, progress })
        });
        let registry = registry.await?;
        // The client would pass over a refused login, and report only what follows from it.
        let login =
            || registry.client.auth(&registry.reference, &registry.auth, RegistryOperation::Pull);
        retry(|| async { login().await.map_err(explain) }).await?;
        let top = registry.pull_manifest(&registry.reference).await?;
        Ok((registry, top))
    }

    async fn pull_manifest(&self, reference: &Reference) -> Result<Vec<u8>> {
        let pull = || async {
            self.client.pull_manifest_raw(reference, &self.auth, &MANIFESTS).await.map_err(explain)
        };
        let (text, _) = retry(pull).await?;
        if let Some(digest) = reference.digest() {
            blob::check(blob::digest_of(&text), digest.parse()?)?;
        }
        Ok(text.into())
    }

    async fn download(&self, descriptor: &Descriptor) -> Result<Blob> {
        let (digest, task) =
            (descriptor.digest.to_string(), format!("pulling {:.12}", descriptor.digest.hex()));
        let mut stream =
            self.client.pull_blob_stream(&self.reference, &*digest).await.map_err(explain)?.stream;
        let (mut file, mut done) = (tempfile::tempfile_in(&self.scratch)?, 0);
        // The digest is checked afterwards, so that a wrong one is not taken for a broken connection.
        while done < descriptor.size {
            let chunk = stream.try_next().await.map_err(|error| unreachable(&error))?;
            let Some(chunk) = chunk else { break };
            done += chunk.len() as u64;
            file = blocking(move || file.write_all(&chunk).map(|()| file)).await?;
            if descriptor.size > QUIET {
                self.progress.report(&task, done, Some(descriptor.size));
            }
        }
        Ok(Blob::whole(file)?)
    }
}

#[async_trait]
impl Repository for Registry {
    async fn blob(&self, descriptor: &Descriptor) -> Result<Blob> {
        let (blob, digest) = (retry(|| self.download(descriptor)).await?, descriptor.digest);
        blocking(move || blob.verified(digest)).await
    }

    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.pull_manifest(&self.reference.clone_with_digest(descriptor.digest.to_string())).await
    }
}

/// Tries five times in about four seconds.
async fn retry<T, F: Future<Output = Result<T>>>(attempt: impl FnMut() -> F) -> Result<T> {
    let waits =
        ExponentialBuilder::default().with_min_delay(Duration::from_millis(250)).with_max_times(4);
    attempt.retry(waits).when(|error| error.kind() == ErrorKind::Unavailable).await
}

/// As with Docker, a registry on this machine needs no TLS.
fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn credentials(host: &str) -> RegistryAuth {
    use CredentialRetrievalError::{
        ConfigNotFound, ConfigReadError, HelperFailure, NoCredentialConfigured,
    };
    let key = if host == "index.docker.io" { "https://index.docker.io/v1/" } else { host };
    match docker_credential::get_credential(key) {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            RegistryAuth::Basic(user, password)
        }
        Ok(DockerCredential::IdentityToken(token)) => RegistryAuth::Basic("<token>".into(), token),
        // Public images need none.
        Err(ConfigNotFound | ConfigReadError | NoCredentialConfigured) => RegistryAuth::Anonymous,
        // A helper says on its standard output that it has no credential.
        Err(HelperFailure { stdout, .. }) if stdout.contains("not found") => {
            RegistryAuth::Anonymous
        }
        Err(error) => {
            tracing::warn!(%error, "going on without Docker's credential for {host}");
            RegistryAuth::Anonymous
        }
    }
}

fn unreachable(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("the registry is not available: {}", root_cause(error)),
    )
}

fn explain(fault: Fault) -> Error {
    use OciErrorCode::{Denied, Toomanyrequests, Unauthorized};
    let status = match &fault {
        Fault::RequestError(error) => error.status().map_or(503, |status| status.as_u16()),
        Fault::ServerError { code, .. } => *code,
        Fault::AuthenticationFailure(_) | Fault::UnauthorizedError { .. } => 401,
        Fault::RegistryError { envelope, .. } => {
            match envelope.errors.first().map(|error| &error.code) {
                Some(Denied | Unauthorized) => 401,
                Some(Toomanyrequests) => 429,
                _ => 404,
            }
        }
        Fault::ImageManifestNotFoundError(_) => 404,
        _ => 0,
    };
    match status {
        401 | 403 => Error::new(ErrorKind::PermissionDenied, "the registry refuses access")
            .caused_by(fault)
            .with_remedy("check the name, and log in with `docker login`"),
        404 => Error::new(ErrorKind::NotFound, "the registry does not have it").caused_by(fault),
        408 | 429 | 500.. => unreachable(&fault),
        _ => Error::new(ErrorKind::Corrupt, "the registry's answer is wrong").caused_by(fault),
    }
}
