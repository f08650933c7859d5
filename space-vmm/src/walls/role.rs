//! What a confined program is for, which decides what it may do and how much it may use.

use std::path::{Path, PathBuf};

use space_core::{Resources, Size};

/// What a confined program is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A VMM. It can use KVM and make sockets in its directory, and can start no process.
    #[default]
    Vmm,
    /// A kernel in user space, which runs its guest in processes that it starts and traces.
    UserKernel,
    /// A program beside one of those, such as a file server. It can start no process.
    Helper,
}

/// For each MiB of a guest's memory. A guest's process takes several of a user kernel's threads.
const THREADS_PER_MIB: u64 = 8;

impl Role {
    /// The files that it can read, beside those that it takes to run it.
    pub(super) fn readable(self) -> Vec<PathBuf> {
        let of_kernel = ["/proc/cpuinfo", "/proc/sys/vm/mmap_min_addr"].map(Path::new);
        of_kernel.into_iter().filter(|_| self == Self::UserKernel).map(PathBuf::from).collect()
    }

    /// The most memory that a program in this role may have, for a guest with `resources`.
    pub fn memory_limit(self, resources: Resources) -> Size {
        let guest = resources.memory().as_mib();
        Size::mib(match self {
            // A VMM has the copy that a checkpoint makes, and code, translations and buffers. A user kernel has
            // about 1 MiB for each process of its guest.
            Self::Vmm | Self::UserKernel => 2 * guest + 512,
            Self::Helper => 1024,
        })
    }

    /// How many processors it may keep busy.
    pub(super) fn cpu_limit(self, resources: Resources) -> u64 {
        match self {
            // One is for its devices.
            Self::Vmm => u64::from(resources.cpus()) + 1,
            Self::UserKernel => resources.cpus().into(),
            Self::Helper => 2,
        }
    }

    pub(super) fn thread_limit(self, resources: Resources) -> u64 {
        // QEMU's pool for disk requests has up to 64.
        let own = 128 + u64::from(resources.cpus());
        match self {
            Self::UserKernel => own + THREADS_PER_MIB * resources.memory().as_mib(),
            Self::Vmm | Self::Helper => own,
        }
    }

    /// How large a file it may write. A user kernel's only file is a sparse one in memory.
    pub(super) fn file_limit(self, resources: Resources) -> u64 {
        match self {
            Self::UserKernel => u64::MAX,
            Self::Vmm | Self::Helper => resources.disk().max(resources.memory()).as_bytes(),
        }
    }
}
