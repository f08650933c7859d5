//! Puts secrets in the place of placeholders, in headers alone.

use base64::{
    alphabet::STANDARD,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
    prelude::*,
};
use bytes::Bytes;
use hyper::{
    HeaderMap,
    header::{self, HeaderName, HeaderValue},
};
use memchr::memmem;
use space_core::{Secret, judge::Swap};
use zeroize::Zeroizing;

use crate::refusal::Refusal;

/// The most that the secrets may add to one request.
const MAX_GROWTH: usize = 256 << 10;
const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The secrets that a request is to carry.
#[derive(Debug, Default)]
pub(super) struct Wanted {
    pub(super) names: Vec<String>,
    /// Headers that a rule adds, with the placeholder in them.
    added: Vec<(String, String)>,
}

/// Whether a header may carry a secret. Servers store the excluded ones and may echo them unmaskably.
fn can_authenticate(name: &HeaderName) -> bool {
    let name = name.as_str();
    !(matches!(name, "host" | "user-agent" | "referer" | "origin" | "x-request-id")
        || name.starts_with("content-")
        || name.starts_with("accept")
        || name.contains("-meta-"))
}

/// The `user:password` of Basic authentication.
fn basic(name: &HeaderName, value: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, token) =
        value.as_bytes().split_at_checked(6).filter(|_| name == header::AUTHORIZATION)?;
    LENIENT.decode(token.trim_ascii()).ok().filter(|_| scheme.eq_ignore_ascii_case(b"basic "))
}

pub(super) fn wanted(headers: &HeaderMap, swaps: &[Swap<'_>]) -> Wanted {
    let mut wanted = Wanted::default();
    for swap in swaps {
        let placeholder = Secret::placeholder(swap.secret);
        let has_it = |text: &[u8]| memmem::find(text, placeholder.as_bytes()).is_some();
        let is_there = headers.iter().any(|(name, value)| {
            can_authenticate(name)
                && (has_it(value.as_bytes()) || basic(name, value).is_some_and(|it| has_it(&it)))
        });
        if (is_there || swap.always.is_some())
            && !wanted.names.iter().any(|name| name == swap.secret)
        {
            wanted.names.push(swap.secret.into());
        }
        wanted
            .added
            .extend(swap.always.map(|(name, value)| {
                (name.into(), value.trim().replace("{secret}", &placeholder))
            }));
    }
    wanted
}

/// `None` if there is no placeholder. The result is made in one piece, so that no copy is left unwiped.
fn replace(
    text: &[u8],
    secrets: &[(String, Secret)],
    room: &mut usize,
) -> Result<Option<Zeroizing<Vec<u8>>>, Refusal> {
    let mut found = Vec::new();
    for (name, secret) in secrets {
        let placeholder = Secret::placeholder(name);
        found.extend(
            memmem::find_iter(text, &placeholder)
                .map(|at| (at, at + placeholder.len(), secret.expose())),
        );
    }
    found.sort_by_key(|(at, ..)| *at);
    let growth = found.iter().map(|(.., value)| value.len()).sum();
    *room = room
        .checked_sub(growth)
        .ok_or_else(|| Refusal::forbidden("its headers have too many placeholders"))?;
    let mut swapped = Zeroizing::new(Vec::with_capacity(text.len() + growth));
    let mut done = 0;
    for (start, end, value) in &found {
        swapped.extend(text.get(done..*start).unwrap_or_default().iter().chain(*value));
        done = *end;
    }
    swapped.extend(&text[done..]);
    Ok((!found.is_empty()).then_some(swapped))
}

impl Wanted {
    pub(super) fn apply(
        &self,
        headers: &mut HeaderMap,
        secrets: &[(String, Secret)],
    ) -> Result<(), Refusal> {
        let illegal = || Refusal::failed("a secret cannot stand in a header");
        for (name, value) in &self.added {
            let (name, value) =
                HeaderName::try_from(name).ok().zip(value.parse().ok()).ok_or_else(illegal)?;
            headers.try_insert(name, value).map_err(|_| illegal())?;
        }
        let mut room = MAX_GROWTH;
        for (name, value) in
            headers.iter_mut().filter(|(name, _)| !secrets.is_empty() && can_authenticate(name))
        {
            let swapped = match basic(name, value) {
                Some(pair) => replace(&pair, secrets, &mut room)?.map(|pair| {
                    let token = Zeroizing::new(BASE64_STANDARD.encode(pair));
                    Zeroizing::new([&value.as_bytes()[..6], token.as_bytes()].concat())
                }),
                None => replace(value.as_bytes(), secrets, &mut room)?,
            };
            if let Some(swapped) = swapped {
                *value = HeaderValue::from_maybe_shared(Bytes::from_owner(swapped))
                    .map_err(|_| illegal())?;
                value.set_sensitive(true);
            }
        }
        Ok(())
    }
}
