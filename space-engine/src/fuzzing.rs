//! Entry points to private parsers, for the fuzz targets.

use std::{fmt::Debug, path::PathBuf};

use serde::{Serialize, de::DeserializeOwned};
use space_core::Result;

use crate::{
    checkpoints::Manifest, record::Record, stored, templates::Dockerfile, transfer::Description,
};

/// Whether `text` is such a document. What is read can be stored, and reads the same then.
fn is<T: Serialize + DeserializeOwned + Debug>(text: &[u8]) -> bool {
    let Ok(read) = stored::decode::<T>(text, "it") else { return false };
    let again = stored::encode(&read).and_then(|text| stored::decode::<T>(text.as_bytes(), "it"));
    assert_eq!(format!("{again:?}"), format!("Ok({read:?})"));
    true
}

/// Whether `text` is a checkpoint's manifest, an exported sandbox's description, or a sandbox's record.
pub fn documents(text: &[u8]) -> [bool; 3] {
    [is::<Manifest>(text), is::<Description>(text), is::<Record>(text)]
}

/// Turns a Dockerfile into steps, and counts them.
pub fn dockerfile(path: PathBuf) -> Result<usize> {
    let file = Dockerfile::read(path, None, Default::default())?;
    Ok(file.plan(&Default::default(), &mut Default::default())?.len())
}
