//! Follows `config.toml` in the home.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use space_core::{Context, Error, ErrorKind, Registries, Result, blocking};
use space_net::Network;

use super::Engine;

/// A file that an editor is writing may be incomplete for a moment.
const SETTLING: Duration = Duration::from_millis(50);

type Stamp = Option<(u64, u64, i64, i64)>;

/// The file, as it was last seen, and what came of reading it.
#[derive(Debug)]
pub(crate) struct ConfigFile {
    path: PathBuf,
    stamp: Stamp,
    /// If so, an empty file is taken for an accident, which must not lift the ceiling.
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
    pub(crate) async fn open(home: &Path) -> Result<(Self, Network)> {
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

impl Engine {
    /// Applies the file if it has changed. While it has a mistake, that is the result, and the
    /// settings from before stay.
    pub(super) async fn reload(&self) -> Result<()> {
        let mut file = self.config.lock().await;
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
            tokio::time::sleep(SETTLING).await;
            if now == stamp(&file.path) {
                let outcome = async { self.gateway.configure(network?).await }.await;
                if let Some(error) = outcome.as_ref().err().filter(|_| now != file.stamp) {
                    tracing::warn!(%error, "the settings from before stay");
                }
                (file.stamp, file.outcome) = (now, outcome.clone());
                return outcome;
            }
        }
    }

    /// The settings for pulling images, from the last version of the file that had no mistake.
    pub(crate) async fn registries(&self) -> Registries {
        let _ = self.reload().await;
        self.gateway.registries()
    }

    pub(crate) async fn configure(&self, network: Network) -> Result<()> {
        let mut file = self.config.lock().await;
        self.gateway.configure(network).await.map(|()| *file = None)
    }
}
