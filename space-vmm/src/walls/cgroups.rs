//! Limits on a VMM's memory and processor time, by a cgroup of either version.
//!
//! No VMM gets out from under a limit that the runtime has. In version 1 its cgroup is below the
//! runtime's. Version 2 allows that only at the root. Elsewhere it is beside the runtime's, in a
//! unit that systemd has handed over.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use space_core::{Error, ErrorKind, Resources, Result, Wall};

use super::Role;

const MOUNT: &str = "/sys/fs/cgroup";
/// What a cgroup is named, before the id of its process, or that of its maker and a random part.
const PREFIX: &str = "space-vmm-";
const PERIOD_MICROSECONDS: u64 = 100_000;
const REMEDY: &str = "run as a service with Delegate=yes and DelegateSubgroup=runtime, or as root in the root cgroup";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Controller {
    Memory,
    Cpu,
}

impl Controller {
    pub(super) fn wall(self) -> Wall {
        if self == Self::Memory { Wall::MemoryLimit } else { Wall::CpuLimit }
    }

    fn name(self) -> &'static str {
        if self == Self::Memory { "memory" } else { "cpu" }
    }
}

/// Where one controller's cgroups are made.
#[derive(Clone, Debug)]
pub(super) struct Place {
    controller: Controller,
    parent: PathBuf,
    is_unified: bool,
}

impl Place {
    /// Finds the parent cgroup, removes stale cgroups of earlier runtimes, and tests creating one.
    pub(super) fn find(controller: Controller) -> Result<Self> {
        let find = || {
            let own = fs::read_to_string("/proc/self/cgroup")?;
            let place = Self::locate(controller, Path::new(MOUNT), &own)?;
            place.sweep()?;
            // No VMM has the id of this thread.
            let trial = rustix::thread::gettid().as_raw_pid().to_string();
            let outcome = place.make(&trial, Role::Vmm, Resources::default());
            let _ = fs::remove_dir(place.group(&trial));
            outcome.and(entrance(&place.parent)).map(|_| place)
        };
        find().map_err(|error: io::Error| {
            let message = format!("cannot make a {} cgroup", controller.name());
            Error::new(ErrorKind::HostSetup, message).caused_by(error).with_remedy(REMEDY)
        })
    }

    /// `own` is what `/proc/self/cgroup` says.
    fn locate(controller: Controller, mount: &Path, own: &str) -> io::Result<Self> {
        let name = controller.name();
        let path_of = |wanted: &str| {
            let mut lines = own.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let line = lines.find(|(names, _)| names.split(',').any(|it| it == wanted));
            line.map(|(_, path)| path.trim_start_matches('/'))
        };
        if let Some(own) = path_of(name) {
            // A container has its own cgroup mounted, though it is told the host's name for that.
            let top = mount.join(name);
            let own = mount.join(name).join(own);
            let parent = if own.exists() { own } else { top };
            return Ok(Self { controller, parent, is_unified: false });
        }
        let own = mount.join(path_of("").ok_or(io::ErrorKind::NotFound)?);
        let parent = own.parent().filter(|_| own != mount).unwrap_or(mount).to_owned();
        // A container's root cgroup has `cgroup.type`, and cannot both hold processes and enable controllers.
        let is_root = own == mount && !own.join("cgroup.type").exists();
        let is_marked = |mark| rustix::fs::getxattr(&parent, mark, &mut [0_u8; 1]).is_ok();
        let is_delegated =
            own != parent && ["user.delegate", "trusted.delegate"].into_iter().any(is_marked);
        if !is_root && !is_delegated {
            return Err(io::Error::other("the runtime's cgroup is not inside a delegated cgroup"));
        }
        fs::write(parent.join("cgroup.subtree_control"), format!("+{name}"))?;
        Ok(Self { controller, parent, is_unified: true })
    }

    fn sweep(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.parent)?.flatten() {
            let name = entry.file_name();
            let pid = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split('-').next());
            if pid.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
                let _ = fs::remove_dir(entry.path());
            }
        }
        Ok(())
    }

    pub(super) fn group(&self, name: &str) -> PathBuf {
        self.parent.join(format!("{PREFIX}{name}"))
    }

    /// Returns the file to which a process's id is written, to move it there. The kernel may take a
    /// grace period of some milliseconds over that.
    pub(super) fn make(&self, name: &str, role: Role, resources: Resources) -> io::Result<File> {
        let group = self.group(name);
        fs::create_dir_all(&group)?;
        let set = |file, value: u64| fs::write(group.join(file), value.to_string());
        let memory = role.memory_limit(resources).as_bytes();
        let time = role.cpu_limit(resources) * PERIOD_MICROSECONDS;
        match (self.controller, self.is_unified) {
            // A kernel that does not count swap has no file for it.
            (Controller::Memory, true) => {
                set("memory.max", memory).map(|()| _ = set("memory.swap.max", memory))
            }
            (Controller::Memory, false) => set("memory.limit_in_bytes", memory)
                .map(|()| _ = set("memory.memsw.limit_in_bytes", 2 * memory)),
            (Controller::Cpu, true) => set("cpu.max", time),
            // It is refused only where a tighter limit holds already.
            (Controller::Cpu, false) => set("cpu.cfs_quota_us", time).or_else(|error| {
                if error.kind() == io::ErrorKind::InvalidInput { Ok(()) } else { Err(error) }
            }),
        }?;
        entrance(&group)
    }
}

fn entrance(group: &Path) -> io::Result<File> {
    File::options().write(true).open(group.join("cgroup.procs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tests on VMs meet only the layout of the host that they run on.
    #[test]
    fn a_cgroup_goes_where_it_escapes_no_limit_and_overrules_no_manager() {
        let mount = tempfile::tempdir().unwrap();
        let write = |path: &str, content: &str| {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        };
        let parent = |controller, own| {
            let place =
                Place::locate(controller, mount.path(), own).map_err(|it| it.to_string())?;
            Ok::<_, String>(place.parent.strip_prefix(&mount).unwrap().display().to_string())
        };
        write("cpu/job/tasks", "");
        assert_eq!(
            parent(Controller::Cpu, "3:cpuset:/\n2:cpuacct,cpu:/job\n0::/").unwrap(),
            "cpu/job"
        );
        assert_eq!(parent(Controller::Cpu, "2:cpu:/docker/1f").unwrap(), "cpu");

        write("cgroup.subtree_control", "");
        assert_eq!(parent(Controller::Cpu, "0::/").unwrap(), "");
        assert_eq!(fs::read(mount.path().join("cgroup.subtree_control")).unwrap(), b"+cpu");

        write("unit/runtime/cgroup.type", "domain");
        assert!(parent(Controller::Memory, "0::/unit/runtime").unwrap_err().contains("delegated"));
        let unit = mount.path().join("unit");
        let flags = rustix::fs::XattrFlags::empty();
        rustix::fs::setxattr(unit, "user.delegate", b"1", flags).unwrap();
        assert_eq!(parent(Controller::Memory, "0::/unit/runtime").unwrap(), "unit");

        write("cgroup.type", "domain");
        let refusal = parent(Controller::Cpu, "0::/").expect_err("that is a container's root");
        assert!(refusal.contains("delegated"), "{refusal}");
    }
}
