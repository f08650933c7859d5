//! The process of gVisor's kernel.
//!
//! It is started as `runsc` itself starts it, with `runsc boot`. The usual `runsc create` needs root or user
//! namespaces, starts a file server of its own, and would leave the sentry's confinement to itself.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    time::Duration,
};

use serde_json::{Value, json};
use space_core::{Resources, Result};
use space_vmm::kit::{Launcher, Process, prepared, sealed_in_memory};
use tokio::{io::AsyncReadExt, net::unix::pipe};

use crate::{
    control::{self, Call},
    directory::Directory,
    network,
};

pub(crate) const NAME: &str = "gVisor";
const SOCKET: &str = "sentry.sock";
/// The id of its one container.
const CONTAINER: &str = "sandbox";

const OPTIONS: [&str; 7] = [
    "--platform=systrap",
    "--network=none",
    // These reach only the loopback interface.
    "--net-raw",
    "--directfs=false",
    "--overlay2=none",
    // With a cache, each hard link of a file would keep a size and a mode of its own.
    "--dcache=0",
    // Its panics and the daemon's errors are the console. A stack of each thread would drown them.
    "--traceback=none",
];

/// All that gVisor knows.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP \
    LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO \
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD \
    LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ \
    PERFMON BPF CHECKPOINT_RESTORE";

fn private_directory() -> String {
    format!("/{}", space_gofer::PRIVATE)
}

/// The container, in the terms of the OCI runtime specification.
fn specification(resources: Resources) -> Value {
    let all = Vec::from_iter(CAPABILITIES.split_whitespace().map(|name| format!("CAP_{name}")));
    let shared_memory = format!("size={}", resources.memory().as_bytes() / 2);
    json!({
        "root": {"path": "/"},
        "process": {
            "args": ["space-guestd", prepared::SERVE, private_directory(), space_gofer::WANTS_CLOSES],
            "cwd": "/",
            "capabilities": {"bounding": all, "effective": all, "permitted": all},
            "rlimits": [
                {"type": "RLIMIT_NOFILE", "soft": 1 << 16, "hard": 1 << 20},
                {"type": "RLIMIT_FSIZE", "soft": u64::MAX, "hard": u64::MAX},
            ],
        },
        "mounts": [
            {"destination": "/dev", "type": "tmpfs"},
            {"destination": "/dev/shm", "type": "tmpfs", "options": ["mode=1777", shared_memory]},
            {"destination": "/sys/fs/cgroup", "type": "cgroup"},
            // gVisor skips a type that it does not know, where it would otherwise mount its own choice.
            {"destination": "/tmp", "type": "skip"},
            {"destination": "/proc", "type": "skip"},
        ],
    })
}

#[derive(Debug)]
pub(crate) struct Sentry {
    pub(crate) process: Process,
    pub(crate) directory: Arc<Directory>,
    pub(crate) resources: Resources,
}

impl Sentry {
    /// Starts one that has its network and waits to [boot](Self::boot) `daemon`, or with none to
    /// [restore](Self::restore). It asks for its files on the socket `files`.
    pub(crate) async fn spawn(
        mut launcher: Launcher,
        directory: Arc<Directory>,
        resources: Resources,
        files: UnixStream,
        daemon: Option<&File>,
    ) -> Result<Self> {
        let pipes = directory.make_pipes()?;
        let (ready, tell_ready) = io::pipe()?;
        let specification = specification(resources).to_string();
        let memory = resources.memory().as_bytes();
        launcher.pass(pipes.output_keeper);
        let descriptors = [
            ("spec-fd", launcher.pass(sealed_in_memory("spec", specification.as_bytes())?)),
            ("controller-fd", launcher.pass(directory.listen(SOCKET)?)),
            ("start-sync-fd", launcher.pass(tell_ready)),
            ("io-fds", launcher.pass(files)),
            ("stdio-fds", launcher.pass(pipes.input)),
            ("stdio-fds", launcher.pass(pipes.output)),
            ("stdio-fds", launcher.pass_console()?),
        ];
        let daemon = daemon.map(|it| File::open(format!("/proc/self/fd/{}", it.as_raw_fd())));
        let daemon = daemon.transpose()?.map(|file| ("exec-fd", launcher.pass(file)));
        let mut arguments = Vec::from(OPTIONS.map(String::from));
        arguments.extend([
            "boot".into(),
            "--gofer-mount-confs=lisafs:none".into(),
            "--product-name=SPACE".into(),
            format!("--cpu-num={}", resources.cpus()),
            format!("--total-memory={memory}"),
            format!("--total-host-memory={memory}"),
        ]);
        arguments
            .extend(descriptors.into_iter().chain(daemon).map(|(it, fd)| format!("--{it}={fd}")));
        arguments.push(CONTAINER.into());

        let sentry = Self { process: launcher.spawn(&arguments).await?, directory, resources };
        let prepare = async {
            let mut ready = pipe::Receiver::from_owned_fd(ready.into())?;
            sentry.process.within(sentry.timeout(), async { Ok(ready.read_u8().await?) }).await?;
            let table = sealed_in_memory("nat", &network::nat_table())?;
            sentry.call("Network.CreateLinksAndRoutes", network::links(), &[table.as_fd()]).await
        };
        match prepare.await {
            Ok(_) => Ok(sentry),
            Err(error) => {
                sentry.process.kill().await;
                Err(error)
            }
        }
    }

    /// The longest that it may take to answer: enough to copy all memory at 50 MB/s.
    fn timeout(&self) -> Duration {
        Duration::from_secs(60 + self.resources.memory().as_mib() / 50)
    }

    async fn send(
        &self,
        method: &'static str,
        argument: Value,
        files: &[BorrowedFd<'_>],
    ) -> Result<Call> {
        let send = async {
            control::send(self.directory.connect(SOCKET).await?, method, argument, files).await
        };
        self.process.within(self.timeout(), send).await
    }

    pub(crate) async fn answer(&self, call: &mut Call) -> Result<Value> {
        self.process.within(self.timeout(), call.answer()).await
    }

    async fn call(
        &self,
        method: &'static str,
        argument: Value,
        files: &[BorrowedFd<'_>],
    ) -> Result<Value> {
        self.answer(&mut self.send(method, argument, files).await?).await
    }

    pub(crate) async fn boot(&self) -> Result<()> {
        self.call("containerManager.StartRoot", CONTAINER.into(), &[]).await.map(drop)
    }

    /// Loads the kernel's state, the layout of its memory and its pages, and lets the guest run.
    pub(crate) async fn restore(&self, files: [BorrowedFd<'_>; 3]) -> Result<()> {
        self.call("containerManager.Restore", json!({"HavePagesFile": true}), &files)
            .await
            .map(drop)
    }

    /// Writes the same three.
    pub(crate) async fn save(&self, files: [BorrowedFd<'_>; 3]) -> Result<()> {
        let options = json!({
            "metadata": {"compression": "none"},
            "MemoryFileSaveOpts": {"ExcludeCommittedZeroPages": true},
            "have_pages_file": true,
            "Resume": true,
        });
        self.call("containerManager.Checkpoint", options, &files).await.map(drop)
    }

    /// The answer comes once each system call that waits for the file server has returned.
    pub(crate) async fn begin_pause(&self) -> Result<Call> {
        self.send("containerManager.Pause", json!({}), &[]).await
    }

    /// The sentry counts pauses, and dies of one resume too many.
    pub(crate) async fn resume(&self) -> Result<()> {
        self.call("containerManager.Resume", json!({}), &[]).await.map(drop)
    }

    /// Whether an earlier runtime has left it paused, provided that no pause is under way. No call tells, but
    /// then each of the guest's threads waits in one place.
    pub(crate) async fn is_paused(&self) -> Result<bool> {
        let stacks = self.call("debug.Stacks", json!({}), &[]).await?;
        let stacks = stacks.as_str().unwrap_or_default().split("\n\n");
        let mut of_guest = stacks.filter(|it| it.contains("kernel.(*Task).run(")).peekable();
        let is_stopped =
            |it: &str| it.contains("[sync.Cond.Wait") && it.contains("(*Task).doStop(");
        Ok(of_guest.peek().is_some() && of_guest.all(is_stopped))
    }

    /// Starts the daemon's program once more, to [name removed files](prepared::NAME_REMOVED_FILES).
    /// Returns its process id in the guest.
    pub(crate) async fn start_naming(&self, output: BorrowedFd<'_>) -> Result<i64> {
        let xattr = space_gofer::NAME_REMOVED_FILES;
        let process = json!({
            "filename": prepared::RUNNING_DAEMON,
            "argv": ["space-guestd", prepared::NAME_REMOVED_FILES, private_directory(), xattr],
            "envv": ["HOME=/"],
            "wd": "/",
            "GuestFDs": [2],
            "ContainerID": CONTAINER,
        });
        let id = self.call("containerManager.ExecuteAsync", process, &[output]).await?;
        Ok(id.as_i64().unwrap_or(0))
    }

    /// Kills a process of the guest, unless that has ended.
    pub(crate) async fn kill_in_guest(&self, id: i64) {
        let signal = json!({"CID": CONTAINER, "Signo": 9, "PID": id});
        let _ = self.call("containerManager.Signal", signal, &[]).await;
    }
}
