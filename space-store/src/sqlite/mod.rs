pub(crate) mod notes;

use std::{
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};
use space_core::{Document, Error, ErrorKind, Result, StateStore, blocking, lock};

const VERSION: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE documents (
        kind TEXT NOT NULL, id TEXT NOT NULL, generation INTEGER NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (kind, id)
    ) STRICT;";

/// Desired state and notes in one SQLite file.
#[derive(Debug)]
pub struct Sqlite(Arc<Mutex<Connection>>);

impl Sqlite {
    /// Opens the database at `path`, which is made if need be. This blocks.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            // It has the secret that signs tokens. SQLite gives its other files the same mode.
            match File::options().write(true).create_new(true).mode(0o600).open(path) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(error.into());
                }
                made => drop(made),
            }
            let connection = Connection::open(path).map_err(failed)?;
            let version = connection.pragma_query_value(None, "user_version", |row| row.get(0));
            let version: u32 = version.map_err(failed)?;
            if version > VERSION {
                let message =
                    format!("it has format {version}, and this release reads format {VERSION}");
                return Err(
                    Error::new(ErrorKind::Incompatible, message).with_remedy("use a newer release")
                );
            }
            connection
                .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
                .map_err(failed)?;
            if version == 0 {
                let tables = [SCHEMA, notes::SCHEMA].concat();
                let make = format!("BEGIN; {tables} PRAGMA user_version = {VERSION}; COMMIT");
                connection.execute_batch(&make).map_err(failed)?;
            }
            Ok(Self(Arc::new(Mutex::new(connection))))
        };
        open().map_err(|error| error.during(format!("cannot open {}", path.display())))
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = self.0.clone();
        blocking(move || work(&lock(&connection))).await.map_err(failed)
    }
}

#[async_trait]
impl StateStore for Sqlite {
    async fn write(&self, document: Document) -> Result<()> {
        let stale = stale(&document);
        let Document { kind, id, generation, body, .. } = document;
        let statement = match generation {
            1 => "INSERT INTO documents VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING",
            _ => {
                "UPDATE documents SET generation = ?3, body = ?4 WHERE kind = ?1 AND id = ?2 AND generation = ?3 - 1"
            }
        };
        let written =
            self.with(move |db| db.execute(statement, params![kind, id, generation, body]));
        if written.await? == 1 { Ok(()) } else { Err(stale) }
    }

    async fn remove(&self, document: Document) -> Result<()> {
        let stale = stale(&document);
        let Document { kind, id, generation, .. } = document;
        let other = self.with(move |db| {
            db.execute(
                "DELETE FROM documents WHERE kind = ? AND id = ? AND generation = ?",
                params![kind, id, generation],
            )?;
            db.query_row(
                "SELECT 1 FROM documents WHERE kind = ? AND id = ?",
                [kind, id],
                |_| Ok(()),
            )
            .optional()
        });
        other.await?.map_or(Ok(()), |()| Err(stale))
    }

    async fn list(&self, kind: &str) -> Result<Vec<Document>> {
        let kind = kind.to_owned();
        self.with(move |db| {
            let mut rows = db
                .prepare("SELECT id, generation, body FROM documents WHERE kind = ? ORDER BY id")?;
            let document = |row: &rusqlite::Row<'_>| {
                Ok(Document::new(
                    &kind,
                    row.get::<_, String>(0)?,
                    row.get(1)?,
                    row.get::<_, String>(2)?,
                ))
            };
            rows.query_map([&kind], document)?.collect()
        })
        .await
    }

    async fn get(&self, kind: &str, id: &str) -> Result<Option<Document>> {
        let kind = kind.to_owned();
        let id = id.to_owned();
        self.with(move |db| {
            let get = "SELECT generation, body FROM documents WHERE kind = ? AND id = ?";
            let document = |row: &rusqlite::Row<'_>| {
                Ok(Document::new(&kind, &id, row.get(0)?, row.get::<_, String>(1)?))
            };
            db.query_row(get, [&kind, &id], document).optional()
        })
        .await
    }
}

pub(crate) fn stale(Document { kind, id, generation, .. }: &Document) -> Error {
    Error::new(
        ErrorKind::Conflict,
        format!("generation {generation} of the {kind} {id} is out of date"),
    )
}

fn failed(error: rusqlite::Error) -> Error {
    let kind = match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => ErrorKind::StorageFull,
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => ErrorKind::Corrupt,
        Some(ErrorCode::DatabaseBusy) => ErrorKind::Busy,
        _ => ErrorKind::Io,
    };
    Error::new(kind, format!("the state database failed: {error}"))
}
