//! A home with ten thousand suspended sandboxes. One is real, and the rest are copies of its record,
//! each with an empty checkpoint of its own.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use serde_json::Value;
use space_sandbox::{
    CheckpointId, Runtime, RuntimeBuilder, SandboxId, State,
    backend::{Document, Shelf, Sqlite, StateStore, Volume},
};

use crate::{
    Bench, TRUE, result,
    table::{self, Row},
};

const COUNT: u32 = 10_000;
const IDLE: Duration = Duration::from_secs(20);

pub(crate) async fn run(bench: &Bench, image: &str) -> Result<()> {
    let home = tempfile::tempdir()?;
    let builder = Runtime::builder().home(home.path()).backend(bench.backend).setup().await?;
    seed(&builder, image).await?;

    let [mut open, mut look_up]: [Row; 2] = Default::default();
    for _ in 0..bench.samples.div_ceil(10) {
        let start = Instant::now();
        let runtime = builder.clone().open().await?;
        open.add(TRUE, start.elapsed());
        runtime.close().await?;
    }
    let runtime = builder.open().await?;
    for _ in 0..10 * bench.samples {
        let name = format!("agent-{}", fastrand::u32(..COUNT));
        let start = Instant::now();
        ensure!(runtime.sandboxes().get(name).await?.state().await? == State::Suspended);
        look_up.add(TRUE, start.elapsed());
    }
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let before = used()?;
    tokio::time::sleep(IDLE).await;
    let share = (used()? - before).div_duration_f64(IDLE);
    result(&runtime.sandboxes().get("agent-0").await?, TRUE, Instant::now()).await?;

    open.print("10,000 suspended: open the home");
    look_up.print("10,000 suspended: look one up");
    table::value("10,000 suspended: % of a core when idle", 100.0 * share);
    Ok(runtime.close().await?)
}

async fn seed(builder: &RuntimeBuilder, image: &str) -> Result<()> {
    let home = builder.home_path()?;
    let storage = space_store::open(&home)?;
    let runtime = builder.clone().storage(storage.clone()).open().await?;
    let sandbox = runtime.sandboxes().create(image).name("agent-0").await?;
    sandbox.suspend().await?;
    let checkpoint = sandbox.timeline().await?.pop().context("no checkpoint")?.id();
    runtime.close().await?;

    let state = Sqlite::open(&home.join("state.sqlite"))?;
    let record = state.list("sandbox").await?.pop().context("no record")?;
    let volume = storage.list(Shelf::Checkpoints).await?.pop().context("no volume")?;
    for number in 1..COUNT {
        let bytes = fastrand::u128(..).to_ne_bytes();
        let id = SandboxId::from_bytes(bytes).to_string();
        let rename = |text: &str| {
            let head = CheckpointId::from_bytes(bytes).to_string();
            text.replace(&record.id, &id).replace(&checkpoint.to_string(), &head)
        };
        let mut body: Value = serde_json::from_str(&rename(&record.body))?;
        body["name"] = format!("agent-{number}").into();
        // The runtime computes a checksum all the same, and compares it only if there is one.
        body.as_object_mut().context("no object")?.remove("checksum");
        state.write(Document::new(&record.kind, &id, 1, format!("{body:#}"))).await?;
        std::fs::create_dir(storage.path(&Volume::new(Shelf::Checkpoints, rename(volume.key()))?))?;
    }
    Ok(())
}
