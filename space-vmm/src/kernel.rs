//! The installed guest kernel, and the initramfs that is made for it at each cold boot.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};
use space_core::{Context, Error, ErrorKind, Result};
use space_guest::{BOOT_MODULES, CHANNEL_VARIABLE, DAEMON};

use crate::memory::file_in_ram;

/// The uncompressed ELF image.
pub(crate) const IMAGE: &str = "vmlinux";
/// Every module, as packaged, under its name with `_` for `-` and no extension.
pub(crate) const MODULES: &str = "modules";
/// The image's digest. It is written last.
pub(crate) const DIGEST: &str = "digest";

/// What the daemon needs. One that has no file is taken to be built in.
const NEEDED: [&str; 8] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio_rng",
    "vmw_vsock_virtio_transport",
    "erofs",
    "ext4",
    "overlay",
];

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
        format!(
            "console=ttyS0 quiet panic=-1 pci=off nowatchdog rcupdate.rcu_cpu_stall_suppress=1 \
             audit=0 cryptomgr.notests {CHANNEL_VARIABLE}={channel} {extra}"
        )
    }

    pub(crate) fn initramfs(&self) -> Result<File> {
        let mut modules = Vec::new();
        for name in NEEDED {
            self.load(name, &mut modules).context(|| format!("cannot read the module {name}"))?;
        }
        let mut archive = file_in_ram("initramfs")?;
        let mut add = |name: &str, mode, data: &[u8]| {
            let size = u32::try_from(data.len()).map_err(io::Error::other)?;
            let mut entry = cpio::NewcBuilder::new(name).mode(mode).write(&mut archive, size);
            entry.write_all(data)?;
            entry.finish().map(drop)
        };
        add("init", 0o100_755, DAEMON)?;
        add(BOOT_MODULES, 0o040_755, &[])?;
        for (index, (name, module)) in modules.iter().enumerate() {
            add(&format!("{BOOT_MODULES}/{index:03}-{name}"), 0o100_644, module)?;
        }
        Ok(cpio::newc::trailer(archive)?)
    }

    /// Adds a module to `modules`, after those that it depends on.
    fn load(&self, name: &str, modules: &mut Vec<(String, Vec<u8>)>) -> io::Result<()> {
        let path = self.directory.join(MODULES).join(name);
        if !path.exists() || modules.iter().any(|(loaded, _)| loaded == name) {
            return Ok(());
        }
        let mut module = Vec::new();
        niffler::from_path(path).map_err(io::Error::other)?.0.read_to_end(&mut module)?;
        let depends =
            module.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(b"depends="));
        for other in String::from_utf8_lossy(depends.unwrap_or_default()).split_terminator(',') {
            self.load(&other.replace('-', "_"), modules)?;
        }
        modules.push((name.to_owned(), module));
        Ok(())
    }
}
