//! The operator's network configuration.

use std::{
    collections::BTreeMap,
    fmt,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use hyper::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use ipnet::IpNet;
use serde::Deserialize;
use space_core::{Error, ErrorKind, Policy, PullPolicy, Registries, Result, Secret, judge};

use crate::source::{SecretSource, Sources};

/// What the operator sets for all sandboxes: where secrets and images come from, how servers are
/// reached, and the ceiling on policies. It is `config.toml` in the home, or is made in Rust.
///
/// A mistake in it is reported by the call that is given it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Network {
    pub(crate) secrets: Sources,
    pub(crate) upstream: Upstream,
    pub(crate) ceiling: Option<Policy>,
    pub(crate) approvals: Approvals,
    pub(crate) images: Registries,
    #[serde(skip)]
    fault: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Upstream {
    pub(crate) extra_ca: Option<PathBuf>,
    pub(crate) hosts: BTreeMap<Endpoint, Endpoint>,
    pub(crate) private: Vec<Range>,
    proxy: Option<Proxy>,
    no_proxy: Vec<String>,
    pub(crate) proxy_resolves: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Approvals {
    #[serde(with = "humantime_serde")]
    pub(crate) timeout: Duration,
}

impl Default for Approvals {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(120) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Endpoint {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parts = text.trim().rsplit_once(':');
        let parts = parts.and_then(|(host, port)| judge::host(host).zip(port.parse().ok()));
        parts.map(|(host, port)| Self { host, port }).ok_or(format!("{text:?} is not HOST:PORT"))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Range(pub(crate) IpNet);

impl TryFrom<String> for Range {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let range = text.trim().parse::<IpAddr>().map(IpNet::from).or_else(|_| text.trim().parse());
        range.map(Self).map_err(|_| format!("{text:?} is not a range such as 10.0.0.0/8"))
    }
}

/// Its URL may have a password in it.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Proxy(String);

impl TryFrom<String> for Proxy {
    type Error = String;

    fn try_from(url: String) -> Result<Self, String> {
        let matcher = Matcher::builder().all(&url).build_strict().ok();
        let found = matcher.and_then(|matcher| matcher.intercept(&Uri::from_static("http://a")));
        match found.is_some_and(|proxy| proxy.uri().scheme_str() == Some("http")) {
            true => Ok(Self(url)),
            false => Err("a proxy is http://[USER:PASSWORD@]HOST:PORT".into()),
        }
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Proxy(..)")
    }
}

impl Network {
    /// No secret, no route and no ceiling.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the content of a `config.toml`, whose paths start at `directory`.
    pub fn from_toml(content: impl AsRef<[u8]>, directory: impl AsRef<Path>) -> Result<Self> {
        let mut network = space_core::from_toml::<Self>(content.as_ref())?;
        let directory = directory.as_ref();
        network.secrets.0.values_mut().for_each(|source| source.anchor(directory));
        network.upstream.extra_ca = network.upstream.extra_ca.map(|path| directory.join(path));
        network.check().map(|()| network)
    }

    fn set<T>(mut self, value: Result<T, String>, field: impl FnOnce(&mut Self, T)) -> Self {
        match value {
            Ok(value) => field(&mut self, value),
            Err(fault) => _ = self.fault.get_or_insert(fault),
        }
        self
    }

    /// Where the secret `name` comes from. Without a ceiling, any policy can send it anywhere.
    pub fn secret(mut self, name: impl Into<String>, source: SecretSource) -> Self {
        self.secrets.0.insert(name.into(), source);
        self
    }

    /// A policy that no sandbox's can exceed: the stricter of the two decides. A secret that is not
    /// the sandbox's own goes only where a rule of the ceiling names it too.
    pub fn ceiling(self, ceiling: Policy) -> Self {
        Self { ceiling: Some(ceiling), ..self }
    }

    /// Sends what is meant for one `HOST:PORT` straight to another, which may be private.
    pub fn route(self, from: impl Into<String>, to: impl ToString) -> Self {
        let ends =
            Endpoint::try_from(from.into()).and_then(|from| Ok((from, to.to_string().try_into()?)));
        self.set(ends, |it, (from, to)| _ = it.upstream.hosts.insert(from, to))
    }

    /// Lets policies reach a range that is not public, such as `10.1.0.0/16`.
    pub fn private(self, range: impl Into<String>) -> Self {
        self.set(range.into().try_into(), |it, range| it.upstream.private.push(range))
    }

    /// A file of further authorities, in PEM, that the gateway and guests trust.
    pub fn extra_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.upstream.extra_ca = Some(path.into());
        self
    }

    /// An HTTP proxy. By default the runtime's `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` apply.
    pub fn proxy(self, url: impl Into<String>) -> Self {
        self.set(url.into().try_into(), |it, proxy| it.upstream.proxy = Some(proxy))
    }

    /// A domain or a range that is reached without the [`proxy`](Self::proxy).
    pub fn no_proxy(mut self, host: impl Into<String>) -> Self {
        self.upstream.no_proxy.push(host.into());
        self
    }

    /// Hands the proxy the names that this host cannot look up. Their addresses are then not checked,
    /// so the proxy must refuse private ones itself.
    pub fn proxy_resolves(mut self) -> Self {
        self.upstream.proxy_resolves = true;
        self
    }

    /// How long a request waits for approval before it is refused. By default 2 minutes.
    pub fn approval_timeout(self, timeout: Duration) -> Self {
        Self { approvals: Approvals { timeout }, ..self }
    }

    /// When registries are asked for images, unless a request has a policy of its own.
    pub fn pull(mut self, policy: PullPolicy) -> Self {
        self.images.pull = policy;
        self
    }

    /// Asks `mirror` for the images of `registry`, such as `docker.io`. Mirrors are tried in the order
    /// in which they were added, and then the registry. One is written `[https://]HOST[:PORT][/PREFIX]`.
    pub fn mirror(self, registry: impl Into<String>, mirror: impl Into<String>) -> Self {
        let pair = registry.into().try_into().and_then(|it| Ok((it, mirror.into().try_into()?)));
        self.set(pair, |it, (registry, mirror)| {
            it.images.mirrors.entry(registry).or_default().push(mirror);
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        let misnamed = self.secrets.0.keys().find(|name| !Secret::is_name(name));
        let misnamed = misnamed.map(|name| format!("{name:?} is not the name of a secret"));
        let too_long = (self.approvals.timeout.as_secs() > 7 * 86_400)
            .then(|| "an approval can wait for at most a week".into());
        match self.fault.clone().or(misnamed).or(too_long) {
            Some(fault) => Err(Error::new(ErrorKind::InvalidInput, fault)),
            None => self
                .ceiling
                .iter()
                .try_for_each(Policy::check)
                .map_err(|it| it.during("the ceiling")),
        }
    }

    pub(crate) fn proxies(&self) -> Matcher {
        match &self.upstream.proxy {
            Some(Proxy(url)) => {
                Matcher::builder().all(url).no(self.upstream.no_proxy.join(",")).build_lossy()
            }
            None => Matcher::from_env(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_says_what_rust_does() {
        let file = "\u{feff}[secrets.A]\r\nfile = \"a.txt\"\r\nttl = \"5m\"\r\n[secrets.B]\nenv = \"C\"\n\
            [upstream]\nextra_ca = \"ca.pem\"\nhosts = { \"API.test:443\" = \"127.0.0.1:8443\" }\n\
            private = [\"10.1.0.0/16\"]\nproxy = \"http://me:hunter2@proxy.test:3128\"\nno_proxy = [\"x.test\"]\n\
            [approvals]\ntimeout = \"1m\"\n[[ceiling.allow]]\nhost = \"*.test\"\n\
            [images]\npull = \"Missing\"\nmirrors = { \"docker.io\" = [\"a.test\", \"b.test/hub\"] }\n";
        let network = Network::new()
            .secret("A", SecretSource::file("/home/a.txt").ttl(Duration::from_secs(300)))
            .secret("B", SecretSource::env("C"))
            .extra_ca("/home/ca.pem")
            .route("api.test:443", "127.0.0.1:8443")
            .private("10.1.0.0/16")
            .proxy("http://me:hunter2@proxy.test:3128")
            .no_proxy("x.test")
            .approval_timeout(Duration::from_secs(60))
            .pull(PullPolicy::Missing)
            .mirror("docker.io", "a.test")
            .mirror("docker.io", "b.test/hub")
            .ceiling(Policy::new().allow("*.test"));
        assert_eq!(Network::from_toml(file, "/home").unwrap(), network);
        let shown = format!("{network:?}");
        assert!(shown.contains("Proxy(..)") && !shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn a_mistake_has_its_line_and_cause() {
        for (file, message) in [
            ("\n[secrets.A]\nenv = \"A\"\nfile = \"a\"", "line 2: a secret has one of"),
            ("[secrets.A]\nvalue = \"hunter2\"", "line 2: unknown field `value`"),
            ("[upstream.hosts]\n\"a.test:1\" = \"b.test\"", "line 2: \"b.test\" is not HOST:PORT"),
            ("[upstream]\nproxy = \"socks5://me:hunter2@a:1\"", "line 2: a proxy is http://"),
            ("[images]\npull = \"daily\"", "line 2: \"daily\" is not a pull policy"),
            ("[images.mirrors]\n\"a.test\" = [\"me:hunter2@b\"]", "line 2: a mirror is"),
            ("[[ceiling.allow]]\nhost = \"\"", "line 2: \"\" is not a host"),
            ("[secrets.\"a-b\"]\nenv = \"A\"", "\"a-b\" is not the name of a secret"),
        ] {
            let error = Network::from_toml(file, "/").unwrap_err().to_string();
            assert!(error.starts_with(message) && !error.contains("hunter2"), "{error}");
        }
        let error = Network::new().route("a.test", "b:1").check().unwrap_err();
        assert_eq!(error.message(), "\"a.test\" is not HOST:PORT");
    }
}
