//! All that bears on a decision at one instant: policy, ceiling, grants and inspectors.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use space_core::{
    Inspector, Policy, Secret,
    judge::{self, Effect, Question, Swap},
};

use crate::{Gateway, Grant, Rights, gateway::Settings};

/// What a gate has been given.
#[derive(Clone, Debug, Default)]
pub(crate) struct Held {
    pub(crate) rights: Rights,
    /// The names of the secrets that are lent, by the id of the loan.
    pub(crate) loans: BTreeMap<u64, String>,
    /// The sandbox's own secrets.
    pub(crate) values: BTreeMap<String, Secret>,
}

pub(crate) struct Rules<'a> {
    pub(crate) gateway: &'a Gateway,
    pub(crate) settings: Arc<Settings>,
    pub(crate) held: Arc<Held>,
}

impl Rules<'_> {
    fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.settings.network.ceiling.iter().chain([&*self.held.rights.policy])
    }

    /// With the reason, in words.
    pub(crate) fn verdict(&self, question: Question<'_>) -> (Effect, String) {
        let of = |policy, whose| {
            let verdict = judge::verdict(policy, question);
            (
                verdict.effect,
                match verdict.rule {
                    Some(rule) => format!("{rule} of {whose} matches it"),
                    None => format!("no rule of {whose} allows it"),
                },
            )
        };
        let own = of(&self.held.rights.policy, "the sandbox's policy");
        let ceiling =
            self.settings.network.ceiling.as_ref().map(|it| of(it, "the operator's ceiling"));
        let stricter = match (own, ceiling) {
            ((Effect::Ask, own), Some((Effect::Ask, ceiling))) => {
                (Effect::Ask, format!("{own}, and {ceiling}"))
            }
            (own, ceiling) => {
                ceiling.filter(|ceiling| ceiling.0 >= own.0.max(Effect::Ask)).unwrap_or(own)
            }
        };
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

    /// Whether TLS to this host and port can go unopened.
    pub(crate) fn passes(&self, question: Question<'_>) -> bool {
        self.verdict(question).0 == Effect::Allow && !self.has_secret(question)
    }

    pub(crate) fn has_secret(&self, question: Question<'_>) -> bool {
        judge::has_secret(&self.held.rights.policy, question)
    }

    pub(crate) fn minds_http(&self, question: Question<'_>) -> bool {
        self.policies().any(|policy| judge::minds_http(policy, question))
            || !self.inspectors(question).is_empty()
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
        let ceiling =
            self.settings.network.ceiling.as_ref().filter(|_| !self.held.rights.own.contains(name));
        let (own, above) = (naming(&self.held.rights.policy), ceiling.map(naming));
        let needs_grant = own.iter().chain(above.iter().flatten()).any(|swap| swap.needs_grant);
        let fault = match self.held.rights.grants.get(name) {
            _ if own.is_empty() => "is not for this request, by the sandbox's policy",
            _ if above.is_some_and(|above| above.is_empty()) => {
                "is not for this request, by the operator's ceiling"
            }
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

    /// When a grant next runs out.
    pub(crate) fn next_expiry(&self) -> Option<std::time::Duration> {
        let left = |grant: &Grant| match grant {
            Grant::Until(end) => end.duration_since(SystemTime::now()).ok(),
            _ => None,
        };
        self.held.rights.grants.values().filter_map(left).min()
    }
}
