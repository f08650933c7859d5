//! The operations that need only stored state. A process that runs no VM can answer them too.

use std::sync::Arc;

use space_api::{Caller, MetadataRequest, Pending, Reply, Scope, answer, requests::Audit};
use space_core::{Error, ErrorKind, NoteStore, Result, SandboxId, StateStore, audit::Decision};

use crate::{
    access::{Access, Agents, Keys, Quotas, RecordIndex, SandboxDirectory},
    checkpoints::{CheckpointDirectory, CheckpointIndex},
    documents::{ChangeFeed, Documents},
    network::{AuditLog, template_log},
    notes::Notes,
    tasks::Tasks,
    templates::Library,
};

const AUDIT_ENTRIES: usize = 1000;

/// The parts that need nothing but a state store. All others build on them.
#[derive(Clone, Debug)]
pub struct Foundation {
    /// The work that is under way.
    pub tasks: Arc<Tasks>,
    /// The stored documents.
    pub documents: Arc<Documents>,
    /// The agents, and the grants that are revoked.
    pub access: Arc<Access>,
    /// The quota of each namespace.
    pub quotas: Arc<Quotas>,
}

impl Foundation {
    /// Nothing is read until [`Documents::load`] is called.
    pub fn new(state: Arc<dyn StateStore>, feed: Arc<dyn ChangeFeed>) -> Self {
        let documents = Documents::new(state, feed);
        let quotas = Quotas::new(&documents);
        Self { tasks: Arc::default(), access: Access::new(&documents), quotas, documents }
    }
}

/// Where [`Metadata`] finds what is not a document.
#[derive(Debug)]
pub struct Sources {
    /// The records of sandboxes.
    pub records: Arc<dyn RecordIndex>,
    /// The checkpoints.
    pub checkpoints: Arc<dyn CheckpointIndex>,
    /// The audit logs.
    pub audit: Arc<dyn AuditLog>,
    /// The notes.
    pub notes: Arc<dyn NoteStore>,
}

/// Answers each [`MetadataRequest`].
#[derive(Debug)]
pub struct Metadata {
    /// The API keys.
    pub keys: Arc<Keys>,
    /// The templates.
    pub library: Arc<Library>,
    /// The sandboxes, as each caller may see them.
    pub sandboxes: Arc<SandboxDirectory>,
    pub(crate) checkpoints: Arc<CheckpointDirectory>,
    pub(crate) notes: Arc<Notes>,
    agents: Agents,
    quotas: Arc<Quotas>,
    audit: Arc<dyn AuditLog>,
    tasks: Arc<Tasks>,
}

impl Metadata {
    /// If `only_key` is set, it is the only key accepted (as an admin key), and tokens are refused.
    pub fn new(
        foundation: &Foundation,
        sources: Sources,
        only_key: Option<&str>,
    ) -> Result<Arc<Self>> {
        let Foundation { tasks, documents, access, quotas } = foundation.clone();
        let sandboxes =
            Arc::new(SandboxDirectory { index: sources.records, access: access.clone() });
        let keys = Keys::new(&documents, access.clone(), sandboxes.clone(), only_key)?;
        Ok(Arc::new(Self {
            library: Library::new(&documents, tasks.clone()),
            checkpoints: Arc::new(CheckpointDirectory {
                index: sources.checkpoints,
                sandboxes: sandboxes.clone(),
            }),
            notes: Arc::new(Notes { store: sources.notes, access: access.clone() }),
            agents: Agents { access, documents, keys: keys.clone(), sandboxes: sandboxes.clone() },
            keys,
            sandboxes,
            quotas,
            audit: sources.audit,
            tasks,
        }))
    }

    /// Performs an operation, whose role has been checked.
    pub fn perform(self: Arc<Self>, caller: Caller, request: MetadataRequest) -> Pending<Reply> {
        let tasks = self.tasks.clone();
        let completion = request.route().completion;
        let namespace = caller.namespace.clone();
        let reply = answer! {
            match request as MetadataRequest {
                GetQuota(_) => Ok(self.quotas.of(&namespace)),
                SetQuota(quota) => self.quotas.set(&namespace, quota).await,

                ListKeys(_) => Ok(self.keys.list(&caller)),
                CreateKey(it) => self.keys.create(&caller, it).await,
                RevokeKey(it) => self.keys.revoke(&caller, it.key).await,
                CreateToken(it) => self.keys.sign(&caller, &it.sandbox, Scope::Port(it.port), Some(it.lifetime)).await,

                ListAgents(_) => Ok(self.agents.list(&caller)),
                SetAgent(it) => self.agents.set(&namespace, it).await,
                RemoveAgent(it) => self.agents.remove(&caller, &it.agent).await,
                RevokeGrant(it) => self.agents.revoke_grant(&caller, it.grant).await,

                ListTemplates(_) => self.library.list(&namespace),
                GetTemplate(it) => Ok(self.library.get(&namespace, &it.name)?.describe()),

                ListSandboxes(_) => self.sandboxes.index.list(&caller).await,
                GetTimeline(it) => self.checkpoints.timeline(&caller, &it.sandbox).await,
                ListCheckpoints(_) => self.checkpoints.list(&caller).await,
                GetCheckpoint(it) => self.checkpoints.get(&caller, it.checkpoint).await,
                RemoveCheckpoint(it) => self.checkpoints.remove(&caller, it.checkpoint).await,

                ListNotebooks(_) => self.notes.for_caller(&caller)?.notebooks().await,
                GetNote(it) => self.notes.for_caller(&caller)?.get(it).await,
                WriteNote(it) => self.notes.for_caller(&caller)?.put(it).await,
                RemoveNote(it) => self.notes.for_caller(&caller)?.remove(it).await,
                ListNoteVersions(it) => self.notes.for_caller(&caller)?.versions(it).await,
                SearchNotes(it) => self.notes.for_caller(&caller)?.search(it).await,
            }
        };
        tasks.run(completion, reply)
    }

    /// Makes a token that lasts as long as the caller's key.
    pub async fn token(&self, caller: &Caller, sandbox: SandboxId, scope: Scope) -> Result<String> {
        let keys = self.keys.clone();
        let caller = caller.clone();
        let sandbox = sandbox.to_string().parse()?;
        self.tasks.finish(async move { keys.sign(&caller, &sandbox, scope, None).await }).await
    }

    /// The log of a sandbox or of a template's builds. An operator can read that of a removed sandbox.
    pub async fn read_audit(&self, caller: &Caller, request: Audit) -> Result<Vec<Decision>> {
        let Audit { subject, last } = request;
        let sandbox = match self.sandboxes.find(caller, &subject).await {
            Err(error) if error.kind() == ErrorKind::NotFound && caller.agent.is_none() => None,
            record => Some(record?.id),
        };
        let id = sandbox.or(subject.as_str().parse().ok());
        let log = id.map_or_else(|| template_log(&subject), |id| id.to_string());
        let entries =
            self.audit.read(&caller.namespace, &log, last.unwrap_or(AUDIT_ENTRIES)).await?;
        let exists = sandbox.is_some() || self.library.contains(&caller.namespace, &subject);
        entries.or(exists.then(Vec::new)).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("there is no sandbox, template or audit log {subject}"),
            )
            .with_remedy("name a sandbox that was removed by its id")
        })
    }
}
