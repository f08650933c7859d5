//! The conformance suite on each storage, and how a home's storage is chosen.
#![allow(clippy::unwrap_used)]

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt, chown},
    path::Path,
    process::Command,
    sync::Arc,
};

use libtest_mimic::{Arguments, Trial};
use rustix::{
    process::{Gid, Uid, geteuid},
    thread,
};
use space_core::{Shelf, Size, Storage, Volume};
use space_store::{
    Btrfs, Directory, Draft, Sqlite,
    conformance::{CASES, NOTES, STATE},
};

const NOBODY: u32 = 65534;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

/// Gives `directory` to an ordinary user, and runs `test` on a thread that is that user.
fn as_user(directory: &Path, test: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if geteuid().is_root() {
                chown(directory, Some(NOBODY), Some(NOBODY)).unwrap();
                let uid = Uid::from_raw(NOBODY);
                let gid = Gid::from_raw(NOBODY);
                thread::set_thread_res_gid(gid, gid, gid).unwrap();
                thread::set_thread_res_uid(uid, uid, uid).unwrap();
            }
            test();
        });
    });
}

fn btrfs(home: &Path) -> Btrfs {
    Btrfs::create(&home.join("image"), Some(Size::gib(1))).unwrap()
}

fn trial(name: String, needs_root: bool, test: impl FnOnce(&Path) + Send + 'static) -> Trial {
    let cannot_run = needs_root && !geteuid().is_root();
    Trial::test(name, || {
        test(tempfile::tempdir()?.path());
        Ok(())
    })
    .with_ignored_flag(cannot_run)
    .with_kind(if cannot_run { "needs root" } else { "" })
}

fn main() {
    let mut trials = vec![
        trial("an_ordinary_user_gets_a_directory_and_keeps_it".into(), false, keeps_a_directory),
        trial("root_gets_btrfs_and_leaves_no_mount".into(), true, leaves_no_mount),
        trial("a_container_gets_btrfs_or_an_error".into(), true, in_a_container),
        trial("scattered_writes_leave_a_bounded_number_of_extents".into(), true, stays_compact),
        trial("a_full_host_fails_no_write_that_was_accepted".into(), true, on_a_full_host),
    ];
    for case in STATE {
        trials.push(trial(format!("sqlite::{}", case.name()), false, move |home| {
            block_on(case.run(Arc::new(Sqlite::open(&home.join("state")).unwrap()))).unwrap();
        }));
    }
    for case in NOTES {
        trials.push(trial(format!("sqlite::{}", case.name()), false, move |home| {
            block_on(case.run(Arc::new(Sqlite::open(&home.join("state")).unwrap()))).unwrap();
        }));
    }
    for case in CASES {
        let run = |storage: Arc<dyn Storage>| block_on(case.run(storage)).unwrap();
        trials.push(trial(format!("directory_as_user::{}", case.name()), false, move |home| {
            as_user(home, || run(Arc::new(Directory::open(home).unwrap())));
        }));
        trials.push(trial(format!("btrfs::{}", case.name()), true, move |home| {
            run(Arc::new(btrfs(home)));
        }));
        trials.push(trial(format!("btrfs_as_user::{}", case.name()), true, move |home| {
            let outer = btrfs(home);
            let root = outer.path(&Volume::new(Shelf::Scratch, "home").unwrap());
            fs::create_dir(&root).unwrap();
            let root = fs::File::open(root).unwrap();
            let root = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&root));
            as_user(root.as_ref(), || run(Arc::new(Btrfs::open(root.as_ref()).unwrap())));
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn keeps_a_directory(home: &Path) {
    let mut chosen = String::new();
    as_user(home, || chosen = space_store::open(home).unwrap().info().name.clone());
    assert!(!home.join("storage.btrfs").exists());
    assert_eq!(space_store::open(home).unwrap().info().name, chosen);
}

fn leaves_no_mount(home: &Path) {
    let volume = Volume::new(Shelf::Checkpoints, "kept").unwrap();
    let storage = space_store::open(home).unwrap();
    assert_eq!((&*storage.info().name, storage.info().reflinks), ("btrfs", true));
    block_on(async {
        let draft = Draft::create(&storage).await.unwrap();
        fs::write(draft.path().join("file"), "kept").unwrap();
        draft.publish_if(Ok(()), &volume).await.unwrap();
    });
    let overwritten = fs::write(storage.path(&volume).join("file"), "lost");
    assert_eq!(overwritten.unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    drop(storage);

    let storage = space_store::open(home).unwrap();
    assert_eq!(fs::read_to_string(storage.path(&volume).join("file")).unwrap(), "kept");
    drop(storage);
    // The loop device holds this lock for as long as it exists.
    if let Ok(image) = fs::File::open(home.join("storage.btrfs")) {
        image.lock().unwrap();
    }
    assert!(!fs::read_to_string("/proc/mounts").unwrap().contains(home.to_str().unwrap()));
}

/// On a thread whose `/dev` has only what a privileged container is given at its start.
fn in_a_container(home: &Path) {
    let test = || {
        space_testbed::SmallDisk::prepare_process().unwrap();
        let sh =
            |script| assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success());
        sh("mount -t tmpfs none /dev; mknod /dev/null c 1 3; mknod /dev/loop-control c 10 237");
        sh("mount -o remount,ro /dev");
        let error = space_store::open(home).unwrap_err();
        assert!(error.message().contains("Read-only") && error.remedy().is_some(), "{error}");
        assert_eq!(fs::read_dir(home).unwrap().count(), 0);

        sh("mount -o remount,rw /dev");
        let first = space_store::open(home).unwrap();
        sh("rm /dev/loop[0-9]*");
        assert_eq!(
            [&first, &space_store::open(home).unwrap()].map(|it| &*it.info().name),
            ["btrfs"; 2]
        );
    };
    std::thread::scope(|scope| _ = scope.spawn(test));
}

fn stays_compact(home: &Path) {
    let storage: Arc<dyn Storage> = Arc::new(btrfs(home));
    let draft = block_on(Draft::create(&storage)).unwrap();
    let path = draft.path().join("disk");
    let clone = draft.path().join("clone");
    let mut content = vec![1; 64 << 20];
    fs::write(&path, &content).unwrap();
    let writer = fs::File::options().write(true).open(&path).unwrap();
    let reader = fs::File::open(&path).unwrap();
    let extents = || {
        let report = Command::new("/usr/sbin/filefrag").arg("-sv").arg(&path).output().unwrap();
        report.stdout.split(|byte| *byte == b'\n').count()
    };
    let mut scatter = |pages: std::ops::Range<usize>| {
        writer.sync_all().unwrap();
        for at in pages.map(|page| page * 3 * 4096) {
            content[at] = 2;
            writer.write_all_at(&[2], at as u64).unwrap();
        }
        let before = extents();
        let modified = reader.metadata().unwrap().modified().unwrap();
        block_on(storage.defragment(&reader));
        assert_eq!(reader.metadata().unwrap().modified().unwrap(), modified);
        (before, extents())
    };
    let (before, after) = scatter(0..1000);
    assert!(before > 2000 && after == before, "{before} extents became {after}");
    block_on(storage.clone_file(&reader, &clone)).unwrap();
    let earlier = fs::read(&clone).unwrap();
    let (before, after) = scatter(1000..5000);
    assert!(before > 10_000 && (3500..4300).contains(&after), "{before} extents became {after}");
    assert!(fs::read(&path).unwrap() == content && fs::read(&clone).unwrap() == earlier);
    block_on(draft.discard());
}

/// Deleted files leave gaps between the chunks, and the host has taken their blocks back.
fn on_a_full_host(_: &Path) {
    let test = || {
        space_testbed::SmallDisk::prepare_process().unwrap();
        let host = space_testbed::SmallDisk::tmpfs(3).unwrap();
        let storage = Btrfs::create(&host.path().join("image"), Some(Size::gib(8))).unwrap();
        let directory = storage.path(&Volume::new(Shelf::Scratch, "files").unwrap());
        fs::create_dir(&directory).unwrap();
        // Returns how many MiB were accepted. The runtime reserves as often as this.
        let write = |name: &str, mib: usize| {
            let mut file = fs::File::create(directory.join(name)).unwrap();
            let accepted = (0..mib).take_while(|_| {
                block_on(storage.reserve());
                file.write_all(&[7; 1 << 20]).is_ok()
            });
            let accepted = accepted.count();
            file.sync_all().unwrap();
            accepted
        };
        assert_eq!(write("deleted", 1500), 1500);
        assert_eq!(write("last", 400), 400);
        fs::remove_file(directory.join("deleted")).unwrap();
        fs::File::open(&directory).and_then(|it| Ok(rustix::fs::syncfs(it)?)).unwrap();
        let image = fs::File::open(host.path().join("image")).unwrap();
        while image.metadata().unwrap().blocks() * 512 > 1400 << 20 {
            block_on(storage.release());
        }

        let filler = host.path().join("filler");
        let zeros = &mut io::repeat(0);
        io::copy(zeros, &mut fs::File::create(&filler).unwrap()).unwrap_err();
        let accepted = write("full", 2000);
        assert!((200..2000).contains(&accepted), "{accepted} MiB were accepted");

        fs::remove_file(filler).unwrap();
        assert_eq!(write("later", 600), 600);
        assert!(block_on(storage.room()).unwrap().free > Size::mib(256));
        block_on(storage.close());
    };
    std::thread::scope(|scope| _ = scope.spawn(test));
}
