//! Landlock leaves a VMM the system's libraries and the files that it was handed.

use std::{
    collections::BTreeSet,
    ffi::CStr,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope, make_bitflags, path_beneath_rules,
};
use rustix::fs::{Mode, OFlags};
use space_core::{Error, ErrorKind, Result};

use super::{Role, checked, failed};

pub(crate) const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile});
pub(crate) const WRITE: BitFlags<AccessFs> =
    make_bitflags!(AccessFs::{ReadFile | WriteFile | IoctlDev});
pub(crate) const RESIZE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{Truncate});
pub(crate) const LISTEN: BitFlags<AccessFs> = make_bitflags!(AccessFs::{MakeSock});

/// The existing paths that are needed to run `program`, without those nested in another.
pub(super) fn needed_by(program: &Path) -> Vec<PathBuf> {
    // A VMM that is installed elsewhere has its libraries and firmware under its own prefix.
    let prefix = program.ancestors().nth(2).unwrap_or(program);
    let own = ["lib", "lib64", "share/qemu", "share/seabios"].map(|name| prefix.join(name));
    let system = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/nix/store"];
    let all = own.into_iter().chain(system.map(PathBuf::from)).chain([program.to_owned()]);
    let mut paths = Vec::from_iter(all.filter(|path| path.exists()).collect::<BTreeSet<_>>());
    paths.dedup_by(|path, above| path.starts_with(above));
    paths
}

pub(super) struct Rules(RulesetCreated);

impl Rules {
    pub(super) fn new(readable: &[PathBuf], role: Role) -> Result<Self> {
        let devices = ["/dev/null"].into_iter().chain((role == Role::Vmm).then_some("/dev/kvm"));
        let rules = || {
            Ruleset::default()
                .handle_access(AccessFs::from_all(ABI::V6))?
                .scope(Scope::from_all(ABI::V6))?
                .create()?
                .add_rules(path_beneath_rules(readable, AccessFs::from_read(ABI::V6)))?
                .add_rules(path_beneath_rules(devices, WRITE))?
                .add_rules(path_beneath_rules(["/dev/urandom"], READ))
        };
        rules().map(Self).map_err(failed)
    }

    pub(super) fn allow(&mut self, file: impl AsFd, access: BitFlags<AccessFs>) -> Result<()> {
        (&mut self.0).add_rule(PathBeneath::new(file, access)).map(drop).map_err(failed)
    }

    pub(super) fn seal(self) -> Result<Sealed> {
        Option::from(self.0).map(Sealed).ok_or_else(|| {
            Error::new(ErrorKind::HostSetup, "this kernel has no Landlock to confine a VMM with")
                .with_remedy(
                    "boot Linux 5.15 or later, with landlock in its lsm= list; RHEL and its rebuilds \
                     have it from 9.6, Amazon Linux from 2023.8, Debian from 12 and Ubuntu from 22.04",
                )
        })
    }
}

/// Rules for after a fork, where nothing may allocate.
pub(super) struct Sealed(OwnedFd);

impl Sealed {
    /// Adds a rule for a path that is created only after the fork.
    pub(super) fn allow(&self, path: &CStr, access: BitFlags<AccessFs>) -> io::Result<()> {
        #[repr(C, packed)]
        struct Beneath(u64, i32);
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let add = |access: BitFlags<AccessFs>| {
            let rules = self.0.as_raw_fd();
            let rule = Beneath(access.bits(), file.as_raw_fd());
            // SAFETY: the rule has the layout of the kernel's rule type 1, and outlives the call.
            checked(unsafe { libc::syscall(libc::SYS_landlock_add_rule, rules, 1, &rule, 0) })
        };
        // Linux before 6.10 does not know this right, and grants it to all.
        add(access).or_else(|_| add(access & !AccessFs::IoctlDev))
    }

    pub(super) fn enforce(&self) -> io::Result<()> {
        // SAFETY: the call takes an open descriptor and no pointer.
        checked(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, self.0.as_raw_fd(), 0) })
    }
}
