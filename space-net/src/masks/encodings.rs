//! The forms in which a server is likely to give a secret back.

use base64::prelude::*;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use zeroize::Zeroizing;

/// The encodings of a shorter secret would turn up by chance.
const MIN_ENCODED_LEN: usize = 6;

const URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// What is escaped in a query, by Python's `quote`, and by Go's `PathEscape`.
const URL_SETS: [&AsciiSet; 3] = [
    URL,
    &URL.remove(b'/'),
    &URL.remove(b'+').remove(b'=').remove(b'&').remove(b'$').remove(b':').remove(b'@'),
];
/// What JSON has as `\u00XX`: from most libraries, from Go's, and from Gson.
const JSON_SETS: [&[u8]; 3] = [b"", b"<>&", b"<>&='"];
/// The same from .NET, which writes upper-case digits.
const DOTNET_JSON_SET: &[u8] = b"<>&'\"+`";

/// `value` with each byte replaced for which `escape` gives a text.
fn escaped(value: &[u8], escape: impl Fn(u8) -> Option<String>) -> Vec<u8> {
    // It must not grow, as that would leave a copy which is never wiped.
    let mut text = Vec::with_capacity(6 * value.len());
    for &byte in value {
        match escape(byte) {
            Some(escape) => text.extend(escape.bytes()),
            None => text.push(byte),
        }
    }
    text
}

fn backslash(byte: u8, set: &[u8]) -> Option<String> {
    set.contains(&byte).then(|| format!("\\{}", char::from(byte)))
}

fn html(byte: u8) -> Option<String> {
    let (_, name) = [(b'&', "amp"), (b'<', "lt"), (b'>', "gt"), (b'"', "quot")]
        .into_iter()
        .find(|(it, _)| *it == byte)?;
    Some(format!("&{name};"))
}

/// The characters of Base64 that `value` alone decides, if it comes after `offset` other bytes.
fn base64(value: &[u8], offset: usize) -> Vec<u8> {
    let padded = Zeroizing::new([&[0; 2][..offset], value].concat());
    let text = Zeroizing::new(BASE64_STANDARD.encode(padded));
    text.as_bytes()[(offset * 4).div_ceil(3)..(offset + value.len()) * 4 / 3].to_vec()
}

/// `value`, and then each distinct form of it in a URL, JSON, HTML or Base64.
pub(super) fn of(value: &[u8]) -> Vec<Zeroizing<Vec<u8>>> {
    let mut forms = vec![Zeroizing::new(value.to_vec())];
    if value.len() < MIN_ENCODED_LEN {
        return forms;
    }
    let url = URL_SETS.map(|set| percent_encode(value, set).to_string().into_bytes());
    let json = JSON_SETS.map(|set| {
        let unicode = |byte| set.contains(&byte).then(|| format!("\\u{byte:04x}"));
        escaped(value, |byte| unicode(byte).or_else(|| backslash(byte, b"\"\\")))
    });
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
    let dotnet = |byte| DOTNET_JSON_SET.contains(&byte).then(|| format!("\\u{byte:04X}"));
    let others = [
        escaped(value, |byte| (!is_plain(byte)).then(|| format!("%{byte:02x}"))),
        escaped(value, |byte| dotnet(byte).or_else(|| backslash(byte, b"\\"))),
        escaped(value, |byte| backslash(byte, b"\"\\/")),
        escaped(value, html),
    ];
    let base64 = [0, 1, 2].map(|offset| base64(value, offset));
    for form in url.into_iter().chain(json).chain(others).chain(base64).map(Zeroizing::new) {
        if !forms.contains(&form) {
            forms.push(form);
        }
    }
    forms
}
