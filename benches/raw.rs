//! The floor for transfers: bytes on the VMM's transport, with no framing and no file.
//!
//! A VM has one channel, so a script freezes the daemon and takes its descriptor.

use std::time::{Duration, Instant};

use anyhow::Result;
use space_protocol::{
    channel::Link,
    message::{Reply, Request, Spawn},
    packet,
};
use space_sandbox::backend::Transport;
use space_store::Draft;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Bench, bare::Bare};

const BLOCK: usize = 256 << 10;
const SCRIPT: &str = r#"
import ctypes, os, socket, sys
total, block = int(sys.argv[1]), bytearray(256 << 10)
os.mkdir("/sys/fs/cgroup/ice")
for name in "procs", "freeze":
    open("/sys/fs/cgroup/ice/cgroup." + name, "w").write("1")
while "frozen 1" not in open("/sys/fs/cgroup/ice/cgroup.events").read(): pass
for number in os.listdir("/proc/1/fd"):
    copy = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), int(number), 0)
    try:
        other = socket.socket(fileno=os.dup(copy))
        if other.family == socket.AF_VSOCK and other.getpeername(): channel = copy
    except OSError:
        if "vport" in os.readlink("/proc/1/fd/" + number): channel = copy
os.set_blocking(channel, True)
while b"go" not in os.read(channel, 1 << 16): pass
os.write(channel, b"READY")
left = total
while left > 0: left -= os.readv(channel, [block])
os.write(channel, b"!")
left = total
while left > 0: left -= os.write(channel, block)
os.read(channel, 1 << 16)
"#;

/// The shortest times of three turns. One turn in several is twice as slow, however the bytes travel.
pub(crate) async fn best_of_three<const N: usize>(
    mut turn: impl AsyncFnMut() -> Result<[Duration; N]>,
) -> Result<[Duration; N]> {
    let turns = [turn().await?, turn().await?, turn().await?];
    Ok(std::array::from_fn(|at| turns.iter().fold(Duration::MAX, |best, it| best.min(it[at]))))
}

/// How long `bytes` take into the guest, and out of it.
pub(crate) async fn measure(bench: &Bench, bytes: u64) -> Result<[Duration; 2]> {
    best_of_three(async || measure_once(bench, bytes).await).await
}

async fn measure_once(bench: &Bench, bytes: u64) -> Result<[Duration; 2]> {
    let bare = Bare::new(bench).await?;
    let directory = Draft::create(&bench.storage).await?;
    let launch = bare.launch(&directory);
    space_store::make_disk(&launch.disk, launch.resources.disk())?;
    let machine = bare.isolation.start(launch).await?;
    let mut transport = machine.connect().await?;
    take_over(&mut transport, bytes).await?;

    let mut block = vec![0; BLOCK];
    let start = Instant::now();
    for _ in (0..bytes).step_by(BLOCK) {
        transport.write_all(&block).await?;
    }
    transport.read_u8().await?;
    let inward = start.elapsed();
    for _ in (0..bytes).step_by(BLOCK) {
        transport.read_exact(&mut block).await?;
    }
    let outward = start.elapsed() - inward;
    machine.kill().await;
    directory.discard().await;
    Ok([inward, outward])
}

async fn take_over(transport: &mut Box<dyn Transport>, bytes: u64) -> Result<()> {
    let link = Link::start(&mut *transport).await?;
    let mut call = link.channel().open()?;
    let argv =
        ["python3", "-c", SCRIPT, &bytes.to_string()].map(|word| word.to_owned().into()).into();
    packet::send(&mut call, &Request::Spawn(Spawn { argv, ..Spawn::default() })).await?;
    tokio::select! {
        error = link.run() => return Err(error.into()),
        started = packet::receive::<Reply>(&mut call) => drop(started?),
    }
    // The daemon swallows these until it is frozen.
    let mut heard = Vec::new();
    for _ in 0..600 {
        transport.write_all(b"go").await?;
        let _ =
            tokio::time::timeout(Duration::from_millis(100), transport.read_buf(&mut heard)).await;
        if heard.ends_with(b"READY") {
            return Ok(());
        }
    }
    anyhow::bail!("the script did not take the channel over")
}
