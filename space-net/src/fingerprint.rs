//! Finds a secret in a response without having its value.
//!
//! A salted SHA-256 identifies each encoding of the secret. One byte of a rolling hash is a prefilter
//! that skips 255 of 256 offsets, and leaks too little to help brute-force the value.

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use space_core::random;

/// A shorter value may be a password, which whoever has its fingerprint could guess.
const MIN_UNGUESSABLE_LEN: usize = 20;

/// What is stored of a secret that has been sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    salt: u64,
    /// Whether it has only the characters that tokens usually have.
    pub(crate) is_token: bool,
    /// The first is of the value itself.
    forms: Vec<Form>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Form {
    length: usize,
    filter: u8,
    digest: String,
}

/// The characters of a token, as it is and in a URL, in JSON or in Base64.
pub(crate) fn is_in_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_./+=%\\".contains(&byte)
}

impl Fingerprint {
    pub(crate) fn new<'a>(forms: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut print =
            Self { salt: u64::from_ne_bytes(random()), is_token: true, forms: Vec::new() };
        for form in forms {
            print.is_token &= form.iter().copied().all(is_in_token);
            let filter = print.roll(form).to_be_bytes()[0];
            let digest = print.digest(form);
            print.forms.push(Form { length: form.len(), filter, digest });
        }
        print
    }

    fn multiplier(&self) -> u64 {
        self.salt | 1
    }

    fn roll(&self, text: &[u8]) -> u64 {
        let step = |hash: u64, byte: &u8| {
            hash.wrapping_add((*byte).into()).wrapping_mul(self.multiplier())
        };
        text.iter().fold(0, step)
    }

    fn digest(&self, text: &[u8]) -> String {
        let digest = Sha256::new().chain_update(self.salt.to_le_bytes()).chain_update(text);
        BASE64_STANDARD_NO_PAD.encode(&digest.finalize()[..16])
    }

    pub(crate) fn is_of(&self, value: &[u8]) -> bool {
        self.forms
            .first()
            .is_some_and(|it| it.length == value.len() && it.digest == self.digest(value))
    }

    pub(crate) fn is_guessable(&self) -> bool {
        self.forms.first().is_none_or(|value| value.length < MIN_UNGUESSABLE_LEN)
    }

    pub(crate) fn shortest(&self) -> usize {
        self.forms.iter().map(|form| form.length).min().unwrap_or(0)
    }

    pub(crate) fn longest(&self) -> usize {
        self.forms.iter().map(|form| form.length).max().unwrap_or(0)
    }

    /// Adds the start and the end of each place at which `data` has one of its forms.
    pub(crate) fn find(&self, data: &[u8], spans: &mut Vec<(usize, usize)>) {
        let multiplier = self.multiplier();
        for form in self.forms.iter().filter(|form| (1..=data.len()).contains(&form.length)) {
            let length = form.length;
            let weight = (0..length).fold(1, |weight: u64, _| weight.wrapping_mul(multiplier));
            let mut hash = self.roll(&data[..length]);
            for start in 0..=data.len() - length {
                let end = start + length;
                if hash.to_be_bytes()[0] == form.filter
                    && self.digest(&data[start..end]) == form.digest
                {
                    spans.push((start, end));
                }
                hash = hash.wrapping_sub(weight.wrapping_mul(data[start].into()));
                hash = hash.wrapping_add(data.get(end).copied().unwrap_or(0).into());
                hash = hash.wrapping_mul(multiplier);
            }
        }
    }
}
