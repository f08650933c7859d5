//! What every [`NoteStore`] must do.

use std::sync::Arc;

use space_core::{ErrorKind, Note, NoteStore, Query, Result};

async fn found(memory: &dyn NoteStore, text: &str, tags: &[&str]) -> Result<String> {
    let mut query = Query::default();
    (query.notebooks, query.text, query.limit) = (vec!["team".into()], text.into(), 3);
    query.tags = tags.iter().map(|tag| tag.to_string()).collect();
    let notes = memory.search("one", query).await?;
    Ok(notes.into_iter().map(|note| note.key).collect::<Vec<_>>().join(" "))
}

pub(super) async fn a_note_has_versions_and_one_of_many_writers_wins(
    memory: Arc<dyn NoteStore>,
) -> Result<()> {
    let mut first = Note::new("team", "a/ü 'b'", "first\0\n");
    (first.tags, first.author) = (vec!["x \"y\"".into()], Some("alice".into()));
    first.version = memory.write("one", first.clone(), Some(0)).await?;
    let writes =
        (0..8).map(|_| memory.write("one", Note::new("team", &first.key, "second"), Some(1)));
    let outcomes = futures::future::join_all(writes).await;
    assert_eq!(outcomes.iter().flatten().collect::<Vec<_>>(), [&2]);
    assert!(
        outcomes.into_iter().filter_map(Result::err).all(|it| it.kind() == ErrorKind::Conflict)
    );

    let versions = memory.read("one", "team", &first.key, 9).await?;
    assert_eq!((versions.len(), &*versions[0].text, &versions[1].text), (2, "second", &first.text));
    assert_eq!((&versions[1].tags, &versions[1].author), (&first.tags, &first.author));
    assert_eq!(memory.read("one", "team", &first.key, 1).await?, versions[..1]);
    assert_eq!(found(&*memory, "second", &[]).await?, first.key);
    assert_eq!(found(&*memory, "first", &[]).await?, "");
    assert_eq!(memory.notebooks("one").await?, ["team"]);

    for _ in 0..2 {
        memory.remove("one", "team", &first.key).await?;
    }
    assert_eq!(memory.read("one", "team", &first.key, 9).await?, []);
    assert_eq!(found(&*memory, "second", &[]).await?, "");
    assert!(memory.notebooks("one").await?.is_empty());
    Ok(())
}

pub(super) async fn a_search_is_ranked_and_keeps_to_its_notebooks(
    memory: Arc<dyn NoteStore>,
) -> Result<()> {
    for (namespace, notebook, key, tags, text) in [
        ("one", "team", "lunch", "", "Sandwiches come at noon, and the database team pays."),
        ("one", "team", "schema", "db risk", "Back up the database before a migration."),
        ("one", "team", "style", "", "Lines have 100 columns."),
        ("one", "team", "pool", "db", "Forty connections at most."),
        ("one", "own", "hidden", "db", "database migration"),
        ("two", "team", "foreign", "db", "database migration"),
    ] {
        let mut note = Note::new(notebook, key, text);
        note.tags = tags.split_whitespace().map(String::from).collect();
        memory.write(namespace, note, None).await?;
    }
    for (text, tags, keys) in [
        ("Database MIGRATION", &[][..], "schema lunch"),
        ("database", &["db"], "schema"),
        ("", &["db", "risk"], "schema"),
        (" ", &[], "pool style schema"),
        ("style", &[], "style"),
        ("\"columns NOT (x* text: -- ' \0", &[], "style"),
    ] {
        assert_eq!(found(&*memory, text, tags).await?, keys, "{text:?}");
    }
    assert_eq!(memory.notebooks("one").await?, ["own", "team"]);
    Ok(())
}
