//! What all requests to one server have in common.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use governor::DefaultKeyedRateLimiter;
use space_sandbox::{KeyId, SandboxId, serve::Served};
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{counters::Counters, sessions::Sessions};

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

/// The sandboxes that were made with E2B's `allow_public_traffic`.
#[derive(Default)]
pub(crate) struct PublicPorts {
    /// The namespace of each, which a request does not name.
    pub(crate) namespaces: Mutex<HashMap<SandboxId, String>>,
    pub(crate) last_search: tokio::sync::Mutex<Option<Instant>>,
}

/// By token, the sandbox and the time of last use.
type Tokens = HashMap<String, (String, Instant)>;

/// The tokens with which E2B's SDKs may have signed a URL, by namespace.
#[derive(Default)]
pub(crate) struct SeenTokens(pub(crate) Mutex<HashMap<String, Tokens>>);
