//! The requests that wait for an approval, or for a secret from a provider in another process.
//!
//! Such a client polls for the open questions. So nothing is lost while it is being redeployed: its
//! successor finds the same ones.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use space_api::{
    Caller,
    replies::Question,
    requests::{AnswerApproval, AwaitQuestions, ProvideSecret},
};
use space_core::{
    Answer, Approval, ApprovalId, Credentials, Error, ErrorKind, Name, Result, Role, SandboxId,
    Secret, SecretRequest, lock, random,
};
use tokio::{
    sync::{oneshot, watch},
    time::Instant,
};

/// The longest that a client waits for a change.
const POLL: Duration = Duration::from_secs(20);
/// For this long after a provider has polled, requests for secrets wait for it.
const PROVIDER_GRACE: Duration = Duration::from_secs(120);

#[derive(Debug)]
struct OpenApproval {
    approval: Approval,
    answer: oneshot::Sender<Answer>,
}

#[derive(Debug)]
struct OpenSecret {
    id: ApprovalId,
    request: SecretRequest,
    answer: oneshot::Sender<Result<Option<Secret>>>,
}

#[derive(Debug, Default)]
pub(crate) struct Questions {
    approvals: Mutex<Vec<OpenApproval>>,
    secrets: Mutex<Vec<OpenSecret>>,
    /// When a provider last polled. `None` is an admin's, which serves every namespace.
    providers: Mutex<HashMap<Option<Name>, Instant>>,
    changed: watch::Sender<()>,
}

/// A guard that removes a pending request from the list when it is dropped.
pub(crate) struct Posted {
    questions: Arc<Questions>,
    id: ApprovalId,
}

impl Drop for Posted {
    fn drop(&mut self) {
        lock(&self.questions.approvals).retain(|it| it.approval.id != self.id);
        lock(&self.questions.secrets).retain(|it| it.id != self.id);
        self.questions.changed.send_replace(());
    }
}

impl Questions {
    /// Lists a request for approval, until the guard is dropped.
    pub(crate) fn post_approval(
        self: &Arc<Self>,
        approval: Approval,
    ) -> (Posted, oneshot::Receiver<Answer>) {
        let (answer, answered) = oneshot::channel();
        let posted = Posted { questions: self.clone(), id: approval.id };
        lock(&self.approvals).push(OpenApproval { approval, answer });
        self.changed.send_replace(());
        (posted, answered)
    }

    /// Denies all that a sandbox waits for.
    pub(crate) fn deny_approvals_of(&self, sandbox: SandboxId) {
        lock(&self.approvals).retain(|it| it.approval.sandbox != sandbox);
    }

    /// The approvals that wait in a namespace, the oldest first.
    pub(crate) fn approvals(&self, namespace: &Name) -> Vec<Approval> {
        let open = lock(&self.approvals);
        let all = open.iter().map(|it| &it.approval);
        all.filter(|it| it.namespace == namespace.as_str()).cloned().collect()
    }

    pub(crate) fn answer(&self, caller: &Caller, request: AnswerApproval) -> Result<()> {
        let AnswerApproval { approval: id, answer } = request;
        let is_meant = |it: &OpenApproval| {
            it.approval.id == id && it.approval.namespace == caller.namespace.as_str()
        };
        let mut open = lock(&self.approvals);
        if answer != Answer::Deny && open.iter().any(|it| is_meant(it) && it.approval.needs_admin) {
            caller.require(Role::Admin).map_err(|it| {
                it.during("the host's policy ceiling requires an admin's approval")
            })?;
        }
        let found = open.extract_if(.., |it| is_meant(it)).next();
        found.and_then(|it| it.answer.send(answer).ok()).ok_or_else(|| {
            let message =
                format!("{id} is not waiting: it was answered, given up, or ran out of time");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    fn open_questions(&self, caller: &Caller, request: &AwaitQuestions) -> Vec<Question> {
        let mut open = Vec::new();
        if request.approvals {
            let approvals = lock(&self.approvals);
            let answerable = approvals.iter().map(|it| &it.approval).filter(|it| {
                caller.oversees(&it.namespace) && (!it.needs_admin || caller.role() == Role::Admin)
            });
            open.extend(answerable.cloned().map(Question::Approval));
        }
        if request.secrets {
            let secrets = lock(&self.secrets);
            let own = secrets.iter().filter(|it| caller.oversees(&it.request.namespace));
            open.extend(own.map(|it| Question::Secret { id: it.id, request: it.request.clone() }));
        }
        open
    }

    /// Waits until the open questions differ from those that the client knows.
    pub(crate) async fn poll(&self, caller: &Caller, request: AwaitQuestions) -> Vec<Question> {
        if request.secrets {
            let scope = (caller.role() < Role::Admin).then(|| caller.namespace.clone());
            lock(&self.providers).insert(scope, Instant::now());
        }
        let mut changes = self.changed.subscribe();
        let end = Instant::now() + POLL;
        loop {
            let open = self.open_questions(caller, &request);
            let ids: BTreeSet<_> = open.iter().map(Question::id).collect();
            if request.known.as_ref() != Some(&ids)
                || tokio::time::timeout_at(end, changes.changed()).await.is_err()
            {
                return open;
            }
        }
    }

    pub(crate) fn provide(&self, caller: &Caller, request: ProvideSecret) -> Result<()> {
        let ProvideSecret { question, value, valid_for, error } = request;
        let is_meant =
            |it: &mut OpenSecret| it.id == question && caller.oversees(&it.request.namespace);
        let found = lock(&self.secrets).extract_if(.., is_meant).next();
        let secret = value.map(|value| value.0.valid_for(valid_for.unwrap_or_default()));
        found
            .and_then(|it| it.answer.send(error.map_or(Ok(secret), Err)).ok())
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("{question} is not waiting")))
    }

    fn has_provider(&self, namespace: &str) -> bool {
        let providers = lock(&self.providers);
        let scopes = [None, namespace.parse().ok()];
        scopes.iter().filter_map(|it| providers.get(it)).any(|seen| seen.elapsed() < PROVIDER_GRACE)
    }
}

/// What the gateway fetches secrets from: the embedder's own provider, and then any that is connected.
#[derive(Debug)]
pub(crate) struct Providers {
    pub(crate) own: Option<Arc<dyn Credentials>>,
    pub(crate) questions: Arc<Questions>,
}

#[async_trait]
impl Credentials for Providers {
    async fn fetch(&self, request: &SecretRequest) -> Result<Option<Secret>> {
        if let Some(own) = &self.own
            && let Some(secret) = own.fetch(request).await?
        {
            return Ok(Some(secret));
        } else if !self.questions.has_provider(&request.namespace) {
            return Ok(None);
        }
        let (answer, answered) = oneshot::channel();
        let id = ApprovalId::from_bytes(random());
        let _posted = Posted { questions: self.questions.clone(), id };
        lock(&self.questions.secrets).push(OpenSecret { id, request: request.clone(), answer });
        self.questions.changed.send_replace(());
        answered.await.unwrap_or(Ok(None))
    }
}
