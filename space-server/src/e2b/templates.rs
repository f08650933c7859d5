//! E2B's template builds: one is asked for, given its files, started, and then polled.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use async_compression::tokio::bufread::GzipDecoder;
use axum::{extract::OriginalUri, http::StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use space_core::{Name, lock, random};
use space_sandbox::{Error, ErrorKind, Result, Role, Size};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt};

use super::{date, recipe::Recipe, refuse_rest, rest, sandboxes::done, tags};
use crate::{
    call::{Answer, Call, invalid, ok},
    listen::Secure,
    refusal::{ErrorFormat, json},
    route::{Need, Route, with_state},
};

/// How long a build is known before it has started, and after it has ended.
const KEPT: Duration = Duration::from_secs(3600);
const MAX_BUILDS: usize = 64;
const MAX_LOG: usize = 10_000;
const MAX_LINE: usize = 500;
const MAX_FILES: Size = Size::gib(8);

pub(super) fn routes() -> Vec<Route> {
    let builds = Builds::default();
    vec![
        rest("POST", "/v3/templates", Role::Operator, with_state(&builds, request)),
        rest("POST", "/v2/templates", Role::Operator, with_state(&builds, request)),
        rest(
            "GET",
            "/templates/{template}/files/{hash}",
            Role::Operator,
            with_state(&builds, upload_link),
        ),
        rest(
            "POST",
            "/v2/templates/{template}/builds/{build}",
            Role::Operator,
            with_state(&builds, start),
        ),
        rest(
            "GET",
            "/templates/{template}/builds/{build}/status",
            Role::Operator,
            with_state(&builds, status),
        )
        .helping_to_drain(),
        // The SDKs send no key with an upload. The id of the build is the secret.
        Route::new("PUT", "/uploads/{build}/{hash}", Need::Nothing, with_state(&builds, upload))
            .with_error_format(ErrorFormat::E2b),
    ]
}

#[derive(Clone, Default)]
struct Builds(Arc<Mutex<HashMap<String, Arc<Build>>>>);

struct Build {
    owner: space_sandbox::serve::Served,
    request: Request,
    progress: Mutex<Progress>,
}

struct Progress {
    status: &'static str,
    since: Instant,
    /// Until it has ended.
    files: Option<Arc<TempDir>>,
    uploaded: u64,
    log: Vec<Value>,
    failure: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    #[serde(alias = "alias")]
    name: String,
    tags: Vec<String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

fn unknown() -> Error {
    Error::new(
        ErrorKind::NotFound,
        "the build was not found: it never began, or the server was restarted",
    )
}

impl Build {
    fn is_waiting(&self) -> bool {
        let progress = lock(&self.progress);
        progress.status == "waiting" && progress.since.elapsed() < KEPT
    }

    fn ended(&self) -> Option<Instant> {
        let progress = lock(&self.progress);
        progress.files.is_none().then_some(progress.since)
    }

    fn is_for(&self, call: &Call) -> bool {
        self.owner.namespace() == call.served.namespace()
            && self.request.name == call.part("template")
    }

    fn file(&self, hash: &str) -> Result<PathBuf> {
        let is_hash =
            (1..=128).contains(&hash.len()) && hash.bytes().all(|it| it.is_ascii_hexdigit());
        let files = lock(&self.progress).files.clone().ok_or_else(unknown)?;
        is_hash
            .then(|| files.path().join(hash))
            .ok_or_else(|| invalid("that is not a hash of files"))
    }

    fn end(&self, failure: Option<&Error>) {
        let mut progress = lock(&self.progress);
        progress.status = if failure.is_some() { "error" } else { "ready" };
        (progress.since, progress.files) = (Instant::now(), None);
        progress.failure = failure.map(Error::to_string);
    }

    fn note(&self, text: &str) {
        let log = &mut lock(&self.progress).log;
        for line in text.lines().take(MAX_LOG.saturating_sub(log.len())) {
            let message = &line[..line.floor_char_boundary(MAX_LINE)];
            let time = date(SystemTime::now());
            log.push(json!({ "timestamp": time, "level": "info", "message": message }));
        }
    }
}

fn find(call: &Call, builds: &Builds) -> Result<Arc<Build>> {
    let build = lock(&builds.0).get(call.part("build")).cloned();
    build.filter(|build| build.is_for(call)).ok_or_else(unknown)
}

async fn request(call: Call, builds: Builds) -> Answer {
    let mut request: Request = call.json().await?;
    refuse_rest(&request.rest)?;
    if let Some((name, tag)) = request.name.split_once(':') {
        request.tags.insert(0, tag.into());
        request.name = name.into();
    } else if request.tags.is_empty() {
        request.tags.push(tags::DEFAULT.into());
    }
    request.name.parse::<Name>().and(tags::check(&request.tags))?;
    let id = tags::uuid(&random::<16>());
    let tags = request.tags.clone();
    let name = request.name.clone();
    let mut builds = lock(&builds.0);
    builds.retain(|_, build| {
        let progress = lock(&build.progress);
        progress.status == "building" || progress.since.elapsed() < KEPT
    });
    let ended = builds.iter().filter(|(_, it)| it.owner.namespace() == call.served.namespace());
    let ended = ended.filter_map(|(id, it)| Some((it.ended()?, id.clone())));
    let ended = std::collections::BTreeSet::from_iter(ended);
    ended.into_iter().rev().skip(MAX_BUILDS).for_each(|(_, id)| _ = builds.remove(&id));
    let own = builds.values().filter(|it| it.owner.namespace() == call.served.namespace());
    let open = Vec::from_iter(
        own.filter_map(|it| Some((&it.request.name, lock(&it.progress).files.clone()?))),
    );
    if open.len() >= MAX_BUILDS {
        let message =
            format!("the maximum number of concurrent builds in a namespace is {MAX_BUILDS}");
        return Err(Error::new(ErrorKind::QuotaExceeded, message).into());
    }
    // An upload names its template and not its build, so builds of one name share their files.
    let files = match open.into_iter().find(|(other, _)| **other == name) {
        Some((_, files)) => files,
        None => tempfile::Builder::new().prefix("space-build-").tempdir()?.into(),
    };
    let since = Instant::now();
    let files = Some(files);
    let log = Vec::new();
    let progress =
        Progress { status: "waiting", since, files, uploaded: 0, log, failure: None }.into();
    builds.insert(id.clone(), Build { owner: call.served.clone(), request, progress }.into());
    let reply = json!({
        "templateID": name, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": tags,
    });
    Ok(json(StatusCode::ACCEPTED, reply))
}

async fn upload_link(call: Call, builds: Builds) -> Answer {
    let builds = lock(&builds.0);
    let (id, build) =
        builds.iter().find(|(_, it)| it.is_for(&call) && it.is_waiting()).ok_or_else(unknown)?;
    let scheme = call.head.extensions.get::<Secure>().map_or("http", |_| "https");
    let scheme = call.header("x-forwarded-proto").unwrap_or(scheme);
    let host = call.head.uri.authority().map(|it| it.as_str()).or(call.header("host"));
    let whole = call.head.extensions.get::<OriginalUri>().map_or("", |uri| uri.path());
    let mount = whole.strip_suffix(call.head.uri.path()).unwrap_or_default();
    let hash = call.part("hash");
    let url = format!("{scheme}://{}{mount}/uploads/{id}/{hash}", host.unwrap_or_default());
    Ok(json(StatusCode::CREATED, json!({ "present": build.file(hash)?.exists(), "url": url })))
}

/// The archive is only stored here. It is unpacked in the build's VM.
async fn upload(call: Call, builds: Builds) -> Answer {
    let build = lock(&builds.0).get(call.part("build")).cloned();
    let build = build.filter(|build| build.is_waiting()).ok_or_else(unknown)?;
    let path = build.file(call.part("hash"))?;
    let mut body = call.reader();
    // Gzip has the time in its header, which would spoil the cache.
    let mut content: Box<dyn AsyncRead + Send + Unpin> =
        match body.fill_buf().await?.starts_with(b"\x1f\x8b") {
            true => Box::new(GzipDecoder::new(body)),
            false => Box::new(body),
        };
    let (file, draft) = tempfile::NamedTempFile::new_in(path.with_file_name(""))?.into_parts();
    let mut file = tokio::fs::File::from_std(file);
    let store = async {
        loop {
            let count = tokio::io::copy(&mut (&mut content).take(1 << 20), &mut file).await?;
            let uploaded = &mut lock(&build.progress).uploaded;
            *uploaded += count;
            if *uploaded > MAX_FILES.as_bytes() {
                return Err(invalid(format!("the files of a build are over {MAX_FILES}")));
            } else if count == 0 {
                return Ok(());
            }
        }
    };
    tokio::select! {
        biased;
        () = build.owner.lapsed() => return Err(unknown().into()),
        stored = store => stored?,
    }
    draft.persist(path).map_err(|failed| failed.error)?;
    done()
}

async fn start(call: Call, builds: Builds) -> Answer {
    let build = find(&call, &builds)?;
    let mut recipe = call.json::<Recipe>().await?;
    let runtime = call.runtime();
    if let Some(base) = &mut recipe.from_template {
        let found = tags::find(&runtime, base).await.inspect_err(|error| build.end(Some(error)))?;
        *base = found.template.name().into();
    }
    if !build.is_waiting() {
        return Err(Error::new(ErrorKind::Conflict, "the build has been started already").into());
    }
    let Request { name, tags, cpu_count, memory, .. } = &build.request;
    let stored = tags::stored_name(name, &tags[0]);
    let template = recipe.plan(&call.served, &stored, |hash| build.file(hash));
    let template = template.inspect_err(|error| build.end(Some(error)))?;
    let template = tags::labelled(template, name, &tags[0], call.part("build"));
    let template = cpu_count.iter().fold(template, |it, cpus| it.cpus(*cpus));
    let template = memory.iter().fold(template, |it, mib| it.memory(Size::mib((*mib).into())));
    let listener = build.clone();
    let template = template.on_output(move |data| listener.note(&String::from_utf8_lossy(data)));
    lock(&build.progress).status = "building";
    call.server.state.work.spawn(async move {
        let whole = async {
            tags::Tagged::from(template.await?).copy_to(&runtime, &build.request.tags).await
        };
        build.end(whole.await.err().as_ref())
    });
    Ok(json(StatusCode::ACCEPTED, json!({})))
}

async fn status(call: Call, builds: Builds) -> Answer {
    let build = find(&call, &builds)?;
    let read = call.query("logsOffset").and_then(|it| it.parse().ok());
    let progress = lock(&build.progress);
    let mut reply = json!({
        "templateID": build.request.name,
        "buildID": call.part("build"),
        "status": progress.status,
        "logs": [],
        "logEntries": progress.log.get(read.unwrap_or(0)..).unwrap_or_default(),
    });
    progress.failure.iter().for_each(|message| reply["reason"] = json!({ "message": message }));
    ok(reply)
}
