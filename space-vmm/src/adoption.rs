//! Lets a later runtime adopt a VMM process, through a metadata file in the VM's directory.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
    path::Path,
};

use rustix::process::{Pid, PidfdFlags};
use serde::{Deserialize, Serialize};

use crate::process::ConfinedProcess;

const NOTE: &str = "process.json";
const FORMAT: u64 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    format: u64,
    pub(crate) vmm: String,
    pub(crate) process: ConfinedProcess,
    /// The size of the guest's memory.
    pub(crate) memory: u64,
    /// Boot id and start time, to detect PID reuse.
    birth: String,
}

impl Note {
    pub(crate) fn write(
        directory: &Path,
        vmm: &str,
        process: ConfinedProcess,
        memory: u64,
    ) -> io::Result<()> {
        let birth = birth(process.pid)?;
        let note = Self { format: FORMAT, vmm: vmm.into(), process, memory, birth };
        fs::write(directory.join(NOTE), serde_json::to_vec(&note)?)
    }

    /// Reads the metadata in `directory` and opens a pidfd, if the process still exists. A file that was
    /// corrupted by a power loss means that the process is gone.
    pub(crate) fn find(directory: &Path) -> io::Result<Option<(Self, OwnedFd)>> {
        let find = || {
            let note: serde_json::Value = serde_json::from_slice(&fs::read(directory.join(NOTE))?)?;
            if let Some(format) = note["format"].as_u64().filter(|format| *format > FORMAT) {
                let message =
                    format!("{NOTE} has format {format}, and this release reads format {FORMAT}");
                return Err(
                    space_core::Error::new(space_core::ErrorKind::Incompatible, message).into()
                );
            }
            let note: Self = serde_json::from_value(note)?;
            let id = note.process.pid;
            let pid = Pid::from_raw(id.cast_signed()).ok_or(io::ErrorKind::InvalidData)?;
            let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
            io::Result::Ok((birth(id)? == note.birth).then_some((note, process)))
        };
        find().or_else(|error| match error.raw_os_error() {
            None if error.kind() == io::ErrorKind::Other => Err(error),
            None | Some(libc::ENOENT | libc::ESRCH | libc::EINVAL) => Ok(None),
            _ => Err(error),
        })
    }

    /// Opens for reading what the process has as `descriptor`.
    pub(crate) fn open(&self, descriptor: i32) -> io::Result<File> {
        let path = format!("/proc/{}/fd/{descriptor}", self.process.pid);
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
    }

    /// Like `open`, but read-write. A compromised VMM could have substituted a file that it is only
    /// allowed to read, so anything but a memfd is rejected.
    pub(crate) fn open_in_ram(&self, descriptor: i32) -> io::Result<File> {
        let file = self.open(descriptor)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        if !fs::read_link(&path)?.to_string_lossy().starts_with("/memfd:") {
            return Err(io::Error::other("the VMM has replaced one of its descriptors"));
        }
        File::options().read(true).write(true).open(path)
    }
}

/// The host's boot id, and the process's start time in clock ticks.
fn birth(pid: u32) -> io::Result<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let tick = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(19));
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{} {}", boot.trim(), tick.ok_or(io::ErrorKind::InvalidData)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_of_format_1_leads_to_its_process_and_a_later_one_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let pid = std::process::id();
        let find = |format: u64| {
            let note = serde_json::json!({
                "format": format, "vmm": "qemu", "memory": 7, "birth": birth(pid).unwrap(),
                "process": {"pid": pid, "walls": ["own_user"], "cgroups": ["/a"]},
            });
            fs::write(directory.path().join("process.json"), note.to_string()).unwrap();
            Note::find(directory.path())
        };
        assert_eq!(find(1).unwrap().unwrap().0.process.walls, [space_core::Wall::OwnUser]);
        assert!(find(2).unwrap_err().to_string().contains("has format 2"));
    }
}
