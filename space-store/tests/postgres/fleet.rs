//! Leases, placement, names and quotas.

use std::time::{Duration, UNIX_EPOCH};

use futures::future::join_all;
use space_core::{
    CheckpointId, Document, ErrorKind::*, IsolationInfo, IsolationLevel, Name, Note, NoteStore,
    Resources, Result, SandboxId, Size, StateStore,
};
use space_store::{
    Postgres,
    fleet::{CheckpointRow, Heartbeat, Key, PlacementRound, SandboxFilter, SandboxRow, Writing},
};

use crate::{assert_fails, execute};

const HOUR: Duration = Duration::from_secs(3600);
const NO_QUOTA: [Option<u64>; 4] = [None; 4];

pub(crate) fn key() -> Key {
    Key::new(&[b'k'; 32]).unwrap()
}

fn beat() -> Heartbeat<'static> {
    Heartbeat { lease: HOUR, url: Some("https://127.0.0.1:1"), has: None }
}

/// A node that has room for so many sandboxes.
pub(crate) async fn node(url: &str, id: &str, room: u64) -> Result<Postgres> {
    let db = Postgres::connect(url).await?.as_node(id);
    db.found(&key()).await?;
    let memory = Size::bytes(room * Resources::default().memory().as_bytes());
    db.join(id, &IsolationInfo::new("qemu", "10", IsolationLevel::Emulated), &[], memory, HOUR)
        .await?;
    db.renew(beat()).await.map(|_| db)
}

/// One that runs.
pub(crate) fn sandbox(n: u8) -> SandboxRow {
    SandboxRow {
        id: SandboxId::from_bytes([n; 16]),
        generation: 1,
        body: Some("{}".into()),
        namespace: Name::default(),
        name: None,
        key: None,
        durable: true,
        state: "running".into(),
        has_vm: true,
        resources: Resources::default(),
        due: Some(UNIX_EPOCH),
        needs: None,
        mentions: Vec::new(),
    }
}

pub(crate) async fn add(db: &Postgres, row: &SandboxRow) -> Result<()> {
    db.put_sandbox(row, Writing::Own, NO_QUOTA).await.map(drop)
}

async fn lapse(url: &str, node: &str) {
    execute(url, &format!("UPDATE space.nodes SET expires = now() WHERE id = '{node}'")).await;
}

/// The node of each sandbox, in the order of their ids.
async fn places(db: &Postgres) -> Result<String> {
    let mut all = db.locate(&Name::default(), SandboxFilter::All, false).await?;
    all.sort_by_key(|it| it.id);
    Ok(Vec::from_iter(all.into_iter().map(|it| it.node.map_or("-".into(), |it| it.1))).join(" "))
}

pub(crate) async fn a_node_writes_only_its_own_and_only_under_its_lease(url: String) -> Result<()> {
    let one = node(&url, "one", 4).await?;
    let two = node(&url, "two", 4).await?;
    let write = async |db: &Postgres, generation| {
        db.put_sandbox(&SandboxRow { generation, ..sandbox(1) }, Writing::Change, NO_QUOTA).await
    };
    add(&one, &sandbox(1)).await?;
    write(&one, 3).await?;
    assert_fails(write(&one, 2).await, Unavailable, "no longer on this node");
    assert_fails(write(&two, 9).await, Unavailable, "no longer on this node");

    lapse(&url, "one").await;
    assert_fails(write(&one, 4).await, Unavailable, "lease");
    assert_fails(add(&one, &sandbox(2)).await, Unavailable, "lease");
    assert_fails(one.remove_sandbox(sandbox(1).id).await, Unavailable, "lease");
    assert_fails(
        StateStore::write(&one, Document::new("kind", "id", 1, "{}")).await,
        Unavailable,
        "lease",
    );
    assert_fails(
        NoteStore::write(&one, "a", Note::new("b", "c", "d"), None).await,
        Unavailable,
        "lease",
    );
    assert_fails(NoteStore::remove(&one, "a", "b", "c").await, Unavailable, "lease");
    // Until it is declared lost, it can take its lease up again.
    assert_eq!(one.renew(beat()).await?, Some(false));
    write(&one, 4).await?;

    let earlier = two.now().await?;
    lapse(&url, "one").await;
    assert!(two.expire(earlier).await?.is_empty());
    assert_eq!(
        (two.expire(two.now().await?).await?, one.renew(beat()).await?),
        (vec!["one".into()], None)
    );
    // It joins anew and is given the same sandbox. What it sent before is still out of date.
    let one = node(&url, "one", 4).await?;
    one.place(sandbox(1).id, &["two".into()], false).await?;
    assert_fails(write(&one, 5).await, Unavailable, "no longer on this node");
    one.release(sandbox(1).id, 5, None).await?;
    write(&one, one.records(false).await?[0].generation + 1).await?;
    let other = Key::new(&[b'x'; 32])?;
    assert_fails(one.found(&other).await, PermissionDenied, "not the key");
    Ok(())
}

pub(crate) async fn a_lost_nodes_sandboxes_go_where_there_is_room(url: String) -> Result<()> {
    let one = node(&url, "one", 8).await?;
    let two = node(&url, "two", 1).await?;
    let at_rest = SandboxRow { has_vm: false, due: None, ..sandbox(3) };
    let ephemeral = SandboxRow { durable: false, ..sandbox(4) };
    let unborn = SandboxRow { body: None, ..sandbox(5) };
    for row in [sandbox(1), sandbox(2), at_rest, ephemeral, unborn] {
        add(&one, &row).await?;
    }
    assert_eq!(
        (two.expire(two.now().await?).await?.len(), two.reconcile().await?),
        (0, PlacementRound::default())
    );
    lapse(&url, "one").await;
    two.expire(two.now().await?).await?;
    assert_eq!(places(&two).await?, "- - -");
    assert_eq!(
        (two.reconcile().await?, two.news().await?.1),
        (PlacementRound { placed: 1, waiting: 1 }, true)
    );
    two.arrived(&[two.records(false).await?.remove(0).id]).await?;
    assert_eq!((two.reconcile().await?, two.news().await?.1), (PlacementRound::default(), false));

    node(&url, "three", 8).await?;
    execute(&url, "UPDATE space.sandboxes SET due = now() WHERE due IS NOT NULL").await;
    assert_eq!(two.reconcile().await?, PlacementRound { placed: 1, waiting: 0 });
    assert!(["two three -", "three two -"].contains(&&*places(&two).await?));
    Ok(())
}

pub(crate) async fn names_and_quotas_hold_across_nodes(url: String) -> Result<()> {
    let nodes = [node(&url, "one", 8).await?, node(&url, "two", 8).await?];
    let named = |n| SandboxRow { name: Some(Name::default()), ..sandbox(n) };
    add(&nodes[0], &named(100)).await?;
    assert_fails(add(&nodes[1], &named(101)).await, AlreadyExists, "a sandbox named default");

    let cpus = u64::from(Resources::default().cpus());
    let quota = [Some(9), None, Some(4 * cpus), None];
    let put = async |n: u8| {
        nodes[usize::from(n % 2)].put_sandbox(&sandbox(n), Writing::Own, quota).await.unwrap()
    };
    let refusals = Vec::from_iter(join_all((0..16).map(put)).await.into_iter().flatten());
    assert_eq!(refusals, vec![[0, 0, 5 * cpus, 0]; 13]);
    // What does not grow is not checked, and what is at rest makes room.
    let change = async |row| nodes[0].put_sandbox(&row, Writing::Change, [Some(0); 4]).await;
    assert_eq!(change(SandboxRow { generation: 2, has_vm: false, ..named(100) }).await?, None);
    assert!(change(SandboxRow { generation: 3, ..named(100) }).await?.is_some());
    assert_eq!(put(50).await, None);
    Ok(())
}

pub(crate) async fn every_member_sees_the_same_changes_in_order(url: String) -> Result<()> {
    let one = node(&url, "one", 1).await?;
    let two = node(&url, "two", 1).await?;
    let mut seen = 0;
    let mut known = std::collections::BTreeMap::new();
    let write = async |n: u64| {
        let document = |generation| Document::new("kind", n, generation, generation.to_string());
        StateStore::write(&one, document(1)).await.unwrap();
        StateStore::write(&one, document(2)).await.unwrap();
        if n.is_multiple_of(2) {
            StateStore::remove(&one, document(2)).await.unwrap();
        }
    };
    let mut writes = Box::pin(futures::future::maybe_done(join_all((0..40).map(write))));
    let mut is_done = false;
    while !is_done {
        is_done = futures::poll!(writes.as_mut()).is_ready();
        let (version, _) = two.news().await?;
        for (version, document) in two.changes(seen).await? {
            known.insert(document.id.clone(), document);
            seen = version;
        }
        seen = seen.max(version);
    }
    known.retain(|_, document| !document.body.is_empty());
    assert_eq!((known.len(), Vec::from_iter(known.into_values())), (20, two.list("kind").await?));
    Ok(())
}

pub(crate) async fn masks_stay_while_their_line_has_anything(url: String) -> Result<()> {
    let db = node(&url, "one", 8).await?;
    let lines = [1, 2, 3, 4, 5].map(|n| sandbox(n).id.to_string());
    for line in &lines {
        StateStore::write(&db, Document::new("masks", line, 1, "{}")).await?;
    }
    add(&db, &sandbox(1)).await?;
    add(&db, &SandboxRow { mentions: vec![format!("line {}", lines[1])], ..sandbox(9) }).await?;
    let descendant = format!(r#"{{"lineage":"{}"}}"#, lines[3]);
    for (id, sandbox, manifest) in [("a", &*lines[2], "{}"), ("b", "gone", &descendant)] {
        let row = CheckpointRow {
            id: id.into(),
            namespace: "default".into(),
            sandbox: sandbox.into(),
            node: "one".into(),
            volume: id.into(),
            image: "image".into(),
            is_asked: true,
            is_uploaded: false,
            is_removed: false,
            manifest: manifest.into(),
        };
        db.put_checkpoint(&row).await?;
    }
    db.sweep_masks().await?;
    let left = StateStore::list(&db, "masks").await?;
    assert_eq!(Vec::from_iter(left.into_iter().map(|it| it.id)), lines[..4]);
    Ok(())
}

pub(crate) async fn a_sandbox_goes_to_the_node_that_was_sent_its_state(url: String) -> Result<()> {
    let one = node(&url, "one", 8).await?;
    let id = sandbox(1).id;
    add(&one, &sandbox(1)).await?;
    assert_eq!(one.destination(id).await?, None);
    let two = node(&url, "two", 4).await?;
    assert_eq!(one.destination(id).await?.as_deref(), Some("two"));

    let [first, second] = [1, 2].map(|n| CheckpointId::from_bytes([n; 16]));
    one.ask_to_prefetch("two", id, first).await?;
    assert_eq!(one.begin_prefetches().await?, []);
    assert_eq!(two.begin_prefetches().await?, [first]);
    assert_eq!(two.begin_prefetches().await?, []);
    // The late end of an earlier download does not pass for that of the next.
    one.ask_to_prefetch("two", id, second).await?;
    two.end_prefetch(first).await?;
    assert!(one.is_prefetching(second).await?);
    assert_eq!(two.begin_prefetches().await?, [second]);

    // Nobody waits for a node that is lost.
    lapse(&url, "two").await;
    one.expire(one.now().await?).await?;
    assert!(!one.is_prefetching(second).await?);

    node(&url, "two", 4).await?;
    node(&url, "emptier", 8).await?;
    one.release(id, 1, Some("two")).await?;
    one.place(id, &[], false).await?;
    assert_eq!(places(&one).await?, "two");
    Ok(())
}
