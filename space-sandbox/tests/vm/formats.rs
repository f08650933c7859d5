//! Homes and archives that were stored once, and that every release must open.
//!
//! Each file in `samples/` stays as it is. `docs/development.md` says how to add one.

use std::{env, fs, path::Path, sync::Arc, time::Duration};

use serde_json::{Value, json};
use space_sandbox::{
    Idle, Permissions, Policy, Quota, Result, Role, Rule, Runtime, Sandbox, Size, Timeline,
    backend::{Shelf, Storage},
};
use space_store::Directory;

use crate::{
    Fixture,
    catalog::{apply, vm_test},
    remote,
    web::{TOKEN, Web},
};

const AGES: Duration = Duration::from_secs(90 * 365 * 86_400);

async fn open(sample: &Path) -> Result<(Runtime, Arc<Directory>)> {
    let home = sample.join("home");
    fs::create_dir_all(home.join("storage"))?;
    let storage = Arc::new(Directory::open(&home.join("storage"))?);
    let builder = crate::builder(&home).storage(storage.clone());
    Ok((builder.open().await?.namespace("shop")?, storage))
}

/// It is asked for twice, under one idempotency key.
fn create(runtime: &Runtime) -> space_sandbox::CreateSandbox {
    let create = runtime.sandboxes().create("bare").name("kept").idempotency_key("once");
    let create = create.label("team", "red").env("MODE", "test").lifetime(AGES);
    let create = create.idle(Idle::default().suspend_after(AGES)).timeline(Timeline::off());
    create.policy(policy())
}

fn policy() -> Policy {
    let rule = Rule::host("api.example.test").methods(["GET"]).secret("TOKEN").needs_grant();
    Policy::new().allow(rule).ask(Rule::host("*.example.test"))
}

/// All that a user can ask about, as far as it depends on neither the host nor the time.
async fn describe(runtime: &Runtime) -> Result<Value> {
    let sandbox = runtime.sandboxes().get("kept").await?;
    let pools = runtime.pools().list().await?.into_iter();
    let mut sandboxes = json!(runtime.sandboxes().list().await?);
    sandboxes[0].as_object_mut().unwrap().remove("used");
    Ok(json!({
        "sandboxes": sandboxes,
        "checkpoints": runtime.checkpoints().list().await?,
        "policy": sandbox.policy().await?,
        "audit": sandbox.audit().await?,
        "image": runtime.templates().get("bare").await?.image(),
        "labels": runtime.templates().get("bare").await?.labels(),
        "pools": Vec::from_iter(pools.map(|it| (it.template, it.size, it.max))),
        "quota": runtime.quota().await?,
        "agents": runtime.agents().list().await?,
        "keys": runtime.keys().list().await?,
        "notes": runtime.notes().versions("team", "plan").await?,
        "found": runtime.notes().search("ship").await?,
        "heads": runtime.workspaces().get("code").await?.heads,
    }))
}

/// A sample has no program and no memory, so it is small, and has none of anyone else's code.
async fn fill(sample: &Path) -> Result<()> {
    let (runtime, storage) = open(sample).await?;
    let source = tempfile::tempdir()?;
    fs::write(source.path().join("built"), "by a step")?;
    let build = runtime.templates().build("bare").image("scratch").memory(Size::mib(128));
    let build = build.label("team", "red");
    build.disk(Size::mib(64)).copy(source.path().join("built"), "/").env("A", "b").await?;
    runtime.set_quota(Quota::default().sandboxes(9).memory(Size::gib(2))).await?;
    runtime.workspaces().create("code").await?;
    let ceiling = Permissions::new().network(policy()).workspaces(["code"]).notebooks(["team"]);
    runtime.agents().set("alice", ceiling.paths(["docs"])).await?;
    for text in ["Wait.", "Ship it."] {
        runtime.notes().put("team", "plan", text).tag("release").await?;
    }

    let sandbox = create(&runtime).await?;
    sandbox.fs().write("/mark", "first").await?;
    let first = sandbox.checkpoint().disk_only().label("first").await?;
    sandbox.fs().write("/mark", "second").await?;
    sandbox.fs().upload("/bin/busybox", "/dev/shm/busybox").await?;
    sandbox.command("/dev/shm/busybox").args(["wget", "http://refused.test"]).output().await?;
    assert_ne!(sandbox.audit().await?, []);
    runtime.agents().revoke(sandbox.hand_off("alice").note("Go on.").await?.id).await?;
    sandbox.stop().await?;
    sandbox.export(sample.join("archive")).await?;
    // The sandbox still needs the latest of these.
    for checkpoint in sandbox.timeline().await?.iter().filter(|it| it.id() != first.id()) {
        runtime.checkpoints().remove(checkpoint.id()).await?;
    }
    let other = runtime.namespace("other")?.sandboxes().create("scratch").name("with-secret");
    let other = other.memory(Size::mib(128)).timeline(Timeline::off()).await?;
    other.secret("STORED").store(TOKEN).await?;
    other.stop().await?;
    runtime.pools().set("bare", 1).max(2).await?;
    let clues = json!({
        "key": runtime.keys().create(Role::Operator).label("deploy").lifetime(AGES).await?.secret,
        "token": sandbox.port_token(80, AGES).await?,
        "secret": "STORED",
        "contents": describe(&runtime).await?,
    });
    fs::write(sample.join("clues.json"), format!("{clues:#}"))?;
    runtime.close().await?;
    for volume in storage.list(Shelf::Templates).await? {
        if storage.path(&volume).join("state").exists() {
            storage.remove(&volume).await?;
        }
    }
    Ok(())
}

/// A later release may say more.
fn assert_has(now: &Value, then: &Value, at: &str) {
    match (now, then) {
        (_, Value::Object(then)) => {
            then.iter().for_each(|(name, it)| assert_has(&now[name], it, &format!("{at}.{name}")));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_has(now, then, at));
        }
        _ => assert_eq!(now, then, "{at}"),
    }
}

/// Whether the gateway has the value of that secret for it.
async fn can_use(sandbox: &Sandbox, secret: &str, web: &Web) -> Result<bool> {
    sandbox.set_policy(Policy::new().allow(web.rule().secret(secret).plain_http())).await?;
    sandbox.fs().upload("/bin/busybox", "/dev/shm/busybox").await?;
    let header = format!("Authorization: Bearer space-secret-{secret}-placeholder");
    let url = format!("http://{}/private/sink", web.host);
    let wget = ["wget", "-O-", "--header", &header, &url];
    Ok(sandbox.command("/dev/shm/busybox").args(wget).output().await?.status.success())
}

async fn check(sample: &Path, fixture: Fixture) -> Result<()> {
    let clues: Value = serde_json::from_slice(&fs::read(sample.join("clues.json"))?).unwrap();
    let [key, token] = ["key", "token"].map(|name| clues[name].as_str().unwrap());
    let owner = open(sample).await?.0;
    let url = remote::serve(space_server::Api::new(&owner)?, sample)?;
    let fixture = Fixture { url, home: sample.into(), ..fixture };
    let runtime = fixture.connect(key).await?;
    assert_has(&describe(&owner).await?, &clues["contents"], "");

    let sandbox = runtime.sandboxes().get("kept").await?;
    assert_eq!(create(&runtime).await?.id(), sandbox.id());
    assert_eq!(sandbox.fs().read("/mark").await?, b"second");
    let http = remote::Http::of(&fixture);
    let port = format!("/v1/sandboxes/{}/ports/80/", sandbox.id());
    assert_eq!(http.send("GET", &port, &[("space-token", token)], "").await.verdict(), "let in");
    sandbox.rewind(&sandbox.timeline().await?[0]).discard().await?;
    assert_eq!(sandbox.fs().read("/mark").await?, b"first");
    let imported = owner.sandboxes().import(sample.join("archive")).name("imported").await?;
    assert_eq!(imported.fs().read("/mark").await?, b"second");
    let authority = "/usr/local/share/ca-certificates/space-gateway.crt";
    assert_eq!(imported.fs().read(authority).await?, sandbox.fs().read(authority).await?);
    if let Some(secret) = clues["secret"].as_str() {
        let web = Web::start(&Fixture { home: sample.join("home"), ..fixture.clone() }).await?;
        let others = owner.namespace("other")?.sandboxes();
        let other = others.get("with-secret").await?;
        other.export(sample.join("other")).await?;
        assert!(can_use(&other, secret, &web).await?);
        let copy = others.import(sample.join("other")).name("copy").await?;
        assert!(!can_use(&copy, secret, &web).await?, "an archive has a stored secret");
        tokio::try_join!(other.remove(), copy.remove())?;
    }
    let new = runtime.sandboxes().create("bare").await?;
    assert_eq!(new.fs().read("/built").await?, b"by a step");
    tokio::try_join!(sandbox.remove(), imported.remove(), new.remove())?;
    owner.close().await
}

#[apply(vm_test!)]
#[also(OnQemu)]
async fn what_each_release_stored_opens_whole(fixture: Fixture) -> Result<()> {
    if let Some(path) = env::var_os("SPACE_TEST_NEW_SAMPLE") {
        let sample = tempfile::tempdir()?;
        fill(sample.path()).await?;
        let mut archive = tar::Builder::new(zstd::Encoder::new(fs::File::create_new(path)?, 19)?);
        archive.mode(tar::HeaderMode::Deterministic);
        archive.append_dir_all(".", sample.path())?;
        archive.into_inner()?.finish()?;
    }
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/vm/samples");
    for entry in fs::read_dir(samples)? {
        let path = entry?.path();
        let sample = tempfile::tempdir()?;
        println!("{}", path.display());
        tar::Archive::new(zstd::Decoder::new(fs::File::open(path)?)?).unpack(sample.path())?;
        check(sample.path(), fixture.clone()).await?;
    }
    Ok(())
}
