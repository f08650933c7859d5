//! One cgroup keeps the whole workload from starving the daemon. Inside it each command has its
//! own, which no descendant leaves by forking or by `setsid`.
//!
//! gVisor has cgroups of version 1, which count processes and time, and neither limit memory nor freeze or kill.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use rustix::process::{Pid, Signal};

use crate::{platform, prepared};

const WORKLOAD: &str = "/sys/fs/cgroup/workload";
const WORKLOAD_ON_GVISOR: &str = "/sys/fs/cgroup/pids/workload";
/// Each thread there takes memory of the host's, beside the guest's own.
const MEMORY_PER_THREAD_ON_GVISOR: u64 = 2 << 20;
/// The memory that is kept for the daemon's buffers and the kernel.
const RESERVE: u64 = 24 << 20;

pub(crate) fn limit_workload() -> io::Result<()> {
    if !platform::is_vm() {
        return fs::create_dir(WORKLOAD_ON_GVISOR);
    }
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +cpuset +io +memory +pids")?;
    fs::create_dir(WORKLOAD)?;
    // Commands get equal shares, however many processes each has.
    fs::write(format!("{WORKLOAD}/cgroup.subtree_control"), "+cpu")?;
    let available = field("/proc/meminfo", "MemAvailable:")? << 10;
    fs::write(format!("{WORKLOAD}/memory.max"), available.saturating_sub(RESERVE).to_string())?;
    let threads = field("/proc/sys/kernel/threads-max", "")?;
    let pids = field("/proc/sys/kernel/pid_max", "")?;
    fs::write(format!("{WORKLOAD}/pids.max"), (threads.min(pids) * 3 / 4).to_string())
}

/// gVisor applies a limit to no cgroup below the one that has it, so each command has its own.
fn limit_threads_on_gvisor(cgroup: &Path) -> io::Result<()> {
    let threads = (field("/proc/meminfo", "MemTotal:")? << 10) / MEMORY_PER_THREAD_ON_GVISOR;
    fs::write(cgroup.join("pids.max"), threads.clamp(128, 24_576).to_string())
}

pub(crate) async fn freeze_workload() -> io::Result<()> {
    if !platform::is_vm() {
        prepared::signal_all(libc::SIGSTOP);
        return Ok(());
    }
    fs::write(format!("{WORKLOAD}/cgroup.freeze"), "1")?;
    while field(&format!("{WORKLOAD}/cgroup.events"), "frozen ")? == 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}

/// The time of all processes but those in the root, which are the daemon and the kernel's own.
/// A container runtime moves its processes out of the workload's cgroup.
pub(crate) fn cpu_used() -> io::Result<Duration> {
    if !platform::is_vm() {
        let own = || rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        // Both advance in ticks. One of the daemon's between the two reads would seem to be the workload's.
        loop {
            let before = own();
            let all = Duration::from_nanos(field("/sys/fs/cgroup/cpuacct/cpuacct.usage", "")?);
            if own() == before {
                return Ok(all.saturating_sub(before.try_into().unwrap_or_default()));
            }
        }
    }
    let groups = fs::read_dir("/sys/fs/cgroup")?.flatten();
    let groups = groups.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let used =
        |group: fs::DirEntry| field(group.path().join("cpu.stat").to_str()?, "usage_usec ").ok();
    Ok(Duration::from_micros(groups.filter_map(used).sum()))
}

/// How many processes of the workload the kernel has killed for want of memory.
pub(crate) fn oom_kills() -> u64 {
    if !platform::is_vm() {
        return prepared::memory::kills();
    }
    field(&format!("{WORKLOAD}/memory.events"), "oom_kill ").unwrap_or(0)
}

/// The number that follows `name` at the start of a line.
fn field(path: &str, name: &str) -> io::Result<u64> {
    fs::read_to_string(path)?
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        .ok_or_else(|| io::Error::other(format!("{path} has no {name:?}")))
}

/// Empty cgroups on gVisor. It keeps a removed one in its memory for good, so they are used again.
static SPARE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Its path is `None` once it has gone with its last process.
#[derive(Clone)]
pub(crate) struct Cgroup(Arc<Mutex<Option<PathBuf>>>);

impl Cgroup {
    /// Also returns the file to which a process writes `0` to join.
    pub(crate) fn create(id: u64) -> io::Result<(Self, File)> {
        let workload = if platform::is_vm() { WORKLOAD } else { WORKLOAD_ON_GVISOR };
        let new = || {
            let path = PathBuf::from(format!("{workload}/{id}"));
            fs::create_dir(&path)?;
            if !platform::is_vm() {
                limit_threads_on_gvisor(&path)?;
            }
            io::Result::Ok(path)
        };
        let path = lock(&SPARE).pop().map_or_else(new, Ok)?;
        let procs_file = File::options().write(true).open(path.join("cgroup.procs"))?;
        Ok((Self(Arc::new(Some(path).into())), procs_file))
    }

    pub(crate) fn signal(&self, signal: Signal) -> io::Result<()> {
        let Some(path) = &*lock(&self.0) else { return Ok(()) };
        let sent = match signal {
            Signal::KILL if platform::is_vm() => fs::write(path.join("cgroup.kill"), "1"),
            _ => signal_members(path, signal),
        };
        match sent {
            // The workload has removed it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            sent => sent,
        }
    }

    /// Gives the cgroup up unless a process is left in it, and says whether it is gone.
    pub(crate) fn try_remove(&self) -> bool {
        let mut held = lock(&self.0);
        let is_busy = |error: io::Error| error.kind() == io::ErrorKind::ResourceBusy;
        if platform::is_vm() {
            held.take_if(|path| !fs::remove_dir(path).is_err_and(is_busy));
        } else {
            let emptied = held.take_if(|path| members(path).is_ok_and(|all| all.is_empty()));
            lock(&SPARE).extend(emptied);
        }
        held.is_none()
    }
}

fn members(cgroup: &Path) -> io::Result<Vec<Pid>> {
    let members = fs::read_to_string(cgroup.join("cgroup.procs"))?;
    Ok(members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect())
}

/// A kill goes on until it has reached those that were forked meanwhile.
fn signal_members(cgroup: &Path, signal: Signal) -> io::Result<()> {
    let mut reached = HashSet::new();
    loop {
        let known = reached.len();
        for pid in members(cgroup)?.into_iter().filter(|pid| reached.insert(*pid)) {
            let _ = rustix::process::kill_process(pid, signal);
        }
        if signal != Signal::KILL || reached.len() == known {
            return Ok(());
        }
    }
}
