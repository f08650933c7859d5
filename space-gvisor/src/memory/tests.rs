#![allow(clippy::unwrap_used)]

use std::{fs, io::Read, os::unix::fs::FileExt, path::Path};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use space_core::{ErrorKind, Size};
use space_store::Directory;

use super::{Flats, MAX_SEGMENTS, PAGE, Pages, compact};

fn content(pages: &[u16]) -> Vec<u8> {
    pages.iter().flat_map(|page| page.to_le_bytes().repeat(PAGE / 2)).collect()
}

fn new_directory(parent: &Path) -> std::path::PathBuf {
    tempfile::tempdir_in(parent).unwrap().keep()
}

/// The sandbox that is restored from `checkpoint`, and what its sentry is given.
async fn restore(checkpoint: &Path) -> space_core::Result<(Pages, Vec<u8>)> {
    let mut pages = Pages::new(&new_directory(checkpoint.parent().unwrap()), Size::mib(1));
    let (file, _) = pages.load(checkpoint, &Flats::default(), None).await?;
    let mut all = vec![0; usize::try_from(pages.index.pages()).unwrap() * PAGE];
    file.read_exact_at(&mut all, 0).unwrap();
    Ok((pages, all))
}

fn segment_bytes(directory: &Path) -> (usize, u64) {
    let files = fs::read_dir(directory).unwrap().flatten();
    let segments = files.filter(|it| it.file_name().to_string_lossy().starts_with("segment"));
    let sizes = Vec::from_iter(segments.map(|it| it.metadata().unwrap().len()));
    (sizes.len(), sizes.iter().sum())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]
    #[test]
    fn each_save_comes_back_whole_and_stays_small(
        edits in vec((any::<prop::sample::Index>(), 0..8_usize, vec(0..3000_u16, 0..8), 0..8), 40),
    ) {
        let root = tempfile::tempdir().unwrap();
        let storage = Directory::open(&root.path().join("storage")).unwrap();
        let mut memory = Vec::from_iter(0..100);
        let mut pages = Pages::new(&new_directory(root.path()), Size::mib(1));
        let run = async {
            for (at, removed, added, luck) in edits {
                let at = at.index(memory.len());
                memory.splice(at..memory.len().min(at + removed), added);
                // A save that fails leaves the last one to build on.
                pages.receive(&content(&[5000])[..]).unwrap();
                pages = pages.receive(&content(&memory)[..]).unwrap();
                pages.remove_unused().unwrap();
                let checkpoint = new_directory(root.path());
                pages.save(&checkpoint, &storage).await.unwrap();
                let (count, bytes) = segment_bytes(&checkpoint);
                assert!(count <= MAX_SEGMENTS && bytes <= 3 * content(&memory).len() as u64);
                let (restored, found) = restore(&checkpoint).await.unwrap();
                assert!(found == content(&memory));
                if luck == 0 {
                    pages = restored;
                }
                fs::remove_dir_all(checkpoint).unwrap();
            }
        };
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(run);
    }
}

/// A save of format 1, whose two segments have more than it uses.
fn stored_sample(directory: &Path) {
    let runs = b"space-runs 1\n\x04\0\0\0\x01\0\0\0\x02\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0";
    fs::write(directory.join("pages.runs"), runs).unwrap();
    fs::write(directory.join("segment.0"), content(&[1, 666])).unwrap();
    fs::write(directory.join("segment.4"), content(&[666, 2, 3])).unwrap();
}

#[tokio::test]
async fn a_save_of_format_1_opens_and_its_export_lacks_outdated_pages() {
    let root = tempfile::tempdir().unwrap();
    let [checkpoint, export] = [(); 2].map(|()| new_directory(root.path()));
    stored_sample(&checkpoint);
    assert!(restore(&checkpoint).await.unwrap().1 == content(&[2, 3, 1]));
    assert!(compact(&checkpoint, &export).await.unwrap());
    assert!(fs::read(export.join("segment.0")).unwrap() == content(&[2, 3, 1]));
    assert!(restore(&export).await.unwrap().1 == content(&[2, 3, 1]));
    assert!(!compact(&export, &new_directory(root.path())).await.unwrap());
}

#[tokio::test]
async fn an_index_that_is_newer_or_asks_for_too_much_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let checkpoint = new_directory(root.path());
    stored_sample(&checkpoint);
    let huge = b"space-runs 1\n\0\0\0\0\0\0\0\0\xff\xff\xff\x7f";
    for (runs, kind) in
        [(&huge[..], ErrorKind::Corrupt), (b"space-runs 2\n", ErrorKind::Incompatible)]
    {
        fs::write(checkpoint.join("pages.runs"), runs).unwrap();
        assert_eq!(restore(&checkpoint).await.unwrap_err().kind(), kind);
    }
    let endless = Pages::new(&checkpoint, Size::mib(1)).receive(std::io::repeat(1).take(1 << 30));
    assert_eq!(endless.unwrap_err().kind(), ErrorKind::VmFailed);
}
