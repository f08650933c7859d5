//! Warm pools.

use space_api::{
    Pending, op,
    requests::{self, Nothing, OnTemplate},
};
use space_core::Result;

use crate::{PoolInfo, Runtime, Source, setters::size_setters};

/// The warm pools of a namespace.
///
/// A pool keeps VMs of one template and size restored, warmed and paused.
/// [`create`](crate::Sandboxes::create) takes one if there is one, and otherwise restores as usual.
/// Either way the sandbox is the same: of the template's latest build, and never used before.
#[derive(Clone, Debug)]
pub struct Pools(pub(crate) Runtime);

impl Runtime {
    /// The warm pools of the namespace.
    pub fn pools(&self) -> Pools {
        Pools(self.clone())
    }
}

impl Pools {
    /// Keeps `size` members of a template ready, in place of its pool of such VMs. A `size`
    /// of 0 with no [`max`](SetPool::max) removes that pool.
    ///
    /// The home keeps its pools, and the next runtime fills them again.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// runtime.pools().set("pandas", 4).max(16).warm("python3 -c 'import pandas'").await?;
    /// let sandbox = runtime.sandboxes().create("pandas").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such template, and `InvalidInput` if `size` members are over the
    /// pools' budget. `CommandFailed` if the [`warm`](SetPool::warm) line fails.
    pub fn set(&self, template: impl Into<Source>, size: u32) -> SetPool {
        let name = template.into().0;
        let request =
            requests::SetPool { name, size, max: None, warm: None, sizes: Default::default() };
        SetPool { runtime: self.0.clone(), request }
    }

    /// Every pool, in order of template.
    pub async fn list(&self) -> Result<Vec<PoolInfo>> {
        self.0.call::<op::ListPools>(Nothing {}).await
    }

    /// Removes the pools of a template, if it has any, and ends their members.
    pub async fn remove(&self, template: &str) -> Result<()> {
        self.0.call::<op::RemovePools>(OnTemplate { name: template.parse()? }).await
    }
}

/// The request of [`Pools::set`]. Await it: it returns once the pool is as full as the budgets allow.
///
/// Sizes default to the template's.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct SetPool {
    runtime: Runtime,
    request: requests::SetPool,
}

impl SetPool {
    size_setters!();

    /// Lets the pool grow with demand, up to this many members. The limit is 1024.
    pub fn max(mut self, max: u32) -> Self {
        self.request.max = Some(max);
        self
    }

    /// A shell line that each member runs before it is paused, such as `python3 -c 'import pandas'`,
    /// so that the same work is quick later. It can reach nothing, and must succeed.
    pub fn warm(mut self, line: impl Into<String>) -> Self {
        self.request.warm = Some(line.into());
        self
    }
}

impl IntoFuture for SetPool {
    type Output = Result<PoolInfo>;
    type IntoFuture = Pending<PoolInfo>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.runtime.call::<op::SetPool>(self.request).await })
    }
}
