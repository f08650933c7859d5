//! The most that an agent or a sandbox may do.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Policy, path::Segments, pattern::fits};
use crate::{Error, ErrorKind, Result, schema::Time, text};

const MAX_PATTERNS: usize = 1024;
const MAX_PATTERN: usize = 1024;

/// The most that an agent or a sandbox may do. Where several apply, each must permit a thing.
///
/// A pattern matches a name and all below it. `*` is any part of one segment, and `**` any number of
/// segments. As text it is TOML.
///
/// ```
/// # use space_core::{Permissions, Policy, Rule};
/// let reviewer = Permissions::new()
///     .network(Policy::new().allow(Rule::host("api.example.test").secret("API_TOKEN")))
///     .workspaces(["shop"])
///     .paths(["docs", "**/*.md"])
///     .notebooks(["team"]);
/// assert_eq!(reviewer.to_string().parse::<Permissions>()?, reviewer);
/// # Ok::<(), space_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[must_use]
#[schemars(description = "The most that an agent or a sandbox may do.")]
pub struct Permissions {
    workspaces: Vec<String>,
    branches: Vec<String>,
    paths: Vec<String>,
    notebooks: Vec<String>,
    read_notebooks: Vec<String>,
    #[serde(serialize_with = "humantime_serde::serialize", deserialize_with = "moment")]
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Time>")]
    pub(super) expires: Option<SystemTime>,
    any_network: bool,
    network: Policy,
}

/// The nearest time that can be written as a date.
fn writable(time: SystemTime) -> SystemTime {
    time.clamp(UNIX_EPOCH, UNIX_EPOCH + Duration::from_secs(1 << 37))
}

/// A time in any zone, in quotes or not.
fn moment<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SystemTime>, D::Error> {
    let parse = |value: toml::Value| {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        let wrong =
            |_| de::Error::custom(format!("{value} is not a time like 2030-01-01T00:00:00Z"));
        text.parse::<chrono::DateTime<chrono::FixedOffset>>()
            .map(|it| writable(it.into()))
            .map_err(wrong)
    };
    Option::deserialize(from)?.map(parse).transpose()
}

/// A kind of permission.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Aspect {
    /// To reach what a rule matches: hosts, requests and tools.
    Network,
    /// To send a secret.
    Secret,
    /// To use a workspace.
    Workspace,
    /// To fetch a branch, and submit to it.
    Branch,
    /// To change a file of a workspace.
    Path,
    /// To read a notebook.
    ReadNotes,
    /// To write in a notebook.
    WriteNotes,
    /// To do anything, from some time on.
    Time,
    /// One that a newer server has.
    #[doc(hidden)]
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

fn patterns(texts: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    texts.into_iter().map(Into::into).collect()
}

/// With `**` at the end, for all that is below.
pub(super) fn segments(pattern: &str) -> Segments {
    let mut parts: Vec<_> =
        pattern.trim().split('/').filter(|it| !["", "."].contains(it)).collect();
    parts.pop_if(|last| ["*", "**"].contains(last));
    parts.into_iter().chain(["**"]).map(Vec::from).collect()
}

/// The same as [`new`](Self::new).
impl Default for Permissions {
    fn default() -> Self {
        Self::new()
    }
}

impl Permissions {
    /// Permits nothing. Once it has a workspace, it has all branches and paths of that.
    pub fn new() -> Self {
        Self { any_network: false, workspaces: Vec::new(), notebooks: Vec::new(), ..Self::all() }
    }

    /// Sets no limit, until one is given.
    pub fn all() -> Self {
        Self {
            workspaces: patterns(["*"]),
            branches: patterns(["*"]),
            paths: patterns(["*"]),
            notebooks: patterns(["*"]),
            read_notebooks: Vec::new(),
            expires: None,
            any_network: true,
            network: Policy::new(),
        }
    }

    /// The hosts, requests, tools and secrets. A secret may go only where a rule here names it.
    pub fn network(self, network: Policy) -> Self {
        Self { network, any_network: false, ..self }
    }

    /// The workspaces.
    pub fn workspaces(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { workspaces: patterns(names), ..self }
    }

    /// The branches that may be fetched and submitted to.
    pub fn branches(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { branches: patterns(names), ..self }
    }

    /// The files that a submission may change, from the top of the workspace. All can be read.
    pub fn paths(self, paths: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { paths: patterns(paths), ..self }
    }

    /// The notebooks that may be read and written.
    pub fn notebooks(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { notebooks: patterns(names), ..self }
    }

    /// More notebooks, that may only be read.
    pub fn read_notebooks(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { read_notebooks: patterns(names), ..self }
    }

    /// From this time on it permits nothing.
    pub fn expires(self, time: SystemTime) -> Self {
        Self { expires: Some(writable(time)), ..self }
    }

    /// Reports its first mistake, as any call that is given it would.
    pub fn check(&self) -> Result<()> {
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidInput, message));
        if self.any_network && self.network != Policy::new() {
            return invalid(
                "any_network would override the rules of network: give only one".into(),
            );
        }
        for (field, patterns) in [
            ("workspaces", &self.workspaces),
            ("branches", &self.branches),
            ("paths", &self.paths),
            ("notebooks", &self.notebooks),
            ("read_notebooks", &self.read_notebooks),
        ] {
            for pattern in patterns {
                let has = |is_bad: fn(&str) -> bool| pattern.trim().split('/').any(is_bad);
                let fault = match () {
                    () if patterns.len() > MAX_PATTERNS => "a list has at most 1024 patterns",
                    () if pattern.len() > MAX_PATTERN => "a pattern has at most 1024 bytes",
                    () if pattern.trim().is_empty() => "it is empty",
                    () if pattern.starts_with('!') => "a pattern cannot be negated",
                    () if pattern.contains('\\') => "segments are parted by /",
                    () if has(|part| part == "..") => ".. has no meaning here",
                    () if has(|part| part.contains("**") && part != "**") => {
                        "** is a whole segment, as in **/*.md"
                    }
                    () => continue,
                };
                return invalid(format!("{field}: {pattern:.80?}: {fault}"));
            }
        }
        self.network.check().map_err(|error| error.during("network"))
    }

    /// Reads a file's content. A mistake is reported with its line or its field.
    pub fn from_toml(content: impl AsRef<[u8]>) -> Result<Self> {
        let permissions: Self = text::from_toml(content.as_ref())?;
        permissions.check().map(|()| permissions)
    }

    pub(super) fn list(&self, aspect: Aspect) -> impl Iterator<Item = &String> {
        let [first, second]: [&[String]; 2] = match aspect {
            Aspect::Workspace => [&self.workspaces, &[]],
            Aspect::Branch => [&self.branches, &[]],
            Aspect::Path => [&self.paths, &[]],
            Aspect::WriteNotes => [&self.notebooks, &[]],
            Aspect::ReadNotes => [&self.notebooks, &self.read_notebooks],
            Aspect::Network | Aspect::Secret | Aspect::Time | Aspect::Unknown => [&[], &[]],
        };
        first.iter().chain(second)
    }

    /// Whether a pattern matches `name`, now.
    #[doc(hidden)]
    pub fn permits(&self, aspect: Aspect, name: &str) -> bool {
        let name: Vec<_> = name.split('/').map(str::as_bytes).collect();
        let same = |glob: &Vec<u8>, part: &&[u8]| super::pattern::fits_text(glob, part, false);
        self.time_left() != Some(Duration::ZERO)
            && self.list(aspect).any(|it| fits(&segments(it), &name, |it| it == b"**", same))
    }

    /// `None` if it sets no limit there.
    #[doc(hidden)]
    pub fn policy(&self) -> Option<&Policy> {
        (!self.any_network).then_some(&self.network)
    }

    #[doc(hidden)]
    pub fn time_left(&self) -> Option<Duration> {
        self.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default())
    }
}

impl FromStr for Permissions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_toml(text)
    }
}

impl fmt::Display for Permissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&toml::to_string(self).unwrap_or_else(|fault| format!("error: {fault}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_a_name_and_all_below_it() {
        let permitted = |pattern: &str| {
            let all = ["a.md", "src", "src/a.md", "src/deep/b.rs", "src2/a", "Src/a"];
            let permissions = Permissions::new().paths([pattern]);
            let paths = all.into_iter().filter(|path| permissions.permits(Aspect::Path, path));
            paths.collect::<Vec<_>>().join(" ")
        };
        for pattern in ["src", "src/", "/src", " ./src/** ", "src/*"] {
            assert_eq!(permitted(pattern), "src src/a.md src/deep/b.rs", "{pattern}");
        }
        assert_eq!(permitted("*.md"), "a.md");
        assert_eq!(permitted("**/*.md"), "a.md src/a.md");
        for pattern in ["*", "**"] {
            assert_eq!(permitted(pattern), "a.md src src/a.md src/deep/b.rs src2/a Src/a");
        }
        assert!(!Permissions::all().expires(SystemTime::now()).permits(Aspect::Path, "a"));
    }

    #[test]
    fn a_file_permits_what_it_names_and_a_mistake_is_named() {
        let file = "\u{feff}workspaces = [\"shop\"]\r\nread_notebooks = [\"team\"]\r\n\r\n\
                    [[network.allow]]\r\nhost = \"A.test\"\r\n";
        let meant = Permissions::new().workspaces(["shop"]).read_notebooks(["team"]);
        let read: Permissions = file.parse().unwrap();
        assert_eq!(read, meant.network(Policy::new().allow("a.test")));
        assert!(
            read.permits(Aspect::ReadNotes, "team") && !read.permits(Aspect::WriteNotes, "team")
        );
        for time in ["'1970-01-01T00:00:09Z'", "1970-01-01 05:30:09+05:30"] {
            let end = SystemTime::UNIX_EPOCH + Duration::from_secs(9);
            assert_eq!(
                format!("expires = {time}").parse::<Permissions>().unwrap().expires,
                Some(end)
            );
        }
        for (file, words) in [
            ("path = []", "line 1: unknown field `path`"),
            ("paths = ['a**']", "paths: \"a**\": ** is a whole"),
            ("branches = ['!main']", "negated"),
            ("paths = ['src\\a']", "parted by /"),
            ("\nexpires = 'soon'", "line 2"),
            ("any_network = true\n[[network.deny]]\nhost = 'a.test'", "only one"),
        ] {
            let error = file.parse::<Permissions>().unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
