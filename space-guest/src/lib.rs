//! The wire protocol between SPACE and its guests, and the daemon that speaks it as PID 1.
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

/// The daemon: a static executable that the guest's kernel starts as `/init`.
///
/// It loads its [`modules`], overlays the writable disk on the read-only one, and
/// serves the host on the channel that [`CHANNEL_VARIABLE`] names.
#[cfg(not(feature = "inside-daemon"))]
pub static DAEMON: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/space-guestd"));

/// How the initramfs holds kernel modules.
pub mod modules {
    /// The directory that has a file for each module.
    pub const DIRECTORY: &str = "modules";
    /// The file in it whose lines are an alias, with `_` for `-`, and the modules to load for that.
    pub const INDEX: &str = "index";
    /// The alias that is loaded at boot.
    pub const BOOT: &str = "boot";
    /// The module that is loaded once the daemon has measured the free memory.
    pub const BALLOON: &str = "virtio_balloon";
}

/// Where the daemon puts the authorities that it is told to trust.
pub mod trust {
    /// Those, and the public ones.
    pub const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
    /// Those alone.
    pub const OWN: &str = "/usr/local/share/ca-certificates/space-gateway.crt";
}

/// The kernel command line sets this to `vsock` or `serial`.
pub const CHANNEL_VARIABLE: &str = "SPACE_CHANNEL";

/// The vsock port that the daemon listens on.
pub const VSOCK_PORT: u32 = 52;
