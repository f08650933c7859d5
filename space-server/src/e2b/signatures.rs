//! Signed URLs for files. The SDKs sign one by themselves, with a hash of the daemon's token.
//!
//! Such a URL need not name its sandbox, so the server tries the tokens that it has seen lately.

use std::time::SystemTime;

use aws_lc_rs::{constant_time::verify_slices_are_equal, digest};
use axum::http::Method;
use base64::prelude::*;
use space_core::lock;
use space_sandbox::{Error, ErrorKind, Result};
use tokio::time::Instant;

use crate::{call::Call, shared::SeenTokens};

/// Of each namespace. Past it, the half that was used least recently is forgotten.
const MAX_TOKENS: usize = 4096;

fn refused(why: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, why)
}

impl SeenTokens {
    pub(crate) fn add(&self, namespace: &str, sandbox: &str, token: &str) {
        let mut all = lock(&self.0);
        let own = all.entry(namespace.into()).or_default();
        own.insert(token.into(), (sandbox.into(), Instant::now()));
        if own.len() > MAX_TOKENS {
            let mut times = Vec::from_iter(own.values().map(|(_, used)| *used));
            let (_, median, _) = times.select_nth_unstable(MAX_TOKENS / 2);
            own.retain(|_, (_, used)| used >= median);
        }
    }

    /// The sandbox and the token that a request was signed with.
    pub(crate) fn signer(&self, call: &Call) -> Result<(String, String)> {
        let signature = call.query("signature").filter(|_| call.head.uri.path() == "/files");
        let signature = signature.ok_or_else(|| refused("the request has no X-Access-Token"))?;
        let wrong = || {
            refused(
                "the signature is wrong, or its sandbox has not been used since the server started",
            )
        };
        let hash =
            signature.strip_prefix("v1_").and_then(|it| BASE64_STANDARD_NO_PAD.decode(it).ok());
        let hash = hash.ok_or_else(wrong)?;
        let expiry = call.query("signature_expiration").map(|it| it.parse::<u64>());
        let expiry = expiry.transpose().map_err(|_| wrong())?;
        let user = call.query("username").unwrap_or_default();
        // With a colon in the user, the same signed text could stand for another path and operation.
        if user.contains(':') {
            return Err(wrong());
        }
        let path = call.query("path").unwrap_or_default();
        let operation = if call.head.method == Method::POST { "write" } else { "read" };
        let mut start = digest::Context::new(&digest::SHA256);
        start.update(format!("{path}:{operation}:{user}:").as_bytes());
        let end = expiry.map(|time| format!(":{time}")).unwrap_or_default();
        let has_signed = |token: &String| {
            let mut whole = start.clone();
            whole.update(token.as_bytes());
            whole.update(end.as_bytes());
            verify_slices_are_equal(whole.finish().as_ref(), &hash).is_ok()
        };
        let named = call.path.get("sandbox");
        let all = lock(&self.0);
        let (token, (sandbox, _)) = (all.values().flatten())
            .filter(|(_, (sandbox, _))| named.is_none_or(|named| named == sandbox))
            .find(|(token, _)| has_signed(token))
            .ok_or_else(wrong)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        match expiry.is_some_and(|time| time < now) {
            true => Err(refused("signature is already expired")),
            false => Ok((sandbox.clone(), token.clone())),
        }
    }
}
