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

#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    directory: PathBuf,
    pub(crate) digest: String,
    /// The last initramfs, and the digest of its kernel, which `setup` may replace meanwhile.
    made: Arc<Mutex<Option<(String, File)>>>,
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
        Ok(Self { directory: std::path::absolute(directory)?, digest, made: Arc::default() })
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

    /// A copy for one VMM, which could write to it. Making one decompresses every module in it, and
    /// the C library would keep those megabytes for each thread that had done so.
    pub(crate) fn initramfs(&self) -> Result<File> {
        let copy = || {
            let (mut made, digest) =
                (lock(&self.made), fs::read_to_string(self.directory.join(DIGEST))?);
            let (_, original) = match &mut *made {
                Some(last) if last.0 == digest => last,
                stale => stale.insert((digest, initramfs::make(&self.directory.join(MODULES))?)),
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
            let (mut file, mut content) = (kernel.initramfs().unwrap(), Vec::new());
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
