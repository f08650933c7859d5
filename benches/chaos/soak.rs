//! Takes sandboxes through random lives in one runtime, which must then hold no more than before.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};
use space_origin::Origin;
use space_sandbox::{
    Network, Policy, Rule, Runtime, Sandbox, SecretSource, Size, Stdio,
    backend::{Shelf, Storage},
};

use crate::{Plan, eventually, footprint};

const TEMPLATE: &str = "small";
const HOST: &str = "api.example.test";
/// Enough for every cache and table to have been used.
const WARM_UP: u64 = 100;
const AT_ONCE: usize = 2;

/// Each thing that is counted, and how far it may grow. SQLite's log has up to 4 MiB and its cache 2,
/// which fills with the masks that stay for an hour after their line.
const ALLOWED: [(&str, u64); 9] = [
    ("descriptors", 0),
    ("threads", 0),
    ("child processes", 0),
    ("volumes", 0),
    ("heap, KiB", 1024),
    ("SQLite's heap, KiB", 2 << 10),
    ("resident, KiB", 4 << 10),
    ("storage, KiB", 4 << 10),
    ("rest of the home, KiB", 4 << 10),
];

async fn count(home: &Path, storage: &dyn Storage) -> Result<[u64; 9]> {
    footprint::trim()?;
    // These come first, as looking at the storage starts threads.
    let descriptors = footprint::descriptors()?;
    let threads = footprint::status("Threads")?;
    let mut volumes = 0;
    for shelf in Shelf::ALL {
        volumes += storage.list(*shelf).await?.len() as u64;
    }
    ensure!(volumes > 0, "the template is not counted");
    let children = footprint::children()?;
    let sqlite = footprint::sqlite_heap();
    let heap = footprint::heap() - sqlite;
    let resident = footprint::status("RssAnon")?;
    let stored = storage.used().await?.as_bytes() >> 10;
    let rest = size(home)? >> 10;
    Ok([descriptors, threads, children, volumes, heap, sqlite, resident, stored, rest])
}

/// The disk that a directory takes, apart from the storage, and from the audit logs, which stay 30 days.
fn size(path: &Path) -> Result<u64> {
    let mut total = path.symlink_metadata()?.blocks() * 512;
    for entry in fs::read_dir(path).into_iter().flatten() {
        let path = entry?.path();
        let is_apart = path.file_stem().is_some_and(|stem| stem == "storage" || stem == "audit");
        total += if is_apart { 0 } else { size(&path)? };
    }
    Ok(total)
}

/// Checks that it has what was last written.
async fn check(sandbox: &Sandbox, mark: &str) -> Result<()> {
    let found = sandbox.command("cat").arg("/mark").output().await?;
    ensure!(found.stdout == mark.as_bytes(), "{found:?} is not {mark}");
    Ok(())
}

/// One sandbox from its creation to its end. Returns what was done to it.
async fn live(runtime: &Runtime, number: u64, seed: u64) -> Result<Vec<&'static str>> {
    let mut random = Rng::with_seed(seed << 32 | number);
    let mark = number.to_string();
    let policy = Policy::new().allow(Rule::host(HOST).secret("TOKEN").plain_http());
    let create = runtime.sandboxes().create(TEMPLATE).policy(policy);
    let is_durable = random.bool();
    let sandbox = if is_durable { create.name(format!("life-{number}")) } else { create }.await?;
    sandbox.fs().write("/mark", &mark).await?;
    let mut done = Vec::new();
    for _ in 0..random.usize(1..=2) {
        done.push(match random.u8(..47) {
            0 => sandbox.stop().await.map(|()| "stop")?,
            1..8 => sandbox.suspend().await.map(|()| "suspend")?,
            8..15 => sandbox.pause().await.map(|()| "pause")?,
            15..22 => check(&sandbox.fork().await?, &mark).await.map(|()| "fork")?,
            22..29 => {
                let before = sandbox.checkpoint().await?;
                sandbox.fs().remove("/mark").await?;
                sandbox.rewind(&before).await?;
                runtime.checkpoints().remove(before.id()).await.map(|()| "rewind")?
            }
            29..35 => {
                let mut endless = sandbox.command("yes");
                endless
                    .stdout(Stdio::piped())
                    .kill_on_drop(true)
                    .spawn()
                    .await
                    .map(|_| "abandon")?
            }
            35..42 => {
                let get = r#"wget -qO- --header "Authorization: Bearer $TOKEN""#;
                let line = format!("{get} http://{HOST}/private/sink && ! {get} http://other.test");
                let output = sandbox.shell(line).output().await?;
                ensure!(output.status.success(), "{output:?}");
                "request"
            }
            _ => {
                let forward = sandbox.forward(([127, 0, 0, 1], 0), 80).await?;
                tokio::net::TcpStream::connect(forward.local_addr()).await.map(|_| "forward")?
            }
        });
        check(&sandbox, &mark).await?;
    }
    // An ephemeral one may just be dropped.
    if is_durable || random.bool() {
        sandbox.remove().await?;
    }
    Ok(done)
}

pub(crate) async fn run(home: &Path, plan: &Plan, lives: u64) -> Result<()> {
    footprint::keep_no_spare();
    let storage = space_store::open(home)?;
    let origin = Origin::start("sk-soak").await?;
    let network = Network::new().route(format!("{HOST}:80"), origin.http);
    let network = network.secret("TOKEN", SecretSource::command(["echo", "sk-soak"]));
    let builder = Runtime::builder().home(home).network(network);
    let runtime = builder.backend(plan.backend).storage(storage.clone()).open().await?;
    println!("seed {}, on {} and {}", plan.seed, runtime.isolation(), runtime.storage().name);
    let build = runtime.templates().build(TEMPLATE).image(format!("tar:{}", plan.root));
    build.memory(Size::mib(128)).await?;
    let pass = async |numbers: std::ops::Range<u64>| {
        runtime.pools().set(TEMPLATE, 1).await?;
        ensure!(footprint::children()? > 0, "the VMM of the pool is not counted");
        let one = async |n| live(&runtime, n, plan.seed).await.with_context(|| format!("life {n}"));
        let done: Vec<_> =
            stream::iter(numbers).map(one).buffer_unordered(AT_ONCE).try_concat().await?;
        runtime.pools().remove(TEMPLATE).await?;
        eventually(async || {
            ensure!(runtime.sandboxes().list().await?.is_empty(), "sandboxes are left");
            Ok(())
        })
        .await?;
        anyhow::Ok(done)
    };
    // Tokio ends a thread that has been idle for ten seconds, and Btrfs frees space within thirty.
    let at_rest = async || {
        tokio::time::sleep(Duration::from_secs(45)).await;
        // Work in the background has a thread now and then, so the least of several counts is taken.
        let mut least = count(home, &*storage).await?;
        for _ in 0..3 {
            tokio::time::sleep(Duration::from_secs(11)).await;
            least
                .iter_mut()
                .zip(count(home, &*storage).await?)
                .for_each(|(it, now)| *it = now.min(*it));
        }
        anyhow::Ok(least)
    };
    pass(0..WARM_UP).await?;
    let before = at_rest().await?;
    let began = Instant::now();
    let mut tally = BTreeMap::new();
    for step in pass(WARM_UP..WARM_UP + lives).await? {
        *tally.entry(step).or_insert(0) += 1;
    }
    println!("{lives} lives took {:.0?}: {tally:?}", began.elapsed());
    let rows = Vec::from_iter(ALLOWED.into_iter().zip(before.into_iter().zip(at_rest().await?)));
    for ((name, _), (before, after)) in &rows {
        println!("{name:24}{before:8} -> {after}");
    }
    runtime.close().await?;
    for ((name, allowed), (before, after)) in rows {
        ensure!(after <= before + allowed, "this has grown: {name}");
    }
    Ok(())
}
