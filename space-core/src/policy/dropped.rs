//! What is lost when more limits are put on permissions.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Aspect, Permissions, Policy, Rule, judge::allowing, permissions::segments, scope::Scope,
};

/// A permission that the receiver of a sandbox did not get, or did not get in full.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Dropped {
    /// Its kind.
    pub aspect: Aspect,
    /// The rule, the secret's name, the pattern, or the time at which all now ends.
    pub what: String,
}

impl fmt::Display for Dropped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.aspect {
            Aspect::Network => "reaching",
            Aspect::Secret => "the secret",
            Aspect::Workspace => "the workspace",
            Aspect::Branch => "the branches",
            Aspect::Path => "changing",
            Aspect::ReadNotes => "reading the notebook",
            Aspect::WriteNotes => "writing the notebook",
            Aspect::Time => "everything, from",
            Aspect::Unknown => "the use of",
        };
        write!(f, "{kind} {}", self.what)
    }
}

/// What all of `lists` permit, in the words of the narrowest: an item is left out if another list
/// has only smaller ones in its place.
fn narrowest<'a, T: Scope, L>(lists: &'a [Vec<(&'a T, L)>]) -> Vec<&'a (&'a T, L)> {
    let stands = |item: &T| {
        let is_as_wide =
            |other: &T| item.meets(other) && (other.covers(item) || !item.covers(other));
        lists.iter().all(|list| list.iter().any(|(other, _)| is_as_wide(other)))
    };
    lists.iter().flatten().filter(|(item, _)| stands(item)).collect()
}

fn granting(policy: &Policy) -> impl Iterator<Item = &Rule> {
    allowing(policy).chain(&policy.ask)
}

fn describe(rule: &Rule) -> String {
    let ports = rule.ports.0.iter().map(|ports| match (ports.0.start(), ports.0.end()) {
        (first, last) if first == last => format!("port {first}"),
        (first, last) => format!("ports {first}-{last}"),
    });
    let words = [rule.host.to_string()].into_iter().chain(ports);
    let words = words.chain(rule.methods.0.iter().map(|method| method.0.clone()));
    let words = words.chain(rule.paths.0.iter().cloned().map(String::from));
    let words = words.chain(rule.tools.0.iter().map(|tool| format!("tool {}", tool.0)));
    words.collect::<Vec<_>>().join(" ")
}

fn network(held: &[&Policy], limits: &[&Policy]) -> Vec<Dropped> {
    let restricts = |policy: &Policy, rule: &Rule| {
        let is_new =
            |it: &&Rule| !held.iter().any(|old| old.deny.contains(it) || old.ask.contains(it));
        policy.deny.iter().chain(&policy.ask).filter(is_new).any(|it| it.meets(rule))
    };
    let lose = |secret: Option<&str>| {
        let is_meant = |rule: &&Rule| secret.is_none() || rule.secret_name() == secret;
        let lists: Vec<Vec<_>> = held
            .iter()
            .map(|it| granting(it).filter(is_meant).map(|it| (it, ())).collect())
            .collect();
        let keeps = |policy: &Policy, rule: &Rule| {
            granting(policy).filter(is_meant).any(|it| it.covers(rule)) && !restricts(policy, rule)
        };
        let rules = narrowest(&lists).into_iter().map(|(rule, ())| *rule);
        rules
            .filter(|rule| !limits.iter().all(|it| keeps(it, rule)))
            .map(describe)
            .collect::<Vec<_>>()
    };
    let secrets = held.iter().take(1).flat_map(|policy| policy.secrets());
    let secrets = secrets.filter(|name| !lose(Some(name)).is_empty());
    let secrets = secrets.map(|name| Dropped { aspect: Aspect::Secret, what: name.into() });
    let rules = lose(None).into_iter().map(|what| Dropped { aspect: Aspect::Network, what });
    rules.chain(secrets).collect()
}

/// What all of `held` permit, and not all of `limits` are sure to.
pub fn dropped(held: &[&Permissions], limits: &[&Permissions]) -> Vec<Dropped> {
    let [before, after] =
        [held, limits].map(|all| all.iter().filter_map(|it| it.policy()).collect::<Vec<_>>());
    let mut dropped = network(&before, &after);
    for aspect in
        [Aspect::Workspace, Aspect::Branch, Aspect::Path, Aspect::ReadNotes, Aspect::WriteNotes]
    {
        let parse =
            |it: &&Permissions| it.list(aspect).map(|it| (segments(it), it.clone())).collect();
        let parsed: Vec<Vec<_>> = held.iter().map(parse).collect();
        let lists: Vec<Vec<_>> =
            parsed.iter().map(|list| list.iter().map(|(it, text)| (it, text)).collect()).collect();
        for (pattern, text) in narrowest(&lists) {
            if !limits.iter().all(|it| it.list(aspect).any(|it| segments(it).covers(pattern))) {
                dropped.push(Dropped { aspect, what: text.trim().into() });
            }
        }
    }
    let [before, after] = [held, limits].map(|all| all.iter().filter_map(|it| it.expires).min());
    if let Some(end) = after.filter(|end| before.is_none_or(|before| *end < before)) {
        let what = humantime_serde::re::humantime::format_rfc3339_seconds(end).to_string();
        dropped.push(Dropped { aspect: Aspect::Time, what });
    }
    dropped.sort();
    dropped.dedup();
    dropped
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    fn lost(held: &[&Permissions], limit: &Permissions) -> Vec<String> {
        dropped(held, &[limit]).iter().map(Dropped::to_string).collect()
    }

    #[test]
    fn what_is_lost_is_named_in_the_narrowest_words() {
        let paths = |paths: &[&str]| Permissions::all().paths(paths.iter().copied());
        let all = paths(&["*"]);
        let both = paths(&["src", "docs"]);
        let code = paths(&["src"]);
        assert_eq!(lost(&[&all, &both], &code), ["changing docs"]);
        assert_eq!(lost(&[&both, &code], &paths(&["src/net"])), ["changing src"]);
        assert_eq!(lost(&[&both, &code], &code), [""; 0]);
        assert_eq!(
            lost(&[&code, &paths(&["**/*.rs"])], &paths(&[])),
            ["changing **/*.rs", "changing src"]
        );

        let reader = Permissions::new().workspaces(["*"]).read_notebooks(["*"]);
        assert_eq!(
            lost(
                &[&all.clone().notebooks(["team"])],
                &reader.expires(UNIX_EPOCH + Duration::from_secs(60))
            ),
            ["writing the notebook team", "everything, from 1970-01-01T00:01:00Z"]
        );
    }

    #[test]
    fn a_rule_is_lost_if_any_part_of_it_is() {
        let of = |policy| Permissions::all().network(policy);
        let held = of(Policy::new().allow(Rule::host("a.test").secret("KEY")).allow("b.test"));
        let wide = Policy::new().allow("*.test").allow(Rule::host("*").secret("KEY"));
        assert_eq!(lost(&[&held], &of(wide.clone())), [""; 0]);
        assert_eq!(lost(&[&held], &of(Policy::new().allow("*.test"))), ["the secret KEY"]);
        let no_tool = wide.clone().deny(Rule::host("b.test").tools(["delete_*"]));
        assert_eq!(lost(&[&held], &of(no_tool.clone())), ["reaching b.test"]);
        assert_eq!(lost(&[&held, &of(no_tool.clone())], &of(no_tool)), [""; 0]);
        assert_eq!(
            lost(&[&held, &of(wide)], &of(Policy::read_only())),
            ["reaching a.test", "reaching b.test", "the secret KEY"]
        );
    }
}
