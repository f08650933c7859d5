//! A line `METHOD HOST PORT PATH`, and then a policy or permissions. They print as they read, a
//! denial always wins, and no way of writing a path gets it past a rule.
#![no_main]
#![allow(clippy::unwrap_used)]

use std::sync::LazyLock;

use percent_encoding::percent_decode;
use space_core::{
    Permissions, Policy, Rule,
    judge::{self, Call, Effect, Question},
};

static PUBLIC_ONLY: LazyLock<Policy> =
    LazyLock::new(|| Policy::new().allow(Rule::host("*").paths(["/p/**"])));
static ALL_BUT_ADMIN: LazyLock<Policy> =
    LazyLock::new(|| Policy::new().allow("*").deny(Rule::host("*").paths(["/a/**"])));

/// The first segment as a server finds it, which decodes so often and may do what some servers do.
fn top(path: &str, decodings: u8, backslashes: bool, parameters: bool, merges: bool) -> Vec<u8> {
    let decode = |text: Vec<u8>, _| percent_decode(&text).collect();
    let path = (0..decodings).fold(path.into(), decode);
    let mut segments = Vec::new();
    for segment in path.split(|byte| *byte == b'/' || backslashes && *byte == b'\\').skip(1) {
        match segment.split(|byte| parameters && *byte == b';').next().unwrap() {
            b"." => {}
            b"" if merges => {}
            b".." => _ = segments.pop(),
            segment => segments.push(segment),
        }
    }
    segments.into_iter().find(|it| !it.is_empty()).unwrap_or_default().to_vec()
}

fn check_path(path: &str, call: &Call) {
    let question = Question { host: "example.test", port: 443, addresses: &[], call: Some(call) };
    let allows = |policy| judge::verdict(policy, question).effect == Effect::Allow;
    let is_public = allows(&PUBLIC_ONLY);
    let is_harmless = allows(&ALL_BUT_ADMIN);
    for way in 0..24 {
        let top = top(path, way / 8, way & 1 > 0, way & 2 > 0, way & 4 > 0);
        assert!(!is_public || way < 8 || top == b"p", "way {way} leads out");
        assert!(!is_harmless || !top.eq_ignore_ascii_case(b"a"), "way {way} leads in");
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (line, document) = text.split_once('\n').unwrap_or((text, ""));
    let policy = Policy::from_toml(document).unwrap_or_default();
    assert_eq!(policy.to_string().parse::<Policy>().unwrap(), policy);
    if let Ok(permissions) = Permissions::from_toml(document) {
        assert_eq!(permissions.to_string().parse::<Permissions>().unwrap(), permissions);
    }

    let [method, host, port, path] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else { return };
    let Some(mut call) = Call::new(vec![method.into()], path) else { return };
    if path.starts_with('/') {
        check_path(path, &call);
    }
    call.tools = path.split_once('#').map(|(_, tools)| tools.split(',').map(Into::into).collect());
    let Some((host, port)) = judge::host(host).zip(port.parse().ok()) else { return };
    for call in [None, Some(&call)] {
        let question = Question { host: &host, port, addresses: &[], call };
        let effect = |policy: &Policy| judge::verdict(policy, question).effect;
        assert!(
            effect(&policy.clone().allow("*")) <= effect(&policy) || effect(&policy) == Effect::Ask
        );
        assert_eq!(effect(&policy.clone().deny("*")), Effect::Deny);
        judge::minds_tools(&policy, question);
        judge::minds_http(&policy, question);
    }
});
