//! Firecracker: a vsock for the channel, and diff snapshots for the changed pages.

mod api;
pub(crate) mod seccomp;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io,
    net::Shutdown,
    ops::Range,
    os::fd::AsFd,
    path::Path,
    sync::Mutex,
    time::Duration,
};

use async_trait::async_trait;
use hyper::Method;
use semver::Version;
use serde_json::{Value, json};
use space_core::{
    Adopt, Context, Digest, Error, ErrorKind, Isolation, IsolationInfo, IsolationLevel, Launch,
    Machine, Result, Save, Wall, lock,
};
use space_guest::VSOCK_PORT;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    kernel::{ChannelDevice, Kernel},
    kvm,
    process::{Slot, version_of},
    programs::{KeptPrograms, write_durably},
    vm::{Driver, NewVm, Sockets, Vmm, VmmProcess},
};

const API: &str = "api.sock";
const VSOCK: &str = "vsock.sock";
/// Firecracker ends when the guest resets the keyboard controller. No device needs the bounce
/// buffers for which a guest with memory above 4 GiB would set 64 MiB aside.
const ARGUMENTS: &str = "pci=off reboot=k i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
/// Each earlier series loses registers or memory in a snapshot, or its vsock after one.
const OLDEST: (u64, u64) = (1, 17);
/// A guest with more memory than this has a second slot of it, above the devices' addresses.
const ONE_SLOT: u64 = 3 << 30;
/// `CONNECT` gets no answer at all while the guest's driver is not up.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const CONNECT_RETRY: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(crate) struct Firecracker {
    kept: KeptPrograms,
    vmm: Vmm<Control>,
    info: IsolationInfo,
}

impl Firecracker {
    /// Runs a copy of `program`, because only the same build is sure to load its snapshots.
    pub(crate) fn new(
        program: &Path,
        version: &Version,
        kernel: Kernel,
        kept: &Path,
    ) -> Result<Self> {
        let mut info =
            IsolationInfo::new("firecracker", version.to_string(), IsolationLevel::Hardware);
        kvm::describe_host(&mut info);
        info.boot = kernel.boot_id();
        info.memory_checkpoints = true;
        let kept = KeptPrograms::new(kept, "firecracker");
        let digest = keep(program, &kept)?;
        info.program = Some(digest);
        let vmm = Vmm::new(kept.path(digest), kernel, ())?;
        Ok(Self { kept, vmm, info })
    }
}

/// Keeps `program`, and its seccomp filter if it has one.
fn keep(program: &Path, kept: &KeptPrograms) -> Result<Digest> {
    let digest = kept.keep(program)?;
    let filter = seccomp::filter_of(program);
    let copy_of_filter = seccomp::filter_of(&kept.path(digest));
    if filter.exists() {
        let content = fs::read(filter)?;
        if fs::read(&copy_of_filter).ok().as_ref() != Some(&content) {
            write_durably(&copy_of_filter, &content).context(|| "cannot keep a seccomp filter")?;
        }
    }
    Ok(digest)
}

pub(crate) fn version(program: &Path) -> Result<Version> {
    let version = version_of(program, "Firecracker v")?;
    if (version.major, version.minor) >= OLDEST {
        return Ok(version);
    }
    let program = program.display();
    let (major, minor) = OLDEST;
    let message = format!(
        "{program} is Firecracker {version}, and snapshots are unsafe before {major}.{minor}"
    );
    Err(Error::new(ErrorKind::HostSetup, message).with_remedy("`space setup` gets one that works"))
}

/// Firecracker 1.14.0 and 1.14.1 write the changes of a second slot of memory at the wrong offsets.
fn has_diff_snapshot_offset_bug(version: &str) -> bool {
    Version::parse(version).map_or(true, |version| version < Version::new(1, 14, 2))
}

#[async_trait]
impl Isolation for Firecracker {
    fn info(&self) -> &IsolationInfo {
        &self.info
    }

    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        let digest = launch.program.or(self.info.program).expect("this backend has a program");
        self.vmm.with_program(self.kept.path(digest)).start(launch).await
    }

    fn walls(&self) -> Vec<Wall> {
        self.vmm.walls()
    }

    fn restorer(&self, saved: &IsolationInfo) -> Option<IsolationInfo> {
        self.kept.restorer(&self.info, saved)
    }

    async fn compact(&self, checkpoint: &Path, to: Save<'_>) -> Result<bool> {
        self.vmm.compact(checkpoint, to).await
    }

    async fn adopt(&self, request: Adopt) -> Result<Option<Box<dyn Machine>>> {
        self.vmm.adopt(request)
    }
}

#[derive(Debug)]
struct Control {
    sockets: Sockets,
    memory: u64,
    paused: watch::Sender<bool>,
    /// The latest vsock connection.
    channel: Mutex<Option<std::os::unix::net::UnixStream>>,
}

impl Control {
    async fn call(&self, method: Method, route: &str, body: Value) -> Result<()> {
        api::call(&self.sockets.path(API), method, route, Some(body)).await.map(drop)
    }

    /// Whether a diff snapshot would be right. An adopted process may be of any version.
    async fn can_diff(&self) -> Result<bool> {
        if self.memory <= ONE_SLOT {
            return Ok(true);
        }
        let reply = api::call(&self.sockets.path(API), Method::GET, "/version", None).await?;
        Ok(!has_diff_snapshot_offset_bug(reply["firecracker_version"].as_str().unwrap_or_default()))
    }

    async fn put(&self, route: &str, body: Value) -> Result<()> {
        self.call(Method::PUT, route, body).await
    }

    async fn try_connect(&self) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(self.sockets.path(VSOCK)).await?;
        *lock(&self.channel) = Some(stream.as_fd().try_clone_to_owned()?.into());
        self.paused.subscribe().wait_for(|paused| !paused).await.map_err(io::Error::other)?;
        let greet = async {
            stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
            while stream.read_u8().await? != b'\n' {}
            Ok(stream)
        };
        timeout(CONNECT_LIMIT, greet).await?
    }
}

fn limiter(launch: &Launch) -> Value {
    json!({ "bandwidth": { "size": launch.disk_rate.as_bytes(), "refill_time": 1000 } })
}

#[async_trait]
impl Driver for Control {
    const NAME: &str = "Firecracker";
    const LOGS_WRITES: bool = true;
    /// Its ACPI tables, with the VMGenID and VMClock devices, which tell a guest that it was restored.
    const RENEWED_MEMORY: Range<u64> = 0xa_0000..0xe_0000;
    const LIMITS_DISK_RATE: bool = true;

    type Settings = ();

    async fn arguments((): &(), vm: &mut NewVm) -> Result<Vec<String>> {
        let mut arguments = Vec::from(["--api-sock", API, "--level", "Error"].map(String::from));
        let filter = seccomp::filter_of(vm.program());
        if filter.exists() {
            vm.share(Slot::Extra, File::open(filter)?)?;
            arguments.extend(["--seccomp-filter".into(), Slot::Extra.path()]);
        }
        Ok(arguments)
    }

    fn new(process: VmmProcess) -> io::Result<Self> {
        let sockets = process.own_sockets()?;
        let memory = process.memory;
        Ok(Self { sockets, memory, paused: watch::Sender::new(false), channel: Mutex::default() })
    }

    /// A load takes pointers to the guest's queues, and reads them only when the VM resumes.
    async fn begin_restore(&self) -> Result<()> {
        let load = json!({
            "snapshot_path": Slot::SavedState.path(),
            "mem_backend": { "backend_type": "File", "backend_path": Slot::Memory.path() },
            "track_dirty_pages": true,
            "resume_vm": false,
        });
        self.put("/snapshot/load", load).await
    }

    /// The saved state has the disk rate of the host that saved it.
    async fn finish_restore(&self, launch: &Launch) -> Result<()> {
        for id in ["base", "disk"] {
            let drive = json!({ "drive_id": id, "rate_limiter": limiter(launch) });
            self.call(Method::PATCH, &format!("/drives/{id}"), drive).await?;
        }
        Ok(())
    }

    async fn boot(&self, launch: &Launch) -> Result<()> {
        let machine = json!({
            "vcpu_count": launch.resources.cpus(),
            "mem_size_mib": launch.resources.memory().as_mib(),
            "track_dirty_pages": true,
        });
        self.put("/machine-config", machine).await?;
        let boot = json!({
            "kernel_image_path": Slot::Kernel.path(),
            "initrd_path": Slot::Initramfs.path(),
            "boot_args": Kernel::command_line(ChannelDevice::Vsock, ARGUMENTS),
        });
        self.put("/boot-source", boot).await?;
        for (id, slot, read_only) in [("base", Slot::Base, true), ("disk", Slot::Disk, false)] {
            let drive = json!({
                "drive_id": id,
                "path_on_host": slot.path(),
                "is_root_device": false,
                "is_read_only": read_only,
                "cache_type": if read_only { "Unsafe" } else { "Writeback" },
                "rate_limiter": limiter(launch),
            });
            self.put(&format!("/drives/{id}"), drive).await?;
        }
        self.put("/vsock", json!({ "guest_cid": 3, "uds_path": VSOCK })).await?;
        // The balloon stays empty. It is there for the guest to report the memory that it has freed.
        let balloon =
            json!({ "amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true });
        self.put("/balloon", balloon).await?;
        self.put("/entropy", json!({})).await?;
        self.put("/actions", json!({ "action_type": "InstanceStart" })).await
    }

    async fn connect(&self) -> Result<UnixStream> {
        loop {
            let _ = self.paused.subscribe().wait_for(|paused| !paused).await;
            match self.try_connect().await {
                Ok(stream) => return Ok(stream),
                Err(_) => sleep(CONNECT_RETRY).await,
            }
        }
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        let state = json!({ "state": if paused { "Paused" } else { "Resumed" } });
        self.call(Method::PATCH, "/vm", state).await?;
        self.paused.send_replace(paused);
        Ok(())
    }

    async fn capture(&self, whole: bool, changes: Slot) -> Result<()> {
        let whole = whole || !self.can_diff().await?;
        // A snapshot makes the guest drop its connections, and tells the host nothing.
        if let Some(channel) = lock(&self.channel).take() {
            let _ = channel.shutdown(Shutdown::Both);
        }
        let snapshot = json!({
            "snapshot_type": if whole { "Full" } else { "Diff" },
            "snapshot_path": Slot::NewState.path(),
            "mem_file_path": changes.path(),
        });
        self.put("/snapshot/create", snapshot).await
    }
}
