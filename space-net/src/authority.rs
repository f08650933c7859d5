//! The certificate authority that a guest trusts, and the certificates that it signs.

use std::{
    fmt, io,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::{
    ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer,
};

/// How far a guest's clock may be off.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(30 * 86_400);

/// A certificate authority, in PEM. Only its certificate is for a guest.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    certificate: String,
    key: String,
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

/// Stored certificates have this subject, so it cannot change.
fn root() -> CertificateParams {
    let mut root = CertificateParams::default();
    root.distinguished_name = named("SPACE gateway authority");
    root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    root.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    (root.not_before, root.not_after) = (date_time_ymd(2000, 1, 1), date_time_ymd(2200, 1, 1));
    root
}

impl Authority {
    /// One with a new key.
    pub fn generate() -> space_core::Result<Self> {
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = root().self_signed(&key).map_err(io::Error::other)?.pem();
        Ok(Self { certificate, key: key.serialize_pem() })
    }

    /// What a client must trust.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// The settings of a server for `names`, with a new key, that offers HTTP/2 and HTTP/1.
    pub fn server(&self, names: Vec<String>) -> io::Result<ServerConfig> {
        let sign = || {
            let mut leaf = CertificateParams::new(names)?;
            let key = KeyPair::generate()?;
            let now = date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed().unwrap_or_default();
            (leaf.not_before, leaf.not_after) = (now - MAX_CLOCK_SKEW, now + MAX_CLOCK_SKEW);
            leaf.distinguished_name = named("SPACE gateway");
            leaf.is_ca = IsCa::ExplicitNoCa;
            leaf.use_authority_key_identifier_extension = true;
            leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            let certificate =
                leaf.signed_by(&key, &Issuer::new(root(), KeyPair::from_pem(&self.key)?))?;
            Ok::<_, rcgen::Error>((certificate, PrivatePkcs8KeyDer::from(key.serialize_der())))
        };
        let (certificate, key) = sign().map_err(io::Error::other)?;
        let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|it| {
                it.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into())
            })
            .map_err(io::Error::other)?;
        config.alpn_protocols = ["h2", "http/1.1", "http/1.0"].map(Vec::from).into();
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Authority(..)")
    }
}
