//! A build whose files the client sends, so that it needs no file of the host and no admin.

use std::{
    fs::{self, Permissions},
    io::{self, Read, Seek},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use space_api::{Operation, op, requests::Build};
use space_core::blocking;
use space_sandbox::{Result, Role, Size, Template};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};

use crate::{
    call::{Answer, Call, invalid},
    native,
    route::{About, Done, Need, Route},
};

const MAX_SIZE: Size = Size::gib(8);
const MAX_FILES: usize = 1_000_000;

pub(crate) fn routes() -> Vec<Route> {
    let about = "Builds a template from the client's files. The body is the JSON of `BuildTemplate` on \
                 one line, and then a tar archive. Its `dockerfile`, `context` and copies are paths in that.";
    let route = Route::new("POST", "/v1/templates/{name}/builds", Need::Key(Role::Operator), build);
    vec![route.about(About::of::<Done, Template>("BuildTemplateFromFiles", about).taking_bytes())]
}

fn too_large() -> io::Error {
    io::Error::other(format!("it has over {MAX_SIZE}, or over {MAX_FILES} files"))
}

/// The crate writes nothing outside `root`, through a link or otherwise, and no set-id bit.
fn unpack(archive: impl Read, root: &Path) -> io::Result<()> {
    let mut room = MAX_SIZE.as_bytes();
    for (count, entry) in tar::Archive::new(io::BufReader::new(archive)).entries()?.enumerate() {
        let mut entry = entry?;
        // The crate passes over a record that it cannot read, and would give the file another name.
        entry.pax_extensions()?.into_iter().flatten().try_for_each(|record| record.map(drop))?;
        room =
            room.checked_sub(entry.size()).filter(|_| count < MAX_FILES).ok_or_else(too_large)?;
        let path = entry.path()?.into_owned();
        if path.is_absolute() || !entry.unpack_in(root)? {
            return Err(io::Error::other(format!("{path:?} leads out of it")));
        }
        // The server must be able to fill each directory, and to remove it.
        let found = root.join(&path).components().collect::<PathBuf>();
        let metadata = found.symlink_metadata()?;
        if metadata.is_dir() {
            fs::set_permissions(
                found,
                Permissions::from_mode(metadata.permissions().mode() | 0o700),
            )?;
        }
    }
    Ok(())
}

/// Has the request name its files where they were unpacked. None is outside `root`, by any link.
fn confine(request: &mut Build, root: &Path) -> Result<()> {
    let root = root.canonicalize()?;
    let inside = |path: &Path| {
        let real = root.join(path).canonicalize().ok().filter(|real| real.starts_with(&root));
        let shown = path.strip_prefix(&root).unwrap_or(path);
        real.ok_or_else(|| invalid(format!("{shown:?} is not in the archive")))
    };
    if let Some(dockerfile) = &request.dockerfile {
        request.context.get_or_insert(dockerfile.with_file_name("."));
    }
    for path in request.host_paths() {
        *path = inside(path)?;
    }
    let ignored = request.context.iter().map(|context| context.join(".dockerignore"));
    ignored.filter(|path| path.is_symlink()).try_for_each(|path| inside(&path).map(drop))
}

async fn build(call: Call) -> Answer {
    let mut body = call.reader();
    let mut line = Vec::new();
    (&mut body).take(call.server.max_body as u64).read_until(b'\n', &mut line).await?;
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
    let mut request: Build = serde_json::from_slice(line).map_err(|error| {
        invalid("the first line is no JSON object of the right form").caused_by(error)
    })?;
    request.name = call.part("name").into();
    let served = call.served.with_own_files(request.image.as_deref())?;

    let mut archive = tokio::fs::File::from_std(tempfile::tempfile()?);
    let size = tokio::io::copy_buf(&mut body.take(MAX_SIZE.as_bytes() + 1), &mut archive).await?;
    let mut archive = archive.into_std().await;
    let prepare = move || -> Result<(Build, TempDir)> {
        let private = Permissions::from_mode(0o700);
        let directory =
            tempfile::Builder::new().prefix("space-build-").permissions(private).tempdir()?;
        let root = directory.path().join("context");
        fs::create_dir(&root).and(archive.rewind())?;
        let unpacked =
            if size > MAX_SIZE.as_bytes() { Err(too_large()) } else { unpack(archive, &root) };
        unpacked.map_err(|error| invalid("the archive cannot be unpacked").caused_by(error))?;
        confine(&mut request, &root).map(|()| (request, directory))
    };
    let (request, directory) = blocking(prepare).await?;
    let request = serde_json::to_value(request).map_err(io::Error::from)?;
    native::respond(Call { served, ..call }, move |served| {
        Box::pin(async move {
            let _files = directory;
            served.perform(op::BuildTemplate::ROUTE, request).await
        })
    })
    .await
}
