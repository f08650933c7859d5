//! What a VMM process may do, in case a guest takes it over.
//!
//! Landlock, seccomp and the loss of all capabilities need no privilege, and no VMM runs without
//! them. The other confinement mechanisms are probed once, and enabled where the host supports them.

mod cgroups;
mod files;
mod jail;
mod role;
mod seccomp;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use landlock::{AccessFs, BitFlags};
use rustix::{
    process::{Resource, Rlimit},
    thread::{CapabilitySet, CapabilitySets, CpuSet},
};
use seccompiler::BpfProgram;
use space_core::{Context, Error, ErrorKind, Resources, Result, Wall, random};

pub(crate) use self::files::{LISTEN, READ, RESIZE, WRITE};
pub use self::role::Role;
use self::{
    cgroups::{Controller, Place},
    files::{Rules, Sealed},
    jail::{Jail, User},
};

const MAX_DESCRIPTORS: u64 = 512;

/// The kinds of confinement that this host allows, and why it lacks the others.
#[derive(Debug)]
pub struct Walls {
    jail: Result<User>,
    cgroups: [(Controller, Result<Place>); 2],
}

impl Walls {
    /// Runs `program --version`, which must succeed, to find the best confinement that works. This blocks.
    pub fn probe(program: &Path, role: Role) -> Result<Self> {
        Rules::new(&[], role)?.seal()?;
        // Not only to build the jail: another user's process must be read, signalled and connected to.
        let needed = CapabilitySet::SYS_PTRACE | CapabilitySet::KILL | CapabilitySet::CHOWN;
        let held = rustix::thread::capabilities(None).map_err(io::Error::from)?.effective;
        let own = held.contains(needed | CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER);
        let jail = match own && probe_jail(program, role, User::Own).is_ok() {
            true => Ok(User::Own),
            false => probe_jail(program, role, User::Runtime).map(|()| User::Runtime),
        };
        Ok(Self {
            jail,
            cgroups: [Controller::Memory, Controller::Cpu].map(|it| (it, Place::find(it))),
        })
    }

    /// How this host provides `wall`, or why it cannot.
    pub(crate) fn examine(&self, wall: Wall) -> Result<&'static str> {
        let needs =
            |what: &str, remedy| Err(Error::new(ErrorKind::HostSetup, what).with_remedy(remedy));
        let root = "run as root, with all its capabilities";
        match (wall, self.jail.clone()) {
            (Wall::Seccomp, _) => Ok("refuses the network and other processes"),
            (Wall::NoCapabilities, _) => Ok("all are dropped"),
            (Wall::Landlock, _) => Ok("allows a VMM its own files"),
            (Wall::DiskRateLimit, _) => Ok("by the VMM's own limiter"),
            (Wall::Namespaces, jail) => jail.map(|_| "of mounts, network, IPC and host name"),
            (Wall::OwnUser, Ok(User::Own)) => Ok("one for each VMM"),
            (Wall::OwnUser, _) => needs("VMMs run as the runtime's user", root),
            // The kernel counts threads by user and namespace, and does not hold root to the count.
            (Wall::ProcessLimit, Ok(user))
                if user == User::Own || !rustix::process::getuid().is_root() =>
            {
                Ok("no process, and few threads")
            }
            (Wall::ProcessLimit, _) => needs(
                "a VMM can start no process, but any number of threads",
                "run as root with all its capabilities, or as another user with user namespaces",
            ),
            (wall, _) => match self.cgroups.iter().find(|(it, _)| it.wall() == wall) {
                Some((_, place)) => place.clone().map(|_| "by a cgroup"),
                None => needs("this backend does not have it", "use another backend"),
            },
        }
    }

    /// Each kind of confinement for a program in `role`, and how this host provides it or why it cannot.
    pub fn inspect(&self, role: Role) -> Vec<(&'static str, Result<String>)> {
        let examine = |wall: Wall| match (wall, role) {
            (Wall::Seccomp, Role::UserKernel) => Ok("refuses the network"),
            (Wall::ProcessLimit, Role::UserKernel) => {
                self.examine(wall).map(|_| "threads in proportion to the guest's memory")
            }
            _ => self.examine(wall),
        };
        let walls = Wall::ALL.iter().filter(|it| **it != Wall::DiskRateLimit || role == Role::Vmm);
        walls.map(|wall| (wall.name(), examine(*wall).map(String::from))).collect()
    }

    /// The kinds of confinement that a program in `role` will be under.
    pub fn active(&self, role: Role) -> Vec<Wall> {
        let found = self.inspect(role).into_iter().filter(|(_, outcome)| outcome.is_ok());
        found.filter_map(|(name, _)| name.parse().ok()).collect()
    }

    /// The walls for one run of `program`, which has no path if it is static and in memory.
    pub(crate) fn plan(
        &self,
        program: Option<&Path>,
        role: Role,
        resources: Resources,
    ) -> Result<Plan> {
        let mut plan = Plan::new(program, role, self.jail.clone().ok())?;
        plan.limits = Limits {
            role,
            resources,
            walls: self.active(role),
            places: self.cgroups.iter().filter_map(|(_, place)| place.clone().ok()).collect(),
        };
        Ok(plan)
    }
}

fn probe_jail(program: &Path, role: Role, user: User) -> Result<()> {
    let (confinement, _) = Plan::new(Some(program), role, Some(user))?.seal()?;
    let mut command = Command::new(program);
    // SAFETY: `enter` makes system calls and nothing else, which is safe after a fork.
    unsafe { command.pre_exec(move || confinement.enter()) };
    let outcome = command.arg("--version").env_clear().output().and_then(|output| {
        let complaint = || io::Error::other(String::from_utf8_lossy(&output.stderr).trim());
        output.status.success().then_some(()).ok_or_else(complaint)
    });
    outcome.map_err(|error| {
        Error::new(ErrorKind::HostSetup, "cannot run a VMM in namespaces")
            .caused_by(error)
            .with_remedy("allow this program user namespaces, or run as root with CAP_SYS_ADMIN")
    })
}

/// The walls of a VMM that is still being given its files.
pub(crate) struct Plan {
    rules: Rules,
    jail: Option<Jail>,
    writable: Vec<File>,
    limits: Limits,
}

impl Plan {
    fn new(program: Option<&Path>, role: Role, user: Option<User>) -> Result<Self> {
        let needed = [program.map(files::needed_by).unwrap_or_default(), role.readable()].concat();
        let jail = user.map(|user| Jail::new(user, role, &needed)).transpose()?;
        Ok(Self {
            rules: Rules::new(&needed, role)?,
            jail,
            writable: Vec::new(),
            limits: Limits { role, ..Limits::default() },
        })
    }

    /// Lets the VMM open `file` again. One that it may write becomes its user's.
    pub(crate) fn allow(&mut self, file: &File, access: BitFlags<AccessFs>) -> Result<()> {
        if access.contains(WRITE) {
            self.writable.push(file.try_clone()?);
        }
        self.rules.allow(file, access)
    }

    pub(crate) fn seal(self) -> Result<(Confinement, Limits)> {
        let Self { rules, jail, writable, limits } = self;
        let rules = rules.seal()?;
        let filter = seccomp::filter(limits.role).map_err(failed)?;
        Ok((Confinement { rules, filter, jail, writable }, limits))
    }
}

pub(crate) struct Confinement {
    rules: Sealed,
    filter: BpfProgram,
    jail: Option<Jail>,
    writable: Vec<File>,
}

impl Confinement {
    /// Confines the calling process for good. It allocates nothing, so it can follow a fork.
    pub(crate) fn enter(&self) -> io::Result<()> {
        if let Some(jail) = &self.jail {
            jail.enter(&self.rules, &self.writable)?;
        }
        // With no new privileges, not even root gets its capabilities back from `exec`.
        rustix::thread::set_no_new_privs(true)?;
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        rustix::thread::set_capabilities(None, sets)?;
        self.rules.enforce()?;
        seccompiler::apply_filter(&self.filter).map_err(|_| io::Error::last_os_error())
    }
}

/// How much of the host a VMM may use.
#[derive(Clone, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) role: Role,
    resources: Resources,
    places: Vec<Place>,
    pub(crate) walls: Vec<Wall>,
}

impl Limits {
    /// Lowers the limits of the calling process. It allocates nothing.
    pub(crate) fn lower(&self) -> io::Result<()> {
        let Self { role, resources, walls, .. } = self;
        let threads = walls.contains(&Wall::ProcessLimit);
        let limits = [
            (Resource::Core, 0),
            (Resource::Nofile, MAX_DESCRIPTORS),
            (Resource::Fsize, role.file_limit(*resources)),
            (Resource::Nproc, role.thread_limit(*resources)),
        ];
        for (resource, limit) in limits.into_iter().filter(|it| it.0 != Resource::Nproc || threads)
        {
            let limit = rustix::process::getrlimit(resource).maximum.unwrap_or(limit).min(limit);
            let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
            rustix::process::setrlimit(resource, limit)?;
        }
        Ok(())
    }

    /// Makes its cgroups, and returns the files by which a process enters them. This blocks.
    pub(crate) fn make_cgroups(&self, name: &str) -> Result<Vec<File>> {
        let make = |place: &Place| place.make(name, self.role, self.resources);
        let entrances = self.places.iter().map(make).collect::<io::Result<_>>();
        entrances.context(|| "cannot make a cgroup")
    }

    /// The directories to remove once the process is gone.
    pub(crate) fn cgroups(&self, name: &str) -> Vec<PathBuf> {
        self.places.iter().map(|place| place.group(name)).collect()
    }

    /// With no cgroup, a user kernel is kept to as many processors as its guest has. Those are picked at random.
    pub(crate) fn processors(&self) -> Option<CpuSet> {
        let is_needed = self.role == Role::UserKernel && !self.walls.contains(&Wall::CpuLimit);
        let allowed = rustix::thread::sched_getaffinity(None).ok().filter(|_| is_needed)?;
        let all = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)));
        let first = usize::from(u16::from_le_bytes(random())) % all.len().max(1);
        let mut picked = CpuSet::new();
        let in_turn = all.iter().cycle().skip(first);
        in_turn.take(self.resources.cpus().try_into().ok()?).for_each(|cpu| picked.set(*cpu));
        Some(picked)
    }
}

fn checked(outcome: libc::c_long) -> io::Result<()> {
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn failed(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::HostSetup, "cannot confine the VMM").caused_by(error)
}
