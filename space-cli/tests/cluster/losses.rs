//! Members that are drained, killed or frozen.

use std::{
    fs,
    io::Read,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rustix::process::Signal;
use space_sandbox::{Answer, ErrorKind::*, Policy, Result, Rule, Runtime, Sandbox, State};

use crate::*;

/// Waits until it runs on another node, without a call that would wake it.
async fn moved(sandbox: &Sandbox, from: &str) {
    let is_elsewhere =
        |it: space_sandbox::SandboxInfo| it.state == State::Running && it.node.unwrap() != from;
    until(async || sandbox.inspect().await.is_ok_and(is_elsewhere)).await
}

pub(crate) async fn a_drained_nodes_processes_go_on_elsewhere(rig: Arc<Rig>) -> Result<()> {
    let [first, second] = &rig.clients;
    let sandbox = rig.create("counter").await?;
    start_counter(&sandbox).await?;
    let before = count(&sandbox).await?;
    let node = node_of(&sandbox).await?;
    let ephemeral = sandbox.fork().await?;
    let resting = sandbox.fork().name("resting").await?;
    resting.suspend().await?;
    let checkpoint = sandbox.checkpoint().await?;
    let mut stream = sandbox.shell("sleep 1000").spawn().await?;

    assert!(!rig.with(&node, |node| node.children()).is_empty());
    second.nodes().drain(&node).await?;
    assert_fails(stream.wait().await, Interrupted, "moved to another node");
    let drained = first.nodes().list().await?.into_iter().find(|it| it.name == node).unwrap();
    assert_eq!((drained.draining, drained.sandboxes, drained.local_checkpoints), (true, 0, 0));
    assert!(rig.with(&node, |node| node.children()).is_empty());
    assert!(first.checkpoints().get(checkpoint.id()).await?.is_uploaded());
    moved(&sandbox, &node).await;
    assert_eq!(
        (resting.state().await?, node_of(&resting).await?),
        (State::Suspended, String::new())
    );
    for sandbox in [&sandbox, &ephemeral, &resting] {
        assert_counts_on(sandbox, before).await.and(sh(sandbox, CALL).await)?;
        assert!(node_of(sandbox).await? != node && sandbox.inspect().await?.recovery.is_none());
    }
    sandbox.rewind(&checkpoint).await?;
    assert_counts_on(&sandbox, before).await?;
    // Its new node knows who holds it.
    drop(ephemeral);
    until(async || second.sandboxes().list().await.unwrap().len() == 2).await;
    second.nodes().admit(&node).await
}

pub(crate) async fn a_control_plane_is_killed_in_a_request(rig: Arc<Rig>) -> Result<()> {
    let [first, second] = &rig.clients;
    // Its start waits for an approval, so the request is known to be under way.
    first
        .templates()
        .build("asking")
        .image("debian")
        .after_restore(format!("curl -fs https://{API}/echo"))
        .await?;
    let create = |client: &Runtime| {
        let create = client.sandboxes().create("asking").name("once").idempotency_key("key");
        create.policy(Policy::new().ask(API)).into_future()
    };
    let bystander = rig.create("bystander").await?;
    let ephemeral = first.sandboxes().create("debian").await?;
    let url = rig.cluster().controls[0].url.clone();
    let leaver = Runtime::connect(&url).key(&*rig.key).await?;
    let abandoned = leaver.sandboxes().create("debian").await?;
    start_counter(&bystander).await?;
    let before = count(&bystander).await?;
    let request = tokio::spawn(create(first));
    until(async || !second.approvals().list().await.unwrap().is_empty()).await;
    rig.with("control-1", Member::kill);
    assert_fails(request.await.unwrap(), Unavailable, "lost");
    let _ = leaver.close().await;
    rig.restart("control-1");

    let approve = async {
        second.approvals().answer(second.approvals().list().await?[0].id, Answer::Approve).await
    };
    let (again, ()) = tokio::try_join!(create(second), approve)?;
    assert_eq!((sh(&again, "echo 1").await?, rig.origin.seen().len()), ("1".into(), 1));
    assert_counts_on(&rig.twin(&bystander).await?, before).await?;
    // A client that comes back keeps its ephemeral sandboxes, and one that does not loses them.
    until(async || {
        second.sandboxes().list().await.unwrap().iter().all(|it| it.id != abandoned.id())
    })
    .await;
    assert!(rig.with("control-1", |it| it.service.stop(Signal::TERM)));
    rig.restart("control-1");
    let all = first.sandboxes().list().await?;
    assert_eq!(
        Vec::from_iter(all.iter().map(|it| it.id)),
        [bystander.id(), ephemeral.id(), again.id()]
    );
    assert_counts_on(&bystander, before).await
}

pub(crate) async fn a_node_that_restarts_adopts_its_vms_and_one_that_ends_drains(
    rig: Arc<Rig>,
) -> Result<()> {
    let sandbox = rig.create("counter").await?;
    start_counter(&sandbox).await?;
    let before = count(&sandbox).await?;
    let info = sandbox.inspect().await?;
    let node = info.node.unwrap();
    rig.with(&node, Member::crash);
    assert_fails(sandbox.pause().await, Unavailable, "no runtime answers");
    let alone = std::process::Command::new(SPACE)
        .args(["serve", "--home"])
        .arg(rig.cluster().home(&node))
        .output()?;
    assert!(String::from_utf8_lossy(&alone.stderr).contains("home of a node"), "{alone:?}");
    rig.restart(&node);
    assert_counts_on(&sandbox, before).await.and(sh(&sandbox, CALL).await)?;
    assert_eq!(sandbox.inspect().await?.vmm_pid, info.vmm_pid);

    sandbox.pause().await?;
    assert!(rig.with(&node, |node| node.service.stop(Signal::TERM)));
    assert_eq!(rig.clients[1].nodes().list().await?.len(), 2);
    until(async || sandbox.state().await.unwrap() == State::Paused).await;
    assert_counts_on(&sandbox, before).await?;
    assert!(sandbox.inspect().await?.recovery.is_none());
    rig.restart(&node);
    Ok(())
}

pub(crate) async fn a_killed_nodes_sandboxes_come_back(rig: Arc<Rig>) -> Result<()> {
    let saved = rig.create("saved").await?;
    start_counter(&saved).await?;
    let before = count(&saved).await?;
    let node = node_of(&saved).await?;
    let unsaved = rig.create("unsaved").await?;
    rig.put_on(&unsaved, &node).await?;
    // It has no checkpoint with memory that counts, and a later one of its disk.
    unsaved.stop().await.and(sh(&unsaved, "touch /kept").await)?;
    rig.uploaded(&unsaved.checkpoint().disk_only().await?).await;
    let ephemeral = saved.fork().await?;
    let uploaded = saved.checkpoint().await?;
    rig.uploaded(&uploaded).await;
    // With the bucket away, the next one stays local.
    rig.cluster().s3.service.signal(Signal::STOP);
    sh(&saved, "touch /later").await?;
    let local = saved.checkpoint().await?;
    rig.with(&node, Member::kill);
    rig.cluster().s3.service.signal(Signal::CONT);

    tokio::join!(moved(&saved, &node), moved(&unsaved, &node));
    let recovery = saved.inspect().await?.recovery.unwrap();
    assert_eq!((recovery.checkpoint, &*recovery.cause), (Some(uploaded.id()), "its node was lost"));
    assert_counts_on(&saved, before).await?;
    sh(&saved, "test ! -e /later").await?;
    sh(&unsaved, &format!("test -e /kept && {CALL}")).await?;
    assert_eq!(ephemeral.state().await?, State::Removed);
    assert_fails(saved.rewind(&local).await, Unavailable, "is not uploaded");

    // Its disk has survived, and so nothing that was acknowledged is lost.
    rig.restart(&node);
    rig.uploaded(&local).await;
    saved.rewind(&local).await?;
    sh(&saved, "test -e /later").await.map(drop)
}

pub(crate) async fn a_frozen_node_has_no_outside_effect(rig: Arc<Rig>) -> Result<()> {
    let client = &rig.clients[1];
    client.workspaces().create("fenced").await?;
    let policy = Policy::new()
        .allow(Rule::host(API).secret("TOKEN"))
        .allow(Rule::host("raw.example.test").ports(9000..=9000));
    let sandbox = rig.create("zombie").workspace("fenced").policy(policy).await?;
    let other = rig.create("other").await?;
    rig.spread(&[sandbox.clone(), other.clone()]).await?;
    rig.uploaded(&sandbox.checkpoint().await?).await;

    // Only this copy has these processes, as no checkpoint has them.
    let bytes = Arc::new(AtomicUsize::new(0));
    let raw = rig.raw.try_clone()?;
    let counted = bytes.clone();
    std::thread::spawn(move || {
        let bytes = std::io::BufReader::new(raw.accept().unwrap().0).bytes();
        bytes.map_while(Result::ok).for_each(|_| _ = counted.fetch_add(1, Relaxed))
    });
    for line in [
        format!("while :; do {CALL}; done"),
        "while echo; do sleep 0.1; done > /dev/tcp/raw.example.test/9000".into(),
        "while :; do curl -s -X PUT -d text http://space.internal/notes/zombie/key; done".into(),
        "while :; do echo >> file; git add file; git commit -qm Work; git push -q origin HEAD:main; done".into(),
    ] {
        sandbox.command("bash").args(["-c", &line]).detached(true).spawn().await?;
    }
    let requests = AtomicUsize::new(0);
    let effects = async || {
        requests.fetch_add(rig.origin.seen().len(), Relaxed);
        let stored = rig.sql(
            "SELECT (SELECT max(seq) - 1 FROM space.refs WHERE name = 'refs/heads/main'),
            (SELECT max(version) FROM space.notes WHERE notebook = 'zombie')",
        );
        let stored = stored.split('|').map(|it| it.parse().unwrap_or(0));
        Vec::from_iter(stored.chain([requests.load(Relaxed), bytes.load(Relaxed)]))
    };
    until(async || effects().await.iter().all(|count| *count > 1)).await;

    let info = sandbox.inspect().await?;
    let node = info.node.unwrap();
    let vmm = format!("/proc/{}", info.vmm_pid.unwrap());
    rig.with(&node, |node| node.service.signal(Signal::STOP));
    assert_fails(sandbox.checkpoint().await, Unavailable, "lost");
    moved(&sandbox, &node).await;
    let before = effects().await;
    let checkpoints = client.checkpoints().list().await?;
    assert!(!checkpoints.is_empty());

    // At first it cannot learn anything, and only its own clock holds it back.
    rig.cluster().postgres.service.kill();
    rig.with(&node, |node| node.service.signal(Signal::CONT));
    let log = rig.cluster().home(&node).join(format!("audit/default/{}.jsonl", sandbox.id()));
    until(async || fs::read_to_string(&log).unwrap().matches("lease of this node").count() > 3)
        .await;
    assert!(Path::new(&vmm).exists());
    tokio::task::block_in_place(|| rig.cluster().postgres.restart()).unwrap();
    until(async || !Path::new(&vmm).exists()).await;
    rig.with(&node, Member::wait).unwrap();

    assert_eq!((effects().await, client.checkpoints().list().await?), (before, checkpoints));
    until(async || sandbox.shell(CALL).status().await.is_ok_and(|it| it.success())).await;
    assert!(node_of(&sandbox).await? != node && other.inspect().await?.recovery.is_none());
    Ok(())
}
