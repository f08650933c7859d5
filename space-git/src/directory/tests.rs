//! Fails or kills an apply at each of its steps, after random edits on both sides.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use fastrand::Rng;
use space_core::lock;

use super::Directory;
use crate::{Commit, Mark, Repository};

const SEEDS: u64 = 12;

/// The step in a directory that fails, counted down.
struct Fault {
    steps_left: usize,
    /// A process that is killed takes no later step either, not even to undo.
    is_kill: bool,
    has_struck: bool,
}

static FAULTS: Mutex<BTreeMap<PathBuf, Fault>> = Mutex::new(BTreeMap::new());

pub(super) fn injected_fault(root: &Path) -> io::Result<()> {
    let mut faults = lock(&FAULTS);
    let Some(fault) = faults.get_mut(root) else { return Ok(()) };
    let strikes = if fault.has_struck { fault.is_kill } else { fault.steps_left == 0 };
    fault.steps_left = fault.steps_left.saturating_sub(1);
    fault.has_struck |= strikes;
    if strikes { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
}

/// Runs `work` with a fault at a step, and says whether it came that far.
async fn with_fault<T>(
    root: &Path,
    step: usize,
    is_kill: bool,
    work: impl Future<Output = T>,
) -> (T, bool) {
    lock(&FAULTS).insert(root.into(), Fault { steps_left: step, is_kill, has_struck: false });
    let outcome = work.await;
    (outcome, lock(&FAULTS).remove(root).unwrap().has_struck)
}

fn sh(directory: &Path, script: &str) -> String {
    let git = "git() { command git -c user.name=me -c user.email=me@example.test \"$@\"; }";
    let mut sh = Command::new("sh");
    let output = sh.args(["-ec", &format!("{git}; {script}")]).current_dir(directory).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// Each file, link and directory, with its mode and content.
fn contents(root: &Path) -> String {
    let list = "find . -name .git -prune -o -printf '%p %y %m %l ' -type f -exec cat {} ';' \
                -printf '\\n' -o -printf '\\n'";
    sh(root, &format!("{list} | sort"))
}

/// Writes, removes or changes the mode or the type of one of a few paths, of which some are ignored.
fn edit(root: &Path, random: &mut Rng) {
    let name = |_| random.choice(["a", "b", "c d", "e", "f", "g", "ignored"]).unwrap();
    let names: Vec<_> = (0..3).map(name).collect();
    let mut path = root.to_owned();
    for name in &names[..random.usize(1..=3)] {
        if !path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            let _ = fs::remove_file(&path);
            fs::create_dir(&path).unwrap();
        }
        path.push(name);
    }
    let choice = random.u8(..6);
    if choice == 0 && path.symlink_metadata().is_ok_and(|it| it.is_file()) {
        let mode = random.choice([0o600, 0o755, 0o644]).unwrap();
        return fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    }
    let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    match choice {
        1 => {}
        2 => symlink(random.choice(["..", "a", "/nowhere"]).unwrap(), path).unwrap(),
        _ => fs::write(path, random.u64(..).to_string()).unwrap(),
    }
}

struct Case {
    scratch: tempfile::TempDir,
    root: PathBuf,
    directory: Directory,
    repository: Repository,
    base: Commit,
    work: Commit,
}

impl Case {
    async fn new(first: impl FnOnce(&Path), then: impl FnOnce(&Path, &Path)) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap().join("host");
        sh(scratch.path(), "git init -q host; echo ignored/ > host/.gitignore");
        first(&root);
        let directory = Directory::open(&root).await.unwrap();
        let (repository, _) = directory.take(&scratch.path().join("w.git"), &[]).await.unwrap();
        let base = repository.resolve("HEAD").await.unwrap().unwrap();
        sh(scratch.path(), "git clone -q w.git guest");
        let guest = scratch.path().join("guest");
        then(&root, &guest);
        let push = "git add -Af; git commit -q --allow-empty -m work; git push -q; git rev-parse @";
        let work = sh(&guest, push).parse().unwrap();
        Self { scratch, root, directory, repository, base, work }
    }

    async fn random(seed: u64) -> Self {
        let mut early = Rng::with_seed(seed);
        let mut late = Rng::with_seed(!seed);
        let then = |host: &Path, guest: &Path| {
            (0..3).for_each(|_| edit(host, &mut late));
            (0..5).for_each(|_| edit(guest, &mut late));
        };
        Self::new(|host| (0..12).for_each(|_| edit(host, &mut early)), then).await
    }

    /// Says whether the call reports that it has changed the files.
    async fn apply(&self, mark: &Mark) -> bool {
        let outcome = self.directory.apply(&self.repository, &self.base, &self.work, mark).await;
        matches!(outcome, Ok(Ok(_)))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn whatever_step_fails_the_directory_is_wholly_before_or_wholly_after() {
    let check = async |seed: u64| {
        let twin = Case::random(seed).await;
        let before = contents(&twin.root);
        if !twin.apply(&Mark::random()).await {
            assert_eq!(contents(&twin.root), before, "seed {seed}");
            return 0;
        }
        let after = contents(&twin.root);
        let is_kill = seed.is_multiple_of(2);
        assert_ne!(after, before, "seed {seed}");
        let mut case = Case::random(seed).await;
        for step in 0.. {
            let mark = Mark::random();
            let (is_applied, has_struck) =
                with_fault(&case.root, step, is_kill, case.apply(&mark)).await;
            let at = format!("seed {seed}, step {step}");
            if !is_kill && !is_applied {
                assert_eq!(contents(&case.root), before, "{at}, at once");
            }
            // The call that cleans up is killed too, a little later each time.
            let finish = |n| with_fault(&case.root, n, true, case.repository.finish_apply());
            for later in 0.. {
                if let (finished, false) = finish(later * 3).await {
                    finished.unwrap();
                    break;
                }
            }
            let is_marked = case.repository.marked(&mark).await.unwrap().is_some();
            assert_eq!(is_marked, is_applied, "{at}");
            assert_eq!(&contents(&case.root), if is_applied { &after } else { &before }, "{at}");
            if !has_struck {
                assert!(is_applied, "{at}");
                return step;
            } else if is_applied {
                case = Case::random(seed).await;
            }
        }
        unreachable!()
    };
    let seeds = (0..SEEDS).map(|seed| tokio::spawn(check(seed)));
    let steps = futures::future::try_join_all(seeds).await.unwrap();
    println!("the steps that failed, by seed: {steps:?}");
    let applied = steps.iter().filter(|count| **count > 10).count();
    assert!(applied >= 4 && steps.contains(&0), "both kinds of case are to be there: {steps:?}");
}

async fn half_applied() -> Case {
    let first = |host: &Path| _ = sh(host, "echo old > a; echo old > b");
    let case = Case::new(first, |_, guest| _ = sh(guest, "echo new > a; echo new > b")).await;
    for step in 0.. {
        with_fault(&case.root, step, true, case.apply(&Mark::random())).await;
        if sh(&case.root, "cat a b || :") == "new\nold" {
            break;
        }
        assert!(!case.repository.finish_apply().await.unwrap());
    }
    case
}

#[tokio::test]
async fn an_edit_after_a_kill_is_kept_and_so_is_the_file_from_before() {
    let case = half_applied().await;
    sh(&case.root, "echo mine >> a");
    assert!(!case.repository.finish_apply().await.unwrap());
    assert_eq!(sh(&case.root, "cat a a.before-apply-* b"), "new\nmine\nold\nold");
}

#[tokio::test]
async fn a_stored_journal_of_format_1_is_undone() {
    let case = Case::new(|_| (), |_, _| ()).await;
    let journal = include_str!("../../tests/git/apply-journal-1.json");
    let journal = journal.replace("/project", case.root.to_str().unwrap());
    fs::write(case.scratch.path().join("w.git/space-apply.json"), journal).unwrap();
    let stage = ".space-apply-0123456789ab";
    let cut_short =
        "mkdir -p $0/new $0/old-1 d; echo old > $0/old-0; echo new > a; touch -d @1000 a";
    sh(&case.root, &cut_short.replace("$0", stage));
    assert!(!case.repository.finish_apply().await.unwrap());
    assert_eq!(sh(&case.root, "cat a; ls -Ap"), "old\n.git/\n.gitignore\na\ne/");
}

#[tokio::test]
async fn the_directory_is_tidied_though_the_repository_cannot_be_written() {
    let case = Case::new(|_| (), |_, guest| _ = sh(guest, "echo new > a")).await;
    let mark = Mark::random();
    let held = case.repository.path().join(format!("{}.lock", mark.reference()));
    fs::create_dir_all(&held).unwrap();
    assert!(case.apply(&mark).await);
    assert_eq!(sh(&case.root, "ls -A"), ".git\n.gitignore\na");
    assert!(case.repository.marked(&mark).await.unwrap().is_none());
    fs::remove_dir(held).unwrap();
    assert!(case.repository.finish_apply().await.unwrap());
    assert_eq!(case.repository.marked(&mark).await.unwrap(), Some(case.work));
}
