//! What a sandbox may reach.

mod dropped;
#[doc(hidden)]
pub mod judge;
mod path;
mod pattern;
mod permissions;
mod preset;
mod rule;
mod scope;

use std::{fmt, str::FromStr};

pub use dropped::Dropped;
pub use permissions::{Aspect, Permissions};
pub use rule::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use self::preset::Preset;
use crate::{Error, ErrorKind, Result, text};

const MAX_RULES: usize = 4096;

/// What a sandbox may reach. Nothing is reachable until a rule allows it. `deny` beats `ask`, and
/// `ask` beats `allow`, whatever their order.
///
/// A policy only names secrets and has no power over the host, so it may come from a tenant. As text
/// it is TOML.
///
/// ```
/// # use space_core::{Policy, Rule};
/// let policy = Policy::new()
///     .allow(Rule::host("api.example.test").paths(["/v1/**"]).secret("API_TOKEN"))
///     .ask(Rule::host("api.example.test").methods(["DELETE"]));
/// assert_eq!(policy.to_string().parse::<Policy>()?, policy);
/// # Ok::<(), space_core::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[must_use]
#[schemars(description = "What a sandbox may reach. Nothing is reachable until a rule allows it.")]
pub struct Policy {
    unmatched: Unmatched,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    presets: Vec<Preset>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "rules::<_, false>")]
    allow: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "rules::<_, false>")]
    ask: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "rules::<_, true>")]
    deny: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", try_from = "String")]
#[schemars(!try_from)]
enum Unmatched {
    #[default]
    Deny,
    Ask,
}

impl TryFrom<String> for Unmatched {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text.trim().to_ascii_lowercase() {
            "deny" => Ok(Self::Deny),
            "ask" => Ok(Self::Ask),
            _ => Err(format!("unmatched is \"deny\" or \"ask\", and not {text:?}")),
        }
    }
}

/// Checks each rule as it is read, so that an error has that rule's line.
fn rules<'de, D: Deserializer<'de>, const DENIES: bool>(from: D) -> Result<Vec<Rule>, D::Error> {
    struct Checked<const DENIES: bool>(Rule);

    impl<'de, const DENIES: bool> Deserialize<'de> for Checked<DENIES> {
        fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
            from.deserialize_map(Self(Rule::host("*")))
        }
    }

    impl<'de, const DENIES: bool> de::Visitor<'de> for Checked<DENIES> {
        type Value = Self;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a rule, as a table with a host")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, fields: A) -> Result<Self, A::Error> {
            let rule = Rule::deserialize(de::value::MapAccessDeserializer::new(fields))?;
            rule.check(DENIES).map(|()| Self(rule)).map_err(de::Error::custom)
        }
    }
    Ok(Vec::<Checked<DENIES>>::deserialize(from)?.into_iter().map(|rule| rule.0).collect())
}

impl Policy {
    /// A policy that allows nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows `GET`, `HEAD` and `OPTIONS` on every public host. A URL can still carry data out.
    pub fn read_only() -> Self {
        Self { presets: vec![Preset::ReadOnly], ..Self::default() }
    }

    /// Allows downloads for apt, apk, pip, conda, npm, Yarn, Cargo, Go, RubyGems, Maven and Gradle.
    pub fn package_managers() -> Self {
        Self { presets: vec![Preset::PackageManagers], ..Self::default() }
    }

    /// Lets through what the rule matches.
    pub fn allow(mut self, rule: impl Into<Rule>) -> Self {
        self.allow.push(rule.into());
        self
    }

    /// Holds what the rule matches until it is approved.
    pub fn ask(mut self, rule: impl Into<Rule>) -> Self {
        self.ask.push(rule.into());
        self
    }

    /// Refuses what the rule matches.
    pub fn deny(mut self, rule: impl Into<Rule>) -> Self {
        self.deny.push(rule.into());
        self
    }

    /// Asks about what no rule matches, which is otherwise refused.
    pub fn ask_unmatched(self) -> Self {
        Self { unmatched: Unmatched::Ask, ..self }
    }

    /// Adds the rules and presets of another policy.
    pub fn with(mut self, other: Self) -> Self {
        self.presets.extend(other.presets);
        self.allow.extend(other.allow);
        self.ask.extend(other.ask);
        self.deny.extend(other.deny);
        if other.unmatched == Unmatched::Ask { self.ask_unmatched() } else { self }
    }

    /// Reports the first mistake in its rules, as any call that is given the policy would.
    pub fn check(&self) -> Result<()> {
        let invalid = |message| Error::new(ErrorKind::InvalidInput, message);
        if self.allow.len() + self.ask.len() + self.deny.len() + self.presets.len() > MAX_RULES {
            return Err(invalid(format!("a policy has at most {MAX_RULES} rules")));
        }
        for (kind, rules) in [("allow", &self.allow), ("ask", &self.ask), ("deny", &self.deny)] {
            for (rule, n) in rules.iter().zip(1..) {
                rule.check(kind == "deny")
                    .map_err(|fault| invalid(format!("{kind} rule {n}: {fault}")))?;
            }
        }
        Ok(())
    }

    /// The names of the secrets that its rules use, each once.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let names = self.allow.iter().chain(&self.ask).filter_map(Rule::secret_name);
        names.collect::<std::collections::BTreeSet<_>>().into_iter()
    }

    /// Reads a policy file's content. A mistake is reported with its line.
    pub fn from_toml(content: impl AsRef<[u8]>) -> Result<Self> {
        let policy: Self = text::from_toml(content.as_ref())?;
        policy.check().map(|()| policy)
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_toml(text)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&toml::to_string(self).unwrap_or_else(|fault| format!("error: {fault}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "unmatched = \"ask\"\npresets = [\"package-managers\"]\n\n[[allow]]\n\
        host = \"api.example.test\"\nmethods = [\"GET\"]\nports = [443, \"8000-8999\"]\nsecret = \"T\"\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean: Policy = FILE.parse().unwrap();
        let rule = Rule::host("api.example.test").methods(["GET"]).port(443).ports(8000..=8999);
        assert_eq!(clean, Policy::package_managers().allow(rule.secret("T")).ask_unmatched());
        for saved in [
            FILE.replace('\n', "\r\n"),
            format!("\u{feff}\n\n{FILE}"),
            FILE.replace("GET", "get").replace("api.example.test", " API.Example.Test. "),
            FILE.replace("\"ask\"", "\"Ask\"").replace("package-m", "Package_M"),
            clean.to_string(),
        ] {
            assert_eq!(saved.parse::<Policy>().unwrap(), clean, "{saved}");
        }
        let wide: Vec<_> =
            format!("\u{feff}{FILE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(Policy::from_toml(wide).unwrap_err().message().contains("UTF-16"));
    }

    #[test]
    fn a_mistake_has_its_line_and_cause() {
        for (text, line, cause) in [
            ("hots = \"a.test\"", 9, "unknown field `hots`"),
            ("paths = [\"v1/**\"]", 9, "starts with /"),
            ("paths = [\"/a?b=c\"]", 9, "query"),
            ("tools = []", 9, "empty"),
            ("always = \"Authorization\"", 9, "{secret}"),
            ("[[deny]]\nhost = \"https://a.test/\"", 10, "URL"),
            ("[[deny]]\nhost = \"a.test:8080\"", 10, "ports"),
            ("[[deny]]\nhost = \"a.*.test\"", 10, "*."),
            ("[[deny]]\nhost = \"10.0.0.0/33\"", 10, "range"),
            ("[[deny]]\nhost = \"a.test\"\nports = [70000]", 11, "65535"),
            ("[[deny]]\nhost = \"a.test\"\nmethods = [\"GET, POST\"]", 11, "method"),
            (
                "[[deny]]\nhost = \"a.test\"\n[[deny]]\nhost = \"a.test\"\nsecret = \"T\"",
                11,
                "deny rule",
            ),
            ("[[ask]]\nhost = \"a.test\"\nplain_http = true", 9, "needs a secret"),
            ("[[ask]]\nports = [1]", 9, "missing field `host`"),
            ("[[ask]\n", 9, "]"),
        ] {
            let message = format!("{FILE}{text}").parse::<Policy>().unwrap_err().to_string();
            assert!(message.starts_with(&format!("line {line}: ")), "{text}: {message}");
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn a_mistake_in_rust_is_never_dropped() {
        let policy = Policy::new().allow("ok.test").deny(Rule::host("a.test").paths(["x"]));
        assert!(policy.check().unwrap_err().message().starts_with("deny rule 1: \"x\""));
        assert!(toml::to_string(&policy).unwrap_err().to_string().contains("starts with /"));
    }
}
