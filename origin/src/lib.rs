//! A web server on loopback that stands for the internet, and a client for it.

mod client;
mod routes;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
pub use client::{Client, secure};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
pub use routes::{BLOCK, Body, whole, zeros};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer},
};
use tokio_util::task::AbortOnDropHandle;

/// Serves each name below `example.test`, until it is dropped. `routes.rs` has what it answers.
#[derive(Debug)]
pub struct Origin {
    /// Where it speaks HTTPS, in both versions.
    pub https: SocketAddr,
    /// Where it speaks HTTPS, in HTTP/1 alone.
    pub old_https: SocketAddr,
    /// Where it speaks plain HTTP.
    pub http: SocketAddr,
    state: Arc<State>,
    _servers: [AbortOnDropHandle<()>; 3],
}

#[derive(Debug)]
struct State {
    directory: tempfile::TempDir,
    token: Mutex<String>,
    seen: Mutex<Vec<String>>,
    steps: Semaphore,
}

impl Origin {
    /// Starts it, with a new authority. What is below `/private` needs `token`.
    pub async fn start(token: &str) -> Result<Self> {
        let mut root = CertificateParams::default();
        let directory = tempfile::tempdir()?;
        root.distinguished_name.push(DnType::CommonName, "Origin authority");
        (root.is_ca, root.key_usages) =
            (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
        let root = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        std::fs::write(directory.path().join("ca.pem"), root.pem())?;
        let mut leaf = CertificateParams::new(["*.example.test".into()])?;
        leaf.use_authority_key_identifier_extension = true;
        let config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![leaf.signed_by(&key, &root)?.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )?;
        let offering = |protocols: &[&str]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| Vec::from(*protocol)).collect();
            Some(TlsAcceptor::from(Arc::new(config)))
        };
        let state = Arc::new(State {
            directory,
            token: Mutex::new(token.into()),
            seen: Mutex::default(),
            steps: Semaphore::new(0),
        });
        let (https, first) = listen(&state, offering(&["h2", "http/1.1"])).await?;
        let (old_https, second) = listen(&state, offering(&["http/1.1"])).await?;
        let (http, third) = listen(&state, None).await?;
        Ok(Self { https, old_https, http, state, _servers: [first, second, third] })
    }

    /// The directory whose files and Git repositories it serves.
    pub fn directory(&self) -> &Path {
        self.state.directory.path()
    }

    /// The file with the certificate of its authority.
    pub fn authority(&self) -> PathBuf {
        self.directory().join("ca.pem")
    }

    /// Accepts this token from now on, and no other.
    pub fn set_token(&self, token: &str) {
        *self.state.token.lock().unwrap_or_else(PoisonError::into_inner) = token.into();
    }

    /// The requests to `/echo` since the last call, each as text.
    pub fn seen(&self) -> Vec<String> {
        std::mem::take(&mut self.state.seen.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Lets `/events` send its next event, or `/paced` its next part.
    pub fn step(&self) {
        self.state.steps.add_permits(1);
    }
}

async fn listen(
    state: &Arc<State>,
    tls: Option<TlsAcceptor>,
) -> Result<(SocketAddr, AbortOnDropHandle<()>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let state = state.clone();
    let address = listener.local_addr()?;
    let accept = async move {
        let mut connections = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            let state = state.clone();
            let tls = tls.clone();
            connections.spawn(async move {
                socket.set_nodelay(true)?;
                match tls {
                    Some(tls) => serve(state, tls.accept(socket).await?).await,
                    None => serve(state, socket).await,
                }
            });
        }
    };
    Ok((address, AbortOnDropHandle::new(tokio::spawn(accept))))
}

async fn serve(
    state: Arc<State>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<()> {
    let service = service_fn(move |request| routes::answer(state.clone(), request));
    let server = auto::Builder::new(TokioExecutor::new());
    server
        .serve_connection_with_upgrades(TokioIo::new(stream), service)
        .await
        .map_err(anyhow::Error::from_boxed)
}
