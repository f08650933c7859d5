//! What waits for an `Approver` or for `Credentials` in another process.
//!
//! Such a client asks for the open questions again and again. So nothing is lost while it is being
//! redeployed: its successor finds the same ones.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex, OnceLock, Weak},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use space_core::{
    ApprovalId, Credentials, Error, ErrorKind, Name, Result, Role, Secret, SecretRequest, lock,
    random,
};
use tokio::sync::{oneshot, watch};

use super::{Caller, Engine};
use crate::api::requests::{Attend, Provide, Question};

/// The longest that a client waits for a change.
const POLL: Duration = Duration::from_secs(20);
/// For this long after a provider has asked, secrets wait for it.
const ABSENCE: Duration = Duration::from_secs(120);

type Provided = oneshot::Sender<Result<Option<Secret>>>;

#[derive(Debug, Default)]
pub(super) struct Board {
    pub(super) changed: watch::Sender<()>,
    wanted: Mutex<Vec<(ApprovalId, SecretRequest, Provided)>>,
    /// When a provider last asked. `None` is an admin's, which serves every namespace.
    providers: Mutex<HashMap<Option<Name>, Instant>>,
}

/// What the gateway fetches from: the embedder's own provider, and then any that is connected.
#[derive(Debug)]
pub(crate) struct Providers {
    pub(crate) own: Option<Arc<dyn Credentials>>,
    pub(crate) engine: OnceLock<Weak<Engine>>,
}

/// Takes a request off the board, however its wait ends.
struct Posted(Arc<Board>, ApprovalId);

impl Drop for Posted {
    fn drop(&mut self) {
        lock(&self.0.wanted).retain(|(id, ..)| *id != self.1);
        self.0.changed.send_replace(());
    }
}

#[async_trait]
impl Credentials for Providers {
    async fn fetch(&self, request: &SecretRequest) -> Result<Option<Secret>> {
        if let Some(own) = &self.own
            && let Some(secret) = own.fetch(request).await?
        {
            return Ok(Some(secret));
        }
        let is_attended = |board: &Arc<Board>| {
            let (providers, scopes) =
                (lock(&board.providers), [None, request.namespace.parse().ok()]);
            scopes.iter().filter_map(|it| providers.get(it)).any(|seen| seen.elapsed() < ABSENCE)
        };
        let board = self.engine.get().and_then(Weak::upgrade).map(|engine| engine.board.clone());
        let Some(board) = board.filter(is_attended) else { return Ok(None) };
        let ((sender, provided), posted) =
            (oneshot::channel(), Posted(board, ApprovalId::from_bytes(random())));
        lock(&posted.0.wanted).push((posted.1, request.clone(), sender));
        posted.0.changed.send_replace(());
        provided.await.unwrap_or(Ok(None))
    }
}

impl Caller {
    pub(super) fn oversees(&self, namespace: &str) -> bool {
        self.role() == Role::Admin || namespace == self.namespace.as_str()
    }

    fn open_questions(&self, request: &Attend) -> Vec<Question> {
        let (waiting, wanted) = (lock(&self.waiting), lock(&self.board.wanted));
        let approvals = waiting.iter().map(|(approval, _)| approval).filter(|approval| {
            let is_within_role = !approval.needs_admin || self.role() == Role::Admin;
            request.approvals && self.oversees(&approval.namespace) && is_within_role
        });
        let secrets = wanted.iter().filter(|it| request.secrets && self.oversees(&it.1.namespace));
        let secrets = secrets.map(|(id, it, _)| Question::Secret { id: *id, request: it.clone() });
        approvals.cloned().map(Question::Approval).chain(secrets).collect()
    }

    pub(crate) async fn attend(self, request: Attend) -> Result<Vec<Question>> {
        if request.secrets {
            let scope = (self.role() < Role::Admin).then(|| self.namespace.clone());
            lock(&self.board.providers).insert(scope, Instant::now());
        }
        let (mut changes, end) =
            (self.board.changed.subscribe(), tokio::time::Instant::now() + POLL);
        loop {
            let open = self.open_questions(&request);
            let ids: BTreeSet<_> = open.iter().map(Question::id).collect();
            if request.known.as_ref() != Some(&ids)
                || tokio::time::timeout_at(end, changes.changed()).await.is_err()
            {
                return Ok(open);
            }
        }
    }

    pub(crate) async fn provide(self, request: Provide) -> Result<()> {
        let Provide { question, value, valid_for, error } = request;
        let is_meant = |(id, it, _): &mut (_, SecretRequest, _)| {
            *id == question && self.oversees(&it.namespace)
        };
        let found = lock(&self.board.wanted).extract_if(.., is_meant).next();
        let secret = value.map(|value| value.0.valid_for(valid_for.unwrap_or_default()));
        let outcome = error.map_or(Ok(secret), Err);
        found
            .and_then(|(.., sender)| sender.send(outcome).ok())
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("{question} is not waiting")))
    }
}
