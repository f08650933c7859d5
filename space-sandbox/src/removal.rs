//! The end of a sandbox, and what became of the work in its checkout.

use space_api::{Pending, op, requests};
use space_core::{ErrorKind, Result};

use crate::{Removed, Sandbox};

impl Sandbox {
    /// Ends it, whatever state it is in, and removes its files and its automatic checkpoints. Its
    /// forks stay, and so do the checkpoints that were asked for.
    ///
    /// The work in its checkout is saved to its workspace first. If that fails, so does this, and the
    /// sandbox stays. [`removal`](Self::removal) has other choices, and says where the work is.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// sandbox.remove().await?;
    /// assert_eq!(sandbox.state().await?, space_sandbox::State::Removed);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Conflict` if its work cannot be saved.
    pub async fn remove(&self) -> Result<()> {
        self.removal().await.map(drop)
    }

    /// [Removes](Self::remove) it, and says what it had that was never applied or submitted.
    pub fn removal(&self) -> Removal {
        let request = requests::Remove { sandbox: self.key(), force: false, keep_disk: false };
        Removal { sandbox: self.clone(), request }
    }
}

/// The request of [`Sandbox::removal`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Removal {
    sandbox: Sandbox,
    request: requests::Remove,
}

impl Removal {
    /// Removes it even if its work cannot be saved. That work is then lost.
    pub fn force(mut self) -> Self {
        self.request.force = true;
        self
    }

    /// If its work cannot be saved, keeps its disk as a checkpoint, as an automatic removal does.
    pub fn keep_disk(mut self) -> Self {
        self.request.keep_disk = true;
        self
    }
}

impl IntoFuture for Removal {
    type Output = Result<Removed>;
    type IntoFuture = Pending<Removed>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            match self.sandbox.runtime().call::<op::RemoveSandbox>(self.request).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(Removed::default()),
                removed => removed,
            }
        })
    }
}
