//! The requests of the OCI distribution protocol, to one registry or mirror.

use std::{collections::HashMap, fmt, io::Write, sync::Mutex, time::Duration};

use async_trait::async_trait;
use backon::{ExponentialBuilder, Retryable};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url, header::ACCEPT};
use space_core::{Digest, Error, ErrorKind, Mirror, Result, blocking, lock, root_cause};
use tokio::time::Instant;

use super::{
    Pull,
    http::{Http, is_loopback},
    login::{self, Authorization},
};
use crate::image::{
    blob::{self, Blob, MAX_DOCUMENT},
    oci::{Descriptor, Repository},
    tree::invalid,
};

/// A blob this small gets no progress.
const PROGRESS_THRESHOLD: u64 = 64 << 10;
/// How long a login is used without a look at Docker's file, so how long it outlasts a logout.
const LOGIN_LIFE: Duration = Duration::from_secs(300);
const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// Cached connections and credentials, so that checking a tag takes one request.
#[derive(Default)]
pub(super) struct Connections {
    http: Http,
    /// What was last accepted and when, by the URL of a repository.
    authorizations: Mutex<HashMap<String, (Authorization, Instant)>>,
}

impl fmt::Debug for Connections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connections").finish_non_exhaustive()
    }
}

/// One repository on one server.
pub(super) struct Client<'a> {
    pull: &'a Pull<'a>,
    /// The name under which Docker has its login.
    host: &'a str,
    repository: String,
    url: String,
    is_mirror: bool,
}

impl<'a> Client<'a> {
    pub(super) fn new(pull: &'a Pull<'a>, mirror: Option<&'a Mirror>) -> Self {
        let host = mirror.map_or(pull.name.registry.as_str(), |it| &it.host);
        let repository = format!("{}{}", mirror.map_or("", |it| &it.prefix), pull.name.repository);
        let scheme = mirror.and_then(|it| it.scheme.as_deref());
        let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
        let scheme = scheme.unwrap_or(if is_loopback(name) { "http" } else { "https" });
        let server = if host == "docker.io" { "registry-1.docker.io" } else { host };
        let url = format!("{scheme}://{server}/v2/{repository}");
        Self { pull, host, repository, url, is_mirror: mirror.is_some() }
    }

    /// Sends a request, and logs in if the server asks for that.
    async fn request(&self, method: Method, kind: &str, reference: &str) -> Result<Response> {
        let connections = &self.pull.images.registries.connections;
        let mut url = Url::parse(&format!("{}/{kind}/{reference}", self.url))
            .map_err(|error| invalid("that is not an image's name").caused_by(error))?;
        if self.is_mirror {
            // A mirror of several registries learns from this which one is meant.
            url.query_pairs_mut().append_pair("ns", self.pull.name.registry.as_str());
        }
        let accepted = if kind == "manifests" { MANIFESTS } else { "*/*" };
        let method = &method;
        let url = &url;
        let send = |authorization: Option<Authorization>| async move {
            let complete = |request: RequestBuilder| {
                let request = request.header(ACCEPT, accepted);
                authorization.iter().fold(request, |request, it| it.add_to(request))
            };
            let mut response = connections.http.send(method.clone(), url, complete).await?;
            response.extensions_mut().insert(authorization);
            Result::<_>::Ok(response)
        };

        let known = {
            let mut all = lock(&connections.authorizations);
            all.retain(|_, (_, accepted)| accepted.elapsed() < LOGIN_LIFE);
            all.get(&self.url).map(|(known, _)| known.clone())
        };
        if known.is_some() {
            let response = send(known).await?;
            // It may have expired, or be from before a `docker login`. Servers say so in each of these ways.
            if !matches!(response.status().as_u16(), 401 | 403 | 404) {
                return Ok(response);
            }
            lock(&connections.authorizations).remove(&self.url);
        }
        let response = send(None).await?;
        // Never send credentials in response to a challenge from a redirect target.
        if response.status() != 401 || response.url().origin() != url.origin() {
            return Ok(response);
        }
        let host = self.host.to_owned();
        let (credential, which) = blocking(move || login::stored(&host)).await;
        let log_in = async {
            let answer = login::answer(&connections.http, credential, &self.repository, &response);
            let Some(authorization) = answer.await? else { return checked(response).await };
            let response = send(Some(authorization.clone())).await?;
            if matches!(response.status().as_u16(), 401 | 403) {
                return checked(response).await;
            } else if response.status().is_success() {
                let accepted = (authorization, Instant::now());
                lock(&connections.authorizations).insert(self.url.clone(), accepted);
            }
            Ok(response)
        };
        log_in.await.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => error.during(which),
            _ => error,
        })
    }

    /// Asks with a `HEAD`, which Docker Hub does not count as a pull. Not every server will say.
    pub(super) async fn digest_of_tag(&self, tag: &str) -> Result<Option<Digest>> {
        let response = self.request(Method::HEAD, "manifests", tag).await?;
        if matches!(response.status().as_u16(), 405 | 501) {
            return Ok(None);
        }
        let response = checked(response).await?;
        let digest = response.headers().get("docker-content-digest");
        Ok(digest.and_then(|digest| digest.to_str().ok()?.parse().ok()))
    }

    pub(super) async fn get_manifest(&self, reference: &str) -> Result<Vec<u8>> {
        body(checked(self.request(Method::GET, "manifests", reference).await?).await?).await
    }

    pub(super) async fn manifest_by_digest(&self, digest: Digest) -> Result<Vec<u8>> {
        let reference = digest.to_string();
        let text = retry(TRIES, || self.get_manifest(&reference)).await?;
        blob::check(blob::digest_of(&text), digest).map(|()| text)
    }

    async fn download(&self, descriptor: &Descriptor) -> Result<Blob> {
        let task = format!("pulling {:.12}", descriptor.digest.hex());
        let response = self.request(Method::GET, "blobs", &descriptor.digest.to_string()).await?;
        let mut response = checked(response).await?;
        let mut file = tempfile::tempfile_in(self.pull.scratch)?;
        let mut done = 0;
        // The digest is checked afterwards, so that a wrong one is not taken for a broken connection.
        while done < descriptor.size {
            let Some(chunk) = response.chunk().await.map_err(broken)? else { break };
            done += chunk.len() as u64;
            file = blocking(move || file.write_all(&chunk).map(|()| file)).await?;
            if descriptor.size > PROGRESS_THRESHOLD {
                self.pull.images.progress.report(&task, done, Some(descriptor.size));
            }
        }
        Ok(Blob::whole(file)?)
    }
}

#[async_trait]
impl Repository for Client<'_> {
    async fn blob(&self, descriptor: &Descriptor) -> Result<Blob> {
        let blob = retry(TRIES, || self.download(descriptor)).await?;
        let digest = descriptor.digest;
        blocking(move || blob.verified(digest)).await
    }

    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.manifest_by_digest(descriptor.digest).await
    }
}

/// How many times a request is made, in about four seconds.
pub(super) const TRIES: usize = 5;

pub(super) async fn retry<T, F: Future<Output = Result<T>>>(
    tries: usize,
    attempt: impl FnMut() -> F,
) -> Result<T> {
    let waits = ExponentialBuilder::default()
        .with_min_delay(Duration::from_millis(250))
        .with_max_times(tries - 1);
    attempt.retry(waits).when(|error| error.kind() == ErrorKind::Unavailable).await
}

pub(super) async fn body(mut response: Response) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        text.extend_from_slice(&chunk);
        if text.len() as u64 > MAX_DOCUMENT {
            return Err(Error::new(ErrorKind::Corrupt, "the registry's answer is over 8 MiB long"));
        }
    }
    Ok(text)
}

/// Turns any status but success into an error, with the server's own words unless they quote the login.
pub(super) async fn checked(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let sent = response.extensions().get::<Option<Authorization>>().cloned().flatten();
    let reply = body(response).await.unwrap_or_default();
    let reply: serde_json::Value = serde_json::from_slice(&reply).unwrap_or_default();
    let words = reply["errors"][0]["message"].as_str().or(reply["details"].as_str());
    let words = words.filter(|words| sent.is_none_or(|it| !it.is_quoted_in(words)));
    let words =
        words.map(|it| it.chars().filter(|c| !c.is_control()).take(300).collect::<String>());
    let said = words.map_or(status.to_string(), |words| format!("{status}, {words}"));
    Err(failure(status, said))
}

/// Maps an HTTP status and the server's message to an error.
pub(super) fn failure(status: StatusCode, said: String) -> Error {
    match status.as_u16() {
        401 | 403 => refused(&said),
        404 => Error::new(ErrorKind::NotFound, format!("the registry does not have it: {said}")),
        429 => Error::new(ErrorKind::Unavailable, format!("the registry limits the rate: {said}"))
            .with_remedy("try later, log in with `docker login`, or name a mirror"),
        408 | 500.. => unavailable(said),
        _ => wrong(&said),
    }
}

pub(super) fn wrong(why: &str) -> Error {
    Error::new(ErrorKind::Corrupt, format!("the registry's answer is wrong: {why}"))
}

pub(super) fn refused(said: &str) -> Error {
    Error::new(ErrorKind::PermissionDenied, format!("the registry refuses access: {said}"))
        .with_remedy("check the name, and log in with `docker login`")
}

pub(super) fn unavailable(why: String) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the registry is not available: {why}"))
}

/// The URL is left out, as that of a blob may be signed.
pub(super) fn broken(error: reqwest::Error) -> Error {
    unavailable(root_cause(&error.without_url()))
}
