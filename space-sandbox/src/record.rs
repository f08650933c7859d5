//! Stored JSON documents. Each names its format's version, which is checked before anything else.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest as _, Sha256};
use space_core::{Digest, Error, ErrorKind, Result};

const FORMAT: u32 = 1;

#[derive(Serialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    let text = fs::read(path)?;
    let name = path.file_name().unwrap_or_default().display();
    let damaged =
        |error| Error::new(ErrorKind::Corrupt, format!("{name} is damaged")).caused_by(error);
    match serde_json::from_slice::<Version>(&text).map_err(damaged)?.format {
        FORMAT => serde_json::from_slice(&text).map_err(damaged),
        other => Err(Error::new(
            ErrorKind::Incompatible,
            format!("{name} has format {other}, and this release reads format {FORMAT}"),
        )
        .with_remedy("use a newer release")),
    }
}

pub(crate) fn encode(content: &impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec_pretty(&Versioned { format: FORMAT, content })
        .map_err(std::io::Error::from)?)
}

/// Replaces the document at `path` in one step that survives a power cut.
pub(crate) fn replace(path: &Path, content: &impl Serialize) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(&encode(content)?)?;
    draft.as_file().sync_all()?;
    draft.persist(path).map_err(|failed| failed.error)?;
    Ok(File::open(directory)?.sync_all()?)
}

/// A cache key that changes whenever `content` does.
pub(crate) fn digest(content: &impl Serialize) -> Result<Digest> {
    let text = serde_json::to_vec(content).map_err(std::io::Error::from)?;
    Ok(Digest::from_bytes(Sha256::digest(text).into()))
}
