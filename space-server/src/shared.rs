//! What all requests to one server have in common.

use std::sync::Arc;

use governor::DefaultKeyedRateLimiter;
use space_sandbox::{KeyId, serve::Served};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    counters::Counters,
    e2b::{PublicPorts, SeenTokens},
    sessions::Sessions,
};

#[derive(Clone)]
pub(crate) struct Shared {
    /// The runtime, with an admin's rights.
    pub(crate) served: Served,
    pub(crate) max_body: usize,
    pub(crate) rate: Arc<DefaultKeyedRateLimiter<(String, Option<KeyId>)>>,
    /// `None` unless the operator permits them.
    pub(crate) public_ports: Option<Arc<PublicPorts>>,
    pub(crate) state: Arc<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) counters: Counters,
    pub(crate) guest_tokens: SeenTokens,
    pub(crate) draining: CancellationToken,
    /// The requests that draining waits for.
    pub(crate) work: TaskTracker,
}
