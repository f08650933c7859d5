//! The archives that `docker save` writes.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek},
    path::{Component, Path, PathBuf},
};

use serde::Deserialize;
use space_core::{Error, ErrorKind, Result};

use super::{
    blob::{self, Blob},
    erofs::MAX_SIZE,
    oci::{Description, choose},
    tree::invalid,
};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<PathBuf>>,
}

/// The configuration and layers of one image. A compressed archive is unpacked in `scratch`.
pub(super) fn open(
    path: &Path,
    tag: Option<&str>,
    scratch: &Path,
) -> Result<(Description, Vec<Blob>)> {
    let foreign = || {
        invalid("it is not an archive from `docker save`")
            .with_remedy("use tar: for a root filesystem")
    };
    let mut file = File::open(path)?;
    let (plain, format) =
        niffler::get_reader(Box::new(file.try_clone()?)).map_err(|_| foreign())?;
    if format != niffler::Format::No {
        file = tempfile::tempfile_in(scratch)?;
        let copied = io::copy(&mut plain.take(MAX_SIZE.as_bytes()), &mut file);
        if copied.map_err(|error| super::archive::damaged(error.into()))? == MAX_SIZE.as_bytes() {
            return Err(invalid(format!("the image is over the limit of {MAX_SIZE}")));
        }
    }
    file.rewind()?;
    let whole = Blob::whole(file)?;
    let mut members = HashMap::new();
    let mut links = HashMap::new();
    for entry in tar::Archive::new(&*whole.file).entries_with_seek()? {
        let entry = entry.map_err(|_| foreign())?;
        let path = normal(&entry.path()?);
        match entry.link_name()? {
            // A layer that comes twice is a link to the first.
            Some(target) => _ = links.insert(path.clone(), normal(&path.join("..").join(target))),
            None => {
                _ = members.insert(
                    path,
                    Blob { at: entry.raw_file_position(), left: entry.size(), ..whole.clone() },
                )
            }
        }
    }
    let member = |path: &Path| {
        let path = normal(path);
        let missing = || Error::new(ErrorKind::Corrupt, format!("it lacks {}", path.display()));
        members.get(links.get(&path).unwrap_or(&path)).cloned().ok_or_else(missing)
    };
    let manifest = member("manifest.json".as_ref()).map_err(|_| foreign())?;
    let entries: Vec<Entry> = blob::parse("manifest", &manifest.document()?)?;
    let entry = choose(&entries, tag, |entry| entry.repo_tags.clone().unwrap_or_default())?;
    let layers =
        entry.layers.iter().flatten().map(|path| member(path)).collect::<Result<Vec<_>>>()?;
    Ok((Description::parse(&member(&entry.config)?.document()?, layers.len())?, layers))
}

fn normal(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => _ = normal.pop(),
            _ => {}
        }
    }
    normal
}
