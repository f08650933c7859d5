use std::{fmt, pin::Pin, str::FromStr};

use futures::{FutureExt, StreamExt, TryFutureExt};
use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Result};
use space_protocol::{
    message::{Offsets, Reply, Request, Window},
    packet::Lane,
};
use tokio::io::AsyncWriteExt;

use super::{ChildOutput, ExitStatus, Output, Signal, command::MAX_OUTPUT};
use crate::guest::call::{Call, Guest, unexpected_reply, write_through};

/// Identifies a process in its sandbox, and in forks and checkpoints made while it was there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId(pub(crate) u64);

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for ProcessId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid =
            |_| Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a process id"));
        text.parse().map(Self).map_err(invalid)
    }
}

type ExitFuture = Pin<Box<dyn Future<Output = Result<ExitStatus>> + Send + Sync>>;

/// A process in a sandbox. By default it runs on when this is dropped.
#[non_exhaustive]
pub struct Child {
    /// Its standard input, if that is piped.
    pub stdin: Option<ChildInput>,
    /// Its standard output, if that is piped.
    pub stdout: Option<ChildOutput>,
    /// Its standard error, if that is piped.
    pub stderr: Option<ChildOutput>,
    guest: Guest,
    id: ProcessId,
    pub(super) pid: Option<u32>,
    ending: ExitFuture,
    ended: Option<ExitStatus>,
    max_output: usize,
}

/// Finds a process again.
pub async fn attach(guest: Guest, id: ProcessId) -> Result<Child> {
    let mut child = Child::new(guest.clone(), id, follow(guest, id).await?, MAX_OUTPUT);
    child.connect(true, true, true, false).await?;
    Ok(child)
}

/// A call whose next reply is the process's exit.
async fn follow(guest: Guest, id: ProcessId) -> Result<Call> {
    let mut call = guest
        .call(&Request::Follow { id: id.0, from: Offsets::default(), lossless: false })
        .await?;
    call.expect(Reply::Ready).await.map(|()| call)
}

async fn exit(mut call: Call) -> Result<ExitStatus> {
    match call.reply().await? {
        Reply::Exited(exit) => Ok(ExitStatus(exit)),
        _ => Err(unexpected_reply()),
    }
}

impl Child {
    /// The next reply on `call` is the process's exit.
    pub(super) fn new(guest: Guest, id: ProcessId, call: Call, max_output: usize) -> Self {
        let ending = Box::pin(exit(call));
        Self {
            stdin: None,
            stdout: None,
            stderr: None,
            guest,
            id,
            pid: None,
            ending,
            ended: None,
            max_output,
        }
    }

    /// Keeps an exit status. After an error the next call asks again, as a guest may recover.
    fn note(&mut self, outcome: Result<ExitStatus>) -> Result<ExitStatus> {
        self.ended = outcome.as_ref().ok().copied();
        if outcome.is_err() {
            self.ending = Box::pin(follow(self.guest.clone(), self.id).and_then(exit));
        }
        outcome
    }

    /// Opens the standard streams. The `owner` is the handle that spawned the process: it gets the
    /// outputs without loss from the first byte, and dropping its stdin closes the process's input.
    pub(super) async fn connect(
        &mut self,
        stdin: bool,
        stdout: bool,
        stderr: bool,
        owner: bool,
    ) -> Result<()> {
        if stdin {
            let request = Request::Input { id: self.id.0, close_on_drop: owner };
            self.stdin = Some(ChildInput(self.guest.call(&request).await?));
        }
        let output = |lane| ChildOutput::new(self.guest.clone(), self.id, lane);
        (self.stdout, self.stderr) =
            (stdout.then(|| output(Lane::Main)), stderr.then(|| output(Lane::Stderr)));
        for output in self.stdout.iter_mut().chain(&mut self.stderr).filter(|_| owner) {
            output.hold().await?;
        }
        Ok(())
    }

    /// Its id, for `Sandbox::attach`.
    pub fn id(&self) -> ProcessId {
        self.id
    }

    /// Its id in the guest's kernel. For one that was attached to, that is in
    /// `Sandbox::processes`.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// Writes to its input, and leaves that open. Unlike a write to [`stdin`](Self::stdin), this
    /// returns only once all has arrived, so what any handle sends next comes after it.
    pub async fn send(&self, data: impl AsRef<[u8]>) -> Result<()> {
        let mut call = self.guest.wake().await?.call(&Request::Send { id: self.id.0 }).await?;
        // If the input is closed, the reply says so.
        let _ = async { call.write_all(data.as_ref()).await.and(call.shutdown().await) }.await;
        call.expect(Reply::Done).await
    }

    /// Sends a signal to it and to all that it started, even if it has ended itself.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.guest.wake().await?.ask(&Request::Signal { id: self.id.0, signal: signal.0 }).await
    }

    /// Resizes its [terminal](crate::guest::Command::terminal).
    pub async fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        self.guest
            .wake()
            .await?
            .ask(&Request::Resize { id: self.id.0, window: Window { rows, columns } })
            .await
    }

    /// Kills it and all that it started, and waits for it.
    pub async fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL).await?;
        self.wait().await.map(drop)
    }

    /// Waits until it ends. The future can be dropped, and the call made again.
    ///
    /// So that this cannot deadlock, [`stdin`](Self::stdin) is dropped, and outputs that were not
    /// taken stop holding the process back.
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        self.stdout.iter_mut().chain(&mut self.stderr).for_each(ChildOutput::release_stream);
        if let Some(status) = self.ended {
            return Ok(status);
        }
        let outcome = (&mut self.ending).await;
        self.note(outcome)
    }

    /// How it ended, if the host has heard that it has.
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        match self.ended {
            None => tokio::task::unconstrained(&mut self.ending)
                .now_or_never()
                .map(|outcome| self.note(outcome))
                .transpose(),
            ended => Ok(ended),
        }
    }

    /// Drops its input, collects the rest of the outputs that were not taken, and waits.
    pub async fn wait_with_output(mut self) -> Result<Output> {
        self.stdin = None;
        let most = self.max_output;
        let collect = async |output: Option<ChildOutput>| {
            let Some(mut output) = output else { return Ok::<_, Error>((Vec::new(), false)) };
            let mut kept = Vec::new();
            let mut cut = false;
            while let Some(data) = output.next().await {
                cut |= match data {
                    Err(error) if error.kind() == ErrorKind::Lagged => true,
                    data => keep(&mut kept, &data?, most),
                };
            }
            Ok((kept, cut))
        };
        let ((stdout, out_cut), (stderr, err_cut)) =
            tokio::try_join!(collect(self.stdout.take()), collect(self.stderr.take()))?;
        Ok(Output { status: self.wait().await?, stdout, stderr, truncated: out_cut || err_cut })
    }
}

/// Appends `data` up to a total of `most` bytes, and says whether some was left out.
pub(super) fn keep(kept: &mut Vec<u8>, data: &[u8], most: usize) -> bool {
    let room = data.len().min(most - kept.len());
    kept.extend_from_slice(&data[..room]);
    room < data.len()
}

impl fmt::Debug for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child").field("id", &self.id).finish_non_exhaustive()
    }
}

/// The standard input of a process. It needs no flush.
///
/// Shutting it down closes the input, or types Ctrl-D on a terminal. So does dropping it, unless the process is
/// [detached](crate::guest::Command::detached) or was found by `Sandbox::attach`.
#[derive(Debug)]
pub struct ChildInput(Call);

write_through!(ChildInput.0);
