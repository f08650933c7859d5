use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Resources, Result, Size};
use space_guest::message::Actor;

/// What commands and file calls start with. An image's settings yield to a template's, those to a
/// sandbox's, and those to a command's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) user: Option<String>,
    pub(crate) workdir: Option<String>,
    pub(crate) shell: Option<Vec<String>>,
    /// Used only by a Dockerfile's `CMD`.
    pub(crate) entrypoint: Option<Vec<String>>,
}

impl Settings {
    pub(crate) fn of_image(config: space_store::Config) -> Result<Self> {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let variables = config.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        let mut settings = Self::default();
        settings.apply(Self {
            env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            user: given(config.user),
            workdir: given(config.working_dir),
            shell: config.shell.filter(|shell| !shell.is_empty()),
            entrypoint: config.entrypoint,
        })?;
        Ok(settings)
    }

    pub(crate) fn apply(&mut self, over: Self) -> Result<()> {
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
    pub(crate) fn resolve(&self, path: impl AsRef<std::path::Path>) -> std::path::PathBuf {
        std::path::Path::new("/").join(self.workdir.as_deref().unwrap_or("")).join(path)
    }

    /// The program and arguments that run a shell line, up to that line.
    pub(crate) fn shell(&self) -> Vec<String> {
        self.shell.clone().unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()])
    }

    pub(crate) fn actor(&self, user: Option<&str>) -> Actor {
        let user = user.or(self.user.as_deref()).map(String::from);
        Actor { user, cwd: self.workdir.clone().map(Into::into) }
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
pub(crate) struct Sizes {
    pub(crate) cpus: Option<u32>,
    pub(crate) memory: Option<Size>,
    pub(crate) disk: Option<Size>,
}

impl Sizes {
    pub(crate) fn over(self, base: Resources) -> Result<Resources> {
        Resources::new(
            self.cpus.unwrap_or(base.cpus()),
            self.memory.unwrap_or(base.memory()),
            self.disk.unwrap_or(base.disk()),
        )
    }
}

/// Gives a builder with a field `request.sizes` its setters.
macro_rules! size_setters {
    () => {
        /// The number of processors, from 1 to 32.
        pub fn cpus(mut self, cpus: u32) -> Self {
            self.request.sizes.cpus = Some(cpus);
            self
        }

        /// The memory, from 128 MiB to 256 GiB. The host spends only what the guest touches.
        pub fn memory(mut self, memory: space_core::Size) -> Self {
            self.request.sizes.memory = Some(memory);
            self
        }

        /// The writable disk, from 64 MiB to 4 TiB. The host spends only what the guest writes.
        pub fn disk(mut self, disk: space_core::Size) -> Self {
            self.request.sizes.disk = Some(disk);
            self
        }
    };
}
pub(crate) use size_setters;
