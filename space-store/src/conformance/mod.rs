//! What every [`Storage`], [`StateStore`] and [`NoteStore`] must do. Run each case on an empty one.

mod notes;

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
};

use space_core::{
    Case, Document, ErrorKind, NoteStore, Result, Shelf, StateStore, Storage, Volume, cases,
};

use crate::Draft;

/// The suite for a state store.
pub const STATE: &[Case<Arc<dyn StateStore>>] =
    cases![documents_are_fenced_by_generation, one_of_many_writers_wins];

/// The suite for a memory.
pub const NOTES: &[Case<Arc<dyn NoteStore>>] = cases![
    notes::a_note_has_versions_and_one_of_many_writers_wins,
    notes::a_search_is_ranked_and_keeps_to_its_notebooks,
];

/// The suite for a storage.
pub const CASES: &[Case<Arc<dyn Storage>>] = cases![
    a_draft_is_published_whole,
    publishing_never_replaces,
    a_clone_is_independent_and_keeps_its_holes,
    a_removed_volume_stays_readable_and_its_clones_stay_whole,
    shared_blocks_count_once,
];

async fn publish(storage: &Arc<dyn Storage>, key: &str, content: &str) -> Result<Volume> {
    let draft = Draft::create(storage).await?;
    let volume = Volume::new(Shelf::Checkpoints, key)?;
    fs::write(draft.path().join("file"), content)?;
    draft.publish_if(Ok(volume.clone()), &volume).await
}

async fn a_draft_is_published_whole(storage: Arc<dyn Storage>) -> Result<()> {
    let volume = publish(&storage, "one", "content").await?;
    assert_eq!(fs::read_to_string(storage.path(&volume).join("file"))?, "content");
    assert_eq!(storage.list(Shelf::Checkpoints).await?, [volume]);
    assert_eq!(storage.list(Shelf::Scratch).await?, []);
    assert_eq!(storage.list(Shelf::Images).await?, []);
    Ok(())
}

async fn publishing_never_replaces(storage: Arc<dyn Storage>) -> Result<()> {
    let volume = publish(&storage, "one", "first").await?;
    let second = publish(&storage, "one", "second").await;
    assert_eq!(second.map_err(|error| error.kind()), Err(ErrorKind::AlreadyExists));
    assert_eq!(fs::read_to_string(storage.path(&volume).join("file"))?, "first");
    assert_eq!(storage.list(Shelf::Scratch).await?, []);
    Ok(())
}

async fn a_clone_is_independent_and_keeps_its_holes(storage: Arc<dyn Storage>) -> Result<()> {
    let here = Draft::create(&storage).await?;
    let there = Draft::create(&storage).await?;
    let original = File::create_new(here.path().join("disk"))?;
    original.set_len(8 << 30)?;
    original.write_all_at(b"start", 0)?;
    original.write_all_at(b"later", 5 << 30)?;
    let path = there.path().join("disk");
    storage.clone_file(&original, &path).await?;

    let clone = File::options().read(true).write(true).open(&path)?;
    original.write_all_at(b"LATER", 5 << 30)?;
    clone.write_all_at(b"START", 0)?;
    let read = |file: &File, at| {
        let mut word = [0; 5];
        file.read_exact_at(&mut word, at).map(|()| word)
    };
    assert_eq!([read(&original, 0)?, read(&original, 5 << 30)?], [*b"start", *b"LATER"]);
    assert_eq!([read(&clone, 0)?, read(&clone, 5 << 30)?], [*b"START", *b"later"]);
    assert_eq!(clone.metadata()?.len(), 8 << 30);
    assert!(clone.metadata()?.blocks() * 512 < 16 << 20, "the holes were filled");

    let again = storage.clone_file(&original, &path).await;
    assert_eq!(again.map_err(|error| error.kind()), Err(ErrorKind::AlreadyExists));
    Ok(())
}

async fn a_removed_volume_stays_readable_and_its_clones_stay_whole(
    storage: Arc<dyn Storage>,
) -> Result<()> {
    let content = "data".repeat(10_000);
    let volume = publish(&storage, "one", &content).await?;
    let file = File::open(storage.path(&volume).join("file"))?;
    let draft = Draft::create(&storage).await?;
    storage.clone_file(&file, &draft.path().join("before")).await?;
    storage.remove(&volume).await?;
    storage.remove(&volume).await?;
    storage.clone_file(&file, &draft.path().join("after")).await?;
    drop(file);

    assert_eq!(fs::read_to_string(draft.path().join("before"))?, content);
    assert_eq!(fs::read_to_string(draft.path().join("after"))?, content);
    draft.discard().await;
    assert_eq!(storage.list(Shelf::Checkpoints).await?, []);
    assert_eq!(storage.list(Shelf::Scratch).await?, []);
    publish(&storage, "one", "again").await.map(drop)
}

async fn shared_blocks_count_once(storage: Arc<dyn Storage>) -> Result<()> {
    // A storage need not measure itself. It then takes no disk budget.
    if storage.used().await.is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
        return Ok(());
    }
    let volume = publish(&storage, "one", &"data".repeat(1 << 20)).await?;
    let file = File::open(storage.path(&volume).join("file"))?;
    let draft = Draft::create(&storage).await?;
    assert_eq!(storage.used().await?.as_mib(), 4);
    storage.clone_file(&file, &draft.path().join("clone")).await?;
    assert_eq!(storage.used().await?.as_mib(), if storage.info().reflinks { 4 } else { 8 });
    draft.discard().await;
    storage.remove(&volume).await?;
    assert_eq!(storage.used().await?.as_mib(), 0);
    Ok(())
}

async fn documents_are_fenced_by_generation(store: Arc<dyn StateStore>) -> Result<()> {
    let document =
        |generation| Document::new("kind", "a'; --", generation, format!("[{generation}]"));
    let refused =
        |outcome: Result<()>| assert_eq!(outcome.map_err(|e| e.kind()), Err(ErrorKind::Conflict));
    let other = Document::new("other", "a'; --", 1, "\"\u{2713}\"");
    store.write(other.clone()).await?;
    refused(store.write(document(2)).await);
    store.write(document(1)).await?;
    store.write(document(2)).await?;
    for generation in [1, 2, 4] {
        refused(store.write(document(generation)).await);
    }
    refused(store.remove(document(1)).await);
    assert_eq!(store.list("kind").await?, [document(2)]);
    assert_eq!(store.get("kind", "a'; --").await?, Some(document(2)));
    store.remove(document(2)).await?;
    store.remove(document(2)).await?;
    assert_eq!(store.get("kind", "a'; --").await?, None);
    refused(store.write(document(3)).await);
    assert_eq!((store.list("kind").await?, store.list("other").await?), (vec![], vec![other]));
    Ok(())
}

async fn one_of_many_writers_wins(store: Arc<dyn StateStore>) -> Result<()> {
    for generation in 1..=3 {
        let document = |writer: usize| Document::new("kind", "id", generation, writer.to_string());
        let outcomes =
            futures::future::join_all((0..16).map(|writer| store.write(document(writer)))).await;
        let winners: Vec<_> =
            (0..16).filter(|writer| outcomes[*writer].is_ok()).map(document).collect();
        assert_eq!(winners.len(), 1, "{outcomes:?}");
        assert_eq!(store.list("kind").await?, winners);
    }
    Ok(())
}
