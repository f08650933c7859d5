//! A backend of your own: QEMU's `q35` machine, which has PCI, made from the kit and checked with the
//! conformance suite.
//!
//! `cargo run --example own_isolation -- IMAGE`, where the image has Debian's essential packages and
//! Python, such as `python:3.12-slim`.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};
use space_sandbox::{
    Error, ErrorKind, IsolationInfo, IsolationLevel, Result, Runtime, Size, Wall, async_trait,
    backend::{
        Adopt, Isolation, Launch, Machine, Save,
        kit::{ChannelDevice, Driver, Kernel, NewVm, Slot, Sockets, Vmm, VmmProcess},
    },
    conformance::Subject,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::OnceCell,
};

const QEMU: &str = "/usr/bin/qemu-system-x86_64";
const CONTROL: &str = "control.sock";
const CHANNEL: &str = "channel.sock";
/// These features are slow to emulate.
const CPU: &str = "max,la57=off,erms=off,fsrm=off,fsrs=off";

/// The backend. It is emulated, so that it runs anywhere.
#[derive(Debug)]
struct Q35 {
    vmm: Vmm<Monitor>,
    info: IsolationInfo,
}

impl Q35 {
    fn new(kernel: Kernel) -> Result<Self> {
        let kernel = kernel.with_module("virtio_pci");
        // Raise the version whenever `command_line` changes, as older checkpoints will not load then.
        let mut info = IsolationInfo::new("q35", "1", IsolationLevel::Emulated);
        info.boot = kernel.boot_id();
        info.memory_checkpoints = true;
        Ok(Self { vmm: Vmm::new(QEMU.into(), kernel, ())?, info })
    }
}

/// QEMU knows its files only as slots, so its saved state is right wherever that is restored.
fn command_line(launch: &Launch) -> Vec<String> {
    let cpus = launch.resources.cpus();
    let mib = launch.resources.memory().as_mib();
    let [memory, base, disk] = [Slot::Memory, Slot::Base, Slot::Disk].map(Slot::path);
    let [control, channel] = [Slot::Control, Slot::Channel].map(Slot::fd);
    let words = format!(
        "-nodefaults -no-user-config -display none -no-reboot -serial stdio
         -machine q35,sata=off,smbus=off,memory-backend=ram -accel tcg -cpu {CPU} -smp {cpus} -m {mib}M
         -object memory-backend-file,id=ram,size={mib}M,mem-path={memory},share=off,readonly=on,rom=off
         -global migration.send-configuration=off
         -blockdev file,node-name=base,filename={base},locking=off,read-only=on
         -blockdev file,node-name=disk,filename={disk},locking=off
         -device virtio-blk-pci,drive=base -device virtio-blk-pci,drive=disk
         -device virtio-rng-pci -device virtio-serial-pci,max_ports=2
         -chardev socket,id=channel,fd={channel},server=on,wait=off -device virtserialport,chardev=channel
         -chardev socket,id=control,fd={control},server=on,wait=off -mon control,mode=control"
    );
    let mut arguments = Vec::from_iter(words.split_whitespace().map(String::from));
    let line =
        Kernel::command_line(ChannelDevice::Serial, "reboot=t mitigations=off no_timer_check");
    let start = match launch.restore {
        Some(_) => vec!["-S".into(), "-incoming".into(), "defer".into()],
        None => vec![
            "-kernel".into(),
            Slot::Kernel.path(),
            "-initrd".into(),
            Slot::Initramfs.path(),
            "-append".into(),
            line,
        ],
    };
    arguments.extend(start);
    arguments
}

#[async_trait]
impl Isolation for Q35 {
    fn info(&self) -> &IsolationInfo {
        &self.info
    }

    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        self.vmm.start(launch).await
    }

    fn walls(&self) -> Vec<Wall> {
        self.vmm.walls()
    }

    async fn compact(&self, checkpoint: &Path, to: Save<'_>) -> Result<bool> {
        self.vmm.compact(checkpoint, to).await
    }

    async fn adopt(&self, request: Adopt) -> Result<Option<Box<dyn Machine>>> {
        self.vmm.adopt(request)
    }
}

/// Controls one QEMU over its machine protocol, which has one JSON object on each line.
#[derive(Debug)]
struct Monitor {
    sockets: Sockets,
    connection: OnceCell<tokio::sync::Mutex<BufReader<UnixStream>>>,
    first_channel: Mutex<Option<UnixStream>>,
}

async fn exchange(
    connection: &mut BufReader<UnixStream>,
    command: &str,
    arguments: Value,
) -> Result<Value> {
    let request = json!({ "execute": command, "arguments": arguments, "id": command });
    connection.write_all(format!("{request}\n").as_bytes()).await?;
    loop {
        let mut line = String::new();
        connection.read_line(&mut line).await?;
        let mut message: Value = serde_json::from_str(&line).map_err(io::Error::from)?;
        match message["error"]["desc"].as_str() {
            _ if message["id"] != command => {}
            Some(why) => return Err(Error::new(ErrorKind::VmFailed, format!("{command}: {why}"))),
            None => return Ok(message["return"].take()),
        }
    }
}

impl Monitor {
    async fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        let connect = async || {
            let mut connection =
                BufReader::new(UnixStream::connect(self.sockets.path(CONTROL)).await?);
            exchange(&mut connection, "qmp_capabilities", json!({}))
                .await
                .map(|_| connection.into())
        };
        let connection = self.connection.get_or_try_init(connect).await?;
        exchange(&mut *connection.lock().await, command, arguments).await
    }
}

#[async_trait]
impl Driver for Monitor {
    const NAME: &str = "QEMU q35";

    type Settings = ();

    async fn arguments((): &(), vm: &mut NewVm) -> Result<Vec<String>> {
        vm.listen(Slot::Control, CONTROL)?;
        vm.listen(Slot::Channel, CHANNEL)?;
        Ok(command_line(vm.launch()))
    }

    fn new(process: VmmProcess) -> io::Result<Self> {
        Ok(Self {
            sockets: process.sockets,
            connection: OnceCell::new(),
            first_channel: Mutex::default(),
        })
    }

    async fn boot(&self, _: &Launch) -> Result<()> {
        self.set_paused(false).await
    }

    async fn begin_restore(&self) -> Result<()> {
        // Saved state says that the serial port is connected, so it must be before that is loaded.
        let channel = UnixStream::connect(self.sockets.path(CHANNEL)).await?;
        *self.first_channel.lock().expect("nothing panics with it") = Some(channel);
        // QEMU answers once it has mapped the memory.
        self.execute("query-status", json!({})).await.map(drop)
    }

    async fn finish_restore(&self, _: &Launch) -> Result<()> {
        let source = json!({ "uri": format!("file:{}", Slot::SavedState.path()) });
        self.execute("migrate-incoming", source).await?;
        // QEMU ends if it cannot load the state, and that ends this call.
        while self.execute("query-migrate", json!({})).await?["status"] != "completed" {}
        Ok(())
    }

    async fn connect(&self) -> Result<UnixStream> {
        let first = self.first_channel.lock().expect("nothing panics with it").take();
        match first {
            Some(channel) => Ok(channel),
            None => Ok(UnixStream::connect(self.sockets.path(CHANNEL)).await?),
        }
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        self.execute(if paused { "stop" } else { "cont" }, json!({})).await.map(drop)
    }

    async fn capture(&self, _whole: bool, _changes: Slot) -> Result<()> {
        // This is the one command that saves the devices and leaves memory out. It needs no Xen.
        let target = json!({ "filename": Slot::NewState.path(), "live": false });
        self.execute("xen-save-devices-state", target).await.map(drop)
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let image = std::env::args().nth(1).unwrap_or_else(|| "python:3.12-slim".into());
    let home = tempfile::tempdir()?;
    let tools = std::env::var_os("SPACE_TOOLS").map_or(home.path().join("tools"), PathBuf::from);
    let backend = Q35::new(Kernel::install(&tools.join("kernel")).await?)?;

    let builder = Runtime::builder().home(home.path()).isolation(Arc::new(backend));
    let runtime = builder.setup().await?.open().await?;
    let template = runtime.templates().build("python").image(image).memory(Size::mib(256)).await?;
    let sandbox = runtime.sandboxes().create(&template).await?;
    let devices =
        sandbox.shell("ls /sys/bus/pci/drivers/virtio-pci | grep -c ^0000").output().await?;
    anyhow::ensure!(devices.stdout == b"4\n", "the guest is not on PCI: {devices:?}");
    println!(
        "{} runs a guest, confined by {:?}",
        runtime.isolation(),
        sandbox.inspect().await?.walls
    );
    sandbox.remove().await?;

    let subject = Subject::new(runtime.clone(), template);
    for case in subject.cases() {
        case.run(subject.clone()).await?;
        println!("passed {}", case.name());
    }
    Ok(runtime.close().await?)
}
