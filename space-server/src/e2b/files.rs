//! Files. Their content goes by plain HTTP, and the rest by Connect RPC.

use std::{
    collections::HashMap,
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

use super::{date, guest, rpc};
use crate::{
    call::{Answer, Call, invalid, ok},
    direct,
    refusal::{ErrorFormat, Refusal},
    route::{Need, Route},
};

const MAX_ENTRIES: usize = 100_000;
const MAX_FILES: usize = 10_000;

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
#[serde(default)]
pub(super) struct Request {
    #[serde(alias = "source")]
    pub(super) path: String,
    destination: String,
    depth: u32,
    pub(super) recursive: bool,
}

/// A sandbox's files, for the user that a call names.
#[derive(Clone)]
pub(super) struct Tree(pub(super) Files);

impl Tree {
    pub(super) async fn of(call: &Call) -> Result<Self, Refusal> {
        let user = call.query("username").filter(|name| !name.is_empty()).or(rpc::user(call));
        Ok(Self(user.into_iter().fold(guest(call).await?.fs(), Files::user)))
    }

    /// From the guest's root. `~` is the working directory, which in E2B's own images is the home.
    pub(super) async fn locate(&self, path: &str) -> Result<PathBuf> {
        self.0.absolute(relative(path)).await
    }

    /// The names in `/etc/passwd` or `/etc/group`, by number.
    async fn names(&self, path: &str) -> HashMap<u32, String> {
        let mut text = String::new();
        if let Ok(mut file) = self.0.open(path).range(..1 << 20).await {
            let _ = tokio::io::AsyncReadExt::read_to_string(&mut file, &mut text).await;
        }
        let entry = |line: &str| {
            Some((line.split(':').nth(2)?.parse().ok()?, line.split(':').next()?.into()))
        };
        text.lines().rev().filter_map(entry).collect()
    }

    async fn describe(&self, files: Vec<(PathBuf, Metadata)>) -> Vec<Value> {
        let (users, groups) = tokio::join!(self.names("/etc/passwd"), self.names("/etc/group"));
        let name =
            |names: &HashMap<_, String>, id: u32| names.get(&id).cloned().unwrap_or(id.to_string());
        let mut entries = Vec::new();
        for (path, file) in files {
            let kind = match file.kind {
                FileKind::Symlink => self.0.metadata(&path).await.map_or(file.kind, |it| it.kind),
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
                "symlinkTarget": file.target.as_deref().map(Path::to_string_lossy),
            }));
        }
        entries
    }

    async fn entry(&self, path: PathBuf) -> Answer {
        let file = self.0.symlink_metadata(&path).await?;
        ok(json!({ "entry": self.describe(vec![(path, file)]).await.pop() }))
    }
}

pub(super) fn relative(path: &str) -> &str {
    if path == "~" { "." } else { path.strip_prefix("~/").unwrap_or(path) }
}

async fn target(call: &Call) -> Result<(Tree, PathBuf, Request), Refusal> {
    let tree = Tree::of(call).await?;
    let request = call.json::<Request>().await?;
    Ok((tree.clone(), tree.locate(&request.path).await?, request))
}

async fn read(call: Call) -> Answer {
    let tree = Tree::of(&call).await?;
    let path = call.query("path").unwrap_or_default();
    Ok(direct::download(tree.0.open(relative(&path)).await?))
}

async fn write(call: Call) -> Answer {
    let tree = Tree::of(&call).await?;
    let named = call.query("path");
    let mut written = Vec::new();
    let unnamed = || invalid("a file has no path");
    let Ok(boundary) = multer::parse_boundary(call.header("content-type").unwrap_or_default())
    else {
        let path = tree.locate(&named.ok_or_else(unnamed)?).await?;
        match call.header("content-encoding") {
            Some("gzip") => {
                direct::upload(&tree.0, &path, None, GzipDecoder::new(call.reader())).await?
            }
            None | Some("identity") => direct::upload(&tree.0, &path, None, call.reader()).await?,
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
        direct::upload(&tree.0, &path, None, StreamReader::new(content)).await?;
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

fn receipt(path: &Path) -> Value {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    json!({ "name": name, "type": "file", "path": path.to_string_lossy() })
}

async fn stat(call: Call) -> Answer {
    let (tree, path, _) = target(&call).await?;
    tree.entry(path).await
}

async fn list(call: Call) -> Answer {
    let (tree, path, request) = target(&call).await?;
    let mut directories = vec![(path, 1)];
    let mut files = Vec::new();
    while let Some((directory, depth)) = directories.pop() {
        for file in tree.0.list(&directory).await? {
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
    match tree.0.metadata(&path).await.map(|file| file.kind) {
        Ok(FileKind::Directory) => {
            Err(Error::new(ErrorKind::AlreadyExists, format!("{shown} exists")))
        }
        Ok(_) => Err(invalid(format!("{shown} exists, and is not a directory"))),
        Err(_) => tree.0.create_dir_all(&path).await,
    }?;
    tree.entry(path).await
}

async fn rename(call: Call) -> Answer {
    let (tree, from, request) = target(&call).await?;
    let to = tree.locate(&request.destination).await?;
    tree.0.symlink_metadata(&from).await?;
    tree.0.create_dir_all(to.parent().unwrap_or(&to)).await?;
    tree.0.rename(from, &to).await?;
    tree.entry(to).await
}

async fn remove(call: Call) -> Answer {
    let (tree, path, request) = target(&call).await?;
    if request.path.is_empty() {
        return Err(invalid("the path is empty").into());
    }
    match tree.0.remove_all(path).await {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        // `NotFound` may refer to the user and not the path, so check that the user exists.
        Err(_) => ok(tree.0.metadata("/").await.map(|_| json!({}))?),
        Ok(()) => ok(json!({})),
    }
}
