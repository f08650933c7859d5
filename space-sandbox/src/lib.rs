//! Gives each AI agent its own microVM, whose whole state can be saved, forked and rewound.
//!
//! ```no_run
//! # async fn demo() -> space_sandbox::Result<()> {
//! use space_sandbox::Runtime;
//!
//! let runtime = Runtime::builder().setup().await?.open().await?;
//! let python = runtime.templates().build("python").image("python:3.12-slim").await?;
//!
//! let sandbox = runtime.sandboxes().create(&python).await?;
//! sandbox.fs().write("/work/job.py", "print(6 * 7)").await?;
//! let output = sandbox.command("python3").arg("/work/job.py").output().await?;
//! assert_eq!(output.stdout, b"42\n");
//!
//! let before = sandbox.checkpoint().label("before").await?;
//! let attempts = sandbox.fork().many(8).await?;
//! sandbox.shell("rm -rf /usr").status().await?;
//! sandbox.rewind(&before).await?;
//! runtime.close().await
//! # }
//! ```
//!
//! # The model
//!
//! - A [`Runtime`] owns a home directory and the VMs started from it.
//! - A [`Template`] is a root filesystem, booted once and saved. [`Pools`] keep VMs of one ready.
//! - A [`Sandbox`] is one VM. It runs [`Command`]s and has [`Files`]. One with a name is durable: it
//!   outlives its runtime, comes back after a crash, and keeps a [`Timeline`].
//! - A [`Checkpoint`] is a sandbox's disk, memory and processes at one instant. It never changes
//!   and needs no other checkpoint.
//! - A [`Policy`] says what a sandbox may reach, which is nothing at first. The sandbox uses a
//!   [`Secret`] through a placeholder, and never holds it.
//! - A [`Workspace`] is a Git repository that sandboxes submit to, and [`Notes`] are what they learn.
//! - [`Agents`] each have a ceiling of [`Permissions`], and [hand](Sandbox::hand_off) sandboxes on.
//!
//! Creating, forking, rewinding and waking are one operation: a VM starts from saved state, and gets its
//! own clock, entropy and identity before the first command.
//!
//! Handles are cheap to clone, `Send` and `Sync`, and need a Tokio runtime with I/O and time
//! enabled. A lifecycle call that has begun runs to its end even if its future is dropped.
//!
//! # Errors
//!
//! Every call fails with an [`Error`], whose [`ErrorKind`] is what a program matches on. A method lists
//! the kinds that are particular to it. These can come from any:
//!
//! | Kind | When |
//! |---|---|
//! | `InvalidInput` | An argument is wrong, or too large. |
//! | `PermissionDenied` | The caller's role is too low, or another agent holds the sandbox. |
//! | `NotFound` | The sandbox was removed. |
//! | `Interrupted` | The runtime has closed, or the sandbox was rewound, suspended or stopped meanwhile. |
//! | `VmFailed`, `TimedOut` | The VM has died, or its guest does not answer. |
//! | `Unavailable`, `Unauthenticated`, `RateLimited` | A connected runtime is away, or refuses the key. |
//!
//! A call that wakes a sandbox can also fail as [`Sandbox::resume`] does.
//!
//! # Features
//!
//! | Feature | Default | What it adds |
//! |---|---|---|
//! | `engine` | yes | Runs VMs in this process, on Linux. Each feature below but `client` turns it on. |
//! | `client` | yes | [`Runtime::connect`], on Linux and macOS. Alone, it has no VMM and no storage. |
//! | `btrfs` | yes | Btrfs storage. It needs libbtrfsutil and libclang to build. |
//! | `bucket` | yes | Push and pull, to a directory or to S3. |
//! | `download` | yes | Images from registries, and the pinned Firecracker and kernel. |
//! | `cluster` | no | Control planes, nodes, and state in PostgreSQL. |
//! | `conformance` | no | The suites that every backend must pass. |
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(not(any(feature = "engine", feature = "client")))]
compile_error!(
    "space-sandbox needs the feature `engine` to run sandboxes, or `client` to connect to a runtime"
);

mod access;
mod agents;
#[cfg(feature = "engine")]
pub mod backend;
mod browser;
#[cfg(feature = "engine")]
mod builder;
mod checkout;
mod checkpoint;
#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "client")]
mod connect;
mod devtools;
mod history;
mod keys;
mod nodes;
mod notes;
mod pools;
mod port;
mod removal;
mod runtime;
mod sandbox;
mod sandboxes;
pub mod serve;
mod setters;
mod template_builder;
mod templates;
mod transfer;
mod workspaces;

pub use access::{Approvals, Audit, Loan, SandboxSecret};
pub use agents::{Agents, HandOff};
/// Implement this crate's traits with it.
pub use async_trait::async_trait;
#[cfg(feature = "engine")]
pub use builder::Backend;
#[cfg(feature = "engine")]
pub use builder::{Finding, RuntimeBuilder, Severity};
pub use checkpoint::Checkpoints;
#[cfg(feature = "client")]
pub use connect::Connect;
pub use devtools::DevTools;
pub use history::{Fork, Moment, Rewind, TakeCheckpoint};
pub use keys::{CreateKey, Keys};
pub use nodes::Nodes;
pub use notes::{Notes, PutNote, SearchNotes};
pub use pools::{Pools, SetPool};
pub use port::Forward;
pub use removal::Removal;
pub use runtime::{Runtime, Shutdown};
pub use sandbox::{Sandbox, Update};
pub use sandboxes::{CreateSandbox, Sandboxes, Source};
pub use space_api::{
    guest::{
        Change, ChangeCause, ChangeKind, Child, ChildInput, ChildOutput, Command, CreateFile,
        Download, ExitStatus, FileKind, FileReader, FileWriter, Files, Metadata, OpenFile, Output,
        PortStream, ProcessId, ProcessInfo, Signal, Stdio, Upload, Watch, Watcher,
    },
    types::{
        Ancestor, Applied, Bucket, Checkpoint, Event, EventKind, Events, Grant, Idle, Key, NewKey,
        NodeInfo, PendingWork, PoolInfo, Quota, Reason, RecoverFrom, Recovery, Removed, Rewound,
        SandboxInfo, Sent, State, Synced, Template, Timeline, Usage, Workspace,
    },
};
#[cfg(feature = "cluster")]
pub use space_cluster::Cluster;
pub use space_core::{
    Answer, Approval, ApprovalId, Approver, Aspect, Attempt, Capability, CheckpointId, Credentials,
    Digest, Dropped, Error, ErrorKind, GrantId, Inspection, Inspector, IsolationInfo,
    IsolationLevel, KeyId, Note, Permissions, Policy, PullPolicy, Resources, Result, Role, Rule,
    Ruling, SandboxId, Secret, SecretRequest, Size, Step, StorageInfo, Wall,
    audit::{Decision, Outcome},
    git::{Commit, Conflict, Hunk, Submission},
};
#[cfg(feature = "engine")]
pub use space_net::{Network, SecretSource};
pub use template_builder::BuildTemplate;
pub use templates::Templates;
pub use workspaces::{CreateWorkspace, PullWorkspace, PushWorkspace, Workspaces};

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
