//! A user's own directory, in and out.

use std::path::PathBuf;

use space_core::ErrorKind;
use space_git::{Commit, Directory};

use crate::{Team, sh};

const FILES: &str = "seq 40 > numbers; echo '*.env' > .gitignore; echo key > a.env; echo > doomed";
const STATE: &str = "git rev-parse HEAD; git ls-files --stage";

/// Runs `script` in a new directory, and takes in `part` of that.
async fn take(script: &str, part: &str) -> (Team, Directory, PathBuf) {
    let scratch = tempfile::tempdir().unwrap();
    sh(scratch.path(), &format!("mkdir 'my project'; cd 'my project'; {script}")).await;
    let path = scratch.path().join("my project").join(part);
    let directory = Directory::open(&path).await.unwrap();
    let repository = directory.take(&scratch.path().join("w.git")).await.unwrap();
    (Team { scratch, repository }, directory, path)
}

async fn head(team: &Team) -> Commit {
    team.repository.resolve("HEAD").await.unwrap().unwrap()
}

#[tokio::test]
async fn uncommitted_work_comes_in_and_ignored_files_do_not() {
    let script = format!(
        "git init -qb topic; {FILES}; git add -A; git commit -qm first
         echo 41 >> numbers; rm doomed; echo > new; echo > forced.env; git add -f forced.env
         echo > private; echo private > .git/info/exclude"
    );
    let (team, directory, path) = take(&script, "").await;
    let (agent, before) = (team.agent().await, sh(&path, STATE).await);
    let seen =
        agent.sh("git branch --show-current; ls; tail -n1 numbers; git log -1 --format=%s HEAD^");
    assert_eq!(seen.await, "topic\nforced.env\nnew\nnumbers\n41\nfirst");

    agent.land("echo > theirs").await;
    let (work, branch) = (head(&team).await, "space/ada".parse().unwrap());
    assert!(directory.leave(&team.repository, &work, &branch).await.unwrap());
    assert_eq!(sh(&path, "git rev-parse space/ada").await, work.to_string());
    let again = directory.leave(&team.repository, &work, &"topic".parse().unwrap()).await;
    assert_eq!(again.unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(sh(&path, STATE).await, before);
}

#[tokio::test]
async fn changes_are_applied_over_the_users_own() {
    let committed = "git add -A; git commit -qm first";
    for (script, part) in [
        (FILES.into(), ""),
        (format!("git init -q; {FILES}"), ""),
        (format!("git init -q; {FILES}; {committed}"), ""),
        (format!("git init -q; {FILES}; {committed}; git worktree add -q linked"), "linked"),
        (format!("git init -q; echo > outside; mkdir part; cd part; {FILES}; {committed}"), "part"),
        (format!("git init -q; echo part > .gitignore; mkdir part; cd part; {FILES}"), "part"),
    ] {
        let (team, directory, path) = take(&script, part).await;
        let (repository, agent, base) = (&team.repository, team.agent().await, head(&team).await);
        let ever = agent.sh("git log --format= --name-only").await;
        assert_eq!(ever, ".gitignore\ndoomed\nnumbers", "{script}");
        let edit = r"sed -i 's/^3$/three/' numbers; rm doomed; printf '\0\377' > 'a tool'; chmod +x 'a tool'";
        agent.land(edit).await;
        let work = head(&team).await;

        sh(&path, "sed -i 's/^3$/drei/' numbers").await;
        let conflicts = directory.apply(repository, &base, &work).await.unwrap().unwrap_err();
        assert_eq!(conflicts[0].hunks[0].present, "drei\n");
        sh(&path, "test -e doomed; sed -i 's/^drei$/3/; s/^30$/thirty/' numbers").await;
        let changed = directory.apply(repository, &base, &work).await.unwrap().unwrap();
        assert_eq!(changed, ["a tool", "doomed", "numbers"]);
        let after = "test -x 'a tool'; test ! -e doomed; grep t numbers; od -An -tx1 'a tool'";
        assert_eq!(sh(&path, after).await, "three\nthirty\n 00 ff", "{script}");
        assert_eq!(directory.apply(repository, &base, &work).await.unwrap(), Ok(Vec::new()));
    }
}

#[tokio::test]
async fn an_ignored_file_is_not_overwritten() {
    let (team, directory, path) = take(&format!("git init -q; {FILES}"), "").await;
    let base = head(&team).await;
    team.agent().await.land("echo other > a.env; git add -f a.env; rm doomed").await;
    let refused = directory.apply(&team.repository, &base, &head(&team).await).await;
    crate::assert_has(refused.unwrap_err(), "a.env: already exists");
    assert_eq!(sh(&path, "test -e doomed; cat a.env").await, "key");
}

#[tokio::test]
async fn applied_files_never_configure_the_hosts_git() {
    let (team, directory, path) = take(FILES, "").await;
    let base = head(&team).await;
    let disguise = r"mkdir objects refs; touch objects/k refs/k; echo 'ref: refs/heads/x' > HEAD
        printf '[core]\nrepositoryformatversion=0\nbare=false\nworktree=.\n' > config";
    team.agent().await.land(disguise).await;
    directory.apply(&team.repository, &base, &head(&team).await).await.unwrap().unwrap();
    crate::assert_has(Directory::open(&path).await.unwrap_err(), "cannot use bare repository");
}
