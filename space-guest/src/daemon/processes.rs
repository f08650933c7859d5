//! The processes that the host started. They belong to the machine and not to a session, so they
//! live on through a fork or a rewind, where the host finds them again by id.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use rustix::process::WaitOptions;
use space_protocol::message::{Exit, Failure, Offsets, Reply, Spawn};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::{
    Result,
    call::{self, Call},
    cgroup::{self, Cgroup},
    disk::Disk,
    output::Output,
    process::Process,
    spawn::spawn,
};

/// How many ended processes, and how much of their output, are kept for a later reader.
const ENDED_PROCESSES: usize = 256;
const ENDED_OUTPUT: usize = 16 << 20;

/// How much of a process's arguments is kept for the list.
const LISTED_ARGUMENTS: usize = 64;
const LISTED_LENGTH: usize = 256;

pub(crate) struct Processes {
    table: Mutex<Table>,
    disk: Arc<Disk>,
}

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
    pub(crate) fn new(disk: Arc<Disk>) -> Result<Self> {
        cgroup::limit_workload().map_err(|error| Failure::from(error).about("cgroups"))?;
        Ok(Self { table: Mutex::default(), disk })
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn get(&self, id: u64) -> Result<Arc<Process>> {
        let process = self.table().known.get(&id).cloned();
        process.ok_or_else(|| Failure::new(libc::ENOENT, format!("there is no process {id}")))
    }

    pub(crate) fn keep_awake(&self) -> bool {
        self.table().running.values().any(|process| process.keep_awake)
    }

    /// Serves a `Processes` call.
    pub(crate) async fn list(&self, call: &mut Call) -> Result<()> {
        let known: Vec<_> = self.table().known.values().cloned().collect();
        for process in known {
            let argv = process.argv.clone();
            let exit = *process.exit.borrow();
            let written = process.outputs.each_ref().map(|output| output.written());
            let id = process.id;
            let pid = process.pid;
            let terminal = process.terminal.is_some();
            call.reply(Reply::Process { id, pid, argv, exit, written, terminal }).await?;
        }
        Ok(())
    }

    /// Serves a `Spawn` call.
    pub(crate) async fn run(&self, spec: &Spawn, call: &mut Call) -> Result<Reply> {
        let process = self.start(spec)?;
        let offset = spec.collect.then_some(0);
        let followed = async {
            call.reply(Reply::Started { id: process.id, pid: process.pid }).await?;
            let exit = process
                .stream(process.readers(Offsets { stdout: offset, stderr: offset }, true), call)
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
        let doomed = spec.collect || spec.kill_on_drop && process.exit.borrow().is_none();
        match &followed {
            Ok(_) if spec.collect => drop(self.table().known.remove(&process.id)),
            Err(error) if doomed && call::is_dropped_by_host(error) => {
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
        let spool = || spec.spool.then(|| self.disk.spool()).transpose();
        let spools = (spool()?, spool()?);
        let (cgroup, procs_file) = Cgroup::create(id)?;
        let spawned = spawn(spec, procs_file).inspect_err(|_| _ = cgroup.try_remove())?;
        let exit = watch::Sender::new(None);
        let outputs =
            [(spawned.stdout, spools.0), (spawned.stderr, spools.1)].map(|(source, spool)| {
                let mut exit = exit.subscribe();
                let exited = async move { _ = exit.wait_for(Option::is_some).await };
                Output::collect(source, spool, !spec.detached, exited)
            });
        let start = |argument: &Bytes| {
            Bytes::copy_from_slice(&argument[..argument.len().min(LISTED_LENGTH)])
        };
        let process = Arc::new(Process {
            argv: spec.argv.iter().take(LISTED_ARGUMENTS).map(start).collect(),
            terminal: spawned.terminal,
            keep_awake: spec.keep_awake,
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
                self.table().record_exit(pid.as_raw_pid().cast_unsigned(), status.as_raw());
                tokio::task::coop::consume_budget().await;
            }
            self.table().lingering.retain(|cgroup| !cgroup.try_remove());
            deaths.recv().await;
        }
    }
}

impl Table {
    fn record_exit(&mut self, pid: u32, status: i32) {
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
