//! Firecracker's HTTP API, on its Unix socket.

use std::{io, path::Path, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, client::conn::http1};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use space_core::{Error, ErrorKind, Result};
use tokio::net::UnixStream;

const MAX_REPLY: usize = 64 << 10;

pub(super) async fn call(
    socket: &Path,
    method: Method,
    route: &str,
    body: Option<Value>,
) -> Result<Value> {
    let stream = loop {
        match UnixStream::connect(socket).await {
            Ok(stream) => break stream,
            // A new process gives no sign when it begins to listen.
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ECONNREFUSED)) =>
            {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Err(error) => return Err(error.into()),
        }
    };
    let exchange = async {
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let body = Full::new(body.map_or_else(Bytes::new, |body| body.to_string().into()));
        let request = Request::builder().method(method).uri(route).body(body)?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_REPLY).collect().await?.to_bytes()))
    };
    let reply: Result<_, Box<dyn std::error::Error + Send + Sync>> = exchange.await;
    let (status, body) = reply.map_err(io::Error::other)?;
    let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
    if status.is_success() {
        return Ok(reply);
    }
    let fault = reply["fault_message"].as_str().unwrap_or(status.as_str());
    let is_full = fault.contains(&format!("(os error {})", libc::ENOSPC));
    let kind = if is_full { ErrorKind::StorageFull } else { ErrorKind::VmFailed };
    Err(Error::new(kind, format!("Firecracker refused {route}: {fault}")))
}
