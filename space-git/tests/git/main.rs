//! Real Git clients against a repository that is served on loopback.

#![allow(clippy::unwrap_used)]

mod directory;
mod landing;
mod upstream;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use space_core::{Result, SandboxId, random};
use space_git::{Branch, Commit, GitClient, Repository, Submission};
use tempfile::TempDir;
use tokio::{net::TcpListener, process::Command};

/// Runs a shell script with no configuration of the user's, and returns all that it printed.
async fn attempt(directory: &Path, script: &str) -> Result<String, String> {
    let mut sh = Command::new("sh");
    sh.args(["-ec", &format!("exec 2>&1; {script}")]).current_dir(directory);
    sh.envs(["GLOBAL", "SYSTEM"].map(|it| (format!("GIT_CONFIG_{it}"), "/dev/null")));
    for role in ["AUTHOR", "COMMITTER"] {
        sh.env(format!("GIT_{role}_NAME"), "test").env(format!("GIT_{role}_EMAIL"), "t@localhost");
    }
    let output = sh.output().await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout).trim_end().to_owned();
    if output.status.success() { Ok(printed) } else { Err(printed) }
}

async fn sh(directory: &Path, script: &str) -> String {
    attempt(directory, script).await.unwrap_or_else(|printed| panic!("{script}: {printed}"))
}

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

struct Agent {
    id: SandboxId,
    /// What its branches and its paths must start with.
    prefixes: Mutex<(&'static str, &'static str)>,
    outcomes: Mutex<Vec<Result<Submission>>>,
    checkout: PathBuf,
}

impl GitClient for Agent {
    fn sandbox(&self) -> SandboxId {
        self.id
    }

    fn name(&self) -> String {
        "ada".into()
    }

    fn may_use(&self, branch: &Branch) -> bool {
        branch.as_str().starts_with(self.prefixes.lock().unwrap().0)
    }

    fn may_change(&self, path: &str) -> bool {
        path.starts_with(self.prefixes.lock().unwrap().1)
    }

    fn submitted(&self, _: &Branch, _: &Commit, outcome: &Result<Submission>, _: Duration) {
        self.outcomes.lock().unwrap().push(outcome.clone());
    }
}

impl Agent {
    async fn sh(&self, script: &str) -> String {
        sh(&self.checkout, script).await
    }

    async fn refused(&self, script: &str) -> String {
        attempt(&self.checkout, script).await.expect_err(script)
    }

    /// Commits what `script` does, and pushes it. Returns the outcome, and what Git printed.
    async fn submit(&self, script: &str) -> (Result<Submission>, String) {
        self.sh(&format!("{script}; git add -A; git commit -q --allow-empty -m work")).await;
        let pushed = attempt(&self.checkout, "git push").await;
        let outcome = self.outcomes.lock().unwrap().pop().unwrap_or_else(|| panic!("{pushed:?}"));
        let is_taken = outcome.as_ref().is_ok_and(|it| !matches!(it, Submission::Rejected { .. }));
        assert_eq!(pushed.is_ok(), is_taken, "{pushed:?}");
        (outcome, pushed.unwrap_or_else(|printed| printed))
    }

    async fn land(&self, script: &str) {
        let (outcome, printed) = self.submit(script).await;
        assert!(matches!(outcome, Ok(Submission::Landed { .. })), "{printed}");
    }
}

struct Team {
    scratch: TempDir,
    repository: Repository,
}

impl Team {
    /// Its branch has `numbers`, with the lines 1 to 40.
    async fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let repository = Repository::create(&scratch.path().join("w.git"), Branch::default()).await;
        let team = Self { scratch, repository: repository.unwrap() };
        team.agent().await.land("seq 40 > numbers").await;
        team
    }

    async fn agent(&self) -> Arc<Agent> {
        let id = SandboxId::from_bytes(random());
        let listener = TcpListener::bind("127.0.0.1:0");
        let checkout = self.scratch.path().join(id.hex());
        let listener = listener.await.unwrap();
        let (prefixes, outcomes) = Default::default();
        let agent = Arc::new(Agent { id, prefixes, outcomes, checkout });
        let clone = format!("git clone -q git://{}/ {}", listener.local_addr().unwrap(), id.hex());
        let repository = self.repository.clone();
        let client = agent.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = repository.serve(stream, client.clone()).await;
            }
        });
        sh(self.scratch.path(), &clone).await;
        agent
    }

    /// Runs a script in the bare repository.
    async fn sh(&self, script: &str) -> String {
        sh(self.repository.path(), script).await
    }
}

#[tokio::test]
async fn a_branch_name_is_one_that_git_allows() {
    let names = "main a/b é x.y a@b -x a..b a/ /a a//b .a a/.b a.lock a.lock/b a. a~ a^ a: a? a* a[ \
                 a\\b a@{b HEAD";
    for name in names.split(' ').chain(["", "a b", "a\nb"]) {
        let mut check = Command::new("git");
        let check = check.args(["check-ref-format", "--branch", name]).output().await.unwrap();
        assert_eq!(name.parse::<Branch>().is_ok(), check.status.success(), "{name:?}");
    }
}
