//! A database as companies run one: behind PgBouncer, with a private authority and few privileges.

use std::process::Command;

use space_core::{CheckpointId, Document, ErrorKind::*, Result, StateStore};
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

pub(crate) async fn a_cluster_of_format_2_keeps_its_sandboxes_and_its_roles(
    url: String,
) -> Result<()> {
    let id = fleet::sandbox(1).id;
    let released = [
        "CREATE SCHEMA space; CREATE TABLE space.migrations AS SELECT generate_series(1::bigint, 2) AS format;",
        include_str!("../../src/postgres/1-state.sql"),
        include_str!("../../src/postgres/2-cluster.sql"),
        r#"CREATE ROLE "Old-writer" LOGIN; GRANT USAGE ON SCHEMA space TO "Old-writer";
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA space TO "Old-writer";"#,
        &format!(
            "INSERT INTO space.sandboxes VALUES ('{id}', NULL, NULL, true, 0, 1, 'kept', 'default', NULL,
                NULL, true, 'suspended', false, 1, 1, 1, NULL, NULL, '{{}}')"
        ),
    ];
    execute(&url, &released.concat()).await;
    Postgres::connect(&url).await?;

    let writer = fleet::node(&url.replace("//space@", "//Old-writer@"), "one", 1).await?;
    writer.place(id, &[], true).await?;
    assert_eq!(writer.records(false).await?[0].body, "kept");
    let checkpoint = CheckpointId::from_bytes([1; 16]);
    writer.ask_to_prefetch("one", id, checkpoint).await?;
    assert_eq!(writer.begin_prefetches().await?, [checkpoint]);
    writer.end_prefetch(checkpoint).await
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
