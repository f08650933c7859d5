//! `space cp`.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use serde_json::json;
use space_sandbox::{Error, ErrorKind, FileKind, Result, Runtime};

use crate::output::Output;

/// `NAME:PATH`. A path of the host that has a colon is written with a slash before that.
fn in_sandbox(text: &OsStr) -> Option<(&str, &Path)> {
    let (name, path) =
        text.as_bytes().split_at(text.as_bytes().iter().position(|byte| *byte == b':')?);
    let name = str::from_utf8(name).ok().filter(|name| !name.is_empty() && !name.contains('/'))?;
    Some((name, OsStr::from_bytes(if path.len() > 1 { &path[1..] } else { b"." }).as_ref()))
}

/// As with `cp -r`, the copy goes into a directory that exists, unless `from` ends with `/.`.
fn target(from: &Path, to: &Path, is_directory: bool) -> PathBuf {
    let ends = |path: &Path, end: &[u8]| path.as_os_str().as_bytes().ends_with(end);
    let name = from.file_name().filter(|_| (is_directory || ends(to, b"/")) && !ends(from, b"/."));
    name.map_or(to.into(), |name| to.join(name))
}

pub(crate) async fn copy(
    runtime: &Runtime,
    from: &OsStr,
    to: &OsStr,
    output: &Output,
) -> Result<()> {
    let copied = match (in_sandbox(from), in_sandbox(to)) {
        (None, Some((name, to))) => {
            let files = runtime.sandboxes().get(name).await?.fs();
            let to = target(
                from.as_ref(),
                to,
                files.metadata(to).await.is_ok_and(|to| to.kind == FileKind::Directory),
            );
            files.upload(from, &to).await.map(|()| to)?
        }
        (Some((name, from)), None) => {
            let files = match name.parse() {
                Ok(checkpoint) => runtime.checkpoints().browse(checkpoint).await?,
                Err(_) => runtime.sandboxes().get(name).await?.fs(),
            };
            let to = target(from, to.as_ref(), Path::new(to).is_dir());
            files.download(from, &to).await.map(|()| to)?
        }
        _ => {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "exactly one of the two paths must be NAME:/path",
            ));
        }
    };
    output.show(&json!({ "path": copied.to_string_lossy() }), "");
    Ok(())
}
