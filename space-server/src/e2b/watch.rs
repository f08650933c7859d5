//! Watches on directories: as a stream, or for the synchronous Python SDK as something to poll.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, TryStreamExt, stream, stream::BoxStream};
use serde::Deserialize;
use serde_json::{Value, json};
use space_core::{lock, random};
use space_sandbox::{Change, ChangeKind, Digest, Error, ErrorKind, FileKind, Result};
use tokio::sync::mpsc::{self, error::TryRecvError};
use tokio_util::task::AbortOnDropHandle;

use super::{
    files::{Request, Tree},
    rpc,
};
use crate::{
    call::{Answer, Call, invalid, ok},
    refusal::{ErrorFormat, Refusal},
    route::{Route, with_state},
};

const MAX_WATCHERS: usize = 128;
/// Past this the guest keeps the events, until it too has to drop some.
const MAX_EVENTS: usize = 4096;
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
struct Watchers(Arc<Mutex<HashMap<(String, String), Watcher>>>);

struct Watcher {
    events: mpsc::Receiver<Result<Value>>,
    end: Option<Error>,
    polled: Instant,
    _task: AbortOnDropHandle<()>,
}

async fn watch(tree: Tree, request: Request) -> Result<BoxStream<'static, Result<Value>>> {
    let root = tree.locate(&request.path).await?;
    if tree.0.metadata(&root).await?.kind != FileKind::Directory {
        return Err(invalid(format!("{} is not a directory", root.display())));
    }
    let watch = tree.0.watch(&root);
    let changes = if request.recursive { watch.recursive() } else { watch }.await?;
    let events = changes.and_then(move |Change { kind, path, .. }| {
        let files = tree.0.clone();
        let name = path.strip_prefix(&root).unwrap_or(&path).to_owned();
        async move {
            let is_file = async || {
                files.symlink_metadata(path).await.is_ok_and(|it| it.kind == FileKind::File)
            };
            let kinds: &[_] = match kind {
                // A file that is written in one step arrives whole, and has no other event.
                ChangeKind::Created if is_file().await => &["CREATE", "WRITE"],
                ChangeKind::Created => &["CREATE"],
                ChangeKind::Modified => &["WRITE"],
                ChangeKind::Removed => &["REMOVE"],
                _ => {
                    return Err(Error::new(
                        ErrorKind::Lagged,
                        "changes came too fast, and some were lost",
                    ));
                }
            };
            let event = move |kind| {
                Ok(json!({ "name": name.to_string_lossy(), "type": format!("EVENT_TYPE_{kind}") }))
            };
            Ok(stream::iter(kinds.iter().copied().map(event).collect::<Vec<_>>()))
        }
    });
    Ok(events.try_flatten().boxed())
}

async fn follow(call: Call) -> Answer {
    let events = watch(Tree::of(&call).await?, rpc::message(&call).await?).await?;
    let events = events.map_ok(|event| json!({ "filesystem": event }));
    let start = stream::iter([Ok(json!({ "start": {} }))]);
    Ok(rpc::with_keepalive(&call, json!({ "keepalive": {} }), start.chain(events)))
}

async fn create(call: Call, watchers: Watchers) -> Answer {
    let changes = watch(Tree::of(&call).await?, call.json().await?).await?;
    let (sender, events) = mpsc::channel(MAX_EVENTS);
    let served = call.served.clone();
    let changes = changes.take_until(async move { served.lapsed().await });
    let pump = changes.for_each(move |event| {
        let sender = sender.clone();
        async move { sender.send(event).map(drop).await }
    });
    let watcher = Watcher {
        events,
        end: None,
        polled: Instant::now(),
        _task: AbortOnDropHandle::new(tokio::spawn(pump)),
    };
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
    let mut events = Vec::new();
    let mut watchers = lock(&watchers.0);
    let watcher = watchers.get_mut(&key).ok_or_else(unknown)?;
    watcher.polled = Instant::now();
    // Report the end of the watch only after all earlier events have been delivered.
    while watcher.end.is_none() {
        match watcher.events.try_recv() {
            Ok(Ok(event)) => events.push(event),
            Ok(Err(error)) => watcher.end = Some(error),
            Err(TryRecvError::Empty) => break,
            Err(_) => watcher.end = Some(Error::new(ErrorKind::NotFound, "the watch has ended")),
        }
    }
    if let Some(error) = watcher.end.clone().filter(|_| events.is_empty()) {
        return Err(error.into());
    }
    ok(json!({ "events": events }))
}

async fn remove(call: Call, watchers: Watchers) -> Answer {
    let key = key(&call).await?;
    lock(&watchers.0).remove(&key).ok_or_else(unknown)?;
    ok(json!({}))
}
