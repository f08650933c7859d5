//! Closes what Landlock leaves open: the network, other processes, and the metadata of files. The
//! VMM's own, narrower filter comes on top.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, sock_filter,
};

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

#[rustfmt::skip]
const REFUSED: &[i64] = {
    use libc::*;
    &[
        SYS_connect, SYS_io_uring_setup, SYS_fork, SYS_vfork, SYS_chdir, SYS_fchdir,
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

pub(super) fn filter() -> Result<BpfProgram, seccompiler::BackendError> {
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
    let thread = SeccompCmpOp::MaskedEq(libc::CLONE_THREAD as u64);
    rules.insert(libc::SYS_clone, vec![when(0, thread, 0)?]);
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, refuse.clone(), TargetArch::x86_64)?;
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
