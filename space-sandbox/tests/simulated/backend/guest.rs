//! A guest with no kernel. It speaks the daemon's protocol, and its whole state is two maps of files.
//!
//! As on Linux, a write reaches the disk at the next sync, and `/run` is in memory alone. The command
//! `sync` syncs, and any other does nothing and succeeds.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, channel::mpsc::UnboundedReceiver, stream::FuturesUnordered};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use space_protocol::{
    channel::{Channel, Listener, Stream},
    message::{Activity, Exit, Failure, FileCall, Reply, Request},
    packet::{self, Lane, Packet},
};
use space_sandbox::{
    Result, Size,
    backend::{Disk, Launch, Storage},
};
use tokio::io::{AsyncReadExt, DuplexStream};

use super::{Call, Faults};

/// The file that has the disk, in the directory of a VM.
pub(super) const DISK: &str = "files.json";
/// The file that has the memory, in a checkpoint.
pub(super) const MEMORY: &str = "memory.json";
const EIO: i32 = 5;

type Files = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Memory {
    unsynced: Files,
    cpu: Duration,
}

#[derive(Debug)]
pub(super) struct Guest {
    pub(super) memory: Mutex<Memory>,
    pub(super) has_lost_disk: AtomicBool,
    disk: PathBuf,
    disk_modified: Mutex<SystemTime>,
    faults: Arc<Faults>,
}

fn load<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    Ok(serde_json::from_slice(&std::fs::read(path)?)?)
}

pub(super) fn store(path: &Path, value: &impl Serialize) -> io::Result<()> {
    std::fs::write(path, serde_json::to_vec(value)?)
}

impl Guest {
    pub(super) fn launch(launch: &Launch, faults: Arc<Faults>) -> io::Result<Self> {
        let files: Option<Files> = launch.saved_disk.as_deref().map(load).transpose()?;
        let memory = launch.restore.as_ref().map(|saved| load(&saved.join(MEMORY))).transpose()?;
        let disk = launch.dir.join(DISK);
        store(&disk, &files.unwrap_or_default())?;
        let memory = Mutex::new(memory.unwrap_or_default());
        Ok(Self {
            has_lost_disk: AtomicBool::default(),
            memory,
            disk,
            disk_modified: space_core::now().into(),
            faults,
        })
    }

    /// The whole guest is this one future, so it stands still while that is not polled.
    pub(super) async fn run(&self, mut transports: UnboundedReceiver<DuplexStream>) {
        let (started, sessions) = futures::channel::mpsc::unbounded();
        let listen = async {
            let mut listener = Listener::default();
            let mut next = transports.next().await;
            while let Some(transport) = next {
                let serve = listener.serve(transport, |it| started.unbounded_send(it).unwrap());
                next = tokio::select! {
                    _ = serve => transports.next().await,
                    newer = transports.next() => newer,
                };
            }
        };
        let serve = sessions.for_each_concurrent(None, |it| self.serve_session(it)).boxed();
        tokio::join!(listen.boxed(), serve);
    }

    async fn serve_session(&self, channel: Channel) {
        let mut calls = FuturesUnordered::new();
        loop {
            tokio::select! {
                // A call fails only if the host has dropped it.
                Some(_) = calls.next() => {}
                call = channel.accept() => match call {
                    Some(call) => calls.push(self.answer(call).boxed()),
                    None => return,
                },
            }
        }
    }

    async fn answer(&self, mut call: Stream) -> io::Result<()> {
        let Packet::Message(request) = packet::receive(&mut call).await? else { unreachable!() };
        let last = match request {
            Request::Awaken(_) | Request::CatchUp(_) => Reply::Done,
            Request::Sync if self.has_lost_disk.load(Relaxed) => {
                Reply::Failed(Failure::new(EIO, "Input/output error"))
            }
            Request::Sync => self.sync().map(|()| Reply::Done)?,
            Request::Activity => Reply::Activity(Activity {
                cpu: self.memory.lock().unwrap().cpu,
                keep_awake: false,
            }),
            Request::Spawn(spawn) => {
                packet::send(&mut call, &Reply::Started { id: 1, pid: 2 }).await?;
                if spawn.argv.last().is_some_and(|line| line == "sync") {
                    self.sync()?;
                }
                Reply::Exited(Exit::default())
            }
            Request::File { path, call: file_call, .. } => {
                self.answer_file(&mut call, String::from_utf8_lossy(&path).into(), file_call)
                    .await?
            }
            other => panic!("the simulated guest does not know {other:?}"),
        };
        packet::send(&mut call, &last).await
    }

    async fn answer_file(
        &self,
        call: &mut Stream,
        path: String,
        what: FileCall,
    ) -> io::Result<Reply> {
        match what {
            FileCall::Read { .. } => {
                let unsynced = self.memory.lock().unwrap().unsynced.get(&path).cloned();
                let Some(content) = unsynced.or(load::<Files>(&self.disk)?.remove(&path)) else {
                    return Ok(Reply::Failed(Failure::from(io::Error::from(
                        io::ErrorKind::NotFound,
                    ))));
                };
                packet::send(call, &Reply::Ready).await?;
                packet::send_data(call, Lane::Main, content.as_bytes()).await?;
            }
            FileCall::Write { .. } => {
                packet::send(call, &Reply::Ready).await?;
                let mut content = String::new();
                call.read_to_string(&mut content).await?;
                let mut memory = self.memory.lock().unwrap();
                memory.unsynced.insert(path, content);
                memory.cpu += Duration::from_secs(1);
            }
            FileCall::MakeDirectory { .. } => {}
            other => panic!("the simulated guest does not know {other:?}"),
        }
        Ok(Reply::Done)
    }

    fn sync(&self) -> io::Result<()> {
        let mut memory = self.memory.lock().unwrap();
        let written: Files =
            memory.unsynced.extract_if(.., |path, _| !path.starts_with("/run/")).collect();
        if written.is_empty() {
            return Ok(());
        }
        let mut files: Files = load(&self.disk)?;
        files.extend(written);
        *self.disk_modified.lock().unwrap() = space_core::now();
        store(&self.disk, &files)
    }
}

#[async_trait]
impl Disk for Guest {
    async fn save(&self, to: &Path, _: &dyn Storage) -> Result<()> {
        self.faults.check(Call::SaveDisk).await?;
        Ok(std::fs::copy(&self.disk, to).map(drop)?)
    }

    fn modified(&self) -> Result<SystemTime> {
        Ok(*self.disk_modified.lock().unwrap())
    }

    fn used(&self) -> Result<Size> {
        Ok(Size::bytes(self.disk.metadata()?.len()))
    }
}
