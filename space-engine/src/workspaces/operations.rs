//! The operations on workspaces themselves.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::Path};

use space_api::{
    Caller,
    requests::{CreateWorkspace, OnWork, UpstreamBranch},
    types::{Workspace, WorkspaceFields},
};
use space_core::{
    Aspect, Document, Error, ErrorKind, Name, Result, Role,
    git::{Branch, Commit, Submission},
    lock,
};
use space_git::{Directory, Repository, Upstream};
use tokio::sync::OnceCell;

use super::{KIND, WorkspaceRecord, Workspaces, remove_directory};
use crate::{record::Mention, stored};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn check_request(caller: &Caller, request: &CreateWorkspace) -> Result<()> {
    let CreateWorkspace { upstream, directory, include, .. } = request;
    // Git would reach the host's files and its private network, with the host's own logins.
    if upstream.is_some() || directory.is_some() {
        let what = "cannot use a directory or an upstream, which the runtime's host would read";
        caller.require(Role::Admin).map_err(|error| {
            error.during(what).with_remedy("have an admin create the workspace, and give its name")
        })?;
    }
    let authority = upstream.as_ref().and_then(|url| url.split_once("://")?.1.split('/').next());
    let login = authority.and_then(|it| it.rsplit_once('@'));
    let is_web = upstream.as_ref().is_some_and(|url| url.starts_with("http"));
    if login.is_some_and(|(login, _)| is_web || login.contains(':')) {
        return Err(invalid("the URL has a login, and would be stored with it")
            .with_remedy("give that as the token"));
    } else if directory.is_none() && !include.is_empty() {
        return Err(invalid("only a workspace from a directory has files to include"));
    }
    Ok(())
}

/// Makes a repository at `path`, and names what it has left out of a directory.
async fn make_repository(
    path: &Path,
    request: &CreateWorkspace,
) -> Result<(Repository, Vec<String>)> {
    let repository = match (request.upstream.clone(), &request.directory) {
        (Some(location), None) => {
            let token = request.token.clone().map(|it| it.0);
            Repository::take_from(path, &Upstream { location, token }).await?
        }
        (None, Some(directory)) => {
            return Directory::open(directory).await?.take(path, &request.include).await;
        }
        (None, None) => Repository::create(path, Branch::default()).await?,
        _ => {
            return Err(invalid("a workspace comes from an upstream or a directory, and not both"));
        }
    };
    Ok((repository, Vec::new()))
}

impl Workspaces {
    fn check_ceiling(&self, caller: &Caller, aspect: Aspect, name: &str) -> Result<()> {
        let checked =
            self.access.rights_of(caller)?.iter().try_for_each(|it| it.check(aspect, name));
        checked.map_err(|why| {
            Error::new(ErrorKind::PermissionDenied, format!("{name} cannot be used: {why}"))
        })
    }

    pub(crate) async fn get(&self, caller: &Caller, name: &Name) -> Result<Workspace> {
        self.check_ceiling(caller, Aspect::Workspace, name.as_str())?;
        let described = self.describe(caller, name).await;
        // It may have been removed while Git read it, and is then not found.
        self.record(&caller.namespace, name).and(described)
    }

    async fn describe(&self, caller: &Caller, name: &Name) -> Result<Workspace> {
        let record = self.record(&caller.namespace, name)?;
        let repository = self.repository(&caller.namespace, name).await?;
        let mut heads = repository.branches().await?;
        heads.retain(|branch, _| {
            self.check_ceiling(caller, Aspect::Branch, branch.as_str()).is_ok()
        });
        let workspace = WorkspaceFields {
            name: name.to_string(),
            path: repository.path().into(),
            heads: heads.into_iter().map(|(branch, head)| (branch.to_string(), head)).collect(),
            branch: repository.default_branch().await?.to_string(),
            upstream: record.upstream.clone(),
            directory: record.directory.clone().map(|(path, _)| path),
            left_out: record.left_out.clone(),
        };
        Ok(workspace.build())
    }

    pub(crate) async fn list(&self, caller: &Caller) -> Result<Vec<Workspace>> {
        let keys = Vec::from_iter(lock(&self.records).keys().cloned());
        let mut all = Vec::new();
        for (_, name) in keys.into_iter().filter(|(owner, _)| *owner == caller.namespace) {
            match self.get(caller, &name).await {
                Err(it)
                    if matches!(it.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {}
                workspace => all.push(workspace?),
            }
        }
        Ok(all)
    }

    pub(crate) async fn create(
        &self,
        caller: &Caller,
        request: CreateWorkspace,
    ) -> Result<Workspace> {
        check_request(caller, &request)?;
        let namespace = &caller.namespace;
        let name: Name = request.workspace.parse()?;
        let _changing = self.changing.lock((namespace.clone(), name.clone())).await;
        if self.record(namespace, &name).is_ok() {
            let message = format!("there is a workspace named {name} already");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        // A repository that has no document is what a crash has left.
        let path = self.path(namespace, &name);
        remove_directory(&path).await?;
        DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
        let (repository, left_out) =
            self.tasks.while_open(make_repository(&path, &request)).await?;

        let id = format!("{namespace}/{name}");
        let directory = request.directory.zip(repository.resolve("HEAD").await?);
        let record = WorkspaceRecord {
            shared_id: self.store.share(namespace, &id, &repository).await?,
            upstream: request.upstream,
            directory,
            left_out,
            included: request.include,
            repository: OnceCell::new(),
        };
        self.documents.store(Document::new(KIND, id, 1, stored::encode(&record)?)).await?;
        self.get(caller, &name).await
    }

    pub(crate) async fn remove(&self, namespace: &Name, name: &Name) -> Result<()> {
        let _changing = self.changing.lock((namespace.clone(), name.clone())).await;
        self.record(namespace, name)?;
        let users = self.sandboxes.index.mentioning(namespace, Mention::Workspace(name)).await?;
        if let Some(user) = users.first() {
            let message = format!("{} has a checkout of the workspace {name}", user.id);
            return Err(Error::new(ErrorKind::Conflict, message).with_remedy("remove that first"));
        }
        self.finish_apply(namespace, name).await?;
        self.documents.store(Document::new(KIND, format!("{namespace}/{name}"), 1, "")).await?;
        self.evict_copies().await?;
        remove_directory(&self.path(namespace, name)).await
    }

    pub(crate) async fn saved_work(
        &self,
        namespace: &Name,
        request: OnWork,
    ) -> Result<Option<Commit>> {
        self.repository(namespace, &request.workspace).await?.saved_work(request.sandbox).await
    }

    async fn upstream(
        &self,
        namespace: &Name,
        request: &UpstreamBranch,
    ) -> Result<(Repository, Upstream)> {
        let name = &request.workspace;
        let location = self.record(namespace, name)?.upstream.clone();
        let location =
            location.ok_or_else(|| invalid(format!("the workspace {name} has no upstream")))?;
        let repository = self.repository(namespace, name).await?;
        self.store.check_upstream_allowed()?;
        Ok((repository, Upstream { location, token: request.token.clone().map(|token| token.0) }))
    }

    pub(crate) async fn pull(
        &self,
        namespace: &Name,
        request: UpstreamBranch,
    ) -> Result<Submission> {
        let (repository, upstream) = self.upstream(namespace, &request).await?;
        let branch = &request.branch;
        let missing =
            || Error::new(ErrorKind::NotFound, format!("the upstream has no branch {branch}"));
        repository.pull(&upstream, branch, branch).await?.ok_or_else(missing)
    }

    pub(crate) async fn push(&self, namespace: &Name, request: UpstreamBranch) -> Result<Commit> {
        let (repository, upstream) = self.upstream(namespace, &request).await?;
        repository.push(&upstream, &request.branch, &request.branch).await
    }
}
