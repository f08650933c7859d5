//! Lets a later runtime adopt a VMM process, through a metadata file in the VM's directory.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Wall};

use crate::memory::BaseIdentity;

/// The name of the note of the process that runs a VM.
pub(crate) const NOTE: &str = "process.json";
const FORMAT: u64 = 2;
/// Linux counts processor time for programs in these ticks.
const TICK: Duration = Duration::from_millis(10);

/// A process, and the confinement that it is under.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ConfinedProcess {
    pub(crate) pid: u32,
    pub(crate) walls: Vec<Wall>,
    pub(crate) cgroups: Vec<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    format: u64,
    vmm: String,
    pub(crate) process: ConfinedProcess,
    /// The size of the guest's memory.
    pub(crate) memory: u64,
    /// Boot id and start time, to detect PID reuse.
    birth: String,
    /// The base that it maps, unless it has booted.
    #[serde(default)]
    pub(crate) base: Option<BaseIdentity>,
    #[serde(default)]
    pub(crate) has_second_sockets: bool,
    /// The processor time of the processes that ran its VM before it.
    #[serde(default)]
    pub(crate) earlier_cpu: Duration,
    /// The id and the birth of the process that it replaces or that was to replace it, which must end.
    #[serde(default)]
    other: Option<(u32, String)>,
}

impl Note {
    pub(crate) fn new(vmm: &str, process: ConfinedProcess, memory: u64) -> io::Result<Self> {
        Ok(Self {
            format: FORMAT,
            vmm: vmm.into(),
            birth: birth(process.pid)?,
            process,
            memory,
            base: None,
            has_second_sockets: false,
            earlier_cpu: Duration::ZERO,
            other: None,
        })
    }

    /// The same, while the process of `other` may be alive too.
    pub(crate) fn beside(&self, other: &Self) -> Self {
        Self { other: Some((other.process.pid, other.birth.clone())), ..self.clone() }
    }

    /// Replaces the note at `path` in one step.
    pub(crate) fn write(&self, path: &Path) -> io::Result<()> {
        let draft = path.with_extension("new");
        fs::write(&draft, serde_json::to_vec(self)?)?;
        fs::rename(draft, path)
    }

    /// Fails if it is of another backend's process.
    pub(crate) fn check_name(&self, name: &str) -> space_core::Result<()> {
        if self.vmm == name {
            return Ok(());
        }
        let message = format!("it runs on {}, and this runtime uses {name}", self.vmm);
        Err(Error::new(ErrorKind::Incompatible, message)
            .with_remedy("open the home with that backend, and stop its sandboxes first"))
    }

    /// A process that is ending has no descriptors, and no program.
    pub(crate) fn is_ending(&self) -> bool {
        let program = fs::read_link(format!("/proc/{}/exe", self.process.pid));
        program.is_err_and(|gone| gone.kind() == io::ErrorKind::NotFound)
    }

    /// Reads the note at `path` and opens a pidfd, if the process still exists. A file that was
    /// corrupted by a power loss means that the process is gone.
    pub(crate) fn find(path: &Path) -> io::Result<Option<(Self, OwnedFd)>> {
        let find = || {
            let note: serde_json::Value = serde_json::from_slice(&fs::read(path)?)?;
            if let Some(format) = note["format"].as_u64().filter(|format| *format > FORMAT) {
                let message =
                    format!("{NOTE} has format {format}, and this release reads up to {FORMAT}");
                return Err(Error::new(ErrorKind::Incompatible, message).into());
            }
            let note: Self = serde_json::from_value(note)?;
            if let Some(Ok(Some(other))) = note.other.as_ref().map(|(id, it)| open_process(*id, it))
            {
                let _ = rustix::process::pidfd_send_signal(other, Signal::KILL);
            }
            io::Result::Ok(
                open_process(note.process.pid, &note.birth)?.map(|process| (note, process)),
            )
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

/// A handle of the process `id`, unless that is now another's.
fn open_process(id: u32, born: &str) -> io::Result<Option<OwnedFd>> {
    let pid = Pid::from_raw(id.cast_signed()).ok_or(io::ErrorKind::InvalidData)?;
    let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    Ok((birth(id)? == born).then_some(process))
}

/// Numbers in `/proc/PID/stat`, by their places after the name.
fn status<const N: usize>(pid: u32, places: [usize; N]) -> io::Result<[u64; N]> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = Vec::from_iter(stat.rsplit(')').next().unwrap_or_default().split_whitespace());
    let mut numbers = [0; N];
    for (number, place) in numbers.iter_mut().zip(places) {
        *number =
            fields.get(place).and_then(|it| it.parse().ok()).ok_or(io::ErrorKind::InvalidData)?;
    }
    Ok(numbers)
}

/// The host's boot id, and the process's start time in clock ticks.
fn birth(pid: u32) -> io::Result<String> {
    let [tick] = status(pid, [19])?;
    Ok(format!("{} {tick}", fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim()))
}

/// The processor time that a process has had, in the kernel and out of it.
pub(crate) fn cpu_time(pid: u32) -> io::Result<Duration> {
    let [user, system] = status(pid, [11, 12])?;
    Ok(TICK * u32::try_from(user + system).unwrap_or(u32::MAX))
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
            Note::find(&directory.path().join(NOTE))
        };
        assert_eq!(find(1).unwrap().unwrap().0.process.walls, [space_core::Wall::OwnUser]);
        assert!(find(3).unwrap_err().to_string().contains("has format 3"));
    }

    #[test]
    fn a_note_of_format_2_ends_the_other_process_of_its_vm() {
        use std::os::unix::process::ExitStatusExt;

        let directory = tempfile::tempdir().unwrap();
        let pid = std::process::id();
        let mut other = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let note = serde_json::json!({
            "format": 2, "vmm": "qemu", "memory": 7, "birth": birth(pid).unwrap(),
            "process": {"pid": pid, "walls": [], "cgroups": []},
            "base": {"id": "000102030405060708090a0b0c0d0e0f", "inode": 2,
                "modified": {"secs_since_epoch": 1, "nanos_since_epoch": 0}},
            "has_second_sockets": true, "earlier_cpu": {"secs": 3, "nanos": 0},
            "other": [other.id(), birth(other.id()).unwrap()],
        });
        fs::write(directory.path().join("process.json"), note.to_string()).unwrap();
        let (note, _) = Note::find(&directory.path().join(NOTE)).unwrap().unwrap();
        assert!(note.base.is_some() && note.has_second_sockets && note.earlier_cpu.as_secs() == 3);
        assert_eq!(other.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}
