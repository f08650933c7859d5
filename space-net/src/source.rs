//! The built-in ways to get a secret.

use std::{
    collections::BTreeMap,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use async_trait::async_trait;
use serde::Deserialize;
use space_core::{
    Context, Credentials, Error, ErrorKind, Name, Result, Secret, SecretRequest, blocking,
};
use zeroize::Zeroizing;

const COMMAND_TTL: Duration = Duration::from_secs(300);

/// Where the operator keeps a secret. White space round the value is dropped.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
#[must_use]
pub struct SecretSource {
    place: Place,
    ttl: Duration,
    namespaces: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum Place {
    Variable(String),
    File(PathBuf),
    /// With the directory to run it in.
    Command(Vec<String>, PathBuf),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    env: Option<String>,
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
    #[serde(default, with = "humantime_serde")]
    ttl: Option<Duration>,
    namespaces: Option<Vec<String>>,
}

impl TryFrom<Written> for SecretSource {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, &'static str> {
        let Written { env, file, command, ttl, namespaces } = written;
        let source = match (env, file, command) {
            (Some(name), None, None) => Self::env(name),
            (None, Some(path), None) => Self::file(path),
            (None, None, Some(argv)) if !argv.is_empty() => Self::command(argv),
            _ => return Err("a secret has one of env, file and command"),
        };
        let source = Self { ttl: ttl.unwrap_or(source.ttl), ..source };
        Ok(namespaces.into_iter().fold(source, Self::namespaces))
    }
}

impl SecretSource {
    fn at(place: Place) -> Self {
        Self { place, ttl: Duration::ZERO, namespaces: vec![Name::default().to_string()] }
    }

    /// A variable of the runtime's process.
    pub fn env(name: impl Into<String>) -> Self {
        Self::at(Place::Variable(name.into()))
    }

    /// A file, which is read for each request.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self::at(Place::File(path.into()))
    }

    /// What a program prints, which is kept for 5 minutes. It has 30 seconds.
    pub fn command(argv: impl IntoIterator<Item: Into<String>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        Self::at(Place::Command(argv, ".".into())).ttl(COMMAND_TTL)
    }

    /// How long a value is kept.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    /// The namespaces whose policies can use it, where `*` is all. By default that is `default` alone.
    pub fn namespaces(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { namespaces: names.into_iter().map(Into::into).collect(), ..self }
    }

    pub(crate) fn serves(&self, namespace: &str) -> bool {
        self.namespaces.iter().any(|name| name == "*" || name == namespace)
    }

    pub(crate) fn anchor(&mut self, directory: &Path) {
        match &mut self.place {
            Place::File(path) | Place::Command(_, path) => *path = directory.join(&path),
            Place::Variable(_) => {}
        }
    }

    async fn read(&self) -> Result<Vec<u8>> {
        match self.place.clone() {
            Place::Variable(name) => {
                std::env::var_os(&name).map(OsStringExt::into_vec).ok_or_else(|| {
                    Error::new(ErrorKind::NotFound, format!("the runtime has no variable {name}"))
                })
            }
            Place::File(path) => {
                blocking(move || {
                    std::fs::read(&path).context(|| format!("cannot read {}", path.display()))
                })
                .await
            }
            Place::Command(argv, directory) => {
                let program = argv.first().map_or("", String::as_str);
                let mut command = tokio::process::Command::new(program);
                // Its standard error may have the secret in it.
                command.args(argv.iter().skip(1)).stdin(Stdio::null()).stderr(Stdio::null());
                let child = command
                    .stdout(Stdio::piped())
                    .current_dir(directory)
                    .kill_on_drop(true)
                    .spawn();
                let output =
                    child.context(|| format!("cannot run {program}"))?.wait_with_output().await?;
                match output.status.success() {
                    true => Ok(output.stdout),
                    false => Err(Error::new(
                        ErrorKind::CommandFailed,
                        format!("{program} failed ({})", output.status),
                    )),
                }
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub(crate) struct Sources(pub(crate) BTreeMap<String, SecretSource>);

#[async_trait]
impl Credentials for Sources {
    async fn fetch(&self, request: &SecretRequest) -> Result<Option<Secret>> {
        let Some(source) = self.0.get(&request.name) else { return Ok(None) };
        let content = Zeroizing::new(source.read().await?);
        let value = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content).trim_ascii();
        Ok(Some(Secret::new(value).valid_for(source.ttl)))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::conformance::{CREDENTIALS, Provider};

    #[tokio::test]
    async fn each_source_conforms() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("token");
        let mut sources = [
            SecretSource::env("SPACE_TEST_TOKEN"),
            SecretSource::file("token"),
            SecretSource::command(["cat", "token"]),
        ];
        for source in &mut sources {
            source.anchor(directory.path());
            let path = path.clone();
            let sources = Sources([("T".into(), source.clone())].into());
            let provider = Provider::new(Arc::new(sources), "T", move |value| {
                // SAFETY: no test of this crate reads the environment but through `std`, which locks it.
                unsafe { std::env::set_var("SPACE_TEST_TOKEN", value) };
                Ok(std::fs::write(&path, format!("\u{feff}{value}\r\n"))?)
            });
            for case in CREDENTIALS {
                case.run(provider.clone()).await.unwrap();
            }
        }
    }

    #[tokio::test]
    async fn a_failure_names_its_cause_and_not_what_was_printed() {
        let failing = SecretSource::command(["sh", "-c", "echo hunter2; echo hunter2 >&2; exit 3"]);
        assert_eq!(failing.read().await.unwrap_err().message(), "sh failed (exit status: 3)");
        let missing = SecretSource::file("/no/such/file").read().await.unwrap_err();
        assert!(missing.message().starts_with("cannot read /no/such/file: No such file"));
    }
}
