//! A connection that is HTTP, whose requests are judged one by one.

mod body;
mod exchange;
mod mask;
mod mcp;
mod swap;
mod upstream;
mod websocket;

use std::{
    io,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use space_core::{Attempt, Transport, lock};
use tokio_util::sync::CancellationToken;

use self::upstream::Upstream;
use crate::{dial::Socket, permit::ConnectionGuard, refusal::Refusal};

/// The most that the head of a request may have, in bytes and in headers.
const MAX_HEAD: u32 = 64 << 10;
const MAX_HEADERS: usize = 256;
/// How many requests one HTTP/2 connection may have open.
const MAX_STREAMS: u32 = 128;
/// HTTP/2 flow-control windows per stream: for request bodies, and for response bodies.
const WINDOWS: [u32; 2] = [256 << 10, 1 << 20];

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// Runs tasks that end with the connection.
#[derive(Clone, Default)]
struct Tasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

struct Session {
    guard: Arc<ConnectionGuard>,
    /// What its requests have in common.
    attempt: Attempt,
    upstream: Upstream,
    /// If set, every request gets this refusal. It is already in the audit log.
    fault: Option<Refusal>,
    /// The WebSocket relay to run after an upgrade.
    websocket_relay: Mutex<Option<BoxFuture<'static, ()>>>,
}

/// `socket` is a connection to the server that has been made already.
pub(crate) async fn serve(
    guard: Arc<ConnectionGuard>,
    attempt: Attempt,
    client: impl Transport + 'static,
    is_h2: bool,
    socket: Option<Socket>,
    fault: Option<Refusal>,
) {
    let tasks = Tasks::default();
    let client = TokioIo::new(client);
    let _end = tasks.0.clone().drop_guard();
    let upstream = Upstream::new(guard.clone(), tasks.clone(), attempt.tls, is_h2, socket);
    let session =
        Arc::new(Session { guard, attempt, upstream, fault, websocket_relay: Mutex::default() });
    let service = service_fn(|request| session.clone().answer(request));
    let served = if is_h2 {
        let mut server = http2::Builder::new(tasks);
        server
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD);
        // A request that waits must not use up the window that the others need.
        server
            .initial_stream_window_size(WINDOWS[0])
            .initial_connection_window_size(MAX_STREAMS * WINDOWS[0]);
        server.serve_connection(client, service).await
    } else {
        let mut server = http1::Builder::new();
        server.auto_date_header(false).preserve_header_case(true).max_headers(MAX_HEADERS);
        server
            .max_buf_size(MAX_HEAD as usize)
            .serve_connection(client, service)
            .with_upgrades()
            .await
    };
    if let Some(error) = served.err().filter(hyper::Error::is_parse) {
        let refusal = Refusal::forbidden("it is not HTTP, or its head is over the limit");
        session.guard.gate.refuse(&session.attempt, &refusal.because(error));
    }
    let websocket_relay = lock(&session.websocket_relay).take();
    futures::future::OptionFuture::from(websocket_relay).await;
}
