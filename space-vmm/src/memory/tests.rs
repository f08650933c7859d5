//! Random lines of saves, restores and removals, against plain copies of the memory.

use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use space_core::{ErrorKind, Storage};
use space_store::Directory;

use super::*;

const PAGES: PageNumber = 12 << 10;
const SIZE: u64 = PAGES as u64 * PAGE as u64;

/// The byte that fills each page, but for its first four.
type Model = Vec<u8>;

fn content(page: PageNumber, byte: u8) -> [u8; PAGE] {
    let mut content = [byte; PAGE];
    if byte != 0 {
        content[..4].copy_from_slice(&page.to_le_bytes());
    }
    content
}

struct Host {
    root: tempfile::TempDir,
    storage: Directory,
    restored: Arc<Restored>,
    writer: Writer,
}

struct Guest {
    directory: PathBuf,
    image: Image,
    staging: Staging,
    model: Model,
    _siblings: Option<Arc<Siblings>>,
}

impl Host {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let storage = Directory::open(root.path()).unwrap();
        Self { storage, root, restored: Arc::default(), writer: Writer::Vmm }
    }

    fn directory(&self) -> PathBuf {
        tempfile::tempdir_in(&self.root).unwrap().keep()
    }

    fn boot(&self) -> Guest {
        let directory = self.directory();
        let in_ram = Changes::new(file_in_ram("changes").unwrap(), SIZE, self.writer).unwrap();
        Guest {
            staging: Staging::new(in_ram, Some(directory.join(ON_DISK))),
            directory,
            image: Image::new(SIZE, None),
            model: vec![0; PAGES as usize],
            _siblings: None,
        }
    }

    async fn save(&self, guest: &mut Guest) -> (PathBuf, Model) {
        let checkpoint = self.directory();
        let Guest { image, staging, directory, .. } = guest;
        image
            .absorb(staging.changes(), &self.restored.bases, directory, &self.storage)
            .await
            .unwrap();
        staging.end_save(true);
        image.save(&checkpoint, &self.storage).await.unwrap();
        (checkpoint, guest.model.clone())
    }

    async fn open(&self, checkpoint: &Path, takes_pages: bool) -> space_core::Result<Guest> {
        let guest = self.boot();
        let storage = Some(&self.storage as &dyn Storage);
        let opened = self.restored.open(checkpoint, SIZE, &guest.directory, storage, takes_pages);
        let (image, siblings) = opened.await?;
        Ok(Guest { image, _siblings: Some(siblings), ..guest })
    }

    /// Checks each byte that a VM would get.
    async fn restore(&self, (checkpoint, model): &(PathBuf, Model), takes_pages: bool) -> Guest {
        let guest = self.open(checkpoint, takes_pages).await.unwrap();
        let mut is_logged = vec![false; PAGES as usize];
        let check = |page: PageNumber, found: &[u8]| {
            assert!(found == content(page, model[page as usize]), "page {page} differs");
        };
        let check_logged = |pages: &[PageNumber], found: &[u8]| {
            for (page, found) in pages.iter().zip(found.chunks(PAGE)) {
                check(*page, found);
                is_logged[*page as usize] = true;
            }
            Ok(())
        };
        guest.image.for_each_logged(check_logged).unwrap();
        let mut found = [0; PAGE];
        for page in (0..PAGES).filter(|page| !is_logged[*page as usize]) {
            guest.base().file.read_exact_at(&mut found, offset_of(page)).unwrap();
            check(page, &found);
        }
        Guest { model: model.clone(), ..guest }
    }
}

impl Guest {
    fn write(&mut self, pages: impl Iterator<Item = PageNumber>, byte: u8) {
        for page in pages {
            self.staging.changes().write(page, &content(page, byte)).unwrap();
            self.model[page as usize] = byte;
        }
    }

    fn base(&self) -> &Arc<Base> {
        self.image.base.as_ref().unwrap()
    }
}

#[derive(Clone, Debug)]
enum Step {
    Write { first: PageNumber, count: usize, stride: usize, byte: u8 },
    Save,
    RunOutOfMemory,
    Restore { checkpoint: Index, takes_pages: bool },
    Remove(Index),
}

fn step() -> impl Strategy<Value = Step> {
    let count = prop_oneof![1..100_usize, 3000..7000_usize];
    let stride = prop_oneof![2 => Just(1), 1 => 2..9_usize];
    let write = (0..PAGES, count, stride, prop_oneof![1 => Just(0), 3 => any::<u8>()]);
    prop_oneof![
        4 => write.prop_map(|(first, count, stride, byte)| Step::Write { first, count, stride, byte }),
        3 => Just(Step::Save),
        1 => Just(Step::RunOutOfMemory),
        2 => (any::<Index>(), prop::bool::weighted(0.8))
            .prop_map(|(checkpoint, takes_pages)| Step::Restore { checkpoint, takes_pages }),
        1 => any::<Index>().prop_map(Step::Remove),
    ]
}

async fn follow(steps: Vec<Step>) {
    let mut host = Host { writer: Writer::Runtime, ..Host::new() };
    let mut guest = host.boot();
    let mut checkpoints = vec![host.save(&mut guest).await];
    for step in steps {
        match step {
            Step::Write { first, count, stride, byte } => {
                guest.write((first..PAGES).step_by(stride).take(count), byte)
            }
            Step::Save => checkpoints.push(host.save(&mut guest).await),
            Step::RunOutOfMemory => guest.staging.make_room(SIZE, 0).await.unwrap(),
            Step::Restore { checkpoint, takes_pages } => {
                guest = host.restore(checkpoint.get(&checkpoints), takes_pages).await
            }
            Step::Remove(index) if checkpoints.len() > 1 => {
                fs::remove_dir_all(checkpoints.remove(index.index(checkpoints.len())).0).unwrap()
            }
            Step::Remove(_) => {}
        }
    }
    checkpoints.push(host.save(&mut guest).await);
    // Each checkpoint's own files must do, with no base open.
    host.restored = Arc::default();
    for checkpoint in &checkpoints {
        host.restore(checkpoint, true).await;
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, max_shrink_iters: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn each_checkpoint_gives_back_the_memory_that_was_saved(steps in vec(step(), 16..24)) {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(follow(steps));
    }
}

#[tokio::test]
async fn a_log_that_is_written_over_and_over_stays_short_and_keeps_its_base() {
    let host = Host::new();
    let mut guest = host.boot();
    let first = host.save(&mut guest).await;
    let first = host.restore(&first, true).await;
    for byte in 1..=12 {
        guest.write((0..PAGES).step_by(12), byte);
        let checkpoint = host.save(&mut guest).await;
        let stored = pages_in(checkpoint.0.join("pages").metadata().unwrap().len());
        assert!((1024..=4096).contains(&stored), "{stored}");
        assert!(Arc::ptr_eq(host.restore(&checkpoint, true).await.base(), first.base()));
    }
}

#[tokio::test]
async fn without_reflinks_a_save_stores_only_its_own_pages_in_a_few_segments() {
    let host = Host::new();
    let mut guest = host.boot();
    host.save(&mut guest).await;
    guest.write((0..PAGES).step_by(12), 1);
    let mut saved = vec![host.save(&mut guest).await];
    for byte in 2..42 {
        guest.write(0..3, byte);
        saved.push(host.save(&mut guest).await);
    }
    let first_segment = |at: usize| saved[at].0.join("pages").metadata().unwrap().ino();
    assert_eq!(first_segment(0) == first_segment(20), !host.storage.info().reflinks);
    assert!(saved.iter().all(|(checkpoint, _)| !checkpoint.join("pages.32").exists()));
    for at in [29, 30, 31, 40] {
        host.restore(&saved[at], true).await;
    }
}

#[tokio::test]
async fn many_vms_of_one_checkpoint_get_a_base_that_has_its_log() {
    let host = Host::new();
    let mut guest = host.boot();
    guest.write(0..2500, 1);
    host.save(&mut guest).await;
    guest.write(5000..6000, 2);
    let checkpoint = host.save(&mut guest).await;
    let mut forks = Vec::new();
    for _ in 0..5 {
        forks.push(host.restore(&checkpoint, true).await);
    }
    assert_eq!(Vec::from_iter(forks.iter().map(|it| it.image.logged())), [1000, 1000, 1000, 0, 0]);
    assert!(Arc::ptr_eq(forks[3].base(), forks[4].base()));
}

#[tokio::test]
async fn a_save_that_failed_is_made_good_by_the_next() {
    let host = Host::new();
    let mut guest = host.boot();
    host.save(&mut guest).await;
    guest.write(0..5000, 1);
    let Guest { image, staging, .. } = &mut guest;
    let gone = Path::new("/nonexistent");
    image.absorb(staging.changes(), &host.restored.bases, gone, &host.storage).await.unwrap_err();
    guest.write(4000..4100, 2);
    host.restore(&host.save(&mut guest).await, true).await;
}

#[tokio::test]
async fn a_log_has_this_format_and_a_damaged_one_is_refused() {
    let host = Host::new();
    let checkpoint = host.directory();
    File::create(checkpoint.join("memory")).unwrap().set_len(SIZE).unwrap();
    let pages = [content(258, 7), content(1, 8), content(258, 9)].concat();
    let index = [2, 1, 0, 0, 1, 0, 0, 0, 2, 1, 0, 0];
    let store = |pages: &[u8], index: &[u8]| {
        fs::write(checkpoint.join("pages"), pages).unwrap();
        fs::write(checkpoint.join("pages.index"), index).unwrap();
    };
    store(&pages, &index);
    let mut model = vec![0; PAGES as usize];
    (model[1], model[258]) = (8, 9);
    host.restore(&(checkpoint.clone(), model), true).await;

    let beyond = [&index[..8], &PAGES.to_le_bytes()].concat();
    for (pages, index) in [(&pages[1..], &index[..]), (&pages, &index[..8]), (&pages, &beyond)] {
        store(pages, index);
        assert_eq!(host.open(&checkpoint, true).await.err().unwrap().kind(), ErrorKind::Corrupt);
    }
    fs::remove_file(checkpoint.join("pages.index")).unwrap();
    assert_eq!(host.open(&checkpoint, true).await.err().unwrap().kind(), ErrorKind::Corrupt);
}

/// Btrfs gives two such files one number of device and of inode, and a hard link does so anywhere.
#[tokio::test]
async fn bases_are_told_apart_by_their_ids_alone() {
    let host = Host::new();
    let mut guest = host.boot();
    let [first, second] = [host.save(&mut guest).await, host.save(&mut guest).await];
    fs::remove_file(second.0.join("memory-id.local")).unwrap();
    assert!(Arc::ptr_eq(host.restore(&first, true).await.base(), guest.base()));
    let imported = host.restore(&second, true).await;
    assert!(!Arc::ptr_eq(imported.base(), guest.base()));
    assert!(Arc::ptr_eq(host.restore(&second, true).await.base(), imported.base()));
}

#[tokio::test]
async fn a_template_that_is_booted_again_gets_nothing_of_the_last() {
    let host = Host::new();
    let template = host.directory();
    let mut forks = Vec::new();
    for byte in [1, 2] {
        let mut guest = host.boot();
        guest.write(0..100, byte);
        host.save(&mut guest).await;
        guest.write(200..300, byte);
        let (saved, model) = host.save(&mut guest).await;
        fs::remove_dir_all(&template).unwrap();
        fs::rename(saved, &template).unwrap();
        forks.push(host.restore(&(template.clone(), model), false).await);
    }
}

#[tokio::test]
async fn a_flat_copy_has_no_page_that_was_written_over() {
    let host = Host::new();
    let mut guest = host.boot();
    for byte in [1, 2] {
        guest.write(0..10, byte);
        host.save(&mut guest).await;
    }
    guest.write(0..10, 3);
    let (checkpoint, model) = host.save(&mut guest).await;
    let flat = host.directory();
    assert!(host.restored.flatten(&checkpoint, &flat, &host.storage).await.unwrap());
    let names = fs::read_dir(&flat).unwrap().map(|it| it.unwrap().file_name());
    let names = Vec::from_iter(std::collections::BTreeSet::from_iter(names));
    assert_eq!(names, ["memory", "memory-id.local"]);
    host.restore(&(flat, model), true).await;
}

#[tokio::test]
async fn changes_go_to_the_disk_only_while_they_would_take_half_of_the_free_memory() {
    // The other tests reserve nothing, as they have no free memory.
    let host = Host { writer: Writer::Runtime, ..Host::new() };
    let [mut first, mut second] = [host.boot(), host.boot()];
    second.write(7..9, 1);
    first.staging.make_room(SIZE, 3 * SIZE).await.unwrap();
    second.staging.make_room(SIZE, 3 * SIZE).await.unwrap();
    assert_eq!([first.staging.is_on_disk(), second.staging.is_on_disk()], [false, true]);
    host.save(&mut first).await;
    host.restore(&host.save(&mut second).await, true).await;

    second.staging.make_room(SIZE, 3 * SIZE).await.unwrap();
    assert!(!second.staging.is_on_disk());
}
