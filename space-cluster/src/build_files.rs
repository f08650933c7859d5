//! Carries the files that a build reads from a control plane to a node, by way of the bucket.

use std::{fs::File, path::Path, sync::Arc};

use space_api::requests::Build;
use space_core::{Error, ErrorKind, Name, Result, Storage, blocking, random};
use space_protocol::tree::{self, Unpack};
use space_store::{
    Draft,
    fleet::{ClusterBucket, LocalFiles},
};

/// The prefix of a path that refers to an upload in the bucket. The upload's name follows, and then the file's.
const UPLOAD_PREFIX: &str = "in the bucket:";
const TREE: &str = "tree";

/// Uploads the files, and has the request name the uploads. Those are collected as images are.
pub(crate) async fn send(
    cluster_bucket: &ClusterBucket,
    namespace: &Name,
    request: &mut Build,
) -> Result<()> {
    for from in request.host_paths() {
        let directory = tempfile::tempdir()?;
        let output = File::create(directory.path().join(TREE))?;
        let root = from.clone();
        blocking(move || tree::pack(&root, output, true, |_, _| true)).await?;
        let name = format!("files-{:032x}", u128::from_ne_bytes(random()));
        let files = LocalFiles::describe(directory.path(), None).await?;
        cluster_bucket.send((namespace, &name), &files, &[], &|| Ok(())).await?;
        *from =
            Path::new(&format!("{UPLOAD_PREFIX}{name}")).join(from.file_name().unwrap_or_default());
    }
    Ok(())
}

/// Downloads them, and has the request name the copies. Those stay for as long as the drafts do.
pub(crate) async fn receive(
    cluster_bucket: &ClusterBucket,
    storage: &Arc<dyn Storage>,
    namespace: &Name,
    request: &mut Build,
) -> Result<Vec<Draft>> {
    let mut drafts = Vec::new();
    for from in request.host_paths() {
        let first = from.iter().next().and_then(|it| it.to_str());
        let Some(name) = first.and_then(|it| it.strip_prefix(UPLOAD_PREFIX)) else { continue };
        let gone = || Error::new(ErrorKind::NotFound, "the files of the build are gone");
        let upload = cluster_bucket.find(namespace, name).await?.ok_or_else(gone)?;
        let draft = Draft::create(storage).await?;
        cluster_bucket.receive(namespace, &upload, &draft.path(), None).await?;
        let input = File::open(draft.path().join(TREE))?;
        *from = draft.path().join("files").join(from.file_name().unwrap_or_default());
        let root = from.clone();
        let unpack = Unpack { trusted: false, limit: u64::MAX, owner: None, mode: None };
        blocking(move || unpack.run(input, &root)).await?;
        drafts.push(draft);
    }
    Ok(drafts)
}
