//! Makes a sandbox's changes in a user's directory: all of them, or none.

use std::{collections::BTreeMap, ffi::OsString, path::Path};

use space_core::{Error, ErrorKind, Result, blocking};

use super::{Directory, index::Index, journal::Journal, plan::plan};
use crate::{
    Commit, Conflict, Mark, Repository,
    git::terminated,
    tree::{Difference, Entry},
};

/// The files that an apply has touched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Those that are new.
    pub added: Vec<String>,
    /// Those that have another content, mode or type.
    pub changed: Vec<String>,
    /// Those that are gone.
    pub deleted: Vec<String>,
}

impl Directory {
    /// Makes the changes from `base` to `work` in its files, merged with what the user has done since,
    /// and notes `work` under `mark`. With a conflict or an error it does neither.
    ///
    /// Calls on one repository must not overlap, and any that was cut short must have been
    /// [finished](Repository::finish_apply).
    pub async fn apply(
        &self,
        repository: &Repository,
        base: &Commit,
        work: &Commit,
        mark: &Mark,
    ) -> Result<Result<Changes, Vec<Conflict>>> {
        let proposed = repository.differences(base, work).await?;
        if proposed.is_empty() {
            return Ok(Ok(Changes::default()));
        }
        let prefix = self.name_in_index(Path::new(""));
        let journal =
            Journal::new(repository.path(), &self.path, prefix, mark.clone(), work.clone());
        let outcome = self.merge_and_move(repository, journal, base, &proposed).await;
        match (outcome, repository.finish_apply().await) {
            (Ok(Ok(changes)), Err(error)) => {
                tracing::warn!(%error, "an apply has committed, and is still to be finished");
                Ok(Ok(changes))
            }
            (Err(cause), Err(error)) => Err(error.during(cause.message())),
            (Err(error), Ok(false)) => Err(error.during("no file was changed")),
            (Err(error), Ok(true)) => Err(error.during("all files were changed, and then")),
            (outcome, finished) => finished.and(outcome),
        }
    }

    async fn merge_and_move(
        &self,
        repository: &Repository,
        journal: Journal,
        base: &Commit,
        proposed: &[Difference],
    ) -> Result<Result<Changes, Vec<Conflict>>> {
        let (mut journal, began) =
            blocking(move || journal.begin().map(|it| (journal, it))).await?;
        let snapshot = self.snapshot(repository, &[]).await?.commit;
        // A snapshot lacks what was applied to an ignored path, or into a submodule.
        let mut unseen = repository.differences(base, &snapshot).await?;
        unseen.retain(|it| it.new.is_none());
        let known =
            proposed.iter().chain(&unseen).filter_map(|it| Some((&*it.path, it.old.as_ref()?)));
        let known = BTreeMap::from_iter(known.filter(|(_, entry)| !entry.is_gitlink()));
        let known = Vec::from_iter(known);
        let present = self.reread(repository, &snapshot, &known).await?;
        // Create temporary commits on `base`, so that Git uses it as the merge base.
        let on_base = async |tree: &str| repository.commit(tree, &[base], "SPACE", "Apply").await;
        let work = on_base(&format!("{}^{{tree}}", journal.work)).await?;
        let merged = match repository.merge(&on_base(&present).await?, &work).await? {
            Ok(tree) => tree,
            Err(conflicts) => return Ok(Err(conflicts)),
        };
        let differences = without_gitlinks(repository.differences(&present, &merged).await?)?;

        let written = differences.iter().filter(|it| it.new.is_some());
        let list = journal.locked_list(&terminated(written.map(|it| &it.path)))?;
        let prefix =
            OsString::from_iter(["--prefix=".into(), journal.new_files().into_os_string()]);
        let index = Index::of_tree(self, repository, &merged).await?;
        index.git().verb("checkout-index -z --stdin").arg(prefix).input_file(list).run().await?;

        blocking(move || {
            let (moves, changes) = plan(&journal, &differences, &began)?;
            journal.perform(moves).map(|()| Ok(changes))
        })
        .await
    }
}

/// Files that take the place of a submodule go into its directory. No other change to one is a
/// change of files.
fn without_gitlinks(differences: Vec<Difference>) -> Result<Vec<Difference>> {
    let (links, files): (Vec<_>, Vec<_>) =
        differences.into_iter().partition(|it| it.old.iter().chain(&it.new).any(Entry::is_gitlink));
    let became_files = |link: &Difference| {
        link.new.is_none() && files.iter().any(|file| file.path.starts_with(&link.path))
    };
    match links.iter().find(|link| !became_files(link)) {
        None => Ok(files),
        Some(Difference { path, .. }) => {
            let message =
                format!("the submodule {path:?} was added, removed or set to another commit");
            Err(Error::new(ErrorKind::Conflict, message)
                .with_remedy("do the same in the directory first, or undo that in the sandbox"))
        }
    }
}

impl Repository {
    /// Whether an apply from the repository at `path` was cut short.
    pub fn has_unfinished_apply(path: &Path) -> bool {
        Journal::is_in(path)
    }

    /// Leaves the directory of an apply that was cut short wholly as it was before, or if that had
    /// committed, wholly as it is after. Says whether it had.
    pub async fn finish_apply(&self) -> Result<bool> {
        let home = self.path().to_owned();
        let Some((journal, is_committed)) = blocking(move || Journal::find(&home)).await? else {
            return Ok(false);
        };
        // The user's directory comes first: tidying it needs no room on the disk, and frees some.
        let tidy = move || {
            if is_committed { journal.prune() } else { journal.undo() }?;
            journal.remove_stage().map(|()| journal)
        };
        let journal = blocking(tidy).await?;
        if is_committed {
            self.set_marked(&journal.mark, &journal.work).await?;
        }
        blocking(move || journal.remove(is_committed)).await.map(|()| is_committed)
    }
}
