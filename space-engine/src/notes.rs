//! Notes, within the permissions of whoever asks.

use std::sync::Arc;

use space_api::{
    Caller,
    requests::{OnNote, PutNote, SearchNotes},
};
use space_core::{Aspect, Error, ErrorKind, Name, Note, NoteStore, Query, Result};
use space_net::Rights;

use crate::access::Access;

pub(crate) const MAX_TEXT: usize = 1 << 20;
const MAX_KEY: usize = 256;
const MAX_TAGS: usize = 64;
const MAX_WORDS: usize = 4096;
const MAX_FOUND: u32 = 1000;
const VERSIONS: u32 = 100;

#[derive(Debug)]
pub(crate) struct Notes {
    pub(crate) store: Arc<dyn NoteStore>,
    pub(crate) access: Arc<Access>,
}

impl Notes {
    pub(crate) fn for_caller(&self, caller: &Caller) -> Result<NoteClient> {
        Ok(NoteClient {
            store: self.store.clone(),
            namespace: caller.namespace.clone(),
            author: caller.agent.as_ref().map(Name::to_string),
            rights: self.access.rights_of(caller)?,
        })
    }

    pub(crate) fn for_guest(&self, namespace: Name, author: String, rights: Rights) -> NoteClient {
        let store = self.store.clone();
        NoteClient { store, namespace, author: Some(author), rights: Some(rights) }
    }
}

/// The notes, as one caller or one guest may use them now.
pub(crate) struct NoteClient {
    store: Arc<dyn NoteStore>,
    namespace: Name,
    author: Option<String>,
    /// `None` for the operator.
    rights: Option<Rights>,
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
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

impl NoteClient {
    fn check(&self, aspect: Aspect, notebook: &Name) -> Result<()> {
        let verb = if aspect == Aspect::ReadNotes { "read" } else { "written" };
        let checked = self.rights.iter().try_for_each(|it| it.check(aspect, notebook.as_str()));
        checked.map_err(|why| {
            let message = format!("the notebook {notebook} cannot be {verb}: {why}");
            Error::new(ErrorKind::PermissionDenied, message)
        })
    }

    pub(crate) async fn put(
        self,
        PutNote { notebook, key, text, tags, if_version }: PutNote,
    ) -> Result<u64> {
        self.check(Aspect::WriteNotes, &notebook.parse()?)?;
        check_line("key", &key).and(check_tags(&tags))?;
        if text.len() > MAX_TEXT {
            return Err(invalid("a note has at most 1 MiB"));
        }
        let mut note = Note::new(notebook, key, text);
        (note.tags, note.author) = (tags, self.author);
        self.store.write(self.namespace.as_str(), note, if_version).await
    }

    async fn read(self, OnNote { notebook, key }: OnNote, limit: u32) -> Result<Vec<Note>> {
        self.check(Aspect::ReadNotes, &notebook).and(check_line("key", &key))?;
        let notes =
            self.store.read(self.namespace.as_str(), notebook.as_str(), &key, limit).await?;
        let missing = || format!("the notebook {notebook} has no note {key:?}");
        if notes.is_empty() { Err(Error::new(ErrorKind::NotFound, missing())) } else { Ok(notes) }
    }

    pub(crate) async fn get(self, request: OnNote) -> Result<Note> {
        Ok(self.read(request, 1).await?.swap_remove(0))
    }

    pub(crate) async fn versions(self, request: OnNote) -> Result<Vec<Note>> {
        self.read(request, VERSIONS).await
    }

    pub(crate) async fn remove(self, OnNote { notebook, key }: OnNote) -> Result<()> {
        self.check(Aspect::WriteNotes, &notebook).and(check_line("key", &key))?;
        self.store.remove(self.namespace.as_str(), notebook.as_str(), &key).await
    }

    pub(crate) async fn notebooks(&self) -> Result<Vec<String>> {
        let mut all = self.store.notebooks(self.namespace.as_str()).await?;
        all.retain(|name| self.rights.iter().all(|it| it.check(Aspect::ReadNotes, name).is_ok()));
        Ok(all)
    }

    pub(crate) async fn search(self, request: SearchNotes) -> Result<Vec<Note>> {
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
        self.store.search(self.namespace.as_str(), query).await
    }
}
