//! Operations over HTTP, on a Unix socket or on TCP.

use std::{fs::File, io, path::PathBuf, sync::Arc, time::Duration};

use base64::prelude::*;
use futures::{FutureExt, StreamExt, TryStreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use reqwest::{
    Certificate, ClientBuilder, Method, RequestBuilder, Response, StatusCode, Url, header,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use space_core::{
    Context, Error, ErrorKind, Name, Progress, Result, Role, Secret, Transport, root_cause,
};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
    sync::CancellationToken,
    task::AbortOnDropHandle,
};

use super::{Notice, socket_address};
use crate::{
    Operation, OutputListener, Principal, Route,
    errors::{closed, lost},
    op,
    operations::{decode, encode},
    requests::Nothing,
    types::{Event, Events, event_stream},
};

const RESUME_INTERVAL: Duration = Duration::from_secs(1);
const UNANSWERED: &str = "no runtime answers";
const CONNECTING: Duration = Duration::from_secs(30);
/// Shorter than the server's idle timeout, so that no request races with a connection's close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

/// Where a runtime listens.
#[derive(Debug)]
pub enum Address {
    /// The path of a Unix socket.
    Socket(PathBuf),
    /// An HTTP or HTTPS URL.
    Url(String),
}

/// All that it takes to reach a runtime.
#[derive(Debug)]
pub struct Endpoint {
    /// Where it listens.
    pub address: Address,
    /// The API key.
    pub key: Option<Secret>,
    /// A PEM file of the certificates to trust, in place of the system's.
    pub authority: Option<PathBuf>,
    /// Where the progress of long operations is reported.
    pub progress: Progress,
}

/// Sends requests, with or without a session.
#[derive(Clone, Debug)]
pub struct HttpClient {
    http: reqwest::Client,
    /// With no slash at its end.
    base: String,
    /// What errors call the server.
    shown: String,
    key: Option<Secret>,
    /// A cap on the role of its requests, to act with less than the key's role.
    role: Option<Role>,
    progress: Progress,
    /// Keeps the socket's directory open, as the socket's address goes through `/proc/self/fd`.
    _directory: Option<Arc<File>>,
}

/// Sends requests in a session, which keeps its ephemeral sandboxes alive.
#[derive(Debug)]
pub struct Client {
    /// For the requests that belong to no session.
    pub http: HttpClient,
    /// The session's id, and the task that holds its response open until the server disconnects.
    session: tokio::sync::Mutex<Option<(String, AbortOnDropHandle<()>)>>,
    closed: CancellationToken,
}

#[derive(serde::Deserialize)]
struct Opened {
    session: String,
}

fn unanswered(shown: &str, cause: &(dyn std::error::Error + 'static)) -> Error {
    let mut causes = std::iter::successors(Some(cause), |cause| cause.source());
    let is_denied = |cause: &io::Error| cause.kind() == io::ErrorKind::PermissionDenied;
    let kind = match causes.any(|cause| cause.downcast_ref().is_some_and(is_denied)) {
        true => ErrorKind::PermissionDenied,
        false => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("{UNANSWERED} at {shown}: {}", root_cause(cause)))
}

/// Whether the request was never sent.
pub fn is_unanswered(error: &Error) -> bool {
    error.message().starts_with(UNANSWERED)
}

/// A key goes to the server that was named, and to no proxy or other address.
fn builder() -> ClientBuilder {
    let http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    http.http1_only().connect_timeout(CONNECTING).pool_idle_timeout(IDLE_TIMEOUT)
}

/// A notice of a kind that a later release added is passed over.
fn notices(response: Response) -> BoxStream<'static, Result<Notice>> {
    let body = reqwest::Body::from(response).into_data_stream().map_err(io::Error::other);
    FramedRead::new(StreamReader::new(body), LinesCodec::new())
        .map_err(lost)
        .try_filter_map(async |line| Ok(serde_json::from_str(&line).ok()))
        .boxed()
}

impl HttpClient {
    fn new(Endpoint { address, key, authority, progress }: &Endpoint) -> Result<Self> {
        let invalid = |message: String| Error::new(ErrorKind::InvalidInput, message);
        let mut http = builder();
        let (base, shown, directory) = match address {
            Address::Socket(path) => {
                let shown = path.display().to_string();
                let (directory, short) =
                    socket_address(path).map_err(|error| unanswered(&shown, &error))?;
                http = http.unix_socket(short);
                ("http://localhost".into(), shown, Some(directory.into()))
            }
            Address::Url(url) => {
                let parsed =
                    Url::parse(url).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
                let parsed = parsed.ok_or_else(|| {
                    invalid(format!("{url:?} is not the URL of a runtime"))
                        .with_remedy("write unix:PATH, http://HOST:PORT or https://HOST:PORT")
                })?;
                let base = parsed.as_str().trim_end_matches('/').to_owned();
                (base.clone(), base, None)
            }
        };
        if let Some(path) = authority {
            let pem = std::fs::read(path).context(|| format!("cannot read {}", path.display()))?;
            let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
            let roots = Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty());
            let faulty = || invalid(format!("{} is not certificates in PEM", path.display()));
            http = http.tls_certs_only(roots.ok_or_else(faulty)?);
        } else if !base.starts_with("https:") {
            // Reading the system's authorities takes longer than a command.
            http = http.tls_certs_only([]);
        }
        let http = http.build().map_err(|error| unanswered(&shown, &error))?;
        let key = key.clone();
        let progress = progress.clone();
        Ok(Self { http, base, shown, key, role: None, progress, _directory: directory })
    }

    /// A client for the nodes whose certificates `authority` has signed. [`at`](Self::at) picks one.
    pub fn to_nodes(authority: &str, key: Secret) -> Result<Self> {
        let build =
            |root| builder().connect_timeout(Duration::from_secs(5)).tls_certs_only([root]).build();
        let http = Certificate::from_pem(authority.as_bytes())
            .and_then(build)
            .map_err(io::Error::other)?;
        Ok(Self {
            http,
            base: String::new(),
            shown: String::new(),
            key: Some(key),
            role: None,
            progress: Progress::default(),
            _directory: None,
        })
    }

    /// The same client for the server at `url`, with at most this `role`.
    pub fn at(&self, url: &str, role: Role, progress: Progress) -> Self {
        Self { base: url.into(), shown: url.into(), role: Some(role), progress, ..self.clone() }
    }

    /// With no `principal`, it acts for whom the key does.
    fn request(&self, method: Method, path: &str, principal: Option<&Principal>) -> RequestBuilder {
        let mut request = self.http.request(method, format!("{}{path}", self.base));
        if let Some(key) = &self.key {
            request = request.bearer_auth(String::from_utf8_lossy(key.expose().trim_ascii()));
        }
        if let Some(Principal { namespace, agent }) = principal {
            request = request.header(super::NAMESPACE, namespace.as_str());
            request = agent.iter().fold(request, |it, name| it.header(super::AGENT, name.as_str()));
        }
        let request =
            self.role.iter().fold(request, |it, role| it.header(super::ROLE, role.to_string()));
        request.header(header::ACCEPT, super::NOTICES)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| match () {
            () if error.is_builder() => Error::new(ErrorKind::InvalidInput, "that is not a key"),
            () if error.is_connect() => unanswered(&self.shown, &error),
            () => lost(error),
        })?;
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        match notices(response).try_next().await? {
            Some(Notice::Error(error)) => Err(error),
            _ => Err(Error::new(ErrorKind::Incompatible, format!("the runtime answered {status}"))),
        }
    }

    async fn reply<T: DeserializeOwned>(
        &self,
        notices: &mut BoxStream<'static, Result<Notice>>,
        output: Option<OutputListener>,
    ) -> Result<T> {
        loop {
            match notices
                .try_next()
                .await?
                .ok_or_else(|| lost(io::Error::from(io::ErrorKind::UnexpectedEof)))?
            {
                Notice::Progress { task, done, total } => self.progress.report(&task, done, total),
                Notice::Output(text) => output
                    .iter()
                    .for_each(|output| output(&BASE64_STANDARD.decode(&text).unwrap_or_default())),
                Notice::Result(reply) => return decode(reply),
                Notice::Error(error) => return Err(error),
            }
        }
    }

    /// Performs an operation. With no `principal`, it acts for whom the key does.
    pub async fn perform<O: Operation>(
        &self,
        principal: Option<&Principal>,
        session: Option<String>,
        request: O::Request,
        output: Option<OutputListener>,
    ) -> Result<O::Reply> {
        decode(self.perform_route(O::ROUTE, principal, session, encode(&request)?, output).await?)
    }

    /// The same, with the request and the reply as JSON.
    pub async fn perform_route(
        &self,
        route: &Route,
        principal: Option<&Principal>,
        session: Option<String>,
        mut fields: Value,
        output: Option<OutputListener>,
    ) -> Result<Value> {
        let mut path = String::new();
        for (n, part) in route.path.split(['{', '}']).enumerate() {
            match fields
                .as_object_mut()
                .filter(|_| n % 2 == 1)
                .and_then(|fields| fields.remove(part))
            {
                // A name needs no escaping.
                Some(Value::String(name)) if Secret::is_name(&name) => path += &name,
                Some(value) => path += value.as_str().unwrap_or_default().parse::<Name>()?.as_str(),
                None => path += part,
            }
        }
        let request = self.request(route.method.parse().unwrap_or_default(), &path, principal);
        let request = session.iter().fold(request, |it, id| it.header(super::SESSION, id));
        let mut notices = notices(self.send(request.body(fields.to_string())).await?);
        let reply = self.reply(&mut notices, output).await;
        // Only a response that was read to its end leaves its connection for the next.
        notices.next().await;
        reply.map(|reply| route.unwrap_reply(reply))
    }

    /// The events of a namespace, from now on.
    pub async fn events(&self, principal: &Principal) -> Result<BoxStream<'static, Result<Event>>> {
        let request = self.request(Method::GET, super::EVENTS, Some(principal));
        let events = notices(self.send(request).await?).try_filter_map(async |it| match it {
            // An event of a kind that a later release added is passed over.
            Notice::Result(event) => Ok(decode(event).ok()),
            Notice::Error(error) => Err(error),
            _ => Ok(None),
        });
        Ok(events.boxed())
    }

    /// Wakes a sandbox, and gives the id of its VM and a connection that speaks the guest's protocol.
    pub async fn upgrade(
        &self,
        principal: &Principal,
        sandbox: &Name,
    ) -> Result<(String, impl Transport + use<>)> {
        let path = super::CHANNEL.replace("{sandbox}", sandbox.as_str());
        let request = self.request(Method::GET, &path, Some(principal));
        let request =
            request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, super::PROTOCOL);
        let response = self.send(request).await?;
        let vm = response.headers().get(super::VM).and_then(|vm| vm.to_str().ok());
        let vm =
            vm.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS).map(String::from);
        let vm =
            vm.ok_or(io::ErrorKind::InvalidData).context(|| "the runtime opened no channel")?;
        Ok((vm, response.upgrade().await.map_err(lost)?))
    }
}

impl Client {
    /// A client that has not connected yet.
    pub fn new(request: &Endpoint) -> Result<Self> {
        Ok(Self {
            http: HttpClient::new(request)?,
            session: Default::default(),
            closed: Default::default(),
        })
    }

    /// Cancelled when it is closed or dropped.
    pub fn closed(&self) -> CancellationToken {
        self.closed.clone()
    }

    /// Finds another control plane for the session when its own has gone, even if no call is made.
    pub fn keep_session(self: &Arc<Self>) {
        let client = Arc::downgrade(self);
        tokio::spawn(self.closed().run_until_cancelled_owned(async move {
            while let Some(client) =
                tokio::time::sleep(RESUME_INTERVAL).map(|()| client.upgrade()).await
            {
                let _ = client.session().await;
            }
        }));
    }

    /// A session is opened on first use, and again after the server was restarted.
    async fn session(&self) -> Result<String> {
        let http = &self.http;
        let mut session = self.session.lock().await;
        if self.closed.is_cancelled() {
            return Err(closed());
        } else if let Some((id, _)) = session.as_ref().filter(|(_, task)| !task.is_finished()) {
            return Ok(id.clone());
        }
        let request = http.request(Method::POST, super::SESSIONS, None);
        let request = session.iter().fold(request, |it, (id, _)| it.header(super::SESSION, id));
        let mut notices = notices(http.send(request).await?);
        let Opened { session: id } = http.reply(&mut notices, None).await?;
        *session = Some((
            id.clone(),
            AbortOnDropHandle::new(tokio::spawn(notices.for_each(async |_| ()))),
        ));
        Ok(id)
    }

    /// Performs an operation in the session.
    pub async fn perform<O: Operation>(
        &self,
        principal: Option<&Principal>,
        request: O::Request,
        output: Option<OutputListener>,
    ) -> Result<O::Reply> {
        self.http.perform::<O>(principal, Some(self.session().await?), request, output).await
    }

    /// Ends the session. Calls fail from now on.
    pub async fn close(&self) -> Result<()> {
        self.closed.cancel();
        match self.session.lock().await.take().filter(|(_, task)| !task.is_finished()) {
            Some((id, _task)) => {
                self.http.perform::<op::EndSession>(None, Some(id), Nothing {}, None).await
            }
            None => Ok(()),
        }
    }

    /// The events of a namespace, until this is closed.
    pub async fn events(&self, principal: &Principal) -> Result<Events> {
        let events = self.http.events(principal).await?;
        Ok(event_stream(events.take_until(self.closed().cancelled_owned())))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}
