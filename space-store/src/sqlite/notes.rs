//! Notes, ranked by SQLite's full-text search.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use rusqlite::{Row, Transaction, TransactionBehavior::Immediate, params};
use serde_json::json;
use space_core::{Error, ErrorKind, Note, NoteStore, Query, Result};

use super::Sqlite;

/// `note_words` has the latest version of each note, under its id.
pub(super) const SCHEMA: &str = "
    CREATE TABLE notes (
        id INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, notebook TEXT NOT NULL,
        key TEXT NOT NULL, version INTEGER NOT NULL, is_latest INTEGER NOT NULL, author TEXT,
        nanoseconds INTEGER NOT NULL, size INTEGER NOT NULL, tags TEXT NOT NULL, text TEXT NOT NULL
    ) STRICT;
    CREATE UNIQUE INDEX note_keys ON notes (namespace, notebook, key, version, size);
    CREATE VIRTUAL TABLE note_words USING fts5 (
        key, tags, text, content = '', contentless_delete = 1,
        tokenize = 'porter unicode61 remove_diacritics 2'
    );";

const COLUMNS: &str = "notebook, notes.key, notes.text, notes.tags, version, author, nanoseconds";
const THE_NOTE: &str = "namespace = ?1 AND notebook = ?2 AND key = ?3";
pub(crate) const MAX_VERSIONS: u64 = 100;
/// What all versions in a notebook may add up to.
pub(crate) const MAX_BYTES: i64 = 256 << 20;
/// What a version counts for, beside its text.
const OVERHEAD: usize = 1024;

pub(crate) fn size(text: &str, tags: &[String]) -> i64 {
    (text.len() + tags.concat().len() + OVERHEAD).try_into().unwrap_or(MAX_BYTES)
}

pub(crate) fn nanoseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().try_into().unwrap_or(i64::MAX)
}

fn note(row: &Row<'_>) -> rusqlite::Result<Note> {
    let text = |column| row.get::<_, String>(column);
    let mut note = Note::new(text(0)?, text(1)?, text(2)?);
    note.tags = serde_json::from_str(&text(3)?).unwrap_or_default();
    (note.version, note.author) = (row.get(4)?, row.get(5)?);
    note.time = UNIX_EPOCH + Duration::from_nanos(row.get(6)?);
    Ok(note)
}

fn unlist(db: &Transaction<'_>, name: [&str; 3]) -> rusqlite::Result<usize> {
    let latest = format!("SELECT id FROM notes WHERE {THE_NOTE} AND is_latest");
    db.execute(&format!("DELETE FROM note_words WHERE rowid IN ({latest})"), name)?;
    db.execute(&format!("UPDATE notes SET is_latest = 0 WHERE id IN ({latest})"), name)
}

#[async_trait]
impl NoteStore for Sqlite {
    async fn write(&self, namespace: &str, note: Note, expected: Option<u64>) -> Result<u64> {
        let namespace = namespace.to_owned();
        let Note { notebook, key, text, tags, author, time, .. } = note;
        let time = nanoseconds(time);
        let write = move |db: &rusqlite::Connection| {
            let db = Transaction::new_unchecked(db, Immediate)?;
            let name = [&*namespace, &notebook, &key];
            let latest = format!("SELECT coalesce(max(version), 0) FROM notes WHERE {THE_NOTE}");
            let latest: u64 = db.query_row(&latest, name, |row| row.get(0))?;
            if let Some(expected) = expected.filter(|expected| *expected != latest) {
                let message = format!("the note {key:?} has version {latest}, and not {expected}");
                return Ok(Err(Error::new(ErrorKind::Conflict, message)));
            }
            unlist(&db, name)?;
            let oldest = (latest + 1).saturating_sub(MAX_VERSIONS);
            db.execute(
                &format!("DELETE FROM notes WHERE {THE_NOTE} AND version <= {oldest}"),
                name,
            )?;
            let used =
                "SELECT coalesce(sum(size), 0) FROM notes WHERE namespace = ? AND notebook = ?";
            let used: i64 = db.query_row(used, [&namespace, &notebook], |row| row.get(0))?;
            let size = size(&text, &tags);
            if used + size > MAX_BYTES {
                let message = format!("the notebook {notebook} is at its limit of 256 MiB");
                return Ok(Err(
                    Error::new(ErrorKind::QuotaExceeded, message).with_remedy("remove notes")
                ));
            }
            db.execute(
                "INSERT INTO notes VALUES (NULL, ?, ?, ?, ?, 1, ?, ?, ?, ?, ?)",
                params![
                    namespace,
                    notebook,
                    key,
                    latest + 1,
                    author,
                    time,
                    size,
                    json!(tags).to_string(),
                    text
                ],
            )?;
            db.execute(
                "INSERT INTO note_words (rowid, key, tags, text) VALUES (?, ?, ?, ?)",
                params![db.last_insert_rowid(), key, tags.join(" "), text],
            )?;
            db.commit().map(|()| Ok(latest + 1))
        };
        self.with(write).await?
    }

    async fn read(
        &self,
        namespace: &str,
        notebook: &str,
        key: &str,
        limit: u32,
    ) -> Result<Vec<Note>> {
        let name = [namespace, notebook, key].map(String::from);
        let read = format!(
            "SELECT {COLUMNS} FROM notes WHERE {THE_NOTE} ORDER BY version DESC LIMIT {limit}"
        );
        self.with(move |db| db.prepare(&read)?.query_map(name, note)?.collect()).await
    }

    async fn remove(&self, namespace: &str, notebook: &str, key: &str) -> Result<()> {
        let name = [namespace, notebook, key].map(String::from);
        self.with(move |db| {
            let db = Transaction::new_unchecked(db, Immediate)?;
            unlist(&db, name.each_ref().map(String::as_str))?;
            db.execute(&format!("DELETE FROM notes WHERE {THE_NOTE}"), name)?;
            db.commit()
        })
        .await
    }

    async fn search(&self, namespace: &str, query: Query) -> Result<Vec<Note>> {
        // In quotes, a word is never an operator.
        let words = query.text.split(|it: char| it.is_whitespace() || it.is_control() || it == '"');
        let words: Vec<_> =
            words.filter(|it| !it.is_empty()).map(|it| format!("\"{it}\"")).collect();
        let (source, order) = match words.is_empty() {
            true => ("notes WHERE ?4 = '' AND is_latest", "id DESC"),
            false => (
                "note_words CROSS JOIN notes ON id = note_words.rowid WHERE note_words MATCH ?4",
                "bm25(note_words, 3, 2, 1), id DESC",
            ),
        };
        let search = format!(
            "SELECT {COLUMNS} FROM {source} AND namespace = ?1
                AND notebook IN (SELECT value FROM json_each(?2))
                AND NOT EXISTS (SELECT value FROM json_each(?3) EXCEPT SELECT value FROM json_each(notes.tags))
            ORDER BY {order} LIMIT {}",
            query.limit
        );
        let [notebooks, tags] = [query.notebooks, query.tags].map(|list| json!(list).to_string());
        let values = [namespace.to_owned(), notebooks, tags, words.join(" OR ")];
        self.with(move |db| db.prepare(&search)?.query_map(values, note)?.collect()).await
    }

    async fn notebooks(&self, namespace: &str) -> Result<Vec<String>> {
        let list = "SELECT DISTINCT notebook FROM notes WHERE namespace = ? ORDER BY notebook";
        let namespace = [namespace.to_owned()];
        self.with(move |db| db.prepare(list)?.query_map(namespace, |row| row.get(0))?.collect())
            .await
    }
}
