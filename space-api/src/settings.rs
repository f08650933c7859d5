//! The environment, user and directory of commands, and the sizes of a VM.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Resources, Result, Size};
use space_protocol::message::Actor;

/// What commands and file calls start with. An image's settings yield to a template's, those to a
/// sandbox's, and those to a command's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "the fields are those of an OCI image")]
pub struct Settings {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub shell: Option<Vec<String>>,
    /// Used only by a Dockerfile's `CMD`.
    pub entrypoint: Option<Vec<String>>,
}

impl Settings {
    /// Lays `over` on top of these.
    pub fn apply(&mut self, over: Self) -> Result<()> {
        for (name, value) in &over.env {
            check_variable(name.as_bytes(), value.as_bytes())?;
        }
        self.env.extend(over.env);
        self.user = over.user.or(self.user.take());
        self.entrypoint = over.entrypoint.or(self.entrypoint.take());
        self.shell = over.shell.or(self.shell.take());
        if let Some(workdir) = over.workdir {
            self.workdir = Some(self.resolve(workdir).to_string_lossy().into_owned());
        }
        Ok(())
    }

    /// `path`, taken from the working directory.
    pub fn resolve(&self, path: impl AsRef<std::path::Path>) -> std::path::PathBuf {
        std::path::Path::new("/").join(self.workdir.as_deref().unwrap_or("")).join(path)
    }

    /// The program and arguments that run a shell line, up to that line.
    pub fn shell(&self) -> Vec<String> {
        self.shell.clone().unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()])
    }

    pub(crate) fn actor(&self, user: Option<&str>) -> Actor {
        let user = user.or(self.user.as_deref()).map(String::from);
        Actor { user, cwd: self.workdir.clone().map(Into::into), privileged: false }
    }
}

pub(crate) fn check_variable(name: &[u8], value: &[u8]) -> Result<()> {
    if name.is_empty() || name.contains(&b'=') || name.contains(&0) || value.contains(&0) {
        let message = format!("\"{}\" cannot be an environment variable", name.escape_ascii());
        return Err(Error::new(ErrorKind::InvalidInput, message)
            .with_remedy("give it a name without '=', and keep NUL out of name and value"));
    }
    Ok(())
}

/// The sizes that a caller has chosen.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(missing_docs, reason = "the fields are those of `Resources`")]
pub struct Sizes {
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

impl Sizes {
    /// `base`, with the sizes that are chosen here.
    pub fn over(self, base: Resources) -> Result<Resources> {
        Resources::new(
            self.cpus.unwrap_or(base.cpus()),
            self.memory.unwrap_or(base.memory()),
            self.disk.unwrap_or(base.disk()),
        )
    }
}
