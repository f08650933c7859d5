//! The default way to size the pools.

use std::time::Duration;

use space_core::{Pool, Stock, Survey};

/// How long a burst of claims keeps a pool large.
const DEMAND_WINDOW: Duration = Duration::from_secs(300);

/// The default [`Pool`]: each gets the members that would have met every claim of the last five
/// minutes, given how fast it refills.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ByDemand;

impl Pool for ByDemand {
    fn plan(&self, survey: &Survey) -> Vec<u32> {
        let wanted: Vec<_> = survey.stocks.iter().map(|it| needed(it).max(it.size)).collect();
        survey.fit(&wanted)
    }
}

/// The most members that were claimed and not yet replaced.
fn needed(stock: &Stock) -> u32 {
    let refill = stock.refill.max(Duration::from_millis(1));
    let mut owed = Duration::ZERO;
    let mut peak = Duration::ZERO;
    let mut last = DEMAND_WINDOW;
    for ago in stock.claims.iter().copied().filter(|ago| *ago < DEMAND_WINDOW) {
        owed = owed.saturating_sub(last.saturating_sub(ago)).saturating_add(refill);
        peak = peak.max(owed);
        last = ago;
    }
    peak.as_nanos().div_ceil(refill.as_nanos()).try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use space_core::{Resources, Size};

    use super::*;

    fn plan(seconds_ago: &[u64]) -> u32 {
        let mut stock = Stock::new(Resources::default(), 1, 6);
        stock.refill = Duration::from_secs(2);
        stock.claims = seconds_ago.iter().copied().map(Duration::from_secs).collect();
        ByDemand.plan(&Survey::new(vec![stock], Size::gib(64)))[0]
    }

    #[test]
    fn a_pool_grows_for_what_refilling_cannot_keep_up_with() {
        assert_eq!(plan(&[]), 1);
        assert_eq!(plan(&[20, 18, 16, 14, 12]), 1);
        assert_eq!(plan(&[20, 19, 18, 17, 16]), 3);
        assert_eq!(plan(&[200, 200, 200, 200, 5]), 4);
        assert_eq!(plan(&[5; 100]), 6);
        assert_eq!(plan(&[400; 100]), 1);
    }
}
