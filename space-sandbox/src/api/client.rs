//! Operations over HTTP, on a Unix socket.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use base64::prelude::*;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, StatusCode, body::Incoming, header, http::request};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use space_core::{Context, Error, ErrorKind, Name, Progress, Result, lock, root_cause};
use space_guest::channel::Channel;
use tokio::net::UnixStream;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
    sync::CancellationToken,
    task::AbortOnDropHandle,
};

use super::{Listener, Notice, Operation, op, relay, requests::Nothing, socket_address};
use crate::{Events, engine::closed, runtime::Party};

#[derive(Debug)]
pub(crate) struct Client {
    socket: PathBuf,
    progress: Progress,
    /// Its id, and the task that ends when the server does.
    session: tokio::sync::Mutex<Option<(String, AbortOnDropHandle<()>)>>,
    closed: CancellationToken,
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

fn decode<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(|error| {
        Error::new(ErrorKind::Incompatible, "the runtime's reply cannot be read").caused_by(error)
    })
}

/// A notice of a kind that a later release added is passed over.
fn notices(response: Response<Incoming>) -> BoxStream<'static, Result<Notice>> {
    let body = StreamReader::new(response.into_body().into_data_stream().map_err(io::Error::other));
    FramedRead::new(body, LinesCodec::new())
        .map_err(lost)
        .try_filter_map(async |line| Ok(serde_json::from_str(&line).ok()))
        .boxed()
}

impl Client {
    pub(crate) fn new(socket: PathBuf, progress: Progress) -> Self {
        Self { socket, progress, session: Default::default(), closed: CancellationToken::new() }
    }

    async fn send(
        &self,
        request: request::Builder,
        party: &Party,
        body: Bytes,
    ) -> Result<Response<Incoming>> {
        let connect = async {
            let (_directory, address) = socket_address(&self.socket)?;
            UnixStream::connect(address).await
        };
        let stream = connect.await.map_err(|error| {
            let kind = if error.kind() == io::ErrorKind::PermissionDenied {
                ErrorKind::PermissionDenied
            } else {
                ErrorKind::Unavailable
            };
            Error::new(kind, format!("no runtime answers at {}", self.socket.display()))
                .caused_by(error)
        })?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(lost)?;
        tokio::spawn(connection.with_upgrades());
        let request = request
            .header(header::HOST, "localhost")
            .header(header::ACCEPT, super::NOTICES)
            .header(super::NAMESPACE, party.namespace.as_str());
        let request =
            party.agent.iter().fold(request, |it, agent| it.header(super::AGENT, agent.as_str()));
        let response = sender
            .send_request(request.body(Full::new(body)).map_err(io::Error::other)?)
            .await
            .map_err(lost)?;
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        match notices(response).try_next().await? {
            Some(Notice::Error(error)) => Err(error),
            _ => Err(Error::new(ErrorKind::Incompatible, format!("the runtime answered {status}"))),
        }
    }

    /// A session is opened on first use, and again after the server was restarted.
    async fn session(&self) -> Result<String> {
        let mut session = self.session.lock().await;
        if self.closed.is_cancelled() {
            return Err(closed());
        } else if let Some((id, _)) = session.as_ref().filter(|(_, task)| !task.is_finished()) {
            return Ok(id.clone());
        }
        let mut notices = notices(
            self.send(Request::post(super::SESSIONS), &Party::default(), Bytes::new()).await?,
        );
        let id: String = self.reply(&mut notices, None).await?;
        *session = Some((
            id.clone(),
            AbortOnDropHandle::new(tokio::spawn(notices.for_each(async |_| ()))),
        ));
        Ok(id)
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
        party: &Party,
        request: O::Request,
        output: Option<Listener>,
    ) -> Result<O::Reply> {
        self.perform_in::<O>(self.session().await?, party, request, output).await
    }

    async fn perform_in<O: Operation>(
        &self,
        session: String,
        party: &Party,
        request: O::Request,
        output: Option<Listener>,
    ) -> Result<O::Reply> {
        let unsendable = |error| {
            Error::new(ErrorKind::InvalidInput, "the request cannot be sent").caused_by(error)
        };
        let (mut fields, mut path) =
            (serde_json::to_value(request).map_err(unsendable)?, String::new());
        for (n, part) in O::ROUTE.path.split(['{', '}']).enumerate() {
            match fields
                .as_object_mut()
                .filter(|_| n % 2 == 1)
                .and_then(|fields| fields.remove(part))
            {
                // A name needs no escaping.
                Some(value) => path += value.as_str().unwrap_or_default().parse::<Name>()?.as_str(),
                None => path += part,
            }
        }
        let request =
            Request::builder().method(O::ROUTE.method).uri(path).header(super::SESSION, session);
        self.reply(
            &mut notices(self.send(request, party, fields.to_string().into()).await?),
            output,
        )
        .await
    }

    /// Ends the session. Calls fail from now on.
    pub(crate) async fn close(&self) -> Result<()> {
        self.closed.cancel();
        match self.session.lock().await.take().filter(|(_, task)| !task.is_finished()) {
            Some((id, _task)) => {
                self.perform_in::<op::EndSession>(id, &Party::default(), Nothing {}, None).await
            }
            None => Ok(()),
        }
    }

    pub(crate) async fn events(self: &Arc<Self>, party: &Party) -> Result<Events> {
        let notices = notices(self.send(Request::get(super::EVENTS), party, Bytes::new()).await?);
        let events = notices.try_filter_map(async |notice| match notice {
            // An event of a kind that a later release added is passed over.
            Notice::Result(event) => Ok(decode(event).ok()),
            Notice::Error(error) => Err(error),
            _ => Ok(None),
        });
        Ok(Events::new(events.take_until(self.closed.clone().cancelled_owned())))
    }

    /// The channel to `vm`, or to the VM that has taken its place.
    pub(crate) async fn channel(
        &self,
        party: &Party,
        sandbox: &Name,
        vm: &str,
        lines: &Lines,
    ) -> Result<Channel> {
        let _dialing = lines.dialing.lock().await;
        {
            let mut open = lock(&lines.open);
            open.retain(|(_, channel, _)| !channel.is_closed());
            if let Some((_, channel, _)) = open.iter().find(|(id, ..)| id == vm) {
                return Ok(channel.clone());
            }
        }
        let request = Request::get(super::CHANNEL.replace("{sandbox}", sandbox.as_str()));
        let request =
            request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, super::PROTOCOL);
        let response = self.send(request, party, Bytes::new()).await?;
        let vm = response
            .headers()
            .get(super::VM)
            .and_then(|vm| vm.to_str().ok())
            .filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let vm = vm
            .map(String::from)
            .ok_or(io::ErrorKind::InvalidData)
            .context(|| "the runtime opened no channel")?;
        let (channel, guard) =
            relay::dial(TokioIo::new(hyper::upgrade::on(response).await.map_err(lost)?)).await?;
        lock(&lines.open).push((vm, channel.clone(), guard));
        Ok(channel)
    }
}
