use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// A kind of confinement, which limits what a VMM can do if its guest takes it over.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Wall {
    /// It is refused the system calls that reach the network, other processes or files' metadata.
    Seccomp,
    /// It has no capabilities, and cannot gain any.
    NoCapabilities,
    /// It can open only its own files and the system's libraries.
    Landlock,
    /// It sees no other files, no network interface, and no other process's shared memory.
    Namespaces,
    /// It has a user id that no other VMM of the runtime has.
    OwnUser,
    /// Its memory is limited.
    MemoryLimit,
    /// Its processor time is limited.
    CpuLimit,
    /// It can start no process, and only so many threads.
    ProcessLimit,
    /// Its guest reads and writes its disks only so fast.
    DiskRateLimit,
    /// One that a newer server has.
    #[doc(hidden)]
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl Wall {
    /// A program that required these would stop working when a release adds one.
    #[doc(hidden)]
    pub const ALL: &[Self] = &[
        Self::Seccomp,
        Self::NoCapabilities,
        Self::Landlock,
        Self::Namespaces,
        Self::OwnUser,
        Self::MemoryLimit,
        Self::CpuLimit,
        Self::ProcessLimit,
        Self::DiskRateLimit,
    ];

    /// Its name in JSON and on the command line, such as `own_user`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Seccomp => "seccomp",
            Self::NoCapabilities => "no_capabilities",
            Self::Landlock => "landlock",
            Self::Namespaces => "namespaces",
            Self::OwnUser => "own_user",
            Self::MemoryLimit => "memory_limit",
            Self::CpuLimit => "cpu_limit",
            Self::ProcessLimit => "process_limit",
            Self::DiskRateLimit => "disk_rate_limit",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Wall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Wall {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().replace('-', "_");
        let mut all = Self::ALL.iter().copied();
        all.find(|wall| wall.name().eq_ignore_ascii_case(&name)).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|wall| wall.name()).collect();
            Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a wall"))
                .with_remedy(format!("write one of {}", names.join(", ")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wall_has_one_name_everywhere() {
        for wall in Wall::ALL {
            assert_eq!(serde_json::to_value(wall).unwrap(), wall.name());
            assert_eq!(wall.name().parse::<Wall>().unwrap(), *wall);
        }
        assert_eq!(" Own-User".parse::<Wall>().unwrap(), Wall::OwnUser);
        assert!("moat".parse::<Wall>().unwrap_err().to_string().contains("seccomp"));
    }
}
