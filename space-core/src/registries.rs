//! When a registry is asked for an image, and which mirrors are asked first.

use std::{collections::BTreeMap, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// When a registry is asked for an image. A stored image that is named by its digest needs no request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", try_from = "String")]
#[schemars(!try_from)]
#[non_exhaustive]
pub enum PullPolicy {
    /// A tag is checked at each use. If the registry is unavailable or limits the rate, the stored
    /// image is used, and the caller is told.
    #[default]
    Always,
    /// Only an image that is not stored is pulled, so a tag that has moved goes unnoticed.
    Missing,
    /// No request is made, and an image that is not stored is an error.
    Never,
}

impl FromStr for PullPolicy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "always" => Ok(Self::Always),
            "missing" => Ok(Self::Missing),
            "never" => Ok(Self::Never),
            _ => Err(Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a pull policy"))
                .with_remedy("use always, missing or never")),
        }
    }
}

impl TryFrom<String> for PullPolicy {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// The table `images` of `config.toml`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registries {
    /// For the requests that name no policy.
    pub pull: PullPolicy,
    /// The mirrors of each registry, in the order in which they are tried.
    pub mirrors: BTreeMap<RegistryHost, Vec<Mirror>>,
}

/// A registry as images name it: a host, and maybe a port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct RegistryHost(String);

impl RegistryHost {
    /// In lower case. Each name of Docker Hub is `docker.io`.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for RegistryHost {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match authority(text.trim()).as_deref() {
            Some("index.docker.io" | "registry-1.docker.io") => Ok(Self("docker.io".into())),
            Some(host) => Ok(Self(host.into())),
            None => Err("a registry is HOST[:PORT], such as docker.io".into()),
        }
    }
}

/// A server that has a registry's images, maybe below a prefix.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mirror {
    /// `http` or `https`, if one was written.
    pub scheme: Option<String>,
    /// Its host, and maybe a port.
    pub host: String,
    /// What comes before the name of each repository. It is empty, or ends with a slash.
    pub prefix: String,
}

impl TryFrom<String> for Mirror {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // The text is not quoted, as it may have a password in it.
        let invalid = || "a mirror is [http[s]://]HOST[:PORT][/PREFIX], with no login".to_owned();
        let text = text.trim().to_lowercase();
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme @ ("http" | "https"), rest)) => (Some(scheme.to_owned()), rest),
            Some(_) => return Err(invalid()),
            None => (None, &*text),
        };
        let mut parts = rest.trim_end_matches('/').split('/');
        let host = parts.next().and_then(authority).ok_or_else(invalid)?;
        let prefix = parts.map(|part| is_name(part).then(|| format!("{part}/")));
        Ok(Self { scheme, host, prefix: prefix.collect::<Option<_>>().ok_or_else(invalid)? })
    }
}

fn authority(text: &str) -> Option<String> {
    let (host, port) = text.split_once(':').unwrap_or((text, "443"));
    (is_name(host) && port.parse::<u16>().is_ok()).then(|| text.to_lowercase())
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_is_read_as_people_write_it() {
        for (text, scheme, host, prefix) in [
            ("mirror.test", None, "mirror.test", ""),
            (" HTTPS://Mirror.test:5000/ ", Some("https"), "mirror.test:5000", ""),
            ("http://mirror.test/cache/hub", Some("http"), "mirror.test", "cache/hub/"),
        ] {
            let mirror = Mirror::try_from(text.to_owned()).unwrap();
            assert_eq!(
                (mirror.scheme.as_deref(), &*mirror.host, &*mirror.prefix),
                (scheme, host, prefix)
            );
        }
        for text in ["", "ftp://a.test", "me:hunter2@a.test", "a.test/../b", "a.test/b?c", "a:b"] {
            let error = Mirror::try_from(text.to_owned()).unwrap_err();
            assert!(error.starts_with("a mirror is") && !error.contains("hunter2"), "{error}");
        }
        let hub = RegistryHost::try_from("Index.Docker.io".to_owned()).unwrap();
        assert_eq!(hub.as_str(), "docker.io");
    }
}
