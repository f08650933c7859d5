//! The vocabulary of SPACE: ids, sizes, policies, errors, and the traits that a backend implements.
//!
//! Nothing here does I/O. Programs that use sandboxes want `space-sandbox`, which re-exports what
//! they need.

pub mod audit;
mod capability;
mod case;
mod clock;
mod disk;
mod error;
pub mod git;
mod id;
mod isolation;
mod notes;
mod oversight;
mod policy;
mod pool;
mod progress;
mod registries;
mod role;
pub mod schema;
mod secret;
mod size;
mod state;
mod storage;
mod support;
mod text;
mod wall;

pub use capability::Capability;
pub use case::Case;
pub use clock::{now, since};
pub use disk::{Disk, Salvage};
pub use error::{Context, Error, ErrorKind, Result};
pub use id::{ApprovalId, CheckpointId, Digest, GrantId, KeyId, Name, SandboxId};
pub use isolation::{
    Adopt, BeforeCapture, Isolation, IsolationInfo, IsolationLevel, Launch, Machine, MachineUsage,
    Save, Transport,
};
pub use notes::{Note, NoteStore, Query};
pub use oversight::{Answer, Approval, Approver, Attempt, Inspection, Inspector, Ruling};
#[doc(hidden)]
pub use policy::judge;
pub use policy::{Aspect, Dropped, Permissions, Policy, Rule};
pub use pool::{Pool, Stock, Survey};
pub use progress::{Progress, Step};
pub use registries::PullPolicy;
#[doc(hidden)]
pub use registries::{Mirror, Registries, RegistryHost};
pub use role::Role;
pub use secret::{Credentials, Secret, SecretRequest};
pub use size::{Resources, Size};
pub use state::{Document, StateStore};
pub use storage::{Room, Shelf, Storage, StorageInfo, Volume};
pub use support::{blocking, lock, random, root_cause, uninterrupted};
#[doc(hidden)]
pub use text::from_toml;
pub use wall::Wall;
