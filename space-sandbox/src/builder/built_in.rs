//! The built-in backends: which of them a host uses, and what it must get for that.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use space_core::{Error, ErrorKind, Isolation, Progress, Result, blocking};
use space_gvisor::{Gvisor, Runsc};
use space_vmm::Vmms;

/// What runs the sandboxes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// Where KVM works, Firecracker if it is installed. Without KVM, gVisor if it can run. Otherwise QEMU.
    #[default]
    Auto,
    /// Firecracker, which needs KVM.
    Firecracker,
    /// QEMU: with KVM where that works, and emulated otherwise.
    Qemu,
    /// gVisor, a kernel in user space, which needs no KVM.
    Gvisor,
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let all = [Self::Auto, Self::Firecracker, Self::Qemu, Self::Gvisor];
        all.into_iter().find(|backend| text.eq_ignore_ascii_case(&backend.to_string())).ok_or_else(
            || {
                Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a backend"))
                    .with_remedy("use auto, firecracker, qemu or gvisor")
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
            Self::Gvisor => "gvisor",
        })
    }
}

impl Backend {
    /// Opens it by itself, as for a backend of your own that wraps it.
    ///
    /// `tools` has what [`setup`](crate::RuntimeBuilder::setup) gets, and `programs` is that directory of the home.
    pub async fn open(self, tools: &Path, programs: &Path) -> Result<Arc<dyn Isolation>> {
        BuiltIn { tools: tools.into(), chosen: self, last: None, needs_vm: false }
            .open(programs)
            .await
    }
}

/// What was looked at, and what was found or is wrong.
pub(super) type Check = (&'static str, Result<String>);

#[derive(Clone, Debug)]
pub(super) struct BuiltIn {
    pub(super) tools: PathBuf,
    pub(super) chosen: Backend,
    /// The one that the home last ran on.
    pub(super) last: Option<Backend>,
    /// Whether something is required that gVisor lacks.
    pub(super) needs_vm: bool,
}

impl BuiltIn {
    fn vmms(&self) -> Vmms {
        Vmms::new(self.tools.clone())
    }

    /// The one to use, or `Auto` for gVisor if that can run and QEMU if not. This blocks.
    ///
    /// A home changes its backend by itself only for hardware virtualization.
    fn preferred(&self) -> Backend {
        match self.chosen {
            Backend::Auto if !Vmms::has_kvm() => match self.last {
                Some(last @ (Backend::Qemu | Backend::Gvisor)) => last,
                _ if self.needs_vm => Backend::Qemu,
                // One that was named is never passed over in silence.
                _ if Runsc::is_named() => Backend::Gvisor,
                _ => Backend::Auto,
            },
            Backend::Auto if self.vmms().prefers_firecracker() => Backend::Firecracker,
            Backend::Auto => Backend::Qemu,
            chosen => chosen,
        }
    }

    async fn gvisor(&self, programs: &Path) -> Result<Gvisor> {
        let tools = self.tools.clone();
        let programs = programs.to_owned();
        blocking(move || Gvisor::new(&Runsc::find(&tools)?, &programs)).await
    }

    async fn working_gvisor(&self, programs: &Path) -> Result<Gvisor> {
        let gvisor = self.gvisor(programs).await?;
        gvisor.try_out().await.map(|()| gvisor)
    }

    pub(super) async fn open(&self, programs: &Path) -> Result<Arc<dyn Isolation>> {
        Vmms::check_processor()?;
        let this = self.clone();
        let preferred = blocking(move || this.preferred()).await;
        match preferred {
            Backend::Gvisor => return Ok(Arc::new(self.gvisor(programs).await?)),
            Backend::Auto => match self.working_gvisor(programs).await {
                Ok(gvisor) => return Ok(Arc::new(gvisor)),
                Err(error) => tracing::info!(%error, "using emulated QEMU, not gVisor"),
            },
            Backend::Firecracker | Backend::Qemu => {}
        }
        let vmms = self.vmms();
        let programs = programs.to_owned();
        let is_firecracker = preferred == Backend::Firecracker;
        blocking(move || if is_firecracker { vmms.firecracker(&programs) } else { vmms.qemu() })
            .await
    }

    /// Gets what the backend lacks. With `kernel`, it installs that one in place of any other.
    pub(super) async fn setup(&self, kernel: Option<&Path>, progress: &Progress) -> Result<()> {
        Vmms::check_processor()?;
        let vmms = self.vmms();
        let this = self.clone();
        let (preferred, has_kvm) = blocking(move || (this.preferred(), Vmms::has_kvm())).await;
        let needs_kernel = match preferred {
            Backend::Gvisor => Runsc::get(&self.tools, progress).await.map(|()| false)?,
            // Tools that have a kernel were set up before, and a download that has failed then would delay each start.
            Backend::Auto if !vmms.has_kernel() => {
                let scratch = tempfile::tempdir()?;
                let try_gvisor = async {
                    Runsc::get(&self.tools, progress).await?;
                    self.working_gvisor(scratch.path()).await
                };
                let tried = try_gvisor.await;
                tried
                    .inspect_err(|error| tracing::warn!(%error, "sandboxes will be emulated"))
                    .is_err()
            }
            _ => true,
        };
        if needs_kernel || kernel.is_some() {
            vmms.get_kernel(kernel, progress).await?;
        }
        if self.chosen == Backend::Firecracker || self.chosen == Backend::Auto && has_kvm {
            vmms.get_firecracker(progress).await?;
        }
        Ok(())
    }

    /// What each backend needs, then the confinement of the one that would be used, and last that one.
    pub(super) async fn inspect(&self) -> Result<(Vec<Check>, Result<Arc<dyn Isolation>>)> {
        let scratch = tempfile::tempdir()?;
        let opened = self.open(scratch.path()).await;
        let gvisor = self.working_gvisor(scratch.path()).await;
        let used = opened.as_ref().ok().and_then(|it| it.info().name.parse().ok());
        let this = self.clone();
        let inspect = move || {
            let mut checks = this.vmms().inspect();
            let runsc =
                gvisor.as_ref().map_err(Clone::clone).and_then(|_| Runsc::find(&this.tools));
            checks.push(("gvisor", runsc.map(|runsc| runsc.to_string())));
            checks.extend(match used.unwrap_or_else(|| this.preferred()) {
                Backend::Gvisor => gvisor.map(|gvisor| gvisor.inspect()).unwrap_or_default(),
                vmm => this.vmms().inspect_running(vmm == Backend::Firecracker),
            });
            checks
        };
        Ok((blocking(inspect).await, opened))
    }
}
