//! The conformance suites on PostgreSQL, and what a cluster keeps there. Each test has a database.
#![allow(clippy::unwrap_used)]

mod bucket;
mod fleet;
mod managed;
mod relatives;

use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;
use libtest_mimic::{Arguments, Trial};
use space_core::{Case, Document, ErrorKind, Note, NoteStore, Query, Result, StateStore, cases};
use space_store::{
    Postgres,
    conformance::{NOTES, STATE},
};

/// Each is given the URL of an empty database.
const OWN: &[Case<String>] = cases![
    an_earlier_format_is_migrated_and_a_later_one_refused,
    calls_fail_while_it_is_away_and_work_afterwards,
    a_note_of_the_largest_size_is_stored_and_found,
    fleet::a_node_writes_only_its_own_and_only_under_its_lease,
    fleet::a_lost_nodes_sandboxes_go_where_there_is_room,
    fleet::a_sandbox_goes_to_the_node_that_was_sent_its_state,
    fleet::masks_stay_while_their_line_has_anything,
    fleet::names_and_quotas_hold_across_nodes,
    fleet::every_member_sees_the_same_changes_in_order,
    managed::a_role_needs_only_its_schema,
    managed::a_cluster_of_format_2_keeps_its_sandboxes_and_its_roles,
    managed::the_hosts_authorities_are_trusted_and_no_other,
    managed::pooling_by_transaction_works_or_is_refused_at_once,
    bucket::files_travel_encrypted_and_only_what_changed,
    bucket::a_bucket_of_format_1_is_read,
    bucket::a_mark_of_format_1_tells_its_bucket_from_another,
    bucket::only_what_nothing_needs_is_collected,
    bucket::one_of_two_moves_of_a_ref_wins,
    relatives::only_changes_are_downloaded_to_a_directory,
    relatives::only_changes_are_downloaded_to_btrfs,
];

async fn execute(url: &str, statement: &str) {
    let pool = sqlx::PgPool::connect(url).await.unwrap();
    let statement = statement.to_owned();
    sqlx::raw_sql(sqlx::AssertSqlSafe(statement)).execute(&pool).await.unwrap();
    pool.close().await;
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{words}: {error:?}");
}

async fn an_earlier_format_is_migrated_and_a_later_one_refused(url: String) -> Result<()> {
    let first = include_str!("../../src/postgres/1-state.sql");
    let begin = "CREATE SCHEMA space; CREATE TABLE space.migrations AS SELECT 1::bigint AS format";
    let fill = "INSERT INTO space.documents VALUES ('kind', 'id', 7, 'kept')";
    execute(&url, &format!("{begin}; {first} {fill}")).await;
    let all = futures::future::try_join_all([(); 4].map(|()| Postgres::connect(&url))).await?;
    assert_eq!(all[0].list("kind").await?, [Document::new("kind", "id", 7, "kept")]);
    StateStore::write(&all[1], Document::new("kind", "id", 8, "changed")).await?;

    execute(&url, "INSERT INTO space.migrations VALUES (99)").await;
    assert_fails(Postgres::connect(&url).await, ErrorKind::Incompatible, "newer release");
    assert_fails(
        Postgres::connect(&format!("{url}_not")).await,
        ErrorKind::NotFound,
        "does not exist",
    );
    for url in
        ["mysql://user:hunter2@127.0.0.1", "postgres://user:p@127.0.0.1:1/hunter2@127.0.0.1/db"]
    {
        let wrong = Postgres::connect(url).await.unwrap_err();
        assert!(wrong.kind() == ErrorKind::InvalidInput && !wrong.to_string().contains("hunter2"));
    }
    Ok(())
}

async fn calls_fail_while_it_is_away_and_work_afterwards(_: String) -> Result<()> {
    let mut server = space_testbed::Postgres::start().unwrap();
    let store = Postgres::connect(&server.url()).await?;
    let document = |n| Document::new("kind", "id", n, "{}");
    StateStore::write(&store, document(1)).await?;
    server.service.kill();
    let written = StateStore::write(&store, document(2)).await;
    assert_fails(written, ErrorKind::Unavailable, "the database cannot be reached");
    assert_fails(Postgres::connect(&server.url()).await, ErrorKind::Unavailable, "refused");
    server.restart().unwrap();
    assert_eq!(store.list("kind").await?, [document(1)]);
    StateStore::write(&store, document(2)).await
}

async fn a_note_of_the_largest_size_is_stored_and_found(url: String) -> Result<()> {
    let memory = Postgres::connect(&url).await?;
    let words = (0..1 << 17).map(|n: u32| format!("{:07x} ", n.wrapping_mul(2_654_435_761) >> 4));
    let text = format!("see src/needle.rs {}", &words.collect::<String>()[18..]);
    NoteStore::write(&memory, "one", Note::new("team", "large", &text), None).await?;
    let mut query = Query::default();
    (query.notebooks, query.text, query.limit) = (vec!["team".into()], "needles".into(), 1);
    assert!(text.len() == 1 << 20 && memory.search("one", query).await?[0].text == text);
    Ok(())
}

fn main() -> std::process::ExitCode {
    let server = Arc::new(OnceLock::<space_testbed::Postgres>::new());
    let lacks = std::env::var_os("SPACE_TEST_POSTGRES").is_none();
    type Run = Box<dyn FnOnce(String) -> BoxFuture<'static, Result<()>> + Send>;
    let trial = |(n, (name, run)): (usize, (String, Run))| {
        let server = server.clone();
        let test = move || {
            let server = server.get_or_init(|| space_testbed::Postgres::start().unwrap());
            let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let outcome = tokio.block_on(run(server.database(&format!("test{n}")).unwrap()));
            outcome.map_err(|error| libtest_mimic::Failed::from(format!("{error:?}")))
        };
        Trial::test(name, test).with_ignored_flag(lacks).with_kind(if lacks {
            "needs PostgreSQL"
        } else {
            ""
        })
    };
    let mut runs: Vec<(String, Run)> = Vec::new();
    for (way, is_cluster) in [("alone", false), ("cluster", true)] {
        let open = move |url: String| async move {
            let db = Postgres::connect(&url).await.unwrap();
            Arc::new(if is_cluster { fleet::node(&url, "one", 1).await.unwrap() } else { db })
        };
        for case in STATE {
            let run = move |url| Box::pin(async move { case.run(open(url).await).await }) as _;
            runs.push((format!("{way}::{}", case.name()), Box::new(run)));
        }
        for case in NOTES {
            let run = move |url| Box::pin(async move { case.run(open(url).await).await }) as _;
            runs.push((format!("{way}::{}", case.name()), Box::new(run)));
        }
    }
    for case in OWN {
        runs.push((case.name().into(), Box::new(|url| Box::pin(case.run(url)))));
    }
    libtest_mimic::run(&Arguments::from_args(), runs.into_iter().enumerate().map(trial).collect())
        .exit_code()
}
