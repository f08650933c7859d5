use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::pattern::{Glob, Header, Host, List, Method, PathGlob, Ports, SecretName};

/// One rule of a [`Policy`](super::Policy). It matches what meets all of its conditions.
///
/// A mistake in it is reported by the call that is given the policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Rule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) name: Option<String>,
    #[schemars(with = "String")]
    pub(super) host: Host,
    #[serde(default, skip_serializing_if = "List::is_any")]
    pub(super) ports: List<Ports>,
    #[serde(default, skip_serializing_if = "List::is_any")]
    #[schemars(with = "List<String>")]
    pub(super) methods: List<Method>,
    #[serde(default, skip_serializing_if = "List::is_any")]
    #[schemars(with = "List<String>")]
    pub(super) paths: List<PathGlob>,
    #[serde(default, skip_serializing_if = "List::is_any")]
    #[schemars(with = "List<String>")]
    pub(super) tools: List<Glob>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    secret: Option<SecretName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub(super) always: Option<Header>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) plain_http: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) needs_grant: bool,
    #[serde(
        skip_deserializing,
        skip_serializing_if = "Option::is_none",
        serialize_with = "refuse"
    )]
    #[schemars(skip)]
    fault: Option<String>,
}

/// Without its faulty part the rule would match more than was meant.
fn refuse<S: Serializer>(fault: &Option<String>, _: S) -> Result<S::Ok, S::Error> {
    Err(serde::ser::Error::custom(fault.as_deref().unwrap_or_default()))
}

fn list<T: TryFrom<String, Error = String>>(
    texts: impl IntoIterator<Item: Into<String>>,
) -> Result<List<T>, String> {
    texts.into_iter().map(|text| text.into().try_into()).collect::<Result<Vec<T>, _>>()?.try_into()
}

impl Rule {
    fn set<T>(mut self, value: Result<T, String>, field: impl FnOnce(&mut Self, T)) -> Self {
        match value {
            Ok(value) => field(&mut self, value),
            Err(fault) => _ = self.fault.get_or_insert(fault),
        }
        self
    }

    /// A rule for a name, `*.NAME` for all below it, `*`, an address, or a range such as `10.0.0.0/8`.
    ///
    /// Without [`ports`](Self::ports), it allows 80 and 443, denies every port, or asks on 80, 443
    /// and whichever else are allowed.
    pub fn host(pattern: impl Into<String>) -> Self {
        let (name, host, ports, methods, paths, tools) = Default::default();
        let (secret, always, plain_http, needs_grant, fault) = Default::default();
        Self {
            name,
            host,
            ports,
            methods,
            paths,
            tools,
            secret,
            always,
            plain_http,
            needs_grant,
            fault,
        }
        .set(pattern.into().try_into(), |rule, host| rule.host = host)
    }

    /// What refusals, approvals and the audit log call it.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Adds a port.
    pub fn port(self, port: u16) -> Self {
        self.ports(port..=port)
    }

    /// Adds a range of ports.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        self.set(ports.try_into(), |rule, ports| rule.ports.0.push(ports))
    }

    /// Only these HTTP methods. A WebSocket counts as both `GET` and `WEBSOCKET`.
    pub fn methods(self, methods: impl IntoIterator<Item: Into<String>>) -> Self {
        self.set(list(methods), |rule, methods| rule.methods = methods)
    }

    /// Only `GET`, `HEAD` and `OPTIONS`.
    pub fn read_only(self) -> Self {
        self.methods(["GET", "HEAD", "OPTIONS"])
    }

    /// Only these paths, where `*` is any part of one segment and `**` any number of segments.
    pub fn paths(self, paths: impl IntoIterator<Item: Into<String>>) -> Self {
        self.set(list(paths), |rule, paths| rule.paths = paths)
    }

    /// Only MCP calls of these tools, where `*` is any text. To allow some tools is also to allow
    /// the requests that call none, which a session needs.
    pub fn tools(self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
        self.set(list(tools), |rule, tools| rule.tools = tools)
    }

    /// Gives commands a placeholder in the variable `name`, and swaps that for the secret in the
    /// headers of the HTTPS requests that this rule matches.
    pub fn secret(self, name: impl Into<String>) -> Self {
        self.set(name.into().try_into(), |rule, name| rule.secret = Some(name))
    }

    /// Sends the secret even where there is no placeholder, in a header such as
    /// `Authorization: Bearer {secret}`.
    pub fn always(self, header: impl Into<String>) -> Self {
        self.set(header.into().try_into(), |rule, header| rule.always = Some(header))
    }

    /// Sends the secret over plain HTTP too.
    pub fn plain_http(self) -> Self {
        Self { plain_http: true, ..self }
    }

    /// Sends the secret only while it is granted or lent.
    pub fn needs_grant(self) -> Self {
        Self { needs_grant: true, ..self }
    }

    pub(super) fn secret_name(&self) -> Option<&str> {
        self.secret.as_ref().map(|name| &*name.0)
    }

    pub(super) fn check(&self, denies: bool) -> Result<(), String> {
        let options = self.always.is_some() || self.plain_http || self.needs_grant;
        Err(match &self.fault {
            Some(fault) => fault.clone(),
            None if denies && self.secret.is_some() => "a deny rule cannot have a secret".into(),
            None if options && self.secret.is_none() => {
                "a rule with always, plain_http or needs_grant needs a secret".into()
            }
            None if self
                .name
                .as_ref()
                .is_some_and(|name| name.len() > 256 || name.chars().any(char::is_control)) =>
            {
                "a rule's name is one line of at most 256 bytes".into()
            }
            None => return Ok(()),
        })
    }
}

/// The rule for a host, with no other condition.
impl From<&str> for Rule {
    fn from(host: &str) -> Self {
        Self::host(host)
    }
}
