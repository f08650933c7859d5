//! QEMU's `microvm`: a virtio serial port for the channel, and memory mapped as Firecracker maps it.

mod qmp;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use semver::Version;
use serde_json::json;
use space_core::{
    Adopt, Error, ErrorKind, Isolation, IsolationInfo, IsolationLevel, Launch, Machine, Result,
    Save, Wall, blocking, lock,
};
use tokio::{net::UnixStream, sync::OnceCell};

use self::qmp::Qmp;
use crate::{
    kernel::{ChannelDevice, Kernel},
    kvm,
    process::{Slot, version_of},
    vm::{Driver, NewVm, Sockets, Vmm, VmmProcess},
};

const CONTROL: &str = "qmp.sock";
const CHANNEL: &str = "channel.sock";
/// Five-level paging only makes each emulated memory access dearer. A guest that is promised fast
/// string instructions copies with them, and they are emulated a byte at a time.
const EMULATED_CPU: &str = "max,la57=off,erms=off,fsrm=off,fsrs=off";

pub(crate) const REMEDY: &str =
    "install QEMU 8.2 or later: the package qemu-system-x86, on Debian 12 from bookworm-backports";

#[derive(Debug)]
pub(crate) struct Qemu {
    vmm: Vmm<Control>,
    info: IsolationInfo,
}

pub(crate) fn version(program: &Path) -> Result<Version> {
    let version = version_of(program, "QEMU emulator version ")?;
    if (version.major, version.minor) < (8, 2) {
        let message = format!("{} is QEMU {version}, which is too old", program.display());
        return Err(Error::new(ErrorKind::HostSetup, message).with_remedy(REMEDY));
    }
    Ok(version)
}

impl Qemu {
    pub(crate) fn new(
        program: PathBuf,
        version: &Version,
        kernel: Kernel,
        level: IsolationLevel,
    ) -> Result<Self> {
        let mut info = IsolationInfo::new("qemu", version.to_string(), level);
        match level {
            IsolationLevel::Emulated => info.cpu = EMULATED_CPU.into(),
            _ => kvm::describe_host(&mut info),
        }
        info.boot = kernel.boot_id();
        info.memory_checkpoints = true;
        Ok(Self { vmm: Vmm::new(program, kernel, level)?, info })
    }
}

async fn command_line(level: IsolationLevel, launch: &Launch) -> Vec<String> {
    let emulated = level == IsolationLevel::Emulated;
    let (accel, cpu) = if emulated { ("tcg,tb-size=256", EMULATED_CPU) } else { ("kvm", "host") };
    let cpus = launch.resources.cpus();
    let mib = launch.resources.memory().as_mib();
    let [memory, base, disk] = [Slot::Memory, Slot::Base, Slot::Disk].map(Slot::path);
    let [control, channel] = [Slot::Control, Slot::Channel].map(Slot::fd);
    // The firmware leaves the old interrupt controller unprogrammed. A tick of the old timer would
    // reach a booting kernel through it as vector 0, a division by zero. Linux needs neither.
    // By default a restore drops the disks from the page cache, where other VMs share the image.
    let words = format!(
            "-nodefaults -no-user-config -display none -no-reboot -serial stdio
             -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
             -machine microvm,acpi=on,pic=off,pit=off,rtc=on,pcie=off,usb=off,memory-backend=ram,dump-guest-core=off
             -machine suppress-vmdesc=on
             -accel {accel} -cpu {cpu} -smp {cpus} -m {mib}M
             -object memory-backend-file,id=ram,size={mib}M,mem-path={memory},share=off,readonly=on,rom=off
             -global virtio-mmio.force-legacy=false -global migration.send-configuration=off
             -blockdev file,node-name=base,filename={base},locking=off,drop-cache=off,read-only=on
             -blockdev file,node-name=disk,filename={disk},locking=off,drop-cache=off,discard=unmap
             -device virtio-blk-device,id=base,drive=base
             -device virtio-blk-device,id=disk,drive=disk,werror=enospc
             -device virtio-rng-device -device virtio-serial-device,max_ports=2
             -chardev socket,id=channel,fd={channel},server=on,wait=off
             -device virtserialport,chardev=channel
             -chardev socket,id=control,fd={control},server=on,wait=off -mon control,mode=control"
        );
    let mut arguments: Vec<_> = words.split_whitespace().map(String::from).collect();
    if launch.restore.is_some() {
        arguments.extend(["-S", "-incoming", "defer"].map(String::from));
        return arguments;
    }
    let mut extra = "pci=off reboot=t".to_owned();
    if emulated {
        // An emulated processor does not speculate, and is too unsteady to time its own clock.
        // Clearing each allocation is hardening too, and emulation is no boundary to harden.
        let khz = blocking(counter_khz).await;
        extra += &format!(
            " mitigations=off init_on_alloc=0 tsc=reliable tsc_early_khz={khz} no_timer_check"
        );
    }
    let kernel = Slot::Kernel.path();
    let initramfs = Slot::Initramfs.path();
    let line = Kernel::command_line(ChannelDevice::Serial, &extra);
    arguments
        .extend(["-kernel", &kernel, "-initrd", &initramfs, "-append", &line].map(String::from));
    arguments
}

/// The rate of the host's time-stamp counter, which an emulated guest reads as its own.
fn counter_khz() -> u128 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction.
    let counter = || unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    let counter = || -> u64 { unreachable!("no backend opens on this processor") };
    // Take the sample with the shortest TSC interval, which is the least likely to have been preempted.
    let reading = || {
        let tries = (0..16).map(|_| (counter(), Instant::now(), counter()));
        let best = tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        best.map_or((0, Instant::now()), |(ticks, time, _)| (ticks, time))
    };
    let start = reading();
    std::thread::sleep(Duration::from_millis(50));
    let end = reading();
    u128::from(end.0.wrapping_sub(start.0)) * 1_000_000 / (end.1 - start.1).as_nanos()
}

#[async_trait]
impl Isolation for Qemu {
    fn info(&self) -> &IsolationInfo {
        &self.info
    }

    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        self.vmm.start(launch).await
    }

    fn walls(&self) -> Vec<Wall> {
        self.vmm.walls()
    }

    /// QEMU loads the state of its earlier versions, and says so if it cannot.
    fn restorer(&self, saved: &IsolationInfo) -> Option<IsolationInfo> {
        let series = |info: &IsolationInfo| {
            Version::parse(&info.version).ok().map(|it| (it.major, it.minor))
        };
        (self.info.is_like(saved) && series(saved)? <= series(&self.info)?)
            .then(|| self.info.clone())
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
    qmp: OnceCell<tokio::sync::Mutex<Qmp>>,
    first: Mutex<Option<UnixStream>>,
}

impl Control {
    async fn qmp(&self) -> Result<tokio::sync::MutexGuard<'_, Qmp>> {
        let connect = async || Qmp::connect(&self.sockets.path(CONTROL)).await.map(Into::into);
        Ok(self.qmp.get_or_try_init(connect).await?.lock().await)
    }

    async fn limit_disks(&self, launch: &Launch) -> Result<()> {
        let mut qmp = self.qmp().await?;
        for id in ["base", "disk"] {
            let rates = json!({
                "id": id, "bps": launch.disk_rate.as_bytes(),
                "bps_rd": 0, "bps_wr": 0, "iops": 0, "iops_rd": 0, "iops_wr": 0,
            });
            qmp.execute("block_set_io_throttle", rates).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Driver for Control {
    const NAME: &str = "QEMU";
    const CAN_BE_REPLACED: bool = true;
    const LIMITS_DISK_RATE: bool = true;

    type Settings = IsolationLevel;

    async fn arguments(level: &IsolationLevel, vm: &mut NewVm) -> Result<Vec<String>> {
        vm.listen(Slot::Control, CONTROL)?;
        vm.listen(Slot::Channel, CHANNEL)?;
        let launch = vm.launch().clone();
        Ok(command_line(*level, &launch).await)
    }

    fn new(process: VmmProcess) -> io::Result<Self> {
        Ok(Self { sockets: process.sockets, qmp: OnceCell::new(), first: Mutex::default() })
    }

    async fn boot(&self, launch: &Launch) -> Result<()> {
        self.limit_disks(launch).await
    }

    async fn begin_restore(&self) -> Result<()> {
        // The saved state says that the port is connected, and the guest is told if it is not.
        let first = UnixStream::connect(self.sockets.path(CHANNEL)).await?;
        *lock(&self.first) = Some(first);
        // QEMU answers once it has made the machine.
        self.qmp().await.map(drop)
    }

    async fn finish_restore(&self, launch: &Launch) -> Result<()> {
        self.qmp().await?.load(&Slot::SavedState.path()).await?;
        self.limit_disks(launch).await
    }

    async fn connect(&self) -> Result<UnixStream> {
        let first = lock(&self.first).take();
        match first {
            Some(stream) => Ok(stream),
            None => Ok(UnixStream::connect(self.sockets.path(CHANNEL)).await?),
        }
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        self.qmp().await?.execute(if paused { "stop" } else { "cont" }, json!({})).await
    }

    fn can_wait_for_room(&self) -> bool {
        true
    }

    async fn waits_for_room(&self) -> Result<bool> {
        Ok(self.qmp().await?.query("query-status", json!({})).await?["status"] == "io-error")
    }

    async fn capture(&self, _whole: bool, _changes: Slot) -> Result<()> {
        // Despite its name this needs no Xen. It is the one command that leaves RAM out.
        let devices = json!({ "filename": Slot::NewState.path(), "live": false });
        self.qmp().await?.execute("xen-save-devices-state", devices).await
    }
}
