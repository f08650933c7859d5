//! The repository that a workspace was taken from. Only the host ever talks to it.

use std::{path::Path, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use space_core::{Error, ErrorKind, Result, SandboxId, Secret, uninterrupted};

use crate::{Branch, Commit, GitClient, Repository, Submission, git::Git, queue::Source};

/// A repository elsewhere, and how to get in.
#[derive(Clone, Debug)]
pub struct Upstream {
    /// An absolute path, or a URL as Git takes it.
    pub location: String,
    /// The password over HTTP. Without one, Git uses the helpers and keys of this process's user.
    pub token: Option<Secret>,
}

impl Upstream {
    fn git(&self, repository: &Repository) -> Git {
        let git = Git::as_user(repository.path()).env("GIT_DIR", repository.path());
        let Some(token) = &self.token else { return git };
        let login = BASE64_STANDARD.encode([b"x-access-token:", token.expose()].concat());
        // Any user can read a command line. A redirect would take the header along.
        git.env("GIT_CONFIG_COUNT", "1")
            .env("GIT_CONFIG_KEY_0", "http.extraHeader")
            .env("GIT_CONFIG_VALUE_0", format!("Authorization: Basic {login}"))
            .setting("http.followRedirects=false")
    }

    pub(crate) async fn fetch(&self, into: &Repository, refspecs: &[&str]) -> Result<()> {
        let fetch = self.git(into).setting("protocol.version=2");
        let fetch = fetch.verb("fetch --quiet --no-tags --no-write-fetch-head --update-shallow --");
        fetch.arg(&self.location).args(refspecs).run().await.map(drop)
    }

    async fn list(&self, repository: &Repository, pattern: &str) -> Result<String> {
        self.git(repository)
            .verb("ls-remote --symref --")
            .args([&self.location, pattern])
            .text()
            .await
    }
}

impl Repository {
    /// Makes a repository with the branches and tags of another. The default branch is the one that
    /// is checked out there, or `main` if none is.
    pub async fn take_from(path: &Path, upstream: &Upstream) -> Result<Self> {
        let fill = async |repository: &Self| {
            let head = upstream.list(repository, "HEAD").await?;
            let all = ["refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*"];
            if !upstream.list(repository, "refs/*").await?.is_empty() {
                upstream.fetch(repository, &all).await?;
            }
            let named = |line: &str| {
                line.strip_prefix("ref: refs/heads/")?.strip_suffix("\tHEAD").map(str::parse)
            };
            if let Some(branch) = head.lines().find_map(named) {
                return branch;
            } else if head.lines().any(|line| line.ends_with("\tHEAD")) {
                let detached: Branch = "detached".parse()?;
                upstream.fetch(repository, &[&format!("+HEAD:{}", detached.reference())]).await?;
                return Ok(detached);
            }
            Ok(repository.branches().await?.into_keys().next().unwrap_or_default())
        };
        Self::make(path, fill).await
    }

    /// Lands the upstream's branch `theirs` on `ours`, through its queue. `None` if there is no such
    /// branch upstream.
    pub async fn pull(
        &self,
        upstream: &Upstream,
        theirs: &Branch,
        ours: &Branch,
    ) -> Result<Option<Submission>> {
        let reference = theirs.reference();
        let tracking = format!("refs/remotes/upstream/{theirs}");
        let listed = upstream.list(self, &reference).await?;
        if !listed.lines().any(|line| line.split('\t').nth(1) == Some(&reference)) {
            return Ok(None);
        }
        upstream.fetch(self, &[&format!("+{reference}:{tracking}")]).await?;
        let gone = || Error::new(ErrorKind::NotFound, format!("the upstream has no {theirs}"));
        let work = self.resolve(&tracking).await?.ok_or_else(gone)?;
        let repository = self.clone();
        let ours = ours.clone();
        uninterrupted(async move { repository.land(&ours, &work, &Host, Source::Upstream).await })
            .await
            .map(Some)
    }

    /// Moves the upstream's branch `theirs` forward to the head of `ours`, and returns that head.
    pub async fn push(
        &self,
        upstream: &Upstream,
        ours: &Branch,
        theirs: &Branch,
    ) -> Result<Commit> {
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no branch {ours}"));
        let head = self.head(ours).await?.ok_or_else(missing)?;
        let push =
            upstream.git(self).verb("push --quiet --no-follow-tags --").arg(&upstream.location);
        match push.arg(format!("{head}:{}", theirs.reference())).run().await {
            Err(error) if error.message().contains("[rejected]") => {
                let message = format!("the upstream's {theirs} has work that {ours} lacks");
                Err(Error::new(ErrorKind::Conflict, message).with_remedy("pull first"))
            }
            pushed => pushed.map(|_| head),
        }
    }
}

/// The host, as it brings in what is upstream.
struct Host;

impl GitClient for Host {
    fn sandbox(&self) -> SandboxId {
        SandboxId::from_bytes([0; 16])
    }

    fn name(&self) -> String {
        "the upstream".into()
    }

    fn may_use(&self, _: &Branch) -> bool {
        true
    }

    fn may_change(&self, _: &str) -> bool {
        true
    }

    fn submitted(&self, _: &Branch, _: &Commit, _: &Result<Submission>, _: Duration) {}
}
