//! The [`Isolation`](space_core::Isolation) backends of SPACE: Firecracker, and QEMU with KVM or
//! emulated. [`Vmms`] finds out which can run here, gets what is missing, and opens one.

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
mod programs;
mod qemu;
mod setup;
mod tuning;
mod vm;
mod walls;

pub use host::Vmms;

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
/// `examples/own_isolation.rs` in the repository is a whole backend, for QEMU's `q35` machine.
///
/// A backend of another shape can take the parts one by one, as the one for gVisor does. [`Walls`](kit::Walls)
/// gives a [`Launcher`](kit::Launcher) for each of its programs, and that gives a confined
/// [`Process`](kit::Process) with the same life. The [daemon](kit::DAEMON) also runs on a
/// [root that is prepared for it](kit::prepared).
pub mod kit {
    pub use space_guest::{DAEMON, VSOCK_PORT, prepared};

    pub use crate::{
        kernel::{ChannelDevice, Kernel},
        kvm::describe_host_processor,
        process::{Launcher, Process, Slot},
        programs::{KeptPrograms, Program, find_program, sealed_in_memory},
        setup::PackagedProgram,
        vm::{Driver, NewVm, Sockets, Vmm, VmmProcess},
        walls::{Role, Walls},
    };
}
