//! The after-restore step: clock, entropy, host name and machine id.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::time::{ClockId, Timespec};
use space_protocol::message::{Failure, Identity};

use crate::{Result, platform};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
const OWN_ADDRESS: &str = "127.0.1.1\t";

/// Files in memory that are mounted over the image's, as a container runtime does it. A restore
/// therefore touches no disk, and works on a full one.
pub(crate) struct IdentityFiles {
    hostname: File,
    hosts: File,
    machine_id: File,
    random: File,
}

impl IdentityFiles {
    /// They are made in `memory`, a directory that is not on the disk.
    pub(crate) fn mount(memory: &Path, root: &Path) -> Result<Self> {
        let etc = root.join("etc");
        fs::create_dir_all(&etc)?;
        let mount = |name: &str| {
            bind(&memory.join(name), &etc.join(name))
                .map_err(|error| Failure::from(error).about(format!("cannot set up /etc/{name}")))
        };
        let hosts = mount("hosts")?;
        replace(&hosts, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n")?;
        replace(
            &mount("resolv.conf")?,
            &format!("nameserver {}\n", space_guest::prepared::RESOLVER),
        )?;
        let hostname = mount("hostname")?;
        let machine_id = mount("machine-id")?;
        Ok(Self { hostname, hosts, machine_id, random: File::open("/dev/urandom")? })
    }

    pub(crate) fn assume(&self, identity: &Identity) -> Result<()> {
        // gVisor has the host's clock and its random numbers.
        if platform::is_vm() {
            self.reseed(&identity.entropy)?;
            set_clock(identity.time)?;
        }
        rustix::system::sethostname(identity.hostname.as_bytes())?;
        replace(&self.hostname, &format!("{}\n", identity.hostname))?;
        replace(&self.machine_id, &format!("{}\n", identity.machine_id))?;

        let mut old = vec![0; self.hosts.metadata()?.len().try_into().unwrap_or(0)];
        self.hosts.read_exact_at(&mut old, 0)?;
        let old = String::from_utf8_lossy(&old);
        let others = old.lines().filter(|line| !line.starts_with(OWN_ADDRESS));
        let others: String = others.flat_map(|line| [line, "\n"]).collect();
        Ok(replace(&self.hosts, &format!("{others}{OWN_ADDRESS}{}\n", identity.hostname))?)
    }

    fn reseed(&self, entropy: &[u8]) -> Result<()> {
        #[repr(C)]
        struct PoolInfo {
            bits: libc::c_int,
            length: libc::c_int,
            seed: [u8; 32],
        }
        let seed = entropy.try_into().map_err(|_| Failure::new(libc::EINVAL, "not a seed"))?;
        let info = PoolInfo { bits: 256, length: 32, seed };
        let fd = self.random.as_raw_fd();
        // SAFETY: the first call reads a `rand_pool_info` whose buffer has the length that it
        // states, and the second takes no argument.
        let failed = unsafe {
            libc::ioctl(fd, RNDADDENTROPY, &info) != 0 || libc::ioctl(fd, RNDRESEEDCRNG) != 0
        };
        if failed {
            return Err(Failure::from(io::Error::last_os_error()).about("cannot reseed"));
        }
        Ok(())
    }
}

/// Only ever forward, because the request may have waited in the channel.
pub(crate) fn catch_up(time: Duration) -> Result<()> {
    let is_behind = platform::is_vm() && SystemTime::now() < UNIX_EPOCH + time;
    if is_behind { set_clock(time) } else { Ok(()) }
}

fn set_clock(time: Duration) -> Result<()> {
    let time = Timespec::try_from(time).map_err(io::Error::other)?;
    Ok(rustix::time::clock_settime(ClockId::Realtime, time)?)
}

fn bind(source: &Path, target: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).open(source)?;
    if !target.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
        let _ = fs::remove_file(target);
        File::create_new(target)?;
    }
    rustix::mount::mount_bind(source, target)?;
    // Linux would show the mount as deleted, and a VM's first root is hidden anyway.
    if !platform::is_vm() {
        fs::remove_file(source)?;
    }
    Ok(file)
}

fn replace(file: &File, text: &str) -> io::Result<()> {
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)
}
