//! Closes what Landlock leaves open: the network, other processes, and the metadata of files. The
//! VMM's own, narrower filter comes on top.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use super::Role;

// Instructions of BPF.
const LOAD: u16 = 0x20;
const IF_EQUAL: u16 = 0x15;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

const SYS_CLONE3: u32 = 435;
const SYS_FCHMODAT2: i64 = 452;
const SYS_SETXATTRAT: i64 = 463;
const SYS_REMOVEXATTRAT: i64 = 466;
const SYS_FILE_SETATTR: i64 = 469;

/// `tkill` and `tgkill` stay, as musl and glibc wake a thread with them.
#[rustfmt::skip]
const REFUSED: &[i64] = {
    use libc::*;
    &[
        SYS_connect, SYS_io_uring_setup, SYS_chdir, SYS_fchdir,
        SYS_openat2, SYS_rt_tgsigqueueinfo,
        SYS_kill, SYS_ioprio_set, SYS_rt_sigqueueinfo, SYS_pidfd_open, SYS_ptrace, SYS_process_vm_readv,
        SYS_process_vm_writev, SYS_setpriority, SYS_sched_setaffinity,
        SYS_shmget, SYS_shmat, SYS_msgget, SYS_semget,
        SYS_unshare, SYS_setns, SYS_mount, SYS_fsopen, SYS_open_tree, SYS_open_by_handle_at,
        SYS_bpf, SYS_perf_event_open, SYS_keyctl, SYS_add_key, SYS_request_key, SYS_syslog,
        SYS_truncate, SYS_fchmod, SYS_fchmodat, SYS_FCHMODAT2,
        SYS_fchown, SYS_fchownat, SYS_utimensat,
        SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_SETXATTRAT, SYS_FILE_SETATTR,
        SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr, SYS_REMOVEXATTRAT,
    ]
};

/// Older calls that do the same, and which aarch64 lacks.
#[rustfmt::skip]
#[cfg(target_arch = "x86_64")]
const OLDER: &[i64] = {
    use libc::*;
    &[SYS_fork, SYS_vfork, SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat]
};
#[cfg(not(target_arch = "x86_64"))]
const OLDER: &[i64] = &[];

/// The calls that open a file, and which argument has the flags.
const OPENING: &[(i64, u8)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
    (libc::SYS_openat, 2),
];

/// A user kernel starts, traces and ends its own processes. Landlock keeps it from tracing any other.
const FOR_CHILDREN: &[i64] = &[libc::SYS_clone, libc::SYS_ptrace, libc::SYS_kill];

pub(super) fn filter(role: Role) -> Result<BpfProgram, seccompiler::BackendError> {
    let when = |argument, test, value: u32| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into());
        SeccompRule::new(vec![condition?])
    };
    let mut rules: BTreeMap<_, _> =
        REFUSED.iter().chain(OLDER).map(|call| (*call, Vec::new())).collect();
    for call in [libc::SYS_socket, libc::SYS_socketpair] {
        // A datagram needs no `connect` to reach another socket. The kernel takes raw for datagram.
        let datagram = when(1, SeccompCmpOp::MaskedEq(2), 2)?;
        rules.insert(call, vec![when(0, SeccompCmpOp::Ne, libc::AF_UNIX as u32)?, datagram]);
    }
    // Before Linux 6.2, Landlock lets a file that may be read be opened for reading and emptied.
    let flags = (libc::O_ACCMODE | libc::O_TRUNC) as u64;
    let emptying = libc::O_TRUNC as u32;
    for &(call, at) in OPENING {
        // An access mode of 3 asks for neither reading nor writing.
        let modes = [0, 3].map(|mode| when(at, SeccompCmpOp::MaskedEq(flags), emptying | mode));
        rules.insert(call, modes.into_iter().collect::<Result<_, _>>()?);
    }
    // These can target any process of the same user, so allow only PID 0 (the caller).
    use libc::{SYS_prlimit64, SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler};
    for call in [SYS_prlimit64, SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler] {
        rules.insert(call, vec![when(0, SeccompCmpOp::Ne, 0)?]);
    }
    // Btrfs makes and deletes subvolumes by `ioctl`, which Landlock does not see.
    rules.insert(libc::SYS_ioctl, vec![when(1, SeccompCmpOp::MaskedEq(0xff00), 0x9400)?]);
    let thread = SeccompCmpOp::MaskedEq(libc::CLONE_THREAD as u64);
    rules.insert(libc::SYS_clone, vec![when(0, thread, 0)?]);
    rules.retain(|call, _| role != Role::UserKernel || !FOR_CHILDREN.contains(call));
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refuse.clone(),
        std::env::consts::ARCH.try_into()?,
    )?;
    let first = [
        (LOAD, 0, 0),
        // The x32 interface has the same calls under other numbers.
        (IF_AT_LEAST, 1, 0x4000_0000),
        (RETURN, 0, refuse.into()),
        // No filter can read the flags of `clone3`. Told that it is missing, a library uses `clone`.
        (IF_EQUAL, 1, SYS_CLONE3),
        (RETURN, 0, SeccompAction::Errno(libc::ENOSYS as u32).into()),
    ];
    let first = first.map(|(code, jf, k)| sock_filter { code, jt: 0, jf, k });
    Ok(first.into_iter().chain(BpfProgram::try_from(filter)?).collect())
}
