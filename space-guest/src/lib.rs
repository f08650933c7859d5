//! The daemon that runs as PID 1 in each SPACE guest, embedded as a static executable.
//!
//! It serves the calls of `space-protocol`. The Rust interface serves the other SPACE crates and
//! changes with them.

/// The daemon: a static executable that the guest's kernel starts as `/init`.
///
/// It loads the kernel modules of its initramfs, overlays the writable disk on the read-only one, and
/// serves the host on the device that `SPACE_CHANNEL` on the kernel's command line names.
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

/// The kernel command line sets this to `vsock` or `serial`.
pub const CHANNEL_VARIABLE: &str = "SPACE_CHANNEL";

/// The vsock port that the daemon listens on.
pub const VSOCK_PORT: u32 = 52;
