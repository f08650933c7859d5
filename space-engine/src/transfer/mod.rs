//! Moves a sandbox to another home, by way of an archive or a bucket: its current state, its image and
//! its options.

mod receive;
mod sealing;
mod send;

use std::sync::Arc;

pub(crate) use receive::Received;
use serde::{Deserialize, Serialize};
use space_api::types::{Bucket, Checkpoint};
use space_core::{Digest, Name, Result, Size};
use space_store::transfer::TransferStore;

use self::sealing::Protected;
use crate::{
    checkpoints::Checkpoints,
    lifecycle::Lifecycle,
    move_keys::MoveKeys,
    record::{Options, Spec},
    sandboxes::Sandboxes,
    saving::Saver,
    tasks::{KeyedLock, Tasks},
};

/// The name of the image's file in a transfer.
const IMAGE: &str = "image";

/// Whether a file of a checkpoint is one that its backend trusts, and that therefore never travels.
fn is_local(file: &Name) -> bool {
    file.as_str().to_ascii_lowercase().ends_with(".local")
}
/// What the one sandbox in an archive is called there.
const EXPORTED: &str = "exported";

/// What a transfer says of its sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    name: Option<Name>,
    #[serde(rename = "habits")]
    options: Options,
    checkpoint: Checkpoint,
    spec: Spec,
    #[serde(default)]
    protected: Protected,
    /// The one that it has a checkout of.
    #[serde(default)]
    workspace: Option<Name>,
}

#[derive(Debug)]
pub(crate) struct Transfers {
    pub(crate) keys: MoveKeys,
    pub(crate) disk_budget: Option<Size>,
    /// Held while the image with this digest is received.
    pub(crate) receiving: KeyedLock<Digest>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) saver: Arc<Saver>,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) tasks: Arc<Tasks>,
}

#[cfg(feature = "bucket")]
async fn open(bucket: Bucket) -> Result<Box<dyn TransferStore>> {
    let open = move || {
        let (location, options) = space_api::types::bucket_parts(&bucket);
        space_store::transfer::Bucket::open(location, options)
    };
    Ok(Box::new(space_core::blocking(open).await?))
}

#[cfg(not(feature = "bucket"))]
async fn open(_: Bucket) -> Result<Box<dyn TransferStore>> {
    let message = "this program was built without the feature `bucket`";
    Err(space_core::Error::new(space_core::ErrorKind::Unsupported, message))
}

#[cfg(all(test, feature = "bucket"))]
mod tests {
    #[test]
    fn the_s3_client_knows_each_option_that_a_client_reads_from_its_environment() {
        let mut options = space_api::types::s3_options();
        assert_eq!(options.find(|name| !space_store::transfer::Bucket::is_option(name)), None);
        assert!(!space_store::transfer::Bucket::is_option("AWS_COLOUR"));
    }
}
