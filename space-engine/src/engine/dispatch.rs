//! Gives each operation to the part that performs it.

use std::{future::ready, path::Path, sync::Arc};

use async_trait::async_trait;
use futures::FutureExt;
use space_api::{
    Caller, HostRequest, MetadataRequest, Pending, Relay, Reply, RuntimeRequest, SandboxCount,
    Scope, Service, answer,
    guest::{Guest, relay},
    replies::About,
    requests::{Build, OnLoan},
    types::{Events, Template},
};
use space_core::{IsolationLevel, Name, Result, SandboxId, random};
use tokio_util::sync::CancellationToken;

use super::Engine;
use crate::{lifecycle::RunningSandbox, record::Desired};

impl Engine {
    async fn build_template(&self, caller: &Caller, request: Build) -> Result<Template> {
        let built = self.templates.build(caller, request).await;
        self.cache.trim_if_changed().await;
        built
    }

    fn dispatch(self: Arc<Self>, caller: Caller, request: HostRequest) -> Pending<Reply> {
        let namespace = caller.namespace.clone();
        answer! {
            match request as HostRequest {
                BuildTemplate(it) => self.build_template(&caller, it).await,
                RemoveTemplate(it) => self.pools.remove_template(&namespace, &it.name).await,
                PruneCache(_) => self.cache.prune().await,

                ListPools(_) => Ok(self.pools.list(&namespace).await),
                SetPool(it) => self.pools.set(&caller, it).await,
                RemovePools(it) => self.pools.remove(&namespace, &it.name).await,

                CreateSandbox(it) => self.creator.create(&caller, it).await,
                GetSandbox(it) => Ok(self.sandboxes.describe(&*self.sandboxes.find(&caller, &it.sandbox)?)),
                UpdateSandbox(it) => self.lifecycle.update(&caller, it).await,
                RemoveSandbox(it) => self.lifecycle.remove_for(&caller, it).await,
                TakeNotices(it) => self.lifecycle.take_notices(&caller, &it.sandbox).await,
                AcquireHandle(it) => Ok(self.sandboxes.acquire(&caller, &*self.sandboxes.find(&caller, &it.sandbox)?)),
                ReleaseHandle(it) => self.sessions.release_handle(&caller, &it.sandbox).await,
                WakeSandbox(it) => Ok(self.lifecycle.wake(&caller, &it.sandbox).await?.awake()),
                ResumeSandbox(it) => self.lifecycle.set_state(&caller, &it.sandbox, Desired::Running).await,
                PauseSandbox(it) => self.lifecycle.set_state(&caller, &it.sandbox, Desired::Paused).await,
                SuspendSandbox(it) => self.lifecycle.set_state(&caller, &it.sandbox, Desired::Suspended).await,
                StopSandbox(it) => self.lifecycle.set_state(&caller, &it.sandbox, Desired::Stopped).await,
                GetUsage(it) => self.lifecycle.usage(&caller, &it.sandbox).await,

                TakeCheckpoint(it) => self.history.checkpoint(&caller, it).await,
                RewindSandbox(it) => self.history.rewind(&caller, it).await,
                ForkSandbox(it) => self.creator.fork(&caller, it, None).await,
                BrowseCheckpoint(it) => self.creator.browse(&caller, it.checkpoint).await,
                HandOffSandbox(it) => self.handoffs.hand_off(&caller, it).await,
                ExportSandbox(it) => self.transfers.export(&caller, it).await,
                PushSandbox(it) => self.transfers.push(&caller, it).await,

                GetPolicy(it) => self.gates.policy(&caller, &it.sandbox),
                SetPolicy(it) => self.gates.set_policy(&caller, it).await,
                BindSecret(it) => self.gates.bind_secret(&caller, it).await,
                GrantSecret(it) => self.gates.grant_secret(&caller, it).await,
                RevokeSecret(it) => self.gates.revoke_secret(&caller, it).await,
                LendSecret(it) => self.gates.lend_secret(&caller, &it),
                EndLoan(it) => { self.gates.end_loan(&namespace, &it); Ok(()) },
                ListApprovals(_) => Ok(self.gates.approvals(&caller)),
                AnswerApproval(it) => self.gates.questions.answer(&caller, it),
                AwaitQuestions(it) => Ok(self.gates.questions.poll(&caller, it).await),
                ProvideSecret(it) => self.gates.questions.provide(&caller, it),
                ReadAudit(it) => self.metadata.read_audit(&caller, it).await,

                ListWorkspaces(_) => self.workspaces.list(&caller).await,
                GetWorkspace(it) => self.workspaces.get(&caller, &it.workspace).await,
                CreateWorkspace(it) => self.workspaces.create(&caller, it).await,
                RemoveWorkspace(it) => self.workspaces.remove(&namespace, &it.workspace).await,
                GetSavedWork(it) => self.workspaces.saved_work(&namespace, it).await,
                PullWorkspace(it) => self.workspaces.pull(&namespace, it).await,
                PushWorkspace(it) => self.workspaces.push(&namespace, it).await,

                SubmitWork(it) => self.work.submit(&caller, it).await,
                SyncWork(it) => self.work.sync(&caller, &it.sandbox).await,
                SaveWork(it) => self.work.save(&caller, &it.sandbox).await,
                DiffWork(it) => self.work.diff(&caller, &it.sandbox).await,
                ApplyWork(it) => self.work.apply(&caller, &it.sandbox).await,
                KeepWork(it) => self.work.keep(&caller, it).await,
            }
        }
    }
}

#[async_trait]
impl Service for Engine {
    fn perform_runtime(self: Arc<Self>, caller: Caller, request: RuntimeRequest) -> Pending<Reply> {
        let tasks = self.tasks.clone();
        let completion = request.route().completion;
        let reply = answer! {
            match request as RuntimeRequest {
                GetRuntime(_) => Ok(self.about(&caller)),
                Shutdown(it) => self.close(!it.detach, ready(()), ready(())).await,
                EndSession(_) => match caller.session {
                    Some(session) => self.end_session(session).await,
                    None => Ok(()),
                },
            }
        };
        tasks.run(completion, reply)
    }

    fn perform_metadata(
        self: Arc<Self>,
        caller: Caller,
        request: MetadataRequest,
    ) -> Pending<Reply> {
        self.metadata.clone().perform(caller, request)
    }

    fn perform_host(self: Arc<Self>, caller: Caller, request: HostRequest) -> Pending<Reply> {
        self.tasks.clone().run(request.route().completion, self.dispatch(caller, request))
    }

    fn about(&self, caller: &Caller) -> About {
        About::new(
            self.vms.isolation.info().clone(),
            self.vms.volumes.storage.info().clone(),
            caller,
        )
    }

    fn home(&self) -> &Path {
        &self.home
    }

    fn with_key(&self, caller: &Caller, key: &str) -> Result<Caller> {
        self.metadata.keys.with_key(caller, key)
    }

    fn with_token(&self, caller: &Caller, token: &str) -> Result<(Caller, SandboxId, Scope)> {
        self.metadata.keys.with_token(caller, token)
    }

    async fn token(&self, caller: &Caller, sandbox: SandboxId, scope: Scope) -> Result<String> {
        self.metadata.token(caller, sandbox, scope).await
    }

    async fn open_session(&self, _resumed: Option<u64>) -> Result<u64> {
        let session = u64::from_ne_bytes(random());
        self.sandboxes.open_session(session);
        Ok(session)
    }

    async fn end_session(&self, session: u64) -> Result<()> {
        self.sessions.end(session).await
    }

    async fn events(self: Arc<Self>, caller: &Caller) -> Result<Events> {
        Ok(self.sandboxes.events.subscribe(caller, self.closed()))
    }

    async fn count_sandboxes(&self, caller: &Caller) -> Result<Vec<SandboxCount>> {
        Ok(self.sandboxes.count_sandboxes(caller))
    }

    async fn local_guest(&self, caller: &Caller, sandbox: &Name) -> Result<Option<Guest>> {
        Ok(Some(self.lifecycle.wake(caller, sandbox).await?.guest))
    }

    async fn open_channel(&self, caller: &Caller, sandbox: &Name) -> Result<(String, Relay)> {
        let running = self.lifecycle.wake(caller, sandbox).await?;
        let vm = running.awake().vm;
        let RunningSandbox { instance, guest, .. } = running;
        let ended = instance.ended.clone();
        Ok((vm, Box::new(|client| relay::serve(client, guest, ended).boxed())))
    }

    fn end_loan_now(&self, caller: &Caller, loan: &OnLoan) -> bool {
        self.gates.end_loan(&caller.namespace, loan);
        true
    }

    fn has_work(&self) -> bool {
        !self.pools.is_empty()
            || self.sandboxes.all().iter().any(|entry| {
                let record = &entry.state().record;
                record.desired.needs_vm() || record.vm.is_some() || !entry.gate.bound().is_empty()
            })
    }

    fn check_open(&self) -> Result<()> {
        self.tasks.check_open()
    }

    fn closed(&self) -> CancellationToken {
        self.tasks.closed.clone()
    }

    fn own_isolation(&self) -> Option<IsolationLevel> {
        Some(self.vms.isolation.info().level)
    }
}
