//! An operator's secret, and the keys that follow from it.

use std::fmt;

use aws_lc_rs::{aead, hmac};
use space_core::{Error, ErrorKind, Result, random};

const MIN_SECRET_LEN: usize = 32;
const SALT: usize = 32;

/// The key of a cluster, or one that homes share to move sandboxes.
#[derive(Clone)]
pub struct Key(hmac::Key);

impl Key {
    /// From at least 32 random characters, as a file has them.
    pub fn new(secret: &[u8]) -> Result<Self> {
        let secret = secret.strip_prefix("\u{feff}".as_bytes()).unwrap_or(secret).trim_ascii();
        if secret.len() < MIN_SECRET_LEN {
            let message = format!("a key has at least {MIN_SECRET_LEN} random characters");
            return Err(Error::new(ErrorKind::InvalidInput, message)
                .with_remedy("make one with `openssl rand -hex 32`"));
        }
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, secret)))
    }

    /// Bytes for one purpose, which say nothing of those for another.
    pub fn derive(&self, purpose: impl AsRef<[u8]>) -> Vec<u8> {
        hmac::sign(&self.0, purpose.as_ref()).as_ref().into()
    }

    /// The key of one tenant.
    #[must_use]
    pub fn of(&self, namespace: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, &self.derive(format!("tenant {namespace}"))))
    }

    /// Each message has a key of its own, so that no number of them can repeat a nonce.
    fn cipher(&self, salt: &[u8]) -> (aead::LessSafeKey, aead::Nonce) {
        let key =
            aead::UnboundKey::new(&aead::AES_256_GCM, &self.derive([b"seal ", salt].concat()));
        let key = key.expect("SHA-256 is as long as a key of AES-256");
        (aead::LessSafeKey::new(key), aead::Nonce::assume_unique_for_key([0; aead::NONCE_LEN]))
    }

    /// Encrypts `content`, such that it opens only under the same `name`.
    pub fn seal(&self, name: &str, mut content: Vec<u8>) -> Vec<u8> {
        let salt = random::<SALT>();
        let (key, nonce) = self.cipher(&salt);
        let sealed = key.seal_in_place_append_tag(nonce, aead::Aad::from(name), &mut content);
        sealed.expect("nothing in memory is too long for AES-GCM");
        content.extend(salt);
        content
    }

    /// Undoes [`seal`](Self::seal).
    pub fn open(&self, name: &str, mut sealed: Vec<u8>) -> Result<Vec<u8>> {
        let (key, nonce) = self.cipher(&sealed.split_off(sealed.len().saturating_sub(SALT)));
        let length =
            key.open_in_place(nonce, aead::Aad::from(name), &mut sealed).map(|it| it.len());
        sealed.truncate(length.map_err(|_| {
            Error::new(
                ErrorKind::Corrupt,
                format!("{name} is damaged, or has another cluster's key"),
            )
        })?);
        Ok(sealed)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_sealed_opens_only_for_its_tenant_and_name() {
        let key = Key::new(&[b'k'; 32]).unwrap();
        let sealed = key.of("a").seal("name", b"content".into());
        assert!(!sealed.windows(7).any(|it| it == b"content"));
        assert_ne!(sealed, key.of("a").seal("name", b"content".into()));
        let saved = Key::new(format!("\u{feff}{}\r\n", "k".repeat(32)).as_bytes()).unwrap();
        assert_eq!(saved.of("a").open("name", sealed.clone()).unwrap(), b"content");
        assert!(key.of("b").open("name", sealed.clone()).is_err());
        assert!(key.of("a").open("other", sealed.clone()).is_err());
        for length in 0..sealed.len() {
            assert!(key.of("a").open("name", sealed[..length].into()).is_err());
        }
        assert!(Key::new(b"short").unwrap_err().message().contains("at least 32"));
    }
}
