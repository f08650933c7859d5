//! What agents have learned.

use space_api::{
    Pending, op,
    requests::{self, Nothing, OnNote},
};
use space_core::{Note, Result};

use crate::Runtime;

/// The notes of a namespace, in notebooks such as one for each agent and one for the team.
///
/// They are no part of a sandbox, so no rewind or removal touches them. A notebook is named as a
/// sandbox is, and exists while it has a note. An agent uses those that its ceiling names, and a guest
/// reaches its own at `http://space.internal/notes`.
#[derive(Clone, Debug)]
pub struct Notes(Runtime);

impl Runtime {
    /// The notes of the namespace.
    pub fn notes(&self) -> Notes {
        Notes(self.clone())
    }
}

impl Notes {
    /// Writes the next version of a note. A key is one line of up to 256 bytes, and a text has up to
    /// 1 MiB. Await it for the version.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// runtime.notes().put("team", "build", "Run make with -j2.").tag("tips").await?;
    /// let found = runtime.notes().search("make").notebook("team").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `QuotaExceeded` if the notebook is full, and `PermissionDenied` if an agent may not write the notebook.
    pub fn put(&self, notebook: &str, key: &str, text: impl Into<String>) -> PutNote {
        let notebook = notebook.into();
        let key = key.into();
        let text = text.into();
        let request = requests::PutNote { notebook, key, text, tags: Vec::new(), if_version: None };
        PutNote { runtime: self.0.clone(), request }
    }

    /// The latest version of a note.
    pub async fn get(&self, notebook: &str, key: &str) -> Result<Note> {
        self.0.call::<op::GetNote>(on(notebook, key)?).await
    }

    /// Its last 100 versions, the latest first.
    pub async fn versions(&self, notebook: &str, key: &str) -> Result<Vec<Note>> {
        self.0.call::<op::ListNoteVersions>(on(notebook, key)?).await
    }

    /// Removes all versions of a note.
    pub async fn remove(&self, notebook: &str, key: &str) -> Result<()> {
        self.0.call::<op::RemoveNote>(on(notebook, key)?).await
    }

    /// Finds the notes that have any of these words, the best first. Without words it lists the latest.
    pub fn search(&self, words: impl Into<String>) -> SearchNotes {
        let request = requests::SearchNotes { text: words.into(), ..Default::default() };
        SearchNotes { runtime: self.0.clone(), request }
    }

    /// The notebooks that can be read.
    pub async fn notebooks(&self) -> Result<Vec<String>> {
        self.0.call::<op::ListNotebooks>(Nothing {}).await
    }
}

fn on(notebook: &str, key: &str) -> Result<OnNote> {
    Ok(OnNote { notebook: notebook.parse()?, key: key.into() })
}

/// The request of [`Notes::put`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct PutNote {
    runtime: Runtime,
    request: requests::PutNote,
}

impl PutNote {
    /// Adds one of up to 64 tags, which is written as a key is.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.request.tags.push(tag.into());
        self
    }

    /// Fails with [`Conflict`](crate::ErrorKind::Conflict) unless this is the latest version, where 0
    /// is none.
    pub fn if_version(mut self, version: u64) -> Self {
        self.request.if_version = Some(version);
        self
    }
}

impl IntoFuture for PutNote {
    type Output = Result<u64>;
    type IntoFuture = Pending<u64>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.runtime.call::<op::WriteNote>(self.request).await })
    }
}

/// The request of [`Notes::search`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct SearchNotes {
    runtime: Runtime,
    request: requests::SearchNotes,
}

impl SearchNotes {
    /// Adds a notebook to look in. By default it looks in all that can be read.
    pub fn notebook(mut self, notebook: impl Into<String>) -> Self {
        self.request.notebooks.push(notebook.into());
        self
    }

    /// Adds a tag that the notes must have.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.request.tags.push(tag.into());
        self
    }

    /// The most notes to give, up to 1000. By default 20.
    pub fn limit(mut self, limit: u32) -> Self {
        self.request.limit = Some(limit);
        self
    }
}

impl IntoFuture for SearchNotes {
    type Output = Result<Vec<Note>>;
    type IntoFuture = Pending<Vec<Note>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.runtime.call::<op::SearchNotes>(self.request).await })
    }
}
