//! A large fleet on real PostgreSQL. Its nodes are simulated: they run no VM, and send the statements
//! that a node sends.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use space_core::{IsolationInfo, Name, Resources, SandboxId, random};
use space_sandbox::{Bucket, Cluster, Runtime, Size};
use space_store::{
    Postgres,
    fleet::{Heartbeat, PlacementRequest, SandboxFilter, SandboxRow, Writing},
};
use tokio::task::{JoinSet, block_in_place};

use crate::{Bench, samples};

const NODES: usize = 200;
/// How many of the records are of running sandboxes. The others are suspended.
const RUNNING: usize = 40 * NODES;
const TENANTS: usize = 1000;
const LEASE: Duration = Duration::from_secs(3600);

/// Copies the record of the sandbox `model`.
const FILL: &str = "INSERT INTO space.sandboxes SELECT 'sb-' || md5(n::text), node, node, true, 1, 1, body,
        'tenant-' || n % TENANTS, 'agent-' || n, NULL, true,
        CASE WHEN node IS NULL THEN 'suspended' ELSE 'running' END, node IS NOT NULL, cpus, memory, disk,
        CASE WHEN node IS NULL THEN now() + interval '30 days' ELSE now() END, needs,
        mentions || ('cp-' || md5('head' || n))
    FROM (SELECT body, cpus, memory, disk, needs, mentions FROM space.sandboxes WHERE name = 'model') AS model,
        (SELECT n, CASE WHEN n < RUNNING THEN 'node-' || n % NODES END AS node FROM generate_series(RANGE) AS n) AS copy";

struct Fleet {
    server: space_testbed::Postgres,
    control: Postgres,
    /// The nodes share a few pools of connections, as they would behind a pooler.
    pools: Vec<Postgres>,
    nodes: JoinSet<Result<()>>,
    isolation: IsolationInfo,
    model: SandboxRow,
    /// The number of the next record that has not been placed yet.
    next: usize,
}

/// Each second it renews its lease and reads the news, and it takes in what it is given.
async fn node(db: Postgres, model: SandboxRow) -> Result<()> {
    let images = (0..50).map(|n| format!("images-v1-{n:064}"));
    let has =
        Vec::from_iter(images.chain(model.mentions.iter().filter(|_| fastrand::bool()).cloned()));
    db.renew(Heartbeat { lease: LEASE, url: Some("simulated"), has: Some(&has) }).await?;
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..1000))).await;
    loop {
        db.renew(Heartbeat { lease: LEASE, url: Some("simulated"), has: None }).await?;
        db.peers().await?;
        if db.news().await?.1 {
            for record in db.records(false).await? {
                let id = record.id.parse()?;
                let generation = record.generation + 1;
                db.arrived(&[record.id]).await?;
                db.put_sandbox(
                    &SandboxRow { id, generation, ..model.clone() },
                    Writing::Change,
                    [None; 4],
                )
                .await?;
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

impl Fleet {
    /// A real node makes and suspends one sandbox, whose record all the others are copies of.
    async fn start(bench: &Bench, image: &str) -> Result<Self> {
        let server = block_in_place(space_testbed::Postgres::start)?;
        let home = tempfile::tempdir()?;
        let bucket = tempfile::tempdir()?;
        let cluster = Cluster::new(
            server.url(),
            Bucket::new(bucket.path().to_string_lossy()),
            "k".repeat(32),
        );
        let real = Runtime::builder()
            .home(home.path())
            .backend(bench.backend)
            .node(cluster, "real")
            .open()
            .await?;
        let sandbox = real.sandboxes().create(image).name("model").await?;
        let isolation = real.isolation().clone();
        sandbox.suspend().await?;
        real.close().await?;
        let model = SandboxRow {
            id: sandbox.id(),
            generation: 0,
            body: Some(server.query("SELECT body FROM space.sandboxes")?),
            namespace: Name::default(),
            name: None,
            key: None,
            durable: true,
            state: "running".into(),
            has_vm: true,
            resources: Resources::default(),
            due: Some(UNIX_EPOCH),
            needs: Some(None),
            mentions: server
                .query("SELECT unnest(mentions) FROM space.sandboxes")?
                .lines()
                .map(String::from)
                .collect(),
        };
        let url = server.url();
        let mut pools =
            futures::future::try_join_all([(); 5].map(|()| Postgres::connect(&url))).await?;
        Ok(Self {
            server,
            control: pools.remove(0),
            pools,
            nodes: JoinSet::new(),
            isolation,
            model,
            next: RUNNING,
        })
    }

    fn node(&self, id: &str) -> Postgres {
        self.pools[fastrand::usize(..self.pools.len())].as_node(id)
    }

    async fn grow(&mut self, nodes: usize) -> Result<()> {
        for id in (self.nodes.len()..nodes).map(|n| format!("node-{n}")) {
            let db = self.node(&id);
            db.join(&id, &self.isolation, &[], Size::gib(256), LEASE).await?;
            self.nodes.spawn(node(db, self.model.clone()));
        }
        Ok(())
    }

    fn sql(&self, statement: &str) -> Result<String> {
        block_in_place(|| self.server.query(statement))
    }

    fn fill(&self, from: usize, to: usize) -> Result<()> {
        let words = [("TENANTS", TENANTS), ("RUNNING", RUNNING), ("NODES", NODES)];
        let fill = words
            .iter()
            .fold(FILL.to_owned(), |fill, (word, value)| fill.replace(word, &value.to_string()));
        self.sql(&fill.replace("RANGE", &format!("{from}, {}", to - 1)))?;
        ["VACUUM ANALYZE", "CHECKPOINT"].into_iter().try_for_each(|it| self.sql(it).map(drop))
    }

    /// From the request to the row that holds the sandbox's name on a node.
    async fn place_new(&self) -> Result<Duration> {
        let began = Instant::now();
        let model = &self.model;
        let wish = PlacementRequest {
            memory: model.resources.memory().as_bytes(),
            likes: model.mentions.clone(),
            ..PlacementRequest::default()
        };
        self.control.news().await?;
        let node = self.control.choose(&wish, None).await?;
        let row = SandboxRow { id: SandboxId::from_bytes(random()), body: None, ..model.clone() };
        self.node(&node.id).put_sandbox(&row, Writing::Own, [None; 4]).await?;
        Ok(began.elapsed())
    }

    /// From the name of a sandbox that has no node to the address of its node.
    async fn place_suspended(&self, n: usize) -> Result<Option<Duration>> {
        let (namespace, name): (Name, Name) =
            (format!("tenant-{}", n % TENANTS).parse()?, format!("agent-{n}").parse()?);
        let began = Instant::now();
        let db = &self.control;
        let locate = async || {
            db.locate(&namespace, SandboxFilter::Named(&name), false)
                .await?
                .pop()
                .context("no record")
        };
        db.news().await?;
        let before = locate().await?;
        db.place(before.id, &[], true).await?;
        ensure!(locate().await?.url.is_some(), "it was not placed");
        Ok(before.node.is_none().then(|| began.elapsed()))
    }

    /// One pass of a control plane, after so many sandboxes have come to need a node.
    async fn pass(&mut self, changes: usize) -> Result<Duration> {
        let first = self.next;
        let last = self.next + changes - 1;
        self.next += changes;
        let due = self.sql(&format!(
            "WITH due AS (UPDATE space.sandboxes SET due = now() WHERE node IS NULL
                AND id IN (SELECT 'sb-' || md5(n::text) FROM generate_series({first}, {last}) AS n) RETURNING 1)
            SELECT count(*) FROM due"
        ))?;
        let began = Instant::now();
        let lost = self.control.expire(self.control.now().await?).await?;
        let pass = self.control.reconcile().await?;
        ensure!(lost.is_empty() && pass.placed.to_string() == due, "{pass:?} for {due} changes");
        Ok(began.elapsed())
    }

    async fn measure(&mut self, records: usize, count: u32) -> Result<()> {
        let mut new = Vec::new();
        let mut suspended = Vec::new();
        let name = |what: &str| format!("{records}, {}: {what}", self.nodes.len());
        for _ in 0..10 * count {
            new.push(self.place_new().await?);
            suspended
                .extend(self.place_suspended(fastrand::usize(records * 3 / 4..records)).await?);
        }
        samples::row(&name("place a new one"), new);
        samples::row(&name("place a suspended one"), suspended);
        let name = name("a pass");
        for (changes, passes) in [(0, count), (10, count.div_ceil(5)), (100, count.div_ceil(20))] {
            let mut times = Vec::new();
            for _ in 0..passes {
                times.push(self.pass(changes).await?);
            }
            samples::row(&format!("{name}, {changes} changes"), times);
        }
        self.nodes.try_join_next().map_or(Ok(()), |ended| ended?)
    }
}

pub(crate) async fn run(bench: &Bench, image: &str) -> Result<()> {
    let mut fleet = Fleet::start(bench, image).await?;
    let mut records = 0;
    println!("Each row begins with the numbers of records and of nodes.\n");
    samples::heading();
    fleet.grow(NODES).await?;
    for total in [20_000, 1_000_000] {
        fleet.fill(std::mem::replace(&mut records, total), total)?;
        fleet.measure(total, bench.samples).await?;
    }
    fleet.grow(3 * NODES).await?;
    fleet.measure(records, bench.samples.div_ceil(4)).await?;
    let size = fleet.sql("SELECT pg_size_pretty(pg_total_relation_size('space.sandboxes'))")?;
    println!("\nThe records take {size}, on PostgreSQL {}.", fleet.sql("SHOW server_version")?);
    Ok(())
}
