//! A snapshot of the inputs to a decision: policy, ceiling, grants and inspectors.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use space_core::{
    Inspector, Policy, Secret,
    judge::{self, Effect, Question, Swap, Verdict},
};

use crate::{Bound, Gateway, Grant, Rights, gateway::Settings, masks::GateMasks};

const OWN: &str = "the sandbox's policy";
pub(crate) const CEILING: &str = "the operator's ceiling";

/// A gate's mutable state.
#[derive(Clone, Debug, Default)]
pub(crate) struct GateState {
    pub(crate) rights: Rights,
    /// The names of the secrets that are lent, by the id of the loan.
    pub(crate) loans: BTreeMap<u64, String>,
    /// The sandbox's own secrets.
    pub(crate) values: BTreeMap<String, Secret>,
    /// The ownership epoch, incremented by each hand-off. An approval is valid only in its own epoch.
    pub(crate) term: u64,
    pub(crate) masks: GateMasks,
    /// The agent that holds the sandbox.
    pub(crate) agent: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
}

pub(crate) struct Rules<'a> {
    pub(crate) gateway: &'a Gateway,
    pub(crate) settings: Arc<Settings>,
    pub(crate) held: Arc<GateState>,
}

impl Rules<'_> {
    /// The policies of the sandbox's bounds, each with its name.
    fn bounds(&self) -> impl Iterator<Item = (&Policy, &str)> {
        let bounds = self.held.rights.bounds.iter();
        bounds.filter_map(|bound| Some((bound.permissions.policy()?, &*bound.name)))
    }

    /// Each policy that has a say, with its name. The sandbox's own is the first.
    fn layers(&self) -> impl Iterator<Item = (&Policy, &str)> {
        let ceiling = self.settings.network.ceiling.iter().map(|it| (it, CEILING));
        [(&*self.held.rights.policy, OWN)].into_iter().chain(ceiling).chain(self.bounds())
    }

    fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.layers().map(|(policy, _)| policy)
    }

    /// The strictest effect of all policy layers, with a human-readable reason.
    pub(crate) fn verdict(&self, question: Question<'_>) -> (Effect, String) {
        if let Some(expiry) = self.held.rights.bounds.iter().find_map(Bound::expiry) {
            return (Effect::Deny, expiry);
        }
        let mut stricter = (Effect::Allow, String::new());
        for (policy, whose) in self.layers() {
            let Verdict { effect, rule } = judge::verdict(policy, question);
            let reason = || match &rule {
                Some(rule) => format!("{rule} of {whose} matches it"),
                None => format!("no rule of {whose} allows it"),
            };
            // Prefer to report a denial by the ceiling, because changing another policy would not lift it.
            if whose == OWN || effect > stricter.0 || effect == Effect::Deny && whose == CEILING {
                stricter = (effect, reason());
            } else if (effect, stricter.0) == (Effect::Ask, Effect::Ask) {
                stricter.1 += &format!(", and {}", reason());
            }
        }
        match stricter {
            (Effect::Allow | Effect::Ask, _)
                if question.call.is_none() && !self.inspectors(question).is_empty() =>
            {
                (
                    Effect::Deny,
                    "the operator inspects requests to this host, so only HTTP passes".into(),
                )
            }
            verdict => verdict,
        }
    }

    /// Whether TLS to this host and port can pass through without interception.
    pub(crate) fn passes(&self, question: Question<'_>) -> bool {
        self.verdict(question).0 == Effect::Allow
            && !self.has_secret(question)
            && !self.may_echo(question)
    }

    /// Whether this server has been sent a secret, so that its responses must be intercepted and masked.
    pub(crate) fn may_echo(&self, Question { host, port, .. }: Question<'_>) -> bool {
        let port = Some(port).filter(|port| !matches!(port, 80 | 443));
        self.held.masks.went_to(host, port)
    }

    pub(crate) fn has_sent_to(&self, host: &str) -> bool {
        self.held.masks.went_to(host, None)
    }

    pub(crate) fn has_secret(&self, question: Question<'_>) -> bool {
        judge::has_secret(&self.held.rights.policy, question)
    }

    pub(crate) fn minds_http(&self, question: Question<'_>) -> bool {
        self.policies().any(|policy| judge::minds_http(policy, question))
            || !self.inspectors(question).is_empty()
            || self.may_echo(question)
    }

    pub(crate) fn minds_tools(&self, question: Question<'_>) -> bool {
        let scopes = self.gateway.inspectors.iter().map(|(scope, _)| scope);
        self.policies().chain(scopes).any(|policy| judge::minds_tools(policy, question))
    }

    pub(crate) fn inspectors(&self, question: Question<'_>) -> Vec<Arc<dyn Inspector>> {
        let all = self.gateway.inspectors.iter();
        let concerned = all.filter(|(scope, _)| judge::verdict(scope, question).rule.is_some());
        concerned.map(|(_, inspector)| inspector.clone()).collect()
    }

    pub(crate) fn swaps(&self, question: Question<'_>, is_tls: bool) -> Vec<Swap<'_>> {
        judge::swaps(&self.held.rights.policy, question, is_tls)
    }

    /// Says why not, if the secret `name` may not go with this request.
    pub(crate) fn may_send(
        &self,
        name: &str,
        question: Question<'_>,
        is_tls: bool,
    ) -> Result<(), String> {
        let naming = |policy| -> Vec<_> {
            judge::swaps(policy, question, is_tls)
                .into_iter()
                .filter(|swap| swap.secret == name)
                .collect()
        };
        let is_own = self.held.rights.own.contains(name);
        let mut needs_grant = false;
        for (policy, whose) in self.layers().filter(|(_, whose)| !is_own || *whose != CEILING) {
            let swaps = naming(policy);
            if swaps.is_empty() {
                return Err(format!("the secret {name} is not for this request, by {whose}"));
            }
            needs_grant |= swaps.iter().any(|swap| swap.needs_grant);
        }
        let fault = match self.held.rights.grants.get(name) {
            _ if self.held.loans.values().any(|lent| lent == name) => return Ok(()),
            Some(Grant::Revoked) => "has been revoked",
            Some(Grant::Until(end)) if *end <= SystemTime::now() => {
                "was granted for a time that has run out"
            }
            None if needs_grant => "needs a grant, and has none now",
            _ => return Ok(()),
        };
        Err(format!("the secret {name} {fault}"))
    }

    /// When a grant or a bound next runs out.
    pub(crate) fn next_expiry(&self) -> Option<std::time::Duration> {
        let left = |grant: &Grant| match grant {
            Grant::Until(end) => end.duration_since(SystemTime::now()).ok(),
            _ => None,
        };
        let bounds = self.held.rights.bounds.iter().filter_map(|it| it.permissions.time_left());
        let bounds = bounds.filter(|left| !left.is_zero());
        self.held.rights.grants.values().filter_map(left).chain(bounds).min()
    }
}
