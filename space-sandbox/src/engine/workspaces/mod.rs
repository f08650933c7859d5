//! Which workspaces there are. Each is a repository in the home, and a document that says so.

mod changes;
pub(super) mod checkout;
pub(super) mod visit;

use std::{
    collections::BTreeMap,
    fs::DirBuilder,
    ops::Range,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use space_core::{Aspect, Context, Document, Error, ErrorKind, Name, Result, blocking, lock};
use space_git::{Branch, Commit, Directory, Repository, Submission, Upstream};
use tokio::sync::OnceCell;

use super::{Caller, Engine, record::Mention};
use crate::{
    Workspace,
    api::requests::{CreateWorkspace, Exchange, Nothing, OnWork, OnWorkspace},
    stored,
};

pub(super) const KIND: &str = "workspace";
/// The first and the longest wait between two attempts to finish an apply.
const FINISH_RETRY: Range<Duration> = Duration::from_millis(250)..Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    /// What a cluster knows its repository by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stored: Option<Name>,
    upstream: Option<String>,
    /// With the commit that it was taken as.
    directory: Option<(PathBuf, Commit)>,
    /// The credentials and submodules of that directory, whose files it lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    left_out: Vec<String>,
    /// The paths that it has because they were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    included: Vec<PathBuf>,
    #[serde(skip)]
    repository: OnceCell<Repository>,
}

#[derive(Debug, Default)]
pub(super) struct Workspaces(Mutex<BTreeMap<(Name, Name), Arc<Entry>>>);

impl Workspaces {
    pub(super) fn absorb(&self, document: &Document) -> Result<()> {
        let key = stored::names(document)?;
        match stored::content::<Entry>(document)? {
            Some(entry) => lock(&self.0).insert(key, entry.into()),
            None => lock(&self.0).remove(&key),
        };
        Ok(())
    }

    /// What a cluster knows their repositories by.
    #[cfg(feature = "cluster")]
    pub(super) fn stored(&self) -> Vec<Name> {
        lock(&self.0).values().filter_map(|entry| entry.stored.clone()).collect()
    }
}

pub(super) async fn clear(path: &Path) -> Result<()> {
    let target = path.to_owned();
    match blocking(move || std::fs::remove_dir_all(target)).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.context(|| format!("cannot remove {}", path.display())),
    }
}

impl Engine {
    fn repository_path(&self, namespace: &Name, name: &Name) -> PathBuf {
        self.home.join(format!("workspaces/{namespace}/{name}.git"))
    }

    fn entry(&self, namespace: &Name, name: &Name) -> Result<Arc<Entry>> {
        let entry = lock(&self.workspaces.0).get(&(namespace.clone(), name.clone())).cloned();
        entry
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no workspace {name}")))
    }

    pub(super) async fn repository(&self, namespace: &Name, name: &Name) -> Result<Repository> {
        let (entry, path) = (self.entry(namespace, name)?, self.repository_path(namespace, name));
        let open = async || {
            #[cfg(feature = "cluster")]
            if let Some((fleet, id)) = self.fleet.as_ref().zip(entry.stored.as_ref()) {
                return self.mirror(fleet, namespace, id).await;
            }
            Repository::open(&path).await
        };
        let repository = entry.repository.get_or_try_init(open).await?;
        repository.catch_up().await.map(|()| repository.clone())
    }

    /// Undoes or completes an apply from this workspace that was cut short.
    async fn finish_apply(&self, namespace: &Name, name: &Name) -> Result<()> {
        let path = self.repository_path(namespace, name);
        let entry = self.entry(namespace, name)?;
        let unfinished =
            entry.directory.as_ref().filter(|_| Repository::has_unfinished_apply(&path));
        let Some((directory, _)) = unfinished.filter(|(it, _)| it.exists()) else { return Ok(()) };
        let _turn = self.turn_to_make(stored::digest(&("apply", directory))?).await;
        self.repository(namespace, name).await?.finish_apply().await.map(drop)
    }

    /// The same for each that the runtime before died in.
    pub(super) async fn finish_applies(self: &Arc<Self>) {
        let all = Vec::from_iter(lock(&self.workspaces.0).keys().cloned());
        for (namespace, name) in all {
            if let Err(error) = self.finish_apply(&namespace, &name).await {
                tracing::warn!(%error, %name, "an apply that was cut short is not finished");
                self.finish_apply_later(namespace, name);
            }
        }
    }

    /// Tries until it works, because what stopped an apply, such as a full disk, can stop its undoing too.
    fn finish_apply_later(self: &Arc<Self>, namespace: Name, name: Name) {
        let (engine, closing) = (Arc::downgrade(self), self.closing.clone());
        self.tasks.spawn(async move {
            let mut rest = FINISH_RETRY.start;
            loop {
                closing.run_until_cancelled(tokio::time::sleep(rest)).await?;
                let engine = engine.upgrade()?;
                engine.entry(&namespace, &name).ok()?;
                if engine.finish_apply(&namespace, &name).await.is_ok() {
                    return Some(());
                }
                rest = FINISH_RETRY.end.min(rest * 2);
            }
        });
    }
}

impl Caller {
    fn may(&self, aspect: Aspect, name: &str) -> Result<()> {
        self.own_rights()?.iter().try_for_each(|it| it.check(aspect, name)).map_err(|why| {
            Error::new(ErrorKind::PermissionDenied, format!("{name} cannot be used: {why}"))
        })
    }

    pub(crate) async fn workspace(
        self,
        OnWorkspace { workspace: name }: OnWorkspace,
    ) -> Result<Workspace> {
        self.may(Aspect::Workspace, name.as_str())?;
        let (entry, repository) =
            (self.entry(&self.namespace, &name)?, self.repository(&self.namespace, &name).await?);
        let heads =
            repository.branches().await?.into_iter().map(|(it, head)| (it.to_string(), head));
        Ok(Workspace {
            name: name.to_string(),
            path: repository.path().into(),
            heads: heads.filter(|(branch, _)| self.may(Aspect::Branch, branch).is_ok()).collect(),
            branch: repository.default_branch().await?.to_string(),
            upstream: entry.upstream.clone(),
            directory: entry.directory.clone().map(|(path, _)| path),
            left_out: entry.left_out.clone(),
        })
    }

    pub(crate) async fn workspaces(self, _: Nothing) -> Result<Vec<Workspace>> {
        let (keys, mut all) =
            (Vec::from_iter(lock(&self.workspaces.0).keys().cloned()), Vec::new());
        for (_, workspace) in keys.into_iter().filter(|(owner, _)| *owner == self.namespace) {
            match self.clone().workspace(OnWorkspace { workspace }).await {
                Err(it)
                    if matches!(it.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {}
                workspace => all.push(workspace?),
            }
        }
        Ok(all)
    }

    pub(crate) async fn create_workspace(self, request: CreateWorkspace) -> Result<Workspace> {
        let CreateWorkspace { workspace, upstream, directory, include, token } = request;
        // Git would reach the host's files and its private network, with the host's own logins.
        if upstream.is_some() || directory.is_some() {
            self.require(crate::Role::Admin)?;
        }
        let (namespace, name): (_, Name) = (self.namespace.clone(), workspace.parse()?);
        let invalid = |message: &str| Error::new(ErrorKind::InvalidInput, message);
        let login = upstream
            .as_ref()
            .and_then(|url| url.split_once("://")?.1.split('/').next()?.rsplit_once('@'));
        let is_web = upstream.as_ref().is_some_and(|url| url.starts_with("http"));
        if login.is_some_and(|(login, _)| is_web || login.contains(':')) {
            return Err(invalid("the URL has a login, and would be stored with it")
                .with_remedy("give that as the token"));
        }
        if directory.is_none() && !include.is_empty() {
            return Err(invalid("only a workspace from a directory has files to include"));
        }
        let _turn = self.turn_to_make(stored::digest(&(KIND, &namespace, &name))?).await;
        if self.entry(&namespace, &name).is_ok() {
            let message = format!("there is a workspace named {name} already");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        // A repository that has no document is what a crash has left.
        let path = self.repository_path(&namespace, &name);
        clear(&path).await?;
        DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
        let mut left_out = Vec::new();
        let make = async {
            match (upstream.clone(), &directory) {
                (Some(location), None) => {
                    Repository::take_from(
                        &path,
                        &Upstream { location, token: token.map(|it| it.0) },
                    )
                    .await
                }
                (None, Some(directory)) => {
                    let taken = Directory::open(directory).await?.take(&path, &include).await?;
                    left_out = taken.1;
                    Ok(taken.0)
                }
                (None, None) => Repository::create(&path, Branch::default()).await,
                _ => {
                    Err(invalid("a workspace comes from an upstream or a directory, and not both"))
                }
            }
        };
        let repository = self.while_open(make).await?;
        let (id, directory) =
            (format!("{namespace}/{name}"), directory.zip(repository.resolve("HEAD").await?));
        let entry = Entry {
            stored: None,
            upstream,
            directory,
            left_out,
            included: include,
            repository: OnceCell::new(),
        };
        #[cfg(feature = "cluster")]
        let entry = match &self.fleet {
            Some(fleet) => {
                let stored = fleet.upload_repository(&namespace, &id, &repository).await;
                Entry { stored: Some(clear(&path).await.and(stored)?), ..entry }
            }
            None => entry,
        };
        self.store(Document::new(KIND, id, 1, stored::encode(&entry)?)).await?;
        self.workspace(OnWorkspace { workspace: name }).await
    }

    pub(crate) async fn remove_workspace(
        self,
        OnWorkspace { workspace: name }: OnWorkspace,
    ) -> Result<()> {
        let namespace = self.namespace.clone();
        let _turn = self.turn_to_make(stored::digest(&(KIND, &namespace, &name))?).await;
        self.entry(&namespace, &name)?;
        if let Some(user) = self.records(Mention::Workspace(&name)).await?.first() {
            let message = format!("{} has a checkout of the workspace {name}", user.id);
            return Err(Error::new(ErrorKind::Conflict, message).with_remedy("remove that first"));
        }
        self.finish_apply(&namespace, &name).await?;
        self.store(Document::new(KIND, format!("{namespace}/{name}"), 1, "")).await?;
        #[cfg(feature = "cluster")]
        self.evict_mirrors().await?;
        clear(&self.repository_path(&namespace, &name)).await
    }

    pub(crate) async fn saved_work(
        self,
        OnWork { workspace, sandbox }: OnWork,
    ) -> Result<Option<Commit>> {
        self.repository(&self.namespace, &workspace).await?.saved_work(sandbox).await
    }

    async fn upstream(&self, request: &Exchange) -> Result<(Repository, Upstream)> {
        let Exchange { workspace, token, .. } = request.clone();
        let location =
            self.entry(&self.namespace, &workspace)?.upstream.clone().ok_or_else(|| {
                Error::new(
                    ErrorKind::InvalidInput,
                    format!("the workspace {workspace} has no upstream"),
                )
            })?;
        let upstream = Upstream { location, token: token.map(|token| token.0) };
        let repository = self.repository(&self.namespace, &workspace).await?;
        #[cfg(feature = "cluster")]
        self.fleet.iter().try_for_each(|fleet| fleet.permit())?;
        Ok((repository, upstream))
    }

    pub(crate) async fn pull_workspace(self, request: Exchange) -> Result<Submission> {
        let ((repository, upstream), branch) = (self.upstream(&request).await?, &request.branch);
        let missing =
            || Error::new(ErrorKind::NotFound, format!("the upstream has no branch {branch}"));
        repository.pull(&upstream, branch, branch).await?.ok_or_else(missing)
    }

    pub(crate) async fn push_workspace(self, request: Exchange) -> Result<Commit> {
        let (repository, upstream) = self.upstream(&request).await?;
        repository.push(&upstream, &request.branch, &request.branch).await
    }
}
