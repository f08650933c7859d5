use std::{
    env, fmt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use semver::Version;
use space_core::{Error, ErrorKind, Isolation, IsolationLevel, Progress, Result, Wall, blocking};

use crate::{
    firecracker::{self, Firecracker},
    kernel::Kernel,
    kvm,
    qemu::{self, Qemu},
    setup, tuning,
    walls::Walls,
};

/// Which VMM runs the sandboxes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// Firecracker where it is installed and KVM works, and QEMU otherwise.
    #[default]
    Auto,
    /// Firecracker, which needs KVM.
    Firecracker,
    /// QEMU: with KVM where that works, and emulated otherwise.
    Qemu,
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let all = [Self::Auto, Self::Firecracker, Self::Qemu];
        all.into_iter().find(|backend| text.eq_ignore_ascii_case(&backend.to_string())).ok_or_else(
            || {
                Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a backend"))
                    .with_remedy("use auto, firecracker or qemu")
            },
        )
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        })
    }
}

/// What this machine, with the tools in a directory, can run.
///
/// `SPACE_FIRECRACKER` and `SPACE_QEMU` name those programs. Otherwise Firecracker is looked for
/// among the tools, and both on `PATH`.
#[derive(Clone, Debug)]
pub struct Host {
    tools: PathBuf,
    backend: Backend,
}

impl Host {
    /// `tools` is where [`setup`](Self::setup) puts what it gets.
    pub fn new(tools: PathBuf, backend: Backend) -> Self {
        Self { tools, backend }
    }

    /// The backend. One that keeps its program puts it in `kept`, in a directory that has the hex
    /// digits of [`program`](space_core::IsolationInfo::program) for a name. This blocks.
    pub fn open(&self, kept: &Path) -> Result<Arc<dyn Isolation>> {
        kvm::check_processor()?;
        let kvm = kvm::probe();
        if self.backend != Backend::Qemu {
            match kvm.clone().and_then(|()| self.firecracker()) {
                Ok((program, version)) => {
                    return Ok(Arc::new(Firecracker::new(
                        &program,
                        &version,
                        self.kernel()?,
                        kept,
                    )?));
                }
                // Never fall back to QEMU silently if Firecracker was requested explicitly.
                Err(error)
                    if self.backend == Backend::Firecracker
                        || kvm.is_ok()
                            && (env::var_os(FIRECRACKER).is_some() || qemu().is_err()) =>
                {
                    return Err(error);
                }
                Err(error) => tracing::info!(%error, "using QEMU, not Firecracker"),
            }
        }
        let level = if kvm.is_ok() { IsolationLevel::Hardware } else { IsolationLevel::Emulated };
        let (program, version) = qemu()?;
        Ok(Arc::new(Qemu::new(program, &version, self.kernel()?, level)?))
    }

    /// Each thing that a backend needs, and what was found or what is wrong. This blocks.
    pub fn inspect(&self) -> Vec<(&'static str, Result<String>)> {
        let found =
            |(program, version): (PathBuf, _)| format!("{version} at {}", program.display());
        let kvm = kvm::probe();
        let firecracker = self.firecracker();
        let qemu = qemu();
        let usable =
            firecracker.as_ref().ok().filter(|_| kvm.is_ok() && self.backend != Backend::Qemu);
        let walls = usable.or(qemu.as_ref().ok()).map(|(program, _)| Walls::probe(program));
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        let tuning = kvm.is_ok().then(|| tuning::inspect(usable.is_some(), read));
        let mut findings = vec![
            ("kvm", kvm.map(|()| "runs a guest".into())),
            ("firecracker", firecracker.map(found)),
            ("qemu", qemu.map(found)),
            ("kernel", self.kernel().map(|kernel| kernel.image().display().to_string())),
        ];
        match walls {
            Some(Ok(walls)) => findings.extend(
                Wall::ALL.iter().map(|wall| (wall.name(), walls.examine(*wall).map(String::from))),
            ),
            Some(Err(error)) => findings.push((Wall::Landlock.name(), Err(error))),
            None => {}
        }
        findings.extend(tuning.into_iter().flatten());
        findings
    }

    /// Gets what is missing: a guest kernel, and Firecracker if it could run here. With `kernel`,
    /// installs that one in place of any other.
    pub async fn setup(&self, kernel: Option<&Path>, progress: &Progress) -> Result<()> {
        kvm::check_processor()?;
        if kernel.is_some() || self.kernel().is_err() {
            setup::kernel(kernel, &self.tools.join("kernel"), progress).await?;
        }
        let host = self.clone();
        let lacks_firecracker = move || {
            let wanted = host.backend == Backend::Firecracker
                || host.backend == Backend::Auto && kvm::probe().is_ok();
            wanted && env::var_os(FIRECRACKER).is_none() && host.firecracker().is_err()
        };
        if blocking(lacks_firecracker).await {
            setup::firecracker(&self.tools.join("firecracker"), progress).await.map_err(
                |error| {
                    error.with_remedy(format!("name a Firecracker in {FIRECRACKER}, or use QEMU"))
                },
            )?;
        }
        Ok(())
    }

    fn kernel(&self) -> Result<Kernel> {
        Kernel::open(&self.tools.join("kernel"))
    }

    fn firecracker(&self) -> Result<(PathBuf, Version)> {
        let own = self.tools.join("firecracker");
        let default = if own.exists() { &own } else { Path::new("firecracker") };
        let program = find(FIRECRACKER, default, "run `space setup`")?;
        Ok((program.clone(), firecracker::version(&program)?))
    }
}

const FIRECRACKER: &str = "SPACE_FIRECRACKER";

fn qemu() -> Result<(PathBuf, Version)> {
    let program = find("SPACE_QEMU", Path::new("qemu-system-x86_64"), qemu::REMEDY)?;
    Ok((program.clone(), qemu::version(&program)?))
}

fn find(variable: &str, default: &Path, remedy: &str) -> Result<PathBuf> {
    let named = env::var_os(variable).map(PathBuf::from);
    let name = named.as_deref().unwrap_or(default);
    which::which(name).ok().and_then(|path| path.canonicalize().ok()).ok_or_else(|| {
        Error::new(ErrorKind::HostSetup, format!("cannot find the program {}", name.display()))
            .with_remedy(if named.is_some() {
                format!("correct {variable}")
            } else {
                remedy.into()
            })
    })
}
