//! The database and the bucket go away, and come back.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use futures::future::try_join_all;
use space_core::lock;
use space_sandbox::{Checkpoint, Error, ErrorKind, Result, Runtime, Sandbox, Submission};

use crate::*;

/// What one worker was told.
#[derive(Debug, Default)]
struct Ledger {
    notes: Vec<String>,
    files: Vec<String>,
    checkpoints: Vec<Checkpoint>,
    rounds: usize,
    failures: Vec<Error>,
}

async fn round(
    client: &Runtime,
    sandbox: &Sandbox,
    name: String,
    ledger: &Mutex<Ledger>,
) -> Result<()> {
    client.notes().put("load", &name, "text").await?;
    lock(ledger).notes.push(name.clone());
    sandbox.fs().write(format!("/workspace/{name}"), "").await?;
    let checkpoint = sandbox.checkpoint().await?;
    lock(ledger).checkpoints.push(checkpoint);
    assert!(!matches!(sandbox.submit("Work").await?, Submission::Rejected { .. }));
    lock(ledger).files.push(name);
    sandbox.fork().await?.remove().await
}

pub(crate) async fn the_database_and_the_bucket_are_restarted_under_load(
    rig: Arc<Rig>,
) -> Result<()> {
    let client = &rig.clients[1];
    client.workspaces().create("load").await?;
    let workers =
        try_join_all(["a", "b"].map(|name| rig.create(name).workspace("load").into_future()))
            .await?;
    rig.spread(&workers).await?;
    let mut before = Vec::new();
    for worker in &workers {
        start_counter(worker).await?;
        before.push((count(worker).await?, worker.inspect().await?.vmm_pid));
    }
    let ledgers = [(); 2].map(|()| Mutex::new(Ledger::default()));
    let is_over = AtomicBool::new(false);
    let work = async |n: usize| {
        for number in (0..).take_while(|_| !is_over.load(Relaxed)) {
            match round(client, &workers[n], format!("{n}-{number}"), &ledgers[n]).await {
                Ok(()) => lock(&ledgers[n]).rounds += 1,
                Err(error) => {
                    lock(&ledgers[n]).failures.push(error);
                    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
                }
            }
        }
    };
    let progress = async || {
        let before = ledgers.each_ref().map(|it| lock(it).rounds);
        until(async || ledgers.iter().zip(before).all(|(it, before)| lock(it).rounds > before))
            .await
    };
    let told = async |words: &str| {
        let has =
            |it: &Mutex<Ledger>| lock(it).failures.iter().any(|it| it.message().contains(words));
        until(async || ledgers.iter().all(has)).await
    };
    let disturb = async {
        progress().await;
        // It stays away until every lease has run out.
        rig.cluster().postgres.service.kill();
        told("the database cannot be reached").await;
        until(async || !rig.cluster().nodes.iter().any(Member::is_ready)).await;
        // The command line gives that cause, and does not take the member for one that has ended.
        let home = rig.cluster().home("control-1");
        let mut list = std::process::Command::new(SPACE);
        let listed = block_in_place(|| list.arg("--home").arg(home).arg("ls").output()).unwrap();
        let said = String::from_utf8(listed.stderr).unwrap();
        assert!(said.contains("the database cannot be reached"), "{said}");
        block_in_place(|| rig.cluster().postgres.restart()).unwrap();
        progress().await;

        rig.cluster().s3.service.kill();
        told("the bucket failed").await;
        assert_fails(workers[0].relocate().await, ErrorKind::Unavailable, "the bucket failed");
        block_in_place(|| rig.cluster().s3.restart()).unwrap();
        progress().await;
        is_over.store(true, Relaxed);
    };
    tokio::join!(work(0), work(1), disturb);

    let witness = rig.create("witness").workspace("load").await?;
    let landed = sh(&witness, "ls").await?;
    for ((ledger, worker), (counted, vmm)) in
        ledgers.map(|it| it.into_inner().unwrap()).iter().zip(&workers).zip(before)
    {
        let Ledger { notes, files, checkpoints, failures, .. } = ledger;
        println!(
            "{} submissions, {} checkpoints, {} failures",
            files.len(),
            checkpoints.len(),
            failures.len()
        );
        let odd = Vec::from_iter(failures.iter().filter(|it| it.kind() != ErrorKind::Unavailable));
        assert!(odd.is_empty(), "{odd:?}");
        assert!(
            files.iter().all(|file| landed.lines().any(|it| it == file)),
            "{files:?}: {landed}"
        );
        for note in notes {
            client.notes().get("load", note).await?;
        }
        for checkpoint in checkpoints {
            rig.uploaded(checkpoint).await;
        }
        assert_counts_on(worker, counted).await.and(sh(worker, CALL).await)?;
        assert_eq!(worker.inspect().await?.vmm_pid, vmm);
        // What was uploaded around the bucket's end is whole, on another node too.
        worker.relocate().await?;
        for checkpoint in checkpoints {
            worker.rewind(checkpoint).discard().await?;
        }
    }
    Ok(())
}

pub(crate) async fn a_member_does_not_start_with_a_bucket_that_is_wrong(
    rig: Arc<Rig>,
) -> Result<()> {
    for role in ["control", "node"] {
        let cluster = rig.cluster();
        let mut serve = cluster.serve(role, &format!("reading-{role}"), &cluster.postgres.url());
        serve
            .arg("--listen=127.0.0.1:0")
            .env("AWS_ACCESS_KEY_ID", space_testbed::S3::READ_ONLY_KEY);
        let said = String::from_utf8(block_in_place(|| serve.output())?.stderr).unwrap();
        assert!(said.contains("the bucket s3://space/cluster: cannot write an object"), "{said}");
    }
    let elsewhere = tempfile::tempdir()?;
    let database = rig.cluster().postgres.url();
    let bucket = space_sandbox::Bucket::new(elsewhere.path().to_string_lossy());
    let key = std::fs::read_to_string(rig.cluster().home("key"))?;
    let stray = Runtime::builder().home(elsewhere.path().join("home"));
    let stray = stray.control(space_sandbox::Cluster::new(database, bucket, key)).open().await;
    assert_fails(stray, ErrorKind::InvalidInput, "not the one that the other members use");
    Ok(())
}

pub(crate) async fn a_node_gets_back_to_its_vms_while_the_bucket_is_away(
    rig: Arc<Rig>,
) -> Result<()> {
    let sandbox = rig.create("held").await?;
    let before = sandbox.inspect().await?;
    rig.cluster().s3.service.kill();
    let name = before.node.unwrap();
    rig.with(&name, Member::crash);
    rig.restart(&name);
    block_in_place(|| rig.cluster().s3.restart()).unwrap();
    until(async || sandbox.command("true").status().await.is_ok()).await;
    assert_eq!(sandbox.inspect().await?.vmm_pid, before.vmm_pid);
    Ok(())
}
