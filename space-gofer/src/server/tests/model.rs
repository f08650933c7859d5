//! Random calls, on the overlay and on a directory of the host.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, PermissionsExt, symlink},
    path::Path,
};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use rustix::fs::{FallocateFlags, FileType, XattrFlags};
use space_core::Size;

use super::{Fixture, assert_same, host_tree, pattern, populate};
use crate::{
    metadata::Result,
    overlay::{Attributes, NodeId, Overlay},
};

#[derive(Clone, Debug)]
pub(super) enum Call {
    Create(String),
    MakeDirectory(String),
    /// With the length of its target.
    Symlink(String, usize),
    Link(String, String),
    Remove(String, bool),
    Rename(String, String),
    Write(String, u64, usize),
    Truncate(String, u64),
    Allocate(String, u64, u64),
    SetXattr(String, usize),
    /// Keeps a file in use from now on.
    Hold(String),
    Commit,
}

pub(super) fn calls() -> impl Strategy<Value = Vec<Call>> {
    let path = || "[ab](/[abc]){0,2}|c|b/link";
    let offset = || prop_oneof![0..20_000_u64, (0..40_u64).prop_map(|block| block * 4096)];
    let call = prop_oneof![
        4 => path().prop_map(Call::Create),
        3 => path().prop_map(Call::MakeDirectory),
        1 => (path(), prop_oneof![55..65_usize, 1..200_usize]).prop_map(|(at, n)| Call::Symlink(at, n)),
        2 => (path(), path()).prop_map(|(from, to)| Call::Link(from, to)),
        6 => (path(), any::<bool>()).prop_map(|(at, directory)| Call::Remove(at, directory)),
        8 => (path(), path()).prop_map(|(from, to)| Call::Rename(from, to)),
        12 => (path(), offset(), 1..9000_usize).prop_map(|(at, from, n)| Call::Write(at, from, n)),
        4 => (path(), offset()).prop_map(|(at, size)| Call::Truncate(at, size)),
        3 => (path(), offset(), 1..50_000_u64).prop_map(|(at, from, n)| Call::Allocate(at, from, n)),
        2 => (path(), 0..300_usize).prop_map(|(at, length)| Call::SetXattr(at, length)),
        1 => path().prop_map(Call::Hold),
        3 => Just(Call::Commit),
    ];
    vec(call, 100..400)
}

impl Call {
    pub(super) fn on_overlay(&self, overlay: &mut Overlay, held: &mut Vec<NodeId>) -> Result<()> {
        match self {
            Self::Create(path) => overlay.make(path, FileType::RegularFile, b""),
            Self::MakeDirectory(path) => overlay.make(path, FileType::Directory, b""),
            Self::Symlink(path, n) => overlay.make(path, FileType::Symlink, &vec![b'x'; *n]),
            Self::Link(from, to) => overlay.at(from, |this, target| {
                let link = this.beside(to, |this, at, name| this.link(at, name, target))?;
                this.release(link)
            }),
            Self::Remove(path, directory) => {
                overlay.beside(path, |this, at, name| this.remove(at, name, *directory))
            }
            Self::Rename(from, to) => overlay.beside(from, |this, from, old| {
                this.beside(to, |this, to, new| this.rename((from, old), (to, new)))
            }),
            Self::Write(path, offset, length) => overlay.at(path, |this, file| {
                this.write(file, *offset, &pattern(*length as u8, *length)).map(drop)
            }),
            Self::Truncate(path, size) => overlay.at(path, |this, file| {
                this.set_attributes(file, Attributes { size: Some(*size), ..Default::default() })
            }),
            Self::Allocate(path, offset, length) => {
                overlay.at(path, |this, file| this.allocate(file, *offset, *length))
            }
            Self::SetXattr(path, length) => overlay.at(path, |this, file| {
                let value = pattern(1, *length);
                this.set_xattr(file, b"user.note", Some(&value), XattrFlags::empty())?;
                assert_eq!(this.xattrs(file)?[&b"user.note"[..]], value);
                Ok(())
            }),
            Self::Hold(path) => overlay.at(path, |this, file| {
                this.hold(file);
                held.push(file);
                Ok(())
            }),
            Self::Commit => overlay.disk.commit(),
        }
    }

    fn on_host(&self, root: &Path) -> io::Result<()> {
        let at = |path: &String| root.join(path);
        let open = |path| {
            let flags = rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::NOFOLLOW;
            io::Result::Ok(File::from(rustix::fs::open(at(path), flags, 0.into())?))
        };
        let set_mode = |path| fs::set_permissions(at(path), Permissions::from_mode(0o750));
        match self {
            Self::Create(path) => File::create_new(at(path)).and_then(|_| set_mode(path)),
            Self::MakeDirectory(path) => fs::create_dir(at(path)).and_then(|()| set_mode(path)),
            Self::Symlink(path, length) => symlink("x".repeat(*length), at(path)),
            Self::Link(from, to) => fs::hard_link(at(from), at(to)),
            Self::Remove(path, true) => fs::remove_dir(at(path)),
            Self::Remove(path, false) => fs::remove_file(at(path)),
            Self::Rename(from, to) => {
                fs::rename(at(from), at(to))?;
                // Linux leaves both if they are links to one file.
                let is_left = from != to && at(from).symlink_metadata().is_ok();
                if is_left { fs::remove_file(at(from)) } else { Ok(()) }
            }
            Self::Write(path, offset, length) => {
                open(path)?.write_all_at(&pattern(*length as u8, *length), *offset)
            }
            Self::Truncate(path, size) => open(path)?.set_len(*size),
            Self::Allocate(path, offset, length) => {
                Ok(rustix::fs::fallocate(open(path)?, FallocateFlags::empty(), *offset, *length)?)
            }
            Self::SetXattr(path, _) | Self::Hold(path) => at(path).symlink_metadata().map(drop),
            Self::Commit => Ok(()),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    })]
    #[test]
    fn the_overlay_does_what_the_host_does_and_leaves_a_sound_disk(calls in calls()) {
        let fixture = Fixture::new(populate, Size::mib(64));
        let root = fixture.directory.path().join("root");
        for (round, calls) in calls.chunks(100).enumerate() {
            let mut overlay = fixture.open();
            assert_same(&overlay.tree(), &host_tree(&root));
            let mut held = Vec::new();
            for call in calls {
                let ours = call.on_overlay(&mut overlay, &mut held);
                let theirs = call.on_host(&root);
                assert_eq!(ours.is_ok(), theirs.is_ok(), "{call:?}: {ours:?}, and {theirs:?}");
            }
            assert_same(&overlay.tree(), &host_tree(&root));
            overlay.disk.commit().unwrap();
            // A restore opens the disk as it is, and a boot has it recovered first.
            if round % 2 == 1 {
                fixture.recover_and_check();
            }
        }
        fixture.recover_and_check();
        assert_same(&fixture.open().tree(), &host_tree(&root));
    }
}
