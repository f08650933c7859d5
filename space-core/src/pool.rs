use std::{fmt, time::Duration};

use crate::{Resources, Size};

/// Decides how many VMs wait in each warm pool.
///
/// The runtime makes the members, hands each out once, and drops those of a template that has
/// changed. It keeps every count within its bounds and all within the budget, whatever is planned.
pub trait Pool: fmt::Debug + Send + Sync {
    /// How many members each of `survey.stocks` is to have, in their order.
    ///
    /// This is asked after claims, and otherwise every few seconds. It must not block.
    fn plan(&self, survey: &Survey) -> Vec<u32>;
}

/// The request of [`Pool::plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// The pools of every namespace.
    pub stocks: Vec<Stock>,
    /// The most that the memory sizes of all members may add up to.
    pub budget: Size,
}

impl Survey {
    /// These stocks, under this budget.
    pub fn new(stocks: Vec<Stock>, budget: Size) -> Self {
        Self { stocks, budget }
    }

    /// As much of `wanted` as bounds and budget allow. The stocks get one member each in turn, first
    /// up to their lower bounds and then beyond.
    pub fn fit(&self, wanted: &[u32]) -> Vec<u32> {
        let mut counts = vec![0; self.stocks.len()];
        let mut left = self.budget.as_bytes();
        for beyond in [false, true] {
            let mut has_grown = true;
            while std::mem::take(&mut has_grown) {
                for ((stock, wanted), count) in self.stocks.iter().zip(wanted).zip(&mut counts) {
                    let bound = if beyond { stock.max } else { stock.size };
                    let cost = stock.resources.memory().as_bytes();
                    if *count < bound.min(*wanted) && cost <= left {
                        (*count, left, has_grown) = (*count + 1, left - cost, true);
                    }
                }
            }
        }
        counts
    }
}

/// One pool: the members of one template at one size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stock {
    /// Whose it is.
    pub namespace: String,
    /// The name of its template.
    pub template: String,
    /// The size of each member.
    pub resources: Resources,
    /// The fewest members that it should have.
    pub size: u32,
    /// The most that it may have.
    pub max: u32,
    /// How long its last member took to make.
    pub refill: Duration,
    /// How long ago each of its last 1024 claims was, misses included, the oldest first.
    pub claims: Vec<Duration>,
}

impl Stock {
    /// A pool with these bounds, that nobody has claimed from. Set the other fields as they apply.
    pub fn new(resources: Resources, size: u32, max: u32) -> Self {
        let (namespace, template, refill, claims) = Default::default();
        Self { namespace, template, resources, size, max, refill, claims }
    }
}
