//! What one runtime can do, where that takes more than one node.

use std::{collections::BTreeSet, fs, process::Command, sync::Arc};

use futures::{StreamExt, future::try_join_all};
use space_sandbox::{
    Answer, ErrorKind::*, EventKind, Outcome, Policy, Quota, Result, Role, Rule, Runtime, Sandbox,
    Size, Submission,
};
use tokio::task::block_in_place;

use crate::*;

pub(crate) async fn members_know_each_other_and_share_their_keys(rig: Arc<Rig>) -> Result<()> {
    let [first, second] = &rig.clients;
    let url = rig.cluster().controls[1].url.clone();
    let key = first.namespace("tenant")?.keys().create(Role::Operator).await?;
    let tenant = Runtime::connect(&url).key(&*key.secret).await?;
    // Its role goes along to the node.
    assert_fails(tenant.sandboxes().create(root()).await, PermissionDenied, "an admin");
    assert_fails(tenant.sandboxes().create("debian").await, NotFound, "no template");
    assert_fails(tenant.nodes().list().await, PermissionDenied, "an admin");
    let mut stream = tenant.events().await?;
    first.namespace("tenant")?.keys().revoke(key.key.id).await?;
    assert_fails(stream.next().await.unwrap(), Unavailable, "was lost");
    assert_fails(tenant.sandboxes().list().await, Unauthenticated, "revoked");

    // A node lets no client in, not even an admin.
    let node = rig.cluster().nodes[0].url.clone();
    let mut curl = Command::new("curl");
    curl.args([
        "-sk",
        "--noproxy",
        "*",
        "--oauth2-bearer",
        &rig.key,
        &format!("{node}/v1/sandboxes"),
    ]);
    assert!(String::from_utf8_lossy(&curl.output()?.stdout).contains("unauthenticated"));
    // A control plane tells nothing to a server that has another certificate.
    let copy =
        "INSERT INTO space.nodes SELECT 'x', 'impostor', 'URL', isolation, 0, 0, has, true, expires
        FROM space.nodes LIMIT 1";
    rig.sql(&copy.replace("URL", &format!("https://{}", rig.origin.https)));
    assert_fails(second.nodes().drain("impostor").await, Unavailable, "certificate");
    rig.sql("DELETE FROM space.nodes WHERE id = 'x'");

    let cluster = rig.cluster();
    let complaint = |command: &mut Command| {
        let output = block_in_place(|| command.output()).unwrap();
        assert_eq!(output.status.code(), Some(125));
        String::from_utf8(output.stderr).unwrap()
    };
    let own = fs::read(cluster.home("key"))?;
    let mut stranger = cluster.serve("control", "other", &cluster.postgres.url());
    fs::write(cluster.home("key"), "another key, which is just as long as that")?;
    assert!(complaint(&mut stranger).contains("not the key of this database's cluster"));
    Ok(fs::write(cluster.home("key"), own)?)
}

pub(crate) async fn e2b_builds_from_files_that_a_control_plane_got(rig: Arc<Rig>) -> Result<()> {
    let url = rig.cluster().controls[0].url.clone();
    let files = tempfile::tempdir()?;
    let curl = |method: &str, path: &str, body: &str| {
        let mut curl = Command::new("curl");
        curl.args([
            "-fsS",
            "--noproxy",
            "*",
            "--oauth2-bearer",
            &rig.key,
            "-X",
            method,
            "--data-binary",
            body,
        ]);
        let output =
            block_in_place(|| curl.arg(format!("{url}{path}")).current_dir(&files).output())
                .unwrap();
        assert!(output.status.success(), "{path}: {output:?}");
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap_or_default()
    };
    fs::write(files.path().join("note"), "copied")?;
    assert!(
        Command::new("tar")
            .args(["-cf", "files.tar", "note"])
            .current_dir(&files)
            .status()?
            .success()
    );
    let build = curl("POST", "/v3/templates", r#"{"name": "copier"}"#)["buildID"]
        .as_str()
        .unwrap()
        .to_owned();
    curl("PUT", &format!("/uploads/{build}/abc"), "@files.tar");
    let recipe = r#"{"fromTemplate": "debian", "steps": [{"type": "COPY", "args": ["note", "/note"], "filesHash": "abc"}]}"#;
    curl("POST", &format!("/v2/templates/copier/builds/{build}"), recipe);
    let status = || curl("GET", &format!("/templates/copier/builds/{build}/status"), "");
    until(async || status()["status"] != "building").await;
    assert_eq!(status()["status"], "ready", "{}", status());
    let made = curl("POST", "/v2/sandboxes", r#"{"templateID": "copier"}"#);
    let sandbox = rig.clients[1].sandboxes().get(made["sandboxID"].as_str().unwrap()).await?;
    assert_eq!(sh(&sandbox, "cat /note").await?, "copied");
    assert_fails(sandbox.export("/tmp/archive").await, Unsupported, "push it");
    Ok(())
}

pub(crate) async fn a_team_works_across_nodes(rig: Arc<Rig>) -> Result<()> {
    let [first, second] = &rig.clients;
    let mut events = second.events().await?;
    first.workspaces().create("team").await?;
    let team =
        try_join_all(["a", "b", "c"].map(|name| rig.create(name).workspace("team").into_future()))
            .await?;
    rig.spread(&team).await?;
    assert_fails(second.sandboxes().create("debian").name("a").await, AlreadyExists, "named a");
    assert_fails(second.workspaces().remove("team").await, Conflict, "has a checkout");

    let work = async |sandbox: &Sandbox| {
        for round in 0..2 {
            sh(sandbox, &format!("touch {}{round}", sandbox.name().unwrap())).await?;
            assert!(matches!(sandbox.submit("Work").await?, Submission::Landed { .. }));
        }
        Ok::<_, space_sandbox::Error>(())
    };
    try_join_all(Vec::from_iter(team.iter().map(work))).await?;
    let mut submitters = BTreeSet::new();
    while submitters.len() < 3 {
        let event = events.next().await.unwrap()?;
        submitters
            .extend(matches!(event.kind, EventKind::Submitted { .. }).then_some(event.sandbox));
    }
    let refusal = sh(&team[1], "! git push origin HEAD:refs/heads/main/x 2>&1").await?;
    assert!(refusal.contains("cannot be made beside"), "{refusal}");
    // A node's repository is only a cache.
    let node = node_of(&team[0]).await?;
    rig.with(&node, Member::crash);
    fs::remove_dir_all(rig.cluster().home(&node).join("mirrors"))?;
    rig.restart(&node);
    let _ = team[0].sync().await?;
    assert_eq!(sh(&team[0], "echo *").await?, "a0 a1 b0 b1 c0 c1");

    sh(
        &team[0],
        "curl -fsS -X PUT -d 'Indexes come first.' http://space.internal/notes/team/advice",
    )
    .await?;
    assert!(
        sh(&team[1], "curl -fsS 'http://space.internal/notes?q=index'")
            .await?
            .contains("come first")
    );

    // It is asked on one node, answered through any control plane, and logged for good.
    team[1].set_policy(Policy::new().ask(Rule::host(API).secret("TOKEN"))).await?;
    let answer = async {
        until(async || !second.approvals().list().await.unwrap().is_empty()).await;
        second.approvals().answer(first.approvals().list().await?[0].id, Answer::Always).await
    };
    tokio::try_join!(sh(&team[1], CALL), answer)?;
    team[1].relocate().await?;
    sh(&team[1], CALL).await?;
    let approved = async || {
        let log = rig.twin(&team[1]).await.unwrap().audit().await.unwrap();
        log.iter().filter(|it| it.outcome == Outcome::Approved && it.secrets == ["TOKEN"]).count()
    };
    until(async || approved().await == 2).await;

    // What is revoked is refused at once, wherever a sandbox or its fork has gone.
    first.agents().set("helper", Permissions::all()).await?;
    team[2].delegate("helper", "fork").await?;
    let fork = first.sandboxes().get("fork").await?;
    let grant = team[0].hand_off("helper").await?;
    rig.spread(&[team[2].clone(), fork.clone()]).await?;
    tokio::try_join!(sh(&fork, CALL), sh(&team[0], CALL))?;
    rig.twin(&team[2]).await?.secret("TOKEN").revoke().await?;
    second.agents().revoke(grant.id).await?;
    for sandbox in [&fork, &team[0]] {
        assert_eq!(sandbox.shell(CALL).status().await?.code(), Some(22));
    }
    let held = second.agent("helper")?.sandboxes().list().await?;
    assert_eq!(Vec::from_iter(held.iter().map(|it| it.id)), [fork.id()]);
    let stored = rig.sql("SELECT body, encode(decode(body::json #>> '{abroad,secrets}', 'base64'), 'escape') FROM space.sandboxes");
    assert!(stored.contains("\"secrets\":\"") && !stored.contains(TOKEN));
    rig.empty().await?;
    second.workspaces().remove("team").await
}

pub(crate) async fn a_full_node_gives_way_and_pools_are_shared(rig: Arc<Rig>) -> Result<()> {
    let [first, second] = &rig.clients;
    let pool = first.pools().set("debian", 3).await?;
    assert_eq!((pool.ready, pool.target), (3, 3));
    assert!(rig.cluster().nodes.iter().all(|node| node.children().len() == 1));
    let original = rig.create("original").await?;
    assert_eq!(second.pools().list().await?[0].hits, 1);
    second.pools().remove("debian").await?;
    start_counter(&original).await?;
    let before = count(&original).await?;
    let home = node_of(&original).await?;

    // Its node has room for two of these.
    let mut nodes = Vec::new();
    for fork in original.fork().name("fork").many(4).await? {
        let fork = fork?;
        assert_counts_on(&fork, before).await.and(sh(&fork, CALL).await)?;
        nodes.push(node_of(&fork).await?);
    }
    assert_eq!(nodes.iter().filter(|node| **node == home).count(), 2, "{nodes:?}");

    original.suspend().await?;
    let near = nodes.iter().position(|node| *node == home).unwrap() + 1;
    let last = first.sandboxes().get(format!("fork-{near}")).await?.fork().name("last").await?;
    assert_eq!(node_of(&last).await?, home);
    assert_counts_on(&original, before).await?;
    assert_ne!(node_of(&original).await?, home);

    first.set_quota(Quota::default().sandboxes(6)).await?;
    assert_fails(second.sandboxes().create("debian").await, QuotaExceeded, "7 would be over");
    first.set_quota(Quota::default()).await?;
    assert_fails(
        second.sandboxes().create("debian").memory(Size::gib(1)).await,
        HostFull,
        "no node has room",
    );
    Ok(())
}

pub(crate) async fn another_cluster_starts_from_a_checkpoint_that_is_then_collected(
    rig: Arc<Rig>,
) -> Result<()> {
    let sandbox = rig.create("traveller").await?;
    start_counter(&sandbox).await?;
    let before = count(&sandbox).await?;
    let checkpoint = sandbox.checkpoint().await?;
    assert!(!checkpoint.is_uploaded());
    rig.uploaded(&checkpoint).await;

    let (members, key) = block_in_place(|| {
        let cluster = rig.cluster();
        let database = cluster.postgres.database("abroad").unwrap();
        let members = ["control", "node"].map(|role| {
            cluster.member(role, role, &database, &[&crate::backend_option()]).unwrap()
        });
        let key = cluster.admin_key(&members[0]).unwrap();
        (members, key)
    });
    let abroad = Runtime::connect(&members[0].url).key(key).await?;
    let stranger = abroad.namespace("other")?.sandboxes().create(&checkpoint).await;
    assert_fails(stranger, NotFound, "no checkpoint");
    let copy = abroad.sandboxes().create(&checkpoint).name("copy").await?;
    assert_counts_on(&copy, before).await?;
    copy.suspend().await?;
    abroad.nodes().drain("node").await?;

    let left = "SELECT (SELECT count(*) FROM space.parcels WHERE name LIKE 'cp-%'),
        (SELECT count(*) FROM space.objects WHERE users = 0)";
    assert!(!rig.sql(left).starts_with("0|"));
    rig.empty().await?;
    until(async || rig.sql(left) == "0|0").await;
    assert_fails(abroad.sandboxes().create(&checkpoint).name("late").await, Unavailable, "no node");
    abroad.nodes().admit("node").await?;
    until(async || copy.resume().await.is_ok()).await;
    assert_fails(abroad.sandboxes().create(&checkpoint).await, NotFound, "no checkpoint");
    // The collector has left what the other cluster has, and the template.
    assert_counts_on(&copy, before).await?;
    sh(&rig.create("later").await?, "true").await.map(drop)
}

pub(crate) async fn a_move_sends_the_state_ahead(rig: Arc<Rig>) -> Result<()> {
    const HELD: u64 = 48 << 20;
    const SUMS: &str = "md5sum /dev/shm/held /root/held";
    let sandbox = rig.create("loaded").await?;
    sh(&sandbox, &format!("head -c {HELD} /dev/urandom > /dev/shm/held")).await?;
    let before = sh(&sandbox, &format!("tail -c +2 /dev/shm/held > /root/held; {SUMS}")).await?;
    sandbox.relocate().await?;
    let uncached = format!("sync; echo 3 > /proc/sys/vm/drop_caches; {SUMS}");
    assert_eq!(sh(&sandbox, &uncached).await?, before);

    let log = rig.with(&node_of(&sandbox).await?, |node| node.service.log());
    let id = sandbox.id().to_string();
    let downloads = log.lines().filter(|line| line.contains("downloaded") && line.contains(&id));
    let size = |line: &str| line.rsplit('=').next().unwrap().parse::<u64>().unwrap();
    let sizes = Vec::from_iter(downloads.map(size));
    // Only the last is downloaded while the sandbox stands still.
    assert!(
        matches!(sizes[..], [first, .., last] if first > 2 * HELD && last < HELD / 2),
        "{sizes:?}"
    );
    Ok(())
}
