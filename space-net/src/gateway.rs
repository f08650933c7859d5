//! What all gates share.

use std::{io, path::PathBuf, sync::Arc};

use base64::prelude::*;
use hyper_util::client::proxy::matcher::Matcher;
use space_core::{
    Context, Credentials, Error, ErrorKind, Inspector, Name, Policy, Registries, Result, Rule,
    blocking,
};
use tokio::sync::{OnceCell, watch};
use tokio_rustls::rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::{Decision, Dialer, Lease, Network, audit, cache::Cache, dialer::System};

/// Extension points for the program that embeds the runtime.
#[derive(Clone, Debug, Default)]
pub struct Hooks {
    /// Asked for the secrets that the [`Network`] has no source for.
    pub credentials: Option<Arc<dyn Credentials>>,
    /// Request inspectors, each with a rule that selects its requests (matched as a deny rule would be).
    pub inspectors: Vec<(Rule, Arc<dyn Inspector>)>,
    /// Takes the place of the system's resolver and sockets.
    pub dialer: Option<Arc<dyn Dialer>>,
    /// If set, outbound traffic is allowed only while this lease is valid.
    pub lease: Option<Arc<dyn Lease>>,
}

/// The operator's settings, and the audit logs.
#[derive(Debug)]
pub struct Gateway {
    pub(crate) settings: watch::Sender<Arc<Settings>>,
    pub(crate) credentials: Option<Arc<dyn Credentials>>,
    pub(crate) inspectors: Vec<(Policy, Arc<dyn Inspector>)>,
    pub(crate) dialer: Arc<dyn Dialer>,
    pub(crate) lease: Option<Arc<dyn Lease>>,
    logs: PathBuf,
    roots: OnceCell<Vec<CertificateDer<'static>>>,
}

/// A [`Network`], ready for use.
#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) network: Network,
    pub(crate) proxies: Matcher,
    pub(crate) cache: Cache,
    extra_roots: Vec<CertificateDer<'static>>,
    tls: OnceCell<ClientConfig>,
}

impl Settings {
    async fn new(network: Network) -> Result<Arc<Self>> {
        network.check()?;
        let read = |path: PathBuf| {
            let pem = std::fs::read(&path).context(|| format!("cannot read {}", path.display()))?;
            let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
            let roots = CertificateDer::pem_slice_iter(pem)
                .collect::<Result<Vec<_>, _>>()
                .unwrap_or_default();
            match RootCertStore::empty().add_parsable_certificates(roots.clone()) {
                (1.., 0) => Ok(roots),
                _ => Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("{} is not certificates in PEM", path.display()),
                )),
            }
        };
        let extra_roots = match network.upstream.extra_ca.clone() {
            Some(path) => {
                blocking(move || read(path)).await.map_err(|it| it.during("`upstream.extra_ca`"))?
            }
            None => Vec::new(),
        };
        let proxies = network.proxies();
        let cache = Cache::default();
        let tls = OnceCell::new();
        Ok(Arc::new(Self { network, proxies, cache, extra_roots, tls }))
    }
}

/// Re-encodes certificates as PEM, so that a private key in the same source file is not passed on.
fn pem(certificates: &[CertificateDer<'_>]) -> String {
    let one = |der: &CertificateDer<'_>| {
        let lines: String =
            der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    certificates.iter().map(one).collect()
}

impl Gateway {
    /// Fails as [`new`](Self::new) would with these settings, such as for a file that is missing.
    pub async fn check(network: Network) -> Result<()> {
        Settings::new(network).await.map(drop)
    }

    /// A gateway that keeps its audit logs below `logs`.
    pub async fn new(network: Network, hooks: Hooks, logs: PathBuf) -> Result<Arc<Self>> {
        let inspectors = hooks.inspectors.into_iter().map(|(rule, inspector)| {
            let scope = Policy::new().deny(rule);
            scope.check().map(|()| (scope, inspector)).map_err(|error| error.during("an inspector"))
        });
        Ok(Arc::new(Self {
            inspectors: inspectors.collect::<Result<_>>()?,
            settings: watch::Sender::new(Settings::new(network).await?),
            credentials: hooks.credentials,
            dialer: hooks.dialer.unwrap_or_else(|| Arc::new(System)),
            lease: hooks.lease,
            logs,
            roots: OnceCell::new(),
        }))
    }

    /// Replaces the settings, for open connections too. If this fails, the old ones stay.
    pub async fn configure(&self, network: Network) -> Result<()> {
        self.settings.send_replace(Settings::new(network).await?);
        Ok(())
    }

    pub(crate) fn check_lease(&self) -> io::Result<()> {
        self.lease.iter().try_for_each(|lease| lease.check())
    }

    /// The operator's settings for pulling images.
    pub fn registries(&self) -> Registries {
        self.settings.borrow().network.images.clone()
    }

    /// The operator's own authorities, in PEM.
    pub fn extra_roots(&self) -> String {
        pem(&self.settings.borrow().extra_roots)
    }

    /// The authorities that this host trusts, in PEM.
    pub async fn public_roots(&self) -> String {
        pem(self.roots().await)
    }

    async fn roots(&self) -> &[CertificateDer<'static>] {
        self.roots.get_or_init(|| blocking(|| rustls_native_certs::load_native_certs().certs)).await
    }

    pub(crate) async fn client(&self) -> io::Result<ClientConfig> {
        let settings = self.settings.borrow().clone();
        let make = async || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                self.roots().await.iter().chain(&settings.extra_roots).cloned(),
            );
            let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
            let builder =
                builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
            Ok(builder.with_root_certificates(roots).with_no_client_auth())
        };
        settings.tls.get_or_try_init(make).await.cloned()
    }

    pub(crate) fn log_path(&self, namespace: &Name, log: &str) -> PathBuf {
        self.logs.join(namespace.as_str()).join(format!("{log}.jsonl"))
    }

    /// Removes the logs that have not been written for 30 days, unless they are among `kept`.
    pub async fn sweep(&self, kept: std::collections::HashSet<String>) {
        let logs = self.logs.clone();
        let age = std::time::Duration::from_secs(30 * 86_400);
        blocking(move || audit::sweep(&logs, age, |name| kept.contains(name))).await
    }

    /// The `last` decisions in a [log](crate::Subject::log), or `None` if it has never had one.
    pub async fn audit(
        &self,
        namespace: &Name,
        log: &str,
        last: usize,
    ) -> Result<Option<Vec<Decision>>> {
        let path = self.log_path(namespace, log);
        blocking(move || audit::read(&path, last)).await
    }
}
