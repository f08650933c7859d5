use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use rustix::fs::FallocateFlags;
use space_core::ErrorKind;

use super::*;
use crate::Directory;

struct Host {
    root: tempfile::TempDir,
    storage: Directory,
}

impl Host {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        Self { storage: Directory::open(root.path()).unwrap(), root }
    }

    fn new_path(&self) -> PathBuf {
        tempfile::tempdir_in(&self.root).unwrap().keep().join("disk")
    }

    fn blank(&self, size: usize) -> File {
        let file = tempfile::tempfile_in(&self.root).unwrap();
        file.set_len(size as u64).unwrap();
        file
    }

    async fn save(&self, live: &File, previous: Option<&PathBuf>) -> PathBuf {
        let path = self.new_path();
        LayeredDisk::save(live, previous.cloned(), &path, &self.storage).await.unwrap();
        path
    }

    async fn flatten(&self, saved: &Path) -> PathBuf {
        let path = self.new_path();
        LayeredDisk::open(saved).unwrap().flatten(&path, &self.storage).await.unwrap();
        path
    }

    async fn content(&self, saved: &Path) -> Vec<u8> {
        let flat = self.flatten(saved).await;
        let content = fs::read(&flat).unwrap();
        fs::remove_file(flat).unwrap();
        content
    }

    fn used(&self) -> u64 {
        let children = |path: PathBuf| fs::read_dir(path).unwrap().map(Result::unwrap);
        let files = children(self.root.path().into()).flat_map(|it| children(it.path()));
        let sizes = files.map(|it| it.metadata().unwrap()).map(|it| (it.ino(), it.blocks() * 512));
        BTreeSet::from_iter(sizes).into_iter().map(|(_, size)| size).sum()
    }
}

/// Its last block is short.
const SIZE: usize = 5 * CHUNK + 5000;

#[derive(Clone, Debug)]
enum Step {
    Write { start: usize, length: usize, byte: u8 },
    Trim { start: usize, length: usize },
    Save,
    WriteDuringSave { start: usize, byte: u8 },
    Restore(Index),
    Remove(Index),
}

fn step() -> impl Strategy<Value = Step> {
    let range = (0..SIZE, prop_oneof![1..9000_usize, 1..3 * CHUNK]);
    prop_oneof![
        12 => (range.clone(), 0..4_u8).prop_map(|((start, length), byte)| Step::Write { start, length, byte }),
        3 => range.prop_map(|(start, length)| Step::Trim { start, length }),
        12 => Just(Step::Save),
        6 => (0..SIZE, any::<u8>()).prop_map(|(start, byte)| Step::WriteDuringSave { start, byte }),
        1 => any::<Index>().prop_map(Step::Restore),
        2 => any::<Index>().prop_map(Step::Remove),
    ]
}

async fn follow(steps: Vec<Step>) {
    let host = Host::new();
    let mut live = host.blank(SIZE);
    let mut model = vec![0; SIZE];
    let mut previous = host.save(&live, None).await;
    let mut saved = vec![(previous.clone(), model.clone())];
    for step in steps {
        match step {
            Step::Write { start, length, byte } => {
                let part = &mut model[start..SIZE.min(start + length)];
                part.iter_mut().zip((0..61).cycle()).for_each(|(it, at)| *it = byte * at);
                live.write_all_at(part, start as u64).unwrap();
            }
            Step::Trim { start, length } => {
                model[start..SIZE.min(start + length)].fill(0);
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(&live, hole, start as u64, length as u64).unwrap();
            }
            Step::Save => {
                previous = host.save(&live, Some(&previous)).await;
                saved.push((previous.clone(), model.clone()));
            }
            Step::WriteDuringSave { start, byte } => {
                previous = host.save(&live, Some(&previous)).await;
                model[start] = byte;
                live.write_all_at(&[byte], start as u64).unwrap();
                LayeredDisk::open(&previous).unwrap().catch_up(&live).unwrap();
                saved.push((previous.clone(), model.clone()));
            }
            Step::Restore(index) => {
                (previous, model) = index.get(&saved).clone();
                let flat = host.flatten(&previous).await;
                live = File::options().read(true).write(true).open(flat).unwrap();
            }
            Step::Remove(index) if saved.len() > 1 => {
                let (path, _) = saved.remove(index.index(saved.len()));
                fs::remove_dir_all(path.parent().unwrap()).unwrap();
            }
            Step::Remove(_) => {}
        }
    }
    for (path, model) in &saved {
        assert!(host.content(path).await == *model, "{path:?} differs");
    }
    for pair in saved.windows(2) {
        let [one, other] = [0, 1].map(|at| LayeredDisk::open(&pair[at].0).unwrap());
        assert_eq!(one.is_same_as(&other).unwrap(), pair[0].1 == pair[1].1);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, max_shrink_iters: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn each_saved_disk_gives_back_what_was_saved(steps in vec(step(), 60..100)) {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(follow(steps));
    }
}

#[tokio::test]
async fn saves_take_room_for_what_has_changed_and_keep_few_files() {
    const WRITTEN: u64 = 16 << 10;
    const SAVES: u64 = 100;
    let host = Host::new();
    let live = host.blank(8 << 20);
    let template = host.save(&live, None).await;
    live.write_all_at(&vec![1; 4 << 20], 0).unwrap();
    let mut saved = host.save(&live, Some(&template)).await;
    let before = host.used();
    for count in 0..SAVES {
        live.write_all_at(&[2; 16 << 10], count * 3 * WRITTEN).unwrap();
        saved = host.save(&live, Some(&saved)).await;
        assert!(LayeredDisk::open(&saved).unwrap().files().count() <= MAX_FILES);
    }
    let added = host.used() - before;
    assert!((SAVES * WRITTEN..3 * SAVES * WRITTEN).contains(&added), "{added}");
}

#[tokio::test]
async fn a_disk_that_has_been_emptied_or_resized_is_saved_anew() {
    let host = Host::new();
    let full = host.blank(32 << 20);
    full.write_all_at(&vec![1; 20 << 20], 0).unwrap();
    let saved = host.save(&full, None).await;
    let used = |path: PathBuf| LayeredDisk::open(&path).unwrap().used().unwrap().as_mib();
    assert_eq!(used(host.save(&full, Some(&saved)).await), 20);
    assert_eq!(used(host.save(&host.blank(32 << 20), Some(&saved)).await), 0);

    full.set_len(33 << 20).unwrap();
    assert_eq!(host.content(&host.save(&full, Some(&saved)).await).await.len(), 33 << 20);
}

#[tokio::test]
async fn a_layer_has_this_format_and_a_damaged_one_is_neither_read_nor_built_on() {
    let host = Host::new();
    let saved = host.new_path();
    fs::write(&saved, [1; 4 * 4096]).unwrap();
    let store = |table: &[u64]| {
        let table = table.iter().flat_map(|number| number.to_le_bytes());
        fs::write(numbered(&saved, 1), Vec::from_iter([7; 4096].into_iter().chain(table))).unwrap();
    };
    store(&[0, 4096, 0, 8192, 4096, 1, 2]);
    assert!(host.content(&saved).await == [[0; 4096], [1; 4096], [7; 4096], [1; 4096]].concat());

    let damaged: [&[u64]; 6] = [
        &[8192, 4096, 1, 0, 4096, 0, 2],
        &[16384, 4096, 1, 1],
        &[0, u64::MAX, 1, 1],
        &[0, 8192, 1, 1],
        &[0, 2048, 2, 1],
        &[0, 4096, 1, u64::MAX],
    ];
    for table in damaged {
        store(table);
        assert_eq!(LayeredDisk::open(&saved).unwrap_err().kind(), ErrorKind::Corrupt, "{table:?}");
        let next = host.save(&host.blank(4 * 4096), Some(&saved)).await;
        assert!(host.content(&next).await == [0; 4 * 4096]);
    }
}
