//! Sandboxes that move between homes.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{CheckpointId, Result, Size};

use crate::{
    CreateSandbox, Sandbox, Sandboxes,
    api::{
        op,
        requests::{Export, Push, Source, absolute},
    },
};

/// Where sandboxes are pushed to and pulled from.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bucket {
    pub(crate) location: String,
    #[serde(default)]
    pub(crate) options: BTreeMap<String, String>,
}

impl Bucket {
    /// `s3://BUCKET/PREFIX`, or the path of a directory that exists.
    pub fn new(location: impl Into<String>) -> Self {
        let mut location = location.into();
        if !location.contains("://") {
            location = absolute(&location).into_os_string().into_string().unwrap_or(location);
        }
        Self { location, options: BTreeMap::new() }
    }

    /// Sets an option of S3 by the name of its variable, such as `AWS_ACCESS_KEY_ID`,
    /// `AWS_SECRET_ACCESS_KEY`, `AWS_REGION`, `AWS_ENDPOINT` or `AWS_ALLOW_HTTP`.
    #[must_use]
    pub fn option(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.insert(name.into().to_ascii_uppercase(), value.into());
        self
    }

    /// Sets every option that this process has a variable for.
    #[cfg(feature = "bucket")]
    #[must_use]
    pub fn options_from_env(self) -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let options = variables.filter(|(name, _)| {
            name.starts_with("AWS_") && space_store::parcel::Bucket::is_option(name)
        });
        options.fold(self, |bucket, (name, value)| bucket.option(name, value))
    }
}

/// The options hold credentials.
impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bucket").field("location", &self.location).finish_non_exhaustive()
    }
}

/// What an export or a push did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Sent {
    /// What to pull it by: the sandbox's name, or else its id.
    pub name: String,
    /// The instant that was sent.
    pub checkpoint: CheckpointId,
    /// The bytes that travelled.
    pub size: Size,
}

impl Sandbox {
    /// Writes its present, with its image, to one file on the runtime's host. It goes on as it was.
    ///
    /// The file has all that is in its memory. Dropping the future leaves no file.
    pub async fn export(&self, path: impl Into<PathBuf>) -> Result<Sent> {
        self.runtime()
            .call::<op::ExportSandbox>(Export { sandbox: self.key(), path: absolute(path) })
            .await
    }

    /// Sends its present, with its image, in place of what the bucket has under its name. Only the
    /// chunks that the bucket lacks travel. It goes on as it was.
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
