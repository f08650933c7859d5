//! Files. Their content goes by plain HTTP, and the rest by Connect RPC.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use async_compression::tokio::bufread::GzipDecoder;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use space_sandbox::{Error, ErrorKind, FileKind, Files, Metadata, Result};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{
    ACCESS_TOKEN,
    account::{self, Guest},
    date, guest, rpc,
};
use crate::{
    call::{Answer, Call, invalid, ok},
    direct,
    refusal::{ErrorFormat, Refusal},
    route::{Need, Route},
};

const MAX_ENTRIES: usize = 100_000;
const MAX_FILES: usize = 10_000;
/// A file's metadata are its extended attributes that begin with `user.` and this.
const ATTRIBUTE: &str = "e2b.";
/// What fits beside an inode of ext4.
const MAX_METADATA: usize = 4096;
const MAX_KEY: usize = 246;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new("GET", "/files", Need::Guest, read).with_error_format(ErrorFormat::E2b),
        Route::new("POST", "/files", Need::Guest, write).with_error_format(ErrorFormat::E2b),
        rpc::route("/filesystem.Filesystem/Stat", ErrorFormat::Unary, stat),
        rpc::route("/filesystem.Filesystem/ListDir", ErrorFormat::Unary, list),
        rpc::route("/filesystem.Filesystem/MakeDir", ErrorFormat::Unary, make_directory),
        rpc::route("/filesystem.Filesystem/Move", ErrorFormat::Unary, rename),
        rpc::route("/filesystem.Filesystem/Remove", ErrorFormat::Unary, remove),
    ]
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Request {
    #[serde(alias = "source")]
    pub(super) path: String,
    destination: String,
    depth: u32,
    pub(super) recursive: bool,
    pub(super) include_entry: bool,
}

/// A sandbox's files, for the user that a call names.
#[derive(Clone)]
pub(super) struct Tree {
    pub(super) files: Files,
    guest: Guest,
}

impl Tree {
    pub(super) async fn of(call: &Call) -> Result<Self, Refusal> {
        // A signature covers only the query.
        let by_header = rpc::user(call).filter(|_| call.header(ACCESS_TOKEN).is_some());
        let user = call.query("username").filter(|name| !name.is_empty()).or(by_header);
        let guest = guest(call).await?;
        Ok(Self { files: guest.files(user).with_attributes(), guest })
    }

    /// From the guest's root.
    pub(super) async fn locate(&self, path: &str) -> Result<PathBuf> {
        self.files.absolute(self.guest.path(path)).await
    }

    /// The names in `/etc/passwd` or `/etc/group`, by number.
    async fn names(&self, path: &str) -> HashMap<u32, String> {
        let entry = |fields: &Vec<String>| Some((fields.get(2)?.parse().ok()?, fields[0].clone()));
        account::records(&self.files, path).await.iter().rev().filter_map(entry).collect()
    }

    async fn describe(&self, files: Vec<(PathBuf, Metadata)>) -> Vec<Value> {
        let (users, groups) = tokio::join!(self.names("/etc/passwd"), self.names("/etc/group"));
        let name =
            |names: &HashMap<_, String>, id: u32| names.get(&id).cloned().unwrap_or(id.to_string());
        let mut entries = Vec::new();
        for (path, file) in files {
            let kind = match file.kind {
                FileKind::Symlink => {
                    self.files.metadata(&path).await.map_or(file.kind, |it| it.kind)
                }
                kind => kind,
            };
            let bit = |(n, letter): (usize, char)| {
                if file.mode & (0o400_u32 >> n) == 0 { '-' } else { letter }
            };
            let lead = match file.kind {
                FileKind::Directory => 'd',
                FileKind::Symlink => 'L',
                _ => '-',
            };
            let target = file.target.as_ref().map(|target| path.with_file_name("").join(target));
            let metadata = file.attributes.iter().filter_map(|(name, value)| {
                Some((name.strip_prefix(ATTRIBUTE)?, String::from_utf8_lossy(value)))
            });
            entries.push(json!({
                "name": path.file_name().unwrap_or_default().to_string_lossy(),
                "path": path.to_string_lossy(),
                "type": if kind == FileKind::Directory { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
                "size": file.size.to_string(),
                "mode": file.mode & 0o777,
                "permissions": String::from_iter([lead].into_iter().chain("rwxrwxrwx".chars().enumerate().map(bit))),
                "owner": name(&users, file.uid),
                "group": name(&groups, file.gid),
                "modifiedTime": date(file.modified),
                "isSymlink": file.target.is_some(),
                "symlinkTarget": target.as_deref().map(Path::to_string_lossy),
                "metadata": BTreeMap::from_iter(metadata),
            }));
        }
        entries
    }

    pub(super) async fn entry(&self, path: PathBuf) -> Result<Option<Value>> {
        let file = self.files.symlink_metadata(&path).await?;
        Ok(self.describe(vec![(path, file)]).await.pop())
    }
}

async fn entry(tree: &Tree, path: PathBuf) -> Answer {
    ok(json!({ "entry": tree.entry(path).await? }))
}

/// What the headers give each file of an upload.
fn metadata(call: &Call) -> Result<BTreeMap<&str, &str>> {
    let mut metadata = BTreeMap::new();
    for (name, value) in &call.head.headers {
        let Some(key) = name.as_str().strip_prefix("x-metadata-") else { continue };
        let wrong = || {
            invalid(format!(
                "the metadata {key:?} is not ASCII, or its key is not of 1 to {MAX_KEY} bytes"
            ))
        };
        let value = value.to_str().ok().filter(|_| (1..=MAX_KEY).contains(&key.len()));
        metadata.entry(key).or_insert(value.ok_or_else(wrong)?);
    }
    match metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() {
        0..=MAX_METADATA => Ok(metadata),
        _ => Err(invalid(format!("a file has at most {MAX_METADATA} bytes of metadata"))),
    }
}

async fn target(call: &Call) -> Result<(Tree, PathBuf, Request), Refusal> {
    let tree = Tree::of(call).await?;
    let request = call.json::<Request>().await?;
    Ok((tree.clone(), tree.locate(&request.path).await?, request))
}

async fn read(call: Call) -> Answer {
    let tree = Tree::of(&call).await?;
    let path = call.query("path").unwrap_or_default();
    Ok(direct::download(tree.files.open(tree.guest.path(&path)).await?))
}

async fn write(call: Call) -> Answer {
    let tree = Tree::of(&call).await?;
    let named = call.query("path");
    let metadata = metadata(&call)?;
    let create = |path: &Path| {
        let file = tree.files.create(path);
        metadata
            .iter()
            .fold(file, |it, (key, value)| it.attribute(format!("{ATTRIBUTE}{key}"), *value))
    };
    let receipt = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut receipt = json!({ "name": name, "type": "file", "path": path.to_string_lossy() });
        // The early SDKs fail on a field that they do not know.
        if !metadata.is_empty() {
            receipt["metadata"] = json!(metadata);
        }
        receipt
    };
    let mut written = Vec::new();
    let unnamed = || invalid("a file has no path");
    let Ok(boundary) = multer::parse_boundary(call.header("content-type").unwrap_or_default())
    else {
        let path = tree.locate(&named.ok_or_else(unnamed)?).await?;
        match call.header("content-encoding") {
            Some("gzip") => direct::upload(create(&path), GzipDecoder::new(call.reader())).await?,
            None | Some("identity") => direct::upload(create(&path), call.reader()).await?,
            Some(other) => {
                return Err(super::unsupported(format_args!("the encoding {other}")).into());
            }
        }
        return ok([receipt(&path)]);
    };
    let malformed = |error| invalid("the form cannot be read").caused_by(error);
    let (body, unread) = limit_unread(&call);
    let mut form = multer::Multipart::new(body, boundary);
    while let Some(field) = form.next_field().await.map_err(malformed)? {
        if written.len() == MAX_FILES {
            return Err(invalid(format!("a form has at most {MAX_FILES} files")).into());
        }
        let path = tree.locate(named.as_deref().or(field.file_name()).ok_or_else(unnamed)?).await?;
        let content = field.inspect_ok(|_| unread.store(0, Relaxed)).map_err(malformed);
        direct::upload(create(&path), StreamReader::new(content)).await?;
        written.push(receipt(&path));
    }
    ok(written)
}

/// The body, which fails once too much has been read since the counter was cleared. The parser of
/// forms keeps all that is not yet a file's content, and reads on for as long as there is more.
fn limit_unread(call: &Call) -> (impl Stream<Item = Result<Bytes>> + use<>, Arc<AtomicUsize>) {
    let unread = Arc::new(AtomicUsize::new(0));
    let most = call.server.max_body;
    let counter = unread.clone();
    let body = ReaderStream::with_capacity(call.reader(), 64 << 10).flat_map(move |data| {
        let unread = counter.fetch_add(data.as_ref().map_or(0, Bytes::len), Relaxed);
        let data = match unread > most {
            true => Err(invalid("a multipart header is too long")),
            false => data.map_err(Error::from),
        };
        // The pause has the parser look at each piece before it meets the next, or the end.
        let pause = stream::once(tokio::task::yield_now()).filter_map(async |()| None);
        stream::iter([data]).chain(pause)
    });
    (body, unread)
}

async fn stat(call: Call) -> Answer {
    let (tree, path, _) = target(&call).await?;
    entry(&tree, path).await
}

async fn list(call: Call) -> Answer {
    let (tree, path, request) = target(&call).await?;
    let mut directories = vec![(path, 1)];
    let mut files = Vec::new();
    while let Some((directory, depth)) = directories.pop() {
        for file in tree.files.list(&directory).await? {
            let path = directory.join(&file.name);
            if file.kind == FileKind::Directory && depth < request.depth {
                directories.push((path.clone(), depth + 1));
            }
            files.push((path, file));
        }
        if files.len() > MAX_ENTRIES {
            return Err(invalid(format!("a listing has at most {MAX_ENTRIES} files")).into());
        }
    }
    files.sort_by(|(a, _), (b, _)| a.cmp(b));
    ok(json!({ "entries": tree.describe(files).await }))
}

async fn make_directory(call: Call) -> Answer {
    let (tree, path, _) = target(&call).await?;
    let shown = path.display();
    match tree.files.metadata(&path).await.map(|file| file.kind) {
        Ok(FileKind::Directory) => {
            Err(Error::new(ErrorKind::AlreadyExists, format!("{shown} exists")))
        }
        Ok(_) => Err(invalid(format!("{shown} exists, and is not a directory"))),
        Err(_) => tree.files.create_dir_all(&path).await,
    }?;
    entry(&tree, path).await
}

async fn rename(call: Call) -> Answer {
    let (tree, from, request) = target(&call).await?;
    let to = tree.locate(&request.destination).await?;
    tree.files.symlink_metadata(&from).await?;
    tree.files.create_dir_all(to.parent().unwrap_or(&to)).await?;
    tree.files.rename(from, &to).await?;
    entry(&tree, to).await
}

async fn remove(call: Call) -> Answer {
    let (tree, path, request) = target(&call).await?;
    if request.path.is_empty() {
        return Err(invalid("the path is empty").into());
    }
    match tree.files.remove_all(path).await {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        // `NotFound` may refer to the user and not the path, so check that the user exists.
        Err(_) => ok(tree.files.metadata("/").await.map(|_| json!({}))?),
        Ok(()) => ok(json!({})),
    }
}
