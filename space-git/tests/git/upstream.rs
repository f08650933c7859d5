//! Repositories that are taken from others.

use space_core::ErrorKind;
use space_git::{Branch, Repository, Submission, Upstream};

use crate::{Team, assert_has, sh};

async fn taken(script: &str, name: &str) -> (Team, Upstream) {
    let scratch = tempfile::tempdir().unwrap();
    sh(scratch.path(), &format!("git init -qb trunk source; cd source; {script}")).await;
    let upstream =
        Upstream { location: format!("{}/{name}", scratch.path().display()), token: None };
    let repository = Repository::take_from(&scratch.path().join("w.git"), &upstream).await;
    (Team { scratch, repository: repository.unwrap() }, upstream)
}

const COMMIT: &str = "echo 1 >> a; git add a; git commit -qm a";

#[tokio::test]
async fn work_goes_upstream_and_comes_from_there() {
    let script = format!("{COMMIT}; git tag v1; git clone -q --bare . ../up.git");
    let (team, upstream) = taken(&script, "up.git").await;
    let repository = &team.repository;
    let trunk = "trunk".parse::<Branch>().unwrap();
    let agent = team.agent().await;
    assert_eq!(agent.sh("git describe --tags; git branch --show-current").await, "v1\ntrunk");
    agent.land("echo > ours").await;
    let source = team.scratch.path().join("source");
    sh(&source, &format!("{COMMIT}; git push -q ../up.git trunk")).await;
    let refused = repository.push(&upstream, &trunk, &trunk).await.unwrap_err();
    assert_eq!((refused.kind(), refused.remedy()), (ErrorKind::Conflict, Some("pull first")));

    let pulled = repository.pull(&upstream, &trunk, &trunk).await.unwrap();
    assert!(matches!(pulled, Some(Submission::Landed { merged: true, .. })), "{pulled:?}");
    let head = repository.push(&upstream, &trunk, &trunk).await.unwrap();
    assert_eq!(sh(&source, "git -C ../up.git rev-parse trunk").await, head.to_string());
    assert_eq!(repository.pull(&upstream, &Branch::default(), &trunk).await.unwrap(), None);
}

#[tokio::test]
async fn a_pull_gets_past_a_squash_and_a_conflict() {
    let (team, upstream) = taken(&format!("{COMMIT}; git checkout -qb other"), "source").await;
    let repository = &team.repository;
    let trunk = "trunk".parse::<Branch>().unwrap();
    let agent = team.agent().await;
    let source = team.scratch.path().join("source");
    let commit = |text| format!("echo {text} > a; git commit -qam {text}; git branch -f trunk");
    let other = repository.default_branch().await.unwrap();
    agent.land("echo same > a").await;
    sh(&source, &commit("same")).await;
    let pulled = repository.pull(&upstream, &trunk, &other).await.unwrap();
    assert!(matches!(pulled, Some(Submission::Landed { merged: true, .. })), "{pulled:?}");
    repository.push(&upstream, &other, &trunk).await.unwrap();

    agent.land("git pull -q; echo ours > a").await;
    sh(&source, &commit("theirs")).await;
    let pulled = repository.pull(&upstream, &trunk, &other).await.unwrap();
    let Some(Submission::Rejected { kept, .. }) = pulled else { panic!("{pulled:?}") };
    agent.sh(&format!("git pull -q --no-rebase --no-edit -Xours origin {kept}")).await;
    agent.land("echo both > a").await;
    repository.push(&upstream, &other, &trunk).await.unwrap();
}

#[tokio::test]
async fn a_checked_out_branch_upstream_is_not_moved() {
    let (team, upstream) = taken(COMMIT, "source").await;
    let trunk = team.repository.default_branch().await.unwrap();
    team.agent().await.land("echo > ours").await;
    assert_has(team.repository.push(&upstream, &trunk, &trunk).await.unwrap_err(), "checked out");
    team.repository.push(&upstream, &trunk, &"review".parse().unwrap()).await.unwrap();
}

#[tokio::test]
async fn a_source_may_be_empty_shallow_detached_or_a_linked_worktree() {
    let shallow = format!("{COMMIT}; {COMMIT}; git clone -q --depth 1 file://$PWD ../shallow");
    for (script, name, branch) in [
        ("true".into(), "source", "main"),
        (shallow, "shallow", "trunk"),
        (format!("{COMMIT}; git checkout -q --detach"), "source", "detached"),
        (format!("{COMMIT}; git worktree add -q ../linked"), "linked", "linked"),
    ] {
        let (team, _) = taken(&script, name).await;
        let agent = team.agent().await;
        let other = team.agent().await;
        assert_eq!(agent.sh("git branch --show-current").await, branch);
        other.land("echo > c").await;
        agent.land("echo > b").await;
    }
}

#[tokio::test]
async fn a_source_that_cannot_be_read_leaves_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    for (location, reason) in [
        ("/nowhere", "does not appear to be a git repository"),
        ("--upload-pack=false", "blocked"),
        ("ext::false", "not allowed"),
    ] {
        let upstream = Upstream { location: location.into(), token: None };
        let taken = Repository::take_from(&scratch.path().join("w.git"), &upstream).await;
        assert_has(taken.unwrap_err(), reason);
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    }
}
