//! The parts of a rule. Each is checked as it is made.

use std::{fmt, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::path::{self, Segments};

const MAX_LIST: usize = 1024;
const MAX_PATTERN: usize = 1024;

/// Whether `text` is the pattern, with any run in place of each star.
pub(super) fn fits<P, T>(
    pattern: &[P],
    text: &[T],
    is_star: impl Fn(&P) -> bool,
    same: impl Fn(&P, &T) -> bool,
) -> bool {
    let mut p = 0;
    let mut t = 0;
    let mut star = None;
    while t < text.len() {
        match (pattern.get(p), star) {
            (Some(next), _) if is_star(next) => (p, star) = (p + 1, Some((p + 1, t))),
            (Some(next), _) if same(next, &text[t]) => (p, t) = (p + 1, t + 1),
            (_, Some((after, from))) => (p, t, star) = (after, from + 1, Some((after, from + 1))),
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(is_star)
}

pub(super) fn fits_text(pattern: &[u8], text: &[u8], any_case: bool) -> bool {
    let same = |a: &u8, b: &u8| a == b || any_case && a.eq_ignore_ascii_case(b);
    fits(pattern, text, |byte| *byte == b'*', same)
}

/// A condition that holds for anything while it is left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<T>")]
#[schemars(inline)]
pub(super) struct List<T>(pub(super) Vec<T>);

impl<T> List<T> {
    pub(super) fn is_any(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn admits(&self, matches: impl FnMut(&T) -> bool) -> bool {
        self.is_any() || self.0.iter().any(matches)
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> TryFrom<Vec<T>> for List<T> {
    type Error = String;

    fn try_from(items: Vec<T>) -> Result<Self, String> {
        match items.len() {
            0 => Err("an empty list matches nothing: leave it out to match anything".into()),
            1..=MAX_LIST => Ok(Self(items)),
            _ => Err(format!("a list has at most {MAX_LIST} entries")),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) enum Host {
    #[default]
    Any,
    Name(String),
    /// With its leading dot.
    Below(String),
    Range(IpNet),
}

/// A DNS name in lower case, without a final dot.
pub(super) fn name(text: &str) -> Option<String> {
    let text = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (text.len() <= 253 && text.split('.').all(is_label)).then(|| text.to_ascii_lowercase())
}

impl TryFrom<String> for Host {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let address = text.parse::<IpAddr>().map(IpNet::from);
        let is_numeric = text.bytes().all(|byte| byte.is_ascii_digit() || b"./".contains(&byte));
        let host = match (address.or_else(|_| text.parse()), text.strip_prefix("*.")) {
            (Ok(range), _) => Some(Self::Range(range)),
            _ if text == "*" => Some(Self::Any),
            _ if is_numeric => None,
            (_, Some(parent)) => name(parent).map(|parent| Self::Below(format!(".{parent}"))),
            (_, None) => name(text).map(Self::Name),
        };
        host.ok_or_else(|| {
            let hint = match () {
                () if text.contains("://") => "write the name alone, and not a URL",
                () if text.contains('*') => "a wildcard is * alone, or *. in front of a name",
                () if is_numeric => "write an address, or a range such as 10.0.0.0/8",
                () if text.contains('/') => "a path belongs in paths",
                () if text.contains(':') => "a port belongs in ports",
                () if !text.is_ascii() => "write an international name in its xn-- form",
                () => "write one name, such as api.example.test",
            };
            format!("{text:?} is not a host: {hint}")
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Name(name) => f.write_str(name),
            Self::Below(parent) => write!(f, "*{parent}"),
            Self::Range(range) => range.fmt(f),
        }
    }
}

impl From<Host> for String {
    fn from(host: Host) -> Self {
        host.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenPorts", into = "WrittenPorts")]
pub(super) struct Ports(pub(super) RangeInclusive<u16>);

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a port is a number, a range such as \"8000-8999\", or \"*\"")]
#[schemars(inline)]
enum WrittenPorts {
    One(i64),
    Range(String),
}

impl TryFrom<RangeInclusive<u16>> for Ports {
    type Error = String;

    fn try_from(ports: RangeInclusive<u16>) -> Result<Self, String> {
        match ports.is_empty() || *ports.start() == 0 {
            true => Err(format!("{ports:?} is not a range of ports from 1 to 65535")),
            false => Ok(Self(ports)),
        }
    }
}

impl TryFrom<WrittenPorts> for Ports {
    type Error = String;

    fn try_from(written: WrittenPorts) -> Result<Self, String> {
        let text = match written {
            WrittenPorts::Range(text) if text.trim() == "*" => return Ok(Self(1..=u16::MAX)),
            WrittenPorts::Range(text) => text,
            WrittenPorts::One(port) => port.to_string(),
        };
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
        ends.and_then(|(first, last)| (first..=last).try_into().ok()).ok_or_else(|| {
            format!("{text:?} is not a port from 1 to 65535, or a range such as \"8000-8999\"")
        })
    }
}

impl From<Ports> for WrittenPorts {
    fn from(Ports(ports): Ports) -> Self {
        match ports.into_inner() {
            (first, last) if first == last => Self::One(first.into()),
            (first, last) => Self::Range(format!("{first}-{last}")),
        }
    }
}

/// Defines text that `$clean` has put in its usual form, or has found not to be `$what`.
macro_rules! checked {
    ($name:ident, $what:literal, $clean:expr) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub(super) struct $name(pub(super) String);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                let clean: fn(&str) -> Option<String> = $clean;
                let trimmed = Some(text.trim()).filter(|it| (1..=MAX_PATTERN).contains(&it.len()));
                trimmed
                    .and_then(clean)
                    .map(Self)
                    .ok_or_else(|| format!("{text:?} is not {}", $what))
            }
        }
    };
}

fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
}

checked!(Method, "a method, such as \"GET\"", |text| is_token(text)
    .then(|| text.to_ascii_uppercase()));
checked!(Glob, "the name of a tool", |text| Some(text.into()));
checked!(
    SecretName,
    "the name of a secret: that is letters, digits and _, as for a variable",
    |text| crate::Secret::is_name(text).then(|| text.into())
);
checked!(Header, "a header such as \"Authorization: Bearer {secret}\"", |text| {
    let (name, value) = text.split_once(':')?;
    let is_framing = ["host", "content-length", "transfer-encoding", "connection", "upgrade"]
        .contains(&&*name.to_ascii_lowercase());
    let is_legal = is_token(name) && !is_framing && !value.chars().any(char::is_control);
    (is_legal && value.contains("{secret}")).then(|| text.into())
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct PathGlob {
    text: String,
    pub(super) segments: Segments,
}

impl PathGlob {
    pub(super) fn is_everything(&self) -> bool {
        self.segments == [b"**"]
    }

    pub(super) fn matches(&self, path: &Segments, any_case: bool) -> bool {
        let same = |glob: &Vec<u8>, segment: &Vec<u8>| fits_text(glob, segment, any_case);
        fits(&self.segments, path, |glob| glob == b"**", same)
    }
}

impl TryFrom<String> for PathGlob {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim().to_owned();
        let fault = match () {
            () if !text.starts_with('/') => "a path starts with /",
            () if text.contains(['?', '#']) => {
                "a query is no part of a path, and * is the wildcard"
            }
            () if text.split('/').any(|part| part.contains("**") && part != "**") => {
                "** is a whole segment, as in /v1/**"
            }
            () if text.len() > MAX_PATTERN => "it is over 1024 bytes",
            () => return Ok(Self { segments: path::normal(&text), text }),
        };
        Err(format!("{text:?} is not a path: {fault}"))
    }
}

impl From<PathGlob> for String {
    fn from(glob: PathGlob) -> Self {
        glob.text
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    fn slowly(pattern: &[u8], text: &[u8]) -> bool {
        match pattern.split_first() {
            None => text.is_empty(),
            Some((b'*', rest)) => (0..=text.len()).any(|skip| slowly(rest, &text[skip..])),
            Some((byte, rest)) => text.first() == Some(byte) && slowly(rest, &text[1..]),
        }
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..Default::default() })]
            #[test]
            fn stars_match_as_in_the_definition(pattern in "[ab*]{0,7}", text in "[ab*]{0,9}") {
    let pattern = pattern.as_bytes();
    let text = text.as_bytes();
                prop_assert_eq!(super::fits_text(pattern, text, false), slowly(pattern, text));
            }
        }
}
