//! Carries the files that a build copies from a control plane to a node, by way of the bucket.

use std::sync::Arc;

use space_api::requests::{Build, Instruction};
use space_core::{Error, ErrorKind, Name, Result, Storage, random};
use space_store::{
    Draft,
    fleet::{ClusterBucket, LocalFiles},
};

/// The prefix of a path that refers to an upload in the bucket. The upload's name follows.
const UPLOAD_PREFIX: &str = "in the bucket:";
const FILE: &str = "file";

/// Uploads the files, and has the request name the uploads. Those are collected as images are.
pub(crate) async fn send(
    cluster_bucket: &ClusterBucket,
    namespace: &Name,
    request: &mut Build,
) -> Result<()> {
    for step in &mut request.steps {
        let Instruction::Copy { from, .. } = step else { continue };
        let directory = tempfile::tempdir_in(from.with_file_name(""))?;
        std::fs::hard_link(&from, directory.path().join(FILE))?;
        let name = format!("files-{:032x}", u128::from_ne_bytes(random()));
        let files = LocalFiles::describe(directory.path(), None).await?;
        cluster_bucket.send((namespace, &name), &files, &[], &|| Ok(())).await?;
        *from = format!("{UPLOAD_PREFIX}{name}").into();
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
    for step in &mut request.steps {
        let Instruction::Copy { from, .. } = step else { continue };
        let Some(name) = from.to_str().and_then(|it| it.strip_prefix(UPLOAD_PREFIX)) else {
            continue;
        };
        let gone = || Error::new(ErrorKind::NotFound, "the files of the build are gone");
        let upload = cluster_bucket.find(namespace, name).await?.ok_or_else(gone)?;
        let draft = Draft::create(storage).await?;
        cluster_bucket.receive(namespace, &upload, &draft.path(), None).await?;
        *from = draft.path().join(FILE);
        drafts.push(draft);
    }
    Ok(drafts)
}
