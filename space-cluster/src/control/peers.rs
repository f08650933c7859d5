//! A control plane's calls to nodes.

use std::{collections::HashMap, sync::Mutex, time::Instant};

use serde_json::Value;
use space_api::{Caller, Operation, Route, http::HttpClient};
use space_core::{Error, ErrorKind, Result, lock};
use space_store::fleet::NodeRow;
use tokio_util::sync::CancellationToken;

use crate::{identity, shared::Shared};

#[derive(Debug)]
pub(super) struct Peers {
    http: HttpClient,
    /// By the URL of a node: when it was last called, and what ends its calls once it is lost.
    calls: Mutex<HashMap<String, (Instant, CancellationToken)>>,
}

impl Peers {
    pub(super) fn new(shared: &Shared) -> Result<Self> {
        let authority = identity::authority(shared)?.pem();
        Ok(Self {
            http: HttpClient::to_nodes(&authority, identity::password(shared))?,
            calls: Mutex::default(),
        })
    }

    pub(super) fn at(&self, caller: &Caller, url: &str) -> Peer {
        let mut calls = lock(&self.calls);
        let (called, lost) =
            calls.entry(url.into()).or_insert_with(|| (Instant::now(), Default::default()));
        *called = Instant::now();
        let http = self.http.at(url, caller.key_role, caller.progress.clone());
        Peer { http, lost: lost.clone(), caller: caller.clone() }
    }

    /// Cancels calls to nodes that are not in `nodes`, unless they were called after the time `listed`.
    pub(super) fn drop_all_but(&self, nodes: &[NodeRow], listed: Instant) {
        let is_gone = |url: &String, (called, _): &mut (Instant, _)| {
            *called < listed && nodes.iter().all(|node| node.url.as_ref() != Some(url))
        };
        lock(&self.calls).extract_if(is_gone).for_each(|(_, (_, lost))| lost.cancel());
    }
}

/// One node, for one caller.
pub(super) struct Peer {
    pub(super) http: HttpClient,
    pub(super) lost: CancellationToken,
    caller: Caller,
}

impl Peer {
    /// Runs `work` unless the node is declared lost, as one that is frozen would never answer.
    pub(super) async fn unless_lost<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let lost = || Error::new(ErrorKind::Unavailable, "the node was lost before it answered");
        self.lost.run_until_cancelled(work).await.ok_or_else(lost)?
    }

    /// Passes an operation on, in the caller's session.
    pub(super) async fn send(&self, route: &Route, fields: Value) -> Result<Value> {
        let principal = self.caller.principal();
        let session = self.caller.session.map(|id| id.to_string());
        let output = self.caller.output.clone();
        self.unless_lost(self.http.perform_route(route, Some(&principal), session, fields, output))
            .await
    }

    /// Makes a call that belongs to no session.
    pub(super) async fn call<O: Operation>(&self, request: O::Request) -> Result<O::Reply> {
        self.unless_lost(self.http.perform::<O>(
            Some(&self.caller.principal()),
            None,
            request,
            None,
        ))
        .await
    }
}
