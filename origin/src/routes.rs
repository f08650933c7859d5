//! What the server answers. Each path can follow `/private`, and then needs the token.
//!
//! | Path | Answer |
//! |---|---|
//! | `/echo/…` | The request as text, with its `Authorization` in a header too |
//! | `/packed/CODING` | The same, compressed |
//! | `/bytes/N` | That many zeros |
//! | `/paced/N` | That many parts of a megabyte, each after a step, and filled with its number |
//! | `/events` | An event at once, and one after each step |
//! | `/sink` | The length of the body |
//! | `/socket` | A WebSocket that sends the `Authorization`, and then echoes |
//! | `/git/…`, `/files/…` | What is in the directory |

use std::{
    io,
    process::Stdio,
    sync::{Arc, PoisonError},
};

use anyhow::{Context, Result};
use async_compression::tokio::bufread::{BrotliEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder};
use base64::prelude::*;
use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Request, Response,
    body::{Frame, Incoming},
    header,
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::derive_accept_key, protocol::Role},
};

use crate::State;

/// The size of the pieces of a large body.
pub const BLOCK: usize = 1 << 20;

/// The body of a request or a response.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A body of known length.
pub fn whole(content: impl Into<Bytes>) -> Body {
    Full::new(content.into()).map_err(io::Error::other).boxed_unsync()
}

fn streamed(parts: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(parts.map(|part| Ok(Frame::data(part)))).boxed_unsync()
}

/// A body of `length` zeros, which is made as it is sent.
pub fn zeros(length: usize) -> Body {
    let block = Bytes::from(vec![0; BLOCK]);
    streamed(stream::iter(
        (0..length).step_by(BLOCK).map(move |at| block.slice(..BLOCK.min(length - at))),
    ))
}

fn after_steps(state: Arc<State>) -> impl Stream<Item = u8> {
    stream::unfold((state, 1u8), async |(state, n)| {
        state.steps.acquire().await.ok()?.forget();
        Some((n, (state, n.wrapping_add(1))))
    })
}

pub(crate) async fn answer(
    state: Arc<State>,
    mut request: Request<Incoming>,
) -> Result<Response<Body>> {
    let response = Response::builder();
    let path = request.uri().path().to_owned();
    let authorization =
        request.headers().get(header::AUTHORIZATION).map_or(Ok(""), |it| it.to_str())?.to_owned();
    let password =
        BASE64_STANDARD.decode(authorization.trim_start_matches("Basic ")).unwrap_or_default();
    let token = state.token.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let has_token = authorization == format!("Bearer {token}")
        || password.ends_with(format!(":{token}").as_bytes());
    if path.starts_with("/private") && !has_token {
        return Ok(response
            .status(401)
            .header(header::WWW_AUTHENTICATE, "Basic realm=\"origin\"")
            .body(whole("who?"))?);
    }
    let path = path.trim_start_matches("/private").trim_start_matches('/');
    let (route, rest) = path.split_once('/').unwrap_or((path, ""));
    Ok(match route {
        "echo" => {
            let text = describe(request).await?;
            state.seen.lock().unwrap_or_else(PoisonError::into_inner).push(text.clone());
            response.header("x-echo", authorization).body(whole(text))?
        }
        "packed" => {
            let text = describe(request).await?;
            let mut packed = Vec::new();
            match rest {
                "gzip" => GzipEncoder::new(text.as_bytes()).read_to_end(&mut packed).await?,
                "br" => BrotliEncoder::new(text.as_bytes()).read_to_end(&mut packed).await?,
                "zstd" => ZstdEncoder::new(text.as_bytes()).read_to_end(&mut packed).await?,
                _ => ZlibEncoder::new(text.as_bytes()).read_to_end(&mut packed).await?,
            };
            response.header(header::CONTENT_ENCODING, rest).body(whole(packed))?
        }
        "bytes" => response.header(header::CONTENT_LENGTH, rest).body(zeros(rest.parse()?))?,
        "paced" => response.body(streamed(
            after_steps(state).take(rest.parse()?).map(|n| vec![n; BLOCK].into()),
        ))?,
        "events" => {
            let events = stream::iter([0])
                .chain(after_steps(state))
                .map(|n| format!("data: {n}\n\n").into());
            response.header(header::CONTENT_TYPE, "text/event-stream").body(streamed(events))?
        }
        "sink" => {
            let length = request
                .into_data_stream()
                .try_fold(0, async |sum, data| Ok(sum + data.len()))
                .await?;
            response.body(whole(length.to_string()))?
        }
        "socket" => {
            let key = derive_accept_key(
                request.headers().get(header::SEC_WEBSOCKET_KEY).context("no key")?.as_bytes(),
            );
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                let mut socket = WebSocketStream::from_raw_socket(
                    TokioIo::new(upgrade.await?),
                    Role::Server,
                    None,
                )
                .await;
                socket.send(authorization.into()).await?;
                let (back, messages) = socket.split();
                anyhow::Ok(
                    messages
                        .try_filter(|it| std::future::ready(it.is_text() || it.is_binary()))
                        .forward(back)
                        .await?,
                )
            });
            let response = response
                .status(101)
                .header(header::CONNECTION, "upgrade")
                .header(header::UPGRADE, "websocket");
            response.header(header::SEC_WEBSOCKET_ACCEPT, key).body(whole(""))?
        }
        "git" => git(&state, rest, request).await?,
        "files" if !rest.contains("..") => {
            let path = state.directory.path().join(rest.trim_start_matches('/'));
            let (path, kind) = if path.is_dir() {
                (path.join("index.html"), "text/html")
            } else {
                (path, "application/octet-stream")
            };
            match tokio::fs::read(path).await {
                Ok(content) => response.header(header::CONTENT_TYPE, kind).body(whole(content))?,
                Err(_) => response.status(404).body(whole(""))?,
            }
        }
        _ => response.status(404).body(whole(""))?,
    })
}

async fn describe(request: Request<Incoming>) -> Result<String> {
    let (head, body) = request.into_parts();
    let headers: String = head
        .headers
        .iter()
        .map(|(name, value)| format!("{name}: {}\n", value.as_bytes().escape_ascii()))
        .collect();
    let body = body.collect().await?.to_bytes();
    Ok(format!(
        "{} {} {:?}\n{headers}\n{}",
        head.method,
        head.uri,
        head.version,
        String::from_utf8_lossy(&body)
    ))
}

/// Git's own server, by CGI.
async fn git(state: &State, path: &str, request: Request<Incoming>) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let mut command = tokio::process::Command::new("git");
    command
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", state.directory.path())
        .env("GIT_HTTP_EXPORT_ALL", "1");
    command
        .env("REMOTE_USER", "agent")
        .env("PATH_INFO", format!("/{path}"))
        .env("REQUEST_METHOD", head.method.as_str());
    command.env("QUERY_STRING", head.uri.query().unwrap_or_default());
    for (variable, name) in [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ] {
        command
            .envs(head.headers.get(name).and_then(|value| Some((variable, value.to_str().ok()?))));
    }
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().context("a pipe")?.write_all(&body.collect().await?.to_bytes()).await?;
    let mut output = Bytes::from(child.wait_with_output().await?.stdout);
    let head =
        output.split_to(output.windows(4).position(|it| it == b"\r\n\r\n").context("no head")? + 4);
    let headers = str::from_utf8(&head)?.lines().filter_map(|line| line.split_once(": "));
    Ok(headers
        .fold(Response::builder(), |response, (name, value)| response.header(name, value))
        .body(whole(output))?)
}
