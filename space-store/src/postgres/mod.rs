mod notes;

use std::{fmt, time::Duration};

use async_trait::async_trait;
use space_core::{Document, Error, ErrorKind, IsolationLevel, Result, StateStore, Wall};
use sqlx::{
    ConnectOptions, Connection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};

use crate::sqlite::stale;

/// The format of a database is the number of these that it has had.
const MIGRATIONS: [&str; 3] =
    [include_str!("1-state.sql"), include_str!("2-cluster.sql"), include_str!("3-prefetches.sql")];
/// How long a call waits for a connection, and then for its answer.
const TIMEOUTS: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(30)];
const CONNECTIONS: u32 = 8;

/// A statement with its values. It gives a `Vec` of rows, each a tuple.
macro_rules! sql {
    ($db:expr, $text:expr $(, $value:expr)* $(,)?) => {
        $crate::postgres::answer(sqlx::query_as($text)$(.bind($value))*.fetch_all(&$db.pool))
    };
}

/// A statement with its values. It gives the number of rows that it changed.
macro_rules! change {
    ($db:expr, $text:expr $(, $value:expr)* $(,)?) => {
        futures::TryFutureExt::map_ok(
            $crate::postgres::answer(sqlx::query($text)$(.bind($value))*.execute(&$db.pool)),
            |done| done.rows_affected(),
        )
    };
}
pub(crate) use change;
pub(crate) use sql;

/// The isolation that a control plane was told to insist on.
#[derive(Clone, Debug, Default)]
pub struct Requirement {
    /// The least level.
    pub level: Option<IsolationLevel>,
    /// The kinds of confinement.
    pub walls: Vec<Wall>,
}

/// Desired state and notes in the schema `space` of a PostgreSQL database, version 13 or later.
///
/// While the database is away, calls fail with [`ErrorKind::Unavailable`].
#[derive(Clone)]
pub struct Postgres {
    pub(crate) pool: PgPool,
    /// The node whose lease each write needs.
    pub(crate) writer: Option<String>,
    /// What a node must have for this handle to place a sandbox on it.
    pub(crate) required: Requirement,
}

impl Postgres {
    /// Connects to `postgres://USER:PASSWORD@HOST/DATABASE`, and makes or migrates the schema.
    ///
    /// The URL takes libpq's `sslmode` and `sslrootcert`, whose authorities are trusted beside the
    /// host's. What it leaves out comes from the `PG` variables.
    pub async fn connect(url: &str) -> Result<Self> {
        // The cause is left out, as it may quote the password.
        let invalid = || {
            Error::new(ErrorKind::InvalidInput, "that is not the URL of a database").with_remedy(
                "write postgres://USER:PASSWORD@HOST/DATABASE, with the password percent-encoded",
            )
        };
        let url = Some(url.trim()).filter(|url| url.starts_with("postgres")).ok_or_else(invalid)?;
        // With a bare `/`, `?` or `#` in it, a part of the password would be looked up as the host.
        let after_host =
            url.split_once("://").and_then(|(_, rest)| rest.split_once(['/', '?', '#']));
        if after_host
            .is_some_and(|(_, rest)| rest.split('=').next().is_some_and(|it| it.contains('@')))
        {
            return Err(invalid());
        }
        let options: PgConnectOptions = url.parse().map_err(|_| invalid())?;
        // PgBouncer refuses `extra_float_digits`, and binary results do not depend on it.
        let options = options.disable_statement_logging().extra_float_digits(None);
        let prepare = async {
            migrate(&options, &MIGRATIONS).await?;
            check_pooler(&options).await
        };
        let role = options.get_username();
        let host = options.get_host();
        let port = options.get_port();
        prepare.await.map_err(|error| error.during(format!("as {role} at {host}:{port}")))?;
        Ok(Self { pool: pool(options, CONNECTIONS), writer: None, required: Default::default() })
    }

    /// A handle to the same database, with a separate pool of this many connections.
    #[doc(hidden)]
    #[must_use]
    pub fn apart(&self, connections: u32) -> Self {
        let options = PgConnectOptions::clone(&self.pool.connect_options());
        Self { pool: pool(options, connections), ..self.clone() }
    }

    async fn put(&self, document: &Document, body: Option<&str>) -> Result<()> {
        let Document { kind, id, generation, .. } = document;
        let put = "SELECT space.put_document($1, $2, $3, $4, $5)";
        let stored: Vec<(bool,)> =
            sql!(self, put, &self.writer, kind, id, generation.cast_signed(), body).await?;
        if stored == [(true,)] { Ok(()) } else { Err(stale(document)) }
    }
}

fn pool(options: PgConnectOptions, connections: u32) -> PgPool {
    PgPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(TIMEOUTS[0])
        .connect_lazy_with(options)
}

/// Each connection gives its first statement the same name, which clashes if a pooler has mixed
/// them up. Through such a pooler one statement could run with the values of another.
async fn check_pooler(options: &PgConnectOptions) -> Result<()> {
    let mut connections = [answer(options.connect()).await?, answer(options.connect()).await?];
    for connection in &mut connections {
        answer(sqlx::query("SELECT 1").execute(connection)).await?;
    }
    futures::future::try_join_all(connections.map(|it| answer(it.close()))).await.map(drop)
}

/// All that are missing are applied in one transaction, by one process at a time.
async fn migrate(options: &PgConnectOptions, migrations: &[&'static str]) -> Result<()> {
    let mut connection = answer(options.connect()).await?;
    let migrate = async {
        let mut db = connection.begin().await?;
        let begin = "SET LOCAL idle_in_transaction_session_timeout = '10s';
            SET LOCAL client_min_messages = warning;
            SELECT pg_advisory_xact_lock(hashtextextended('space', 0));
            DO $$ BEGIN
                -- IF NOT EXISTS would need the right to create even what exists.
                IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'space') THEN
                    CREATE SCHEMA space;
                END IF;
                IF NOT EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('space', 'migrations')) THEN
                    CREATE TABLE space.migrations (format bigint PRIMARY KEY);
                END IF;
            END $$";
        sqlx::raw_sql(begin).execute(&mut *db).await?;
        let count = sqlx::query_scalar("SELECT count(*) FROM space.migrations");
        let found: i64 = count.fetch_one(&mut *db).await?;
        for (format, migration) in (1..).zip(migrations).filter(|(format, _)| *format > found) {
            sqlx::raw_sql(*migration).execute(&mut *db).await?;
            let note = sqlx::query("INSERT INTO space.migrations VALUES ($1)").bind(format);
            note.execute(&mut *db).await?;
        }
        db.commit().await.map(|()| found)
    };
    let found = migrate.await.map_err(failed)?;
    let known = migrations.len();
    if found.cast_unsigned() > known as u64 {
        let message =
            format!("the database has format {found}, and this release reads format {known}");
        return Err(Error::new(ErrorKind::Incompatible, message).with_remedy("use a newer release"));
    }
    answer(connection.close()).await
}

#[async_trait]
impl StateStore for Postgres {
    async fn write(&self, document: Document) -> Result<()> {
        self.put(&document, Some(&document.body)).await
    }

    async fn remove(&self, document: Document) -> Result<()> {
        self.put(&document, None).await
    }

    async fn list(&self, kind: &str) -> Result<Vec<Document>> {
        let list = "SELECT id, generation, body FROM space.documents
            WHERE kind = $1 AND body IS NOT NULL ORDER BY id";
        let rows: Vec<(String, i64, String)> = sql!(self, list, kind).await?;
        let document =
            |(id, n, body): (_, i64, _)| Document::new(kind, id, n.cast_unsigned(), body);
        Ok(rows.into_iter().map(document).collect())
    }

    async fn get(&self, kind: &str, id: &str) -> Result<Option<Document>> {
        let get = "SELECT generation, body FROM space.documents
            WHERE kind = $1 AND id = $2 AND body IS NOT NULL";
        let row: Option<(i64, String)> = sql!(self, get, kind, id).await?.pop();
        Ok(row.map(|(generation, body)| Document::new(kind, id, generation.cast_unsigned(), body)))
    }
}

/// The pool's options hold the password.
impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres").finish_non_exhaustive()
    }
}

pub(crate) async fn answer<T>(query: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let late = |_| Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()));
    tokio::time::timeout(TIMEOUTS[1], query).await.unwrap_or_else(late).map_err(failed)
}

fn failed(error: sqlx::Error) -> Error {
    let away = |why: &dyn fmt::Display| {
        Error::new(ErrorKind::Unavailable, format!("the database cannot be reached: {why}"))
    };
    if error.to_string().contains("invalid peer certificate") {
        let message = format!("the database's certificate is not trusted: {error}");
        return Error::new(ErrorKind::PermissionDenied, message)
            .with_remedy("check the host's name, and give its authority's file as sslrootcert");
    }
    let error = match error {
        sqlx::Error::Database(error) => error,
        sqlx::Error::PoolTimedOut => return away(&format!("no connection in {:?}", TIMEOUTS[0])),
        error @ (sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_)) => {
            return away(&error);
        }
        error => return Error::new(ErrorKind::Io, format!("the database failed: {error}")),
    };
    let code = error.code().unwrap_or_default();
    let message = error.message();
    let kind = match &*code {
        // The schema's own functions raise these.
        "SPCON" => return Error::new(ErrorKind::Conflict, message),
        "SPLEA" => return Error::new(ErrorKind::Unavailable, message),
        "SPQUO" => return Error::new(ErrorKind::QuotaExceeded, message),
        "42P05" | "26000" => {
            let message =
                format!("a pooler mixes up the database's prepared statements: {message}");
            return Error::new(ErrorKind::Incompatible, message).with_remedy(
                "use PgBouncer's session mode, or version 1.21 or later with max_prepared_statements",
            );
        }
        "23505" => ErrorKind::AlreadyExists,
        "53100" => ErrorKind::StorageFull,
        "3D000" => ErrorKind::NotFound,
        "42501" => {
            return Error::new(
                ErrorKind::PermissionDenied,
                format!("the database refused: {message}"),
            )
            .with_remedy("let the role own the schema `space`, or create it");
        }
        "28000" | "28P01" => ErrorKind::PermissionDenied,
        // PgBouncer has one code for all its errors.
        "08P01" if message.contains("authentication failed") => ErrorKind::PermissionDenied,
        // A deadlock, a node that was lost meanwhile, and a primary that has become a standby.
        "40P01" | "23503" | "25006" => ErrorKind::Unavailable,
        code if ["08", "53", "57"].iter().any(|class| code.starts_with(class)) => {
            return away(&message);
        }
        _ => ErrorKind::Io,
    };
    Error::new(kind, format!("the database refused: {message}"))
}

#[cfg(test)]
mod tests {
    use sha2::{Digest as _, Sha256};
    use space_core::Digest;

    /// A database that has had one does not get it again, so a change needs a new one.
    #[test]
    fn the_migrations_are_frozen() {
        let digest = |text| Digest::from_bytes(Sha256::digest(text).into()).hex()[..16].to_owned();
        assert_eq!(
            super::MIGRATIONS.map(digest),
            ["bc2b7c04d8c521b1", "182e933fa3e0ec66", "c482360d2492d1be"]
        );
    }
}
