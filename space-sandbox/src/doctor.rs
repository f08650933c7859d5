use std::path::Path;

use serde::Serialize;
use space_core::{Result, Wall};
use space_vmm::{Backend, Host};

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

pub(crate) fn examine(
    host: &Host,
    home: &Path,
    backend: Backend,
    required: &[Wall],
    config: Option<Result<()>>,
) -> Vec<Finding> {
    let open = |kept: tempfile::TempDir| Ok(host.open(kept.path())?.info().to_string());
    let chosen = tempfile::tempdir().map_err(Into::into).and_then(open);
    let config = config.map(|read| ("config.toml", read.map(|()| "has no mistake".to_owned())));
    let checks = host.inspect().into_iter().chain(space_store::inspect(home)).chain(config);
    let finding = |(subject, outcome): (&str, Result<String>)| {
        let optional = match subject {
            "kvm" | "firecracker" => backend != Backend::Firecracker,
            "qemu" => backend != Backend::Qemu,
            "storage" | "favordynmods" | "nx_huge_pages" | "aslr" => true,
            _ => subject.parse().is_ok_and(|it| it != Wall::Landlock && !required.contains(&it)),
        };
        let (severity, detail, remedy) = match outcome {
            Ok(detail) => (Severity::Ok, detail, None),
            Err(error) => (
                if optional { Severity::Warning } else { Severity::Error },
                error.message().to_owned(),
                error.remedy().map(String::from),
            ),
        };
        Finding { subject: subject.to_owned(), severity, detail, remedy }
    };
    checks.chain([("backend", chosen)]).map(finding).collect()
}
