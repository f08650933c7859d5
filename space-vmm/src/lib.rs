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
mod mapping;
mod memory;
mod prefetch;
mod process;
mod qemu;
mod setup;
mod tuning;
mod vm;
mod walls;

pub use host::{Backend, Host};
