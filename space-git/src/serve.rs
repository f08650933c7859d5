//! One connection of a `git://` client.

use std::{sync::Arc, time::Duration};

use space_core::{Error, ErrorKind, Result, SandboxId};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::{Branch, Commit, Repository, Submission, packet};

/// Whoever is at the other end of a connection. Its rights are asked for at the moment they are needed.
pub trait GitClient: Send + Sync {
    /// Its saved and rejected work is kept below `refs/space/` under this id.
    fn sandbox(&self) -> SandboxId;

    /// For merge commits and refusals.
    fn name(&self) -> String;

    /// Whether it may fetch a branch, and submit to it.
    fn may_use(&self, branch: &Branch) -> bool;

    /// Whether it may change a file.
    fn may_change(&self, path: &str) -> bool;

    /// Told of each submission, before the client is. `took` is from the request to the outcome.
    fn submitted(
        &self,
        branch: &Branch,
        work: &Commit,
        outcome: &Result<Submission>,
        took: Duration,
    );
}

impl Repository {
    /// Serves one fetch or one push. Dropping the future ends it, though not a landing that has begun.
    pub async fn serve(
        &self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        client: Arc<dyn GitClient>,
    ) -> Result<()> {
        let request = packet::read(&mut stream).await?.ok_or_else(packet::malformed)?;
        let served = match request.split(' ').next() {
            Some("git-upload-pack") => self.upload(&mut stream, &*client).await,
            Some("git-receive-pack") => self.receive(&mut stream, client).await,
            _ => Err(Error::new(ErrorKind::Unsupported, "a workspace serves fetch and push alone")),
        };
        if let Err(error) = &served {
            stream.write_all(&refusal(error)).await?;
        }
        stream.shutdown().await?;
        served
    }

    /// Has a client print `error`, whatever it asks for.
    pub async fn refuse(
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        error: &Error,
    ) -> Result<()> {
        packet::read(&mut stream).await?;
        stream.write_all(&refusal(error)).await?;
        Ok(stream.shutdown().await?)
    }

    /// This speaks version 0 of the protocol, as version 2 hands out any object that is asked for by id.
    async fn upload(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        client: &dyn GitClient,
    ) -> Result<()> {
        let (granted, others): (Vec<_>, Vec<_>) =
            self.branches().await?.into_keys().partition(|branch| client.may_use(branch));
        if granted.is_empty() {
            let message = format!("{} has no grant for any branch", client.name());
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        let mut shown: Vec<_> = granted.iter().map(Branch::reference).collect();
        shown.push(format!("refs/space/{}", client.sandbox()));
        // A tag may be on any branch.
        shown.extend(others.is_empty().then(|| "refs/tags".into()));
        if others.is_empty() || granted.contains(&self.default_branch().await?) {
            shown.push("HEAD".into());
        }
        let rules = ["HEAD".into(), "refs".into()].into_iter();
        let rules = rules.chain(shown.iter().map(|reference| format!("!{reference}")));
        let git =
            rules.fold(self.git(), |git, it| git.setting(format!("uploadpack.hideRefs={it}")));
        let mut child = git.verb("upload-pack --strict --timeout=600").arg(self.path()).spawn()?;
        let (Some(mut stdin), Some(mut stdout)) = (child.stdin.take(), child.stdout.take()) else {
            return Ok(());
        };
        let (mut from, mut to) = tokio::io::split(stream);
        let ask = async move {
            let _ = tokio::io::copy(&mut from, &mut stdin).await;
            drop(stdin);
            std::future::pending().await
        };
        tokio::select! {
            never = ask => never,
            sent = tokio::io::copy(&mut stdout, &mut to) => Ok(sent.map(drop)?),
        }
    }
}

fn refusal(error: &Error) -> Vec<u8> {
    let mut packet = Vec::new();
    packet::line(&mut packet, &format!("ERR {error}"));
    packet
}
