//! Checks whether the host can run sandboxes with a runtime's settings.

use serde::Serialize;
use space_core::{Result, Wall, blocking};

use super::{Backend, RuntimeBuilder, built_in::Check};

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
        let (mut checks, backend) = match &self.isolation {
            Some(own) => (Vec::new(), self.check_backend(&**own).map(|()| own.clone())),
            None => self.built_in_of_home().await?.inspect().await?,
        };
        let home = self.home_path()?;
        match &self.storage {
            Some(own) => checks.push(("storage", Ok(own.info().name.clone()))),
            None => checks.extend(blocking(move || space_store::inspect(&home)).await),
        }
        let is_gvisor = self.backend == Backend::Gvisor
            || backend
                .as_ref()
                .is_ok_and(|it| it.info().name.parse().ok() == Some(Backend::Gvisor));
        let backend = ("backend", backend.map(|it| it.info().to_string()));
        checks.retain(|(subject, _)| !(is_gvisor && *subject == "kernel"));
        let checks = checks.into_iter().chain(config).chain([backend]);
        Ok(checks.map(|check| self.finding(check, is_gvisor)).collect())
    }

    /// Whether sandboxes run without it.
    fn is_optional(&self, subject: &str, is_gvisor: bool) -> bool {
        match subject {
            "kvm" | "firecracker" => self.backend != Backend::Firecracker,
            "qemu" => self.backend != Backend::Qemu,
            "gvisor" => !is_gvisor,
            "storage" | "favordynmods" | "nx_huge_pages" | "aslr" => true,
            _ => subject
                .parse()
                .is_ok_and(|it| it != Wall::Landlock && !self.required_walls.contains(&it)),
        }
    }

    fn finding(&self, (subject, outcome): Check, is_gvisor: bool) -> Finding {
        match outcome {
            Ok(detail) => {
                Finding { subject: subject.into(), severity: Severity::Ok, detail, remedy: None }
            }
            Err(error) => Finding {
                subject: subject.into(),
                severity: if self.is_optional(subject, is_gvisor) {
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
