//! Stored JSON documents. Each names its format's version, which is checked before anything else.

use std::{fmt::Display, fs, path::Path};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use sha2::{Digest as _, Sha256};
use space_core::{Digest, Document, Error, ErrorKind, Name, Result};

const FORMAT: u64 = 1;

/// Reads a file whose format may be any up to `newest`.
pub(crate) fn read<T: DeserializeOwned>(path: &Path, newest: u64) -> Result<T> {
    decode_up_to(&fs::read(path)?, path.file_name().unwrap_or_default().display(), newest)
}

/// Reads a document that errors call `name`. One with no checksum, as after a repair by hand, is
/// read as it is.
pub fn decode<T: DeserializeOwned>(text: &[u8], name: impl Display) -> Result<T> {
    decode_up_to(text, name, FORMAT)
}

fn decode_up_to<T: DeserializeOwned>(text: &[u8], name: impl Display, newest: u64) -> Result<T> {
    let damaged = || Error::new(ErrorKind::Corrupt, format!("{name} is damaged"));
    let mut fields: Map<_, _> =
        serde_json::from_slice(text).map_err(|error| damaged().caused_by(error))?;
    match fields.remove("format").and_then(|format| format.as_u64()).ok_or_else(damaged)? {
        known if (1..=newest).contains(&known) => {}
        other => {
            let message =
                format!("{name} has format {other}, and this release reads up to {newest}");
            return Err(
                Error::new(ErrorKind::Incompatible, message).with_remedy("use a newer release")
            );
        }
    }
    let noted = fields.remove("checksum");
    let mut content = Value::Object(fields);
    let actual = checksum(&mut content)?;
    if noted.is_some_and(|noted| noted != actual) {
        return Err(damaged().caused_by("its checksum is wrong"));
    }
    serde_json::from_value(content).map_err(|error| damaged().caused_by(error))
}

pub(crate) fn encode(content: &impl Serialize) -> Result<String> {
    encode_as(content, FORMAT)
}

pub(crate) fn encode_as(content: &impl Serialize, format: u64) -> Result<String> {
    Ok(format!("{:#}", with_format(content, format)?))
}

/// Encodes a document on one line, for the kinds that there may be millions of.
pub fn encode_compact(content: &impl Serialize) -> Result<String> {
    Ok(with_format(content, FORMAT)?.to_string())
}

fn with_format(content: &impl Serialize, format: u64) -> Result<Value> {
    let mut content = serde_json::to_value(content).map_err(std::io::Error::from)?;
    content["checksum"] = checksum(&mut content)?;
    content["format"] = format.into();
    Ok(content)
}

fn checksum(content: &mut Value) -> Result<Value> {
    content.sort_all_objects();
    Ok(digest(content)?.to_string().into())
}

/// The content of a document of the state, unless that was removed.
pub fn content<T: DeserializeOwned>(document: &Document) -> Result<Option<T>> {
    let Document { kind, id, body, .. } = document;
    (!body.is_empty()).then(|| decode(body.as_bytes(), format_args!("the {kind} {id}"))).transpose()
}

/// The namespace and the name in the id of a document.
pub(crate) fn names(Document { id, .. }: &Document) -> Result<(Name, Name)> {
    let (namespace, name) = id.split_once('/').unwrap_or_default();
    Ok((namespace.parse()?, name.parse()?))
}

/// A cache key that changes whenever `content` does.
pub fn digest(content: &impl Serialize) -> Result<Digest> {
    let text = serde_json::to_vec(content).map_err(std::io::Error::from)?;
    Ok(Digest::from_bytes(Sha256::digest(text).into()))
}
