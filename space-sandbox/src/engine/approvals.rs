//! The requests that wait for an answer, from the embedder's approver or from any client.

use std::{
    sync::{Arc, Mutex, Weak},
    time::SystemTime,
};

use async_trait::async_trait;
use space_core::{
    Answer, Approval, ApprovalId, Approver, Error, ErrorKind, GrantId, Result, Role, lock,
};
use tokio::sync::{oneshot, watch};

use super::{Caller, Engine, record::Record};
use crate::{
    Event, EventKind,
    api::requests::{Nothing, Reply},
};

pub(super) type Waiting = Arc<Mutex<Vec<(Approval, oneshot::Sender<Answer>)>>>;

/// What every gate asks.
#[derive(Debug)]
pub(super) struct Desk(pub(super) Weak<Engine>);

/// Takes a request off the list, however its wait ends.
struct Listed(Waiting, ApprovalId, watch::Sender<()>);

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&self.0).retain(|(approval, _)| approval.id != self.1);
        self.2.send_replace(());
    }
}

#[async_trait]
impl Approver for Desk {
    async fn decide(&self, approval: &Approval) -> Answer {
        let Some(engine) = self.0.upgrade() else { return Answer::Deny };
        let ((sender, answered), approver) = (oneshot::channel(), engine.approver.clone());
        let listed = Listed(engine.waiting.clone(), approval.id, engine.board.changed.clone());
        lock(&listed.0).push((approval.clone(), sender));
        listed.2.send_replace(());
        let (namespace, kind) =
            (approval.namespace.clone(), EventKind::Asked { approval: approval.clone() });
        let cell = engine.cell(approval.sandbox);
        let grant = cell.and_then(|cell| cell.live().record.grants.last().cloned());
        let (agent, grant) = grant.map(|it| (it.agent, it.id)).unzip();
        let _ = engine.events.send(Event {
            agent,
            time: SystemTime::now(),
            namespace,
            sandbox: approval.sandbox,
            kind,
        });
        drop(engine);
        let answer = tokio::select! {
            answer = answered => answer.unwrap_or(Answer::Deny),
            Some(answer) = futures::future::OptionFuture::from(approver.as_ref().map(|it| it.decide(approval))) => answer,
        };
        drop(listed);
        if let Some(engine) = self.0.upgrade().filter(|_| answer == Answer::Always) {
            engine.remember(approval.clone(), grant).await;
        }
        answer
    }
}

impl Engine {
    /// An approval is for the holder of `grant`, and a hand-off may have overtaken it.
    async fn remember(self: Arc<Self>, approval: Approval, grant: Option<GrantId>) {
        let Some(cell) = self.cell(approval.sandbox) else { return };
        let engine = self.clone();
        let remember = async move {
            let always = |record: &mut Record| {
                if record.grants.last().map(|it| it.id) == grant {
                    record.rights.always(&approval);
                }
            };
            if let Err(error) = engine.commit(&cell, always, |_| ()).await {
                engine.emit(&cell, EventKind::Failed { error });
            }
        };
        self.finish(remember).await
    }
}

impl Caller {
    pub(crate) async fn approvals(self, _: Nothing) -> Result<Vec<Approval>> {
        let mut all: Vec<_> = lock(&self.waiting).iter().map(|(it, _)| it.clone()).collect();
        all.retain(|it| it.namespace == self.namespace.as_str() && self.holds(it.sandbox));
        Ok(all)
    }

    pub(crate) async fn answer(self, Reply { approval: id, answer }: Reply) -> Result<()> {
        let is_meant = |it: &Approval| it.id == id && it.namespace == self.namespace.as_str();
        let mut waiting = lock(&self.waiting);
        if answer != Answer::Deny && waiting.iter().any(|(it, _)| is_meant(it) && it.needs_admin) {
            self.require(Role::Admin)
                .map_err(|error| error.during("the host's ceiling holds it"))?;
        }
        let found = waiting.extract_if(.., |(it, _)| is_meant(it)).next();
        found.and_then(|(_, sender)| sender.send(answer).ok()).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("{id} is not waiting: it was answered, given up, or ran out of time"),
            )
        })
    }
}
