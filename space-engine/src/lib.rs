//! The runtime of one host: its sandboxes, checkpoints, templates, pools, capacity and access.
//!
//! Each module below is a part. A part owns its state, and holds the parts that it needs as fields.
//! It uses only modules that come before it in this file, and CI checks that there is no cycle.
//! [`Engine`] puts the parts together, and gives each operation of `space-api` to one of them.
//!
//! A sandbox has a stored [`record`] with its desired state. `sandboxes::plan` says which step brings
//! the sandbox nearer to that, and [`lifecycle`] takes the step.
//!
//! A host that shares its state with others replaces the traits in [`Extensions`].
//!
//! The Rust interface serves the other SPACE crates and changes with them. `space-sandbox`
//! re-exports what programs need.

// What every part builds on.
pub mod stored;

pub mod tasks;

mod loops;

pub mod record;

pub mod home;

mod host_memory;

mod move_keys;

pub mod documents;

// State that needs no VM.
pub mod access;

mod notes;

mod questions;

mod masks;

// Files, VMs and what is saved of them.
pub mod volumes;

mod vm;

pub mod checkpoints;

// Sandboxes, and what they use.
pub mod sandboxes;

pub mod network;

pub mod capacity;

pub mod workspaces;

mod guest_services;

mod saving;

pub mod lifecycle;

mod sessions;

mod work;

// Where new sandboxes come from.
pub mod templates;

mod starting_point;

pub mod pools;

mod disk;

mod transfer;

pub mod creation;

// Operations that use many parts.
mod history;

mod handoff;

mod upkeep;

pub mod metadata;

mod engine;

#[cfg(feature = "fuzzing")]
pub mod fuzzing;

pub use engine::{Engine, Extensions, Settings};
