//! The gateway of SPACE, through which all of a sandbox's traffic goes.
//!
//! A [`Gateway`] has what the operator has set. Each sandbox has a [`Gate`], with its [`Rights`]. A
//! gate is handed byte streams, each with the name and port that were asked for, and knows nothing
//! of VMs. It judges each, opens TLS where a rule needs that, swaps placeholders for secrets, and
//! logs every decision.
//!
//! The Rust interface serves the other SPACE crates and changes with them. `space-sandbox`
//! re-exports what programs need.

mod address;
mod audit;
mod authority;
mod cache;
mod config;
#[cfg(any(test, feature = "conformance"))]
pub mod conformance;
mod connection;
mod dial;
mod dialer;
mod fingerprint;
mod gate;
mod gateway;
mod http;
mod lease;
mod masks;
mod permit;
mod refusal;
mod rights;
mod rules;
mod sniff;
mod source;
mod subject;

pub use audit::{decode as decode_decision, encode as encode_decision};
pub use authority::Authority;
pub use config::Network;
pub use dialer::Dialer;
pub use gate::{Gate, MAX_CONNECTIONS};
pub use gateway::{Gateway, Hooks};
pub use lease::Lease;
#[doc(hidden)]
pub use masks::{Mask, Masker};
pub use masks::{MaskStore, Masks, SentSecrets};
pub use rights::{Bound, Grant, Rights};
pub use source::SecretSource;
pub use space_core::audit::{Decision, Outcome};
pub use subject::Subject;
