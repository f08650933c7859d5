//! Notes, within the permissions of whoever asks.

pub(super) mod http;

use std::sync::Arc;

use space_core::{Aspect, Error, ErrorKind, Name, Note, NoteStore, Query, Result};
use space_net::Rights;

use super::Caller;
use crate::api::requests::{Nothing, OnNote, PutNote, SearchNotes};

const MAX_TEXT: usize = 1 << 20;
const MAX_KEY: usize = 256;
const MAX_TAGS: usize = 64;
const MAX_WORDS: usize = 4096;
const MAX_FOUND: u32 = 1000;
const VERSIONS: u32 = 100;

/// The notes, as one caller or one guest may use them now.
struct Reader {
    memory: Arc<dyn NoteStore>,
    namespace: Name,
    author: Option<String>,
    /// `None` for the operator.
    rights: Option<Rights>,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn check_line(what: &str, text: &str) -> Result<()> {
    match (1..=MAX_KEY).contains(&text.len()) && !text.contains(char::is_control) {
        true => Ok(()),
        false => Err(invalid(format!("a {what} is one line of 1 to {MAX_KEY} bytes"))),
    }
}

fn check_tags(tags: &[String]) -> Result<()> {
    if tags.len() > MAX_TAGS {
        return Err(invalid(format!("a note has at most {MAX_TAGS} tags")));
    }
    tags.iter().try_for_each(|tag| check_line("tag", tag))
}

impl Reader {
    fn check(&self, aspect: Aspect, notebook: &Name) -> Result<()> {
        let verb = if aspect == Aspect::ReadNotes { "read" } else { "written" };
        let checked = self.rights.iter().try_for_each(|it| it.check(aspect, notebook.as_str()));
        checked.map_err(|why| {
            let message = format!("the notebook {notebook} cannot be {verb}: {why}");
            Error::new(ErrorKind::PermissionDenied, message)
        })
    }

    async fn put(self, PutNote { notebook, key, text, tags, if_version }: PutNote) -> Result<u64> {
        self.check(Aspect::WriteNotes, &notebook.parse()?)?;
        check_line("key", &key).and(check_tags(&tags))?;
        if text.len() > MAX_TEXT {
            return Err(invalid("a note has at most 1 MiB"));
        }
        let mut note = Note::new(notebook, key, text);
        (note.tags, note.author) = (tags, self.author);
        self.memory.write(self.namespace.as_str(), note, if_version).await
    }

    async fn read(self, OnNote { notebook, key }: OnNote, limit: u32) -> Result<Vec<Note>> {
        self.check(Aspect::ReadNotes, &notebook).and(check_line("key", &key))?;
        let notes =
            self.memory.read(self.namespace.as_str(), notebook.as_str(), &key, limit).await?;
        let missing = || format!("the notebook {notebook} has no note {key:?}");
        if notes.is_empty() { Err(Error::new(ErrorKind::NotFound, missing())) } else { Ok(notes) }
    }

    async fn get(self, request: OnNote) -> Result<Note> {
        Ok(self.read(request, 1).await?.swap_remove(0))
    }

    async fn remove(self, OnNote { notebook, key }: OnNote) -> Result<()> {
        self.check(Aspect::WriteNotes, &notebook).and(check_line("key", &key))?;
        self.memory.remove(self.namespace.as_str(), notebook.as_str(), &key).await
    }

    async fn notebooks(&self) -> Result<Vec<String>> {
        let mut all = self.memory.notebooks(self.namespace.as_str()).await?;
        all.retain(|name| self.rights.iter().all(|it| it.check(Aspect::ReadNotes, name).is_ok()));
        Ok(all)
    }

    async fn search(self, request: SearchNotes) -> Result<Vec<Note>> {
        let SearchNotes { text, notebooks, tags, limit } = request;
        notebooks.iter().try_for_each(|name| self.check(Aspect::ReadNotes, &name.parse()?))?;
        check_tags(&tags)?;
        if text.len() > MAX_WORDS || limit > Some(MAX_FOUND) {
            return Err(invalid(format!(
                "a search has at most {MAX_WORDS} bytes and {MAX_FOUND} results"
            )));
        }
        let mut query = Query::default();
        query.notebooks = if notebooks.is_empty() { self.notebooks().await? } else { notebooks };
        (query.text, query.tags, query.limit) = (text, tags, limit.unwrap_or(20));
        self.memory.search(self.namespace.as_str(), query).await
    }
}

impl Caller {
    fn reader(&self) -> Result<Reader> {
        let (memory, namespace) = (self.memory.clone(), self.namespace.clone());
        Ok(Reader {
            memory,
            namespace,
            author: self.agent.as_ref().map(Name::to_string),
            rights: self.own_rights()?,
        })
    }

    pub(crate) async fn put_note(self, request: PutNote) -> Result<u64> {
        self.reader()?.put(request).await
    }

    pub(crate) async fn note(self, request: OnNote) -> Result<Note> {
        self.reader()?.get(request).await
    }

    pub(crate) async fn note_versions(self, request: OnNote) -> Result<Vec<Note>> {
        self.reader()?.read(request, VERSIONS).await
    }

    pub(crate) async fn remove_note(self, request: OnNote) -> Result<()> {
        self.reader()?.remove(request).await
    }

    pub(crate) async fn search_notes(self, request: SearchNotes) -> Result<Vec<Note>> {
        self.reader()?.search(request).await
    }

    pub(crate) async fn notebooks(self, _: Nothing) -> Result<Vec<String>> {
        self.reader()?.notebooks().await
    }
}
