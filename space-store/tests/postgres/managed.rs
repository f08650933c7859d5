//! A database as companies run one: behind PgBouncer, with a private authority and few privileges.

use std::process::Command;

use space_core::{Document, ErrorKind::*, Result, StateStore};
use space_store::Postgres;
use space_testbed::PgBouncer;

use crate::{assert_fails, execute, fleet};

fn trusting(pooler: &PgBouncer) -> String {
    format!("{}&sslrootcert={}", pooler.url, pooler.authority.display())
}

async fn stores(url: &str, id: &str) -> Result<()> {
    let store = fleet::node(url, id, 1).await?;
    let document = Document::new("kind", id, 1, "{}");
    StateStore::write(&store, document.clone()).await?;
    assert_eq!(StateStore::get(&store, "kind", id).await?, Some(document));
    assert!(store.now().await? > 1e9);
    Ok(())
}

pub(crate) async fn a_role_needs_only_its_schema(url: String) -> Result<()> {
    let as_role = |role: &str| url.replace("//space@", &format!("//{role}@"));
    execute(&url, "CREATE ROLE owner LOGIN; CREATE ROLE writer LOGIN").await;
    assert_fails(Postgres::connect(&as_role("owner")).await, PermissionDenied, "for database");
    execute(&url, "CREATE SCHEMA space AUTHORIZATION owner").await;
    let pooler = PgBouncer::start(&as_role("owner"), "session").unwrap();
    stores(&trusting(&pooler), "one").await?;

    // With no migration due, a role need not be able to change the schema either.
    let grant = "GRANT USAGE ON SCHEMA space TO writer;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA space TO writer";
    execute(&url, grant).await;
    stores(&as_role("writer"), "two").await
}

/// The host's authorities are named by the environment, so the test runs itself again with one.
pub(crate) async fn the_hosts_authorities_are_trusted_and_no_other(url: String) -> Result<()> {
    if let Ok(url) = std::env::var("SPACE_TEST_POOLER") {
        return stores(&url, "one").await;
    }
    let pooler = PgBouncer::start(&url, "session").unwrap();
    assert_fails(Postgres::connect(&pooler.url).await, PermissionDenied, "sslrootcert");
    let misnamed = trusting(&pooler).replace("localhost", "127.0.0.1");
    assert_fails(Postgres::connect(&misnamed).await, PermissionDenied, "is not trusted");

    let mut again = Command::new(std::env::current_exe()?);
    again.arg("the_hosts_authorities").env("SPACE_TEST_POOLER", &pooler.url);
    let printed = again.env("SSL_CERT_FILE", &pooler.authority).output()?.stdout;
    let printed = String::from_utf8_lossy(&printed);
    assert!(printed.contains("ok. 1 passed"), "{printed}");
    Ok(())
}

/// PgBouncer keeps prepared statements apart by default from version 1.24.
pub(crate) async fn pooling_by_transaction_works_or_is_refused_at_once(url: String) -> Result<()> {
    let pooler = PgBouncer::start(&url, "transaction").unwrap();
    let version = Command::new("/usr/sbin/pgbouncer").arg("--version").output()?.stdout;
    if String::from_utf8_lossy(&version).as_ref() >= "PgBouncer 1.24" {
        return stores(&trusting(&pooler), "one").await;
    }
    assert_fails(Postgres::connect(&trusting(&pooler)).await, Incompatible, "session mode");
    Ok(())
}
