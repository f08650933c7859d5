//! One cgroup keeps the whole workload from starving the daemon. Inside it each command has its
//! own, which no descendant leaves by forking or by `setsid`.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::Duration,
};

use rustix::process::{Pid, Signal};

const WORKLOAD: &str = "/sys/fs/cgroup/workload";
/// The memory that is kept for the daemon's buffers and the kernel.
const RESERVE: u64 = 24 << 20;

pub(crate) fn limit_workload() -> io::Result<()> {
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

pub(crate) async fn freeze_workload() -> io::Result<()> {
    fs::write(format!("{WORKLOAD}/cgroup.freeze"), "1")?;
    while field(&format!("{WORKLOAD}/cgroup.events"), "frozen ")? == 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}

/// The time of all processes but those in the root, which are the daemon and the kernel's own.
/// A container runtime moves its processes out of the workload's cgroup.
pub(crate) fn cpu_used() -> io::Result<Duration> {
    let groups = fs::read_dir("/sys/fs/cgroup")?.flatten();
    let groups = groups.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let used =
        |group: fs::DirEntry| field(group.path().join("cpu.stat").to_str()?, "usage_usec ").ok();
    Ok(Duration::from_micros(groups.filter_map(used).sum()))
}

/// How many processes of the workload the kernel has killed for want of memory.
pub(crate) fn oom_kills() -> u64 {
    field(&format!("{WORKLOAD}/memory.events"), "oom_kill ").unwrap_or(0)
}

/// The number that follows `name` at the start of a line.
fn field(path: &str, name: &str) -> io::Result<u64> {
    fs::read_to_string(path)?
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        .ok_or_else(|| io::Error::other(format!("{path} has no {name:?}")))
}

#[derive(Clone)]
pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    /// Also returns the file to which a process writes `0` to join.
    pub(crate) fn create(id: u64) -> io::Result<(Self, File)> {
        let path = PathBuf::from(format!("{WORKLOAD}/{id}"));
        fs::create_dir(&path)?;
        let procs_file = File::options().write(true).open(path.join("cgroup.procs"))?;
        Ok((Self(path), procs_file))
    }

    pub(crate) fn signal(&self, signal: Signal) -> io::Result<()> {
        let sent = if signal == Signal::KILL {
            fs::write(self.0.join("cgroup.kill"), "1")
        } else {
            fs::read_to_string(self.0.join("cgroup.procs")).map(|members| {
                for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
                    let _ = rustix::process::kill_process(pid, signal);
                }
            })
        };
        match sent {
            // The cgroup went with its last process.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            sent => sent,
        }
    }

    /// Removes the cgroup unless a process is left in it, and says whether it is gone.
    pub(crate) fn try_remove(&self) -> bool {
        !fs::remove_dir(&self.0).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
    }
}
