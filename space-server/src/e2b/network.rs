//! E2B's network settings, as a policy.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use space_sandbox::{Policy, Result, Rule, SandboxInfo};

use super::{refuse_rest, sandboxes::done, terms::E2bState, unsupported};
use crate::call::{Answer, Call};

/// Has the lists as they were given, if they fit.
pub(super) const LABEL: &str = "space.e2b.network";
const MAX_LABEL: usize = 4000;
const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Network {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    rules: BTreeMap<String, Vec<HostRule>>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    pub(super) allow_public_traffic: bool,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HostRule {
    transform: Transform,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, String>,
}

pub(super) struct Access {
    pub(super) policy: Policy,
    /// The values of headers, which the guest never sees.
    pub(super) secrets: Vec<(String, String)>,
    pub(super) label: String,
    /// Whether nothing was asked for.
    pub(super) is_open: bool,
}

fn on_any_port(host: &str) -> Rule {
    Rule::host(host).ports(1..=u16::MAX)
}

/// All that the gateway and the ceilings let through, which is never a private address.
pub(super) fn open() -> Policy {
    Policy::new().allow(on_any_port("*")).allow(on_any_port(EVERYTHING))
}

impl Network {
    pub(super) fn access(self, internet: Option<bool>) -> Result<Access> {
        refuse_rest(&self.rest)?;
        let Self { allow_out, deny_out, rules, .. } = &self;
        let internet = internet.or(self.internet);
        let is_closed = internet == Some(false) || deny_out.iter().any(|it| it == EVERYTHING);
        let is_all = |host: &String| host == EVERYTHING || host == "*";
        let mut policy = match is_closed {
            true if allow_out.iter().any(is_all) => open(),
            true => allow_out.iter().fold(Policy::new(), |it, host| it.allow(on_any_port(host))),
            false => {
                let denied = deny_out.iter().filter(|host| !allow_out.contains(host));
                denied.fold(open(), |it, host| it.deny(Rule::host(host)))
            }
        };
        let covers = |pattern: &String, host: &str| {
            let below = pattern.strip_prefix('*').is_some_and(|end| host.ends_with(end));
            below || is_all(pattern) || pattern.eq_ignore_ascii_case(host)
        };
        let mut secrets = Vec::new();
        // A rule gives headers to a host that is allowed, and allows none itself.
        let is_allowed = |host: &str| !is_closed || allow_out.iter().any(|it| covers(it, host));
        for (host, rules) in rules.iter().filter(|(host, _)| is_allowed(host)) {
            for (header, value) in rules.iter().flat_map(|rule| &rule.transform.headers) {
                // A name stands for one host, so no update sends a new value under an old rule.
                let mut hasher = DefaultHasher::new();
                (host, header.to_lowercase()).hash(&mut hasher);
                let name = format!("E2B_HEADER_{:016X}", hasher.finish());
                policy = policy
                    .allow(Rule::host(host).secret(&name).always(format!("{header}: {{secret}}")));
                secrets.push((name, value.clone()));
            }
        }
        policy.check()?;
        let lists = json!({ "allowOut": allow_out, "denyOut": deny_out });
        let label = json!({ "network": lists, "allowInternetAccess": internet }).to_string();
        let label = if label.len() > MAX_LABEL { "{}".into() } else { label };
        Ok(Access { is_open: policy == open(), policy, secrets, label })
    }
}

pub(super) fn describe(info: &SandboxInfo, described: &mut Value) {
    let kept =
        info.labels.get(LABEL).and_then(|text| text.parse::<Value>().ok()).unwrap_or_default();
    for name in ["network", "allowInternetAccess"].into_iter().filter(|name| !kept[name].is_null())
    {
        described[name] = kept[name].clone();
    }
    let is_public = E2bState::of(info).is_some_and(|terms| terms.public);
    if let Some(network) = described.get_mut("network").and_then(Value::as_object_mut) {
        network.insert("allowPublicTraffic".into(), is_public.into());
    }
}

pub(super) async fn update(call: Call) -> Answer {
    let sandbox = call.sandbox().await?;
    let network = call.json::<Network>().await?;
    if network.allow_public_traffic {
        return Err(unsupported("a later change of allowPublicTraffic").into());
    }
    let access = network.access(None)?;
    for (name, value) in access.secrets {
        sandbox.secret(name).store(value).await?;
    }
    sandbox.set_policy(access.policy).await?;
    sandbox.update().label(LABEL, access.label).await?;
    done()
}
