//! What the targets share. A finding is a panic, so they unwrap.
#![allow(clippy::unwrap_used)]

mod erofs;

use std::{
    fs,
    path::Path,
    sync::{Arc, LazyLock},
};

pub use erofs::{Entry, Listing};
use sha2::{Digest, Sha256};
use space_core::{Progress, Result};
use space_store::{Directory, Images};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

/// Its clock jumps ahead whenever nothing else can happen.
pub static TOKIO: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread().enable_all().start_paused(true).build().unwrap()
});

/// A directory in memory, where a sync costs nothing.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

/// As OCI writes it.
pub fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

/// Imports `file` as an image of this `kind`, such as `tar`, and reads back what a guest would see.
pub fn import(kind: &str, file: &Path) -> Result<Listing> {
    let home = scratch();
    let storage = Arc::new(Directory::open(home.path()).unwrap());
    let images = Images::new(storage, home.path().join("cache"), Progress::default());
    let image = TOKIO.block_on(images.import(&format!("{kind}:{}", file.display())))?;
    Ok(erofs::list(&fs::read(images.path(image.digest).unwrap()).unwrap()))
}

/// Writes an image with these layers in the OCI layout.
pub fn lay_out(directory: &Path, layers: &[Vec<u8>]) {
    let config = serde_json::json!({
        "os": "linux",
        "architecture": "amd64",
        "rootfs": { "diff_ids": Vec::from_iter(layers.iter().map(|layer| digest(layer))) },
    });
    let manifest = serde_json::json!({
        "config": store(directory, config.to_string().as_bytes()),
        "layers": Vec::from_iter(layers.iter().map(|layer| store(directory, layer))),
    });
    let manifests = [store(directory, manifest.to_string().as_bytes())];
    let index = serde_json::json!({ "manifests": manifests });
    fs::write(directory.join("index.json"), index.to_string()).unwrap();
}

/// Adds a blob to an OCI layout, and returns its descriptor.
pub fn store(directory: &Path, blob: &[u8]) -> serde_json::Value {
    let path = directory.join("blobs/sha256");
    let digest = digest(blob);
    fs::create_dir_all(&path).unwrap();
    fs::write(path.join(&digest["sha256:".len()..]), blob).unwrap();
    serde_json::json!({ "digest": digest, "size": blob.len() })
}
