//! How control planes and nodes know each other. Both follow from the cluster's key and id.
//!
//! A node shows a certificate of the cluster's authority. Only then does a control plane send its
//! password.

use std::net::IpAddr;

use base64::prelude::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use space_core::{Error, ErrorKind, Result};
use space_store::fleet::Key;

use super::Fleet;

/// What makes 32 bytes an Ed25519 key in PKCS #8.
const ED25519: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

fn failed(error: rcgen::Error) -> Error {
    Error::new(ErrorKind::Io, "cannot make a certificate").caused_by(error)
}

pub(super) fn authority(key: &Key, cluster: &str) -> Result<CertifiedIssuer<'static, KeyPair>> {
    let pair = KeyPair::try_from([ED25519, &key.derive(format!("authority {cluster}"))].concat());
    let mut about = CertificateParams::default();
    about.distinguished_name.push(DnType::CommonName, format!("SPACE cluster {cluster}"));
    about.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    pair.and_then(|pair| CertifiedIssuer::self_signed(about, pair)).map_err(failed)
}

pub(super) fn password(key: &Key, cluster: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(key.derive(format!("control {cluster}")))
}

impl Fleet {
    pub(crate) fn password(&self) -> String {
        password(&self.key, &self.id)
    }

    /// A new certificate for a node at `address`, and its key, in PEM.
    pub(crate) fn certify(&self, address: IpAddr) -> Result<[String; 2]> {
        let authority = authority(&self.key, &self.id)?;
        let certify = || {
            let (about, pair) =
                (CertificateParams::new([address.to_string()])?, KeyPair::generate()?);
            Ok([about.signed_by(&pair, &authority)?.pem(), pair.serialize_pem()])
        };
        certify().map_err(failed)
    }
}
