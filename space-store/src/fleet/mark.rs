//! Makes sure that all members of a cluster have the same bucket.
//!
//! The first puts an object with a random name there, and then that name in the database.

use space_core::{Document, Error, ErrorKind, Result, StateStore};

use crate::{
    Postgres,
    transfer::{Bucket, TransferStore},
};

const KIND: &str = "bucket-mark";
/// The first line of the object is its format.
const CONTENT: &str =
    "space-mark 1\nThe members of a SPACE cluster know their bucket by this. Keep it.\n";

impl Postgres {
    /// Fails unless `bucket` is the one that this database's cluster has used.
    pub async fn check_mark(&self, bucket: &Bucket) -> Result<()> {
        let mark = loop {
            if let Some(mark) = self.get(KIND, "").await? {
                break mark.body;
            }
            let key = format!("marks/{}", super::token());
            bucket.put(&key, CONTENT.into()).await?;
            match self.write(Document::new(KIND, "", 1, &key)).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    bucket.delete(vec![key]).await?
                }
                written => return written,
            }
        };
        if bucket.has(&mark).await? {
            return Ok(());
        }
        let message = format!("it is not the one that the other members use: it lacks {mark}");
        Err(Error::new(ErrorKind::InvalidInput, message).with_remedy(
            "give each the same bucket and prefix, and if that has moved, copy all of it",
        ))
    }
}
