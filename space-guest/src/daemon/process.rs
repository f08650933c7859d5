//! The processes that the host started. They belong to the machine and not to a session, so they
//! live on through a fork or a rewind, where the host finds them again by id.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rustix::process::{Signal, WaitOptions};
use space_guest::{
    message::{Exit, Failure, Offsets, Reply, Spawn},
    packet::{CHUNK, Lane},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::{
    Result,
    call::{self, Call},
    cgroup::{self, Cgroup},
    fd::Fd,
    output::{Output, Piece, Reader},
    spawn::spawn,
};

/// How many ended processes, and how much of their output, are kept for a later reader.
const ENDED_PROCESSES: usize = 256;
const ENDED_OUTPUT: usize = 16 << 20;

pub(crate) struct Processes(Mutex<Table>);

#[derive(Default)]
struct Table {
    last_id: u64,
    known: BTreeMap<u64, Arc<Process>>,
    running: BTreeMap<u32, Arc<Process>>,
    /// The ids of ended processes, the longest dead first.
    ended: Vec<u64>,
    /// The cgroups of ended processes whose background jobs live on.
    lingering: Vec<Cgroup>,
    oom_kills: u64,
}

impl Processes {
    pub(crate) fn new() -> Result<Self> {
        cgroup::limit_workload().map_err(|error| Failure::from(error).about("cgroups"))?;
        Ok(Self(Mutex::default()))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn get(&self, id: u64) -> Result<Arc<Process>> {
        let process = self.table().known.get(&id).cloned();
        process.ok_or_else(|| Failure::new(libc::ENOENT, format!("there is no process {id}")))
    }

    /// Serves a `Spawn` call.
    pub(crate) async fn run(&self, spec: &Spawn, call: &mut Call) -> Result<Reply> {
        let process = self.start(spec)?;
        let offset = spec.collect.then_some(0);
        let followed = async {
            call.reply(Reply::Started { id: process.id, pid: process.pid }).await?;
            let exit = process
                .stream(process.readers(Offsets { stdout: offset, stderr: offset }), call)
                .await?;
            if !spec.collect {
                // The host's readers may still be on their way.
                call.reply(Reply::Exited(exit)).await?;
                return Err(call.hung_up().await);
            }
            Ok(exit)
        };
        let followed = followed.await;
        process.outputs.iter().for_each(Output::expect_no_reader);
        match &followed {
            Ok(_) if spec.collect => drop(self.table().known.remove(&process.id)),
            Err(error) if spec.collect && call::by_choice(error) => {
                process.signal(libc::SIGKILL)?
            }
            _ => {}
        }
        Ok(Reply::Exited(followed?))
    }

    fn start(&self, spec: &Spawn) -> Result<Arc<Process>> {
        let mut table = self.table();
        table.last_id += 1;
        let id = table.last_id;
        let (cgroup, door) = Cgroup::create(id)?;
        let spawned = spawn(spec, door).inspect_err(|_| _ = cgroup.try_remove())?;
        let exit = watch::Sender::new(None);
        let outputs = [spawned.stdout, spawned.stderr].map(|source| {
            let mut exit = exit.subscribe();
            let exited = async move { _ = exit.wait_for(Option::is_some).await };
            Output::collect(source, !spec.detached, exited)
        });
        let process = Arc::new(Process {
            id,
            pid: spawned.pid,
            cgroup,
            stdin: tokio::sync::Mutex::new(spawned.stdin),
            outputs,
            exit,
            killed: AtomicBool::new(false),
            timed_out: AtomicBool::new(false),
            oom_kills_at_start: table.oom_kills,
        });
        if let Some(timeout) = spec.timeout {
            tokio::spawn(process.clone().expire(timeout));
        }
        table.known.insert(id, process.clone());
        table.running.insert(process.pid, process.clone());
        Ok(process)
    }

    /// Collects every child that ends, orphans included.
    pub(crate) async fn reap(&self) -> Result<Infallible> {
        let mut deaths = signal(SignalKind::child())?;
        loop {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                self.table().bury(pid.as_raw_pid().cast_unsigned(), status.as_raw());
                tokio::task::coop::consume_budget().await;
            }
            self.table().lingering.retain(|cgroup| !cgroup.try_remove());
            deaths.recv().await;
        }
    }
}

impl Table {
    fn bury(&mut self, pid: u32, status: i32) {
        let Some(process) = self.running.remove(&pid) else { return };
        self.oom_kills = cgroup::oom_kills();
        // A shell reports a child that was killed as 128 and the signal.
        let was_killed = status == libc::SIGKILL || status == (128 + libc::SIGKILL) << 8;
        process.exit.send_replace(Some(Exit {
            status,
            timed_out: was_killed && process.timed_out.load(Ordering::Relaxed),
            out_of_memory: was_killed
                && !process.killed.load(Ordering::Relaxed)
                && self.oom_kills > process.oom_kills_at_start,
        }));
        self.lingering.push(process.cgroup.clone());

        let known = &mut self.known;
        self.ended.retain(|id| known.contains_key(id));
        self.ended.push(process.id);
        let kept = |process: &Arc<Process>| process.outputs.iter().map(Output::kept).sum::<usize>();
        let mut total: usize = self.ended.iter().filter_map(|id| known.get(id)).map(kept).sum();
        while self.ended.len() > ENDED_PROCESSES || total > ENDED_OUTPUT {
            total -= known.remove(&self.ended.remove(0)).as_ref().map_or(0, kept);
        }
    }
}

pub(crate) struct Process {
    id: u64,
    pid: u32,
    cgroup: Cgroup,
    stdin: tokio::sync::Mutex<Option<Fd>>,
    outputs: [Output; 2],
    exit: watch::Sender<Option<Exit>>,
    killed: AtomicBool,
    timed_out: AtomicBool,
    oom_kills_at_start: u64,
}

impl Process {
    async fn exited(&self) -> Exit {
        let mut exit = self.exit.subscribe();
        exit.wait_for(Option::is_some).await.ok().and_then(|exit| *exit).unwrap_or_default()
    }

    async fn expire(self: Arc<Self>, timeout: Duration) {
        if tokio::time::timeout(timeout, self.exited()).await.is_err() {
            self.timed_out.store(true, Ordering::Relaxed);
            let _ = self.signal(libc::SIGKILL);
        }
    }

    pub(crate) fn signal(&self, number: i32) -> Result<()> {
        let signal = Signal::from_named_raw(number)
            .ok_or_else(|| Failure::new(libc::EINVAL, format!("{number} is not a signal")))?;
        self.killed.fetch_or(signal == Signal::KILL, Ordering::Relaxed);
        Ok(self.cgroup.signal(signal)?)
    }

    /// Serves a `Follow` call.
    pub(crate) async fn follow(&self, from: Offsets, call: &mut Call) -> Result<Reply> {
        let readers = self.readers(from);
        call.reply(Reply::Ready).await?;
        Ok(Reply::Exited(self.stream(readers, call).await?))
    }

    fn readers(&self, from: Offsets) -> [Option<Reader>; 2] {
        [(0, from.stdout), (1, from.stderr)]
            .map(|(index, at)| Some(self.outputs[index].reader(at?)))
    }

    async fn stream(&self, readers: [Option<Reader>; 2], call: &mut Call) -> io::Result<Exit> {
        async fn next(reader: &mut Option<Reader>) -> Option<Piece> {
            let piece = reader.as_mut()?.next().await;
            if piece.is_none() {
                *reader = None;
            }
            piece
        }
        let [mut stdout, mut stderr] = readers;
        loop {
            let (reading_out, reading_err) = (stdout.is_some(), stderr.is_some());
            let (lane, piece) = tokio::select! {
                piece = next(&mut stdout), if reading_out => (Lane::Main, piece),
                piece = next(&mut stderr), if reading_err => (Lane::Stderr, piece),
                exit = self.exited(), if !reading_out && !reading_err => return Ok(exit),
                error = call.hung_up() => return Err(error),
            };
            match piece {
                Some(Piece::Data(data)) => call.send(lane, &data).await?,
                Some(Piece::Gap(bytes)) => call.reply(Reply::Gap { lane, bytes }).await?,
                None => call.reply(Reply::Ended(lane)).await?,
            }
        }
    }

    /// Serves an `Input` call.
    pub(crate) async fn feed(&self, call: &mut Call, close_on_drop: bool) -> Result<()> {
        let mut data = Vec::with_capacity(CHUNK);
        loop {
            data.clear();
            match call.0.read_buf(&mut data).await {
                Ok(1..) => match self.stdin.lock().await.as_mut() {
                    Some(stdin) => stdin.write_all(&data).await?,
                    None => return Err(Failure::new(libc::EPIPE, "the process's input is closed")),
                },
                Err(error) if !close_on_drop || !call::by_choice(&error) => {
                    return Err(error.into());
                }
                Ok(0) | Err(_) => {
                    self.stdin.lock().await.take();
                    return Ok(());
                }
            }
        }
    }
}
