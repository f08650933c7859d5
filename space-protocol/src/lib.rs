//! The wire protocol between SPACE and its guests.
//!
//! A [`channel`] turns one unreliable byte pipe into many reliable streams. Each stream carries
//! one call: a [`message::Request`] and its replies, framed as [`packet`]s.
//!
//! The Rust interface serves the other SPACE crates and changes with them. The bytes on the wire
//! are what is stable, because old daemons live on inside old checkpoints.

pub mod channel;
pub mod message;
pub mod packet;
pub mod tree;

/// Where the daemon puts the authorities that it is told to trust.
pub mod trust {
    /// Those, and the public ones.
    pub const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
    /// Those alone.
    pub const OWN: &str = "/usr/local/share/ca-certificates/space-gateway.crt";
}
