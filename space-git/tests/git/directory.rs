//! A user's own directory, in and out.

use std::path::PathBuf;

use space_core::ErrorKind;
use space_git::{Changes, Commit, Conflict, Directory, Mark};

use crate::{Team, sh};

const FILES: &str = "seq 40 > numbers; echo '*.env' > .gitignore; echo key > a.env; echo > doomed";
const STATE: &str = "git rev-parse HEAD; git ls-files --stage";

/// Runs `script` in a new directory, and takes in `part` of that.
async fn take(script: &str, part: &str) -> (Team, Directory, PathBuf) {
    let scratch = tempfile::tempdir().unwrap();
    sh(scratch.path(), &format!("mkdir 'my project'; cd 'my project'; {script}")).await;
    let path = scratch.path().join("my project").join(part);
    let directory = Directory::open(&path).await.unwrap();
    let (repository, _) = directory.take(&scratch.path().join("w.git"), &[]).await.unwrap();
    (Team { scratch, repository }, directory, path)
}

async fn head(team: &Team) -> Commit {
    team.repository.resolve("HEAD").await.unwrap().unwrap()
}

/// Applies all that has landed since `base`.
async fn apply(
    team: &Team,
    directory: &Directory,
    base: &Commit,
) -> space_core::Result<Result<Changes, Vec<Conflict>>> {
    directory.apply(&team.repository, base, &head(team).await, &Mark::random()).await
}

#[tokio::test]
async fn uncommitted_work_comes_in_and_ignored_files_do_not() {
    let script = format!(
        "git init -qb topic; {FILES}; git add -A; git commit -qm first
         echo 41 >> numbers; rm doomed; echo > new; echo > forced.env; git add -f forced.env
         echo > private; echo private > .git/info/exclude"
    );
    let (team, directory, path) = take(&script, "").await;
    let agent = team.agent().await;
    let before = sh(&path, STATE).await;
    let seen =
        agent.sh("git branch --show-current; ls; tail -n1 numbers; git log -1 --format=%s HEAD^");
    assert_eq!(seen.await, "topic\nforced.env\nnew\nnumbers\n41\nfirst");

    agent.land("echo > theirs").await;
    let work = head(&team).await;
    let branch = "space/ada".parse().unwrap();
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
        let agent = team.agent().await;
        let base = head(&team).await;
        let ever = agent.sh("git log --format= --name-only").await;
        assert_eq!(ever, ".gitignore\ndoomed\nnumbers", "{script}");
        let edit = r"sed -i 's/^3$/three/' numbers; rm doomed; printf '\0\377' > 'a tool'; chmod +x 'a tool'";
        agent.land(edit).await;

        sh(&path, "sed -i 's/^3$/drei/' numbers").await;
        let conflicts = apply(&team, &directory, &base).await.unwrap().unwrap_err();
        assert_eq!(conflicts[0].hunks[0].present, "drei\n");
        sh(&path, "test -e doomed; sed -i 's/^drei$/3/; s/^30$/thirty/' numbers").await;
        let changed = apply(&team, &directory, &base).await.unwrap().unwrap();
        let changed = [changed.added, changed.deleted, changed.changed];
        assert_eq!(changed, [["a tool"], ["doomed"], ["numbers"]]);
        let after = "test -x 'a tool'; test ! -e doomed; grep t numbers; od -An -tx1 'a tool'";
        assert_eq!(sh(&path, after).await, "three\nthirty\n 00 ff", "{script}");
        assert_eq!(apply(&team, &directory, &base).await.unwrap(), Ok(Changes::default()));
    }
}

#[tokio::test]
async fn an_ignored_file_is_not_overwritten() {
    let (team, directory, path) = take(&format!("git init -q; {FILES}"), "").await;
    let base = head(&team).await;
    team.agent().await.land("echo other > a.env; git add -f a.env; rm doomed").await;
    let refused = apply(&team, &directory, &base).await;
    crate::assert_has(refused.unwrap_err(), r#"in the way: ["a.env"]"#);
    assert_eq!(sh(&path, "test -e doomed; cat a.env").await, "key");
}

#[tokio::test]
async fn applied_files_never_configure_the_hosts_git() {
    let (team, directory, path) = take(FILES, "").await;
    let base = head(&team).await;
    let disguise = r"mkdir objects refs; touch objects/k refs/k; echo 'ref: refs/heads/x' > HEAD
        printf '[core]\nrepositoryformatversion=0\nbare=false\nworktree=.\n' > config";
    team.agent().await.land(disguise).await;
    apply(&team, &directory, &base).await.unwrap().unwrap();
    crate::assert_has(Directory::open(&path).await.unwrap_err(), "cannot use bare repository");
}

#[tokio::test]
async fn a_link_does_not_take_the_place_of_an_ignored_directory() {
    let script = "git init -q; echo modules/ > .gitignore; seq 9 > package; git add .
        git commit -qm first; mkdir modules; echo kept > modules/a; echo mine >> package";
    let (team, directory, path) = take(script, "").await;
    let base = head(&team).await;
    team.agent().await.land("sed -i s/^1$/one/ package; ln -s /opt modules").await;
    let refused = apply(&team, &directory, &base).await.unwrap_err();
    crate::assert_has(
        refused,
        r#"no file was changed: files that are ignored or left out are in the way: ["modules"]"#,
    );
    let look = "sed -n '1p;$p' package; cat modules/a || readlink modules";
    assert_eq!(sh(&path, look).await, "1\nmine\nkept");
    sh(&path, "rm modules/a").await;
    apply(&team, &directory, &base).await.unwrap().unwrap();
    assert_eq!(sh(&path, "sed -n '1p;$p' package; readlink modules").await, "one\nmine\n/opt");
}

#[tokio::test]
async fn files_go_through_git_lfs_again_and_again() {
    let script =
        "git init -q; git lfs install --local > /dev/null; git lfs track '*.png' > /dev/null
        echo old > old.png; echo 1 > main.py; git add .; git commit -qm first";
    let (team, directory, path) = take(script, "").await;
    let agent = team.agent().await;
    assert!(agent.sh("cat old.png").await.starts_with("version https://git-lfs"));
    for round in ["2", "3"] {
        let base = head(&team).await;
        agent.land(&format!("echo {round} | tee logo.png main.py; cp old.png {round}.png")).await;
        apply(&team, &directory, &base).await.unwrap().unwrap();
        let read = sh(&path, &format!("cat logo.png main.py {round}.png")).await;
        assert_eq!(read, format!("{round}\n{round}\nold"));
    }
}

#[tokio::test]
async fn a_filter_that_fails_changes_nothing() {
    let script = "git init -q; echo '*.bin filter=broken' > .gitattributes; echo 1 > main.py
        git config filter.broken.smudge false; git config filter.broken.required true";
    let (team, directory, path) = take(script, "").await;
    let base = head(&team).await;
    team.agent().await.land("echo 2 | tee z.bin main.py").await;
    crate::assert_has(apply(&team, &directory, &base).await.unwrap_err(), "z.bin");
    assert_eq!(sh(&path, "cat main.py; ls -A").await, "1\n.git\n.gitattributes\nmain.py");
}

#[tokio::test]
async fn edits_and_modes_that_git_does_not_see_are_kept() {
    let script = "git init -q; seq 9 > settings; git add .; git commit -qm first
        git update-index --assume-unchanged settings; echo mine >> settings; chmod 600 settings";
    let (team, directory, path) = take(script, "").await;
    let base = head(&team).await;
    team.agent().await.land("sed -i s/^1$/one/ settings; chmod +x settings").await;
    apply(&team, &directory, &base).await.unwrap().unwrap();
    let look = "sed -n '1p;$p' settings; stat -c %a settings";
    assert_eq!(sh(&path, look).await, "one\nmine\n700");
}

#[tokio::test]
async fn nested_repositories_come_in_and_credentials_are_named() {
    let scratch = tempfile::tempdir().unwrap();
    let script = "git init -q sub; git -C sub commit -q --allow-empty -m first
        git init -q top; cd top; git -c protocol.file.allow=always submodule add -q ../sub
        echo shared > .env; echo '*.log' > .gitignore; git add .; git commit -qm first
        git init -q app; git init -q app/inner; echo x > app/inner/m.py
        echo hush | tee .env.local app/.env asked.env a.log asked.log";
    sh(scratch.path(), script).await;
    let directory = Directory::open(&scratch.path().join("top")).await.unwrap();
    let path = scratch.path().join("w.git");
    let missing = directory.take(&path, &["none".into()]).await;
    crate::assert_has(missing.unwrap_err(), "cannot include none");
    let included = ["./asked.env".into(), "asked.log".into()];
    let (repository, left_out) = directory.take(&path, &included).await.unwrap();
    assert_eq!(left_out, [".env.local", "app/.env", "sub/"]);
    let team = Team { scratch, repository };
    assert_eq!(
        team.sh("git ls-tree -r --name-only HEAD | xargs").await,
        ".env .gitignore .gitmodules app/inner/m.py asked.env asked.log sub"
    );
}

#[tokio::test]
async fn a_link_to_a_commit_that_no_one_has_does_not_land() {
    let team = Team::new().await;
    let agent = team.agent().await;
    let nested = "git init -q app; git -C app commit -q --allow-empty -m first";
    crate::assert_has(
        agent.submit(nested).await.0.unwrap_err(),
        "\"app\" is a repository of its own",
    );
    agent.land("git config -f .gitmodules submodule.app.path app").await;
    crate::assert_has(team.sh("git ls-tree HEAD app").await, "160000");
}
