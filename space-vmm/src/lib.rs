//! The [`Isolation`](space_core::Isolation) backends of SPACE: Firecracker, and QEMU with KVM or
//! emulated. [`Host`] finds out which can run here, gets what is missing, and opens one.

#[cfg(not(target_os = "linux"))]
compile_error!("SPACE runs on Linux only");

mod adoption;
mod console;
mod firecracker;
mod host;
mod initramfs;
mod kernel;
mod kvm;
mod memory;
mod process;
mod qemu;
mod setup;
mod tuning;
mod vm;
mod walls;

pub use host::{Backend, Host};

/// The parts from which the built-in backends are made, for a backend of your own.
///
/// For a VMM that is a process, write a [`Driver`](kit::Driver), and implement `Isolation` with a
/// [`Vmm`](kit::Vmm). That gives it:
///
/// - **Boot files.** A [`Kernel`](kit::Kernel), and an initramfs with the guest's daemon.
/// - **Confinement.** Landlock, seccomp, no capabilities, and the namespaces, user and cgroups that
///   the host allows. The VMM inherits its files as [slots](kit::Slot), and can open no others.
/// - **Memory checkpoints.** The driver saves and loads the devices. The kit finds the changed pages,
///   stores them, and lets VMs share the rest.
/// - **A life of its own.** The process dies with its runtime unless that releases it, and a later
///   runtime can adopt it.
///
/// A backend of another shape can use the kernel and the [daemon](kit::DAEMON) alone.
/// `examples/own_isolation.rs` in the repository is a whole backend, for QEMU's `q35` machine.
pub mod kit {
    pub use space_guest::{DAEMON, VSOCK_PORT};

    pub use crate::{
        kernel::{ChannelDevice, Kernel},
        process::Slot,
        vm::{Driver, NewVm, Sockets, Vmm, VmmProcess},
    };
}
