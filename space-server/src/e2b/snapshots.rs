//! E2B's snapshots are the checkpoints that were asked for. A snapshot's name is its label.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use space_sandbox::{
    Checkpoint, CheckpointId, Error, ErrorKind, Reason, Result, Role, Runtime, TakeCheckpoint,
};

use super::{page, rest, sandboxes::done, tags};
use crate::{
    call::{Answer, Call},
    refusal::json,
    route::Route,
};

pub(super) fn routes() -> Vec<Route> {
    vec![
        rest("POST", "/sandboxes/{sandbox}/snapshots", Role::Agent, create),
        rest("GET", "/snapshots", Role::Viewer, list),
        rest("DELETE", "/templates/{template}", Role::Agent, remove),
    ]
}

fn describe(checkpoint: &Checkpoint) -> Value {
    json!({ "snapshotID": checkpoint.id(), "names": Vec::from_iter(checkpoint.label()) })
}

async fn all(runtime: &Runtime) -> Result<Vec<Checkpoint>> {
    let mut all = runtime.checkpoints().list().await?;
    all.retain(|checkpoint| checkpoint.reason() == Reason::Asked);
    Ok(all)
}

/// A snapshot has no other tag.
fn untagged(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}

/// The template that has this name, or else the id of the latest snapshot that has it.
pub(super) async fn source(runtime: &Runtime, name: &str) -> Result<String> {
    let name = untagged(name);
    if let Ok(id) = name.parse() {
        return runtime.checkpoints().get(id).await.map(|_| name.into());
    }
    let missing = match tags::find(runtime, name).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
            error
        }
        tagged => return tagged.map(|it| it.template.name().into()),
    };
    let snapshot = all(runtime).await?.into_iter().rfind(|it| it.label() == Some(name));
    snapshot.map(|it| it.id().to_string()).ok_or_else(|| {
        Error::new(
            ErrorKind::NotFound,
            format!("{}, and no snapshot has that name", missing.message()),
        )
        .with_remedy("build it with `space template build`, or with the SDK's `Template`")
    })
}

async fn create(call: Call) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Request {
        name: Option<String>,
        memory: Option<bool>,
    }
    let sandbox = call.sandbox().await?;
    let Request { name, memory } = call.json().await?;
    let take = name.into_iter().fold(sandbox.checkpoint(), TakeCheckpoint::label);
    let checkpoint = if memory == Some(false) { take.disk_only() } else { take }.await?;
    Ok(json(StatusCode::CREATED, describe(&checkpoint)))
}

async fn list(call: Call) -> Answer {
    let sandbox = call.query("sandboxID");
    let name = call.query("name");
    let matching = all(&call.runtime()).await?.into_iter().filter(|it| {
        sandbox.as_ref().is_none_or(|id| *id == it.sandbox().to_string())
            && name.as_deref().is_none_or(|name| it.label() == Some(untagged(name)))
    });
    page(&call, matching.map(|it| (it.created(), describe(&it))).collect(), false)
}

async fn remove(call: Call) -> Answer {
    let runtime = call.runtime();
    match tags::of(&runtime, call.part("template")).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        tags => {
            for tagged in tags? {
                runtime.templates().remove(tagged.template.name()).await?;
            }
            return done();
        }
    }
    let source = source(&runtime, call.part("template")).await?;
    match source.parse::<CheckpointId>() {
        Ok(id) => runtime.checkpoints().remove(id).await?,
        Err(_) => runtime.templates().remove(&source).await?,
    }
    done()
}
