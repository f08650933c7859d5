//! Every operation of a runtime, defined once. An embedded handle performs it, a remote one sends it
//! over HTTP, and `space-server` routes it back here. None of this is a promise to Rust programs.

#[cfg(feature = "client")]
pub(crate) mod client;
pub(crate) mod relay;
pub(crate) mod requests;
mod served;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
pub use served::{Served, socket_address};
use space_core::{Approval, Error, ErrorKind, Note, Permissions, Policy, Result};
use space_git::{Commit, Submission};
use space_net::Decision;

use self::requests::*;
use crate::{
    Applied, Checkpoint, Grant, Pending, PoolInfo, Quota, SandboxInfo, Sent, Synced, Template,
    Usage, Workspace,
    engine::{Caller, Desired},
};

/// The header that names the namespace of a request.
pub const NAMESPACE: &str = "space-namespace";
/// The header that names the agent that a request acts as.
pub const AGENT: &str = "space-agent";
/// The header that names the session that a request belongs to.
pub const SESSION: &str = "space-session";
/// The media type of a response that is one [`Notice`] on each line.
pub const NOTICES: &str = "application/x-ndjson";
/// The protocol that [`CHANNEL`] upgrades to.
pub const PROTOCOL: &str = "space-channel/1";
/// `POST` opens a session, whose id is the first result. It lasts as long as the response.
pub const SESSIONS: &str = "/v1/sessions";
/// `GET` gives a result for each event.
pub const EVENTS: &str = "/v1/events";
/// `GET` wakes a sandbox, and relays the guest protocol to its VM.
pub const CHANNEL: &str = "/v1/sandboxes/{sandbox}/channel";
/// The header in which the answer to [`CHANNEL`] names that VM.
pub const VM: &str = "space-vm";

pub(crate) type Listener = Arc<dyn Fn(&[u8]) + Send + Sync>;

/// One line of a streamed response.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// A [`Step`](crate::Step).
    Progress {
        /// What is being done.
        task: String,
        /// Bytes done so far.
        done: u64,
        /// Bytes in all.
        total: Option<u64>,
    },
    /// What a build printed, in Base64.
    Output(String),
    /// The reply.
    Result(Value),
    /// Why there is none.
    Error(Error),
}

pub(crate) trait Operation: 'static {
    type Request: Serialize + DeserializeOwned + Send;
    type Reply: Serialize + DeserializeOwned + Send;
    const ROUTE: Route;
    /// Whether it ends when its future is dropped.
    #[cfg(feature = "client")]
    const IS_ABORTABLE: bool;

    fn perform(caller: Caller, request: Self::Request) -> Pending<Self::Reply>;
}

/// An operation over HTTP. Its request is a JSON object, some of whose fields are in the path.
#[derive(Debug)]
pub struct Route {
    /// Such as `GET`.
    pub method: &'static str,
    /// With the names of fields in braces.
    pub path: &'static str,
    perform: fn(Caller, Value) -> Pending<Value>,
}

fn perform_json<O: Operation>(caller: Caller, request: Value) -> Pending<Value> {
    Box::pin(async move {
        let invalid =
            |error| Error::new(ErrorKind::InvalidInput, "the request is wrong").caused_by(error);
        let reply = O::perform(caller, serde_json::from_value(request).map_err(invalid)?).await?;
        Ok(serde_json::to_value(reply).map_err(std::io::Error::from)?)
    })
}

/// Runs to its end once it has begun.
async fn whole<T: Send + 'static>(caller: Caller, work: Pending<T>) -> Result<T> {
    caller.check_open()?;
    caller.finish(work).await
}

/// Ends when its caller goes, or the runtime closes.
async fn abortable<T>(caller: Caller, work: Pending<T>) -> Result<T> {
    caller.check_open()?;
    caller.while_open(work).await
}

/// Works on a closed runtime too.
async fn anytime<T: Send + 'static>(_: Caller, work: Pending<T>) -> Result<T> {
    space_core::uninterrupted(work).await
}

macro_rules! operations {
    ($($(#[$who:ident])? $method:ident $path:literal $name:ident($request:ty) -> $reply:ty = $how:ident $perform:expr;)*) => {
        pub(crate) mod op {
            $(pub(crate) struct $name;)*
        }

        $(impl Operation for op::$name {
            type Request = $request;
            type Reply = $reply;
            const ROUTE: Route = Route { method: stringify!($method), path: concat!("/v1", $path), perform: perform_json::<Self> };

            #[cfg(feature = "client")]
            const IS_ABORTABLE: bool = matches!(stringify!($how).as_bytes(), b"abortable");

            fn perform(caller: Caller, request: $request) -> Pending<$reply> {
                $(if let Err(error) = caller.$who() {
                    return Box::pin(async { Err(error) });
                })?
                Box::pin($how(caller.clone(), Box::pin($perform(caller, request))))
            }
        })*

        /// Every operation.
        pub const ROUTES: &[Route] = &[$(<op::$name as Operation>::ROUTE),*];
    };
}

operations! {
    GET "/runtime" Describe(Nothing) -> About = anytime Caller::about;
    #[operator] POST "/shutdown" Shutdown(Leave) -> () = anytime Caller::shut_down;
    DELETE "/sessions" EndSession(Nothing) -> () = anytime Caller::leave_session;
    GET "/quota" GetQuota(Nothing) -> Quota = whole Caller::quota;
    #[operator] PUT "/quota" SetQuota(Quota) -> () = whole Caller::set_quota;

    GET "/templates" Templates(Nothing) -> Vec<Template> = whole Caller::templates;
    GET "/templates/{name}" GetTemplate(OnTemplate) -> Template = whole Caller::template;
    #[operator] PUT "/templates/{name}" BuildTemplate(Build) -> Template = abortable Caller::build;
    #[operator] DELETE "/templates/{name}" RemoveTemplate(OnTemplate) -> () = whole Caller::delete_template;
    #[operator] DELETE "/cache" Prune(Nothing) -> usize = abortable Caller::prune;

    GET "/pools" Pools(Nothing) -> Vec<PoolInfo> = whole Caller::list_pools;
    #[operator] PUT "/pools/{name}" SetPool(SetPool) -> PoolInfo = whole Caller::set_pool;
    #[operator] DELETE "/pools/{name}" RemovePools(OnTemplate) -> () = whole Caller::remove_pools;

    GET "/sandboxes" Sandboxes(Nothing) -> Vec<SandboxInfo> = whole Caller::list;
    POST "/sandboxes" CreateSandbox(Create) -> SandboxInfo = whole Caller::create;
    GET "/sandboxes/{sandbox}" Inspect(OnSandbox) -> SandboxInfo = anytime Caller::inspect;
    PATCH "/sandboxes/{sandbox}" UpdateSandbox(Update) -> () = whole Caller::update;
    DELETE "/sandboxes/{sandbox}" Remove(OnSandbox) -> () = whole Caller::delete;
    POST "/sandboxes/{sandbox}/handles" Acquire(OnSandbox) -> SandboxInfo = whole Caller::acquire;
    DELETE "/sandboxes/{sandbox}/handles" Release(OnSandbox) -> () = whole Caller::release;
    POST "/sandboxes/{sandbox}/wake" Wake(OnSandbox) -> Awake = whole Caller::wake;
    POST "/sandboxes/{sandbox}/resume" Resume(OnSandbox) -> () = whole |caller: Caller, it| caller.bring(it, Desired::Running);
    POST "/sandboxes/{sandbox}/pause" Pause(OnSandbox) -> () = whole |caller: Caller, it| caller.bring(it, Desired::Paused);
    POST "/sandboxes/{sandbox}/suspend" Suspend(OnSandbox) -> () = whole |caller: Caller, it| caller.bring(it, Desired::Suspended);
    POST "/sandboxes/{sandbox}/stop" Stop(OnSandbox) -> () = whole |caller: Caller, it| caller.bring(it, Desired::Stopped);
    GET "/sandboxes/{sandbox}/usage" Measure(OnSandbox) -> Usage = whole Caller::usage;
    GET "/sandboxes/{sandbox}/checkpoints" Timeline(OnSandbox) -> Vec<Checkpoint> = whole Caller::timeline;
    POST "/sandboxes/{sandbox}/checkpoints" TakeCheckpoint(Save) -> Checkpoint = whole Caller::take_checkpoint;
    POST "/sandboxes/{sandbox}/rewind" RewindSandbox(Rewind) -> Option<Checkpoint> = whole Caller::rewind;
    POST "/sandboxes/{sandbox}/forks" ForkSandbox(Fork) -> Vec<Outcome<SandboxInfo>> = whole Caller::fork;
    #[operator] POST "/sandboxes/{sandbox}/export" ExportSandbox(Export) -> Sent = abortable Caller::export;
    #[operator] POST "/sandboxes/{sandbox}/push" PushSandbox(Push) -> Sent = abortable Caller::push;

    GET "/sandboxes/{sandbox}/policy" GetPolicy(OnSandbox) -> Policy = whole Caller::policy;
    PUT "/sandboxes/{sandbox}/policy" SetPolicy(SetPolicy) -> () = whole Caller::set_policy;
    PUT "/sandboxes/{sandbox}/secrets" BindSecret(Bind) -> () = whole Caller::bind;
    #[operator] PUT "/sandboxes/{sandbox}/grants" GrantSecret(GrantSecret) -> () = whole Caller::grant;
    DELETE "/sandboxes/{sandbox}/grants" RevokeSecret(OnSecret) -> () = whole Caller::revoke;
    #[operator] POST "/sandboxes/{sandbox}/loans" Lend(OnSecret) -> String = whole Caller::lend;
    #[operator] DELETE "/sandboxes/{sandbox}/loans/{loan}" EndLoan(OnLoan) -> () = anytime Caller::take_back;
    GET "/approvals" Approvals(Nothing) -> Vec<Approval> = whole Caller::approvals;
    #[operator] POST "/approvals/{approval}" AnswerApproval(Reply) -> () = whole Caller::answer;
    GET "/audit/{subject}" ReadAudit(Audit) -> Vec<Decision> = whole Caller::audit;

    GET "/checkpoints" Checkpoints(Nothing) -> Vec<Checkpoint> = whole Caller::checkpoints;
    GET "/checkpoints/{checkpoint}" GetCheckpoint(OnCheckpoint) -> Checkpoint = whole Caller::checkpoint;
    DELETE "/checkpoints/{checkpoint}" RemoveCheckpoint(OnCheckpoint) -> () = whole Caller::delete_checkpoint;
    POST "/checkpoints/{checkpoint}/browse" Browse(OnCheckpoint) -> SandboxInfo = whole Caller::browse;

    GET "/agents" Agents(Nothing) -> BTreeMap<String, Permissions> = whole Caller::agents;
    #[operator] PUT "/agents/{agent}" SetAgent(SetAgent) -> () = whole Caller::set_agent;
    #[operator] DELETE "/agents/{agent}" RemoveAgent(OnAgent) -> () = whole Caller::remove_agent;
    DELETE "/grants/{grant}" RevokeGrant(OnGrant) -> () = whole Caller::revoke_grant;
    POST "/sandboxes/{sandbox}/handoff" HandOver(HandOff) -> Grant = whole Caller::hand_off;

    GET "/workspaces" Workspaces(Nothing) -> Vec<Workspace> = whole Caller::workspaces;
    GET "/workspaces/{workspace}" GetWorkspace(OnWorkspace) -> Workspace = whole Caller::workspace;
    #[operator] PUT "/workspaces/{workspace}" MakeWorkspace(CreateWorkspace) -> Workspace = whole Caller::create_workspace;
    #[operator] DELETE "/workspaces/{workspace}" RemoveWorkspace(OnWorkspace) -> () = whole Caller::remove_workspace;
    #[operator] GET "/workspaces/{workspace}/saved/{sandbox}" SavedWork(OnWork) -> Option<Commit> = whole Caller::saved_work;
    #[operator] POST "/workspaces/{workspace}/pull" PullWorkspace(Exchange) -> Submission = abortable Caller::pull_workspace;
    #[operator] POST "/workspaces/{workspace}/push" PushWorkspace(Exchange) -> Commit = abortable Caller::push_workspace;
    POST "/sandboxes/{sandbox}/work/submit" SubmitWork(Submit) -> Submission = abortable Caller::submit;
    POST "/sandboxes/{sandbox}/work/sync" SyncWork(OnSandbox) -> Synced = abortable Caller::sync;
    POST "/sandboxes/{sandbox}/work/save" SaveWork(OnSandbox) -> Commit = abortable Caller::save_work;
    POST "/sandboxes/{sandbox}/work/diff" DiffWork(OnSandbox) -> String = abortable Caller::diff;
    #[operator] POST "/sandboxes/{sandbox}/work/apply" ApplyWork(OnSandbox) -> Applied = whole Caller::apply;
    #[operator] POST "/sandboxes/{sandbox}/work/keep" BranchWork(KeepWork) -> Option<PathBuf> = whole Caller::keep_work;

    GET "/notebooks" Notebooks(Nothing) -> Vec<String> = whole Caller::notebooks;
    GET "/notebooks/{notebook}/note" GetNote(OnNote) -> Note = whole Caller::note;
    PUT "/notebooks/{notebook}/note" WriteNote(PutNote) -> u64 = whole Caller::put_note;
    DELETE "/notebooks/{notebook}/note" RemoveNote(OnNote) -> () = whole Caller::remove_note;
    GET "/notebooks/{notebook}/versions" NoteVersions(OnNote) -> Vec<Note> = whole Caller::note_versions;
    GET "/notes" FindNotes(SearchNotes) -> Vec<Note> = whole Caller::search_notes;
}
