//! Where the repositories of workspaces are kept.

use std::{fmt, path::Path};

use async_trait::async_trait;
use space_core::{Name, Result};
use space_git::Repository;

/// Keeps repositories. By default each is a directory in the home.
#[async_trait]
pub trait RepositoryStore: fmt::Debug + Send + Sync {
    /// Opens the repository at `path`, or the one that [`share`](Self::share) gave this `id`.
    async fn open(&self, _namespace: &Name, path: &Path, _id: Option<&Name>) -> Result<Repository> {
        Repository::open(path).await
    }

    /// Takes over the new repository of the workspace `document`, and gives its id. With `None` it
    /// stays where it is.
    async fn share(
        &self,
        _namespace: &Name,
        _document: &str,
        _new: &Repository,
    ) -> Result<Option<Name>> {
        Ok(None)
    }

    /// Whether other hosts use the repositories too.
    fn is_shared(&self) -> bool {
        false
    }

    /// Fails while this host may not pull from or push to an upstream.
    fn check_upstream_allowed(&self) -> Result<()> {
        Ok(())
    }

    /// Removes this host's copies of shared repositories, apart from those whose ids are `in_use`.
    async fn evict_copies(&self, _in_use: &(dyn Fn() -> Vec<Name> + Sync)) -> Result<()> {
        Ok(())
    }
}
