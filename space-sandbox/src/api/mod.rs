//! Every operation of a runtime, defined once. An embedded handle performs it, a remote one sends it
//! over HTTP, and `space-server` routes it back here. None of this is a promise to Rust programs.

#[cfg(feature = "client")]
pub(crate) mod client;
pub(crate) mod relay;
pub(crate) mod requests;
mod served;
mod wrapping;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
pub use served::{Census, Served, socket_address};
use space_core::{Approval, Error, ErrorKind, Note, Permissions, Policy, Result, Role};
pub use space_core::{Context, Name, lock, random, root_cause, schema, uninterrupted};
use space_git::{Commit, Submission};
use space_net::Decision;

use self::{requests::*, wrapping::Wrapping};
pub use crate::engine::keys::Scope;
use crate::{
    Applied, Checkpoint, Grant, Key, NewKey, NodeInfo, Pending, PoolInfo, Quota, Removed, Rewound,
    SandboxInfo, Sent, Synced, Template, Usage, Workspace,
    engine::{Caller, Desired},
};

/// The header that names the namespace of a request.
pub const NAMESPACE: &str = "space-namespace";
/// The header that names the agent that a request acts as.
pub const AGENT: &str = "space-agent";
/// The header that names the highest role that a request is to have.
pub const ROLE: &str = "space-role";
/// The header that names the session that a request belongs to.
pub const SESSION: &str = "space-session";
/// The media type of a response that is one [`Notice`] on each line.
pub const NOTICES: &str = "application/x-ndjson";
/// The protocol that [`CHANNEL`] upgrades to.
pub const PROTOCOL: &str = "space-channel/1";
/// `POST` opens a session, whose id is in the first result. It lasts as long as the response.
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
    /// What generated clients call it.
    pub name: &'static str,
    /// What it does.
    pub about: &'static str,
    /// The least role that may perform it.
    pub role: Role,
    /// Describes its request, as an object with properties.
    pub request: fn(&mut SchemaGenerator) -> Schema,
    /// Describes its reply.
    pub reply: fn(&mut SchemaGenerator) -> Schema,
    wrapping: Wrapping,
    perform: fn(Caller, Value) -> Pending<Value>,
}

fn perform_json<O: Operation>(caller: Caller, request: Value) -> Pending<Value> {
    Box::pin(async move {
        let invalid =
            |error| Error::new(ErrorKind::InvalidInput, "the request is wrong").caused_by(error);
        let reply = O::perform(caller, serde_json::from_value(request).map_err(invalid)?).await?;
        Ok(O::ROUTE.wrapping.wrap(serde_json::to_value(reply).map_err(std::io::Error::from)?))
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
    ($(#[doc = $about:literal] $role:ident $method:ident $path:literal $name:ident($request:ty) $(as {$($field:ident)?})? -> $reply:ty = $how:ident $perform:expr;)*) => {
        pub(crate) mod op {
            $(pub(crate) struct $name;)*
        }

        $(impl Operation for op::$name {
            type Request = $request;
            type Reply = $reply;
            const ROUTE: Route = Route {
                method: stringify!($method),
                path: concat!("/v1", $path),
                name: stringify!($name),
                about: $about,
                role: Role::$role,
                request: <$request>::json_schema,
                reply: |generator| Self::ROUTE.wrapping.describe(generator.subschema_for::<$reply>()),
                wrapping: Wrapping::of(&[$(stringify!($($field)?))?]),
                perform: perform_json::<Self>,
            };

            #[cfg(feature = "client")]
            const IS_ABORTABLE: bool = matches!(stringify!($how).as_bytes(), b"abortable");

            fn perform(caller: Caller, request: $request) -> Pending<$reply> {
                if let Err(error) = caller.require(Role::$role) {
                    return Box::pin(async { Err(error) });
                }
                let here = |caller: Caller, request: $request| -> Pending<$reply> {
                    Box::pin($how(caller.clone(), Box::pin($perform(caller, request))))
                };
                #[cfg(feature = "cluster")]
                if caller.is_in_cluster() {
                    return crate::engine::cluster::perform::<Self>(caller, request, here);
                }
                here(caller, request)
            }
        })*

        /// Every operation.
        pub const ROUTES: &[Route] = &[$(<op::$name as Operation>::ROUTE),*];
    };
}

operations! {
    /// The backend, the release, and whom the key acts for.
    Viewer GET "/runtime" GetRuntime(Nothing) -> About = anytime Caller::about;
    /// Closes the runtime.
    Admin POST "/shutdown" Shutdown(Leave) as {} -> () = anytime Caller::shut_down;
    /// Ends the session that the header names.
    Viewer DELETE "/sessions" EndSession(Nothing) as {} -> () = anytime Caller::leave_session;
    /// The namespace's quota.
    Viewer GET "/quota" GetQuota(Nothing) -> Quota = whole Caller::quota;
    /// Replaces the namespace's quota.
    Admin PUT "/quota" SetQuota(Quota) as {} -> () = whole Caller::set_quota;

    /// Lists the nodes of the cluster.
    Admin GET "/nodes" ListNodes(Nothing) as {items} -> Vec<NodeInfo> = whole Caller::nodes;
    /// Moves every sandbox off a node, which takes no more.
    Admin PUT "/nodes/{node}/drain" DrainNode(OnNode) as {} -> () = abortable Caller::drain_node;
    /// Has a node take sandboxes again.
    Admin DELETE "/nodes/{node}/drain" AdmitNode(OnNode) as {} -> () = whole Caller::admit_node;
    /// Moves a sandbox to another node, with its processes.
    Admin POST "/sandboxes/{sandbox}/relocate" RelocateSandbox(OnSandbox) as {} -> () = whole Caller::relocate;

    /// Lists the keys that the caller manages.
    Operator GET "/keys" ListKeys(Nothing) as {items} -> Vec<Key> = whole Caller::keys;
    /// Makes an API key. An operator's or an admin's needs an admin.
    Operator POST "/keys" CreateKey(CreateKey) -> NewKey = whole Caller::create_key;
    /// Revokes an API key, with its tokens.
    Operator DELETE "/keys/{key}" RevokeKey(OnKey) as {} -> () = whole Caller::revoke_key;
    /// Makes a token for one port of a sandbox.
    Agent POST "/sandboxes/{sandbox}/tokens" CreateToken(CreateToken) as {token} -> String = whole Caller::create_token;

    /// Lists the templates.
    Viewer GET "/templates" ListTemplates(Nothing) as {items} -> Vec<Template> = whole Caller::templates;
    /// One template.
    Viewer GET "/templates/{name}" GetTemplate(OnTemplate) -> Template = whole Caller::template;
    /// Builds a template. A file of the host needs an admin.
    Operator PUT "/templates/{name}" BuildTemplate(Build) -> Template = abortable Caller::build;
    /// Removes a template and its pools.
    Operator DELETE "/templates/{name}" RemoveTemplate(OnTemplate) as {} -> () = whole Caller::delete_template;
    /// Empties the cache of all that nothing needs.
    Admin DELETE "/cache" PruneCache(Nothing) as {removed} -> usize = abortable Caller::prune;

    /// Lists the warm pools.
    Viewer GET "/pools" ListPools(Nothing) as {items} -> Vec<PoolInfo> = whole Caller::list_pools;
    /// Keeps VMs of a template ready.
    Operator PUT "/pools/{name}" SetPool(SetPool) -> PoolInfo = whole Caller::set_pool;
    /// Removes the pools of a template.
    Operator DELETE "/pools/{name}" RemovePools(OnTemplate) as {} -> () = whole Caller::remove_pools;

    /// Lists the sandboxes.
    Viewer GET "/sandboxes" ListSandboxes(Nothing) as {items} -> Vec<SandboxInfo> = whole Caller::list;
    /// Starts a sandbox. An image needs an operator, and a file of the host an admin.
    Agent POST "/sandboxes" CreateSandbox(Create) -> SandboxInfo = whole Caller::create;
    /// One sandbox, which is not woken.
    Viewer GET "/sandboxes/{sandbox}" GetSandbox(OnSandbox) -> SandboxInfo = anytime Caller::inspect;
    /// Changes a sandbox's labels, policies or size.
    Agent PATCH "/sandboxes/{sandbox}" UpdateSandbox(Update) as {} -> () = whole Caller::update;
    /// Removes a sandbox, unless the work in its checkout cannot be saved.
    Agent DELETE "/sandboxes/{sandbox}" RemoveSandbox(Remove) -> Removed = whole Caller::delete;
    /// Gives, once, what has happened to a sandbox that no caller has been told of.
    Agent POST "/sandboxes/{sandbox}/notices" TakeNotices(OnSandbox) as {items} -> Vec<String> = whole Caller::take_notices;
    /// Counts a handle of the session.
    Viewer POST "/sandboxes/{sandbox}/handles" AcquireHandle(OnSandbox) -> SandboxInfo = whole Caller::acquire;
    /// Gives a handle back.
    Viewer DELETE "/sandboxes/{sandbox}/handles" ReleaseHandle(OnSandbox) as {} -> () = whole Caller::release;
    /// Wakes a sandbox, and names its VM.
    Agent POST "/sandboxes/{sandbox}/wake" WakeSandbox(OnSandbox) -> Awake = whole Caller::wake;
    /// Makes a sandbox run.
    Agent POST "/sandboxes/{sandbox}/resume" ResumeSandbox(OnSandbox) as {} -> () = whole |caller: Caller, it| caller.bring(it, Desired::Running);
    /// Stops a sandbox's processors.
    Agent POST "/sandboxes/{sandbox}/pause" PauseSandbox(OnSandbox) as {} -> () = whole |caller: Caller, it| caller.bring(it, Desired::Paused);
    /// Saves a sandbox with its memory, and ends its VM.
    Agent POST "/sandboxes/{sandbox}/suspend" SuspendSandbox(OnSandbox) as {} -> () = whole |caller: Caller, it| caller.bring(it, Desired::Suspended);
    /// Saves a sandbox's disk alone, and ends its VM.
    Agent POST "/sandboxes/{sandbox}/stop" StopSandbox(OnSandbox) as {} -> () = whole |caller: Caller, it| caller.bring(it, Desired::Stopped);
    /// What a sandbox costs the host.
    Viewer GET "/sandboxes/{sandbox}/usage" GetUsage(OnSandbox) -> Usage = whole Caller::usage;
    /// Lists a sandbox's checkpoints.
    Viewer GET "/sandboxes/{sandbox}/checkpoints" GetTimeline(OnSandbox) as {items} -> Vec<Checkpoint> = whole Caller::timeline;
    /// Saves a sandbox's disk, memory and processes.
    Agent POST "/sandboxes/{sandbox}/checkpoints" TakeCheckpoint(Save) -> Checkpoint = whole Caller::take_checkpoint;
    /// Returns a sandbox to a checkpoint or a time.
    Agent POST "/sandboxes/{sandbox}/rewind" RewindSandbox(Rewind) -> Rewound = whole Caller::rewind;
    /// Forks a sandbox.
    Agent POST "/sandboxes/{sandbox}/forks" ForkSandbox(Fork) as {items} -> Vec<Outcome<SandboxInfo>> = whole Caller::fork;
    /// Writes a sandbox to an archive on the host.
    Admin POST "/sandboxes/{sandbox}/export" ExportSandbox(Export) -> Sent = abortable Caller::export;
    /// Sends a sandbox to a bucket.
    Admin POST "/sandboxes/{sandbox}/push" PushSandbox(Push) -> Sent = abortable Caller::push;

    /// What a sandbox may reach.
    Viewer GET "/sandboxes/{sandbox}/policy" GetPolicy(OnSandbox) -> Policy = whole Caller::policy;
    /// Replaces what a sandbox may reach, within the ceilings.
    Agent PUT "/sandboxes/{sandbox}/policy" SetPolicy(SetPolicy) as {} -> () = whole Caller::set_policy;
    /// Gives a sandbox's secret a value.
    Agent PUT "/sandboxes/{sandbox}/secrets/{secret}" BindSecret(Bind) as {} -> () = whole Caller::bind;
    /// Lets a secret be sent.
    Operator PUT "/sandboxes/{sandbox}/secrets/{secret}/grant" GrantSecret(GrantSecret) as {} -> () = whole Caller::grant;
    /// Refuses a secret from now on.
    Agent DELETE "/sandboxes/{sandbox}/secrets/{secret}/grant" RevokeSecret(OnSecret) as {} -> () = whole Caller::revoke;
    /// Lets a secret be sent while the session lasts.
    Operator POST "/sandboxes/{sandbox}/secrets/{secret}/loans" LendSecret(OnSecret) as {loan} -> String = whole Caller::lend;
    /// Ends a loan.
    Operator DELETE "/sandboxes/{sandbox}/loans/{loan}" EndLoan(OnLoan) as {} -> () = anytime Caller::take_back;
    /// Lists the requests that wait for approval.
    Viewer GET "/approvals" ListApprovals(Nothing) as {items} -> Vec<Approval> = whole Caller::approvals;
    /// Approves or denies a request.
    Operator POST "/approvals/{approval}" AnswerApproval(Reply) as {} -> () = whole Caller::answer;
    /// What waits for an approver or for a provider of secrets.
    Operator POST "/questions" AwaitQuestions(Attend) as {items} -> Vec<Question> = abortable Caller::attend;
    /// Provides a secret that a request waits for.
    Operator POST "/questions/{question}" ProvideSecret(Provide) as {} -> () = whole Caller::provide;
    /// The gateway's decisions on a sandbox or a template.
    Viewer GET "/audit/{subject}" ReadAudit(Audit) as {items} -> Vec<Decision> = whole Caller::audit;

    /// Lists the checkpoints.
    Viewer GET "/checkpoints" ListCheckpoints(Nothing) as {items} -> Vec<Checkpoint> = whole Caller::checkpoints;
    /// One checkpoint.
    Viewer GET "/checkpoints/{checkpoint}" GetCheckpoint(OnCheckpoint) -> Checkpoint = whole Caller::checkpoint;
    /// Removes a checkpoint.
    Agent DELETE "/checkpoints/{checkpoint}" RemoveCheckpoint(OnCheckpoint) as {} -> () = whole Caller::delete_checkpoint;
    /// Starts a frozen fork of a checkpoint, for the session.
    Agent POST "/checkpoints/{checkpoint}/browse" BrowseCheckpoint(OnCheckpoint) -> SandboxInfo = whole Caller::browse;

    /// Each agent's ceiling.
    Viewer GET "/agents" ListAgents(Nothing) as {agents} -> BTreeMap<String, Permissions> = whole Caller::agents;
    /// Makes an agent, or replaces its ceiling.
    Operator PUT "/agents/{agent}" SetAgent(SetAgent) as {} -> () = whole Caller::set_agent;
    /// Removes an agent, with its keys and grants.
    Operator DELETE "/agents/{agent}" RemoveAgent(OnAgent) as {} -> () = whole Caller::remove_agent;
    /// Takes every permission from a grant.
    Agent DELETE "/grants/{grant}" RevokeGrant(OnGrant) as {} -> () = whole Caller::revoke_grant;
    /// Passes a sandbox, or a fork of it, to an agent.
    Agent POST "/sandboxes/{sandbox}/handoff" HandOffSandbox(HandOff) -> Grant = whole Caller::hand_off;

    /// Lists the workspaces.
    Viewer GET "/workspaces" ListWorkspaces(Nothing) as {items} -> Vec<Workspace> = whole Caller::workspaces;
    /// One workspace.
    Viewer GET "/workspaces/{workspace}" GetWorkspace(OnWorkspace) -> Workspace = whole Caller::workspace;
    /// Makes a workspace. An upstream or a directory needs an admin.
    Operator PUT "/workspaces/{workspace}" CreateWorkspace(CreateWorkspace) -> Workspace = whole Caller::create_workspace;
    /// Removes a workspace.
    Operator DELETE "/workspaces/{workspace}" RemoveWorkspace(OnWorkspace) as {} -> () = whole Caller::remove_workspace;
    /// The work in progress that was last saved of a sandbox.
    Operator GET "/workspaces/{workspace}/saved/{sandbox}" GetSavedWork(OnWork) as {commit} -> Option<Commit> = whole Caller::saved_work;
    /// Merges a branch from the upstream.
    Operator POST "/workspaces/{workspace}/pull" PullWorkspace(Exchange) -> Submission = abortable Caller::pull_workspace;
    /// Sends a branch to the upstream.
    Operator POST "/workspaces/{workspace}/push" PushWorkspace(Exchange) as {commit} -> Commit = abortable Caller::push_workspace;
    /// Commits a sandbox's changes, and lands them on its branch.
    Agent POST "/sandboxes/{sandbox}/work/submit" SubmitWork(Submit) -> Submission = abortable Caller::submit;
    /// Merges the branch into a sandbox's checkout.
    Agent POST "/sandboxes/{sandbox}/work/sync" SyncWork(OnSandbox) -> Synced = abortable Caller::sync;
    /// Saves a sandbox's work in progress.
    Agent POST "/sandboxes/{sandbox}/work/save" SaveWork(OnSandbox) as {commit} -> Commit = abortable Caller::save_work;
    /// A sandbox's changes, as a patch in Base64.
    Agent POST "/sandboxes/{sandbox}/work/diff" DiffWork(OnSandbox) as {patch} -> String = abortable Caller::diff;
    /// Makes a sandbox's changes in the host's directory.
    Admin POST "/sandboxes/{sandbox}/work/apply" ApplyWork(OnSandbox) -> Applied = whole Caller::apply;
    /// Puts a sandbox's work on a new branch.
    Admin POST "/sandboxes/{sandbox}/work/keep" KeepWork(KeepWork) as {repository} -> Option<PathBuf> = whole Caller::keep_work;

    /// Lists the notebooks.
    Viewer GET "/notebooks" ListNotebooks(Nothing) as {items} -> Vec<String> = whole Caller::notebooks;
    /// The latest version of a note.
    Viewer GET "/notebooks/{notebook}/note" GetNote(OnNote) -> Note = whole Caller::note;
    /// Writes the next version of a note.
    Agent PUT "/notebooks/{notebook}/note" WriteNote(PutNote) as {version} -> u64 = whole Caller::put_note;
    /// Removes a note.
    Agent DELETE "/notebooks/{notebook}/note" RemoveNote(OnNote) as {} -> () = whole Caller::remove_note;
    /// The last 100 versions of a note.
    Viewer GET "/notebooks/{notebook}/versions" ListNoteVersions(OnNote) as {items} -> Vec<Note> = whole Caller::note_versions;
    /// Searches the notes.
    Viewer GET "/notes" SearchNotes(SearchNotes) as {items} -> Vec<Note> = whole Caller::search_notes;
}
