//! A transfer store in an object store.

use std::{collections::BTreeMap, path::Path, time::Duration};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{
    ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{
        AmazonS3Builder,
        AmazonS3ConfigKey::{self, *},
    },
    local::LocalFileSystem,
    prefix::PrefixStore,
};
use space_core::{Error, ErrorKind, Result, random, root_cause};

use super::{TransferStore, too_large};

/// A directory, or a prefix in an S3 bucket.
#[derive(Debug)]
pub struct Bucket(Box<dyn ObjectStore>);

impl Bucket {
    /// Opens `s3://BUCKET/PREFIX` with these options and no others, or a directory. This blocks.
    pub fn open(location: &str, options: &BTreeMap<String, String>) -> Result<Self> {
        let invalid =
            |error: object_store::Error| Error::new(ErrorKind::InvalidInput, root_cause(&error));
        match location.split_once("://") {
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let retry = RetryConfig {
                    max_retries: 6,
                    retry_timeout: Duration::from_secs(60),
                    ..Default::default()
                };
                let mut builder = AmazonS3Builder::new().with_retry(retry);
                for (name, value) in options {
                    builder = builder
                        .with_config(name.to_ascii_lowercase().parse().map_err(invalid)?, value);
                }
                // The option `AWS_BUCKET` may be in the environment for another program's sake.
                let builder = builder.with_bucket_name(bucket);
                // Otherwise a host outside AWS would wait long for a metadata service.
                let ways = [
                    AccessKeyId,
                    SkipSignature,
                    MetadataEndpoint,
                    WebIdentityTokenFile,
                    ContainerCredentialsRelativeUri,
                    ContainerCredentialsFullUri,
                ];
                if ways
                    .iter()
                    .all(|way| builder.get_config_value(way).is_none_or(|value| value == "false"))
                {
                    return Err(Error::new(ErrorKind::PermissionDenied, "there are no credentials for S3")
                        .with_remedy("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for an instance's role AWS_METADATA_ENDPOINT"));
                }
                Ok(Self(Box::new(PrefixStore::new(builder.build().map_err(invalid)?, prefix))))
            }
            Some((scheme, _)) => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{scheme}:// is not a kind of bucket"),
            )
            .with_remedy("write s3://BUCKET/PREFIX, or the path of a directory")),
            None => {
                Path::new(location).read_dir()?;
                Ok(Self(Box::new(
                    LocalFileSystem::new_with_prefix(location).map_err(failed)?.with_fsync(true),
                )))
            }
        }
    }

    /// The keys below a directory.
    pub async fn list(&self, directory: &str) -> Result<Vec<String>> {
        let listed = self.0.list(Some(&directory.into())).map_ok(|it| it.location.into());
        listed.try_collect().await.map_err(failed)
    }

    /// Deletes objects, which need not exist.
    pub async fn delete(&self, keys: Vec<String>) -> Result<()> {
        let mut outcomes =
            self.0.delete_stream(stream::iter(keys).map(|key| Ok(key.into())).boxed());
        while let Some(outcome) = outcomes.next().await {
            if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                outcome.map_err(failed)?;
            }
        }
        Ok(())
    }

    /// Writes, reads, lists and deletes an object, and says which of those fails.
    pub async fn check(&self) -> Result<()> {
        let content = hex::encode(random::<16>());
        let key = format!("checks/{content}");
        let during = |what| move |error: Error| error.during(format!("cannot {what} an object"));
        self.put(&key, content.clone().into()).await.map_err(during("write"))?;
        let read = self.get(&key, 1 << 10).await.map_err(during("read"));
        let listed = self.list("checks").await.map_err(during("list"));
        let deleted = self.delete(vec![key.clone()]).await.map_err(during("delete"));
        if read? != Some(content.into()) || !listed?.contains(&key) {
            return Err(Error::new(ErrorKind::Corrupt, "it does not show what was just written")
                .with_remedy("use a store in which a read after a write is consistent"));
        }
        deleted
    }

    /// Whether `name` is an option of [`open`](Self::open).
    pub fn is_option(name: &str) -> bool {
        name.to_ascii_lowercase().parse::<AmazonS3ConfigKey>().is_ok()
    }
}

#[async_trait]
impl TransferStore for Bucket {
    async fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        match self.0.get(&key.into()).await {
            Err(error) if is_absent(&error) => Ok(None),
            Ok(object) if object.meta.size > limit => Err(too_large(key, limit)),
            object => Ok(Some(object.map_err(failed)?.bytes().await.map_err(failed)?.into())),
        }
    }

    async fn has(&self, key: &str) -> Result<bool> {
        match self.0.head(&key.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true).map_err(failed),
        }
    }

    async fn put(&self, key: &str, content: Vec<u8>) -> Result<()> {
        self.0.put(&key.into(), content.into()).await.map(drop).map_err(failed)
    }
}

/// Whether it is the object that is missing, and not the bucket.
fn is_absent(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. })
        && !error.to_string().contains("NoSuchBucket")
}

fn failed(error: object_store::Error) -> Error {
    use object_store::Error::{Generic, NotFound, PermissionDenied, Unauthenticated};
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let local = causes.filter_map(|cause| cause.downcast_ref::<std::io::Error>()).last();
    let kind = match &error {
        NotFound { .. } => ErrorKind::NotFound,
        PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::PermissionDenied,
        Generic { store: "S3", .. } => ErrorKind::Unavailable,
        _ => local.map_or(ErrorKind::Io, |cause| cause.kind().into()),
    };
    let message = error.to_string();
    let cause = root_cause(&error);
    let message = if message.contains(&cause) { message } else { format!("{message}: {cause}") };
    let message = strip_request_details(&message);
    match PERMANENT_ERRORS.iter().find(|(words, ..)| message.contains(words)) {
        Some(&(_, kind, what, remedy)) => {
            Error::new(kind, format!("{what}: {message}")).with_remedy(remedy)
        }
        None => Error::new(kind, message),
    }
}

/// S3 follows the code and message of an error with parts of the request, such as its session token.
fn strip_request_details(message: &str) -> String {
    let Some((before, answer)) = message.split_once('<') else { return message.into() };
    let field = |name: &str| Some(answer.split_once(name)?.1.split('<').next()?.trim());
    let said: Vec<_> = ["Code>", "Message>"].into_iter().filter_map(field).collect();
    format!("{before}{}", said.join(": "))
}

const REGION: &str = "set AWS_REGION to the bucket's region";

/// The failures that no later try would mend, by words of S3's answer or of the client's error.
const PERMANENT_ERRORS: &[(&str, ErrorKind, &str, &str)] = {
    use ErrorKind::{InvalidInput, NotFound, PermissionDenied};
    &[
        ("redirect without LOCATION", InvalidInput, "the region is wrong", REGION),
        ("AuthorizationHeaderMalformed", InvalidInput, "the region is wrong", REGION),
        ("IllegalLocationConstraint", InvalidInput, "the region is wrong", REGION),
        ("NoSuchBucket", NotFound, "there is no such bucket", "make it, or correct its name"),
        (
            "ExpiredToken",
            PermissionDenied,
            "the credentials have expired",
            "renew AWS_SESSION_TOKEN",
        ),
        (
            "URL scheme is not allowed",
            InvalidInput,
            "the endpoint has no TLS",
            "set AWS_ALLOW_HTTP=true",
        ),
        (
            "invalid peer certificate",
            PermissionDenied,
            "the endpoint is not trusted",
            "add its authority to the host's",
        ),
    ]
};
