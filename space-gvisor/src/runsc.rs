//! Finds gVisor's program, or gets it.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use space_core::{Error, ErrorKind, Progress, Result, blocking};
use space_vmm::kit::{PackagedProgram, find_program};

const VARIABLE: &str = "SPACE_RUNSC";
const NAME: &str = "runsc";

/// The release whose sentry this backend can start and control. That interface is gVisor's own, and changes.
pub(crate) const RELEASE: &str = "20240729.0";

/// Debian's 0.0~20240729.0-4~bpo12+2, with the digest that the signed index of `bookworm-backports` has for it.
const PACKAGE: PackagedProgram<'_> = PackagedProgram::new(
    NAME,
    "0.0~20240729.0",
    "https://snapshot.debian.org/file/22dfdfc034fafe96521c363749972cb50e66038d",
    "afdde883e3876ea807e19c708d4432674a20cb10186a7a5b554d62f38ea8de46",
);

/// A `runsc` of the release that the backend needs.
#[derive(Clone, Debug)]
pub struct Runsc(PathBuf);

impl Runsc {
    /// The one that `SPACE_RUNSC` names, or else the one in `tools`, or else the one on `PATH`. This blocks.
    pub fn find(tools: &Path) -> Result<Self> {
        let own = tools.join(NAME);
        let default = if own.exists() { &own } else { Path::new(NAME) };
        let program = find_program(VARIABLE, default, "run `space --backend gvisor setup`")?;
        let unusable = |what: String| Error::new(ErrorKind::HostSetup, what);
        let output = Command::new(&program).arg("--version").output();
        let output = output.map_err(|error| {
            unusable(format!("cannot run {}", program.display())).caused_by(error)
        })?;
        let printed = String::from_utf8_lossy(&output.stdout);
        match printed.lines().next().and_then(|line| line.strip_prefix("runsc version ")) {
            Some(version) if version.ends_with(RELEASE) => Ok(Self(program)),
            version => {
                let found = version.map_or("not gVisor".into(), |it| format!("gVisor {it}"));
                Err(unusable(format!(
                    "{} is {found}, and SPACE needs {RELEASE}",
                    program.display()
                ))
                .with_remedy("`space --backend gvisor setup` gets that, and leaves this one"))
            }
        }
    }

    /// Puts one into `tools`, unless there is one to find or one was named.
    pub async fn get(tools: &Path, progress: &Progress) -> Result<()> {
        let directory = tools.to_owned();
        if Self::is_named() || blocking(move || Self::find(&directory)).await.is_ok() {
            return Ok(());
        }
        let installed = PACKAGE.install(&tools.join(NAME), progress).await;
        installed.map_err(|error| error.with_remedy(format!("name gVisor {RELEASE} in {VARIABLE}")))
    }

    /// Whether `SPACE_RUNSC` is set.
    pub fn is_named() -> bool {
        env::var_os(VARIABLE).is_some()
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl std::fmt::Display for Runsc {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{RELEASE} at {}", self.0.display())
    }
}
