//! Credentials that a guest uses and never holds.

use std::{env, fs, io::Read, path::Path, sync::Arc, time::Duration};

use space_sandbox::{
    Answer, Approval, Approver, Credentials, ErrorKind::*, Inspection, Inspector, Policy, Result,
    Ruling, Runtime, Sandbox, Secret, SecretRequest, Size, Stdio, async_trait,
};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    files_of, root, sh, small_root,
    web::{TOKEN, Web},
};

#[apply(vm_test!)]
#[also(OnCluster)]
async fn curl_and_git_use_a_secret_that_came_late(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    web.prepare("git init -q --bare repo");
    let sandbox =
        fixture.runtime.sandboxes().create(&fixture.template).env("HOST", &web.host).await?;
    sandbox.set_policy(Policy::new().allow(web.rule().secret("TOKEN"))).await?;
    let call = r#"curl -sS --compressed -H "Authorization: Bearer $TOKEN" -d "said $TOKEN" https://$HOST/private"#;
    assert!(sh(&sandbox, &format!("{call}/echo")).await?.contains("TOKEN has no value"));
    assert_fails(sandbox.secret("TOKEN").set("two\nlines").await, InvalidInput, "line break");
    assert_fails(sandbox.secret("a-b").revoke().await, InvalidInput, "not the name of a secret");
    sandbox.secret("TOKEN").set(TOKEN).await?;
    let back =
        sh(&sandbox, &format!("{call}/echo; {call}/packed/gzip; curl -sS https://$HOST/echo"))
            .await?;
    assert!(!back.contains(TOKEN) && back.matches("Bearer ****").count() == 2, "{back}");
    let seen = web.seen();
    assert!(
        seen[0].contains(TOKEN) && seen[0].ends_with("\nsaid space-secret-TOKEN-placeholder"),
        "{seen:?}"
    );
    assert!(!seen[1].contains("authorization"), "{seen:?}");

    web.set_token("the next token");
    sandbox.secret("TOKEN").set("the next token").await?;
    let git = r#"set -e; git clone -q "https://me:$TOKEN@$HOST/private/git/repo" 2>/dev/null; cd repo
        git -c user.name=A -c user.email=a@example.test commit -q --allow-empty -m pushed; git push -q origin HEAD:main"#;
    sh(&sandbox, git).await?;
    web.prepare("git -C repo log --format=%s main | grep pushed");
    Ok(())
}

async fn status(sandbox: &Sandbox, web: &Web) -> Result<u16> {
    let call = format!(
        r#"wget -SqO- --header "Authorization: Bearer $TOKEN" http://{}/private/sink 2>&1 | head -n1"#,
        web.host
    );
    Ok(sh(sandbox, &call).await?.split_whitespace().nth(1).unwrap().parse().unwrap())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster)]
async fn no_rewind_or_fork_brings_a_permission_back(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let sandboxes = fixture.runtime.sandboxes();
    let policy = Policy::new().allow(web.rule().secret("TOKEN").plain_http());
    let sandbox = sandboxes
        .create(small_root())
        .memory(space_sandbox::Size::mib(128))
        .policy(policy)
        .secret("TOKEN", TOKEN)
        .await?;
    let before = sandbox.checkpoint().await?;
    let secret = sandbox.secret("TOKEN");
    assert_eq!(
        (status(&sandbox, &web).await?, status(&sandbox.fork().await?, &web).await?),
        (200, 200)
    );
    secret.revoke().await?;
    sandbox.rewind(&before).discard().await?;
    for copy in [&sandbox, &sandbox.fork().from(&before).await?] {
        assert_eq!(status(copy, &web).await?, 403);
        assert!(copy.audit().last(1).await?[0].reason.contains("revoked"));
    }
    assert_eq!(
        (sandbox.audit().await?.len(), sandboxes.create(&before).await?.policy().await?),
        (2, Policy::new())
    );

    secret.set(TOKEN).await?;
    secret.grant_for(Duration::ZERO).await?;
    let loan = secret.lend().await?;
    assert_eq!(status(&sandbox, &web).await?, 200);
    loan.end().await?;
    assert_eq!(status(&sandbox, &web).await?, 403);
    secret.grant_for(Duration::from_secs(3600)).await?;
    assert_eq!(status(&sandbox, &web).await?, 200);
    secret.grant_for(Duration::ZERO).await?;
    // A client that goes takes its loans along.
    let client = fixture.clone().connected().await?.runtime;
    std::mem::forget(client.sandboxes().get(sandbox.id()).await?.secret("TOKEN").lend().await?);
    client.close().await?;
    assert_eq!(status(&sandbox, &web).await?, 403);
    fixture.runtime.checkpoints().remove(before.id()).await
}

/// The embedder's own code.
#[derive(Debug)]
struct Platform;

#[async_trait]
impl Credentials for Platform {
    async fn fetch(&self, request: &SecretRequest) -> Result<Option<Secret>> {
        Ok((request.name == "TOKEN").then(|| TOKEN.into()))
    }
}

#[async_trait]
impl Approver for Platform {
    async fn decide(&self, approval: &Approval) -> Answer {
        if approval.body.as_deref() == Some("please") { Answer::Approve } else { Answer::Deny }
    }
}

#[async_trait]
impl Inspector for Platform {
    async fn inspect(&self, request: &Inspection<'_>) -> Result<Ruling> {
        Ok(if request.body == b"DROP" { Ruling::Refuse("no writes".into()) } else { Ruling::Allow })
    }
}

#[apply(vm_test!)]
#[also(OnQemu)]
async fn a_warm_process_calls_on_in_another_home(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let home = tempfile::tempdir()?;
    let script = format!(
        r#"
import http.client, os, ssl, sys
context, headers = ssl.create_default_context(), {{'Authorization': 'Bearer ' + os.environ['TOKEN']}}
for line in sys.stdin:
    connection = http.client.HTTPSConnection('{}', context=context)
    connection.request('POST', '/private/echo', line.strip(), headers)
    print(connection.getresponse().status, flush=True)
"#,
        web.host
    );
    let rule = web.rule().secret("TOKEN");
    let create = fixture.runtime.sandboxes().create(&fixture.template);
    let sandbox = create.policy(Policy::new().allow(rule.clone())).secret("TOKEN", TOKEN).await?;
    let process = sandbox
        .command("python3")
        .args(["-c", &script])
        .stdin(Stdio::piped())
        .detached(true)
        .spawn()
        .await?
        .id();
    let mut read = 0;
    let mut call = async |sandbox: &Sandbox, body: &str| {
        let mut child = sandbox.attach(process).await?;
        let mut line = String::new();
        let mut output = child.stdout.take().unwrap();
        output.seek(read);
        child.stdin.as_mut().unwrap().write_all(format!("{body}\n").as_bytes()).await?;
        read += BufReader::new(output).read_line(&mut line).await? as u64;
        Result::<u16>::Ok(line.trim().parse().unwrap())
    };
    assert_eq!(call(&sandbox, "").await?, 200);
    let archive = home.path().join("archive");
    sandbox.export(&archive).await?;
    sandbox.remove().await?;

    let open = async || {
        let builder = builder(home.path()).network(web.network()).credentials(Arc::new(Platform));
        builder.approver(Arc::new(Platform)).inspector(web.rule(), Arc::new(Platform)).open().await
    };
    let other = open().await?;
    let index = decoded(&archive)?;
    let has = |text: &str| memchr::memmem::find(&index, text.as_bytes()).is_some();
    assert!(has("\"has_memory\":true") && !has("\"key\":\"-----BEGIN"));
    let stranger = other.sandboxes().import(&archive).await?;
    let notices = stranger.take_notices().await?;
    assert!(matches!(&notices[..], [it] if it.contains("lacks the `move.key`")), "{notices:?}");
    stranger.set_policy(Policy::new().allow(rule.clone())).await?;
    let fresh = format!("curl -fsS https://{}/echo", web.host);
    assert!(sh(&stranger, &fresh).await?.contains("GET"));
    stranger.remove().await?;

    let shared = fs::read_to_string(fixture.home.join("move.key"))?.replace('\n', "\r\n");
    fs::write(home.path().join("move.key"), format!("\u{feff}{}\r\n\r\n{shared}", "x".repeat(32)))?;
    let moved = other.sandboxes().import(&archive).name("moved").await?;
    assert!(moved.take_notices().await?.is_empty());
    assert_eq!(call(&moved, "please").await?, 403);
    moved.set_policy(Policy::new().ask(rule.clone())).await?;
    assert_eq!([call(&moved, "please").await?, call(&moved, "now").await?], [200, 403]);
    moved.set_policy(Policy::new().allow(rule)).await?;
    assert_eq!([call(&moved, "now").await?, call(&moved, "DROP").await?], [200, 403]);
    moved.secret("TOKEN").revoke().await?;
    other.detach().await?;

    let next = open().await?;
    let adopted = next.sandboxes().get("moved").await?;
    assert_eq!(call(&adopted, "").await?, 403);
    adopted.secret("TOKEN").grant().await?;
    assert_eq!((call(&adopted, "").await?, adopted.audit().await?.len()), (200, 7));
    adopted.remove().await?;
    next.close().await
}

#[apply(vm_test!)]
#[also(OnCluster)]
async fn masks_cover_a_namespace_and_follow_a_line_of_sandboxes(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let runtime = &fixture.runtime;
    let open = Policy::new().allow(web.rule());
    let with_secret = web.rule().secret("TOKEN");
    let create = runtime.sandboxes().create(&fixture.template).policy(open.clone());
    let sandbox = create.durable(true).await?;
    let early = sandbox.fork().durable(true).await?;
    let before = sandbox.checkpoint().await?;
    let scratch = tempfile::tempdir()?;
    let earlier = space_sandbox::Bucket::new(scratch.path().to_string_lossy());
    let left_early = early.push(&earlier).await?.name;
    sandbox.set_policy(Policy::new().allow(with_secret)).await?;
    sandbox.secret("TOKEN").set(TOKEN).await?;
    let send =
        format!(r#"curl -fsS -H "Authorization: Bearer $TOKEN" https://{}/private/echo"#, web.host);
    sh(&sandbox, &send).await?;
    fs::write(web.directory().join("kept"), web.seen().concat())?;

    let is_masked = async |sandbox: &Sandbox| {
        let kept = sh(sandbox, &format!("curl -fsS https://{}/files/kept", web.host)).await?;
        assert!(kept.contains("Bearer ****") != kept.contains(TOKEN), "{kept}");
        Result::<_>::Ok(!kept.contains(TOKEN))
    };
    let unrelated = runtime.sandboxes().create(&fixture.template).policy(open.clone()).await?;
    assert!(is_masked(&unrelated).await?);
    let tenant = runtime.namespace("masks")?;
    let outsider = tenant.sandboxes().create(root()).memory(Size::mib(256)).policy(open.clone());
    let outsider = outsider.await?;
    assert!(!is_masked(&outsider).await?, "the server has the value");
    outsider.remove().await?;
    sandbox.secret("TOKEN").revoke().await?;
    sandbox.set_policy(open.clone()).await?;
    let fork = sandbox.fork().await?;
    let back = runtime.sandboxes().pull(&earlier, left_early).policy(open.clone()).await?;
    for relative in [&sandbox, &early, &fork, &back] {
        assert!(is_masked(relative).await?);
    }
    back.remove().await?;
    unrelated.rewind(&before).discard().await?;
    assert!(is_masked(&unrelated).await?);
    let bucket = space_sandbox::Bucket::new(web.directory().to_string_lossy());
    let pushed = early.push(&bucket).await?.name;
    for relative in [&sandbox, &early, &fork, &unrelated] {
        relative.remove().await?;
    }
    drop((sandbox, early, fork, unrelated, back));
    let heir = runtime.sandboxes().create(&before).policy(open.clone()).await?;
    assert!(is_masked(&heir).await?);

    // Another home, which has no key in common with this one, and then its next runtime.
    let home = tempfile::tempdir()?;
    let elsewhere = || builder(home.path()).network(web.network()).open();
    let other = elsewhere().await?;
    other.sandboxes().pull(&bucket, pushed).name("moved").policy(open.clone()).await?;
    other.detach().await?;
    let next = elsewhere().await?;
    let moved = next.sandboxes().get("moved").await?;
    assert!(is_masked(&moved).await?);
    let neighbour = next.sandboxes().create(root()).memory(Size::mib(256)).policy(open).await?;
    assert!(is_masked(&neighbour).await?);
    moved.remove().await?;
    next.close().await?;
    let state = ["state.sqlite", "state.sqlite-wal"].map(|it| fs::read(home.path().join(it)));
    let state: Vec<_> = state.into_iter().flatten().flatten().collect();
    let has = |text: &str| memchr::memmem::find(&state, text.as_bytes()).is_some();
    assert!(has("fingerprint") && !has(TOKEN));
    runtime.checkpoints().remove(before.id()).await
}

#[apply(vm_test!)]
async fn what_a_build_has_sent_stays_masked_after_a_restart(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let home = tempfile::tempdir()?;
    let open = || builder(home.path()).network(web.network()).open();
    let runtime = open().await?;
    let send =
        format!(r#"curl -fsS -H "Authorization: Bearer $TOKEN" https://{}/private/echo"#, web.host);
    let build = runtime.templates().build("sender").image(root()).memory(Size::mib(256)).run(send);
    build.policy(Policy::new().allow(web.rule().secret("TOKEN"))).secret("TOKEN", TOKEN).await?;
    fs::write(web.directory().join("kept"), web.seen().concat())?;
    runtime.close().await?;

    let runtime = open().await?;
    let create = runtime.sandboxes().create("sender").policy(Policy::new().allow(web.rule()));
    let kept = sh(&create.await?, &format!("curl -fsS https://{}/files/kept", web.host)).await?;
    assert!(kept.contains("Bearer ****") && !kept.contains(TOKEN), "{kept}");
    runtime.close().await
}

/// The chunks and the index of an archive, decompressed.
fn decoded(archive: &Path) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    for entry in tar::Archive::new(fs::File::open(archive)?).entries()? {
        let mut entry = entry?;
        let mut content = Vec::new();
        entry.read_to_end(&mut content)?;
        let is_index = entry.path()?.starts_with("sandboxes");
        let start =
            if is_index { content.iter().position(|byte| *byte == b'\n').unwrap() + 1 } else { 0 };
        zstd::stream::copy_decode(&content[start..], &mut all)?;
    }
    Ok(all)
}

#[apply(vm_test!)]
#[also(OnQemu)]
async fn the_example_leaves_its_secret_nowhere(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let [secret, marker] =
        ["sk", "marker"].map(|it| format!("{it}-{:x}", u128::from_ne_bytes(space_core::random())));
    // The example takes the backend that its home has.
    crate::builder(home.path()).open().await?.close().await?;
    let mut example = tokio::process::Command::new(env::var("SPACE_TEST_EXAMPLE").unwrap());
    example
        .args([&root(), &marker])
        .env("API_TOKEN", &secret)
        .env("SPACE_HOME", home.path())
        .env("SPACE_LOG", "trace");
    let output = example.output().await?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));

    let storage = space_store::open(home.path())?;
    let runtime = Runtime::builder().home(home.path()).storage(storage.clone()).open().await?;
    let sandbox = runtime.sandboxes().get("caller").await?;
    let archive = home.path().join("archive");
    let saved = files_of(&*storage, sandbox.export(&archive).await?.checkpoint).await?;
    let audit = home.path().join(format!("audit/default/{}.jsonl", sandbox.id()));
    assert!(sandbox.audit().await?.iter().any(|decision| decision.secrets == ["API_TOKEN"]));
    let search = |place: &str, content: &[u8]| {
        let has = |text: &str| memchr::memmem::find(content, text.as_bytes()).is_some();
        assert_eq!(
            (has(&secret), has(&marker)),
            (false, true),
            "the secret and the marker in {place}"
        );
    };
    let mut memory = Vec::new();
    for file in crate::memory_files(&saved) {
        memory.extend(data_of(&file)?);
    }
    let disk = data_of(&saved.join("disk"))?;
    search("the memory", &memory);
    search("the disk", &disk);
    search("the audit log", &data_of(&audit)?);
    search("the export", &decoded(&archive)?);
    search("the log", &output.stderr);
    search("the output", &output.stdout);
    // Nor has the key of the gateway's authority reached the guest, though its certificate has.
    let manifest: serde_json::Value =
        serde_json::from_slice(&fs::read(saved.join("manifest.json"))?).unwrap();
    for file in [memory, disk] {
        let has = |part: &str| {
            let line =
                manifest["spec"]["authority"][part].as_str().unwrap().lines().nth(2).unwrap();
            memchr::memmem::find(&file, line.as_bytes()).is_some()
        };
        assert_eq!((has("key"), has("certificate")), (false, true));
    }
    runtime.close().await?;
    search(
        "the state",
        &[
            fs::read(home.path().join("state.sqlite"))?,
            fs::read(home.path().join("state.sqlite-wal")).unwrap_or_default(),
        ]
        .concat(),
    );
    Ok(())
}

/// A sparse file, without its holes.
fn data_of(path: &Path) -> Result<Vec<u8>> {
    use rustix::fs::{SeekFrom, seek};
    let file = fs::File::open(path)?;
    let mut data = Vec::new();
    let mut end = 0;
    while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        seek(&file, SeekFrom::Start(start)).unwrap();
        (&file).take(end - start).read_to_end(&mut data)?;
    }
    Ok(data)
}
