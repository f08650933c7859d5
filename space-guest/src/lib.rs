//! The daemon that runs as PID 1 in each SPACE guest, embedded as a static executable.
//!
//! It serves the calls of `space-protocol`. The Rust interface serves the other SPACE crates and
//! changes with them.

/// The daemon: a static executable that the guest's kernel starts as `/init`.
///
/// It loads the kernel modules of its initramfs, overlays the writable disk on the read-only one, and
/// serves the host on the device that `SPACE_CHANNEL` on the kernel's command line names.
#[cfg(not(feature = "inside-program"))]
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

/// How the daemon runs where another kernel has prepared its root, as gVisor does.
///
/// It is PID 1, with the channel as its standard input and output. It mounts `/proc`, and needs `/dev`, cgroups of version 1,
/// and a private directory on the disk, whose `syncfs` makes all files durable. It sets neither clock nor entropy.
pub mod prepared {
    use std::net::Ipv4Addr;

    /// Its first argument. The private directory follows, and an extended attribute which that has while a
    /// removed file may be waiting for the kernel to report its close.
    pub const SERVE: &str = "serve";
    /// The first argument of a second process, which moves all others off files that were removed.
    ///
    /// The private directory follows, and an extended attribute of that. Reading it must give each such file a
    /// name in there, and list those. The process then closes its standard error, where it has said what has failed,
    /// and keeps the others stopped for two seconds or until it is killed.
    pub const NAME_REMOVED_FILES: &str = "name-removed-files";
    /// The program for that process: the copy that the daemon makes of itself.
    pub const RUNNING_DAEMON: &str = "/dev/.space-guestd";
    /// An address that the guest must have, at which the daemon answers DNS. It is the first of 198.18.0.0/15,
    /// which no real server has.
    pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
    /// The port on 127.0.0.1 to which NAT must redirect each outbound TCP connection.
    pub const OUTBOUND_PORT: u16 = 1;
}
