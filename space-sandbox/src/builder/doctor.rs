//! Checks whether the host can run sandboxes with a runtime's settings.

use serde::Serialize;
use space_core::{Result, Wall, blocking};
use space_vmm::{Backend, Host};

use super::RuntimeBuilder;

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Severity {
    /// All is well.
    Ok,
    /// Sandboxes run, but not at their best.
    Warning,
    /// Sandboxes do not run.
    Error,
}

/// One thing that [`RuntimeBuilder::doctor`](crate::RuntimeBuilder::doctor) looked at.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was looked at, such as `kvm`.
    pub subject: String,
    /// How much it matters.
    pub severity: Severity,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub remedy: Option<String>,
}

/// What was looked at, and what was found or is wrong.
type Check = (&'static str, Result<String>);

/// Opens the built-in backend that would be chosen.
fn try_backend(host: &Host) -> Result<String> {
    let programs = tempfile::tempdir()?;
    Ok(host.open(programs.path())?.info().to_string())
}

impl RuntimeBuilder {
    /// Looks at the host, and says what it lacks and what to do about it. It changes nothing.
    ///
    /// With a backend or a storage of your own, what only the built-in ones need is left out.
    pub async fn doctor(&self) -> Result<Vec<Finding>> {
        let mut config = None;
        if self.network.is_none() {
            let read = space_engine::network::check_config_file(&self.home_path()?).await;
            config = Some(("config.toml", read.map(|()| "has no mistake".to_owned())));
        }
        let builder = self.clone();
        let checks = blocking(move || builder.run_checks(config)).await?;
        Ok(checks.into_iter().map(|check| self.finding(check)).collect())
    }

    /// This blocks.
    fn run_checks(&self, config: Option<Check>) -> Result<Vec<Check>> {
        let host = self.host()?;
        let mut checks = if self.isolation.is_none() { host.inspect() } else { Vec::new() };
        match &self.storage {
            Some(own) => checks.push(("storage", Ok(own.info().name.clone()))),
            None => checks.extend(space_store::inspect(&self.home_path()?)),
        }
        let backend = match &self.isolation {
            Some(own) => self.check_backend(&**own).map(|()| own.info().to_string()),
            None => try_backend(&host),
        };
        Ok(checks.into_iter().chain(config).chain([("backend", backend)]).collect())
    }

    /// Whether sandboxes run without it.
    fn is_optional(&self, subject: &str) -> bool {
        match subject {
            "kvm" | "firecracker" => self.backend != Backend::Firecracker,
            "qemu" => self.backend != Backend::Qemu,
            "storage" | "favordynmods" | "nx_huge_pages" | "aslr" => true,
            _ => subject
                .parse()
                .is_ok_and(|it| it != Wall::Landlock && !self.required_walls.contains(&it)),
        }
    }

    fn finding(&self, (subject, outcome): Check) -> Finding {
        match outcome {
            Ok(detail) => {
                Finding { subject: subject.into(), severity: Severity::Ok, detail, remedy: None }
            }
            Err(error) => Finding {
                subject: subject.into(),
                severity: if self.is_optional(subject) {
                    Severity::Warning
                } else {
                    Severity::Error
                },
                detail: error.message().into(),
                remedy: error.remedy().map(String::from),
            },
        }
    }
}
