//! One process that the host started, and the calls on it.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use rustix::process::Signal;
use space_protocol::{
    message::{Exit, Failure, Offsets, Reply, Window},
    packet::{CHUNK, Lane},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::watch,
};

use crate::{
    Result,
    call::{self, Call},
    cgroup::Cgroup,
    fd::Fd,
    output::{Output, Piece, Reader},
    terminal,
};

pub(crate) struct Process {
    pub(crate) id: u64,
    pub(crate) pid: u32,
    pub(crate) argv: Vec<Bytes>,
    pub(crate) terminal: Option<OwnedFd>,
    pub(crate) keep_awake: bool,
    pub(crate) cgroup: Cgroup,
    pub(crate) stdin: tokio::sync::Mutex<Option<Fd>>,
    pub(crate) outputs: [Output; 2],
    pub(crate) exit: watch::Sender<Option<Exit>>,
    pub(crate) killed: AtomicBool,
    pub(crate) timed_out: AtomicBool,
    pub(crate) oom_kills_at_start: u64,
}

impl Process {
    async fn exited(&self) -> Exit {
        let mut exit = self.exit.subscribe();
        exit.wait_for(Option::is_some).await.ok().and_then(|exit| *exit).unwrap_or_default()
    }

    pub(crate) async fn expire(self: Arc<Self>, timeout: Duration) {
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

    pub(crate) fn resize(&self, window: Window) -> Result<()> {
        let master = self
            .terminal
            .as_ref()
            .ok_or_else(|| Failure::new(libc::EINVAL, "the process has no terminal"))?;
        terminal::resize(master, window)?;
        // gVisor neither signals the change, nor tells an outsider which processes are in the foreground.
        if crate::platform::is_vm() { Ok(()) } else { self.signal(libc::SIGWINCH) }
    }

    pub(crate) fn close_output(&self, lane: Lane) {
        self.outputs[usize::from(lane == Lane::Stderr)].close();
        // Other calls keep a terminal open, so its hang-up has to be sent.
        if self.terminal.is_some() {
            let _ = self.signal(libc::SIGHUP);
        }
    }

    /// Serves a `Follow` call.
    pub(crate) async fn follow(
        &self,
        from: Offsets,
        lossless: bool,
        call: &mut Call,
    ) -> Result<Reply> {
        let readers = self.readers(from, lossless);
        call.reply(Reply::Ready).await?;
        Ok(Reply::Exited(self.stream(readers, call).await?))
    }

    pub(crate) fn readers(&self, from: Offsets, lossless: bool) -> [Option<Reader>; 2] {
        [(0, from.stdout), (1, from.stderr)]
            .map(|(index, at)| Some(self.outputs[index].reader(at?, lossless)))
    }

    pub(crate) async fn stream(
        &self,
        readers: [Option<Reader>; 2],
        call: &mut Call,
    ) -> io::Result<Exit> {
        async fn next(reader: &mut Option<Reader>) -> Option<Piece> {
            let piece = reader.as_mut()?.next().await;
            if piece.is_none() {
                *reader = None;
            }
            piece
        }
        let [mut stdout, mut stderr] = readers;
        loop {
            let reading_out = stdout.is_some();
            let reading_err = stderr.is_some();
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

    /// Serves an `Input` call, whose end `closes` the input, or a `Send` call.
    pub(crate) async fn feed(
        &self,
        call: &mut Call,
        closes: bool,
        close_on_drop: bool,
    ) -> Result<()> {
        let mut data = Vec::with_capacity(CHUNK);
        loop {
            let in_line = data.last().is_some_and(|last| !b"\r\n".contains(last));
            data.clear();
            match call.0.read_buf(&mut data).await {
                Ok(1..) => match self.stdin.lock().await.as_mut() {
                    Some(stdin) => stdin.write_all(&data).await?,
                    None => return Err(Failure::new(libc::EPIPE, "the process's input is closed")),
                },
                Err(error) if !close_on_drop || !call::is_dropped_by_host(&error) => {
                    return Err(error.into());
                }
                Ok(0) if !closes => return Ok(()),
                Ok(0) | Err(_) => {
                    let stdin = self.stdin.lock().await.take();
                    // A terminal stays open, and takes Ctrl-D for the end: once to end a line first.
                    if let Some(mut stdin) = stdin.filter(|_| self.terminal.is_some()) {
                        stdin.write_all(if in_line { b"\x04\x04" } else { b"\x04" }).await?;
                    }
                    return Ok(());
                }
            }
        }
    }
}
