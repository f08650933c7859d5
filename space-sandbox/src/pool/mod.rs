//! Warm pools: their handles, and how they are sized by default.

mod demand;

pub use demand::ByDemand;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Error, Resources, Result};

use crate::{
    Pending, Runtime, Source,
    api::{
        op,
        requests::{self, Nothing, OnTemplate},
    },
    settings::size_setters,
};

/// The warm pools of a namespace.
///
/// A pool keeps VMs of one template and size restored, warmed and paused.
/// [`create`](crate::Sandboxes::create) takes one if there is one, and otherwise restores as usual.
/// Either way the sandbox is the same: of the template's latest build, and never used before.
#[derive(Clone, Debug)]
pub struct Pools(pub(crate) Runtime);

impl Pools {
    /// Keeps `size` members of a template ready, in place of its pool of such VMs. A `size`
    /// of 0 with no [`max`](SetPool::max) removes that pool.
    ///
    /// The home keeps its pools, and the next runtime fills them again.
    pub fn set(&self, template: impl Into<Source>, size: u32) -> SetPool {
        let (name, sizes) = (template.into().0, Default::default());
        let request = requests::SetPool { name, size, max: None, warm: None, sizes };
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

/// A pool at one instant.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PoolInfo {
    /// The name of its template.
    pub template: String,
    /// The size of each member.
    pub resources: Resources,
    /// The fewest members that it keeps, if the budgets allow.
    pub size: u32,
    /// The most that it grows to.
    pub max: u32,
    /// The shell line that warms each member.
    pub warm: Option<String>,
    /// How many it is being filled to now.
    pub target: u32,
    /// How many can be claimed now.
    pub ready: u32,
    /// How many creations got a member, since this runtime opened.
    pub hits: u64,
    /// How many found none.
    pub misses: u64,
    /// Why its last member could not be made. It tries again every ten seconds.
    pub failure: Option<Error>,
}
