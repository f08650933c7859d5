//! What a policy says of a connection or a request. This serves the gateway, and is no promise.
//!
//! Where a server might read a request in more than one way, a rule that grants must match every
//! reading, and one that restricts needs to match only one.

use std::net::IpAddr;

pub use super::dropped::dropped;
use super::{
    Policy, Rule, Unmatched,
    path::Path,
    pattern::{self, Host, fits_text},
};

const MAX_PATH: usize = 8192;
const MAX_SEGMENTS: usize = 256;

/// A name in lower case and without a final dot, or an address in its usual form.
pub fn host(text: &str) -> Option<String> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let address = bare.parse::<IpAddr>().ok();
    address.map(|address| address.to_canonical().to_string()).or_else(|| pattern::name(text))
}

/// What is to be judged.
#[derive(Clone, Copy, Debug)]
pub struct Question<'a> {
    /// As [`host`] gives it.
    pub host: &'a str,
    /// The port.
    pub port: u16,
    /// What the name stands for, once it has been looked up.
    pub addresses: &'a [IpAddr],
    /// `None` for a connection that nobody will see into.
    pub call: Option<&'a Call>,
}

/// An HTTP request.
#[derive(Clone, Debug)]
pub struct Call {
    methods: Vec<String>,
    path: Path,
    /// The MCP tools that it calls. `None` if it has a body that is not JSON, or was not read.
    pub tools: Option<Vec<String>>,
}

impl Call {
    /// A request that a server may take for any of `methods`. `None` if its path is over the limit.
    pub fn new(methods: Vec<String>, path: &str) -> Option<Self> {
        let path = Some(path).filter(|path| path.len() <= MAX_PATH).map(Path::new)?;
        (path.literal.len().max(path.normal.len()) <= MAX_SEGMENTS).then_some(Self {
            methods,
            path,
            tools: None,
        })
    }
}

/// The stricter is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// It goes on.
    Allow,
    /// It waits for approval.
    Ask,
    /// It is refused.
    Deny,
}

/// What a policy says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// What happens.
    pub effect: Effect,
    /// The rule that says so, in words, or `None` if no rule matches.
    pub rule: Option<String>,
}

/// A rule's leave to send a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Swap<'a> {
    /// The secret's name.
    pub secret: &'a str,
    /// The name and the value of a header that is sent in any case.
    pub always: Option<(&'a str, &'a str)>,
    /// Whether it needs a grant.
    pub needs_grant: bool,
}

impl Rule {
    fn covers_host(&self, question: Question<'_>, widely: bool) -> bool {
        match &self.host {
            Host::Any => true,
            Host::Name(name) => name == question.host,
            Host::Below(parent) => question.host.ends_with(parent),
            // A range never allows a name, as that would have to be looked up before it is allowed.
            Host::Range(range) => {
                question.host.parse::<IpAddr>().is_ok_and(|address| range.contains(&address))
                    || widely && question.addresses.iter().any(|address| range.contains(address))
            }
        }
    }

    fn covers_port(&self, port: u16, by_default: bool) -> bool {
        let is_listed = self.ports.0.iter().any(|ports| ports.0.contains(&port));
        is_listed || self.ports.is_any() && (by_default || port == 80 || port == 443)
    }

    fn is_plain(&self) -> bool {
        self.methods.is_any() && self.paths.is_any() && self.tools.is_any()
    }

    fn reaches(&self, question: Question<'_>) -> bool {
        self.covers_host(question, false) && self.covers_port(question.port, false)
    }

    fn grants(&self, question: Question<'_>) -> bool {
        let Some(Call { methods, path, tools }) = question.call else {
            return self.is_plain() && self.reaches(question);
        };

        let has_tool = |tool: &String| {
            self.tools.admits(|it| fits_text(it.0.as_bytes(), tool.as_bytes(), false))
        };
        self.reaches(question)
            && methods.iter().all(|method| self.methods.admits(|it| it.0 == *method))
            && self.paths.admits(|glob| {
                glob.is_everything() || !path.is_ambiguous && glob.matches(&path.normal, false)
            })
            && (self.tools.is_any() || tools.as_ref().is_some_and(|all| all.iter().all(has_tool)))
    }

    /// Whether it restricts, if its tools are called.
    fn concerns(&self, question: Question<'_>, any_port: bool) -> bool {
        let has_call = |Call { methods, path, .. }: &Call| {
            let readings = [&path.normal, &path.lenient, &path.literal];
            self.methods
                .admits(|it| methods.iter().any(|method| method.eq_ignore_ascii_case(&it.0)))
                && self.paths.admits(|glob| {
                    path.is_ambiguous || readings.iter().any(|path| glob.matches(path, true))
                })
        };
        self.covers_host(question, true)
            && self.covers_port(question.port, any_port)
            && question.call.is_none_or(has_call)
    }

    fn restricts(&self, question: Question<'_>, any_port: bool) -> bool {
        let calls_a_tool = |call: &Call| {
            self.tools.admits(|glob| {
                let fits =
                    |tool: &String| fits_text(glob.0.as_bytes(), tool.trim().as_bytes(), true);
                call.tools.iter().flatten().any(fits)
            })
        };
        self.concerns(question, any_port) && question.call.is_none_or(calls_a_tool)
    }
}

pub(super) fn allowing(policy: &Policy) -> impl Iterator<Item = &Rule> {
    policy.allow.iter().chain(policy.presets.iter().flat_map(|preset| preset.rules()))
}

/// What `policy` says.
pub fn verdict(policy: &Policy, question: Question<'_>) -> Verdict {
    let name = |kind: &str, (n, rule): (usize, &Rule)| match &rule.name {
        Some(name) => format!("{kind} rule \"{name}\""),
        None => format!("{kind} rule {} ({})", n + 1, rule.host),
    };
    if let Some(rule) =
        policy.deny.iter().enumerate().find(|(_, rule)| rule.restricts(question, true))
    {
        return Verdict { effect: Effect::Deny, rule: Some(name("deny", rule)) };
    }
    let allowed = allowing(policy).enumerate().find(|(_, rule)| rule.grants(question));
    let is_granted = allowed.is_some() || policy.ask.iter().any(|rule| rule.grants(question));
    // All are named, so that a standing approval under one does not answer another.
    let asking = policy.ask.iter().enumerate().filter(|(_, rule)| {
        is_granted && rule.restricts(question, true) || allowed.is_none() && rule.grants(question)
    });
    let asking: Vec<_> = asking.map(|rule| name("ask", rule)).collect();
    match allowed {
        _ if !asking.is_empty() => {
            Verdict { effect: Effect::Ask, rule: Some(asking.join(" with ")) }
        }
        Some(rule) => Verdict { effect: Effect::Allow, rule: Some(name("allow", rule)) },
        None if policy.unmatched == Unmatched::Ask => Verdict { effect: Effect::Ask, rule: None },
        None => Verdict { effect: Effect::Deny, rule: None },
    }
}

/// Whether the verdict on a request can depend on the tools that it calls.
pub fn minds_tools(policy: &Policy, question: Question<'_>) -> bool {
    // The name may not have been looked up yet.
    let concerns = |rule: &Rule| {
        matches!(rule.host, Host::Range(_)) && rule.covers_port(question.port, true)
            || rule.concerns(question, true)
    };
    let mut rules = policy.allow.iter().chain(&policy.ask).chain(&policy.deny);
    rules.any(|rule| !rule.tools.is_any() && concerns(rule))
}

/// Whether a rule for this host and port has something to say about requests.
pub fn minds_http(policy: &Policy, question: Question<'_>) -> bool {
    let is_about_http = |rule: &&Rule| !rule.is_plain() || rule.secret_name().is_some();
    let mut restricting = policy.ask.iter().chain(&policy.deny).filter(is_about_http);
    allowing(policy).filter(is_about_http).any(|rule| rule.reaches(question))
        || restricting.any(|rule| rule.concerns(question, true))
}

/// Whether a secret may go to this host and port.
pub fn has_secret(policy: &Policy, question: Question<'_>) -> bool {
    let mut rules = policy.allow.iter().chain(&policy.ask);
    rules.any(|rule| rule.secret_name().is_some() && rule.reaches(question))
}

/// The secrets that may go with a request.
pub fn swaps<'a>(policy: &'a Policy, question: Question<'_>, is_tls: bool) -> Vec<Swap<'a>> {
    let rules = policy.allow.iter().chain(&policy.ask);
    let swap = |rule: &'a Rule| {
        let secret = rule.secret_name().filter(|_| is_tls || rule.plain_http)?;
        let always = rule.always.as_ref().and_then(|header| header.0.split_once(':'));
        rule.grants(question).then_some(Swap { secret, always, needs_grant: rule.needs_grant })
    };
    rules.filter_map(swap).collect()
}

#[cfg(test)]
mod tests {
    use Effect::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// `request` is `HOST:PORT`, and then methods, a path and tools if it is HTTP.
    fn judge(policy: &Policy, request: &str) -> Effect {
        let words: Vec<_> = request.split(' ').collect();
        let (host, port) = words[0].rsplit_once(':').unwrap();
        let call = words.get(1).map(|methods| Call {
            tools: Some(words[3..].iter().map(|tool| tool.to_string()).collect()),
            ..Call::new(methods.split('+').map(String::from).collect(), words[2]).unwrap()
        });
        let port = port.parse().unwrap();
        let call = call.as_ref();
        verdict(policy, Question { host, port, addresses: &[], call }).effect
    }

    #[track_caller]
    fn expect(policy: &Policy, cases: &[(Effect, &str)]) {
        policy.check().unwrap();
        for (effect, request) in cases {
            assert_eq!(judge(policy, request), *effect, "{request}");
        }
    }

    #[test]
    fn hosts_and_ports() {
        let policy = Policy::new()
            .allow("*.a.test")
            .allow(Rule::host("*.a.test").port(22))
            .allow(Rule::host("192.0.2.0/24").ports(5000..=5999))
            .ask("q.a.test")
            .deny("no.a.test");
        expect(
            &policy,
            &[
                (Allow, "x.y.a.test:443"),
                (Deny, "a.test:443"),
                (Deny, "xa.test:443"),
                (Deny, "x.a.test.evil.test:443"),
                (Deny, "x.a.test:8080"),
                (Allow, "x.a.test:22"),
                (Deny, "no.a.test:22"),
                (Ask, "q.a.test:22"),
                (Ask, "q.a.test:80"),
                (Deny, "q.a.test:23"),
                (Allow, "192.0.2.9:5432"),
                (Deny, "192.0.3.9:5432"),
                (Deny, "192.0.2.9:443"),
            ],
        );
        expect(&policy.ask_unmatched(), &[(Ask, "b.test:1"), (Deny, "no.a.test:1")]);
        assert_eq!(host("[::FFFF:192.0.2.1]").unwrap(), "192.0.2.1");
        assert_eq!(
            (host("A.Test.").unwrap(), host("a b"), host("")),
            ("a.test".into(), None, None)
        );
    }

    #[test]
    fn a_range_restricts_what_a_name_stands_for_and_never_allows_it() {
        let addresses = &["192.0.2.1".parse().unwrap()];
        let of = |policy: Policy| {
            verdict(&policy, Question { host: "a.test", port: 443, addresses, call: None }).effect
        };
        assert_eq!(of(Policy::new().allow("192.0.2.0/24")), Deny);
        assert_eq!(of(Policy::new().allow("a.test").deny("192.0.2.0/24")), Deny);
        assert_eq!(of(Policy::new().allow("a.test").deny("192.0.3.0/24")), Allow);
    }

    #[test]
    fn paths_are_judged_in_every_reading() {
        let policy = Policy::new().allow(Rule::host("a").paths(["/v1/**", "/p/*/issues"]));
        let policy = policy.deny(Rule::host("a").paths(["/v1/admin/**"]));
        let allowed =
            "/v1 /v1/ /v1/./x //v1//x /x/../v1/y /%761/x /v1/a%2Fb /p/a%2Fb/issues /v1/administer";
        let denied = "/ /v1x /V1/x /v1/../x /v1/%2e%2e/x /v1/..%2fx /v1/..;/x /v1/..%5cx /v1/%252e%252e/x \
            /v1//../x /x//../v1/y /v1/admin /v1/ADMIN/x /v1//admin /v1/%61dmin /v1/admin;a /v1/admin%2Fx \
            /v1/x/../admin /v1/admin/../x /v1/admin%00 /v1/a%5Cb/..%2F..%2Fx /v1/a%2Fb//../../x /p/a/b/issues";
        for (effect, paths) in [(Allow, allowed), (Deny, denied)] {
            paths
                .split(' ')
                .for_each(|path| expect(&policy, &[(effect, &format!("a:443 GET {path}"))]));
        }
        expect(&policy, &[(Deny, "a:443")]);
    }

    #[test]
    fn methods_tools_and_presets() {
        expect(
            &Policy::read_only(),
            &[
                (Allow, "a:443 GET /"),
                (Deny, "a:443 POST /"),
                (Deny, "a:443 GET+WEBSOCKET /"),
                (Deny, "a:443 GET+DELETE /"),
                (Deny, "a:443"),
            ],
        );
        expect(
            &Policy::package_managers(),
            &[
                (Allow, "crates.io:443 GET /x"),
                (Deny, "crates.io:443 PUT /x"),
                (Deny, "a:443 GET /"),
            ],
        );
        let policy = Policy::new().allow("a").deny(Rule::host("a").methods(["DELETE"]));
        expect(&policy, &[(Allow, "a:80 PUT /"), (Deny, "a:80 delete /"), (Deny, "a:80")]);
        let policy = Policy::new().allow(Rule::host("a").tools(["get_*"]));
        let policy =
            policy.ask(Rule::host("a").tools(["send"])).deny(Rule::host("a").tools(["*_key"]));
        expect(
            &policy,
            &[
                (Allow, "a:80 POST /"),
                (Allow, "a:80 POST / get_x"),
                (Deny, "a:80 POST / get_x drop"),
                (Ask, "a:80 POST / send"),
                (Deny, "a:80 POST / send drop"),
                (Deny, "a:80 POST / get_KEY"),
            ],
        );
    }

    fn rule() -> impl Strategy<Value = Rule> {
        let parts =
            ("(\\*|a|b|\\*\\.a)", "(GET|PUT)?", "(/x|/x/\\*\\*|/\\*/y)?", "(t|u)?", 0..3u16);
        parts.prop_map(|(host, method, path, tool, port)| {
            let mut rule = Rule::host(host);
            rule = if method.is_empty() { rule } else { rule.methods([method]) };
            rule = if path.is_empty() { rule } else { rule.paths([path]) };
            rule = if tool.is_empty() { rule } else { rule.tools([tool]) };
            if port == 0 { rule } else { rule.port(79 + port) }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..Default::default() })]
        #[test]
        fn what_passes_unseen_would_pass_if_seen_and_restrictions_only_restrict(
            rules in proptest::collection::vec((0..4, rule()), 0..6),
            extra in rule(),
            target in "(a|b|c\\.a):8[01]",
            call in " (GET|PUT) (/(x|y|\\.\\.)){1,3}( t| u)?",
        ) {
            let policy = rules.into_iter().fold(Policy::new(), |policy, (kind, rule)| match kind {
                0 => policy.deny(rule),
                1 => policy.ask(rule),
                _ => policy.allow(rule),
            });
            let request = format!("{target}{call}");
            let seen = judge(&policy, &request);
            prop_assert!(judge(&policy, &target) != Allow || seen == Allow);
            prop_assert!(judge(&policy.clone().deny(extra.clone()), &request) >= seen);
            prop_assert!(judge(&policy.ask(extra), &request) != Allow || seen == Allow);
        }
    }
}
