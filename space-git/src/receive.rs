//! Takes a push. No ref is advertised, so a client never finds its own work stale and refuses to send it.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use space_core::{Error, ErrorKind, Result, blocking, uninterrupted};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{
    Branch, Commit, GitClient, Repository, Submission,
    packet::{self, Band, FLUSH},
    queue::Source,
    repository::{branches_reference, saved_reference},
};

const NONE: &str = "0000000000000000000000000000000000000000";
const CAPABILITIES: &str = "report-status side-band-64k ofs-delta quiet object-format=sha1";
/// What a sandbox pushes its work in progress to.
const SAVED: &str = "refs/saved";
/// What it pushes its other branches and its stashes to, as the parents of one commit.
const BRANCHES: &str = "refs/saved-branches";
const MAX_REFS: usize = 256;
const MAX_PACK: &str = "--max-input-size=2147483648";
/// What all objects of a workspace may take.
const MAX_SIZE: u64 = 32 << 30;
/// A pack of fewer objects is stored as loose ones, as Git would.
const LOOSE: u32 = 100;
/// How far back commits are offered as a base for the client's pack.
const DEPTH: &str = "--max-count=4096";
const RECENT: usize = 512;
const PUSHES_BETWEEN_TIDYING: u32 = 128;

impl Repository {
    pub(crate) async fn receive(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        client: Arc<dyn GitClient>,
    ) -> Result<()> {
        let began = Instant::now();
        let (offer, ()) = tokio::try_join!(self.advertisement(&*client), self.check_size())?;
        stream.write_all(&offer).await?;
        stream.flush().await?;
        let (updates, has_bands) = updates(stream).await?;
        if updates.is_empty() {
            return Ok(());
        }
        let mut status = Vec::new();
        let mut reply = Vec::new();
        let unpacked = self.unpack(stream).await;
        let outcome = unpacked.as_ref().map_or_else(Error::message, |()| "ok");
        packet::line(&mut status, &format!("unpack {outcome}"));
        for (reference, work) in updates {
            let update = self.clone().update(reference.clone(), work, client.clone(), began);
            let outcome = match unpacked {
                Ok(()) => uninterrupted(update).await,
                Err(_) => Err(Error::new(ErrorKind::InvalidInput, "the pack was refused")),
            };
            if let (Ok(Some(submission)), true) = (&outcome, has_bands) {
                packet::band(&mut reply, Band::Progress, format!("{submission}\n").as_bytes());
            }
            let line = match outcome {
                Ok(Some(Submission::Rejected { .. })) => format!("ng {reference} conflict"),
                Ok(_) => format!("ok {reference}"),
                Err(error) => format!("ng {reference} {error}"),
            };
            packet::line(&mut status, &line);
        }
        status.extend(FLUSH);
        if has_bands {
            packet::band(&mut reply, Band::Data, &status);
            status = [&reply, FLUSH].concat();
        }
        self.tidy();
        Ok(stream.write_all(&status).await?)
    }

    /// A client leaves out of its pack what it can reach from the offered commits that it has. Past
    /// the recent ones they are thinned, so a client that far behind sends a few commits in vain.
    async fn advertisement(&self, client: &dyn GitClient) -> Result<Vec<u8>> {
        let branches = self.branches().await?.into_iter();
        let heads = branches.filter(|(branch, _)| client.may_use(branch));
        let heads: String = heads.map(|(_, head)| format!("{head}\n")).collect();
        let list = self.git().verb("rev-list --stdin").arg(DEPTH);
        let list = list.arg(format!("--glob=refs/space/{}", client.sandbox()));
        let history = list.input(heads.as_str()).text().await?;
        let thinned = history.lines().enumerate().filter(|(age, _)| *age < RECENT || age % 16 == 0);
        let offered = thinned.map(|(_, id)| id).chain(heads.lines()).chain(history.lines().last());
        let mut lines = offered.map(|id| format!("{id} .have"));
        let mut packets = Vec::new();
        let first = lines.next().unwrap_or(format!("{NONE} capabilities^{{}}"));
        packet::line(&mut packets, &format!("{first}\0{CAPABILITIES}"));
        lines.for_each(|line| packet::line(&mut packets, &line));
        Ok([&packets, FLUSH].concat())
    }

    /// `--strict` refuses malformed objects, links to missing ones, and paths such as `.git`.
    async fn unpack(&self, stream: &mut (impl AsyncRead + Unpin)) -> Result<()> {
        let mut header = [0; 12];
        stream.read_exact(&mut header).await?;
        let [.., a, b, c, d] = header;
        let git = match u32::from_be_bytes([a, b, c, d]) {
            ..LOOSE => self.git().verb("unpack-objects -q --strict"),
            _ => self.git().verb("index-pack --stdin --fix-thin --strict"),
        };
        // A small pack of deltas can stand for many large objects.
        let watch = async {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                self.check_size().await?;
            }
        };
        tokio::select! {
            fed = git.arg(MAX_PACK).with_long_timeout().feed(header.as_slice().chain(stream)) => fed.map(drop),
            full = watch => full,
        }
    }

    /// `git count-objects` would leave out the directories that pushes are unpacked in.
    async fn check_size(&self) -> Result<()> {
        let objects = self.path().join("objects");
        if blocking(move || size(&objects)).await < MAX_SIZE {
            return Ok(());
        }
        let message = format!("the workspace is at its limit of {} GiB", MAX_SIZE >> 30);
        Err(Error::new(ErrorKind::QuotaExceeded, message).with_remedy(
            "in its repository, delete what you no longer need of refs/space, \
             and run `git gc --prune=2.hours.ago`",
        ))
    }

    async fn update(
        self,
        reference: String,
        work: Commit,
        client: Arc<dyn GitClient>,
        began: Instant,
    ) -> Result<Option<Submission>> {
        let invalid = |message: &str| Err(Error::new(ErrorKind::InvalidInput, message));
        let branch = reference.strip_prefix("refs/heads/").or(reference.strip_prefix("refs/for/"));
        if self.resolve(work.as_str()).await?.as_ref() != Some(&work) {
            return invalid("that is not a commit");
        } else if reference == SAVED {
            return self.set(&saved_reference(client.sandbox()), &work).await.map(|()| None);
        } else if reference == BRANCHES {
            return self.set(&branches_reference(client.sandbox()), &work).await.map(|()| None);
        }
        let Some(branch) = branch else { return invalid("a workspace takes branches alone") };
        let branch: Branch = branch.parse()?;
        let outcome = self.land(&branch, &work, &*client, Source::Guest).await;
        client.submitted(&branch, &work, &outcome, began.elapsed());
        outcome.map(Some)
    }

    pub(crate) fn tidy(&self) {
        if (self.0.pushes.fetch_add(1, Relaxed) + 1).is_multiple_of(PUSHES_BETWEEN_TIDYING) {
            let tidy =
                self.git().with_long_timeout().setting("gc.auto=1024").verb("gc --auto --quiet");
            tokio::spawn(async move {
                if let Err(error) = tidy.run().await {
                    tracing::warn!(%error, "a workspace cannot be packed");
                }
            });
        }
    }
}

/// The bytes of a file, or of all in a directory. What Git removes meanwhile counts as nothing.
fn size(path: &Path) -> u64 {
    let Ok(metadata) = path.symlink_metadata() else { return 0 };
    if !metadata.is_dir() {
        return metadata.len().max(metadata.blocks() * 512);
    }
    fs::read_dir(path).into_iter().flatten().flatten().map(|entry| size(&entry.path())).sum()
}

/// Each ref with its new commit, and whether the client reads bands.
pub async fn updates(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<(Vec<(String, Commit)>, bool)> {
    let mut updates = Vec::new();
    let mut has_bands = false;
    while let Some(line) = packet::read(stream).await? {
        let (command, capabilities) = line.split_once('\0').unwrap_or((&line, ""));
        has_bands |= capabilities.split(' ').any(|it| it == "side-band-64k");
        match command.split(' ').collect::<Vec<_>>()[..] {
            // A shallow client's history is cut where ours goes on.
            ["shallow", _] => {}
            [_, new, reference] if updates.len() < MAX_REFS => {
                updates.push((reference.to_owned(), new.parse()?));
            }
            [_, _, _] => {
                let message = format!("a push has at most {MAX_REFS} refs");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            _ => return Err(packet::malformed()),
        }
    }
    Ok((updates, has_bands))
}
