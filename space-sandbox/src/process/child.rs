use std::{fmt, pin::Pin, str::FromStr};

use futures::{FutureExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Result};
use space_guest::{
    message::{Offsets, Reply, Request},
    packet::Lane,
};

use super::{ChildOutput, ExitStatus, Output, Signal, command::MAX_OUTPUT};
use crate::{
    Sandbox,
    call::{Call, Guest, out_of_place, write_through},
};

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

type Ending = Pin<Box<dyn Future<Output = Result<ExitStatus>> + Send + Sync>>;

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
    ending: Ending,
    ended: Option<Result<ExitStatus>>,
    kill_on_drop: bool,
    max_output: usize,
}

impl Sandbox {
    /// Finds a process again, as after a fork or a rewind, or gives it a second reader.
    ///
    /// Its outputs start at their first byte: [`seek`](ChildOutput::seek) to go on from elsewhere.
    /// The 256 processes that ended last can be found too, with their exit status.
    pub async fn attach(&self, id: ProcessId) -> Result<Child> {
        let guest = self.guest().await?;
        let mut call = guest.call(&Request::Follow { id: id.0, from: Offsets::default() }).await?;
        call.expect(Reply::Ready).await?;
        let mut child = Child::new(guest, id, call, false, MAX_OUTPUT);
        child.connect(true, true, true, false).await?;
        Ok(child)
    }
}

impl Child {
    /// The next reply on `call` is the process's exit.
    pub(super) fn new(
        guest: Guest,
        id: ProcessId,
        mut call: Call,
        kill_on_drop: bool,
        max_output: usize,
    ) -> Self {
        let ending = Box::pin(async move {
            match call.reply().await? {
                Reply::Exited(exit) => Ok(ExitStatus(exit)),
                _ => Err(out_of_place()),
            }
        });
        Self {
            stdin: None,
            stdout: None,
            stderr: None,
            guest,
            id,
            ending,
            ended: None,
            kill_on_drop,
            max_output,
        }
    }

    /// The handle of the one who started a process is its `owner`: it holds the outputs from their
    /// first byte, and dropping its input closes that.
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

    /// Its id, for [`Sandbox::attach`].
    pub fn id(&self) -> ProcessId {
        self.id
    }

    /// Sends a signal to it and to all that it started, even if it has ended itself.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.guest.wake().await?.ask(&Request::Signal { id: self.id.0, signal: signal.0 }).await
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
        self.stdout.iter_mut().chain(&mut self.stderr).for_each(ChildOutput::let_go);
        match &self.ended {
            Some(ended) => ended.clone(),
            None => self.ended.insert((&mut self.ending).await).clone(),
        }
    }

    /// How it ended, if the host has heard that it has.
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        if self.ended.is_none() {
            self.ended = (&mut self.ending).now_or_never();
        }
        self.ended.clone().transpose()
    }

    /// Drops its input, collects the rest of the outputs that were not taken, and waits.
    pub async fn wait_with_output(mut self) -> Result<Output> {
        self.stdin = None;
        let most = self.max_output;
        let collect = async |output: Option<ChildOutput>| {
            let Some(mut output) = output else { return Ok::<_, Error>((Vec::new(), false)) };
            let (mut kept, mut cut) = (Vec::new(), false);
            while let Some(data) = output.try_next().await? {
                cut |= keep(&mut kept, &data, most);
            }
            Ok((kept, cut || output.missed() > 0))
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

impl Drop for Child {
    fn drop(&mut self) {
        let wanted = self.kill_on_drop && self.ended.is_none();
        if let (true, Ok(tokio)) = (wanted, tokio::runtime::Handle::try_current()) {
            let (guest, id) = (Guest { sandbox: None, ..self.guest.clone() }, self.id.0);
            tokio.spawn(async move {
                guest.call(&Request::Signal { id, signal: Signal::KILL.0 }).await
            });
        }
    }
}

impl fmt::Debug for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child").field("id", &self.id).finish_non_exhaustive()
    }
}

/// The standard input of a process. It needs no flush.
///
/// Shutting it down closes the input. So does dropping it, unless the process is
/// [detached](crate::Command::detached) or was found by [`Sandbox::attach`].
#[derive(Debug)]
pub struct ChildInput(Call);

write_through!(ChildInput.0);
