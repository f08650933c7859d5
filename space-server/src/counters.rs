//! Counts and times the requests of each route.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use axum::http::StatusCode;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use space_core::lock;

/// By namespace, so that a tenant can be shown its own. Requests with no key have an empty one.
#[derive(Default)]
pub(crate) struct Counters(pub(crate) Mutex<BTreeMap<String, BTreeMap<String, Tally>>>);

/// Of one route.
pub(crate) struct Tally {
    pub(crate) statuses: BTreeMap<u16, u64>,
    pub(crate) seconds: Histogram,
}

impl Counters {
    pub(crate) fn count(
        &self,
        namespace: String,
        route: String,
        status: StatusCode,
        time: Duration,
    ) {
        let mut all = lock(&self.0);
        let tally = all.entry(namespace).or_default().entry(route);
        let tally = tally.or_insert_with(|| Tally {
            statuses: BTreeMap::new(),
            seconds: Histogram::new(exponential_buckets(0.001, 4.0, 9)),
        });
        *tally.statuses.entry(status.as_u16()).or_default() += 1;
        tally.seconds.observe(time.as_secs_f64());
    }
}
