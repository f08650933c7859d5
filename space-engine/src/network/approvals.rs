//! Gets a held request approved or denied, by the embedder's approver or by any client.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use futures::future::OptionFuture;
use space_api::{Caller, types::event};
use space_core::{Answer, Approval, Approver, GrantId};

use super::Gates;
use crate::record::Record;

/// The approver of every gate. It holds `Gates` weakly, so a pending request keeps nothing alive.
#[derive(Debug)]
pub(super) struct ApprovalRouter(pub(super) Weak<Gates>);

#[async_trait]
impl Approver for ApprovalRouter {
    async fn decide(&self, approval: &Approval) -> Answer {
        let Some(gates) = self.0.upgrade() else { return Answer::Deny };
        let (posted, answered) = gates.questions.post_approval(approval.clone());
        let entry = gates.sandboxes.get(approval.sandbox);
        let grant = entry.and_then(|entry| entry.state().record.grants.last().cloned());
        let (agent, grant) = grant.map(|it| (it.agent, it.id)).unzip();
        let asked = event::asked(approval.clone());
        gates.sandboxes.events.send(&approval.namespace, approval.sandbox, agent, asked);
        let approver = gates.approver.clone();
        drop(gates);

        let own_answer = OptionFuture::from(approver.as_ref().map(|it| it.decide(approval)));
        let answer = tokio::select! {
            answer = answered => answer.unwrap_or(Answer::Deny),
            Some(answer) = own_answer => answer,
        };
        drop(posted);
        if let Some(gates) = self.0.upgrade().filter(|_| answer == Answer::Always) {
            gates.tasks.finish(gates.clone().remember(approval.clone(), grant)).await;
        }
        answer
    }
}

impl Gates {
    /// Persists an "always" approval, unless the sandbox has been handed off since `grant`.
    async fn remember(self: Arc<Self>, approval: Approval, grant: Option<GrantId>) {
        let Some(entry) = self.sandboxes.get(approval.sandbox) else { return };
        let always = |record: &mut Record| {
            if record.grants.last().map(|it| it.id) == grant {
                record.rights.always(&approval);
            }
        };
        if let Err(error) = self.sandboxes.commit(&entry, always).await {
            self.sandboxes.emit_failure(&entry, error);
        }
    }

    /// The requests that wait, of the sandboxes that the caller holds.
    pub(crate) fn approvals(&self, caller: &Caller) -> Vec<Approval> {
        let is_held = |approval: &Approval| {
            let entry = self.sandboxes.get(approval.sandbox);
            entry.is_some_and(|entry| self.sandboxes.check_holder(caller, &entry).is_ok())
        };
        let mut all = self.questions.approvals(&caller.namespace);
        all.retain(|approval| caller.agent.is_none() || is_held(approval));
        all
    }
}
