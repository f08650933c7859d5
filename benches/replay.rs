//! Replays a project's history as writers that work at once, each on an outdated base.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use space_core::{SandboxId, lock};
use space_git::{Branch, Commit, GitClient, Repository, Submission, Upstream};
use tokio::{net::TcpListener, process::Command, sync::watch};

use crate::samples;

const WRITERS: usize = 16;

/// What Git printed, or `None` if it failed.
async fn attempt(directory: &Path, words: &str) -> Result<Option<String>> {
    let mut git = Command::new("git");
    git.args(["-c", "user.name=writer", "-c", "user.email=writer@localhost", "-c", "gc.auto=0"]);
    let output = git.args(words.split(' ')).current_dir(directory).output().await?;
    Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into()))
}

pub(crate) async fn git(directory: &Path, words: &str) -> Result<String> {
    attempt(directory, words).await?.with_context(|| format!("git {words} failed"))
}

/// Each submission, with the host's time.
#[derive(Default)]
struct Ledger(Mutex<Vec<(Commit, Submission, Duration)>>);

impl GitClient for Ledger {
    fn sandbox(&self) -> SandboxId {
        SandboxId::from_bytes([0; 16])
    }

    fn name(&self) -> String {
        "writer".into()
    }

    fn may_use(&self, _: &Branch) -> bool {
        true
    }

    fn may_change(&self, _: &str) -> bool {
        true
    }

    fn submitted(
        &self,
        _: &Branch,
        work: &Commit,
        outcome: &space_core::Result<Submission>,
        took: Duration,
    ) {
        lock(&self.0).push((work.clone(), outcome.clone().expect("nothing is refused"), took));
    }
}

#[derive(Default)]
struct Tally {
    taken: usize,
    /// Changes that build on one that the writer's base lacks.
    dependent: usize,
    pushes: usize,
    stale: usize,
    conflicts: usize,
    landed: Vec<String>,
}

struct Replay<'a> {
    changes: &'a [&'a str],
    pause: Duration,
    /// Which changes are over.
    done: watch::Sender<Vec<bool>>,
    tally: Mutex<Tally>,
    is_queued: bool,
}

impl Replay<'_> {
    /// A writer begins each change from the head as it was after its last one.
    async fn write(&self, checkout: PathBuf, seed: u64) -> Result<()> {
        let mut dice = fastrand::Rng::with_seed(seed);
        let checkout = &checkout;
        let update = async || {
            git(checkout, "fetch -q origin").await?;
            git(checkout, "reset -q --hard origin/main").await
        };
        loop {
            tokio::time::sleep(self.pause.mul_f64(2.0 * dice.f64())).await;
            let n = {
                let mut tally = lock(&self.tally);
                tally.taken += 1;
                tally.taken - 1
            };
            let Some(change) = self.changes.get(n) else { return Ok(()) };
            let pick = format!("cherry-pick --keep-redundant-commits -m1 {change}");
            let is_made = attempt(checkout, &pick).await?.is_some();
            lock(&self.tally).dependent += usize::from(!is_made);
            if !is_made || !self.push(checkout).await? {
                // It is made again once all before it are in, and its side wins any conflict then.
                self.done.subscribe().wait_for(|done| done[..n].iter().all(|it| *it)).await?;
                loop {
                    update().await?;
                    if attempt(checkout, &format!("{pick} -Xtheirs")).await?.is_none() {
                        git(checkout, "add --all").await?;
                        git(checkout, "commit -q --allow-empty --no-edit").await?;
                    }
                    if self.push(checkout).await? {
                        break;
                    }
                }
            }
            self.done.send_modify(|done| done[n] = true);
            update().await?;
        }
    }

    /// Says whether it landed. Plain Git is tried again for as long as the work is only stale.
    async fn push(&self, checkout: &Path) -> Result<bool> {
        loop {
            lock(&self.tally).pushes += 1;
            if attempt(checkout, "push -q origin HEAD:main").await?.is_some() {
                let work = git(checkout, "rev-parse HEAD").await?;
                lock(&self.tally).landed.push(work);
                return Ok(true);
            } else if self.is_queued
                || attempt(checkout, "pull -q --no-rebase --no-edit origin main").await?.is_none()
            {
                lock(&self.tally).conflicts += 1;
                return Ok(false);
            }
            lock(&self.tally).stale += 1;
        }
    }
}

/// Counts the rejections that would have merged with every head that the branch had round that time,
/// and checks each merge against that of another implementation in a working tree.
async fn audit(checkout: &Path, ledger: &[(Commit, Submission, Duration)]) -> Result<usize> {
    let merged = async |one: &str, other: &str| {
        git(checkout, &format!("reset -q --hard {one}")).await?;
        let merge = attempt(checkout, &format!("merge -q --no-edit -s recursive {other}")).await?;
        anyhow::Ok(merge.and(attempt(checkout, "rev-parse HEAD^{tree}").await?))
    };
    let head = |(_, outcome, _): &(_, _, _)| match outcome {
        Submission::Landed { head, .. } => Some(head.clone()),
        _ => None,
    };
    let mut stale = 0;
    for (n, (work, outcome, _)) in ledger.iter().enumerate() {
        if let Submission::Landed { head, merged: true, .. } = outcome {
            let tree = git(checkout, &format!("rev-parse {head}^{{tree}}")).await?;
            ensure!(
                merged(&format!("{head}^"), work.as_str()).await? == Some(tree),
                "{head} has lost an edit"
            );
        } else if let Submission::Rejected { .. } = outcome {
            let before = ledger[..n].iter().rev();
            let after = ledger[n..].iter();
            let mut is_clean = true;
            for head in before.filter_map(head).take(2).chain(after.filter_map(head).take(1)) {
                is_clean &= merged(head.as_str(), work.as_str()).await?.is_some();
            }
            stale += usize::from(is_clean);
        }
    }
    Ok(stale)
}

async fn replay(
    history: &Path,
    commits: &[&str],
    pause: Duration,
    is_queued: bool,
) -> Result<Vec<Duration>> {
    let scratch = tempfile::tempdir()?;
    let ledger = Arc::new(Ledger::default());
    let scratch = scratch.path();
    let (start, changes) = commits.split_first().context("no history")?;
    let history = history.display();
    let plain = scratch.join("plain");
    git(scratch, "init -q --bare -b main plain").await?;
    git(&plain, &format!("fetch -q {history} {start}:refs/heads/main")).await?;
    let upstream = Upstream { location: plain.display().to_string(), token: None };
    let repository = Repository::take_from(&scratch.join("queued"), &upstream).await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (url, target) = match is_queued {
        true => (format!("git://{}/", listener.local_addr()?), repository.path().to_owned()),
        false => (upstream.location, plain),
    };
    let visitor = ledger.clone();
    let server = tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let repository = repository.clone();
            let visitor = visitor.clone();
            let _ = stream.set_nodelay(true);
            tokio::spawn(async move { repository.serve(stream, visitor).await });
        }
    });
    for writer in 0..WRITERS {
        git(scratch, &format!("clone -q --reference {history} {url} {writer}")).await?;
    }

    let done = watch::Sender::new(vec![false; changes.len()]);
    let began = Instant::now();
    let replay = Replay { changes, pause, done, tally: Mutex::default(), is_queued };
    let writers = (0..WRITERS).map(|n| replay.write(scratch.join(n.to_string()), n as u64));
    futures::future::try_join_all(writers).await?;
    let rate = changes.len() as f64 / began.elapsed().as_secs_f64();
    server.abort();

    let Tally { dependent, pushes, stale, conflicts, landed, .. } =
        std::mem::take(&mut *lock(&replay.tally));
    let ledger = std::mem::take(&mut *lock(&ledger.0));
    git(&target, "fsck --full").await?;
    let is_twin = |work: &String| {
        ledger
            .iter()
            .any(|it| it.0.as_str() == work && matches!(it.1, Submission::AlreadyThere { .. }))
    };
    let on_branch = git(&target, &format!("rev-list {start}..main")).await?;
    ensure!(
        landed.len() == changes.len()
            && landed.iter().all(|it| on_branch.contains(it) || is_twin(it))
    );
    let checkout = &scratch.join("0");
    git(checkout, &format!("fetch -q {} +refs/*:refs/all/*", target.display())).await?;
    let needless = audit(checkout, &ledger).await?;
    let last = changes.last().unwrap_or(start);
    let differing =
        git(checkout, &format!("diff --name-only {last} all/heads/main")).await?.lines().count();
    let share = |count: usize| format!("{:.1}%", 100.0 * count as f64 / pushes as f64);
    println!(
        "| {:22} | {:>9} | {pushes:6} | {:>6} | {:>8} | {rate:9.2} | {dependent:9} | {differing:12} |",
        if is_queued { "The queue" } else { "Plain `git push`" },
        format!("{pause:?}"),
        share(stale + needless),
        share(conflicts - needless),
    );
    Ok(ledger.into_iter().map(|(.., took)| took).collect())
}

pub(crate) async fn run(history: &Path, count: u32) -> Result<()> {
    let history = &history.canonicalize()?;
    let commits =
        git(history, &format!("rev-list --first-parent --reverse -{} HEAD", count + 1)).await?;
    let commits = Vec::from_iter(commits.lines());
    let mut times = Vec::new();
    println!(
        "| {:22} | Mean rest | Pushes |  Stale | Conflict | Changes/s | Dependent | Files differ |",
        format!("{} changes", commits.len() - 1)
    );
    println!(
        "|{:-<24}|{:->11}|{:->8}|{:->8}|{:->10}|{:->11}|{:->11}|{:->14}|",
        "", ":", ":", ":", ":", ":", ":", ":"
    );
    for pause in [Duration::from_secs(8), Duration::ZERO] {
        times.push((pause, replay(history, &commits, pause, true).await?));
        replay(history, &commits, pause, false).await?;
    }
    println!();
    samples::heading();
    for (pause, times) in times {
        samples::row(&format!("The host's part, with a rest of {pause:?}"), times);
    }
    Ok(())
}
