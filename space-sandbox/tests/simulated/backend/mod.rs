//! A backend, a storage and a state store that run in this process, and fail when they are told to.

mod faults;
mod guest;
mod isolation;
mod stores;

pub(crate) use faults::{Call, Faults};
pub(crate) use isolation::SimulatedIsolation;
pub(crate) use stores::{FaultyState, FaultyStorage};
