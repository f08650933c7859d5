//! The installed guest kernel.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};
use space_core::{Context, Error, ErrorKind, Result};
use space_guest::{CHANNEL_VARIABLE, DAEMON};

use crate::initramfs;

/// The uncompressed ELF image.
pub(crate) const IMAGE: &str = "vmlinux";
/// Every module, as packaged, under its name with `_` for `-` and no extension.
pub(crate) const MODULES: &str = "modules";
/// The image's digest. It is written last.
pub(crate) const DIGEST: &str = "digest";

#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    directory: PathBuf,
    pub(crate) digest: String,
}

impl Kernel {
    pub(crate) fn open(directory: &Path) -> Result<Self> {
        let digest = fs::metadata(directory.join(IMAGE))
            .and_then(|_| fs::read_to_string(directory.join(DIGEST)));
        let digest = digest.map_err(|error| {
            Error::new(ErrorKind::HostSetup, format!("no guest kernel in {}", directory.display()))
                .caused_by(error)
                .with_remedy("run `space setup`, or call `setup` on the runtime's builder")
        })?;
        Ok(Self { directory: std::path::absolute(directory)?, digest })
    }

    pub(crate) fn image(&self) -> PathBuf {
        self.directory.join(IMAGE)
    }

    /// Changes with the kernel and with the daemon.
    pub(crate) fn boot_id(&self) -> String {
        hex::encode(&Sha256::new().chain_update(&self.digest).chain_update(DAEMON).finalize()[..16])
    }

    pub(crate) fn command_line(channel: &str, extra: &str) -> String {
        // A paused or starved VM is not a hung one, so the kernel's watchdogs are off.
        // A security module that is given no policy still costs every `open` and `exec`.
        format!(
            "console=ttyS0 quiet panic=-1 pci=off nowatchdog rcupdate.rcu_cpu_stall_suppress=1 \
             audit=0 cryptomgr.notests lsm=landlock,yama {CHANNEL_VARIABLE}={channel} {extra}"
        )
    }

    pub(crate) fn initramfs(&self) -> Result<File> {
        initramfs::make(&self.directory.join(MODULES)).context(|| "cannot make the initramfs")
    }
}
