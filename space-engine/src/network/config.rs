//! The operator's network settings, which follow `config.toml` in the home unless they are given in Rust.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use space_core::{Context, Error, ErrorKind, Registries, Result, blocking};
use space_net::{Gateway, Hooks, Network};

use crate::questions::{Providers, Questions};

/// How long the file must stay unchanged to be applied, as an editor may still be writing it.
const DEBOUNCE: Duration = Duration::from_millis(50);

type Stamp = Option<(u64, u64, i64, i64)>;

/// The file, as it was last seen, and what came of reading it.
#[derive(Debug)]
struct ConfigFile {
    path: PathBuf,
    stamp: Stamp,
    /// Whether it was ever non-empty. If so, an empty file is an error and does not lift the ceiling.
    had_content: bool,
    outcome: Result<()>,
}

fn stamp(path: &Path) -> Stamp {
    fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn is_empty(stamp: Stamp) -> bool {
    stamp.is_none_or(|(_, length, ..)| length == 0)
}

impl ConfigFile {
    async fn open(home: &Path) -> Result<(Self, Network)> {
        let path = home.join("config.toml");
        let file = Self { stamp: stamp(&path), path, had_content: false, outcome: Ok(()) };
        file.read().await.map(|network| (file, network))
    }

    async fn read(&self) -> Result<Network> {
        let path = self.path.clone();
        blocking(move || match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
                Ok(Network::new())
            }
            content => {
                let content = content.context(|| format!("cannot read {}", path.display()))?;
                Network::from_toml(content, path.with_file_name(""))
                    .map_err(|error| error.during(path.display()))
            }
        })
        .await
    }
}

/// Reports a mistake in the `config.toml` of a home.
pub async fn check_config_file(home: &Path) -> Result<()> {
    Gateway::check(ConfigFile::open(home).await?.1).await
}

/// The gateway, and the source of its settings.
#[derive(Debug)]
pub struct NetworkConfig {
    pub(crate) gateway: Arc<Gateway>,
    /// `None` if the settings were given in Rust.
    file: tokio::sync::Mutex<Option<ConfigFile>>,
    pub(crate) questions: Arc<Questions>,
}

impl NetworkConfig {
    /// Starts a gateway. With no `network`, it follows the file in `home`.
    pub async fn open(home: &Path, network: Option<Network>, mut hooks: Hooks) -> Result<Self> {
        let questions = Arc::<Questions>::default();
        let providers = Providers { own: hooks.credentials.take(), questions: questions.clone() };
        hooks.credentials = Some(Arc::new(providers));
        let (file, network) = match network {
            Some(network) => (None, network),
            None => ConfigFile::open(home).await.map(|(file, network)| (Some(file), network))?,
        };
        let gateway = Gateway::new(network, hooks, home.join("audit")).await?;
        Ok(Self { gateway, file: file.into(), questions })
    }

    /// Reloads the file if it has changed. While it is invalid, this returns the error, and the
    /// previous settings stay in effect.
    pub(crate) async fn reload(&self) -> Result<()> {
        let mut file = self.file.lock().await;
        let Some(file) = &mut *file else { return Ok(()) };
        loop {
            let now = stamp(&file.path);
            if now == file.stamp && file.outcome.is_ok() {
                return Ok(());
            }
            file.had_content |= !is_empty(file.stamp);
            let network = match file.had_content && is_empty(now) {
                true => Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("{} is gone or empty", file.path.display()),
                )
                .with_remedy("to drop its settings, leave a comment in it")),
                false => file.read().await,
            };
            tokio::time::sleep(DEBOUNCE).await;
            if now == stamp(&file.path) {
                let outcome = async { self.gateway.configure(network?).await }.await;
                if let Some(error) = outcome.as_ref().err().filter(|_| now != file.stamp) {
                    tracing::warn!(%error, "cannot reload config.toml; keeping the previous settings");
                }
                file.stamp = now;
                file.outcome = outcome.clone();
                return outcome;
            }
        }
    }

    /// The settings for pulling images, from the last version of the file that had no mistake.
    pub(crate) async fn registries(&self) -> Registries {
        let _ = self.reload().await;
        self.gateway.registries()
    }

    /// Replaces the settings, and stops following the file.
    pub async fn configure(&self, network: Network) -> Result<()> {
        let mut file = self.file.lock().await;
        self.gateway.configure(network).await.map(|()| *file = None)
    }
}
