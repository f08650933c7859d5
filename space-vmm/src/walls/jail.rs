//! Namespaces in which a VMM sees nothing but what it needs, and a user id for it alone.
//!
//! Its root is a read-only tmpfs with its libraries, three devices, its own descriptors and `/run`
//! for its sockets. That goes with the process, so no crash leaves anything to clear up.
//!
//! Firecracker's jailer would not do. It needs root, closes the descriptors by which a VMM gets its
//! files, copies the program for each VM, and leaves its directory behind.

use std::{
    collections::BTreeSet,
    ffi::{CStr, CString},
    fs::File,
    io,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, FileType, Gid, Mode, OFlags, Uid},
    mount::{
        self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
        MoveMountFlags, UnmountFlags,
    },
    process,
    thread::{self, UnshareFlags},
};

use super::{
    Role, checked,
    files::{LISTEN, Sealed, WRITE},
};

/// A VMM's user and group is this plus its process id, which is at most 2^22. The range begins where
/// that of systemd's containers ends.
const FIRST_USER: u32 = 0x7000_0000;
const KVM: &str = "/dev/kvm";

/// Which user a jailed VMM runs as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum User {
    /// A dedicated user. This requires root.
    Own,
    /// The runtime's, in a user namespace.
    Runtime,
}

/// The plan of a jail. Its paths are relative to the new root.
pub(super) struct Jail {
    user: User,
    directories: BTreeSet<CString>,
    /// From where on the host, to where, and whether that is a directory.
    binds: Vec<(CString, CString, bool)>,
    /// The number of the device, if the jail needs a node of its own for it.
    kvm: Option<u64>,
    /// What to write where, to set the user namespace up.
    maps: [(&'static CStr, String); 3],
}

impl Jail {
    pub(super) fn new(user: User, role: Role, needed: &[PathBuf]) -> io::Result<Self> {
        let kvm =
            std::fs::metadata(KVM).ok().filter(|_| role == Role::Vmm).map(|device| device.rdev());
        let own_kvm = kvm.filter(|_| user == User::Own);
        let shared_kvm = kvm.map(|_| KVM);
        let others = ["/dev/null", "/dev/urandom", "/proc/self/fd"].into_iter();
        let others = others.chain(shared_kvm.filter(|_| own_kvm.is_none())).map(Path::new);
        let text = |path: &Path| CString::new(path.as_os_str().as_bytes());
        let mut directories = BTreeSet::from([c"run".to_owned()]);
        let mut binds = Vec::new();
        for path in needed.iter().map(Path::new).chain(others) {
            let inside = path.strip_prefix("/").map_err(io::Error::other)?;
            for above in inside.ancestors().skip(1).filter(|it| it.file_name().is_some()) {
                directories.insert(text(above)?);
            }
            binds.push((text(path)?, text(inside)?, path.is_dir()));
        }
        let maps = [
            (c"/proc/self/setgroups", "deny".to_owned()),
            (c"/proc/self/uid_map", format!("65534 {} 1", process::geteuid().as_raw())),
            (c"/proc/self/gid_map", format!("65534 {} 1", process::getegid().as_raw())),
        ];
        Ok(Self { user, directories, binds, kvm: own_kvm, maps })
    }

    /// Moves the calling process, which has one thread, into the jail. It allocates nothing.
    pub(super) fn enter(&self, rules: &Sealed, writable: &[File]) -> io::Result<()> {
        // The first process of a PID namespace ignores the signal by which a VMM dies with its owner.
        let mut spaces = UnshareFlags::NEWNS | UnshareFlags::NEWNET;
        spaces |= UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
        spaces.set(UnshareFlags::NEWUSER, self.user == User::Runtime);
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { thread::unshare_unsafe(spaces) }?;
        for (path, content) in self.maps.iter().filter(|_| self.user == User::Runtime) {
            let file = rustix::fs::open(*path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, content.as_bytes())?;
        }
        rustix::system::sethostname(b"space")?;
        self.change_root(rules)?;
        if self.user == User::Own {
            let id = FIRST_USER + process::getpid().as_raw_pid().cast_unsigned();
            let user = Uid::from_raw(id);
            let group = Gid::from_raw(id);
            writable.iter().try_for_each(|file| rustix::fs::fchown(file, Some(user), None))?;
            thread::set_thread_groups(&[])?;
            thread::set_thread_res_gid(group, group, group)?;
            thread::set_thread_res_uid(user, user, user)?;
        }
        Ok(())
    }

    fn change_root(&self, rules: &Sealed) -> io::Result<()> {
        mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        // Laid over the old root, the new one needs no directory. Absolute paths still lead to the old.
        let root = empty_filesystem()?;
        mount::move_mount(&root, c"", CWD, c"/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        process::fchdir(root)?;
        process::umask(Mode::empty());
        let directory = |path: &CStr| rustix::fs::mkdir(path, 0o755.into());
        let node = |path: &CStr, kind, id| rustix::fs::mknodat(CWD, path, kind, 0o666.into(), id);
        self.directories.iter().try_for_each(|path| directory(path))?;
        for (from, to, is_directory) in &self.binds {
            if *is_directory { directory(to) } else { node(to, FileType::RegularFile, 0) }?;
            mount::mount_bind_recursive(&**from, &**to)?;
        }
        if let Some(device) = self.kvm {
            // The host's node may be for root, or for a group that has other rights too.
            node(c"dev/kvm", FileType::CharacterDevice, device)?;
            rules.allow(c"dev/kvm", WRITE)?;
        }
        process::pivot_root(c".", c".")?;
        // Detach the old root, or this VM would keep every current host filesystem busy.
        mount::unmount(c".", UnmountFlags::DETACH)?;
        freeze(c"/")?;
        let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount::mount(c"tmpfs", c"/run", c"tmpfs", inert, c"size=4k,nr_inodes=8")?;
        rules.allow(c"/run", LISTEN)?;
        Ok(process::chdir(c"/run")?)
    }
}

fn empty_filesystem() -> rustix::io::Result<OwnedFd> {
    let filesystem = mount::fsopen(c"tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&filesystem, c"mode", c"755")?;
    mount::fsconfig_create(&filesystem)?;
    mount::fsmount(filesystem, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

/// Makes the mount at `path`, and all below it, read-only.
fn freeze(path: &CStr) -> io::Result<()> {
    let attr_set = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let path = path.as_ptr();
    let below = libc::AT_RECURSIVE;
    let size = size_of_val(&change);
    // SAFETY: both pointers outlive the call, and the size is that of `change`.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, path, below, &change, size)
    })
}
