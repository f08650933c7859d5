//! A guest's files. Each call has all its fields in the query, where a path can have any bytes.

use std::{ffi::OsStr, ops::Bound, os::unix::ffi::OsStrExt, path::PathBuf, time::SystemTime};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use base64::prelude::*;
use futures::TryStreamExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use space_core::schema::Time;
use space_sandbox::{
    Change, ChangeKind, CheckpointId, CreateFile, FileKind, Files, Metadata, Result, Role,
};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use super::{done, route};
use crate::{
    call::{Answer, Call, invalid, ok},
    lines,
    route::{About, Done, Need, Route},
};

const BYTES: &str = "application/octet-stream";
const MAX_PAGE: usize = 10_000;

pub(super) fn routes() -> Vec<Route> {
    fn about<Fields: JsonSchema, Reply: JsonSchema>(
        name: &'static str,
        summary: &'static str,
    ) -> About {
        About::of::<OnFile<Fields>, Reply>(name, summary).in_query()
    }
    let write_about = "Replaces a file in one step, and makes the directories that it lacks.";
    let remove_about = "Removes a file, a link or a directory.";
    let rename_about = "Moves a file or a directory, in place of what is at `to`.";
    let list_about = "Lists a directory, in order of name.";
    let make_about = "Makes a directory and its parents. One that exists is no error.";
    let pack_about = "A file or a directory as a tar archive.";
    let unpack_about = "Merges a tar archive into a directory. Each file is replaced in one step.";
    let watch_about =
        "Gives a line for each change in a directory. None after the response's head is missed.";
    let compare_about = "The files that differ between two checkpoints, in order of path.";
    vec![
        Route::new("GET", "/v1/checkpoints/{checkpoint}/changes", Need::Key(Role::Agent), compare)
            .about(About::of::<Since, FileChanges>("CompareCheckpoints", compare_about)),
        route(
            "GET",
            "/file",
            read,
            about::<Range, Done>("ReadFile", "The content of a file.").giving(BYTES),
        ),
        route(
            "PUT",
            "/file",
            write,
            about::<NewMode, Done>("WriteFile", write_about).taking_bytes(),
        ),
        route("DELETE", "/file", remove, about::<Recursive, Done>("RemoveFile", remove_about)),
        route(
            "GET",
            "/file/metadata",
            stat,
            about::<Follow, FileInfo>("GetFileInfo", "What is known of a file."),
        ),
        route(
            "POST",
            "/file/rename",
            rename,
            about::<Destination, Done>("RenameFile", rename_about),
        ),
        route(
            "PUT",
            "/file/mode",
            set_mode,
            about::<Mode, Done>("SetFileMode", "Sets permission bits."),
        ),
        route(
            "POST",
            "/symlink",
            link,
            about::<Destination, Done>("MakeSymlink", "Makes a link that leads to `to`."),
        ),
        route("GET", "/directory", list, about::<Page, Listing>("ListDirectory", list_about)),
        route(
            "POST",
            "/directory",
            make_directory,
            about::<Done, Done>("MakeDirectory", make_about),
        ),
        route("GET", "/tree", pack, about::<Done, Done>("ReadTree", pack_about).giving(BYTES)),
        route(
            "PUT",
            "/tree",
            unpack,
            about::<Done, Done>("WriteTree", unpack_about).taking_bytes(),
        ),
        route(
            "GET",
            "/changes",
            watch,
            about::<Recursive, FileChange>("WatchDirectory", watch_about).in_lines(),
        )
        .endless(),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct OnFile<Fields> {
    /// A relative one starts from the working directory.
    #[expect(dead_code, reason = "it is read as bytes")]
    path: String,
    /// `user` or `user:group`, by name or number.
    user: Option<String>,
    #[serde(flatten)]
    fields: Fields,
}

#[derive(Deserialize, JsonSchema)]
struct Range {
    #[serde(default)]
    offset: u64,
    length: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
struct NewMode {
    /// Permission bits, as a decimal number. By default a file keeps its own, and a new one gets 420.
    mode: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct Mode {
    /// Permission bits, as a decimal number.
    mode: u32,
}

#[derive(Deserialize, JsonSchema)]
struct Recursive {
    /// Includes all that is below a directory.
    #[serde(default)]
    recursive: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Follow {
    /// Describes what a symbolic link leads to, and not the link.
    #[serde(default)]
    follow: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Destination {
    #[expect(dead_code, reason = "it is read as bytes")]
    to: String,
}

#[derive(Deserialize, JsonSchema)]
struct Page {
    /// The most files to give, which is 10,000 by default too.
    #[schemars(range(min = 1, max = 10_000))]
    limit: Option<usize>,
    /// The `next` of the page before.
    cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Listing {
    items: Vec<FileInfo>,
    /// The `cursor` of the next page, if there is one.
    next: Option<String>,
}

/// What is known of a file.
#[derive(Serialize, JsonSchema)]
struct FileInfo {
    name: String,
    /// The name's own bytes, if those are not UTF-8.
    name_base64: Option<String>,
    #[schemars(extend("enum" = ["file", "directory", "symlink", "other"]))]
    kind: &'static str,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Time")]
    modified: SystemTime,
    /// Where it leads, if it is a symbolic link.
    target: Option<String>,
    target_base64: Option<String>,
}

/// A change in a watched directory.
#[derive(Serialize, JsonSchema)]
struct FileChange {
    /// After an `overflow` some were lost, so look at the directory again.
    #[schemars(extend("enum" = ["created", "modified", "removed", "overflow"]))]
    kind: &'static str,
    path: String,
    /// The path's own bytes, if those are not UTF-8.
    path_base64: Option<String>,
}

impl From<Change> for FileChange {
    fn from(change: Change) -> Self {
        let kind = match change.kind {
            ChangeKind::Created => "created",
            ChangeKind::Modified => "modified",
            ChangeKind::Removed => "removed",
            _ => "overflow",
        };
        let path_base64 = base64_unless_text(&change.path);
        Self { kind, path: change.path.to_string_lossy().into(), path_base64 }
    }
}

#[derive(Serialize, JsonSchema)]
struct FileChanges {
    items: Vec<FileChange>,
}

#[derive(Deserialize, JsonSchema)]
struct Since {
    /// The checkpoint to compare it with.
    since: CheckpointId,
}

fn base64_unless_text(name: impl AsRef<OsStr>) -> Option<String> {
    let name = name.as_ref();
    name.to_str().is_none().then(|| BASE64_STANDARD.encode(name.as_bytes()))
}

impl From<Metadata> for FileInfo {
    fn from(file: Metadata) -> Self {
        // RFC 3339 has no year past 9999, and its writer none before 1970.
        let last = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
        Self {
            name: file.name.to_string_lossy().into(),
            name_base64: base64_unless_text(&file.name),
            kind: match file.kind {
                FileKind::File => "file",
                FileKind::Directory => "directory",
                FileKind::Symlink => "symlink",
                _ => "other",
            },
            size: file.size,
            mode: file.mode,
            uid: file.uid,
            gid: file.gid,
            modified: file.modified.clamp(SystemTime::UNIX_EPOCH, last),
            target: file.target.as_ref().map(|target| target.to_string_lossy().into()),
            target_base64: file.target.and_then(base64_unless_text),
        }
    }
}

async fn file<Fields: DeserializeOwned + JsonSchema>(
    call: &Call,
) -> Result<(Files, PathBuf, Fields)> {
    let files = call.sandbox().await?.fs();
    let OnFile { user, fields, .. } = call.parameters()?;
    Ok((user.into_iter().fold(files, Files::user), call.query_path("path"), fields))
}

async fn read(call: Call) -> Answer {
    let (files, path, Range { offset, length }) = file(&call).await?;
    let end = length.map_or(Bound::Unbounded, |it| Bound::Excluded(offset.saturating_add(it)));
    Ok(download(files.open(path).range((Bound::Included(offset), end)).await?))
}

async fn write(call: Call) -> Answer {
    let (files, path, NewMode { mode }) = file(&call).await?;
    upload(mode.into_iter().fold(files.create(path), CreateFile::mode), call.reader()).await?;
    done()
}

async fn remove(call: Call) -> Answer {
    match file(&call).await? {
        (files, path, Recursive { recursive: true }) => files.remove_all(path).await?,
        (files, path, _) => files.remove(path).await?,
    }
    done()
}

async fn stat(call: Call) -> Answer {
    ok(FileInfo::from(match file(&call).await? {
        (files, path, Follow { follow: true }) => files.metadata(path).await?,
        (files, path, _) => files.symlink_metadata(path).await?,
    }))
}

async fn rename(call: Call) -> Answer {
    let (files, path, Destination { .. }) = file(&call).await?;
    files.rename(path, call.query_path("to")).await?;
    done()
}

async fn set_mode(call: Call) -> Answer {
    let (files, path, Mode { mode }) = file(&call).await?;
    files.set_mode(path, mode).await?;
    done()
}

async fn link(call: Call) -> Answer {
    let (files, path, Destination { .. }) = file(&call).await?;
    files.symlink(call.query_path("to"), path).await?;
    done()
}

async fn list(call: Call) -> Answer {
    let (files, path, Page { limit, cursor }) = file(&call).await?;
    let limit = Some(limit.unwrap_or(MAX_PAGE)).filter(|it| (1..=MAX_PAGE).contains(it));
    let limit = limit.ok_or_else(|| invalid(format!("`limit` is from 1 to {MAX_PAGE}")))?;
    let after = BASE64_URL_SAFE_NO_PAD.decode(cursor.unwrap_or_default());
    let after = after.map_err(|_| invalid("`cursor` is not the `next` of a page"))?;
    let mut page = files.list(path).await?;
    page.retain(|file| file.name.as_bytes() > &after[..]);
    let last = page.get(limit).map(|_| &page[limit - 1].name);
    let next = last.map(|name| BASE64_URL_SAFE_NO_PAD.encode(name.as_bytes()));
    ok(Listing { items: page.into_iter().take(limit).map(FileInfo::from).collect(), next })
}

async fn make_directory(call: Call) -> Answer {
    let (files, path, Done {}) = file(&call).await?;
    files.create_dir_all(path).await?;
    done()
}

async fn pack(call: Call) -> Answer {
    let (files, path, Done {}) = file(&call).await?;
    Ok(download(files.read_tar(path).await?))
}

async fn unpack(call: Call) -> Answer {
    let (files, path, Done {}) = file(&call).await?;
    files.write_tar(path, call.reader()).await?;
    done()
}

async fn watch(call: Call) -> Answer {
    let (files, path, Recursive { recursive }) = file(&call).await?;
    let watch = files.watch(path);
    let changes = if recursive { watch.recursive() } else { watch }.await?;
    Ok(lines::results(changes.map_ok(FileChange::from)))
}

async fn compare(call: Call) -> Answer {
    let (runtime, _session) = call.runtime_with_session().await?;
    let checkpoints = runtime.checkpoints();
    let to = checkpoints.get(call.part("checkpoint").parse()?).await?.id();
    let Since { since } = call.parameters()?;
    let changes = checkpoints.changes(since, to).await?;
    ok(FileChanges { items: changes.into_iter().map(FileChange::from).collect() })
}

pub(crate) fn download(content: impl AsyncRead + Send + 'static) -> Response {
    let body = Body::from_stream(ReaderStream::with_capacity(content, 64 << 10));
    ([(header::CONTENT_TYPE, BYTES)], body).into_response()
}

/// An upload that is cut short leaves the old file.
pub(crate) async fn upload(file: CreateFile, content: impl AsyncRead) -> Result<()> {
    let mut file = file.await?;
    let content = std::pin::pin!(content);
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(64 << 10, content), &mut file)
        .await?;
    file.finish().await
}
