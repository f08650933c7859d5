//! What a VMM process may do, in case a guest takes it over.
//!
//! Landlock leaves it the system's libraries, the files that it was handed, and the right to make
//! sockets in its directory. It has no capabilities. A seccomp filter closes what Landlock leaves
//! open: the network, other processes, and the metadata of files. The VMM's own, narrower filter
//! comes on top.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope, path_beneath_rules,
};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, sock_filter,
};
use space_core::{Error, ErrorKind, Result};

pub(crate) const READ: BitFlags<AccessFs> = landlock::make_bitflags!(AccessFs::{ReadFile});
pub(crate) const WRITE: BitFlags<AccessFs> =
    landlock::make_bitflags!(AccessFs::{ReadFile | WriteFile | IoctlDev});
pub(crate) const LISTEN: BitFlags<AccessFs> = landlock::make_bitflags!(AccessFs::{MakeSock});

const SYS_FCHMODAT2: i64 = 452;
const SYS_SETXATTRAT: i64 = 463;
const SYS_REMOVEXATTRAT: i64 = 466;
const SYS_FILE_SETATTR: i64 = 469;

#[rustfmt::skip]
const REFUSED: &[i64] = {
    use libc::*;
    &[
        SYS_connect, SYS_io_uring_setup,
        SYS_openat2, SYS_rt_tgsigqueueinfo,
        SYS_kill, SYS_tkill, SYS_rt_sigqueueinfo, SYS_pidfd_open, SYS_ptrace, SYS_process_vm_readv,
        SYS_process_vm_writev, SYS_setpriority, SYS_shmget, SYS_shmat, SYS_msgget, SYS_semget,
        SYS_unshare, SYS_setns, SYS_mount, SYS_fsopen, SYS_open_tree, SYS_open_by_handle_at,
        SYS_bpf, SYS_perf_event_open, SYS_keyctl, SYS_add_key, SYS_request_key, SYS_syslog,
        SYS_truncate, SYS_chmod, SYS_fchmod, SYS_fchmodat, SYS_FCHMODAT2,
        SYS_chown, SYS_fchown, SYS_lchown, SYS_fchownat,
        SYS_utime, SYS_utimes, SYS_futimesat, SYS_utimensat,
        SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_SETXATTRAT, SYS_FILE_SETATTR,
        SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr, SYS_REMOVEXATTRAT,
    ]
};

pub(crate) struct Rules(RulesetCreated);

impl Rules {
    /// The right to run `program`, and no other.
    pub(crate) fn to_run(program: &Path) -> Result<Self> {
        // A VMM that is installed elsewhere has its libraries and firmware under its own prefix.
        let prefix = program.ancestors().nth(2).unwrap_or(program);
        let own = ["lib", "lib64", "share/qemu", "share/seabios"].map(|name| prefix.join(name));
        let system = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/nix/store"];
        let readable = own.iter().map(Path::new).chain(system.map(Path::new)).chain([program]);
        let rules = || {
            Ruleset::default()
                .handle_access(AccessFs::from_all(ABI::V6))?
                .scope(Scope::from_all(ABI::V6))?
                .create()?
                .add_rules(path_beneath_rules(readable, AccessFs::from_read(ABI::V6)))?
                .add_rules(path_beneath_rules(["/dev/kvm", "/dev/null"], WRITE))?
                .add_rules(path_beneath_rules(["/dev/urandom"], READ))
        };
        rules().map(Self).map_err(failed)
    }

    pub(crate) fn allow(&mut self, file: impl AsFd, access: BitFlags<AccessFs>) -> Result<()> {
        (&mut self.0).add_rule(PathBeneath::new(file, access)).map(drop).map_err(failed)
    }

    pub(crate) fn seal(self) -> Result<Confinement> {
        let rules = Option::from(self.0).ok_or_else(|| {
            Error::new(ErrorKind::HostSetup, "this kernel has no Landlock to confine a VMM with")
                .with_remedy("boot Linux 5.13 or later, with landlock in its lsm= list")
        })?;
        Ok(Confinement { rules, filter: filter().map_err(failed)? })
    }
}

pub(crate) struct Confinement {
    rules: OwnedFd,
    filter: BpfProgram,
}

impl Confinement {
    /// Confines the calling thread for good. It allocates nothing, so it can follow a fork.
    pub(crate) fn enter(&self) -> io::Result<()> {
        // With no new privileges, not even root gets its capabilities back from `exec`.
        rustix::thread::set_no_new_privs(true)?;
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        rustix::thread::set_capabilities(None, sets)?;
        // SAFETY: the call takes an open descriptor and no pointer.
        if unsafe { libc::syscall(libc::SYS_landlock_restrict_self, self.rules.as_raw_fd(), 0) }
            != 0
        {
            return Err(io::Error::last_os_error());
        }
        seccompiler::apply_filter(&self.filter).map_err(|_| io::Error::last_os_error())
    }
}

fn filter() -> Result<BpfProgram, seccompiler::BackendError> {
    let when = |argument, test, value: u32| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into());
        SeccompRule::new(vec![condition?])
    };
    let mut rules: BTreeMap<_, _> = REFUSED.iter().map(|call| (*call, Vec::new())).collect();
    for call in [libc::SYS_socket, libc::SYS_socketpair] {
        // A datagram needs no `connect` to reach another socket. The kernel takes raw for datagram.
        let datagram = when(1, SeccompCmpOp::MaskedEq(2), 2)?;
        rules.insert(call, vec![when(0, SeccompCmpOp::Ne, libc::AF_UNIX as u32)?, datagram]);
    }
    // Before Linux 6.2, Landlock lets a file that may be read be opened for reading and emptied.
    let (flags, emptying) = ((libc::O_ACCMODE | libc::O_TRUNC) as u64, libc::O_TRUNC as u32);
    for (call, at) in [(libc::SYS_open, 1), (libc::SYS_openat, 2)] {
        // An access mode of 3 asks for neither reading nor writing.
        let modes = [0, 3].map(|mode| when(at, SeccompCmpOp::MaskedEq(flags), emptying | mode));
        rules.insert(call, modes.into_iter().collect::<Result<_, _>>()?);
    }
    // Btrfs makes and deletes subvolumes by `ioctl`, which Landlock does not see.
    rules.insert(libc::SYS_ioctl, vec![when(1, SeccompCmpOp::MaskedEq(0xff00), 0x9400)?]);
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, refuse.clone(), TargetArch::x86_64)?;
    // The x32 interface has the same calls under other numbers: load the number, test, refuse.
    let x32 = [(0x20, 0, 0), (0x35, 1, 0x4000_0000), (0x06, 0, refuse.into())];
    let x32 = x32.map(|(code, jf, k)| sock_filter { code, jt: 0, jf, k });
    Ok(x32.into_iter().chain(BpfProgram::try_from(filter)?).collect())
}

fn failed(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::HostSetup, "cannot confine the VMM").caused_by(error)
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, File},
        net::{TcpListener, TcpStream},
        os::unix::{
            fs::PermissionsExt,
            net::{UnixDatagram, UnixListener, UnixStream},
        },
    };

    use super::*;

    #[test]
    fn only_what_was_handed_over_can_be_reached() {
        let home = tempfile::tempdir().unwrap();
        let path = |name| home.path().join(name);
        fs::create_dir(path("own")).unwrap();
        let mut rules = Rules::to_run("/usr/bin/true".as_ref()).unwrap();
        rules.allow(File::open(path("own")).unwrap(), LISTEN).unwrap();
        rules.allow(File::create(path("base")).unwrap(), READ).unwrap();
        rules.allow(File::create(path("disk")).unwrap(), WRITE).unwrap();
        File::create(path("other")).unwrap();
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let _unix = UnixListener::bind(path("socket")).unwrap();
        let confinement = rules.seal().unwrap();

        let confined = || {
            confinement.enter().unwrap();
            let write = |name| File::options().write(true).open(path(name)).map(drop);
            fs::read(path("base")).unwrap();
            write("disk").unwrap();
            UnixListener::bind(path("own/socket")).unwrap();
            let attempts = [
                write("base"),
                fs::read(path("other")).map(drop),
                fs::remove_file(path("disk")),
                fs::set_permissions(path("other"), fs::Permissions::from_mode(0o777)),
                std::os::unix::fs::symlink("../other", path("own/link")),
                TcpStream::connect(tcp.local_addr().unwrap()).map(drop),
                UnixStream::connect(path("socket")).map(drop),
                UnixDatagram::unbound().map(drop),
            ];
            for (index, attempt) in attempts.into_iter().enumerate() {
                assert_eq!(
                    attempt.map_err(|e| e.kind()),
                    Err(io::ErrorKind::PermissionDenied),
                    "{index}"
                );
            }
            assert!(rustix::thread::capabilities(None).unwrap().permitted.is_empty());
        };
        std::thread::scope(|scope| _ = scope.spawn(confined));
    }
}
