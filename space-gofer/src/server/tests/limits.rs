//! Large, full and damaged disks, and what other programs have written.

use std::fs;

use rustix::{
    fs::{FileType, XattrFlags},
    io::Errno,
};
use space_core::Size;

use super::{Fixture, assert_same, host_tree, pattern, populate};
use crate::{
    device::Device,
    ext4::{self, Filesystem},
    metadata::{Metadata, Time},
    overlay::{Attributes, Overlay},
};

fn remove(overlay: &mut Overlay, path: &str, as_directory: bool) {
    overlay.beside(path, |this, at, name| this.remove(at, name, as_directory)).unwrap();
}

#[test]
fn a_file_in_many_pieces_reads_back_and_gives_all_its_blocks_back() {
    let fixture = Fixture::new(populate, Size::gib(1));
    let mut overlay = fixture.open();
    let free = overlay.disk.usage().free_blocks;
    overlay.make("holes", FileType::RegularFile, b"").unwrap();
    // That takes a tree of three levels, and blocks in groups that have had no bitmap.
    let offsets = || (0..3000_u64).map(|piece| piece * 3 * 4096 + 100);
    let write = |this: &mut Overlay, file| {
        offsets().try_for_each(|at| this.write(file, at, &at.to_le_bytes()).map(drop))?;
        this.allocate(file, 1 << 40, 600 << 20)
    };
    overlay.at("holes", write).unwrap();
    overlay.disk.commit().unwrap();
    fixture.recover_and_check();
    assert!(fixture.run("debugfs", &["-R", "extents /upper/holes", "disk"]).contains(" 2/ 2 "));

    let mut overlay = fixture.open();
    for (at, expected) in offsets().map(|at| (at, at)).chain([(5000, 0), (1 << 40, 0)]) {
        let mut found = [1; 8];
        overlay.at("holes", |this, file| this.read(file, at, &mut found)).unwrap();
        assert_eq!(u64::from_le_bytes(found), expected);
    }
    remove(&mut overlay, "holes", false);
    overlay.disk.commit().unwrap();
    assert_eq!(overlay.disk.usage().free_blocks, free);
    fixture.recover_and_check();
}

#[test]
fn a_full_disk_refuses_new_files_and_still_removes_those_of_the_image() {
    let fixture = Fixture::new(populate, Size::mib(64));
    let mut overlay = fixture.open();
    overlay.make("large", FileType::RegularFile, b"").unwrap();
    let too_much = overlay.at("large", |this, file| this.allocate(file, 0, 64 << 20));
    assert_eq!(too_much, Err(Errno::NOSPC));
    overlay.disk.commit().unwrap();
    let mut size = 0;
    let refusal = loop {
        match overlay.at("large", |this, file| this.write(file, size, &pattern(1, 1 << 20))) {
            Ok(written) => size += written as u64,
            Err(errno) => break errno,
        }
    };
    assert_eq!(refusal, Errno::NOSPC);
    assert!((50 << 20..64 << 20).contains(&size), "{size}");

    let fits = |count: &u32| overlay.make(&count.to_string(), FileType::Directory, b"").is_ok();
    assert!((1..100).contains(&(0..).take_while(fits).count()));

    let before = overlay.tree();
    assert_eq!(overlay.make("small", FileType::Directory, b""), Err(Errno::NOSPC));
    assert_eq!(overlay.at("a/a", |this, file| this.write(file, 0, b"x")), Err(Errno::NOSPC));
    assert_same(&overlay.tree(), &before);
    remove(&mut overlay, "a/b/c/a", false);
    remove(&mut overlay, "a/b/c", true);
    overlay.disk.commit().unwrap();
    fixture.recover_and_check();
}

#[test]
fn the_last_inode_is_refused_and_the_journal_goes_round() {
    let fixture = Fixture::new(populate, Size::mib(64));
    let mut overlay = fixture.open();
    let mut count = 0;
    while overlay.make(&format!("b/{count:040}"), FileType::Directory, b"").is_ok() {
        overlay.disk.tidy().unwrap();
        count += 1;
    }
    assert!((8000..8192).contains(&count), "{count}");
    overlay.disk.commit().unwrap();
    fixture.recover_and_check();
    assert_eq!(fixture.open().at("b", |this, node| this.list(node)).unwrap().len(), count + 3);
}

#[test]
fn large_directories_of_the_image_and_with_a_hash_tree_can_be_read_and_changed() {
    let many = |root: &std::path::Path| {
        fs::create_dir_all(root.join("many")).unwrap();
        (0..9000).for_each(|n| fs::write(root.join(format!("many/{n:0250}")), "").unwrap());
    };
    let fixture = Fixture::new(many, Size::gib(1));
    let root = fixture.directory.path().join("root");
    let mut overlay = fixture.open();
    assert_same(&overlay.tree(), &host_tree(&root));
    for n in 0..9000 {
        let touch = |this: &mut Overlay, file| this.set_attributes(file, Attributes::default());
        overlay.at(&format!("many/{n:0250}"), touch).unwrap();
        overlay.disk.tidy().unwrap();
    }
    overlay.disk.commit().unwrap();
    fixture.run("sh", &["-c", "e2fsck -fyD disk; test $? -le 1"]);
    let tree = fixture.run("debugfs", &["-R", "htree /upper/many", "disk"]);
    assert!(tree.contains("Indirect levels: 1"), "{}", &tree[..400]);

    let mut overlay = fixture.open();
    assert_same(&overlay.tree(), &host_tree(&root));
    remove(&mut overlay, &format!("many/{:0250}", 5), false);
    fs::remove_file(root.join(format!("many/{:0250}", 5))).unwrap();
    overlay.disk.commit().unwrap();
    fixture.recover_and_check();
    assert_same(&fixture.open().tree(), &host_tree(&root));
}

#[test]
fn a_file_keeps_its_owner_times_and_attributes_as_it_is_copied_up() {
    let with_attribute = |root: &std::path::Path| {
        populate(root);
        rustix::fs::setxattr(root.join("a/a"), "user.a", b"1", XattrFlags::empty()).unwrap();
    };
    let fixture = Fixture::new(with_attribute, Size::mib(64));
    let mut overlay = fixture.open();
    let directory = overlay.at("a", |this, node| this.metadata(node)).unwrap();
    let times = [-5, 5 << 30].map(|seconds| Time { seconds, nanoseconds: 999_999_999 });
    let [accessed, modified] = times.map(Some);
    let new = Attributes { uid: Some(70_000), accessed, modified, ..Default::default() };
    overlay.at("a/a", |this, file| this.set_attributes(file, new)).unwrap();
    overlay.disk.commit().unwrap();
    fixture.recover_and_check();

    let status = fixture.run("debugfs", &["-R", "stat /upper/a/a", "disk"]);
    for expected in ["User: 70000", "1969", "2140", "user.a (1) = \"1\""] {
        assert!(status.contains(expected), "{status}");
    }
    let mut overlay = fixture.open();
    let file = overlay.at("a/a", |this, file| this.metadata(file)).unwrap();
    assert_eq!([file.accessed, file.modified], times);
    let copy = overlay.at("a", |this, node| this.metadata(node)).unwrap();
    assert_eq!(Metadata { size: directory.size, ..copy }, directory);
}

#[test]
fn a_removed_file_lasts_while_it_is_used_and_can_get_a_name_again() {
    let fixture = Fixture::new(populate, Size::mib(64));
    let mut overlay = fixture.open();
    let file = overlay.at("a/a", |this, file| Ok(file).inspect(|it| this.hold(*it))).unwrap();
    remove(&mut overlay, "a/a", false);
    overlay.write(file, 0, b"still").unwrap();
    let (name, link) = overlay.name_removed_files().unwrap().remove(0);
    assert_eq!(overlay.identity(link), overlay.identity(file));
    assert!(!overlay.tree().keys().any(|path| path.contains(".space")));
    overlay.disk.commit().unwrap();
    fixture.recover_and_check();

    let mut start = [0; 5];
    let path = format!(".space/{name}");
    fixture.open().at(&path, |this, file| this.read(file, 0, &mut start)).unwrap();
    assert_eq!(&start, b"still");
}

#[test]
fn a_disk_that_has_grown_or_has_newer_features_is_used_to_its_end() {
    let features = "metadata_csum_seed,orphan_file,meta_bg,^resize_inode";
    for make in ["true".into(), format!("mke2fs -Fq -t ext4 -b4096 -I256 -O {features} disk")] {
        let fixture = Fixture::new(populate, Size::mib(64));
        fixture.run("sh", &["-ec", &format!("{make}; truncate -s 20G disk; resize2fs -f disk")]);
        let mut overlay = fixture.open();
        overlay.make("large", FileType::RegularFile, b"").unwrap();
        let free = u64::from(overlay.disk.usage().free_blocks - 8) * ext4::BLOCK as u64;
        assert!(free > 18 << 30);
        overlay.at("large", |this, file| this.allocate(file, 0, free)).unwrap();
        overlay.disk.commit().unwrap();
        fixture.recover_and_check();
    }
}

#[test]
fn damage_is_an_error_for_the_file_that_has_it() {
    let fixture = Fixture::new(populate, Size::mib(64));
    let mut overlay = fixture.open();
    overlay.make("c", FileType::Directory, b"").unwrap();
    overlay.make("c/file", FileType::RegularFile, b"").unwrap();
    overlay.disk.commit().unwrap();
    fixture.recover_and_check();
    fixture.run("debugfs", &["-w", "-R", "zap_block -f /upper/c -o 40 -l 1 -p 7 0", "disk"]);
    let mut overlay = fixture.open();
    assert_eq!(overlay.at("c/file", |_, _| Ok(())), Err(Errno::IO));
    assert_eq!(overlay.at("a/a", |_, _| Ok(())), Ok(()));

    fixture.file().write(b"x", 1024 + 0x78);
    let refusal = Filesystem::open(Box::new(fixture.file())).err();
    assert_eq!(refusal.unwrap(), "its superblock is damaged");
}
