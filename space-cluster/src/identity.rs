//! Mutual authentication of control planes and nodes, derived from the cluster's key and id.
//!
//! A node shows a certificate of the cluster's authority. Only then does a control plane send its
//! password.

use std::net::IpAddr;

use base64::prelude::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use space_core::{Error, ErrorKind, Result, Secret};

use crate::shared::Shared;

/// What makes 32 bytes an Ed25519 key in PKCS #8.
const ED25519: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

fn failed(error: rcgen::Error) -> Error {
    Error::new(ErrorKind::Io, "cannot make a certificate").caused_by(error)
}

pub(crate) fn authority(
    Shared { key, id: cluster, .. }: &Shared,
) -> Result<CertifiedIssuer<'static, KeyPair>> {
    let pair = KeyPair::try_from([ED25519, &key.derive(format!("authority {cluster}"))].concat());
    let mut about = CertificateParams::default();
    about.distinguished_name.push(DnType::CommonName, format!("SPACE cluster {cluster}"));
    about.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    pair.and_then(|pair| CertifiedIssuer::self_signed(about, pair)).map_err(failed)
}

pub(crate) fn password(Shared { key, id: cluster, .. }: &Shared) -> Secret {
    BASE64_URL_SAFE_NO_PAD.encode(key.derive(format!("control {cluster}"))).into()
}

/// A new certificate for a node at `address`, and its key, in PEM.
pub(crate) fn certify(shared: &Shared, address: IpAddr) -> Result<[String; 2]> {
    let authority = authority(shared)?;
    let certify = || {
        let pair = KeyPair::generate()?;
        let certificate =
            CertificateParams::new([address.to_string()])?.signed_by(&pair, &authority)?;
        Ok([certificate.pem(), pair.serialize_pem()])
    };
    certify().map_err(failed)
}
