//! Every operation of a runtime, defined once. An embedded handle performs it, a remote one sends it
//! over HTTP, and `space-server` routes it back here. None of this is a promise to Rust programs.

#[cfg(feature = "client")]
pub(crate) mod client;
pub(crate) mod relay;
pub(crate) mod requests;
mod served;

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
pub use served::{Served, socket_address};
use space_core::{Approval, Error, ErrorKind, Policy, Result};
use space_net::Decision;

use self::requests::*;
use crate::{
    Checkpoint, Pending, PoolInfo, Quota, SandboxInfo, Sent, Template, Usage,
    engine::{Caller, Desired},
};

/// The header that names the namespace of a request.
pub const NAMESPACE: &str = "space-namespace";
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
    ($($method:ident $path:literal $name:ident($request:ty) -> $reply:ty = $how:ident $perform:expr;)*) => {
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
                Box::pin($how(caller.clone(), Box::pin($perform(caller, request))))
            }
        })*

        /// Every operation.
        pub const ROUTES: &[Route] = &[$(<op::$name as Operation>::ROUTE),*];
    };
}

operations! {
    GET "/runtime" Describe(Nothing) -> About = anytime Caller::about;
    POST "/shutdown" Shutdown(Leave) -> () = anytime Caller::shut_down;
    DELETE "/sessions" EndSession(Nothing) -> () = anytime Caller::leave_session;
    GET "/quota" GetQuota(Nothing) -> Quota = whole Caller::quota;
    PUT "/quota" SetQuota(Quota) -> () = whole Caller::set_quota;

    GET "/templates" Templates(Nothing) -> Vec<Template> = whole Caller::templates;
    GET "/templates/{name}" GetTemplate(OnTemplate) -> Template = whole Caller::template;
    PUT "/templates/{name}" BuildTemplate(Build) -> Template = abortable Caller::build;
    DELETE "/templates/{name}" RemoveTemplate(OnTemplate) -> () = whole Caller::delete_template;
    DELETE "/cache" Prune(Nothing) -> usize = abortable Caller::prune;

    GET "/pools" Pools(Nothing) -> Vec<PoolInfo> = whole Caller::list_pools;
    PUT "/pools/{name}" SetPool(SetPool) -> PoolInfo = whole Caller::set_pool;
    DELETE "/pools/{name}" RemovePools(OnTemplate) -> () = whole Caller::remove_pools;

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
    POST "/sandboxes/{sandbox}/export" ExportSandbox(Export) -> Sent = abortable Caller::export;
    POST "/sandboxes/{sandbox}/push" PushSandbox(Push) -> Sent = abortable Caller::push;

    GET "/sandboxes/{sandbox}/policy" GetPolicy(OnSandbox) -> Policy = whole Caller::policy;
    PUT "/sandboxes/{sandbox}/policy" SetPolicy(SetPolicy) -> () = whole Caller::set_policy;
    PUT "/sandboxes/{sandbox}/secrets" BindSecret(Bind) -> () = whole Caller::bind;
    PUT "/sandboxes/{sandbox}/grants" GrantSecret(GrantSecret) -> () = whole Caller::grant;
    DELETE "/sandboxes/{sandbox}/grants" RevokeSecret(OnSecret) -> () = whole Caller::revoke;
    POST "/sandboxes/{sandbox}/loans" Lend(OnSecret) -> String = whole Caller::lend;
    DELETE "/sandboxes/{sandbox}/loans/{loan}" EndLoan(OnLoan) -> () = anytime Caller::take_back;
    GET "/approvals" Approvals(Nothing) -> Vec<Approval> = whole Caller::approvals;
    POST "/approvals/{approval}" AnswerApproval(Reply) -> () = whole Caller::answer;
    GET "/audit/{subject}" ReadAudit(Audit) -> Vec<Decision> = whole Caller::audit;

    GET "/checkpoints" Checkpoints(Nothing) -> Vec<Checkpoint> = whole Caller::checkpoints;
    GET "/checkpoints/{checkpoint}" GetCheckpoint(OnCheckpoint) -> Checkpoint = whole Caller::checkpoint;
    DELETE "/checkpoints/{checkpoint}" RemoveCheckpoint(OnCheckpoint) -> () = whole Caller::delete_checkpoint;
    POST "/checkpoints/{checkpoint}/browse" Browse(OnCheckpoint) -> SandboxInfo = whole Caller::browse;
}
