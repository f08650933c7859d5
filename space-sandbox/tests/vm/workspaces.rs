//! Sandboxes that work on one repository.

use std::{fs, path::Path, process::Command, time::Duration};

use space_sandbox::{ErrorKind::*, EventKind, Idle, Result, State, Submission};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    event, sh, until,
    web::{TOKEN, Web},
};

pub(crate) fn git(repository: &Path, words: &str) -> String {
    let output =
        Command::new("git").args(words.split(' ')).current_dir(repository).output().unwrap();
    assert!(output.status.success(), "{words}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

#[apply(vm_test!)]
#[also(OnCluster)]
async fn stale_work_merges_and_a_retry_lands_once(fixture: Fixture) -> Result<()> {
    let runtime = fixture.tenant().await?;
    runtime.workspaces().create("shop").await?;
    // On a cluster the path is that of a mirror, which this call brings up to date.
    let in_shop =
        async |words: &str| git(&runtime.workspaces().get("shop").await.unwrap().path, words);
    let one = runtime.sandboxes().create("debian").user("daemon").workspace("shop").await?;
    sh(&one, "seq 30 > list; echo '*.log' > .gitignore").await?;
    assert!(matches!(one.submit("'$(first)'").await?, Submission::Landed { merged: false, .. }));
    let two = one.fork().await?;
    let mut events = runtime.events().await?;

    sh(&one, "sed -i s/^1$/one/ list; echo theirs > a.log; mkdir b.log; touch b.log/x; git add -f *.log; git commit -qam one")
        .await?;
    sh(&two, "sed -i s/^30$/thirty/ list; echo mine | tee a.log b.log").await?;
    let before = two.checkpoint().await?;
    let Submission::Landed { head, .. } = two.submit("two").await? else { panic!() };
    sh(&one, "git push").await?;
    let submitted = |kind| {
        if let EventKind::Submitted { submission, .. } = kind { Some(submission) } else { None }
    };
    assert!(matches!(
        event(&mut events, &one, submitted).await?,
        Submission::Landed { merged: true, .. }
    ));
    two.rewind(&before).discard().await?;
    let again = two.submit("two, again").await?;
    assert!(
        matches!(again, Submission::AlreadyThere { ref commit, .. } if *commit == head),
        "{again}"
    );
    assert_eq!(in_shop("rev-list --count --no-merges main").await, "4");
    assert_eq!(in_shop("log -1 --format=%s main --grep=first").await, "'$(first)'");

    sh(&two, "sed -i s/^1$/uno/ list").await?;
    let Submission::Rejected { conflicts, kept, .. } = two.submit("uno").await? else { panic!() };
    let hunk = &conflicts[0].hunks[0];
    assert_eq!((&*conflicts[0].path, &*hunk.present, &*hunk.proposed), ("list", "one\n", "uno\n"));
    assert!(in_shop(&format!("show {kept}:list")).await.starts_with("uno"));
    assert_fails(two.sync().await, Conflict, "a.log\nb.log");
    sh(&two, "mv a.log c.log; mv b.log d.log; echo new > draft; sed -i s/^15$/fifteen/ list")
        .await?;
    assert_eq!(two.sync().await?.conflicts, ["list"]);
    assert_fails(two.submit("markers").await, Conflict, "conflict markers:\nlist");
    let resolve = "sed -i '/^[<=>]/d;/^one/d' list; cat c.log d.log; git status --short draft";
    assert_eq!(sh(&two, resolve).await?, "mine\nmine\n?? draft");
    sh(&two, "touch .git/index.lock .git/space-busy # as a killed submit leaves it").await?;
    assert!(matches!(two.submit("resolved").await?, Submission::Landed { .. }));
    assert_eq!(in_shop("grep -h [a-z] main -- list").await, "uno\nfifteen\nthirty");

    let stash = "echo a > draft; git stash -q; echo b > draft; git commit -qam b; ! git stash pop";
    sh(&two, stash).await?;
    assert_fails(two.submit("markers").await, Conflict, "conflict markers:\ndraft");

    let elsewhere = runtime.sandboxes().create(&before).workspace("shop").branch("other");
    assert_fails(elsewhere.await, Conflict, "another checkout already:\nmain of shop");
    assert_fails(runtime.workspaces().remove("shop").await, Conflict, "has a checkout");
    let plain = runtime.sandboxes().create(&before).await?;
    assert_fails(plain.sync().await, InvalidInput, "has no workspace");
    let said = sh(&plain, "! git fetch 2>&1").await?;
    assert!(said.contains("has no workspace"), "{said}");
    runtime.checkpoints().remove(before.id()).await
}

#[apply(vm_test!)]
#[also(OnCluster)]
async fn work_in_progress_is_saved_and_keeps_nothing_awake(fixture: Fixture) -> Result<()> {
    let runtime = fixture.tenant().await?;
    let workspaces = runtime.workspaces();
    let mut events = runtime.events().await?;
    let path = &workspaces.create("shop").await?.path;
    let create = || runtime.sandboxes().create("debian").workspace("shop").branch("new/idea");
    let sandbox = create().save_work_every(Duration::from_secs(1)).await?;
    let saved = async |id| {
        let work = workspaces.saved_work("shop", id).await.unwrap();
        work.map(|work| git(path, &format!("ls-tree --name-only {work}")))
    };
    sh(&sandbox, "touch a").await?;
    while saved(sandbox.id()).await.as_deref() != Some("a") {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(
        sh(&sandbox, "git status --short --branch").await?,
        "## new/idea...origin/new/idea [gone]\n?? a"
    );
    sandbox.update().idle(Idle::default().pause_after(Duration::from_secs(4))).await?;
    let is_paused =
        |kind| matches!(kind, EventKind::Changed { state: State::Paused, .. }).then_some(());
    event(&mut events, &sandbox, is_paused).await?;
    sandbox.remove().await?;

    let sandbox = create().save_work_every(Duration::MAX).await?;
    sh(&sandbox, "touch b").await?;
    sandbox.suspend().await?;
    assert_eq!(saved(sandbox.id()).await.unwrap(), "b");
    sh(&sandbox, "touch c; git init -q within").await?;
    sandbox.remove().await?;
    assert_eq!(saved(sandbox.id()).await.unwrap(), "b\nc");
    assert_eq!(Vec::from_iter(workspaces.get("shop").await?.heads.into_keys()), ["main"]);

    assert_fails(create().workspace("none").await, NotFound, "no workspace none");
    let bare =
        runtime.sandboxes().create(crate::small_root()).memory(space_sandbox::Size::mib(128));
    assert_fails(bare.workspace("shop").await, CommandFailed, "the image has no git");
    workspaces.remove("shop").await?;
    assert!(!path.exists() && workspaces.list().await?.is_empty());
    Ok(())
}

#[apply(vm_test!)]
async fn an_upstream_is_reached_with_a_token_that_is_not_kept(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let workspaces = fixture.tenant().await?.workspaces();
    let commit = "git -c user.name=A -c user.email=a@example.test commit -q --allow-empty -m";
    web.prepare(&format!(
        "git init -qb trunk w; cd w; {commit} one; git clone -q --bare . ../repo"
    ));
    let url = format!("http://{}/private/git/repo", web.http);
    let wrong = workspaces.create("shop").upstream(&url).token("wrong").await;
    assert_fails(wrong, CommandFailed, "Username");
    assert_fails(
        workspaces.create("shop").upstream(url.replace("//", "//me:pw@")).await,
        InvalidInput,
        "login",
    );
    let workspace = workspaces.create("shop").upstream(&url).token(TOKEN).await?;
    assert_eq!(workspace.branch, "trunk");

    let own = format!(
        "git clone -q {} v; cd v; touch v; git add v; {commit} v; git push -q",
        workspace.path.display()
    );
    web.prepare(&format!(
        "({own}); cd w; touch w; git add w; {commit} w; git push -q ../repo trunk"
    ));
    assert_fails(workspaces.push("shop").token(TOKEN).await, Conflict, "pull first");
    assert!(matches!(
        workspaces.pull("shop").token(TOKEN).await?,
        Submission::Landed { merged: true, .. }
    ));
    let head = workspaces.push("shop").branch("trunk").token(TOKEN).await?;
    assert_eq!(git(&web.directory().join("repo"), "rev-parse trunk"), head.as_str());
    let stored = format!("{} {}/state.sqlite*", workspace.path.display(), fixture.home.display());
    web.prepare(&format!("grep -rqa trunk {stored}; grep -ra {TOKEN} {stored} || test $? = 1"));
    Ok(())
}

#[apply(vm_test!)]
async fn an_apply_that_cannot_be_undone_at_once_is_undone_with_no_call(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let project = tempfile::tempdir()?;
    let project = project.path().canonicalize()?;
    fs::write(project.join("a"), "old")?;
    let runtime = builder(home.path()).open().await?;
    let workspace = runtime.workspaces().create("shop").directory(&project).await?;
    runtime.close().await?;
    // A runtime has died after it set a file aside, and the next cannot read the journal at first.
    let stage = project.join(".space-apply-0123456789ab");
    let journal = workspace.path.join("space-apply.json");
    fs::create_dir(&stage)?;
    fs::rename(project.join("a"), stage.join("old-0"))?;
    fs::write(&journal, "")?;
    let runtime = builder(home.path()).open().await?;
    assert!(stage.exists());
    let sample = include_str!("../../../space-git/tests/git/apply-journal-1.json");
    fs::write(&journal, sample.replace("/project", project.to_str().unwrap()))?;
    until(|| !journal.exists()).await;
    assert_eq!((fs::read_to_string(project.join("a"))?, stage.exists()), ("old".into(), false));
    runtime.close().await
}
