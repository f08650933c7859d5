use std::{
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
};

use axum::{Extension, Router};
use axum_server::{
    Handle,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use hyper_util::rt::TokioTimer;
use rustix::process::{Resource, getrlimit};
use space_core::Context;
use space_sandbox::{Error, ErrorKind, IsolationLevel, Result, serve::Served};
use tokio_rustls::rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::{
    admission::Admission,
    call::{IO_TIMEOUT, invalid},
};

const MAX_CONNECTIONS: usize = 65_536;

/// Marks a request that came through TLS.
#[derive(Clone, Copy)]
pub(crate) struct Secure;

/// A TCP address to serve on. Beyond loopback it needs TLS and hardware isolation, unless it is told otherwise.
#[derive(Clone, Debug)]
#[must_use]
pub struct Listen {
    address: SocketAddr,
    tls: Option<(PathBuf, PathBuf)>,
    allows_plain: bool,
    allows_emulation: bool,
}

/// Port 7700 on loopback.
impl Default for Listen {
    fn default() -> Self {
        Self::on(([127, 0, 0, 1], 7700))
    }
}

impl Listen {
    /// This address, where port 0 is any.
    pub fn on(address: impl Into<SocketAddr>) -> Self {
        Self { address: address.into(), tls: None, allows_plain: false, allows_emulation: false }
    }

    /// Serves HTTPS, with a chain of certificates and its private key, in PEM.
    pub fn tls(self, chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { tls: Some((chain.into(), key.into())), ..self }
    }

    /// Serves plain HTTP beyond loopback, as behind a proxy that does the TLS.
    pub fn allow_plain_http(self) -> Self {
        Self { allows_plain: true, ..self }
    }

    /// Serves emulated VMs beyond loopback, though QEMU's makers count them as no security boundary.
    pub fn allow_emulation(self) -> Self {
        Self { allows_emulation: true, ..self }
    }

    fn check(&self, level: IsolationLevel) -> Result<()> {
        let (fault, remedy) = match () {
            () if self.address.ip().to_canonical().is_loopback() => return Ok(()),
            () if self.tls.is_none() && !self.allows_plain => {
                ("keys would travel in the clear", "give it a certificate, or allow plain HTTP")
            }
            () if level < IsolationLevel::UserKernel && !self.allows_emulation => (
                "emulation is no security boundary",
                "use gVisor or a host with KVM, or allow emulation",
            ),
            () => return Ok(()),
        };
        let message = format!("{} is beyond loopback, and {fault}", self.address);
        Err(Error::new(ErrorKind::HostSetup, message).with_remedy(remedy))
    }

    pub(crate) fn open(self, served: &Served) -> Result<Listener> {
        let pems = match (served.certify(self.address.ip())?, &self.tls) {
            (Some(_), files) if files.is_some() || self.address.ip().is_unspecified() => {
                return Err(invalid(
                    "a node makes its own certificate, for the one address that it listens on",
                )
                .with_remedy(
                    "give it the address at which control planes reach it, and no certificate",
                ));
            }
            (Some(pems), _) => {
                Some(pems.map(|pem| (pem.into_bytes(), "the node's identity".into())))
            }
            (None, Some((chain, key))) => Some([read(chain)?, read(key)?]),
            (None, None) => None,
        };
        let allows_plain = self.allows_plain || pems.is_some();
        // A control plane runs no VMs itself. `refuse_emulation` below applies the check to its nodes.
        let level = served.own_isolation().unwrap_or(IsolationLevel::Hardware);
        Self { allows_plain, ..self.clone() }.check(level)?;
        if !self.allows_emulation && !self.address.ip().to_canonical().is_loopback() {
            served.refuse_emulation();
        }
        let tls = pems.map(configure).transpose()?;
        let listen = || {
            let socket = match self.address {
                SocketAddr::V4(_) => tokio::net::TcpSocket::new_v4(),
                SocketAddr::V6(_) => tokio::net::TcpSocket::new_v6(),
            }?;
            socket.set_reuseaddr(true).and_then(|()| socket.bind(self.address))?;
            socket.listen(4096)?.into_std()
        };
        let socket = listen().context(|| format!("cannot listen on {}", self.address))?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let half = getrlimit(Resource::Nofile).current.and_then(|all| (all / 2).try_into().ok());
        let admission = Admission::new(half.unwrap_or(MAX_CONNECTIONS).min(MAX_CONNECTIONS));
        Ok(Listener { url: format!("{scheme}://{}", socket.local_addr()?), socket, tls, admission })
    }
}

/// PEM, and what errors call it.
type Pem = (Vec<u8>, String);

fn read(path: &Path) -> Result<Pem> {
    let pem = std::fs::read(path).context(|| format!("cannot read {}", path.display()))?;
    Ok((
        pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem).to_vec(),
        path.display().to_string(),
    ))
}

fn configure([chain, key]: [Pem; 2]) -> Result<RustlsConfig> {
    let lacks = |(_, shown): &Pem, what| invalid(format!("{shown} has no {what} in PEM"));
    let certificates = CertificateDer::pem_slice_iter(&chain.0).collect::<Result<Vec<_>, _>>();
    let certificates = certificates.ok().filter(|all| !all.is_empty());
    let certificates = certificates.ok_or_else(|| lacks(&chain, "certificate"))?;
    let key = PrivateKeyDer::from_pem_slice(&key.0).map_err(|_| lacks(&key, "private key"))?;
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(certificates, key))
        .map_err(|error| invalid("the certificate and its key do not work").caused_by(error))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(RustlsConfig::from_config(Arc::new(config)))
}

#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) url: String,
    socket: TcpListener,
    tls: Option<RustlsConfig>,
    admission: Admission,
}

impl Listener {
    pub(crate) async fn serve(self, router: Router, handle: Handle<SocketAddr>) -> Result<()> {
        let mut server =
            axum_server::from_tcp(self.socket)?.handle(handle).first_request_timeout(IO_TIMEOUT);
        server.http_builder().http1().timer(TokioTimer::new()).header_read_timeout(IO_TIMEOUT);
        server.http_builder().http2().timer(TokioTimer::new()).keep_alive_interval(IO_TIMEOUT);
        Ok(match self.tls {
            Some(tls) => {
                let server = server.acceptor(RustlsAcceptor::new(tls).acceptor(self.admission));
                server.serve(router.layer(Extension(Secure)).into_make_service()).await
            }
            None => server.acceptor(self.admission).serve(router.into_make_service()).await,
        }?)
    }
}

#[cfg(test)]
mod tests {
    use super::{IsolationLevel::*, *};

    #[test]
    fn beyond_loopback_it_needs_tls_and_hardware_unless_told_otherwise() {
        let fault = |listen: Listen, level| listen.check(level).unwrap_err().to_string();
        let anywhere = || Listen::on(([0, 0, 0, 0], 0));
        assert!(fault(anywhere(), Hardware).contains("in the clear"));
        assert!(fault(anywhere().tls("a", "b"), Emulated).contains("no security boundary"));
        anywhere().tls("a", "b").check(Hardware).unwrap();
        anywhere().allow_plain_http().allow_emulation().check(Emulated).unwrap();
        Listen::default().check(Emulated).unwrap();
    }
}
