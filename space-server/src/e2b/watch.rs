//! Watches on directories: as a stream, or for the synchronous Python SDK as something to poll.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use space_core::{lock, random};
use space_sandbox::{
    Change, ChangeCause, ChangeKind, Digest, Error, ErrorKind, FileKind, Result, State, Watcher,
};

use super::{
    files::{Request, Tree},
    guest, rpc,
};
use crate::{
    call::{Answer, Call, invalid, ok},
    refusal::{ErrorFormat, Refusal},
    route::{Route, with_state},
};

const MAX_WATCHERS: usize = 128;
/// A watcher that nobody has polled for this long goes when another is made.
const WATCHER_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) fn routes() -> Vec<Route> {
    let watchers = Watchers::default();
    vec![
        rpc::route("/filesystem.Filesystem/WatchDir", ErrorFormat::Streaming, follow).endless(),
        rpc::route(
            "/filesystem.Filesystem/CreateWatcher",
            ErrorFormat::Unary,
            with_state(&watchers, create),
        ),
        rpc::route(
            "/filesystem.Filesystem/GetWatcherEvents",
            ErrorFormat::Unary,
            with_state(&watchers, poll),
        ),
        rpc::route(
            "/filesystem.Filesystem/RemoveWatcher",
            ErrorFormat::Unary,
            with_state(&watchers, remove),
        ),
    ]
}

/// By sandbox and id.
#[derive(Clone, Default)]
struct Watchers(Arc<Mutex<HashMap<(String, String), Polled>>>);

#[derive(Clone)]
struct Polled {
    /// The guest keeps the changes until they are asked for.
    watcher: Arc<tokio::sync::Mutex<Watcher>>,
    directory: Directory,
    polled: Instant,
}

#[derive(Clone)]
struct Directory {
    tree: Tree,
    root: PathBuf,
    includes_entries: bool,
}

impl Directory {
    /// Those that E2B's daemon gives for a change.
    async fn events(self, Change { kind, cause, path, .. }: Change) -> Result<Vec<Value>> {
        let metadata = async || self.tree.files.symlink_metadata(&path).await;
        let kinds: &[_] = match (kind, cause) {
            (ChangeKind::Created, Some(ChangeCause::Write)) => &["CREATE", "CHMOD", "WRITE"],
            (ChangeKind::Created, Some(ChangeCause::Overwrite)) => &["WRITE"],
            // It may have arrived whole, with no other change.
            (ChangeKind::Created, None)
                if metadata().await.is_ok_and(|it| it.kind == FileKind::File) =>
            {
                &["CREATE", "WRITE"]
            }
            (ChangeKind::Created, _) => &["CREATE"],
            (ChangeKind::Modified, Some(ChangeCause::Metadata)) => &["CHMOD"],
            (ChangeKind::Modified, _) => &["WRITE"],
            (ChangeKind::Removed, Some(ChangeCause::Move)) => &["RENAME"],
            (ChangeKind::Removed, _) => &["REMOVE"],
            _ => {
                return Err(Error::new(
                    ErrorKind::Lagged,
                    "changes came too fast, and some were lost",
                ));
            }
        };
        let entry = match self.includes_entries && kind != ChangeKind::Removed {
            true => self.tree.entry(path.clone()).await.unwrap_or_default(),
            false => None,
        };
        let name = path.strip_prefix(&self.root).unwrap_or(&path).to_string_lossy();
        let event =
            |kind| json!({ "name": name, "type": format!("EVENT_TYPE_{kind}"), "entry": entry });
        Ok(kinds.iter().map(event).collect())
    }
}

async fn watch(tree: Tree, request: Request) -> Result<(Watcher, Directory)> {
    let root = tree.locate(&request.path).await?;
    if tree.files.metadata(&root).await?.kind != FileKind::Directory {
        return Err(invalid(format!("{} is not a directory", root.display())));
    }
    let watch = tree.files.watch(&root);
    let watcher = if request.recursive { watch.recursive() } else { watch }.await?;
    Ok((watcher, Directory { tree, root, includes_entries: request.include_entry }))
}

async fn follow(call: Call) -> Answer {
    let (changes, directory) = watch(Tree::of(&call).await?, rpc::message(&call).await?).await?;
    let events = changes.and_then(move |change| directory.clone().events(change));
    let events =
        events.map_ok(|it| stream::iter(it).map(|event| Ok(json!({ "filesystem": event }))));
    let start = stream::iter([Ok(json!({ "start": {} }))]);
    Ok(rpc::with_keepalive(&call, json!({ "keepalive": {} }), start.chain(events.try_flatten())))
}

async fn create(call: Call, watchers: Watchers) -> Answer {
    let (watcher, directory) = watch(Tree::of(&call).await?, call.json().await?).await?;
    let watcher = Polled { watcher: Arc::new(watcher.into()), directory, polled: Instant::now() };
    let sandbox = call.part("sandbox");
    let id = Digest::from_bytes(random()).hex();
    let mut watchers = lock(&watchers.0);
    watchers.retain(|_, watcher| watcher.polled.elapsed() < WATCHER_IDLE_TIMEOUT);
    if watchers.keys().filter(|(other, _)| other == sandbox).count() >= MAX_WATCHERS {
        let message = format!("a sandbox has at most {MAX_WATCHERS} watchers");
        return Err(Error::new(ErrorKind::QuotaExceeded, message).into());
    }
    watchers.insert((sandbox.into(), id.clone()), watcher);
    ok(json!({ "watcherId": id }))
}

async fn key(call: &Call) -> Result<(String, String), Refusal> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Request {
        watcher_id: String,
    }
    Ok((call.part("sandbox").into(), call.json::<Request>().await?.watcher_id))
}

fn unknown() -> Error {
    Error::new(ErrorKind::NotFound, "there is no such watcher")
}

async fn poll(call: Call, watchers: Watchers) -> Answer {
    let key = key(&call).await?;
    let Polled { watcher, directory, .. } = {
        let mut watchers = lock(&watchers.0);
        let watcher = watchers.get_mut(&key).ok_or_else(unknown)?;
        watcher.polled = Instant::now();
        watcher.clone()
    };
    // A guest that is paused for being idle cannot answer, and a poll is no reason to wake it.
    let changes = match guest(&call).await?.sandbox.state().await? {
        State::Paused => Some(Vec::new()),
        _ => watcher.lock().await.pending().await?,
    };
    let mut events = Vec::new();
    for change in changes.ok_or_else(|| Error::new(ErrorKind::NotFound, "the watch has ended"))? {
        events.extend(directory.clone().events(change).await?);
    }
    ok(json!({ "events": events }))
}

async fn remove(call: Call, watchers: Watchers) -> Answer {
    let key = key(&call).await?;
    lock(&watchers.0).remove(&key).ok_or_else(unknown)?;
    ok(json!({}))
}
