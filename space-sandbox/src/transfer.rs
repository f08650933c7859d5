//! Sandboxes that move between homes.

use std::path::PathBuf;

use space_api::{
    op,
    requests::{Export, Push, Source},
    types::absolute,
};
use space_core::Result;

use crate::{Bucket, CreateSandbox, Sandbox, Sandboxes, Sent};

impl Sandbox {
    /// Writes its current state and its image to one file on the runtime's host. It is not affected.
    ///
    /// The file has all that is in its memory. Dropping the future leaves no file.
    ///
    /// ```no_run
    /// # use space_sandbox::{Result, Runtime, Sandbox};
    /// # async fn example(runtime: Runtime, sandbox: Sandbox) -> Result<()> {
    /// sandbox.export("analyst.space").await?;
    /// let copy = runtime.sandboxes().import("analyst.space").name("copy").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if a file that is no archive is at `path`, and `StorageFull` if there is no
    /// room.
    pub async fn export(&self, path: impl Into<PathBuf>) -> Result<Sent> {
        self.runtime()
            .call::<op::ExportSandbox>(Export { sandbox: self.key(), path: absolute(path) })
            .await
    }

    /// Uploads its current state and its image, replacing what the bucket has under its name. Only the
    /// chunks that the bucket lacks are sent. The sandbox is not affected.
    pub async fn push(&self, bucket: &Bucket) -> Result<Sent> {
        self.runtime()
            .call::<op::PushSandbox>(Push { sandbox: self.key(), bucket: bucket.clone() })
            .await
    }
}

impl Sandboxes {
    /// Starts a sandbox from an [exported](Sandbox::export) one, whose name, labels, timeline and
    /// idle policy it has by default. Every byte is verified.
    pub fn import(&self, archive: impl Into<PathBuf>) -> CreateSandbox {
        self.create_from(Source::Archive { archive: absolute(archive) })
    }

    /// Starts a sandbox from a [pushed](Sandbox::push) one, as [`import`](Self::import) would.
    pub fn pull(&self, bucket: &Bucket, name: impl Into<String>) -> CreateSandbox {
        self.create_from(Source::Pushed { bucket: bucket.clone(), name: name.into() })
    }
}
