use std::collections::BTreeSet;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use space_core::{Aspect, Policy, Rule, SandboxId, random};

use super::*;

const AGENTS: [&str; 3] = ["a", "b", "c"];
const NAMES: [&str; 4] = ["src", "src/a.md", "docs/b.md", "team"];

/// All that it may do, of what these tests know.
fn abilities(rights: &Rights) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    let in_workspace =
        rights.check(Aspect::Workspace, "default").map(|()| [Aspect::Branch, Aspect::Path]);
    for aspect in in_workspace.into_iter().flatten().chain([Aspect::ReadNotes, Aspect::WriteNotes])
    {
        let permitted = NAMES.iter().filter(|name| rights.check(aspect, name).is_ok());
        all.extend(permitted.map(|name| format!("{aspect:?} {name}")));
    }
    let bounds = rights.bounds.iter().filter_map(|bound| bound.permissions.policy());
    let policies: Vec<_> = bounds.chain([&*rights.policy]).collect();
    for (host, method) in
        [("x.test", "GET"), ("x.test", "PUT"), ("y.test", "GET"), ("y.test", "PUT")]
    {
        let call = judge::Call::new(vec![method.into()], "/");
        let question = judge::Question { host, port: 443, addresses: &[], call: call.as_ref() };
        if policies.iter().all(|it| judge::verdict(it, question).effect == judge::Effect::Allow) {
            all.insert(format!("Network {method} {host}"));
            if policies.iter().all(|it| !judge::swaps(it, question, true).is_empty())
                && !rights.grants.contains_key("KEY")
            {
                all.insert(format!("Secret {method} {host}"));
            }
        }
    }
    all
}

fn policy() -> impl Strategy<Value = Policy> {
    let rule = (prop::sample::select(&["*", "*", "x.test", "y.test"][..]), 0..6);
    vec(rule, 1..4).prop_map(|rules| {
        rules.into_iter().fold(Policy::new(), |policy, (host, kind)| {
            match (Rule::host(host), kind) {
                (rule, 0) => policy.deny(rule.methods(["PUT"])),
                (rule, 1) => policy.allow(rule.read_only()),
                (rule, 2) => policy.allow(rule),
                (rule, _) => policy.allow(rule.secret("KEY")),
            }
        })
    })
}

fn permissions() -> impl Strategy<Value = Permissions> {
    let list = || vec(prop::sample::select(&["*", "*", "src", "**/*.md", "team"][..]), 0..4);
    (prop::option::of(policy()), list(), list(), list(), list()).prop_map(|(policy, a, b, c, d)| {
        let permissions = Permissions::all().branches(a).paths(b).notebooks(c).read_notebooks(d);
        policy.into_iter().fold(permissions, Permissions::network)
    })
}

#[derive(Clone, Debug)]
enum Step {
    Pass { to: usize, only: Option<Permissions>, is_fork: bool },
    Fork,
    SetPolicy(Policy),
    SetCeiling(usize, Permissions),
    Revoke(prop::sample::Index),
}

fn step() -> impl Strategy<Value = Step> {
    let pass = (0..3usize, prop::option::of(permissions()), any::<bool>());
    prop_oneof![
        5 => pass.prop_map(|(to, only, is_fork)| Step::Pass { to, only, is_fork }),
        1 => Just(Step::Fork),
        3 => policy().prop_map(Step::SetPolicy),
        2 => (0..3usize, permissions()).prop_map(|(agent, it)| Step::SetCeiling(agent, it)),
        1 => any::<prop::sample::Index>().prop_map(Step::Revoke),
    ]
}

#[derive(Clone)]
struct Held {
    rights: Rights,
    grants: Vec<Grant>,
    /// What it could do when it last changed hands, which it must never exceed.
    most: Option<BTreeSet<String>>,
}

fn within(permissions: &Permissions) -> BTreeSet<String> {
    let mut rights = Rights::default();
    rights.set_policy(Policy::new().allow(Rule::host("*").secret("KEY")));
    rights.bind("", permissions.clone().into());
    abilities(&rights)
}

/// The property below would hold if `abilities` found nothing.
#[test]
fn every_ability_is_found() {
    let all = within(&Permissions::all());
    assert_eq!(all.len(), 4 * NAMES.len() + 8, "{all:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, failure_persistence: None, ..Default::default() })]
    #[test]
    fn no_sequence_widens_a_permission(
        ceilings in [permissions(), permissions(), permissions()],
        first in policy(),
        has_owner: bool,
        steps in vec((any::<prop::sample::Index>(), step()), 1..12),
    ) {
let mut roster = Roster::default();
let tenant = Name::default();
        let key = |agent: usize| (Name::default(), AGENTS[agent].to_owned());
        let grant = |agent: usize| crate::access::new_grant(AGENTS[agent], SandboxId::from_bytes(random()));
        roster.agents.extend((0..3).map(|agent| (key(agent), (1, ceilings[agent].clone().into()))));
        let mut rights = Rights::default();
        rights.set_policy(first);
        let mut all = vec![Held { rights, grants: Vec::from_iter(has_owner.then(|| grant(0))), most: None }];

        for (which, step) in steps {
            let which = which.index(all.len());
            let mut held = all[which].clone();
            match step {
                Step::Pass { to, only, is_fork } => {
                    let before = roster.apply(&tenant, &held.rights, &held.grants);
                    let (rights, dropped) =
                        roster.pass(&tenant, before.clone(), Some(&tenant), AGENTS[to], only.as_ref())?;
                    held.grants.push(grant(to));
let had = abilities(&before);
let has = abilities(&roster.apply(&tenant, &rights, &held.grants));
                    let passed = within(&only.unwrap_or_else(Permissions::all));
                    prop_assert_eq!(&has, &(&(&had & &passed) & &within(&roster.agents[&key(to)].1)));
                    for lost in had.difference(&has) {
                        let is_told = dropped.iter().any(|it| lost.starts_with(&format!("{:?}", it.aspect)));
                        prop_assert!(is_told, "{lost} is not in {dropped:?}");
                    }
                    (held.rights, held.most) = (rights, Some(has));
                    if is_fork { all.push(held) } else { all[which] = held }
                }
                Step::Fork => all.push(held),
                Step::SetPolicy(policy) => all[which].rights.set_policy(policy),
                Step::SetCeiling(agent, ceiling) => _ = roster.agents.insert(key(agent), (1, ceiling.into())),
                Step::Revoke(_) if held.grants.is_empty() => {}
                Step::Revoke(grant) => _ = roster.revoked.insert(grant.get(&held.grants).id),
            }
            for Held { rights, grants, most } in &all {
                let now = abilities(&roster.apply(&tenant, rights, grants));
                prop_assert!(most.iter().all(|most| now.is_subset(most)));
                for grant in grants {
                    let ceiling = roster.ceiling(&tenant, &grant.agent)?;
                    prop_assert!(now.is_subset(&within(&ceiling)));
                    prop_assert!(now.is_empty() || !roster.is_revoked(grant));
                }
            }
        }
    }
}
