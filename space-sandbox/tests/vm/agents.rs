//! Agents, their notes, and sandboxes that change hands.

use std::{collections::BTreeSet, time::Duration};

use space_sandbox::{
    Answer, ErrorKind::*, EventKind, Outcome, Permissions, Policy, Result, Rule, Runtime, Sandbox,
    Size, Stdio, Submission,
};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    Adder, Fixture, assert_fails,
    catalog::{apply, vm_test},
    event, sh, small_root,
    web::{TOKEN, Web},
};

async fn agent(runtime: &Runtime, name: &str, ceiling: Permissions) -> Result<Runtime> {
    runtime.agents().set(name, ceiling).await?;
    runtime.agent(name)
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn the_receiver_is_refused_what_only_the_sender_had(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let runtime = fixture.tenant().await?;
    runtime.workspaces().create("shop").await?;
    let open = Web::start(&fixture).await?;
    let closed = Web::start(&fixture).await?;
    let shared = Policy::new().allow(open.rule()).ask(web.rule().methods(["DELETE"]));
    let wide = shared.clone().allow(web.rule().secret("TOKEN").plain_http()).allow(closed.rule());
    let base = Permissions::new().workspaces(["shop"]);
    let alice =
        agent(&runtime, "alice", base.clone().network(wide).notebooks(["team", "alice"])).await?;
    let narrow = base.network(shared.allow(web.rule())).paths(["docs"]).notebooks(["team", "bob"]);
    let bob = agent(&runtime, "bob", narrow).await?;
    let create = alice.sandboxes().create("debian").name("task").workspace("shop");
    let sent = create.secret("TOKEN", TOKEN).env("WEB", &web.host).await?;
    assert_fails(bob.sandboxes().get("task").await, PermissionDenied, "held by alice");

    let probe = r#"ask() { curl -so /dev/null -w '%{http_code} ' "$@"; }
        ask -H "Authorization: Bearer $TOKEN" http://$WEB/private/sink
        for book in alice team bob; do ask -XPUT -d learned space.internal/notes/$book/key; done"#;
    assert_eq!(sh(&sent, probe).await?, "200 200 200 403");
    sh(&sent, "mkdir docs; touch code").await?;
    assert!(matches!(sent.submit("code").await?, Submission::Landed { .. }));
    let mut adder = Adder::start(&sent).await?;
    let mut events = runtime.events().await?;
    assert_eq!(adder.add(&sent, 2).await?, 2);
    let start = async |line: String| {
        let mut child = sent.shell(line).detached(true).stdout(Stdio::piped()).spawn().await?;
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).await?;
        Result::<_>::Ok(child)
    };
    let stays = start(format!(
        "bash -c 'grep -m2 --line-buffered data <(curl -sN http://{}/events)'",
        open.host
    ))
    .await?;
    let cut = start(format!("curl -sN http://{}/events; echo cut", closed.host)).await?;
    let asking = start("echo; curl -s -XDELETE http://$WEB/sink".into()).await?;
    let asked =
        |kind| if let EventKind::Asked { approval, .. } = kind { Some(approval.id) } else { None };
    let approval = event(&mut events, &sent, asked).await?;
    assert_fails(
        alice.approvals().answer(approval, Answer::Approve).await,
        PermissionDenied,
        "operator",
    );
    let before = sent.checkpoint().await?;

    assert_eq!(alice.sandboxes().list().await?.len(), 1);
    let grant = sent.hand_off("bob").note("Write the manual.").await?;
    let dropped: Vec<_> = grant.dropped.iter().map(ToString::to_string).collect();
    let notes = ["reading the notebook alice", "writing the notebook alice"];
    let reach = format!("reaching {}", closed.host);
    assert_eq!(dropped, [&*reach, "the secret TOKEN", "changing *", notes[0], notes[1]]);
    assert_fails(sent.shell("true").status().await, PermissionDenied, "held by bob");
    assert_fails(sent.remove().await, PermissionDenied, "held by bob");
    assert_fails(alice.sandboxes().create(&before).await, NotFound, "checkpoint");
    assert_fails(stays.signal(space_sandbox::Signal::KILL).await, Interrupted, "handed to bob");
    assert_fails(
        runtime.approvals().answer(approval, Answer::Approve).await,
        NotFound,
        "not waiting",
    );
    assert!(alice.sandboxes().list().await?.is_empty());

    let got = bob.sandboxes().get("task").await?;
    assert_eq!(
        (got.inspect().await?.grants.pop(), adder.add(&got, 3).await?),
        (Some(grant.clone()), 5)
    );
    open.step();
    for (mut child, ending) in [(stays, "data: 1"), (cut, "cut"), (asking, "denied")] {
        let output = got.attach(child.id()).await?.wait_with_output().await?;
        assert!(String::from_utf8_lossy(&output.stdout).contains(ending), "{output:?}");
        assert_fails(child.wait().await, Interrupted, "handed to bob");
    }
    assert!(got.audit().await?.iter().any(|it| it.outcome == Outcome::Cut));

    got.rewind(&before).discard().await?;
    got.set_policy(Policy::new().allow(Rule::host("*").secret("TOKEN").plain_http())).await?;
    got.secret("TOKEN").set(TOKEN).await?;
    assert_eq!(sh(&got, probe).await?, "403 403 200 403");
    let found = sh(&got, "curl -s space.internal/notes?q=learned").await?;
    let found: Vec<serde_json::Value> = serde_json::from_str(&found).unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|it| it["notebook"].as_str())), [Some("team")]);
    sh(&got, "echo x | tee code docs/manual").await?;
    assert_fails(got.submit("both").await, PermissionDenied, "bob may not change [\"code\"]");
    sh(&got, ": > code").await?;
    assert!(matches!(got.submit("manual").await?, Submission::Landed { .. }));

    let first = got.inspect().await?.grants[0].id;
    assert_fails(bob.agents().revoke(first).await, NotFound, "revoked by bob");
    alice.agents().revoke(grant.id).await?;
    assert_fails(got.shell("true").status().await, PermissionDenied, "was revoked");
    let got = runtime.sandboxes().get("task").await?;
    assert_fails(got.submit("more").await, PermissionDenied, "no grant");
    let log: Vec<_> =
        got.audit().await?.iter().map(|it| format!("{} {}", it.attempt, it.reason)).collect();
    for words in
        ["to bob, as gr-", "by alice; dropped reaching", "revoke gr-", "PUT /notes/alice/key"]
    {
        assert!(log.iter().any(|line| line.contains(words)), "{words}: {log:#?}");
    }
    got.remove().await?;
    assert_eq!(bob.notes().versions("team", "key").await?.len(), 2);
    assert_fails(bob.notes().get("alice", "key").await, PermissionDenied, "ceiling of bob");
    runtime.checkpoints().remove(before.id()).await
}

#[apply(vm_test!)]
#[also(Connected, OnCluster)]
async fn an_agent_cannot_do_the_operators_work(fixture: Fixture) -> Result<()> {
    let runtime =
        fixture.runtime.namespace(&u64::from_ne_bytes(space_core::random()).to_string())?;
    let ada = agent(&runtime, "ada", Permissions::new().read_notebooks(["team"])).await?;
    runtime.workspaces().create("shop").await?;
    for refused in [
        ada.agents().set("ada", Permissions::all()).await,
        ada.agent("bob").map(drop),
        ada.namespace("default").map(drop),
        ada.clone().shutdown().await,
        ada.templates().build("t").image(small_root()).await.map(drop),
        ada.sandboxes().create(small_root()).await.map(drop),
        ada.sandboxes().import("/etc/passwd").await.map(drop),
        ada.sandboxes().create("t").workspace("shop").await.map(drop),
        ada.workspaces().create("home").directory("/").await.map(drop),
        ada.notes().put("team", "key", "text").await.map(drop),
        ada.notes().search("").notebook("other").await.map(drop),
    ] {
        assert_fails(refused, PermissionDenied, "ada");
    }
    assert_eq!(runtime.workspaces().list().await?.len(), 1);
    assert!(ada.workspaces().list().await?.is_empty());
    assert_fails(runtime.agent("nobody")?.notes().search("").await, NotFound, "no agent nobody");
    assert_fails(
        runtime.agents().set("bad", Permissions::new().paths([".."])).await,
        InvalidInput,
        "paths",
    );

    let notes = runtime.notes();
    assert_eq!(
        notes.put("team", "a/b?", "Deploys fail on Fridays").tag("ops").if_version(0).await?,
        1
    );
    assert_fails(notes.put("team", "a/b?", "").if_version(0).await, Conflict, "version 1");
    assert_fails(notes.put("team", "two\nlines", "").await, InvalidInput, "one line");
    assert_fails(notes.put("team", "big", "x".repeat(1 << 20) + "x").await, InvalidInput, "1 MiB");
    notes.put("other", "key", "deploy").await?;
    assert_eq!(ada.notes().search("deploying").await?, [notes.get("team", "a/b?").await?]);
    assert_eq!(ada.notes().notebooks().await?, ["team"]);
    notes.remove("team", "a/b?").await?;
    assert_fails(ada.notes().get("team", "a/b?").await, NotFound, "no note");
    Ok(())
}

const THINGS: [&str; 4] = ["a", "b", "c", "d"];

/// The things whose notebook a guest reads, and those whose path it gets its secret sent to.
async fn abilities(sandbox: &Sandbox, web: &Web) -> Result<BTreeSet<String>> {
    let probe = format!(
        r#"for it in a b c d; do
            wget -qO- "http://space.internal/notes?notebook=$it" > /dev/null && echo note $it
            wget -qO- --header "Authorization: Bearer space-secret-TOKEN-placeholder" http://{}/private/echo/$it > /dev/null && echo secret $it
        done; :"#,
        web.host
    );
    Ok(sh(sandbox, &probe).await?.lines().map(String::from).collect())
}

/// Takes `steps` from the first sandbox on. Whoever holds a sandbox asks for everything after each.
async fn walk(fixture: &Fixture, steps: &[&str]) -> Result<()> {
    let web = Web::start(fixture).await?;
    let runtime = fixture.tenant().await?;
    runtime.templates().build("small").image(small_root()).memory(Size::mib(128)).await?;
    let rule = web.rule().secret("TOKEN").plain_http();
    let without = |lacking: &str| {
        let things = || THINGS.into_iter().filter(|it| *it != lacking);
        let rule = rule.clone().paths(things().map(|it| format!("/private/echo/{it}")));
        Permissions::new().notebooks(things()).network(Policy::new().allow(rule))
    };
    for name in THINGS {
        runtime.agents().set(name, without(name)).await?;
    }
    let mut holder = runtime.agent("a")?;
    let create = holder.sandboxes().create("small").name("first").secret("TOKEN", TOKEN);
    let first = create.await?;
    let scratch = tempfile::tempdir()?;
    let mut start = first.checkpoint().await?;
    let mut expected = abilities(&first, &web).await?;
    assert_eq!(expected.len(), 6);

    let mut sandbox = first.clone();
    for (n, step) in steps.iter().enumerate() {
        let name = format!("step-{n}");
        let before = sandbox.id();
        match step.split_once(' ').unwrap_or((step, "")) {
            ("rewind", _) => drop(sandbox.rewind(&start).discard().await?),
            ("fork", _) => sandbox = sandbox.fork().name(name).await?,
            ("copy", _) => {
                sandbox =
                    holder.sandboxes().create(&start).name(name).secret("TOKEN", TOKEN).await?
            }
            ("move", _) => {
                let archive = scratch.path().join(&name);
                runtime.sandboxes().get(sandbox.id()).await?.export(&archive).await?;
                let copy = runtime.sandboxes().import(archive).name(name).await?;
                assert_eq!(
                    (abilities(&copy, &web).await?, copy.inspect().await?.grants),
                    Default::default()
                );
                copy.remove().await?;
            }
            (how, to) => {
                let grant =
                    if how == "hand" { sandbox.hand_off(to) } else { sandbox.delegate(to, name) }
                        .await?;
                holder = runtime.agent(to)?;
                sandbox = holder.sandboxes().get(grant.sandbox).await?;
                expected.retain(|it| !it.ends_with(&format!(" {to}")));
            }
        }
        if sandbox.id() != before {
            start = sandbox.checkpoint().await?;
        }
        sandbox.set_policy(Policy::new().allow(rule.clone())).await?;
        assert_eq!(abilities(&sandbox, &web).await?, expected, "at {n} of {steps:?}");
    }

    // No step goes to d, so something is left to lose.
    let last = runtime.sandboxes().get(sandbox.id()).await?;
    let soon = std::time::SystemTime::now() - Duration::from_secs(1);
    runtime.agents().set("a", Permissions::all().expires(soon)).await?;
    assert_eq!(abilities(&last, &web).await?.len(), 0);
    runtime.agents().set("a", Permissions::all()).await?;
    assert!(abilities(&last, &web).await?.contains("secret d"));
    let fork = last.delegate("a", "delegated").await?;
    let fork = runtime.sandboxes().get(fork.sandbox).await?;
    last.secret("TOKEN").revoke().await?;
    let left = abilities(&fork, &web).await?;
    assert!(left.contains("note d") && !left.contains("secret d"), "{left:?}");
    runtime.agents().revoke(last.inspect().await?.grants[0].id).await?;
    assert_eq!(abilities(&fork, &web).await?.len(), 0);
    for info in runtime.sandboxes().list().await? {
        runtime.sandboxes().get(info.id).await?.remove().await?;
    }
    for checkpoint in runtime.checkpoints().list().await? {
        runtime.checkpoints().remove(checkpoint.id()).await?;
    }
    Ok(())
}

const STEPS: [&str; 8] =
    ["hand b", "rewind", "delegate a", "fork", "copy", "move", "hand a", "delegate c"];

#[apply(vm_test!)]
async fn no_sequence_of_steps_on_real_vms_widens_a_permission(fixture: Fixture) -> Result<()> {
    walk(&fixture, &STEPS).await
}

#[apply(vm_test!)]
#[needs(Time)]
async fn no_random_sequence_widens_a_permission(fixture: Fixture) -> Result<()> {
    let mut dice = fastrand::Rng::with_seed(1);
    for _ in 0..12 {
        walk(&fixture, &[(); 12].map(|()| dice.choice(STEPS).unwrap())).await?;
    }
    Ok(())
}
