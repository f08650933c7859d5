//! A repository that is a cache, of refs and objects that are kept elsewhere.

use std::{fs, io, os::unix::fs::DirBuilderExt, path::Path, sync::Arc};

use space_core::Result;

use crate::{RefStore, Repository};

/// The file that names the commits whose parents a shallow repository lacks.
const SHALLOW: &str = "shallow";

impl Repository {
    /// Makes an empty repository that follows `ref_store`.
    pub async fn mirror(path: &Path, ref_store: Arc<dyn RefStore>) -> Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let mirror = Self::at(std::path::absolute(path)?, Some(ref_store));
        mirror.git().verb("init --quiet --bare --template=").run().await.map(|_| mirror)
    }

    /// Brings a mirror up to date. Does nothing for any other repository.
    pub async fn catch_up(&self) -> Result<()> {
        match &self.0.ref_store {
            Some(ref_store) => ref_store.catch_up(self).await,
            None => Ok(()),
        }
    }

    /// Every ref that a [`RefStore`] tracks, with its target. The target of `HEAD` is a ref name.
    pub async fn refs(&self) -> Result<Vec<(String, String)>> {
        let list = self.git().verb("for-each-ref --format=%(objectname):%(refname)");
        let list = list.args(["refs/heads", "refs/tags", "refs/space"]).text().await?;
        let refs = list.lines().filter_map(|line| line.split_once(':'));
        let head = ("HEAD".into(), self.default_branch().await?.reference());
        Ok(refs.map(|(id, name)| (name.into(), id.into())).chain([head]).collect())
    }

    /// Points refs at objects that it has.
    pub async fn set_refs(&self, refs: &[(String, String)]) -> Result<()> {
        let (head, refs): (Vec<_>, Vec<_>) = refs.iter().partition(|(name, _)| name == "HEAD");
        let updates: String =
            refs.iter().map(|(name, id)| format!("update {name}\0{id}\0\0")).collect();
        let update = self.git().with_long_timeout().setting("core.filesRefLockTimeout=10000");
        update.verb("update-ref --stdin -z").input(updates).run().await?;
        for (_, branch) in head {
            self.git().verb("symbolic-ref HEAD").arg(branch).run().await?;
        }
        Ok(())
    }

    /// Writes files with all that is `wanted` and not `had`, into a directory of the same filesystem.
    pub async fn bundle(&self, directory: &Path, wanted: &[String], had: &[String]) -> Result<()> {
        let lines = wanted
            .iter()
            .map(|id| format!("{id}\n"))
            .chain(had.iter().map(|id| format!("^{id}\n")));
        let pack = self.git().with_long_timeout().setting("pack.writeReverseIndex=false");
        let pack = pack.verb("pack-objects --quiet --revs --non-empty --delta-base-offset");
        pack.arg(directory.join("pack")).input(lines.collect::<String>()).run().await?;
        match fs::copy(self.path().join(SHALLOW), directory.join(SHALLOW)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Moves the files of a [`bundle`](Self::bundle) in.
    pub fn absorb(&self, directory: &Path) -> Result<()> {
        let mut names =
            fs::read_dir(directory)?.map(|it| Ok(it?.file_name())).collect::<Result<Vec<_>>>()?;
        // Git finds a pack by its `.idx`, so that comes after the `.pack`.
        names.sort();
        for name in names.iter().rev() {
            let place = if name == SHALLOW { "" } else { "objects/pack" };
            fs::rename(directory.join(name), self.path().join(place).join(name))?;
        }
        self.tidy();
        Ok(())
    }
}
