//! A sandbox's checkpoints, rewinds and forks.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use space_api::{
    Pending,
    errors::unexpected_reply,
    op,
    requests::{self, When},
};
use space_core::{CheckpointId, Result, uninterrupted};

use crate::{
    Checkpoint, Rewound, Sandbox,
    setters::{access_setters, choice_setters},
};

impl Sandbox {
    /// Saves its disk, memory and processes. It goes on as it was, and so do its open streams.
    ///
    /// ```no_run
    /// # use space_sandbox::{Result, Runtime, Sandbox};
    /// # async fn example(runtime: Runtime, sandbox: Sandbox) -> Result<()> {
    /// let checkpoint = sandbox.checkpoint().label("tests pass").await?;
    /// let copy = runtime.sandboxes().create(&checkpoint).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `StorageFull` if the host's disk or the home's budget has no room. The sandbox goes on, and its
    /// next checkpoint is whole.
    pub fn checkpoint(&self) -> TakeCheckpoint {
        TakeCheckpoint {
            sandbox: self.clone(),
            request: requests::TakeCheckpoint {
                sandbox: self.key(),
                label: None,
                disk_only: false,
            },
        }
    }

    /// Its checkpoints, the oldest first.
    pub async fn timeline(&self) -> Result<Vec<Checkpoint>> {
        self.call::<op::GetTimeline>().await
    }

    /// Restores it to a checkpoint or a time, and runs it. If that fails, it stays as it is.
    /// Returns an undo checkpoint of the state before the rewind, unless that state was damaged.
    /// [`Rewind::report`] also says which checkpoint was restored.
    ///
    /// It keeps its name, labels, user, directory and environment. Calls and streams from before end
    /// with [`Interrupted`](crate::ErrorKind::Interrupted), and [`attach`](Self::attach) finds the
    /// processes of the checkpoint.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let before = sandbox.checkpoint().await?;
    /// sandbox.shell("rm -rf /usr").status().await?;
    /// let undo = sandbox.rewind(&before).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such checkpoint, or none that old. `Corrupt` if it is damaged, and
    /// `Incompatible` if this host cannot restore its memory.
    pub fn rewind(&self, to: impl Into<Moment>) -> Rewind {
        Rewind {
            sandbox: self.clone(),
            request: requests::Rewind { sandbox: self.key(), to: to.into().0, discard: false },
        }
    }

    /// Makes a new sandbox that goes on from this instant, with the same files, processes, labels,
    /// timeline and idle policy.
    ///
    /// The kernel's random generator is reseeded in the fork. One inside a running program, such as
    /// Python's `random`, needs an [after-restore hook](crate::BuildTemplate::after_restore).
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// for (seed, fork) in sandbox.fork().many(8).await?.into_iter().enumerate() {
    ///     fork?.command("./search").arg(seed.to_string()).status().await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the name is taken. `QuotaExceeded`, `HostFull` or `StorageFull` if there is
    /// no room. The original goes on in each case.
    pub fn fork(&self) -> Fork {
        Fork { sandbox: self.clone(), request: requests::Fork::of(self.key()) }
    }
}

/// A [`Checkpoint`], its id, or a `SystemTime`.
///
/// A time stands for the sandbox's last checkpoint before it. One with memory is preferred if it is
/// up to five minutes older.
#[derive(Clone, Debug)]
pub struct Moment(When);

impl From<&Checkpoint> for Moment {
    fn from(checkpoint: &Checkpoint) -> Self {
        checkpoint.id().into()
    }
}

impl From<CheckpointId> for Moment {
    fn from(id: CheckpointId) -> Self {
        Self(When::Checkpoint(id))
    }
}

impl From<SystemTime> for Moment {
    fn from(time: SystemTime) -> Self {
        // Only these can be written as a date.
        Self(When::Time(time.clamp(UNIX_EPOCH, UNIX_EPOCH + Duration::from_secs(1 << 37))))
    }
}

/// The request of [`Sandbox::checkpoint`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct TakeCheckpoint {
    sandbox: Sandbox,
    request: requests::TakeCheckpoint,
}

impl TakeCheckpoint {
    /// Any text of up to 1024 bytes, to know it by.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.request.label = Some(label.into());
        self
    }

    /// Leaves memory and processes out.
    pub fn disk_only(mut self) -> Self {
        self.request.disk_only = true;
        self
    }
}

impl IntoFuture for TakeCheckpoint {
    type Output = Result<Checkpoint>;
    type IntoFuture = Pending<Checkpoint>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(
            async move { self.sandbox.runtime().call::<op::TakeCheckpoint>(self.request).await },
        )
    }
}

/// The request of [`Sandbox::rewind`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Rewind {
    sandbox: Sandbox,
    request: requests::Rewind,
}

impl Rewind {
    /// Skips the undo checkpoint. That is faster, but the rewind cannot be undone.
    pub fn discard(mut self) -> Self {
        self.request.discard = true;
        self
    }

    /// Rewinds, and reports which checkpoint was restored and whether processes were lost.
    pub async fn report(self) -> Result<Rewound> {
        self.sandbox.runtime().call::<op::RewindSandbox>(self.request).await
    }
}

impl IntoFuture for Rewind {
    type Output = Result<Option<Checkpoint>>;
    type IntoFuture = Pending<Option<Checkpoint>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Ok(self.report().await?.undo) })
    }
}

/// The request of [`Sandbox::fork`]. Await it for one fork.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Fork {
    sandbox: Sandbox,
    request: requests::Fork,
}

impl Fork {
    choice_setters!();
    access_setters!(
        "What it may reach. By default it has its original's policy, grants and secrets."
    );

    /// Names the fork, which makes it durable by default. [`many`](Self::many) adds `-1`, `-2` and so on.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.request.name = Some(name.into());
        self
    }

    /// Whether the fork outlives its handles and its runtime.
    pub fn durable(mut self, durable: bool) -> Self {
        self.request.durable = Some(durable);
        self
    }

    /// How long to wait for room in the host's [memory budget](crate::RuntimeBuilder::memory_budget),
    /// before it fails with [`HostFull`](crate::ErrorKind::HostFull). By default it does not wait.
    pub fn wait(mut self, timeout: Duration) -> Self {
        self.request.wait = Some(timeout);
        self
    }

    /// Goes on from a checkpoint or a time, and not from the present.
    pub fn from(mut self, moment: impl Into<Moment>) -> Self {
        self.request.from = Some(moment.into().0);
        self
    }

    /// Makes up to 1024 forks of the same instant, which share its memory until they write to it.
    /// Each has a result of its own.
    pub async fn many(mut self, count: usize) -> Result<Vec<Result<Sandbox>>> {
        self.request.count = Some(count);
        self.make().await
    }

    async fn make(self) -> Result<Vec<Result<Sandbox>>> {
        let make = async move {
            let runtime = self.sandbox.runtime();
            let forks = runtime.call::<op::ForkSandbox>(self.request).await?;
            Ok(forks.into_iter().map(|fork| Sandbox::new(runtime, Result::from(fork)?)).collect())
        };
        uninterrupted(make).await
    }
}

impl IntoFuture for Fork {
    type Output = Result<Sandbox>;
    type IntoFuture = Pending<Sandbox>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.make().await?.pop().ok_or_else(unexpected_reply)? })
    }
}
