use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// Something that a VM can do, and that a backend of another kind may [lack](crate::IsolationInfo::lacks).
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Capability {
    /// Podman, Docker and their like run inside a sandbox.
    Containers,
    /// The pause of a checkpoint follows what has changed, and not what the guest holds. Without this the
    /// timeline is paced, to stop a sandbox for at most a hundredth of its time.
    IncrementalCheckpoints,
    /// The guest's kernel is Linux itself, with its modules, cgroup v2, its own clock and all of `/proc`.
    LinuxKernel,
    /// A program such as `sudo` gains its owner's rights.
    Setuid,
    /// Forks share the memory that they have not written.
    SharedPages,
    /// One that a newer server has.
    #[doc(hidden)]
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl Capability {
    const ALL: [Self; 5] = [
        Self::Containers,
        Self::IncrementalCheckpoints,
        Self::LinuxKernel,
        Self::Setuid,
        Self::SharedPages,
    ];

    /// Its name in JSON and on the command line, such as `shared_pages`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Containers => "containers",
            Self::IncrementalCheckpoints => "incremental_checkpoints",
            Self::LinuxKernel => "linux_kernel",
            Self::Setuid => "setuid",
            Self::SharedPages => "shared_pages",
            Self::Unknown => "unknown",
        }
    }

    /// The error for a `backend` that lacks it.
    pub(crate) fn refusal(self, backend: &str) -> Error {
        let what = match self {
            Self::Containers => "run containers inside a sandbox",
            Self::IncrementalCheckpoints => "pause a sandbox only for what has changed",
            Self::LinuxKernel => "give a sandbox a Linux kernel of its own",
            Self::Setuid => "let a program such as sudo gain rights",
            Self::SharedPages => "share memory among forks",
            Self::Unknown => "do what a later release has asked for",
        };
        Error::new(ErrorKind::Unsupported, format!("the backend {backend} cannot {what}"))
            .with_remedy("use the backend firecracker, or qemu on a host with no KVM")
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Capability {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().replace('-', "_");
        Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(&name)).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a capability"))
                .with_remedy(format!("write one of {}", Self::ALL.map(Self::name).join(", ")))
        })
    }
}
