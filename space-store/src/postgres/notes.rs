//! Notes, ranked by PostgreSQL's full-text search.

use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use space_core::{Note, NoteStore, Query, Result};

use super::{Postgres, change, sql};
use crate::sqlite::notes::{MAX_BYTES, MAX_VERSIONS, nanoseconds, size};

/// How much of a note's text is searched, as all its words must fit in 1 MiB of index.
const INDEXED: usize = 384 << 10;

type Row = (String, String, Vec<u8>, Vec<String>, i64, Option<String>, i64);

fn note((notebook, key, text, tags, version, author, time): Row) -> Note {
    let mut note = Note::new(notebook, key, String::from_utf8_lossy(&text));
    (note.tags, note.version, note.author) = (tags, version.cast_unsigned(), author);
    note.time = UNIX_EPOCH + Duration::from_nanos(time.cast_unsigned());
    note
}

/// Without the punctuation by which PostgreSQL would take `a/b.rs` for one word, or `<b>` for none.
fn words(text: &str) -> String {
    let text = &text[..text.floor_char_boundary(INDEXED)];
    text.replace(|it: char| it.is_ascii_punctuation() || it.is_control(), " ")
}

#[async_trait]
impl NoteStore for Postgres {
    async fn write(&self, namespace: &str, note: Note, expected: Option<u64>) -> Result<u64> {
        let write = "SELECT space.write_note(ROW(0, $2, $3, $4, 0, $5, $6, $7, $8, $9,
                setweight(to_tsvector('english', $10), 'A') || setweight(to_tsvector('english', $11), 'B')
                    || setweight(to_tsvector('english', $12), 'C')), $13, $14, $15)
            WHERE space.has_lease($1)";
        let written: Vec<(i64,)> = sql!(
            self,
            write,
            &self.writer,
            namespace,
            &note.notebook,
            &note.key,
            &note.author,
            nanoseconds(note.time),
            size(&note.text, &note.tags),
            &note.tags,
            note.text.as_bytes(),
            words(&note.key),
            words(&note.tags.join(" ")),
            words(&note.text),
            expected.map(u64::cast_signed),
            MAX_VERSIONS.cast_signed(),
            MAX_BYTES,
        )
        .await?;
        Ok(written[0].0.cast_unsigned())
    }

    async fn read(
        &self,
        namespace: &str,
        notebook: &str,
        key: &str,
        limit: u32,
    ) -> Result<Vec<Note>> {
        let read =
            "SELECT notebook, key, content, tags, version, author, nanoseconds FROM space.notes
            WHERE (namespace, notebook, key) = ($1, $2, $3) ORDER BY version DESC LIMIT $4";
        let rows = sql!(self, read, namespace, notebook, key, i64::from(limit)).await?;
        Ok(rows.into_iter().map(note).collect())
    }

    async fn remove(&self, namespace: &str, notebook: &str, key: &str) -> Result<()> {
        let remove = "DELETE FROM space.notes
            WHERE (SELECT space.has_lease($1)) AND (namespace, notebook, key) = ($2, $3, $4)";
        change!(self, remove, &self.writer, namespace, notebook, key).await.map(drop)
    }

    async fn search(&self, namespace: &str, query: Query) -> Result<Vec<Note>> {
        let search = "SELECT notebook, key, content, tags, version, author, nanoseconds
            FROM space.notes,
                CAST(replace(plainto_tsquery('english', $4)::text, ' & ', ' | ') AS tsquery) AS wanted
            WHERE namespace = $1 AND notebook = ANY ($2) AND tags @> $3 AND words IS NOT NULL
                AND ($5 OR words @@ wanted)
            ORDER BY CASE WHEN NOT $5 THEN ts_rank(words, wanted, 1) END DESC, id DESC LIMIT $6";
        let Query { notebooks, tags, text, limit, .. } = query;
        let words = words(&text);
        let is_blank = text.trim().is_empty();
        let limit = i64::from(limit);
        let rows = sql!(self, search, namespace, notebooks, tags, words, is_blank, limit).await?;
        Ok(rows.into_iter().map(note).collect())
    }

    async fn notebooks(&self, namespace: &str) -> Result<Vec<String>> {
        let list =
            "SELECT DISTINCT notebook FROM space.notes WHERE namespace = $1 ORDER BY notebook";
        Ok(sql!(self, list, namespace).await?.into_iter().map(|(name,)| name).collect())
    }
}
