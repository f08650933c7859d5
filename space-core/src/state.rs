use std::fmt;

use async_trait::async_trait;

use crate::Result;

/// Where desired state is kept: small documents, each fenced by a generation.
///
/// A change that has returned survives a power cut.
#[async_trait]
pub trait StateStore: fmt::Debug + Send + Sync {
    /// Stores `document` in place of its previous generation. Generation 1 is a new document.
    ///
    /// If any other generation is stored, or none, this fails with
    /// [`Conflict`](crate::ErrorKind::Conflict) and changes nothing.
    async fn write(&self, document: Document) -> Result<()>;

    /// Removes the document of this kind and id, fenced by its generation as a write is. One that
    /// does not exist is no error.
    async fn remove(&self, document: Document) -> Result<()>;

    /// Every document of a kind, in order of id.
    async fn list(&self, kind: &str) -> Result<Vec<Document>>;

    /// One document, if there is one of this kind and id.
    async fn get(&self, kind: &str, id: &str) -> Result<Option<Document>> {
        Ok(self.list(kind).await?.into_iter().find(|document| document.id == id))
    }
}

/// One entry of a [`StateStore`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Document {
    /// What it describes, such as `sandbox`.
    pub kind: String,
    /// Which one of that kind.
    pub id: String,
    /// How many times it has been written.
    pub generation: u64,
    /// Its content, as JSON.
    pub body: String,
}

impl Document {
    /// A document with these parts.
    pub fn new(
        kind: impl Into<String>,
        id: impl ToString,
        generation: u64,
        body: impl Into<String>,
    ) -> Self {
        Self { kind: kind.into(), id: id.to_string(), generation, body: body.into() }
    }
}
