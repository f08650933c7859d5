//! What things are called in the database and in the bucket. These names are stored, and so are formats.

use space_core::{Name, Result, Volume};
use space_engine::{
    record::{Mention, Saved},
    stored,
    volumes::template_volume,
};

/// An image or a template, in the bucket.
pub(crate) fn volume(volume: &Volume) -> String {
    format!("{}-{}", volume.shelf().name(), volume.key())
}

/// A saved VM, in the bucket.
pub(crate) fn saved(saved: Saved) -> Result<String> {
    match saved {
        Saved::Checkpoint(id) => Ok(id.to_string()),
        Saved::Template(key) => Ok(volume(&template_volume(key)?)),
    }
}

/// The inventory entry that a node reports while this pool has a member ready.
pub(crate) fn pool(namespace: &Name, template: &Name) -> String {
    format!("pool {namespace}/{template}")
}

/// The search tag that is stored in a sandbox's row for this reference.
pub(crate) fn mention(mention: Mention<'_>) -> String {
    match mention {
        Mention::Agent(name) => format!("agent {name}"),
        Mention::Grant(id) => id.to_string(),
        Mention::Workspace(name) => format!("workspace {name}"),
        Mention::Delegated(original) => format!("fork of {original}"),
    }
}

pub(crate) fn idempotency_key(key: &str) -> Result<String> {
    Ok(stored::digest(&key)?.hex())
}
