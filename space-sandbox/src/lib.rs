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

mod access;
mod agents;
#[doc(hidden)]
pub mod api;
mod browser;
mod builder;
mod call;
mod checkout;
mod checkpoint;
#[cfg(feature = "cluster")]
mod cluster;
#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "client")]
mod connect;
mod devtools;
mod doctor;
mod engine;
mod event;
mod files;
mod history;
mod info;
mod keys;
mod limits;
mod moving;
mod nodes;
mod notes;
mod pool;
mod port;
mod process;
mod removal;
mod runtime;
mod sandbox;
mod sandboxes;
mod settings;
mod stored;
mod template;
mod usage;
mod workspaces;

pub use access::{Approvals, Audit, Loan, SandboxSecret};
pub use agents::{Agents, Grant, HandOff};
/// Implement this crate's traits with it.
pub use async_trait::async_trait;
pub use builder::RuntimeBuilder;
pub use checkout::{Applied, Synced};
pub use checkpoint::{Ancestor, Checkpoint, Checkpoints, Reason};
#[cfg(feature = "cluster")]
pub use cluster::Cluster;
#[cfg(feature = "client")]
pub use connect::Connect;
pub use devtools::DevTools;
pub use doctor::{Finding, Severity};
pub use event::{Event, EventKind, Events};
pub use files::{
    Change, ChangeKind, CreateFile, Download, FileKind, FileReader, FileWriter, Files, Metadata,
    OpenFile, Upload, Watch, Watcher,
};
pub use history::{Fork, Moment, Rewind, Rewound, TakeCheckpoint};
pub use info::{Recovery, SandboxInfo, State};
pub use keys::{CreateKey, Key, Keys, NewKey};
pub use limits::{Idle, Quota, RecoverFrom, Timeline};
pub use moving::{Bucket, Sent};
pub use nodes::{NodeInfo, Nodes};
pub use notes::{Notes, PutNote, SearchNotes};
pub use pool::{PoolInfo, Pools, SetPool};
pub use port::{Forward, PortStream};
pub use process::{
    Child, ChildInput, ChildOutput, Command, ExitStatus, Output, ProcessId, ProcessInfo, Signal,
    Stdio,
};
pub use removal::{PendingWork, Removal, Removed};
pub use runtime::{Runtime, Shutdown};
pub use sandbox::{Sandbox, Update};
pub use sandboxes::{CreateSandbox, Sandboxes, Source};
pub use space_core::{
    Answer, Approval, ApprovalId, Approver, Aspect, Attempt, CheckpointId, Credentials, Digest,
    Dropped, Error, ErrorKind, GrantId, Inspection, Inspector, IsolationInfo, IsolationLevel,
    KeyId, Note, Permissions, Policy, PullPolicy, Resources, Result, Role, Rule, Ruling, SandboxId,
    Secret, SecretRequest, Size, Step, StorageInfo, Wall,
};
pub use space_git::{Commit, Conflict, Hunk, Submission};
pub use space_net::{Decision, Network, Outcome, SecretSource};
pub use space_vmm::Backend;
pub use template::{BuildTemplate, Template, Templates};
pub use usage::Usage;
pub use workspaces::{CreateWorkspace, PullWorkspace, PushWorkspace, Workspace, Workspaces};

/// The traits to implement for another VMM, storage, state store, note store or pool, and those built in.
pub mod backend {
    pub use space_core::{
        Adopt, Document, Isolation, Launch, Machine, NoteStore, Pool, Query, Room, Save, Shelf,
        StateStore, Stock, Storage, Survey, Transport, Volume,
    };
    #[cfg(feature = "btrfs")]
    pub use space_store::Btrfs;
    pub use space_store::{Directory, Sqlite};

    pub use crate::pool::ByDemand;

    /// The state and the notes of one runtime, in the PostgreSQL database at `url`.
    #[cfg(feature = "cluster")]
    pub async fn postgres(url: &str) -> crate::Result<impl StateStore + NoteStore + use<>> {
        space_store::Postgres::connect(url).await
    }
}

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

/// What a builder becomes when it is awaited.
type Pending<T> = std::pin::Pin<Box<dyn Future<Output = Result<T>> + Send>>;
