use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
};

use semver::Version;
use space_core::{Isolation, IsolationLevel, Progress, Result, Wall, blocking};

use crate::{
    firecracker::{self, Firecracker},
    kernel::Kernel,
    kvm,
    programs::find_program,
    qemu::{self, Qemu},
    setup, tuning,
    walls::{Role, Walls},
};

const FIRECRACKER: &str = "SPACE_FIRECRACKER";

/// The VMMs that this machine, with the tools in a directory, can run. What is not async blocks.
///
/// `SPACE_FIRECRACKER` and `SPACE_QEMU` name those programs. Otherwise Firecracker is looked for
/// among the tools, and both on `PATH`.
#[derive(Clone, Debug)]
pub struct Vmms {
    tools: PathBuf,
}

impl Vmms {
    /// `tools` is where the methods that get something put it.
    pub fn new(tools: PathBuf) -> Self {
        Self { tools }
    }

    /// Fails unless the built-in backends run on this kind of processor.
    pub fn check_processor() -> Result<()> {
        kvm::check_processor()
    }

    /// Whether KVM can run a stock kernel.
    pub fn has_kvm() -> bool {
        kvm::probe().is_ok()
    }

    /// Firecracker, which keeps its program in `kept`.
    pub fn firecracker(&self, kept: &Path) -> Result<Arc<dyn Isolation>> {
        let (program, version) = kvm::probe().and_then(|()| self.find_firecracker())?;
        Ok(Arc::new(Firecracker::new(&program, &version, self.kernel()?, kept)?))
    }

    /// QEMU: with KVM where that works, and emulated otherwise.
    pub fn qemu(&self) -> Result<Arc<dyn Isolation>> {
        let level =
            if Self::has_kvm() { IsolationLevel::Hardware } else { IsolationLevel::Emulated };
        let (program, version) = find_qemu()?;
        Ok(Arc::new(Qemu::new(program, &version, self.kernel()?, level)?))
    }

    /// Whether a host with KVM should use Firecracker. One that was named is never passed over in silence.
    pub fn prefers_firecracker(&self) -> bool {
        let is_missing = |error| tracing::info!(%error, "there is no Firecracker to use");
        env::var_os(FIRECRACKER).is_some()
            || self.find_firecracker().map_err(is_missing).is_ok()
            || find_qemu().is_err()
    }

    /// Each thing that they need, and what was found or what is wrong.
    pub fn inspect(&self) -> Vec<(&'static str, Result<String>)> {
        let found =
            |(program, version): (PathBuf, _)| format!("{version} at {}", program.display());
        vec![
            ("kvm", kvm::probe().map(|()| "runs a guest".into())),
            ("firecracker", self.find_firecracker().map(found)),
            ("qemu", find_qemu().map(found)),
            ("kernel", self.kernel().map(|kernel| kernel.image().display().to_string())),
        ]
    }

    /// The same for the confinement of one of them, and for the host's settings that bear on its speed.
    pub fn inspect_running(&self, is_firecracker: bool) -> Vec<(&'static str, Result<String>)> {
        let program = if is_firecracker { self.find_firecracker() } else { find_qemu() };
        let mut findings = match program.map(|(program, _)| Walls::probe(&program, Role::Vmm)) {
            Ok(Ok(walls)) => walls.inspect(Role::Vmm),
            Ok(Err(error)) => vec![(Wall::Landlock.name(), Err(error))],
            Err(_) => Vec::new(),
        };
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        findings.extend(
            Self::has_kvm().then(|| tuning::inspect(is_firecracker, read)).into_iter().flatten(),
        );
        findings
    }

    /// Whether there is a guest kernel among the tools.
    pub fn has_kernel(&self) -> bool {
        self.kernel().is_ok()
    }

    /// Gets a guest kernel if there is none. With `source`, installs that one in place of any other.
    pub async fn get_kernel(&self, source: Option<&Path>, progress: &Progress) -> Result<()> {
        if source.is_some() || !self.has_kernel() {
            setup::kernel(source, &self.tools.join("kernel"), progress).await?;
        }
        Ok(())
    }

    /// Gets Firecracker, unless there is one or one was named.
    pub async fn get_firecracker(&self, progress: &Progress) -> Result<()> {
        let vmms = self.clone();
        if env::var_os(FIRECRACKER).is_some()
            || blocking(move || vmms.find_firecracker()).await.is_ok()
        {
            return Ok(());
        }
        let remedy = format!("name a Firecracker in {FIRECRACKER}, or use QEMU");
        let installed = setup::firecracker(&self.tools.join("firecracker"), progress).await;
        installed.map_err(|error| error.with_remedy(remedy))
    }

    fn kernel(&self) -> Result<Kernel> {
        Kernel::open(&self.tools.join("kernel"))
    }

    fn find_firecracker(&self) -> Result<(PathBuf, Version)> {
        let own = self.tools.join("firecracker");
        let default = if own.exists() { &own } else { Path::new("firecracker") };
        let program = find_program(FIRECRACKER, default, "run `space setup`")?;
        Ok((program.clone(), firecracker::version(&program)?))
    }
}

fn find_qemu() -> Result<(PathBuf, Version)> {
    let program = find_program("SPACE_QEMU", Path::new("qemu-system-x86_64"), qemu::REMEDY)?;
    Ok((program.clone(), qemu::version(&program)?))
}
