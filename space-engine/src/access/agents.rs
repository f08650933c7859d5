//! Sets and removes agents, and revokes their grants.

use std::{collections::BTreeMap, sync::Arc};

use space_api::{Caller, requests::SetAgent};
use space_core::{Document, Error, ErrorKind, GrantId, Name, Permissions, Result, lock};

use super::{AGENT, Access, Keys, REVOKED, Revocation, SandboxDirectory, StoredAgent, by};
use crate::{
    documents::Documents,
    record::{Mention, Record},
    stored,
};

#[derive(Debug)]
pub(crate) struct Agents {
    pub(crate) access: Arc<Access>,
    pub(crate) documents: Arc<Documents>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) sandboxes: Arc<SandboxDirectory>,
}

impl Agents {
    /// An agent sees only its own ceiling.
    pub(crate) fn list(&self, caller: &Caller) -> BTreeMap<String, Permissions> {
        let is_seen = |(namespace, name): &(Name, String)| {
            *namespace == caller.namespace && caller.agent.iter().all(|own| own.as_str() == name)
        };
        let roster = lock(&self.access.roster);
        let seen = roster.agents.iter().filter(|(key, _)| is_seen(key));
        seen.map(|((_, name), (_, ceiling))| (name.clone(), (**ceiling).clone())).collect()
    }

    /// The generation of an agent's document, or 0 if there is none.
    fn generation(&self, namespace: &Name, agent: &Name) -> u64 {
        let key = (namespace.clone(), agent.to_string());
        lock(&self.access.roster).agents.get(&key).map_or(0, |(generation, _)| *generation)
    }

    pub(crate) async fn set(&self, namespace: &Name, request: SetAgent) -> Result<()> {
        let SetAgent { agent, ceiling } = request;
        ceiling.check().map_err(|error| error.during("the ceiling"))?;
        let _changing = self.access.changing_agents.lock().await;
        let generation = self.generation(namespace, &agent) + 1;
        let body = stored::encode(&StoredAgent { ceiling: ceiling.into() })?;
        let document = Document::new(AGENT, format!("{namespace}/{agent}"), generation, body);
        self.documents.store(document).await
    }

    /// Its keys and grants are revoked, so that a later agent of the same name gets nothing from them.
    pub(crate) async fn remove(&self, caller: &Caller, agent: &Name) -> Result<()> {
        let namespace = &caller.namespace;
        let _changing = self.access.changing_agents.lock().await;
        self.access.ceiling(namespace, agent.as_str())?;
        self.keys.revoke_all_of(namespace, agent.as_str()).await?;
        let mention = Mention::Agent(agent.as_str());
        let records = self.sandboxes.index.mentioning(namespace, mention).await?;
        let grants = records.iter().flat_map(|record| &record.grants);
        for grant in Vec::from_iter(grants.filter(|it| it.agent == agent.as_str())) {
            self.store_revocation(caller, grant.id).await?;
        }
        let generation = self.generation(namespace, agent);
        let document = Document::new(AGENT, format!("{namespace}/{agent}"), generation, "");
        self.documents.store(document).await
    }

    /// An agent can revoke its own grants, and those that came after them.
    pub(crate) async fn revoke_grant(&self, caller: &Caller, id: GrantId) -> Result<()> {
        let comes_from = |agent: &Name, record: &Record| {
            let mut since = record.grants.iter().skip_while(|it| it.agent != agent.as_str());
            since.any(|grant| grant.id == id)
        };
        let holders =
            self.sandboxes.index.mentioning(&caller.namespace, Mention::Grant(id)).await?;
        if !holders.iter().any(|record| caller.agent.iter().all(|it| comes_from(it, record))) {
            let message = format!("no sandbox has a grant {id} that can be revoked {}", by(caller));
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        self.store_revocation(caller, id).await
    }

    /// Applies the revocation in memory first, so that it holds even if the write fails.
    async fn store_revocation(&self, caller: &Caller, id: GrantId) -> Result<()> {
        let document =
            Document::new(REVOKED, id, 1, stored::encode(&Revocation { by: by(caller) })?);
        self.documents.apply(&document)?;
        match self.documents.store(document).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            written => written,
        }
    }
}
