//! The table of operations. Each row has:
//!
//! - the least [`Role`] that may perform it, its HTTP method and its path below `/v1`;
//! - its name and its request;
//! - after `as`, the field that wraps a result which is no object, or `{}` if there is no result;
//! - its reply, and its [`Completion`];
//! - for an operation that needs a host, its [`Placement`] in a cluster.
//!
//! Each block becomes an enum that a [`Service`] matches on. So a new row does not compile until
//! every service answers it.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde_json::Value;
use space_core::{
    Approval, Note, Permissions, Policy, Result, Role,
    audit::Decision,
    git::{Commit, Submission},
};

use super::{
    Call, Completion, Operation, Placement, Reply, Route, decode_reply, encode, perform_json,
    wrapping::Wrapping,
};
use crate::{Caller, Pending, Service, replies::*, requests::*, types::*};

/// A type for each operation, such as [`op::CreateSandbox`].
pub mod op {
    pub use super::{cluster::*, host::*, metadata::*, runtime::*};
}

/// Every operation.
pub fn routes() -> impl Iterator<Item = &'static Route> {
    [RuntimeRequest::ROUTES, ClusterRequest::ROUTES, MetadataRequest::ROUTES, HostRequest::ROUTES]
        .into_iter()
        .flatten()
        .copied()
}

operations! {
    /// An operation on the process that receives it.
    enum RuntimeRequest in runtime, for perform_runtime {
        /// The backend, the release, and whom the key acts for.
        Viewer GET "/runtime" GetRuntime(Nothing) -> About, Always;
        /// Closes the runtime.
        Admin POST "/shutdown" Shutdown(Shutdown) as {} -> (), Always;
        /// Ends the session that the header names.
        Viewer DELETE "/sessions" EndSession(Nothing) as {} -> (), Always;
    }
}

operations! {
    /// An operation that only a cluster has.
    enum ClusterRequest in cluster, for perform_cluster {
        /// Lists the nodes of the cluster.
        Admin GET "/nodes" ListNodes(Nothing) as {items} -> Vec<NodeInfo>, Finish;
        /// Moves every sandbox off a node, which takes no more.
        Admin PUT "/nodes/{node}/drain" DrainNode(OnNode) as {} -> (), Abort;
        /// Has a node take sandboxes again.
        Admin DELETE "/nodes/{node}/drain" AdmitNode(OnNode) as {} -> (), Finish;
        /// Moves a sandbox to another node, with its processes.
        Admin POST "/sandboxes/{sandbox}/relocate" RelocateSandbox(OnSandbox) as {} -> (), Finish;
    }
}

operations! {
    /// An operation that needs only stored state, so that a control plane answers it by itself.
    enum MetadataRequest in metadata, for perform_metadata {
        /// The namespace's quota.
        Viewer GET "/quota" GetQuota(Nothing) -> Quota, Finish;
        /// Replaces the namespace's quota.
        Admin PUT "/quota" SetQuota(Quota) as {} -> (), Finish;

        /// Lists the keys that the caller manages.
        Operator GET "/keys" ListKeys(Nothing) as {items} -> Vec<Key>, Finish;
        /// Makes an API key. An operator's or an admin's needs an admin.
        Operator POST "/keys" CreateKey(CreateKey) -> NewKey, Finish;
        /// Revokes an API key, with its tokens.
        Operator DELETE "/keys/{key}" RevokeKey(OnKey) as {} -> (), Finish;
        /// Makes a token for one port of a sandbox.
        Agent POST "/sandboxes/{sandbox}/tokens" CreateToken(CreateToken) as {token} -> String, Finish;

        /// Each agent's ceiling.
        Viewer GET "/agents" ListAgents(Nothing) as {agents} -> BTreeMap<String, Permissions>, Finish;
        /// Makes an agent, or replaces its ceiling.
        Operator PUT "/agents/{agent}" SetAgent(SetAgent) as {} -> (), Finish;
        /// Removes an agent, with its keys and grants.
        Operator DELETE "/agents/{agent}" RemoveAgent(OnAgent) as {} -> (), Finish;
        /// Takes every permission from a grant.
        Agent DELETE "/grants/{grant}" RevokeGrant(OnGrant) as {} -> (), Finish;

        /// Lists the templates.
        Viewer GET "/templates" ListTemplates(Nothing) as {items} -> Vec<Template>, Finish;
        /// One template.
        Viewer GET "/templates/{name}" GetTemplate(OnTemplate) -> Template, Finish;

        /// Lists the sandboxes.
        Viewer GET "/sandboxes" ListSandboxes(Nothing) as {items} -> Vec<SandboxInfo>, Finish;
        /// Lists a sandbox's checkpoints.
        Viewer GET "/sandboxes/{sandbox}/checkpoints" GetTimeline(OnSandbox) as {items} -> Vec<Checkpoint>, Finish;
        /// Lists the checkpoints.
        Viewer GET "/checkpoints" ListCheckpoints(Nothing) as {items} -> Vec<Checkpoint>, Finish;
        /// One checkpoint.
        Viewer GET "/checkpoints/{checkpoint}" GetCheckpoint(OnCheckpoint) -> Checkpoint, Finish;
        /// Removes a checkpoint.
        Agent DELETE "/checkpoints/{checkpoint}" RemoveCheckpoint(OnCheckpoint) as {} -> (), Finish;

        /// Lists the notebooks.
        Viewer GET "/notebooks" ListNotebooks(Nothing) as {items} -> Vec<String>, Finish;
        /// The latest version of a note.
        Viewer GET "/notebooks/{notebook}/note" GetNote(OnNote) -> Note, Finish;
        /// Writes the next version of a note.
        Agent PUT "/notebooks/{notebook}/note" WriteNote(PutNote) as {version} -> u64, Finish;
        /// Removes a note.
        Agent DELETE "/notebooks/{notebook}/note" RemoveNote(OnNote) as {} -> (), Finish;
        /// The last 100 versions of a note.
        Viewer GET "/notebooks/{notebook}/versions" ListNoteVersions(OnNote) as {items} -> Vec<Note>, Finish;
        /// Searches the notes.
        Viewer GET "/notes" SearchNotes(SearchNotes) as {items} -> Vec<Note>, Finish;
    }
}

placed_operations! {
    /// An operation that needs a host with VMs.
    enum HostRequest in host, for perform_host {
        /// Builds a template. A file of the host needs an admin.
        Operator PUT "/templates/{name}" BuildTemplate(Build) -> Template, Abort, on AnyNode;
        /// Removes a template and its pools.
        Operator DELETE "/templates/{name}" RemoveTemplate(OnTemplate) as {} -> (), Finish, on AnyNode;
        /// Empties the cache of all that nothing needs.
        Admin DELETE "/cache" PruneCache(Nothing) as {removed} -> usize, Abort, on EveryNode;

        /// Lists the warm pools.
        Viewer GET "/pools" ListPools(Nothing) as {items} -> Vec<PoolInfo>, Finish, on EveryNode;
        /// Keeps VMs of a template ready.
        Operator PUT "/pools/{name}" SetPool(SetPool) -> PoolInfo, Finish, on AnyNode;
        /// Removes the pools of a template.
        Operator DELETE "/pools/{name}" RemovePools(OnTemplate) as {} -> (), Finish, on AnyNode;

        /// Starts a sandbox. An image needs an operator, and a file of the host an admin.
        Agent POST "/sandboxes" CreateSandbox(Create) -> SandboxInfo, Finish, on Scheduled;
        /// One sandbox, which is not woken.
        Viewer GET "/sandboxes/{sandbox}" GetSandbox(OnSandbox) -> SandboxInfo, Always, on Owner;
        /// Changes a sandbox's labels, policies or size.
        Agent PATCH "/sandboxes/{sandbox}" UpdateSandbox(Update) as {} -> (), Finish, on Owner;
        /// Removes a sandbox, unless the work in its checkout cannot be saved.
        Agent DELETE "/sandboxes/{sandbox}" RemoveSandbox(Remove) -> Removed, Finish, on Owner;
        /// Gives, once, what has happened to a sandbox that no caller has been told of.
        Agent POST "/sandboxes/{sandbox}/notices" TakeNotices(OnSandbox) as {items} -> Vec<String>, Finish, on Owner;
        /// Counts a handle of the session.
        Viewer POST "/sandboxes/{sandbox}/handles" AcquireHandle(OnSandbox) -> SandboxInfo, Finish, on Owner;
        /// Gives a handle back.
        Viewer DELETE "/sandboxes/{sandbox}/handles" ReleaseHandle(OnSandbox) as {} -> (), Finish, on OwnerIfAny;
        /// Wakes a sandbox, and names its VM.
        Agent POST "/sandboxes/{sandbox}/wake" WakeSandbox(OnSandbox) -> Awake, Finish, on OwnerWithRoom;
        /// Makes a sandbox run.
        Agent POST "/sandboxes/{sandbox}/resume" ResumeSandbox(OnSandbox) as {} -> (), Finish, on OwnerWithRoom;
        /// Stops a sandbox's processors.
        Agent POST "/sandboxes/{sandbox}/pause" PauseSandbox(OnSandbox) as {} -> (), Finish, on Owner;
        /// Saves a sandbox with its memory, and ends its VM.
        Agent POST "/sandboxes/{sandbox}/suspend" SuspendSandbox(OnSandbox) as {} -> (), Finish, on Owner;
        /// Saves a sandbox's disk alone, and ends its VM.
        Agent POST "/sandboxes/{sandbox}/stop" StopSandbox(OnSandbox) as {} -> (), Finish, on Owner;
        /// What a sandbox costs the host.
        Viewer GET "/sandboxes/{sandbox}/usage" GetUsage(OnSandbox) -> Usage, Finish, on Owner;

        /// Saves a sandbox's disk, memory and processes.
        Agent POST "/sandboxes/{sandbox}/checkpoints" TakeCheckpoint(TakeCheckpoint) -> Checkpoint, Finish, on Owner;
        /// Returns a sandbox to a checkpoint or a time.
        Agent POST "/sandboxes/{sandbox}/rewind" RewindSandbox(Rewind) -> Rewound, Finish, on OwnerWithRoom;
        /// Forks a sandbox.
        Agent POST "/sandboxes/{sandbox}/forks" ForkSandbox(Fork) as {items} -> Vec<Outcome<SandboxInfo>>, Finish, on Owner;
        /// Starts a frozen fork of a checkpoint, for the session.
        Agent POST "/checkpoints/{checkpoint}/browse" BrowseCheckpoint(OnCheckpoint) -> SandboxInfo, Finish, on Scheduled;
        /// Passes a sandbox, or a fork of it, to an agent.
        Agent POST "/sandboxes/{sandbox}/handoff" HandOffSandbox(HandOff) -> Grant, Finish, on Owner;
        /// Writes a sandbox to an archive on the host.
        Admin POST "/sandboxes/{sandbox}/export" ExportSandbox(Export) -> Sent, Abort, on SingleHost;
        /// Sends a sandbox to a bucket.
        Admin POST "/sandboxes/{sandbox}/push" PushSandbox(Push) -> Sent, Abort, on Owner;

        /// What a sandbox may reach.
        Viewer GET "/sandboxes/{sandbox}/policy" GetPolicy(OnSandbox) -> Policy, Finish, on Owner;
        /// Replaces what a sandbox may reach, within the ceilings.
        Agent PUT "/sandboxes/{sandbox}/policy" SetPolicy(SetPolicy) as {} -> (), Finish, on Owner;
        /// Gives a sandbox's secret a value.
        Agent PUT "/sandboxes/{sandbox}/secrets/{secret}" BindSecret(BindSecret) as {} -> (), Finish, on Owner;
        /// Lets a secret be sent.
        Operator PUT "/sandboxes/{sandbox}/secrets/{secret}/grant" GrantSecret(GrantSecret) as {} -> (), Finish, on Owner;
        /// Refuses a secret from now on.
        Agent DELETE "/sandboxes/{sandbox}/secrets/{secret}/grant" RevokeSecret(OnSecret) as {} -> (), Finish, on Owner;
        /// Lets a secret be sent while the session lasts.
        Operator POST "/sandboxes/{sandbox}/secrets/{secret}/loans" LendSecret(OnSecret) as {loan} -> String, Finish, on Owner;
        /// Ends a loan.
        Operator DELETE "/sandboxes/{sandbox}/loans/{loan}" EndLoan(OnLoan) as {} -> (), Always, on OwnerIfAny;
        /// Lists the requests that wait for approval.
        Viewer GET "/approvals" ListApprovals(Nothing) as {items} -> Vec<Approval>, Finish, on EveryNode;
        /// Approves or denies a request.
        Operator POST "/approvals/{approval}" AnswerApproval(AnswerApproval) as {} -> (), Finish, on WhicheverKnows;
        /// What waits for an approver or for a provider of secrets.
        Operator POST "/questions" AwaitQuestions(AwaitQuestions) as {items} -> Vec<Question>, Abort, on EveryNode;
        /// Provides a secret that a request waits for.
        Operator POST "/questions/{question}" ProvideSecret(ProvideSecret) as {} -> (), Finish, on WhicheverKnows;
        /// The gateway's decisions on a sandbox or a template.
        Viewer GET "/audit/{subject}" ReadAudit(Audit) as {items} -> Vec<Decision>, Finish, on Owner;

        /// Lists the workspaces.
        Viewer GET "/workspaces" ListWorkspaces(Nothing) as {items} -> Vec<Workspace>, Finish, on AnyNode;
        /// One workspace.
        Viewer GET "/workspaces/{workspace}" GetWorkspace(OnWorkspace) -> Workspace, Finish, on AnyNode;
        /// Makes a workspace. An upstream or a directory needs an admin.
        Operator PUT "/workspaces/{workspace}" CreateWorkspace(CreateWorkspace) -> Workspace, Finish, on AnyNode;
        /// Removes a workspace.
        Operator DELETE "/workspaces/{workspace}" RemoveWorkspace(OnWorkspace) as {} -> (), Finish, on AnyNode;
        /// The work in progress that was last saved of a sandbox.
        Operator GET "/workspaces/{workspace}/saved/{sandbox}" GetSavedWork(OnWork) as {commit} -> Option<Commit>, Finish, on AnyNode;
        /// Merges a branch from the upstream.
        Operator POST "/workspaces/{workspace}/pull" PullWorkspace(UpstreamBranch) -> Submission, Abort, on AnyNode;
        /// Sends a branch to the upstream.
        Operator POST "/workspaces/{workspace}/push" PushWorkspace(UpstreamBranch) as {commit} -> Commit, Abort, on AnyNode;

        /// Commits a sandbox's changes, and lands them on its branch.
        Agent POST "/sandboxes/{sandbox}/work/submit" SubmitWork(Submit) -> Submission, Abort, on OwnerWithRoom;
        /// Merges the branch into a sandbox's checkout.
        Agent POST "/sandboxes/{sandbox}/work/sync" SyncWork(OnSandbox) -> Synced, Abort, on OwnerWithRoom;
        /// Saves a sandbox's work in progress.
        Agent POST "/sandboxes/{sandbox}/work/save" SaveWork(OnSandbox) as {commit} -> Commit, Abort, on OwnerWithRoom;
        /// A sandbox's changes, as a patch in Base64.
        Agent POST "/sandboxes/{sandbox}/work/diff" DiffWork(OnSandbox) as {patch} -> String, Abort, on OwnerWithRoom;
        /// Makes a sandbox's changes in the host's directory.
        Admin POST "/sandboxes/{sandbox}/work/apply" ApplyWork(OnSandbox) -> Applied, Finish, on OwnerWithRoom;
        /// Puts a sandbox's work on a new branch.
        Admin POST "/sandboxes/{sandbox}/work/keep" KeepWork(KeepWork) as {repository} -> Option<PathBuf>, Finish, on OwnerWithRoom;
    }
}
