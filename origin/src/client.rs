//! One connection of a client, over any stream.

use std::sync::Arc;

use anyhow::Result;
use http_body_util::BodyExt;
use hyper::{
    Request, Response,
    body::Incoming,
    client::conn::{http1, http2},
    header,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::aws_lc_rs::default_provider,
        pki_types::{CertificateDer, pem::PemObject},
    },
};

use crate::Body;

/// Speaks TLS to `name`, trusting the authorities in `pem` alone, and offering the `protocols`, which
/// are separated by commas.
pub async fn secure<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    name: &str,
    pem: &str,
    protocols: &str,
) -> Result<TlsStream<S>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    let config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()?;
    let mut config = config.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = protocols.split_terminator(',').map(Vec::from).collect();
    Ok(TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into()?, stream).await?)
}

/// A connection in one version of HTTP.
#[derive(Debug)]
pub enum Client {
    /// HTTP/1.1.
    One(http1::SendRequest<Body>),
    /// HTTP/2.
    Two(http2::SendRequest<Body>),
}

impl Client {
    /// Begins HTTP on `stream`.
    pub async fn new(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        is_h2: bool,
    ) -> Result<Self> {
        if is_h2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            return Ok(Self::Two(sender));
        }
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self::One(sender))
    }

    /// Sends a request that has a whole URL.
    pub async fn send(&mut self, mut request: Request<Body>) -> Result<Response<Incoming>> {
        match self {
            Self::Two(sender) => Ok(sender.send_request(request).await?),
            Self::One(sender) => {
                let uri = std::mem::take(request.uri_mut());
                request.headers_mut().insert(header::HOST, uri.host().unwrap_or_default().parse()?);
                *request.uri_mut() =
                    uri.path_and_query().map_or("/", |path| path.as_str()).parse()?;
                sender.ready().await?;
                Ok(sender.send_request(request).await?)
            }
        }
    }

    /// Gives the status and the body of the response.
    pub async fn text(&mut self, request: Request<Body>) -> Result<(u16, String)> {
        let (head, body) = self.send(request).await?.into_parts();
        Ok((head.status.as_u16(), String::from_utf8(body.collect().await?.to_bytes().into())?))
    }
}
