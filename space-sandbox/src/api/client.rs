//! Operations over HTTP, on a Unix socket or on TCP.

use std::{
    fs::File,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::prelude::*;
use futures::{FutureExt, StreamExt, TryStreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use reqwest::{
    Certificate, ClientBuilder, Method, RequestBuilder, Response, StatusCode, Upgraded, Url, header,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use space_core::{
    Context, Error, ErrorKind, Name, Progress, Result, Role, Secret, Transport, lock, root_cause,
};
use space_guest::channel::Channel;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
    sync::CancellationToken,
    task::AbortOnDropHandle,
};

use super::{Listener, Notice, Operation, Route, op, relay, requests::Nothing, socket_address};
use crate::{Connect, Event, Events, connect::Address, engine::closed, runtime::Party};

const RESUMING: Duration = Duration::from_secs(1);
const UNANSWERED: &str = "no runtime answers";
const CONNECTING: Duration = Duration::from_secs(30);
/// Less than a server keeps an idle connection for, so that no request meets it closing.
const IDLE: Duration = Duration::from_secs(20);

/// Sends requests, with or without a session.
#[derive(Clone, Debug)]
pub(crate) struct Wire {
    http: reqwest::Client,
    /// With no slash at its end.
    base: String,
    /// What errors call the server.
    shown: String,
    key: Option<Secret>,
    /// The most that its requests are to have, if that is less than the key's.
    role: Option<Role>,
    progress: Progress,
    /// The directory by which the socket is named.
    _directory: Option<Arc<File>>,
}

#[derive(Debug)]
pub(crate) struct Client {
    pub(crate) wire: Wire,
    /// Its id, and the task that ends when the server does.
    session: tokio::sync::Mutex<Option<(String, AbortOnDropHandle<()>)>>,
    closed: CancellationToken,
}

#[derive(serde::Deserialize)]
struct Opened {
    session: String,
}

/// A handle's channels: to the VM that its sandbox has, and to earlier ones until they end.
#[derive(Debug, Default)]
pub(crate) struct Lines {
    open: Mutex<Vec<(String, Channel, tokio_util::sync::DropGuard)>>,
    dialing: tokio::sync::Mutex<()>,
}

pub(super) fn lost(cause: impl std::error::Error + 'static) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("the connection to the runtime was lost: {}", root_cause(&cause)),
    )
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
#[cfg(feature = "cluster")]
pub(crate) fn is_unanswered(error: &Error) -> bool {
    error.message().starts_with(UNANSWERED)
}

pub(crate) fn encode(request: &impl Serialize) -> Result<Value> {
    serde_json::to_value(request).map_err(|error| {
        Error::new(ErrorKind::InvalidInput, "the request cannot be sent").caused_by(error)
    })
}

/// A key goes to the server that was named, and to no proxy or other address.
fn builder() -> ClientBuilder {
    let http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    http.http1_only().connect_timeout(CONNECTING).pool_idle_timeout(IDLE)
}

pub(crate) fn decode<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(|error| {
        Error::new(ErrorKind::Incompatible, "the runtime's reply cannot be read").caused_by(error)
    })
}

/// A notice of a kind that a later release added is passed over.
fn notices(response: Response) -> BoxStream<'static, Result<Notice>> {
    let body = reqwest::Body::from(response).into_data_stream().map_err(io::Error::other);
    FramedRead::new(StreamReader::new(body), LinesCodec::new())
        .map_err(lost)
        .try_filter_map(async |line| Ok(serde_json::from_str(&line).ok()))
        .boxed()
}

impl Wire {
    fn new(Connect { address, key, authority, progress, .. }: &Connect) -> Result<Self> {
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
        let (key, progress) = (key.clone(), progress.clone());
        Ok(Self { http, base, shown, key, role: None, progress, _directory: directory })
    }

    /// For the nodes that this `authority` vouches for. It leads nowhere but through [`at`](Self::at).
    #[cfg(feature = "cluster")]
    pub(crate) fn to_nodes(authority: &str, key: Secret) -> Result<Self> {
        let build =
            |root| builder().connect_timeout(Duration::from_secs(5)).tls_certs_only([root]).build();
        let http = Certificate::from_pem(authority.as_bytes())
            .and_then(build)
            .map_err(io::Error::other)?;
        let (base, shown, role, progress, _directory) = Default::default();
        Ok(Self { http, base, shown, key: Some(key), role, progress, _directory })
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn at(&self, url: &str, role: Role, progress: Progress) -> Self {
        Self { base: url.into(), shown: url.into(), role: Some(role), progress, ..self.clone() }
    }

    /// With no `party`, it acts for whom the key does.
    fn request(&self, method: Method, path: &str, party: Option<&Party>) -> RequestBuilder {
        let mut request = self.http.request(method, format!("{}{path}", self.base));
        if let Some(key) = &self.key {
            request = request.bearer_auth(String::from_utf8_lossy(key.expose().trim_ascii()));
        }
        if let Some(Party { namespace, agent }) = party {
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
        output: Option<Listener>,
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

    pub(crate) async fn perform<O: Operation>(
        &self,
        party: Option<&Party>,
        session: Option<String>,
        request: O::Request,
        output: Option<Listener>,
    ) -> Result<O::Reply> {
        decode(self.perform_route(&O::ROUTE, party, session, encode(&request)?, output).await?)
    }

    pub(crate) async fn perform_route(
        &self,
        route: &Route,
        party: Option<&Party>,
        session: Option<String>,
        mut fields: Value,
        output: Option<Listener>,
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
        let request = self.request(route.method.parse().unwrap_or_default(), &path, party);
        let request = session.iter().fold(request, |it, id| it.header(super::SESSION, id));
        let mut notices = notices(self.send(request.body(fields.to_string())).await?);
        let reply = self.reply(&mut notices, output).await;
        // Only a response that was read to its end leaves its connection for the next.
        notices.next().await;
        reply.map(|reply| route.wrapping.open(reply))
    }

    pub(crate) async fn events(&self, party: &Party) -> Result<BoxStream<'static, Result<Event>>> {
        let request = self.request(Method::GET, super::EVENTS, Some(party));
        let events = notices(self.send(request).await?).try_filter_map(async |it| match it {
            // An event of a kind that a later release added is passed over.
            Notice::Result(event) => Ok(decode(event).ok()),
            Notice::Error(error) => Err(error),
            _ => Ok(None),
        });
        Ok(events.boxed())
    }

    /// Wakes a sandbox, and gives the id of its VM and a connection that speaks the guest's protocol.
    pub(crate) async fn upgrade(
        &self,
        party: &Party,
        sandbox: &Name,
    ) -> Result<(String, Upgraded)> {
        let path = super::CHANNEL.replace("{sandbox}", sandbox.as_str());
        let request = self.request(Method::GET, &path, Some(party));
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
    pub(crate) fn new(request: &Connect) -> Result<Self> {
        Ok(Self {
            wire: Wire::new(request)?,
            session: Default::default(),
            closed: Default::default(),
        })
    }

    /// Cancelled when it is closed or dropped.
    pub(crate) fn closed(&self) -> CancellationToken {
        self.closed.clone()
    }

    /// Finds another control plane for the session when its own has gone, even if no call is made.
    pub(crate) fn keep_session(self: &Arc<Self>) {
        let client = Arc::downgrade(self);
        tokio::spawn(self.closed().run_until_cancelled_owned(async move {
            while let Some(client) = tokio::time::sleep(RESUMING).map(|()| client.upgrade()).await {
                let _ = client.session().await;
            }
        }));
    }

    /// A session is opened on first use, and again after the server was restarted.
    async fn session(&self) -> Result<String> {
        let (wire, mut session) = (&self.wire, self.session.lock().await);
        if self.closed.is_cancelled() {
            return Err(closed());
        } else if let Some((id, _)) = session.as_ref().filter(|(_, task)| !task.is_finished()) {
            return Ok(id.clone());
        }
        let request = wire.request(Method::POST, super::SESSIONS, None);
        let request = session.iter().fold(request, |it, (id, _)| it.header(super::SESSION, id));
        let mut notices = notices(wire.send(request).await?);
        let Opened { session: id } = wire.reply(&mut notices, None).await?;
        *session = Some((
            id.clone(),
            AbortOnDropHandle::new(tokio::spawn(notices.for_each(async |_| ()))),
        ));
        Ok(id)
    }

    pub(crate) async fn perform<O: Operation>(
        &self,
        party: Option<&Party>,
        request: O::Request,
        output: Option<Listener>,
    ) -> Result<O::Reply> {
        self.wire.perform::<O>(party, Some(self.session().await?), request, output).await
    }

    /// Ends the session. Calls fail from now on.
    pub(crate) async fn close(&self) -> Result<()> {
        self.closed.cancel();
        match self.session.lock().await.take().filter(|(_, task)| !task.is_finished()) {
            Some((id, _task)) => {
                self.wire.perform::<op::EndSession>(None, Some(id), Nothing {}, None).await
            }
            None => Ok(()),
        }
    }

    pub(crate) async fn events(self: &Arc<Self>, party: &Party) -> Result<Events> {
        let events = self.wire.events(party).await?;
        Ok(Events::new(events.take_until(self.closed().cancelled_owned())))
    }
}

impl Lines {
    /// The channel to `vm`, or else to the VM that `dial` leads to.
    pub(crate) async fn channel<T: Transport + 'static>(
        &self,
        vm: &str,
        dial: impl Future<Output = Result<(String, T)>>,
    ) -> Result<Channel> {
        let _dialing = self.dialing.lock().await;
        {
            let mut open = lock(&self.open);
            open.retain(|(_, channel, _)| !channel.is_closed());
            if let Some((_, channel, _)) = open.iter().find(|(id, ..)| id == vm) {
                return Ok(channel.clone());
            }
        }
        let (vm, connection) = dial.await?;
        let (channel, guard) = relay::dial(connection).await?;
        lock(&self.open).push((vm, channel.clone(), guard));
        Ok(channel)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}
