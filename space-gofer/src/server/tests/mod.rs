//! The host's own filesystem is the judge of what each call does, and `e2fsck` of what is on the disk.
#![allow(clippy::unwrap_used, clippy::cast_possible_truncation)]

mod crashes;
mod limits;
mod model;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::{FileExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use rustix::{fs::FileType, io::Errno};
use space_core::{Progress, Size, Storage};
use space_store::{Directory, Images};

use crate::{
    device::Device,
    erofs::Image,
    ext4::Filesystem,
    metadata::{Metadata, Result},
    overlay::{NodeId, Overlay},
};

/// Each path's mode, and its content or its target.
type Tree = BTreeMap<String, (u16, Vec<u8>)>;

fn pattern(seed: u8, length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8 ^ seed | 1).collect()
}

/// The files of the image.
fn populate(root: &Path) {
    fs::create_dir_all(root.join("a/b/c")).unwrap();
    fs::create_dir_all(root.join("b/a")).unwrap();
    for (path, length) in [("a/a", 10_000), ("a/b/a", 5), ("a/b/c/a", 0), ("b/b", 4096)] {
        fs::write(root.join(path), pattern(7, length)).unwrap();
    }
    symlink("nowhere", root.join("b/link")).unwrap();
}

/// A disk that need not survive the test.
struct Unsynced(Arc<File>);

impl Device for Unsynced {
    fn read(&self, buffer: &mut [u8], at: u64) -> Result<()> {
        self.0.read(buffer, at)
    }

    fn write(&self, data: &[u8], at: u64) {
        self.0.write_all_at(data, at).unwrap();
    }

    fn flush(&self) {}

    /// A device may leave anything there.
    fn discard(&self, range: std::ops::Range<u64>) {
        self.write(&vec![0xdd; (range.end - range.start).min(1 << 20) as usize], range.start);
    }
}

struct Fixture {
    directory: tempfile::TempDir,
    image: PathBuf,
    disk: PathBuf,
}

impl Fixture {
    fn new(populate: impl Fn(&Path), size: Size) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        populate(&path("root"));
        run("tar", &["--xattrs", "-C", "root", "-cf", "root.tar", "."], directory.path());
        let storage: Arc<dyn Storage> = Arc::new(Directory::open(&path("storage")).unwrap());
        let images = Images::new(storage, path("digests"), Progress::default());
        let source = format!("tar:{}", path("root.tar").display());
        let tokio = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let image = images.path(tokio.block_on(images.import(&source)).unwrap().digest).unwrap();
        space_store::make_disk(&path("disk"), size).unwrap();
        Self { image, disk: path("disk"), directory }
    }

    fn file(&self) -> Arc<File> {
        File::options().read(true).write(true).open(&self.disk).unwrap().into()
    }

    fn open_on(&self, device: impl Device + 'static) -> Overlay {
        let image = Image::open(File::open(&self.image).unwrap()).unwrap();
        Overlay::open(image, Filesystem::open(Box::new(device)).unwrap()).unwrap()
    }

    fn open(&self) -> Overlay {
        self.open_on(Unsynced(self.file()))
    }

    fn run(&self, program: &str, arguments: &[&str]) -> String {
        run(program, arguments, self.directory.path())
    }

    /// Does what a cold boot does, and then fails if anything is amiss.
    fn recover_and_check(&self) {
        self.run("e2fsck", &["-p", "-E", "journal_only", "disk"]);
        let report = self.run("e2fsck", &["-fn", "disk"]);
        assert!(!report.contains("? no"), "{report}");
    }
}

fn run(program: &str, arguments: &[&str], directory: &Path) -> String {
    let mut command = Command::new(program);
    command.args(arguments).env("PATH", "/usr/bin:/usr/sbin:/bin:/sbin").current_dir(directory);
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{program} {arguments:?}: {said}");
    said
}

impl Overlay {
    /// Runs `work` on the file at `path`.
    fn at<T>(
        &mut self,
        path: &str,
        work: impl FnOnce(&mut Self, NodeId) -> Result<T>,
    ) -> Result<T> {
        let mut node = self.root;
        self.hold(node);
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let child = self.lookup(node, name.as_bytes());
            self.release(node)?;
            node = child?.ok_or(Errno::NOENT)?;
        }
        let outcome = work(self, node);
        self.release(node).and(outcome)
    }

    /// Runs `work` with the directory of `path`, and the name in that.
    fn beside<T>(
        &mut self,
        path: &str,
        work: impl FnOnce(&mut Self, NodeId, &[u8]) -> Result<T>,
    ) -> Result<T> {
        let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
        self.at(parent, |this, parent| match this.metadata(parent)?.is_directory() {
            true => work(this, parent, name.as_bytes()),
            false => Err(Errno::NOTDIR),
        })
    }

    fn make(&mut self, path: &str, kind: FileType, target: &[u8]) -> Result<()> {
        let metadata =
            Metadata::new(kind, if kind == FileType::Symlink { 0o777 } else { 0o750 }, 0, 0);
        let node = self.beside(path, |this, at, name| this.create(at, name, &metadata, target))?;
        self.release(node)
    }

    fn tree(&mut self) -> Tree {
        let mut tree = Tree::new();
        let mut left = vec![String::new()];
        while let Some(path) = left.pop() {
            let describe =
                |this: &mut Self, node| {
                    let metadata = this.metadata(node)?;
                    let mut content = Vec::new();
                    match metadata.kind() {
                        FileType::Symlink => content = this.link_target(node)?,
                        FileType::Directory => left.extend(this.list(node)?.iter().map(|entry| {
                            format!("{path}/{}", String::from_utf8_lossy(&entry.name))
                        })),
                        _ => {
                            content.resize(metadata.size as usize, 0xee);
                            assert_eq!(this.read(node, 0, &mut content)?, content.len());
                        }
                    }
                    Ok((metadata.mode, content))
                };
            let file = self.at(&path, describe).unwrap();
            tree.insert(path, file);
        }
        tree.remove("");
        tree
    }
}

fn host_tree(root: &Path) -> Tree {
    let mut tree = Tree::new();
    let mut left = vec![root.to_owned()];
    while let Some(directory) = left.pop() {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let metadata = path.symlink_metadata().unwrap();
            let content = match path.read_link() {
                Ok(target) => target.into_os_string().into_encoded_bytes(),
                Err(_) => fs::read(&path).unwrap_or_default(),
            };
            let name = format!("/{}", path.strip_prefix(root).unwrap().display());
            tree.insert(name, (metadata.permissions().mode() as u16, content));
            left.extend(metadata.is_dir().then_some(path));
        }
    }
    tree
}

#[track_caller]
fn assert_same(ours: &Tree, theirs: &Tree) {
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    let differing = ours.iter().find(|(path, file)| theirs[*path] != **file);
    assert_eq!(differing.map(|(path, _)| path), None);
}
