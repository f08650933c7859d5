//! E2B's metrics and logs of a sandbox. The host keeps no series, so a metric is one sample, taken when it is asked for.

use std::time::{Duration, Instant, SystemTime};

use serde_json::{Map, Value, json};
use space_sandbox::{ErrorKind, Result, Role, Sandbox, State};

use super::{PAGE, date, number, rest};
use crate::{
    call::{Answer, Call, invalid, ok},
    route::Route,
};

/// How long the use of the processors is measured for.
const WINDOW: Duration = Duration::from_millis(200);
/// E2B takes a sample this often, so a range that ended as long ago still has the present one.
const INTERVAL: u64 = 5;
const MAX_LOG: usize = 1000;

pub(super) fn routes() -> Vec<Route> {
    let older = async |call| {
        let entries = log(&call).await?;
        let line = |it: &Value| json!({ "timestamp": it["timestamp"], "line": it["message"] });
        ok(json!({ "logs": Vec::from_iter(entries.iter().map(line)), "logEntries": entries }))
    };
    let newer = async |call| ok(json!({ "logs": log(&call).await? }));
    vec![
        rest("GET", "/sandboxes/{sandbox}/metrics", Role::Viewer, metrics),
        rest("GET", "/sandboxes/metrics", Role::Viewer, metrics_of_many),
        rest("GET", "/sandboxes/{sandbox}/logs", Role::Viewer, older),
        rest("GET", "/v2/sandboxes/{sandbox}/logs", Role::Viewer, newer),
    ]
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// One that is not running has none.
async fn sample(sandbox: &Sandbox) -> Result<Option<Value>> {
    let info = sandbox.inspect().await?;
    if info.state != State::Running {
        return Ok(None);
    }
    let time = SystemTime::now();
    let began = Instant::now();
    let before = sandbox.usage().await?;
    tokio::time::sleep(WINDOW).await;
    let usage = sandbox.usage().await?;
    let size = info.resources;
    let busy = usage.cpu.saturating_sub(before.cpu).div_duration_f64(began.elapsed() * size.cpus());
    Ok(Some(json!({
        "timestamp": date(time),
        "timestampUnix": since_epoch(time).as_secs(),
        "cpuCount": size.cpus(),
        "cpuUsedPct": busy.min(1.0) * 100.0,
        "memUsed": usage.memory.min(size.memory()).as_bytes(),
        "memTotal": size.memory().as_bytes(),
        "memCache": 0,
        "diskUsed": usage.disk.as_bytes(),
        "diskTotal": size.disk().as_bytes(),
    })))
}

async fn metrics(call: Call) -> Answer {
    let sandbox = call.sandbox().await?;
    let now = since_epoch(SystemTime::now()).as_secs();
    let has_begun = number(&call, "start")?.is_none_or(|start: u64| start <= now);
    let has_ended = number(&call, "end")?.is_some_and(|end: u64| end < now - INTERVAL);
    ok(Vec::from_iter(if has_begun && !has_ended { sample(&sandbox).await? } else { None }))
}

async fn metrics_of_many(call: Call) -> Answer {
    let ids = call.query("sandbox_ids").unwrap_or_default();
    let ids = Vec::from_iter(ids.split(',').filter(|id| !id.is_empty()));
    if ids.len() > PAGE {
        return Err(invalid(format!("`sandbox_ids` has at most {PAGE}")).into());
    }
    let sandboxes = call.runtime().sandboxes();
    let samples = ids.iter().map(async |id| sample(&sandboxes.get(id).await?).await);
    let samples = futures::future::join_all(Vec::from_iter(samples)).await;
    let mut found = Map::new();
    for (id, sample) in ids.into_iter().zip(samples) {
        match sample {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            sample => found.extend(sample?.map(|it| (id.into(), it))),
        }
    }
    ok(json!({ "sandboxes": found }))
}

/// Its creation, its last recovery, and the gateway's latest decisions.
async fn log(call: &Call) -> Result<Vec<Value>> {
    let sandbox = call.sandbox().await?;
    let info = sandbox.inspect().await?;
    let mut entries = vec![(info.created, "info", "The sandbox was created".to_owned())];
    entries.extend(info.recovery.map(|it| (it.time, "warn", it.to_string())));
    entries.extend(
        sandbox.audit().await?.into_iter().map(|it| {
            (it.time, "info", format!("{:?}: {}: {}", it.outcome, it.attempt, it.reason))
        }),
    );
    entries.sort_by_key(|(time, ..)| *time);

    let is_backward = call.query("direction").is_some_and(|it| it == "backward");
    if let Some(from) = number::<u128>(call, "cursor")?.or(number(call, "start")?) {
        let wanted = if is_backward { 0..=from } else { from..=u128::MAX };
        entries.retain(|(time, ..)| wanted.contains(&since_epoch(*time).as_millis()));
    }
    if is_backward {
        entries.reverse();
    }
    let text = call.query("search").unwrap_or_default();
    let least = call.query("level").unwrap_or_default();
    entries.retain(|(_, level, message)| {
        message.contains(&text) && least != "error" && (least != "warn" || *level == "warn")
    });
    entries.truncate(number(call, "limit")?.unwrap_or(MAX_LOG));
    let entry = |(time, level, message)| json!({ "timestamp": date(time), "level": level, "message": message, "fields": {} });
    Ok(entries.into_iter().map(entry).collect())
}
