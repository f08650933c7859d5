//! Buckets, and what an export or a push reports.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{CheckpointId, Size};

use super::absolute;

/// What follows `AWS_` in the options that the S3 client takes. A client may be built without that.
const S3_OPTIONS: &str = "\
    ACCESS_KEY_ID ALLOW_HTTP ALLOW_INVALID_CERTIFICATES BUCKET BUCKET_NAME CHECKSUM_ALGORITHM \
    CONDITIONAL_PUT CONNECT_TIMEOUT CONTAINER_AUTHORIZATION_TOKEN_FILE \
    CONTAINER_CREDENTIALS_FULL_URI CONTAINER_CREDENTIALS_RELATIVE_URI COPY_IF_NOT_EXISTS \
    DEFAULT_CONTENT_TYPE DEFAULT_REGION DISABLE_BULK_DELETE DISABLE_SYSTEM_CERTIFICATES \
    DISABLE_TAGGING ENDPOINT ENDPOINT_URL ENDPOINT_URL_S3 ENDPOINT_URL_STS HTTP1_ONLY \
    HTTP2_KEEP_ALIVE_INTERVAL HTTP2_KEEP_ALIVE_TIMEOUT HTTP2_KEEP_ALIVE_WHILE_IDLE \
    HTTP2_MAX_FRAME_SIZE HTTP2_ONLY IMDSV1_FALLBACK METADATA_ENDPOINT POOL_IDLE_TIMEOUT \
    POOL_MAX_IDLE_PER_HOST PROXY_CA_CERTIFICATE PROXY_EXCLUDES PROXY_URL RANDOMIZE_ADDRESSES \
    READ_TIMEOUT REGION REQUEST_PAYER ROLE_ARN ROLE_SESSION_NAME S3_EXPRESS SECRET_ACCESS_KEY \
    SERVER_SIDE_ENCRYPTION SESSION_TOKEN SKIP_SIGNATURE SSE_BUCKET_KEY_ENABLED \
    SSE_CUSTOMER_KEY_BASE64 SSE_KMS_KEY_ID TIMEOUT TOKEN UNSIGNED_PAYLOAD USER_AGENT \
    VIRTUAL_HOSTED_STYLE_REQUEST WEB_IDENTITY_TOKEN_FILE";

/// The name of each option that [`Bucket::options_from_env`] looks for.
pub fn s3_options() -> impl Iterator<Item = String> {
    S3_OPTIONS.split_whitespace().map(|name| format!("AWS_{name}"))
}

/// The location and the options of a bucket, for the runtime that opens it.
pub fn bucket_parts(bucket: &Bucket) -> (&str, &BTreeMap<String, String>) {
    (&bucket.location, &bucket.options)
}

/// Where sandboxes are pushed to and pulled from.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bucket {
    location: String,
    #[serde(default)]
    options: BTreeMap<String, String>,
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
    #[must_use]
    pub fn options_from_env(self) -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let options = variables.filter(|(name, _)| s3_options().any(|option| option == *name));
        options.fold(self, |bucket, (name, value)| bucket.option(name, value))
    }
}

/// The options hold credentials.
impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bucket").field("location", &self.location).finish_non_exhaustive()
    }
}

reply! {
    /// What an export or a push did.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Sent, built from SentFields {
        /// What to pull it by: the sandbox's name, or else its id.
        pub name: String,
        /// The instant that was sent.
        pub checkpoint: CheckpointId,
        /// The bytes that travelled.
        pub size: Size,
    }
}
