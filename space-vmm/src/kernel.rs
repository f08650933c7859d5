//! The installed guest kernel.

use std::{
    fs::{self, File},
    io::{self, Seek},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use sha2::{Digest, Sha256};
use space_core::{Context, Error, ErrorKind, Result, lock};
use space_guest::{CHANNEL_VARIABLE, DAEMON};

use crate::{initramfs, memory::file_in_ram};

/// The uncompressed ELF image.
pub(crate) const IMAGE: &str = "vmlinux";
/// Every module, as packaged, under its name with `_` for `-` and no extension.
pub(crate) const MODULES: &str = "modules";
/// The image's digest. It is written last.
pub(crate) const DIGEST: &str = "digest";

/// The device on which a guest's daemon serves the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChannelDevice {
    /// A virtio vsock. The daemon listens on [`VSOCK_PORT`](crate::kit::VSOCK_PORT).
    Vsock,
    /// The one port of a virtio serial device.
    Serial,
}

/// The files of a cold boot: a guest kernel, and an initramfs with its modules and the daemon.
#[derive(Clone, Debug)]
pub struct Kernel {
    directory: PathBuf,
    /// Loaded at boot, before the usual ones.
    extra_modules: Vec<String>,
    pub(crate) digest: String,
    /// The last initramfs, and the digest of its kernel, which `setup` may replace meanwhile.
    made: Arc<Mutex<Option<(String, File)>>>,
}

impl Kernel {
    /// Opens the kernel that was installed in `directory`.
    pub fn open(directory: &Path) -> Result<Self> {
        let digest = fs::metadata(directory.join(IMAGE))
            .and_then(|_| fs::read_to_string(directory.join(DIGEST)));
        let digest = digest.map_err(|error| {
            Error::new(ErrorKind::HostSetup, format!("no guest kernel in {}", directory.display()))
                .caused_by(error)
                .with_remedy("run `space setup`, or call `setup` on the runtime's builder")
        })?;
        Ok(Self {
            directory: std::path::absolute(directory)?,
            extra_modules: Vec::new(),
            digest,
            made: Arc::default(),
        })
    }

    /// Also loads this module at boot, such as `virtio_pci`. The default is for virtio over MMIO.
    #[must_use]
    pub fn with_module(mut self, name: impl Into<String>) -> Self {
        self.extra_modules.push(name.into());
        Self { made: Arc::default(), ..self }
    }

    /// The uncompressed ELF file.
    pub fn image(&self) -> PathBuf {
        self.directory.join(IMAGE)
    }

    /// The value for [`IsolationInfo::boot`](space_core::IsolationInfo::boot). It changes with the
    /// kernel, the modules and the daemon.
    pub fn boot_id(&self) -> String {
        let hash = Sha256::new().chain_update(&self.digest).chain_update(DAEMON);
        hex::encode(&hash.chain_update(self.extra_modules.join(" ")).finalize()[..16])
    }

    /// The kernel's command line, with `extra` arguments at its end. The console is `ttyS0`.
    pub fn command_line(channel: ChannelDevice, extra: &str) -> String {
        let channel = match channel {
            ChannelDevice::Vsock => "vsock",
            ChannelDevice::Serial => "serial",
        };
        // A paused or starved VM is not a hung one, so the kernel's watchdogs are off.
        // A security module that is given no policy still costs every `open` and `exec`.
        format!(
            "console=ttyS0 quiet panic=-1 nowatchdog rcupdate.rcu_cpu_stall_suppress=1 \
             audit=0 cryptomgr.notests lsm=landlock,yama {CHANNEL_VARIABLE}={channel} {extra}"
        )
    }

    /// The initramfs as a file in memory. Each call gives a copy, as a VMM could write to it. This blocks.
    pub fn initramfs(&self) -> Result<File> {
        // It is made once: the C library would keep the megabytes of its modules for each thread.
        let copy = || {
            let mut made = lock(&self.made);
            let digest = fs::read_to_string(self.directory.join(DIGEST))?;
            let (_, original) = match &mut *made {
                Some(last) if last.0 == digest => last,
                stale => stale.insert((
                    digest,
                    initramfs::make(&self.directory.join(MODULES), &self.extra_modules)?,
                )),
            };
            let mut copy = file_in_ram("initramfs")?;
            original.rewind()?;
            io::copy(original, &mut copy).map(|_| copy)
        };
        copy().context(|| "cannot make the initramfs")
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn the_initramfs_is_made_once_for_each_kernel_and_no_vmm_can_change_it() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name, text| fs::write(directory.path().join(name), text).unwrap();
        fs::create_dir(directory.path().join(MODULES)).unwrap();
        write(IMAGE, "");
        write(DIGEST, "one");
        write("modules/erofs", "the first module");
        let kernel = Kernel::open(directory.path()).unwrap();
        let has = |text: &str| {
            let mut file = kernel.initramfs().unwrap();
            let mut content = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut content)).unwrap();
            file.set_len(0).unwrap();
            String::from_utf8_lossy(&content).contains(text)
        };
        assert!(has("the first module"));
        write("modules/erofs", "the second module");
        assert!(has("the first module"));
        write(DIGEST, "two");
        assert!(has("the second module"));
    }
}
