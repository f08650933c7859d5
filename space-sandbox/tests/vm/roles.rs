//! Every route of the server, tried with no key, with each role, and by another tenant.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use space_sandbox::{Permissions, Result, Role, Runtime};
use space_server::Api;

use crate::{
    Fixture,
    catalog::{apply, vm_test},
    remote::Http,
};

/// Who may use each route, written apart from the server's own table. A `guest` has the token of a
/// sandbox's daemon. Where a route needs a body to get as far as its object, that follows.
const RULES: &str = r#"
anyone GET /healthz
anyone GET /readyz
anyone GET /openapi.json
anyone PUT /uploads/{build}/{hash}
viewer GET /metrics
viewer GET /v1/runtime
admin POST /v1/shutdown
viewer POST /v1/sessions
viewer DELETE /v1/sessions
viewer GET /v1/events
viewer GET /v1/quota
admin PUT /v1/quota
admin GET /v1/nodes
admin PUT /v1/nodes/{node}/drain
admin DELETE /v1/nodes/{node}/drain
admin POST /v1/sandboxes/{sandbox}/relocate
operator GET /v1/keys
operator POST /v1/keys
operator DELETE /v1/keys/{key}
viewer GET /v1/templates
viewer GET /v1/templates/{name}
operator PUT /v1/templates/{name} {"image": "debian"}
operator DELETE /v1/templates/{name}
operator POST /v1/templates/{name}/builds {"image": "debian"}
admin DELETE /v1/cache
viewer GET /v1/pools
operator PUT /v1/pools/{name} {"size": 0}
operator DELETE /v1/pools/{name}
viewer GET /v1/sandboxes
agent POST /v1/sandboxes
viewer GET /v1/sandboxes/{sandbox}
agent PATCH /v1/sandboxes/{sandbox} {"labels": {"a": "b"}}
agent DELETE /v1/sandboxes/{sandbox}
viewer POST /v1/sandboxes/{sandbox}/handles
viewer DELETE /v1/sandboxes/{sandbox}/handles
agent POST /v1/sandboxes/{sandbox}/notices
agent POST /v1/sandboxes/{sandbox}/wake
agent POST /v1/sandboxes/{sandbox}/resume
agent POST /v1/sandboxes/{sandbox}/pause
agent POST /v1/sandboxes/{sandbox}/suspend
agent POST /v1/sandboxes/{sandbox}/stop
viewer GET /v1/sandboxes/{sandbox}/usage
agent GET /v1/sandboxes/{sandbox}/channel
agent GET /v1/sandboxes/{sandbox}/tcp/{port}
agent POST /v1/sandboxes/{sandbox}/commands {"command": "true"}
agent POST /v1/sandboxes/{sandbox}/commands/stream {"command": "true"}
agent POST /v1/sandboxes/{sandbox}/processes {"command": "true"}
agent GET /v1/sandboxes/{sandbox}/processes
agent GET /v1/sandboxes/{sandbox}/processes/{process}/output
agent GET /v1/sandboxes/{sandbox}/processes/{process}/exit
agent POST /v1/sandboxes/{sandbox}/processes/{process}/input
agent POST /v1/sandboxes/{sandbox}/processes/{process}/signal
agent PUT /v1/sandboxes/{sandbox}/processes/{process}/terminal
agent DELETE /v1/sandboxes/{sandbox}/file
agent GET /v1/sandboxes/{sandbox}/file/metadata
agent POST /v1/sandboxes/{sandbox}/file/rename
agent PUT /v1/sandboxes/{sandbox}/file/mode
agent POST /v1/sandboxes/{sandbox}/symlink
agent GET /v1/sandboxes/{sandbox}/directory
agent POST /v1/sandboxes/{sandbox}/directory
agent GET /v1/sandboxes/{sandbox}/tree
agent PUT /v1/sandboxes/{sandbox}/tree
agent GET /v1/sandboxes/{sandbox}/changes
agent GET /v1/sandboxes/{sandbox}/file
agent PUT /v1/sandboxes/{sandbox}/file
agent POST /v1/sandboxes/{sandbox}/tokens {"port": 80, "lifetime": "1h"}
agent * /v1/sandboxes/{sandbox}/ports/{port}/
agent * /v1/sandboxes/{sandbox}/ports/{port}/{*rest}
viewer GET /v1/sandboxes/{sandbox}/checkpoints
agent POST /v1/sandboxes/{sandbox}/checkpoints
agent POST /v1/sandboxes/{sandbox}/rewind {"to": "2100-01-01T00:00:00Z"}
agent POST /v1/sandboxes/{sandbox}/forks
admin POST /v1/sandboxes/{sandbox}/export
admin POST /v1/sandboxes/{sandbox}/push
viewer GET /v1/sandboxes/{sandbox}/policy
agent PUT /v1/sandboxes/{sandbox}/policy {"policy": {}}
agent PUT /v1/sandboxes/{sandbox}/secrets/{secret} {"value": "b"}
operator PUT /v1/sandboxes/{sandbox}/secrets/{secret}/grant
agent DELETE /v1/sandboxes/{sandbox}/secrets/{secret}/grant
operator POST /v1/sandboxes/{sandbox}/secrets/{secret}/loans
operator DELETE /v1/sandboxes/{sandbox}/loans/{loan}
agent POST /v1/sandboxes/{sandbox}/handoff {"to": "worker"}
agent POST /v1/sandboxes/{sandbox}/work/submit {"message": "m"}
agent POST /v1/sandboxes/{sandbox}/work/sync
agent POST /v1/sandboxes/{sandbox}/work/save
agent POST /v1/sandboxes/{sandbox}/work/diff
admin POST /v1/sandboxes/{sandbox}/work/apply
admin POST /v1/sandboxes/{sandbox}/work/keep
viewer GET /v1/approvals
operator POST /v1/approvals/{approval} {"answer": "approve"}
operator POST /v1/questions
operator POST /v1/questions/{question}
viewer GET /v1/audit/{subject}
viewer GET /v1/checkpoints
viewer GET /v1/checkpoints/{checkpoint}
agent DELETE /v1/checkpoints/{checkpoint}
agent POST /v1/checkpoints/{checkpoint}/browse
agent GET /v1/checkpoints/{checkpoint}/changes
viewer GET /v1/agents
operator PUT /v1/agents/{agent} {"ceiling": {"any_network": true}}
operator DELETE /v1/agents/{agent}
agent DELETE /v1/grants/{grant}
viewer GET /v1/workspaces
viewer GET /v1/workspaces/{workspace}
operator PUT /v1/workspaces/{workspace}
operator DELETE /v1/workspaces/{workspace}
operator GET /v1/workspaces/{workspace}/saved/{sandbox}
operator POST /v1/workspaces/{workspace}/pull {"branch": "main"}
operator POST /v1/workspaces/{workspace}/push {"branch": "main"}
viewer GET /v1/notebooks
viewer GET /v1/notebooks/{notebook}/note {"key": "k"}
agent PUT /v1/notebooks/{notebook}/note {"key": "k", "text": "other"}
agent DELETE /v1/notebooks/{notebook}/note {"key": "k"}
viewer GET /v1/notebooks/{notebook}/versions {"key": "k"}
viewer GET /v1/notes
model POST /mcp
agent POST /sandboxes
agent POST /v2/sandboxes
agent POST /sandboxes/{sandbox}/connect
agent POST /sandboxes/{sandbox}/resume
viewer GET /v2/sandboxes
viewer GET /sandboxes/{sandbox}
agent DELETE /sandboxes/{sandbox}
agent POST /v2/sandboxes/{sandbox}/connect
agent POST /sandboxes/{sandbox}/timeout {"timeout": 0}
agent POST /sandboxes/{sandbox}/pause
agent POST /sandboxes/{sandbox}/fork
agent PUT /sandboxes/{sandbox}/network
agent POST /sandboxes/{sandbox}/snapshots
viewer GET /snapshots
agent DELETE /templates/{template}
viewer GET /templates/aliases/{template}
viewer GET /sandboxes/metrics
viewer GET /sandboxes/{sandbox}/metrics
viewer GET /sandboxes/{sandbox}/logs
viewer GET /v2/sandboxes/{sandbox}/logs
viewer GET /templates
viewer GET /v2/templates
viewer GET /templates/{template}
viewer GET /v2/templates/{template}
viewer GET /templates/{template}/builds
viewer GET /templates/{template}/tags
operator POST /templates/tags
operator DELETE /templates/tags
operator POST /v2/templates
operator POST /v3/templates
operator GET /templates/{template}/files/{hash}
operator POST /v2/templates/{template}/builds/{build} {"fromTemplate": "debian"}
operator GET /templates/{template}/builds/{build}/status
guest GET /health
guest GET /files
guest POST /files
guest POST /process.Process/Start
guest POST /process.Process/Connect
guest POST /process.Process/List
guest POST /process.Process/SendInput
guest POST /process.Process/StreamInput
guest POST /process.Process/CloseStdin
guest POST /process.Process/SendSignal
guest POST /process.Process/Update
guest POST /filesystem.Filesystem/Stat
guest POST /filesystem.Filesystem/ListDir
guest POST /filesystem.Filesystem/MakeDir
guest POST /filesystem.Filesystem/Move
guest POST /filesystem.Filesystem/Remove
guest POST /filesystem.Filesystem/WatchDir
guest POST /filesystem.Filesystem/CreateWatcher
guest POST /filesystem.Filesystem/GetWatcherEvents
guest POST /filesystem.Filesystem/RemoveWatcher"#;

const ROLES: [Role; 4] = [Role::Viewer, Role::Agent, Role::Operator, Role::Admin];

/// Who, the method, the path and the body.
fn rules() -> impl Iterator<Item = [&'static str; 4]> {
    RULES.trim().lines().map(|line| {
        let mut words = line.splitn(4, ' ');
        [(); 4].map(|()| words.next().unwrap_or_default())
    })
}

/// One for each of [`ROLES`].
async fn keys(tenant: &Runtime) -> Result<Vec<String>> {
    tenant.agents().set("worker", Permissions::all()).await?;
    let mut keys = Vec::new();
    for role in ROLES {
        let create = tenant.keys().create(role);
        keys.push(if role == Role::Agent { create.agent("worker") } else { create }.await?.secret);
    }
    Ok(keys)
}

fn fill(path: &str, names: &Value) -> String {
    let part = |(n, part): (usize, &str)| match n % 2 {
        0 => part.to_owned(),
        _ => names[part].as_str().unwrap_or("1").into(),
    };
    path.split(['{', '}']).enumerate().map(part).collect()
}

/// Names that are well formed, and that nothing has.
fn nothing() -> Value {
    let id = |prefix, digits| format!("{prefix}-{}", "0".repeat(digits));
    json!({
        "sandbox": id("sb", 32), "subject": id("sb", 32), "checkpoint": id("cp", 32), "grant": id("gr", 32),
        "key": id("ky", 16), "approval": id("ap", 12), "question": id("ap", 12), "build": "none", "secret": "TOKEN",
        "name": "none", "template": "none", "agent": "none", "workspace": "none", "notebook": "none",
    })
}

#[apply(vm_test!)]
#[also(OnCluster)]
async fn each_route_has_a_rule_and_keeps_to_it(fixture: Fixture) -> Result<()> {
    let ruled = BTreeSet::from_iter(rules().map(|[_, method, path, _]| (method, path.to_owned())));
    let served = BTreeSet::from_iter(Api::routes());
    let differing = Vec::from_iter(served.symmetric_difference(&ruled));
    assert!(differing.is_empty(), "a route and its rule come together: {differing:?}");

    let http = Http::of(&fixture);
    let keys = keys(&fixture.empty_tenant()?).await?;
    let document = http.send("GET", "/openapi.json", &[], "").await.json();
    for [who, method, path, _] in rules() {
        let filled = fill(path, &nothing());
        let described = &document["paths"][path][method.to_lowercase()];
        if path.starts_with("/v1/") && method != "*" {
            assert_eq!(described["x-role"], who, "{method} {path}");
        }
        // The body is malformed, so that a call that is let in does nothing.
        let verdict = async |key: Option<&str>| {
            let headers = Vec::from_iter(key.map(|key| ("x-api-key", key)));
            http.send(method, &filled, &headers, "[").await.verdict()
        };
        let stranger = if who == "anyone" { "let in" } else { "unauthenticated" };
        for key in [None, Some("e2b_0"), Some("")] {
            assert_eq!(verdict(key).await, stranger, "{method} {path} with {key:?}");
        }
        for (role, key) in ROLES.into_iter().zip(&keys) {
            let expected = match who {
                "anyone" | "guest" => stranger,
                "model" if role == Role::Agent => "let in",
                _ if who.parse().is_ok_and(|least| role >= least) => "let in",
                _ => "forbidden",
            };
            assert_eq!(verdict(Some(key)).await, expected, "{method} {path} as {role}");
        }
    }
    Ok(())
}

#[apply(vm_test!)]
#[also(OnCluster)]
async fn what_another_tenant_has_looks_absent(fixture: Fixture) -> Result<()> {
    let http = Http::of(&fixture);
    let victim = fixture.tenant().await?;
    let other = fixture.empty_tenant()?;
    let own_keys = keys(&victim).await?;
    let other_keys = keys(&other).await?;
    let as_owner = [("x-api-key", &*own_keys[2])];
    let sandbox = victim
        .agent("worker")?
        .sandboxes()
        .create("debian")
        .name("box")
        .timeline(space_sandbox::Timeline::off())
        .await?;
    victim.agents().set("private", Permissions::new()).await?;
    victim.workspaces().create("private").await?;
    victim.notes().put("private", "k", "text").await?;
    let build = http.send("POST", "/v3/templates", &as_owner, r#"{"name": "debian"}"#).await.json();
    let mut real = nothing();
    for (name, value) in json!({
        "sandbox": sandbox.id(), "subject": sandbox.id(), "checkpoint": sandbox.checkpoint().await?.id(),
        "grant": sandbox.inspect().await?.grants[0].id, "key": victim.keys().list().await?[0].id,
        "name": "debian", "template": "debian", "build": build["buildID"],
        "agent": "private", "workspace": "private", "notebook": "private",
    })
    .as_object()
    .unwrap()
    {
        real[name] = value.clone();
    }
    let lists = || rules().filter(|[_, method, path, _]| *method == "GET" && !path.contains('{'));
    let lists = || lists().filter(|[who, _, path, _]| *who != "guest" && !path.ends_with("events"));
    let holdings = async || {
        let mut all = String::new();
        for [_, _, path, _] in lists().filter(|[_, _, path, _]| path.starts_with("/v1/")) {
            all += &http.send("GET", path, &as_owner, "").await.text;
        }
        // Only the time of last use moves by itself, and in a cluster where a checkpoint is.
        let all = all.replace(r#""uploaded":true"#, r#""uploaded":false"#);
        let (start, rest) = all.split_once(r#""used":"#).unwrap();
        format!("{start}{}", rest.split_once(',').unwrap().1)
    };
    let before = holdings().await;
    let namespace = &victim.keys().list().await?[0].namespace;
    assert!(before.contains(namespace) && before.contains(&sandbox.id().to_string()), "{before}");

    for key in &other_keys[..3] {
        let headers = [("x-api-key", &**key)];
        for [_, _, path, _] in lists() {
            let text = http.send("GET", path, &headers, "").await.text;
            assert!(
                !text.contains(namespace) && !text.contains(&sandbox.id().to_string()),
                "{path}: {text}"
            );
        }
        for [_, method, path, body] in
            rules().filter(|[who, _, path, _]| *who != "anyone" && path.contains('{'))
        {
            let mut answers = Vec::new();
            for names in [&real, &nothing()] {
                let answer = http.send(method, &fill(path, names), &headers, body).await;
                let named = path
                    .split(['{', '}'])
                    .skip(1)
                    .step_by(2)
                    .filter_map(|name| names[name].as_str());
                let text = named
                    .fold(answer.text.replace("debian", "X"), |text, name| text.replace(name, "X"));
                answers.push((
                    answer.status,
                    if method == "PUT" && answer.status == 200 { String::new() } else { text },
                ));
            }
            assert!(
                answers[0] == answers[1] && answers[0].0 != 400,
                "{method} {path}: {answers:?}"
            );
        }
        let posing = [headers[0], ("space-namespace", namespace)];
        assert_eq!(http.send("GET", "/v1/sandboxes/box", &posing, "").await.status, 403);
        for source in [&real["checkpoint"], &real["name"]] {
            let body = json!({ "source": source }).to_string();
            assert!(
                [403, 404]
                    .contains(&http.send("POST", "/v1/sandboxes", &headers, &body).await.status)
            );
        }
    }
    assert_eq!(holdings().await, before);

    // The daemon's routes take its token alone: not one for ports, nor one for another sandbox.
    let id = sandbox.id().to_string();
    let fork = sandbox.fork().name("fork").await?;
    let tokens = async |name| {
        http.send("POST", &format!("/v2/sandboxes/{name}/connect"), &as_owner, "").await.json()
    };
    let own = tokens("box").await;
    let foreign = tokens("fork").await;
    for [_, method, path, _] in rules().filter(|[who, ..]| *who == "guest") {
        for (token, expected) in [
            (&own["envdAccessToken"], "let in"),
            (&own["trafficAccessToken"], "unauthenticated"),
            (&foreign["envdAccessToken"], "unauthenticated"),
        ] {
            let headers = [
                ("e2b-sandbox-id", &*id),
                ("e2b-sandbox-port", "49983"),
                ("x-access-token", token.as_str().unwrap()),
            ];
            assert_eq!(
                http.send(method, path, &headers, "[").await.verdict(),
                expected,
                "{method} {path}"
            );
        }
    }
    fork.remove().await.and(sandbox.remove().await)
}
