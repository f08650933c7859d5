//! What agents have learned, kept apart from any sandbox.

use std::{fmt, time::SystemTime};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Result, schema::Time};

/// Where notes are kept. Each tenant's `namespace` has notebooks, and each notebook has keys.
///
/// The runtime has checked sizes and permissions. A change that has returned survives a power cut.
#[async_trait]
pub trait NoteStore: fmt::Debug + Send + Sync {
    /// Stores `note` as the next version under its key, and returns that version. The first is 1.
    ///
    /// If the latest version is not the `expected` one, where 0 is none, this fails with
    /// [`Conflict`](crate::ErrorKind::Conflict) and changes nothing.
    async fn write(&self, namespace: &str, note: Note, expected: Option<u64>) -> Result<u64>;

    /// Up to `limit` versions of a note, the latest first.
    async fn read(
        &self,
        namespace: &str,
        notebook: &str,
        key: &str,
        limit: u32,
    ) -> Result<Vec<Note>>;

    /// Removes all versions of a note. One that does not exist is no error.
    async fn remove(&self, namespace: &str, notebook: &str, key: &str) -> Result<()>;

    /// The latest versions that match, the best first.
    async fn search(&self, namespace: &str, query: Query) -> Result<Vec<Note>>;

    /// The notebooks that have a note, in order.
    async fn notebooks(&self, namespace: &str) -> Result<Vec<String>>;
}

/// One version of a note.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Note {
    /// Where it is kept.
    pub notebook: String,
    /// What it is known by there.
    pub key: String,
    /// What it says.
    pub text: String,
    /// Its tags.
    pub tags: Vec<String>,
    /// How many times it has been written.
    pub version: u64,
    /// The agent that wrote it, or else the sandbox. `None` is the operator.
    pub author: Option<String>,
    /// When it was written.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Time")]
    pub time: SystemTime,
}

impl Note {
    /// A note that is written now, and has no version yet.
    pub fn new(
        notebook: impl Into<String>,
        key: impl Into<String>,
        text: impl Into<String>,
    ) -> Self {
        let notebook = notebook.into();
        let key = key.into();
        let text = text.into();
        Self {
            notebook,
            key,
            text,
            tags: Vec::new(),
            version: 0,
            author: None,
            time: SystemTime::now(),
        }
    }
}

/// What a [`NoteStore`] is searched for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Query {
    /// The only notebooks to look in.
    pub notebooks: Vec<String>,
    /// Words in no special syntax, of which a note's key, tags or text must have some. Without any,
    /// all notes match and the latest is the best.
    pub text: String,
    /// A note must have all of these.
    pub tags: Vec<String>,
    /// The most notes to give.
    pub limit: u32,
}
