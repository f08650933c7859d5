//! Guests that misbehave, beside a real VM. Each must cost the host bounded memory and end its own
//! call as it should, while every command of the neighbour succeeds.
//!
//! They are scripts in this process, in place of a VM, and so faster than any guest could be.

use std::{
    io,
    path::Path,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use space_core::lock;
use space_protocol::{
    channel::{Channel, Listener, Stream},
    message::{Entry, Exit, Outbound, Reply, Request},
    packet::{self, Lane, Packet},
};
use space_sandbox::{
    Error, ErrorKind, IsolationInfo, Runtime, Sandbox, Size, async_trait,
    backend::{Isolation, Launch, Machine, Transport},
};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio_util::{io::InspectWriter, sync::CancellationToken};

use crate::{Plan, footprint};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Script {
    Silence,
    /// A frame that claims 4 GiB, and then noise on every connection.
    HugeFrame,
    /// Zeros between frames, without end.
    Filler,
    /// Asks for signs of life without end, and reads none.
    Pings,
    /// A reply that claims 4 GiB.
    HugeReply,
    /// 1 GiB of a command's output.
    Output,
    /// A directory without end.
    Listing,
    /// 4000 connections at once, each filled with all that it takes.
    FullStreams,
    /// 20,000 connections that are refused, one after another.
    Churn,
}

/// The scripts that run together, the MiB that they may cost, and how their calls must end.
const ROUNDS: [(&[Script], u64, &str); 7] = [
    (&[Script::Silence, Script::HugeFrame, Script::Filler], 32, "has not answered"),
    (&[Script::Pings], 32, "acknowledges nothing"),
    (&[Script::HugeReply], 32, "over the limit"),
    (&[Script::Output], 160, "truncated"),
    (&[Script::Listing], 384, "too many files"),
    (&[Script::FullStreams], 384, "whole"),
    (&[Script::Churn], 32, "whole"),
];

/// A backend whose next VM can be a script.
#[derive(Debug)]
struct Stage(Arc<dyn Isolation>, Mutex<Option<Script>>);

#[async_trait]
impl Isolation for Stage {
    fn info(&self) -> &IsolationInfo {
        self.0.info()
    }

    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>, Error> {
        let Some(script) = lock(&self.1).take() else { return self.0.start(launch).await };
        Ok(Box::new(Actor { script, has_met: false.into(), end: CancellationToken::new() }))
    }
}

#[derive(Debug)]
struct Actor {
    script: Script,
    has_met: AtomicBool,
    end: CancellationToken,
}

#[async_trait]
impl Machine for Actor {
    async fn connect(&self) -> Result<Box<dyn Transport>, Error> {
        let (host, guest) = tokio::io::duplex(256 << 10);
        let script = self.script;
        let act = act(script, guest, self.has_met.swap(true, Ordering::Relaxed));
        tokio::spawn(self.end.clone().run_until_cancelled_owned(act));
        Ok(Box::new(host))
    }

    async fn pause(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn resume(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn exited(&self) -> Error {
        self.end.cancelled().await;
        Error::new(ErrorKind::VmFailed, "the script was ended")
    }

    async fn kill(&self) {
        self.end.cancel();
    }
}

/// Keeps to the protocol until the first call of a user.
async fn act(script: Script, mut wire: DuplexStream, has_met: bool) -> io::Result<()> {
    let tag = OnceLock::new();
    let cue = CancellationToken::new();
    if !has_met {
        let note_tag = |greeting: &[u8]| _ = tag.get_or_init(|| greeting[52..60].to_vec());
        let started = |channel| _ = tokio::spawn(serve(script, channel, cue.clone()));
        let mut listener = Listener::default();
        let wire = InspectWriter::new(&mut wire, note_tag);
        cue.run_until_cancelled(listener.serve(wire, started)).await.transpose()?;
    }
    let flood = match script {
        Script::HugeFrame => [2, 1, 0, 0, 0, 255, 255, 255, 255].repeat(4096),
        Script::Filler => ZEROS.to_vec(),
        Script::Pings => {
            [&[7][..], &ZEROS[..8], tag.get().map_or(&[][..], Vec::as_slice)].concat().repeat(4096)
        }
        _ => std::future::pending().await,
    };
    loop {
        wire.write_all(&flood).await?;
    }
}

async fn serve(script: Script, channel: Channel, cue: CancellationToken) -> io::Result<()> {
    let mut held = Vec::new();
    while let Some(mut call) = channel.accept().await {
        match packet::receive(&mut call).await? {
            Packet::Message(Request::Spawn(_) | Request::File { .. }) => {
                answer(script, &channel, &mut call, &cue, &mut held).await?;
            }
            _ => packet::send(&mut call, &Reply::Done).await?,
        }
        held.push(call);
    }
    Ok(())
}

async fn answer(
    script: Script,
    channel: &Channel,
    call: &mut Stream,
    cue: &CancellationToken,
    held: &mut Vec<Stream>,
) -> io::Result<()> {
    let dial = async |host: &str| {
        let mut stream = channel.open()?;
        packet::send(&mut stream, &Outbound { host: host.into(), port: 80 }).await.map(|()| stream)
    };
    let started = Reply::Started { id: 1, pid: 1 };
    match script {
        Script::HugeReply => return call.write_all(&[0, 255, 255, 255, 255]).await,
        Script::Listing => loop {
            let name = ZEROS[..255].into();
            let (mode, size, owner, modified, changed, target, attributes) = Default::default();
            let entry = Entry { name, mode, size, owner, modified, changed, target, attributes };
            packet::send(call, &Reply::Entries(vec![entry; 256])).await?;
        },
        Script::Output => {
            packet::send(call, &started).await?;
            for _ in 0..16 << 10 {
                packet::send_data(call, Lane::Main, &ZEROS).await?;
            }
        }
        Script::FullStreams => {
            for count in 0..4000 {
                let Ok(mut stream) = dial("space.internal").await else { continue };
                // The first are served and say nothing, so that the rest wait unread.
                for _ in 0..if count < 16 { 0 } else { 8 } {
                    _ = stream.write_all(&ZEROS[16..]).await;
                }
                held.push(stream);
            }
            assert!(held.len() > 100, "too few connections were made");
            packet::send(call, &started).await?;
        }
        Script::Churn => {
            let mut was_refused = false;
            for _ in 0..20_000 {
                let mut stream = dial("refused.test").await?;
                stream.write_all(b"GET / HTTP/1.0\r\nHost: refused.test\r\n\r\n").await?;
                let mut answer = Vec::new();
                _ = tokio::io::copy(&mut stream, &mut answer).await;
                was_refused |= String::from_utf8_lossy(&answer).contains(" 403 ");
            }
            assert!(was_refused, "no connection reached the gateway");
            packet::send(call, &started).await?;
        }
        _ => {
            cue.cancel();
            return Ok(());
        }
    }
    packet::send(call, &Reply::Exited(Exit::default())).await
}

/// Makes one call on a scripted sandbox, and says how that ended.
async fn provoke(script: Script, sandbox: &Sandbox) -> Result<String> {
    let ending = match script {
        Script::Listing => sandbox.fs().list("/").await.map(|_| "listed"),
        _ => (sandbox.command("true").output().await)
            .map(|output| if output.truncated { "truncated" } else { "whole" }),
    };
    sandbox.remove().await?;
    Ok(ending.map_or_else(|error| error.message().to_owned(), String::from))
}

pub(crate) async fn run(home: &Path, plan: &Plan) -> Result<()> {
    let builder = Runtime::builder().home(home).backend(plan.backend);
    let runtime = builder.clone().open().await?;
    let build = runtime.templates().build("small").image(format!("tar:{}", plan.root));
    build.memory(Size::mib(128)).await?;
    runtime.close().await?;

    let tools = std::env::var_os("SPACE_TOOLS").context("SPACE_TOOLS is not set")?;
    let real = plan.backend.open(tools.as_ref(), &home.join("programs")).await?;
    let stage = Arc::new(Stage(real, Mutex::default()));
    let builder = builder.isolation(stage.clone()).guest_timeout(Duration::from_secs(15));
    let runtime = builder.open().await?;
    let neighbour = runtime.sandboxes().create("small").await?;
    println!(
        "{:30}{:>11}{:>10}{:>12}  Its call",
        "Guest", "Peak memory", "Commands", "The slowest"
    );
    for (scripts, most, expected) in ROUNDS {
        let mut cast = Vec::new();
        for script in scripts {
            *lock(&stage.1) = Some(*script);
            cast.push((*script, runtime.sandboxes().create("small").await?));
        }
        footprint::trim()?;
        let before = footprint::status("VmRSS")?;
        let is_over = AtomicBool::new(false);
        let misbehave = async {
            let endings = try_join_all(cast.iter().map(|(script, it)| provoke(*script, it))).await;
            is_over.store(true, Ordering::Relaxed);
            endings
        };
        let work = async {
            let mut times = Vec::new();
            while times.is_empty() || !is_over.load(Ordering::Relaxed) {
                let began = Instant::now();
                let output = neighbour.command("echo").arg("here").output().await?;
                ensure!(output.stdout == b"here\n", "the neighbour gave {output:?}");
                times.push(began.elapsed());
            }
            Ok(times)
        };
        let (endings, times) = tokio::try_join!(misbehave, work)?;
        let cost = footprint::status("VmHWM")?.saturating_sub(before) >> 10;
        let cast = format!("{scripts:?}");
        let slowest = times.iter().max().context("none ran")?;
        println!(
            "{cast:30}{cost:7} MiB{:10}{:9} ms  {}",
            times.len(),
            slowest.as_millis(),
            endings[0]
        );
        ensure!(endings.iter().all(|it| it.contains(expected)), "{cast} gave {endings:?}");
        ensure!(cost <= most, "{cast} may cost {most} MiB");
    }
    Ok(runtime.close().await?)
}
