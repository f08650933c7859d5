//! Lands work on a branch, one submission at a time.

use std::{path::Path, sync::Arc};

use space_core::{
    Error, ErrorKind, Result,
    git::{already_there, landed, rejected},
    lock,
};

use crate::{
    Branch, Commit, Conflict, GitClient, Repository, Submission,
    git::fields,
    repository::unrelated,
    tree::{Difference, Entry},
};

/// How many paths a refusal names.
const MAX_PATHS_SHOWN: usize = 20;

/// Where work comes from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Guest,
    /// Its exact commits must land on the branch, or the branch could not be pushed back upstream.
    Upstream,
}

/// How a submitted commit relates to a branch's head.
enum Relation {
    Within(Commit),
    Ahead,
    Diverged,
}

impl Repository {
    /// Puts `work` on `branch`, which is made if need be. Work that does not land is kept on a ref.
    ///
    /// Run this to its end: a Git that is killed leaves the branch locked.
    pub(crate) async fn land(
        &self,
        branch: &Branch,
        work: &Commit,
        client: &dyn GitClient,
        source: Source,
    ) -> Result<Submission> {
        let outcome = {
            let queue = self.queue(branch);
            let _turn = queue.lock().await;
            self.advance(branch, work, client, source).await
        };
        let kept = match source {
            Source::Guest => format!("refs/space/{}/kept/{work}", client.sandbox()),
            Source::Upstream => format!("refs/heads/upstream-{work:.12}"),
        };
        match outcome {
            Ok(Ok(submission)) => Ok(submission),
            Ok(Err(conflicts)) => self.set(&kept, work).await.map(|()| rejected(conflicts, kept)),
            Err(error) if self.set(&kept, work).await.is_ok() => {
                Err(error.with_remedy(format!("the work is kept on {kept}")))
            }
            Err(error) => Err(error),
        }
    }

    fn queue(&self, branch: &Branch) -> Arc<tokio::sync::Mutex<()>> {
        let mut queues = lock(&self.0.queues);
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(branch).and_then(|queue| queue.upgrade()).unwrap_or_default();
        queues.insert(branch.clone(), Arc::downgrade(&queue));
        queue
    }

    async fn advance(
        &self,
        branch: &Branch,
        work: &Commit,
        client: &dyn GitClient,
        source: Source,
    ) -> Result<Result<Submission, Vec<Conflict>>> {
        let mut old = self.head(branch).await?;
        loop {
            check_branch(branch, client)?;
            let (from, head) = match &old {
                None => {
                    let trunk = self.resolve("HEAD").await?.ok_or_else(unrelated)?;
                    (self.base(&trunk, work).await?, work.clone())
                }
                Some(old) => match self.standing(old, work, source).await? {
                    Relation::Within(commit) => return Ok(Ok(already_there(commit))),
                    Relation::Ahead => (old.clone(), work.clone()),
                    Relation::Diverged => match self.merge(old, work).await? {
                        Ok(tree) => {
                            let author = client.name();
                            let message = format!("Merge the work of {author} into {branch}");
                            (
                                old.clone(),
                                self.commit(&tree, &[old, work], &author, &message).await?,
                            )
                        }
                        Err(conflicts) => return Ok(Err(conflicts)),
                    },
                },
            };
            let differences = self.differences(&from, &head).await?;
            check_paths(&differences, client)?;
            if source == Source::Guest {
                self.check_gitlinks(&differences, &head).await?;
            }
            check_branch(branch, client)?;
            let Err(error) = self.swap(&branch.reference(), old.as_ref(), &head).await else {
                let merged = head != *work;
                return Ok(Ok(landed(head, merged)));
            };
            // Another node has a queue of its own, and anyone may push to an ordinary repository.
            let now = self.head(branch).await?;
            if std::mem::replace(&mut old, now) == old {
                return Err(error);
            }
        }
    }

    /// A submission that is made again after a rewind has new commits. It is known by its files: the
    /// branch has a commit with the same tree, made from all that the two sides have in common.
    async fn standing(&self, head: &Commit, work: &Commit, source: Source) -> Result<Relation> {
        let list = self.git().verb("rev-list --boundary --no-commit-header --format=%m:%H:%T");
        let list = list.arg("--left-right").arg(format!("{head}...{work}")).text().await?;
        let side = |mark: &'static str| {
            list.lines().filter_map(move |line| line.strip_prefix(mark)?.split_once(':'))
        };
        let Some((_, tree)) = side(">:").find(|(id, _)| *id == work.as_str()) else {
            return Ok(Relation::Within(work.clone()));
        };
        if side("-:").next().is_none() {
            return Err(unrelated());
        }
        for (twin, _) in side("<:").filter(|(_, other)| *other == tree && source == Source::Guest) {
            let twin: Commit = twin.parse()?;
            let common = self.git().verb("merge-base --all").args([head, work]).text().await?;
            let unknown = self.git().verb("rev-list --max-count=1").args(common.lines());
            if unknown.arg("--not").arg(&twin).run().await?.is_empty() {
                return Ok(Relation::Within(twin));
            }
        }
        Ok(if side("<:").next().is_none() { Relation::Ahead } else { Relation::Diverged })
    }

    /// A repository within a checkout that is no submodule is committed as a link to a commit that
    /// only its sandbox has, and without its files.
    async fn check_gitlinks(&self, differences: &[Difference], head: &Commit) -> Result<()> {
        let is_gitlink = |it: &&Difference| it.new.as_ref().is_some_and(Entry::is_gitlink);
        let mut links = differences.iter().filter(is_gitlink).peekable();
        if links.peek().is_none() {
            return Ok(());
        }
        let list = self.git().verb("config -z --blob").arg(format!("{head}:.gitmodules"));
        let (_, settings) = list.args(["--get-regexp", r"^submodule\..*\.path$"]).ask().await?;
        let is_submodule = |path: &Path| {
            fields(&settings).any(|it| it.split_once('\n').is_some_and(|(_, it)| path == it))
        };
        let Some(Difference { path, .. }) = links.find(|it| !is_submodule(&it.path)) else {
            return Ok(());
        };
        let message = format!(
            "{path:?} is a repository of its own, and was committed without its files: \
             `submit` carries them"
        );
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

/// Checks path permissions against the net change to the branch, not against each commit.
fn check_paths(differences: &[Difference], client: &dyn GitClient) -> Result<()> {
    let changed = differences.iter().map(|it| it.path.to_string_lossy());
    let refused: Vec<_> = changed.filter(|path| !client.may_change(path)).collect();
    let more = match refused.len() {
        0 => return Ok(()),
        1..=MAX_PATHS_SHOWN => String::new(),
        count => format!(" and {} more", count - MAX_PATHS_SHOWN),
    };
    let named = &refused[..refused.len().min(MAX_PATHS_SHOWN)];
    let message = format!("{} may not change {named:?}{more}", client.name());
    Err(Error::new(ErrorKind::PermissionDenied, message))
}

fn check_branch(branch: &Branch, client: &dyn GitClient) -> Result<()> {
    let refused = || format!("{} has no grant for the branch {branch}", client.name());
    client
        .may_use(branch)
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::PermissionDenied, refused()))
}
