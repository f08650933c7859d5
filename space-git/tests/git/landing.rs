//! Pushes, and what becomes of them.

use space_core::ErrorKind;
use space_git::{Repository, Submission};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Team, assert_has};

#[tokio::test(flavor = "multi_thread")]
async fn stale_pushes_that_race_all_land() {
    let team = Team::new().await;
    let mut agents = Vec::new();
    for _ in 0..8 {
        agents.push(team.agent().await);
    }
    let work = agents.iter().enumerate().map(async |(n, agent)| {
        agent.land(&format!("sed -i 's/^{}$/agent {n}/' numbers", 5 * n + 1)).await;
        agent.land(&format!("echo > 'file {n}'")).await;
    });
    futures::future::join_all(work).await;
    assert_eq!(team.sh("git show main:numbers | grep -c agent").await, "8");
    assert_eq!(team.sh("git ls-tree main | grep -c file").await, "8");
    assert_eq!(team.sh("git fsck --strict --no-progress").await, "");
    assert_eq!(agents[0].sh("git pull -q; git status --short; ls | wc -l").await, "9");
}

#[tokio::test]
async fn a_conflict_has_its_paths_and_hunks_and_is_kept() {
    let team = Team::new().await;
    team.agent().await.land("echo old > gone").await;
    let first = team.agent().await;
    let second = team.agent().await;
    first.land("sed -i 's/^3$/three/; s/^30$/thirty/' numbers; rm gone").await;
    let head = team.sh("git rev-parse main").await;
    let edit = "sed -i 's/^3$/drei/; s/^20$/zwanzig/; s/^30$/dreißig/' numbers; echo new > gone
                echo '* merge=union' > .gitattributes";
    let (outcome, printed) = second.submit(edit).await;
    let Ok(Submission::Rejected { conflicts, kept, .. }) = outcome else { panic!("{printed}") };
    let [gone, numbers] = &conflicts[..] else { panic!("{conflicts:?}") };
    assert_eq!((&*gone.path, gone.hunks.len(), &*numbers.path), ("gone", 0, "numbers"));
    assert_has(&gone.reason, "deleted in the present and modified in the work");
    let hunks: Vec<_> =
        numbers.hunks.iter().map(|it| (it.line, &*it.present, &*it.proposed)).collect();
    assert_eq!(hunks, [(3, "three\n", "drei\n"), (30, "thirty\n", "dreißig\n")]);
    assert_has(&printed, "remote: dreißig");
    assert_eq!(team.sh("git rev-parse main").await, head);
    assert_eq!(team.sh(&format!("git show {kept}:gone")).await, "new");

    assert_has(second.refused("git pull --no-rebase").await, "CONFLICT (modify/delete)");
    second.land("git checkout -q --ours numbers").await;
    assert_eq!(team.sh("git show main:numbers | sed -n 3p").await, "drei");
}

#[tokio::test]
async fn work_that_is_submitted_again_lands_once() {
    let team = Team::new().await;
    let agent = team.agent().await;
    let other = team.agent().await;
    other.land("echo > other").await;
    agent.land("echo 41 >> numbers").await;
    let first = agent.sh("git rev-parse HEAD").await;
    other.land("git pull -q; sed -i '$d' numbers").await;
    let head = team.sh("git rev-parse main").await;
    assert_has(agent.sh("git push").await, "already there");

    // After a rewind the same edit is another commit.
    let again =
        "git reset -q --hard HEAD^; git commit -q --allow-empty -m again; echo 41 >> numbers";
    let (outcome, printed) = agent.submit(again).await;
    let Ok(Submission::AlreadyThere { commit, .. }) = outcome else { panic!("{printed}") };
    assert_eq!((commit.to_string(), team.sh("git rev-parse main").await), (first, head));

    // One who has seen it undone, and does it again, means it.
    agent.land("git fetch -q; git reset -q --hard origin/main; echo 41 >> numbers").await;
    assert_eq!(team.sh("git show main:numbers | tail -n1").await, "41");
}

#[tokio::test]
async fn the_same_files_from_a_later_base_are_new_work() {
    let team = Team::new().await;
    let early = team.agent().await;
    let late = team.agent().await;
    late.land("echo > draft").await;
    early.land("echo > final").await;
    late.land("rm draft; echo > final").await;
    assert_eq!(team.sh("git ls-tree --name-only main").await, "final\nnumbers");
}

#[tokio::test]
async fn grants_limit_branches_and_paths() {
    let team = Team::new().await;
    let free = team.agent().await;
    let agent = team.agent().await;
    free.sh("git checkout -qb hidden; echo > secret; git add -A; git commit -qm s").await;
    let hidden = free.sh("git push -q origin hidden >/dev/null 2>&1; git rev-parse HEAD").await;
    team.sh("git tag v1 hidden").await;
    assert_has(free.sh("git ls-remote").await, "refs/tags/v1");

    *agent.prefixes.lock().unwrap() = ("main", "docs/");
    let listed = agent.sh("git ls-remote -q | cut -f2").await;
    assert_eq!(listed, "HEAD\nrefs/heads/main");
    let by_id = format!("git -c protocol.version=2 fetch origin {hidden}");
    assert_has(agent.refused(&by_id).await, "unadvertised object");
    assert_has(
        agent.refused("git push origin HEAD:hidden").await,
        "no grant for the branch hidden",
    );
    agent.land("mkdir docs; echo > docs/a").await;
    let (outcome, printed) = agent.submit("git mv numbers docs/numbers").await;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_has(&printed, r#"ada may not change ["numbers"]; the work is kept on refs/space/"#);
    assert_has(agent.refused("git push origin HEAD:refs/for/main-2").await, "may not change");

    // A merge that drops the work of others changes their paths.
    free.land("git checkout -q main; echo > theirs").await;
    let drop = "git reset -q --hard HEAD^; git fetch -q; git merge -q -s ours origin/main";
    assert_has(agent.submit(drop).await.1, r#"may not change ["theirs"]"#);
    *agent.prefixes.lock().unwrap() = ("none", "");
    assert_has(agent.refused("git fetch").await, "ada has no grant for any branch");
}

#[tokio::test]
async fn history_is_never_rewritten_and_no_hook_runs() {
    let team = Team::new().await;
    let agent = team.agent().await;
    let hooks = "mkdir hooks; for it in pre-receive update reference-transaction post-receive; do
                 printf '#!/bin/sh\\nexit 1' > hooks/$it; chmod +x hooks/$it; done";
    team.sh(hooks).await;
    agent.land("echo > a").await;
    let head = team.sh("git rev-parse main").await;
    agent.sh("git push -q --force origin HEAD^:refs/heads/main").await;
    assert_has(
        agent.refused("git push origin :refs/heads/main").await,
        "does not support deleting",
    );
    assert_has(agent.refused("git tag t; git push origin t").await, "takes branches alone");
    let orphan = "git push origin $(git commit-tree -m o HEAD^^{tree}):refs/heads/main";
    assert_has(agent.refused(orphan).await, "no history in common");
    let dot_git = r#"tree=$(printf '040000 tree %s\t.git\n' $(git rev-parse HEAD^{tree}) | git mktree)
                     git push origin $(git commit-tree -p HEAD -m x $tree):refs/heads/main"#;
    assert_has(agent.refused(dot_git).await, "hasDotgit");
    assert_eq!(team.sh("git rev-parse main").await, head);
}

#[tokio::test]
async fn a_client_far_behind_sends_only_its_own_work() {
    let team = Team::new().await;
    team.agent().await.land("for n in $(seq 300); do echo $n > f$n; done").await;
    let behind = team.agent().await;
    let busy = team.agent().await;
    busy.land("for n in $(seq 100); do git commit -q --allow-empty -m $n; done").await;
    let packs = team.sh("ls objects/pack").await;
    assert_has(&packs, ".pack");
    behind.land("echo > late").await;
    assert_eq!(team.sh("ls objects/pack").await, packs);
}

#[tokio::test]
async fn work_in_progress_is_saved_and_a_lock_left_by_a_power_cut_is_cleared() {
    let team = Team::new().await;
    let agent = team.agent().await;
    let save = "echo > a; git add a; git commit -qm a; git push -q origin HEAD:refs/saved; git rev-parse HEAD";
    let saved = agent.sh(save).await;
    assert_eq!(team.repository.saved_work(agent.id).await.unwrap().unwrap().to_string(), saved);
    assert_has(agent.sh("git ls-remote").await, &saved);
    assert!(!team.agent().await.sh("git ls-remote").await.contains(&saved));

    team.sh("touch refs/heads/main.lock").await;
    assert_has(agent.submit("true").await.1, "main.lock");
    Repository::open(team.repository.path()).await.unwrap();
    agent.land("true").await;
}

#[tokio::test]
async fn what_is_not_the_protocol_is_refused() {
    let team = Team::new().await;
    let agent = team.agent().await;
    let push = |rest: &str| format!("0016git-receive-pack /{rest}");
    let update = format!("0065{0} {0} refs/heads/main0000", "1".repeat(40));
    for (request, answer) in [
        ("0018git-upload-archive /".into(), "fetch and push alone"),
        (push("zzzz"), "not Git's protocol"),
        (push("0009a b c"), "not the id of a commit"),
        (push(&format!("{update}PACK and then some words")), "the pack was refused"),
    ] {
        let (mut client, server) = tokio::io::duplex(1 << 16);
        client.write_all(request.as_bytes()).await.unwrap();
        client.shutdown().await.unwrap();
        let _ = team.repository.serve(server, agent.clone()).await;
        let mut reply = String::new();
        client.read_to_string(&mut reply).await.unwrap();
        assert_has(reply, answer);
    }
}

#[tokio::test]
async fn a_full_workspace_takes_no_push_and_ends_one_that_is_under_way() {
    let team = Team::new().await;
    let agent = team.agent().await;
    let (mut client, server) = tokio::io::duplex(1 << 16);
    let stalled = async {
        let update = format!("0065{0} {0} refs/heads/main0000", "1".repeat(40));
        let push = format!("0016git-receive-pack /{update}PACK\0\0\0\x02\0\0\0\x01");
        client.write_all(push.as_bytes()).await.unwrap();
        let mut reply = char::from(client.read_u8().await.unwrap()).to_string();
        // What a killed `index-pack` leaves, and a killed `unpack-objects`.
        let left = "pack/tmp_pack_left tmp_objdir-left/loose";
        team.sh(&format!("cd objects; mkdir tmp_objdir-left; truncate -s 16G {left}")).await;
        client.read_to_string(&mut reply).await.map(|_| reply)
    };
    let (reply, _) = tokio::join!(stalled, team.repository.serve(server, agent.clone()));
    assert_has(reply.unwrap(), "unpack the workspace is at its limit of 32 GiB");
    assert_has(agent.refused("git commit -q --allow-empty -m more; git push").await, "git gc");

    team.sh("touch -d yesterday objects/pack/tmp_* objects/tmp_*").await;
    team.sh("git gc -q --prune=2.hours.ago").await;
    agent.land("true").await;
}
