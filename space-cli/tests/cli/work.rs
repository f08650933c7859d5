//! No work in a checkout is dropped in silence, and none of the user's files is lost.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::{expect, json, kill_vmm, space, status, teams::sh, until, until_ended};

/// A repository on the host, and a namespace with a template that has Git.
struct Project<'a> {
    home: &'a Path,
    namespace: String,
    path: PathBuf,
    _scratch: tempfile::TempDir,
}

impl<'a> Project<'a> {
    fn new(home: &'a Path, script: &str) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("project");
        sh(scratch.path(), &format!("git init -qb main project; cd project; {script}"));
        let root = env::var("SPACE_TEST_ROOT").unwrap();
        let namespace = format!("project-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let project = Self { home, namespace, path, _scratch: scratch };
        project.expect(&format!("template build git --from tar:{root} --memory 256M"), 0);
        project
    }

    fn space(&self, words: &str) -> Command {
        let mut command = space(self.home, words);
        command.current_dir(&self.path).env("SPACE_NAMESPACE", &self.namespace);
        command
    }

    /// What it printed on standard output and on standard error.
    #[track_caller]
    fn expect(&self, words: &str, code: i32) -> (String, String) {
        expect(&mut self.space(words), code)
    }

    #[track_caller]
    fn exec(&self, name: &str, line: &str) -> String {
        expect(self.space(&format!("exec {name} -- sh -ec")).arg(line), 0).0
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        sh(&self.path, script)
    }

    /// Runs a script in the repository of the one workspace.
    fn in_workspace(&self, script: &str) -> String {
        let workspaces = json(&mut self.space("workspace ls --json"), 0);
        sh(workspaces[0]["path"].as_str().unwrap().as_ref(), script)
    }

    /// The subjects of the commits that are saved beside the checked-out one.
    fn saved_subjects(&self) -> String {
        let tips = "git for-each-ref --format='%(refname)^@' 'refs/space/*/branches'";
        let subjects =
            self.in_workspace(&format!("git show -s --format=%s $({tips}) | LC_ALL=C sort"));
        Vec::from_iter(subjects.lines()).join(", ")
    }
}

const COMMIT: &str = "git add -A; git commit -qm first";

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

/// The first branch of a `run` that a text names.
#[track_caller]
fn branch_in(said: &str) -> &str {
    &said[said.find("space/").expect(said)..][..14]
}

pub(crate) fn an_apply_that_meets_an_ignored_directory_changes_nothing(home: &Path) {
    let project = Project::new(
        home,
        &format!(
            "echo node_modules/ > .gitignore; seq 9 > package.json; {COMMIT}
            mkdir node_modules; echo kept > node_modules/a; echo mine >> package.json"
        ),
    );
    project.expect("create git --name d --dir .", 0);
    project.exec("d", "sed -i s/^1$/one/ package.json; ln -s /opt node_modules");
    assert_has(&project.expect("apply d", 125).1, "node_modules");
    assert_eq!(project.sh("sed -n '1p;$p' package.json; cat node_modules/a"), "1\nmine\nkept\n");
    project.exec("d", "rm node_modules .gitignore; echo > new");
    assert_eq!(
        project.expect("apply d", 0).0,
        "added   new\nchanged package.json\ndeleted .gitignore\n"
    );
}

pub(crate) fn an_apply_goes_through_git_lfs(home: &Path) {
    let track = "git lfs install --local; git lfs track '*.png'; echo 1 > main.py";
    let project = Project::new(home, &format!("{track}; {COMMIT}"));
    project.expect("create git --name d --dir .", 0);
    project.exec("d", "echo picture > logo.png; echo 2 > main.py");
    // As where Git LFS is configured, and the runtime cannot find it.
    project.sh("git config filter.lfs.process /missing/git-lfs");
    assert_has(&project.expect("apply d", 125).1, "git-lfs");
    assert_eq!(project.sh("ls; cat main.py"), "main.py\n1\n");
    project.sh("git lfs install --local --force");
    project.expect("apply d", 0);
    assert_eq!(project.sh("cat logo.png main.py"), "picture\n2\n");
}

pub(crate) fn only_a_real_deletion_deletes_on_the_host(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    project.expect("create git --name d --dir .", 0);
    let checkpoint = project.expect("checkpoint d", 0).0;
    let apply = |name: &str, line: &str| {
        project.exec(name, line);
        project.expect(&format!("apply {name}"), 0);
        project.sh("ls | xargs")
    };
    assert_eq!(apply("d", "echo 1 > a"), "a first\n");
    kill_vmm(|words| project.space(words), "d");
    assert_eq!(apply("d", "echo 1 > b"), "a b first\n");
    project.expect("fork d --name fork", 0);
    project.expect(&format!("rewind d {checkpoint}"), 0);
    assert_eq!(apply("d", "test ! -e a; echo 1 > c"), "a b c first\n");
    assert_eq!(apply("d", "rm c"), "a b first\n");
    // A fork goes on from what its original had applied.
    assert_eq!(apply("fork", "echo 2 > a; rm b"), "a first\n");
    assert_eq!(project.sh("cat a"), "2\n");
    let ignore = "git add a; git commit -qm a; git rm -q --cached a; echo a > .gitignore";
    assert_eq!(apply("fork", ignore), "a first\n");

    // A crash can leave a file empty, and another directory's checkout lacks this one's files.
    project.exec("d", "echo 1 > e");
    project.expect("apply d", 0);
    project.exec("d", ": > e; sync");
    kill_vmm(|words| project.space(words), "d");
    assert_has(&project.expect("apply d", 125).1, ":\ne\n");
    project.sh("mkdir ../other; echo > ../other/x");
    project.expect("create git --name other --dir ../other", 0);
    project.expect(&format!("rewind fork {}", project.expect("checkpoint other", 0).0), 0);
    assert_has(&project.expect("apply fork", 125).1, "another checkout");
    assert_eq!(project.sh("ls | xargs; cat e"), "a e first\n1\n");
}

pub(crate) fn a_crash_leaves_the_repository_of_a_checkout_whole(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    project.expect("create git --name d --dir .", 0);
    project.exec("d", "echo saved > a");
    assert_has(&project.expect("diff d", 0).0, "+saved");
    // To sync one file commits the journal, and so the names of all others, without their content.
    project.exec("d", "echo committed > b; git add b; git commit -qm b; echo > /c; sync /c");
    kill_vmm(|words| project.space(words), "d");
    assert_eq!(project.exec("d", "git fsck --no-dangling; git show HEAD:b"), "committed\n");
}

pub(crate) fn objects_that_a_crash_has_damaged_stop_no_save(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    project.expect("create git --name d --dir .", 0);
    // This is what a crash makes of the commits of a program that does not sync them.
    let damage = r#"cut() { truncate -s $1 .git/objects/$(git rev-parse $2 | sed 's|..|&/|'); }
        echo 1 > a; seq 9999 > b; git add -A; git commit -qm kept
        echo lost > c; git add c; git commit -qm broken; echo 3 > c; git commit -qam above
        echo 4 > d; git add d; cut 0 :a; cut 999 :b; cut 0 HEAD~:c; cut 0 :d; sync"#;
    project.exec("d", damage);
    kill_vmm(|words| project.space(words), "d");
    assert_has(&project.expect("apply d", 125).1, "a crash may have");
    project.exec("d", "rm .git/space-torn");
    project.expect("apply d", 0);
    assert_eq!(project.sh("cat a c d; wc -l < b"), "1\n3\n4\n9999\n");
    assert_eq!(project.exec("d", "git log -1 --format=%s"), "kept\n");
    project.expect("submit d --message mended", 0);
    project.expect("rm d", 0);
}

pub(crate) fn a_file_that_a_crash_may_have_torn_goes_nowhere_unnamed(home: &Path) {
    let files = "echo 1 > log; seq 999 > long; : > blank; echo data > .gitignore";
    let project = Project::new(home, &format!("{files}; {COMMIT}; mkdir data; echo 1 > data/in"));
    project.expect("create git --name d --dir . --include data", 0);
    project.exec("d", ": > saved");
    project.expect("diff d", 0);
    // This is what a crash makes of files whose data had not all been written.
    let damage = "echo whole > committed; git add committed; git commit -qm committed
        git init -q app; : > app/new; truncate -s 9 log; seq 99 > long; echo half > data/out
        : > old; touch -d 2020-01-01 old; : > ahead; touch -d tomorrow ahead; sync";
    project.exec("d", damage);
    kill_vmm(|words| project.space(words), "d");
    let torn = ":\nahead\napp/new\ndata/out\nlog\nlong\nold\n";
    assert_has(&project.expect("exec d -- true", 0).1.replace("space: d: ", ""), torn);
    project.expect("fork d --name fork", 0);
    for words in ["apply d", "submit d --message torn", "sync d", "apply fork"] {
        assert_has(&project.expect(words, 125).1, torn);
    }
    assert_eq!(project.sh("ls | xargs; cat log"), "blank data log long\n1\n");
    project.exec("d", "git stash -qu; git stash pop -q");
    assert_has(&project.expect("apply d", 125).1, torn);
    project.exec("d", "echo 2 | tee app/new data/out log; rm old ahead");
    assert_has(&project.expect("apply d", 125).1, ":\nlong\n");
    project.exec("d", "seq 9 > long; sync");
    kill_vmm(|words| project.space(words), "d");
    project.exec("d", "git mv long moved");
    assert_has(&project.expect("apply d", 125).1, ":\nmoved\n");
    // The next crash neither forgets a file, nor brings back one that was accepted and saved.
    project.exec("d", "git commit -qm moved; sync");
    kill_vmm(|words| project.space(words), "d");
    assert_has(&project.expect("apply d", 125).1, ":\nmoved\n");
    project.exec("d", "mkdir many; for n in $(seq 900); do echo $n > many/file-$n; done; sync");
    kill_vmm(|words| project.space(words), "d");
    assert_has(&project.expect("apply d", 125).1, "\nand 876 more\n");
    project.exec("d", "rm -r many");
    project.exec("d", "rm .git/space-torn");
    project.expect("apply d", 0);
    assert_eq!(project.sh("ls | xargs; cat log"), "app blank committed data log moved saved\n2\n");

    project.exec("fork", ": > last; sync");
    kill_vmm(|words| project.space(words), "fork");
    assert_has(&project.expect("rm fork", 0).1, "last\n");
}

pub(crate) fn commits_that_a_crash_has_interrupted_are_kept(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    project.expect("create git --name d --dir .", 0);
    // One branch has lost an object, and the other the rename of its lock file.
    let damage = r#"git checkout -qb side; echo kept > a; echo lost > b; git add -A; git commit -qm side
        truncate -s 0 .git/objects/$(git rev-parse :b | sed 's|..|&/|'); git checkout -qf main
        echo 1 > c; git add c; git commit -qm last
        cp .git/refs/heads/main /tmp/id; git update-ref HEAD HEAD~; cp /tmp/id .git/refs/heads/main.lock
        : > .git/index.lock; sync"#;
    project.exec("d", damage);
    kill_vmm(|words| project.space(words), "d");
    project.expect("submit d --message mended", 0);
    assert_eq!(project.exec("d", "git log -1 --format=%s; git show side:a"), "last\nkept\n");

    // Git syncs no reflog.
    let unlogged =
        "cp -r .git/logs /tmp; git checkout -q --detach; git commit -q --allow-empty -m left
        git checkout -q main; for n in 1 2; do echo $n$n > c; git stash push -qm $n; done
        rm -r .git/logs; mv /tmp/logs .git; sync";
    project.exec("d", unlogged);
    kill_vmm(|words| project.space(words), "d");
    project.exec("d", "git update-ref -d refs/stash");
    project.expect("diff d", 0);
    assert_eq!(
        project.saved_subjects(),
        "On main: 1, On main: 2, What a crash left of later commits, left"
    );

    let nested = "git init -q app; cd app; touch a; git add a
        git -c user.name=a -c user.email=a@example.test commit -qm a
        truncate -s 0 .git/objects/$(git rev-parse HEAD | sed 's|..|&/|')";
    project.exec("d", nested);
    assert_has(&project.expect("rm d", 125).1, "the history of app cannot be read");
    project.expect("rm --force d", 0);
}

pub(crate) fn work_that_git_overlooks_is_kept(home: &Path) {
    let project = Project::new(home, &format!("echo '*.log' > .gitignore; touch a b; {COMMIT}"));
    let hide = "git checkout -qb side; echo side > a; git commit -qam side; git push -q origin side
        git checkout -q main; git branch -qD side
        git update-index --assume-unchanged a; git update-index --skip-worktree b; echo 1 | tee a b
        git init -q app; echo 1 > app/kept.log; git -C app add kept.log
        git checkout -q --detach; git commit -q --allow-empty -m tagged; git tag v1; git checkout -q main
        git worktree add -q --detach /tmp/tree; echo tree > /tmp/tree/t; echo 1 > data.log/out";
    project.sh("mkdir data.log; touch data.log/in");
    let said = expect(project.space("run git --dir . --include data.log -- sh -ec").arg(hide), 0).1;
    let branch = branch_in(&said);
    let shown = project
        .sh(&format!("for it in a b app/kept.log data.log/out; do git show {branch}:$it; done"));
    assert_eq!(shown, "1\n1\n1\n1\n");
    assert_has(&said, "other branches and stashes are saved");
    assert_eq!(project.in_workspace("git show side:a"), "side\n");
    let others = "git log --format=%s --name-only --glob='refs/space/*/branches'";
    let others = project.in_workspace(others);
    assert!(others.contains("tagged\n") && others.contains("progress\n\nt\n"), "{others}");
}

pub(crate) fn a_run_keeps_the_commits_that_its_files_do_not_show(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    let run = |then: &str| {
        let line = format!("echo work > made; git add made; git commit -qm work; {then}");
        expect(project.space("run git --dir . -- sh -ec").arg(line), 0).1
    };
    let said = run("git revert --no-edit HEAD");
    assert_eq!(project.sh(&format!("git show {}~:made", branch_in(&said))), "work\n");
    assert_eq!(project.expect("workspace ls --json", 0).0, "[]\n");

    let said = run("git push -q origin HEAD:refs/for/feature; git reset -q --hard HEAD~");
    assert_has(&said, "stays, as it has more work");
    assert_eq!(project.in_workspace("git show feature:made"), "work\n");
}

pub(crate) fn what_only_the_index_or_a_remote_in_the_sandbox_has_is_saved(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    project.expect("create git --name d --workspace .", 0);
    project.exec(
        "d",
        r#"git config --global user.name a; git config --global user.email a@example.test
        stage() { echo $1 > mark; git add mark; echo other > mark; }
        git checkout -qb side; echo side | tee first > mark; git add -A; git commit -qm side
        git init -q --bare /tmp/near; git remote add near /tmp/near; git push -q near side
        git checkout -q main; git branch -qD side; git tag -am 'release notes' v1
        git notes add -m 'a remark'
        git worktree add -q --detach /tmp/tree; (cd /tmp/tree; stage worktree)
        git checkout -qb theirs; echo 1 > first; git commit -qam 1; git checkout -q main
        echo 2 > first; git commit -qam 2; git merge -q theirs > /dev/null || stage conflict
        git init -q app; cd app; git commit -q --allow-empty -m app; stage nested"#,
    );
    assert_has(&project.expect("rm d", 0).1, "other branches and stashes are saved");
    let saved = "git rev-parse $(git for-each-ref --format='%(refname)^@' 'refs/space/*/branches')";
    let marks = project.in_workspace(&format!("git grep -h . $({saved}) -- mark | sort | xargs"));
    assert_eq!(marks, "conflict nested other side worktree\n");
    assert_has(&project.in_workspace(&format!("git show -s $({saved})")), "release notes");
    assert_has(&project.in_workspace(&format!("git show $({saved})")), "+a remark");
}

pub(crate) fn commits_that_were_left_on_a_detached_head_are_saved(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    let prelude = "git config --global user.name a; git config --global user.email a@example.test
        write() { echo $1 > $1; git add $1; git commit -qm $1; }
        leave() { git checkout -q --detach; write $1; git checkout -q main; }";
    let run = |line: &str| {
        expect(project.space("run git --dir . -- sh -ec").arg(format!("{prelude}; {line}")), 0).1
    };
    // What was replaced or deleted on purpose keeps no workspace.
    run("write one; git commit -q --amend -m two; write three; git reset -q --hard HEAD~
        git checkout -qb side HEAD~; write four; git rebase -q main; git checkout -q main
        git branch -qD side; git checkout -q --detach; write five; git switch -qc rescued
        git commit -q --amend -m six");
    assert_eq!(project.expect("workspace ls --json", 0).0, "[]\n");

    let said = run("leave checkout; git branch side; write base
        git checkout -q --detach; write rebase; git rebase -q main side
        git worktree add -q --detach /tmp/tree; (cd /tmp/tree; write worktree); rm -r /tmp/tree
        git init -qb main app; (cd app; write app; leave nested)
        git checkout -q --detach; write orphan; git checkout -q --orphan pages; write page");
    assert_has(&said, "other branches and stashes are saved");
    assert_eq!(project.saved_subjects(), "app, base, checkout, nested, orphan, rebase, worktree");
}

pub(crate) fn the_commits_of_a_stopped_rebase_and_of_a_hidden_submodule_are_saved(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    let line = r#"git config --global user.name a; git config --global user.email a@example.test
        git config --global protocol.file.allow always
        write() { echo $1 > ${2:-$1}; git add ${2:-$1}; git commit -qm $1; }
        git init -qb main /tmp/lib; (cd /tmp/lib; write upstream)
        for it in moved closed; do
            git submodule add -q /tmp/lib $it; git -C $it remote set-url origin https://example.test/lib
        done
        git commit -qm libraries; git tag old
        for it in moved closed; do (cd $it; git checkout -q --detach; write $it); done
        git commit -qam bump; git submodule deinit -q closed; git checkout -q --recurse-submodules old
        git checkout -q main; write theirs first
        git checkout -q --detach; write switched; git rebase -q HEAD~ main
        git checkout -qb side HEAD~; write side first
        git worktree add -q --detach /tmp/tree; (cd /tmp/tree; echo edit > first; ! git rebase -q --autostash main)
        git -C moved worktree add -q --detach /tmp/other; echo edit > /tmp/other/new
        git checkout -q --detach HEAD~; write ours first; write waiting; ! git rebase -q main"#;
    expect(project.space("run git --dir . -- sh -ec").arg(line), 0);
    assert_eq!(
        project.saved_subjects(),
        "On (no branch): autostash, Work in progress, Work in progress, closed, moved, side, switched, waiting"
    );
}

pub(crate) fn a_look_at_an_old_commit_undoes_nothing_on_the_host(home: &Path) {
    let project = Project::new(home, &format!("echo 1 > a; {COMMIT}; echo 2 > b; {COMMIT}"));
    project.expect("create git --name d --dir .", 0);
    project.exec("d", "git checkout -q HEAD~; echo 3 > c");
    assert_has(&project.expect("apply d", 125).1, "HEAD is detached");
    project.exec("d", "git checkout -q --detach main");
    assert_eq!(project.expect("apply d", 0).0, "added   c\n");
}

pub(crate) fn an_apply_keeps_what_only_the_directory_has(home: &Path) {
    let strip =
        "echo '*.cfg filter=strip' > .gitattributes; git config filter.strip.clean 'sed /LOCAL/d'
        seq 5 > app.cfg; echo LOCAL >> app.cfg";
    let project = Project::new(home, &format!("{strip}; {COMMIT}; echo mine > notes"));
    project.expect("create git --name d --dir .", 0);
    project.exec("d", "sed -i s/1/one/ app.cfg");
    project.expect("apply d", 0);
    assert_eq!(project.sh("xargs < app.cfg"), "one 2 3 4 5 LOCAL\n");
    let taken = project.exec("d", "git rev-parse HEAD; git reset -q --hard HEAD~1");
    assert_has(&project.expect("apply d", 125).1, r#"undo that in ["notes"]"#);
    assert_eq!(project.sh("cat notes"), "mine\n");
    project.exec("d", &format!("git reset -q --soft {taken}"));
    assert_has(&project.expect("apply d", 0).0, "deleted notes");
}

pub(crate) fn the_files_of_a_nested_repository_come_back(home: &Path) {
    let library = "git init -q ../lib; git -C ../lib commit -q --allow-empty -m first
        git -c protocol.file.allow=always submodule add -q ../lib";
    let project = Project::new(home, &format!("{library}; {COMMIT}"));
    let nested =
        "git init -q app; git init -q 'app/in \"ner'; echo x | tee app/m.py 'app/in \"ner/n.py'";
    let said = expect(project.space("run git --dir . -- sh -ec").arg(nested), 0).1;
    let branch = project.sh("git for-each-ref --format='%(refname:short)' refs/heads/space");
    assert_has(&said, &format!("the branch {} of", branch.trim()));
    assert_has(&said, "left out lib/, which is a submodule");
    let files = project.sh(&format!("git ls-tree -rz --name-only {} | xargs -0", branch.trim()));
    assert_eq!(files, ".gitmodules app/in \"ner/n.py app/m.py lib\n");

    project.expect("create git --name d --dir .", 0);
    let commit = "git -c user.name=a -c user.email=a@example.test commit -qm one";
    project.exec("d", &format!("git init -q app; cd app; echo y > m.py; git add .; {commit}"));
    project.exec("d", &format!("git add -A 2> /dev/null; {commit}; ! git push"));
    project.expect("submit d -m app", 0);
    assert_eq!(project.in_workspace("git show main:app/m.py"), "y\n");
    project.exec("d", "echo z > lib/new.c");
    assert_has(&project.expect("submit d -m lib", 125).1, "own repositories:\nlib");
    assert_eq!(project.expect("apply d", 0).0, "added   app/m.py\nadded   lib/new.c\n");
    assert_eq!(project.sh("cat app/m.py lib/new.c; test -e lib/.git"), "y\nz\n");
    project.exec("d", "echo z > lib/next.c");
    assert_eq!(project.expect("apply d", 0).0, "added   lib/next.c\n");
}

pub(crate) fn the_history_of_a_nested_repository_is_saved(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    project.expect("create git --name d --dir .", 0);
    project.exec(
        "d",
        r#"git config --global user.name a; git config --global user.email a@example.test
        write() { echo $1 > file; git add file; git commit -qm $1; }
        git init -qb main /tmp/library; cd /tmp/library; write old; write upstream
        git clone -q --depth 1 file:///tmp/library /workspace/clone; cd /workspace/clone
        git remote set-url origin https://git.example.test/library
        git checkout -qb fix; write fix; git checkout -q main
        git init -qb main '../my app'; cd '../my app'; write one; write two
        git checkout -qb side; write side; git checkout -q main; echo stash > file; git stash -q"#,
    );
    // From here on, Git takes them for plain directories.
    project.expect("submit d -m files", 0);
    let emptied = "git init -q bare; cd bare; touch a; git add a; git commit -qm gone; git rm -q a";
    project.exec("d", emptied);
    assert_has(&project.expect("rm d", 0).1, "other branches and stashes are saved");
    let saved = "$(git for-each-ref --format='%(refname)' 'refs/space/*/branches')";
    let listed = project.in_workspace(&format!("git show -s --format=%b {saved}"));
    let show = |name: &str, what: &str| {
        let line = listed.lines().find(|it| it.ends_with(name)).expect(&listed);
        project.in_workspace(&what.replace("ID", &line[..40]))
    };
    assert_eq!(show("side of my app", "git log --format=%s ID | xargs"), "side two one\n");
    assert_eq!(show("stash@{0} of my app", "git show ID:file"), "stash\n");
    assert_eq!(show("fix of clone", "git log --format=%s ID; git show ID:file"), "fix\nfix\n");
    assert_eq!(show(" of bare", "git log --format=%s ID"), "gone\n");
    assert_eq!(listed.matches(" of clone").count(), 1, "{listed}");
}

pub(crate) fn a_killed_runtime_keeps_the_work_of_a_run(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    let mut run = project.space("run git --dir . -- sh -c");
    run.arg("echo work > made; sync; echo up; sleep 600");
    let mut run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let vmm = json(&mut project.space("ls --json"), 0)[0]["vmm_pid"].clone();
    let runtime = status(&vmm, 3).unwrap();
    kill_process(Pid::from_raw(runtime.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    let said = String::from_utf8(run.wait_with_output().unwrap().stderr).unwrap();
    assert_has(&said, "`space timeline`");
    until_ended(&runtime);

    let kept = json(&mut project.space("timeline --json"), 0)["checkpoints"][0].take();
    assert_has(kept["label"].as_str().unwrap(), "unsaved work of");
    assert_eq!(project.expect("ls --json", 0).0, "[]\n");
    project.expect(&format!("cp {}:/workspace/made ../kept", kept["id"].as_str().unwrap()), 0);
    assert_eq!(project.sh("cat ../kept"), "work\n");
}

pub(crate) fn an_export_carries_a_checkout_and_replaces_only_an_archive(home: &Path) {
    let project = Project::new(home, &format!("echo mine > first; {COMMIT}"));
    project.expect("create git --name d --dir .", 0);
    assert_has(&project.expect("export d first", 125).1, "not an exported sandbox");
    assert_eq!(project.sh("cat first; touch ../archive"), "mine\n");
    project.expect("export d ../archive", 0);
    project.exec("d", "echo work > made");
    project.expect("export d ../archive", 0);

    assert_has(&project.expect("import ../archive --name loose", 0).1, "was given no workspace");
    let source = json(&mut project.space("workspace ls --json"), 0)[0].take();
    let [name, path] = ["name", "path"].map(|it| source[it].as_str().unwrap());
    project.expect("rm d", 0);
    project.sh(&format!("git clone -q --bare {path} ../copy"));
    project.expect(&format!("workspace rm {name}"), 0);
    project.expect(&format!("workspace create {name} --from ../copy"), 0);
    project.expect(&format!("import ../archive --workspace {name}"), 0);
    project.expect("submit d -m moved", 0);
    assert_eq!(project.in_workspace("git show main:made"), "work\n");
}

pub(crate) fn rm_protects_a_checkout_that_was_imported_with_no_workspace(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}; echo mine > notes"));
    project.expect("create git --name d --dir .", 0);
    project.expect("export d ../archive", 0);
    project.expect("rm d", 0);
    project.expect("import ../archive", 0);
    project.expect("fork d --name unchanged", 0);
    assert_eq!(project.expect("rm unchanged", 0).1, "");

    let work = "git checkout -qb side; git commit -q --allow-empty -m one; git checkout -q main
        git commit -q --allow-empty -m two; echo work > made";
    project.exec("d", work);
    project.expect("export d ../archive", 0);
    project.expect("import ../archive --name again", 0);
    project.expect("fork again --name fork", 0);
    project.expect("suspend fork", 0);
    let said = project.expect("rm fork", 125).1;
    for part in ["no workspace", "made\n", " two\n", "side", "--force"] {
        assert_has(&said, part);
    }
    project.expect("rm --force fork again", 0);

    project.expect("update d --lifetime 1s", 0);
    let kept = until(|| {
        let all = json(&mut project.space("timeline --json"), 0)["checkpoints"].take();
        let mut all = all.as_array().unwrap().iter();
        all.find(|it| it["label"] == "unsaved work of d").map(|it| it["id"].clone())
    });
    project.expect(&format!("cp {}:/workspace/made ../kept", kept.as_str().unwrap()), 0);
    assert_eq!(project.sh("cat ../kept"), "work\n");
}

pub(crate) fn rm_saves_all_work_or_refuses(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    project.expect("create git --name d --dir . --user daemon", 0);
    let id = json(&mut project.space("inspect d --json"), 0)["id"].as_str().unwrap().to_owned();
    project.exec(
        "d",
        "git checkout -qb side; echo side > first; git commit -qam side; echo stash > first
        git stash -q; git checkout -q --orphan pages; echo page > index.html",
    );
    project.expect("fork d --name locked", 0);
    let said = project.expect("rm d", 0).1;
    assert_eq!(
        project.in_workspace(&format!("git show refs/space/{id}/saved:index.html")),
        "page\n"
    );
    assert_has(&said, "changes to 2 files were never applied");
    assert_has(&said, "other branches and stashes are saved");
    let others = format!("git rev-parse refs/space/{id}/branches^@ | xargs -I@ git show @:first");
    assert_eq!(project.in_workspace(&format!("{others} | sort")), "side\nstash\n");

    let lock = "mkdir -m 700 hidden; echo one > hidden/a; echo two > b; chmod 600 b";
    expect(project.space("exec locked --user root -- sh -ec").arg(lock), 0);
    project.expect("fork locked --name expiring", 0);
    project.expect("suspend locked", 0);
    let said = project.expect("rm locked", 125).1;
    assert!(["--force", "hidden/", "\"b\""].iter().all(|part| said.contains(part)), "{said}");
    assert_has(&project.expect("apply locked", 125).1, "not all files can be read");
    project.expect("rm --force locked", 0);

    let mut events = project.space("events").stdout(Stdio::piped()).spawn().unwrap();
    project.expect("update expiring --lifetime 3s", 0);
    let mut lines = BufReader::new(events.stdout.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.contains("the disk is kept")).unwrap();
    events.kill().and_then(|()| events.wait()).unwrap();
    let checkpoint = &line[line.find("cp-").unwrap()..][..35];
    project.expect(&format!("cp {checkpoint}:/workspace/hidden/a ../kept"), 0);
    assert_eq!(project.sh("cat ../kept"), "one\n");
}

pub(crate) fn a_removal_saves_what_a_process_wrote_up_to_its_end(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    let count = "n=0; while n=$((n + 1)); do echo $n >> count; echo $n; sleep 0.02; done";
    for (name, rest) in
        [("running", None), ("paused", Some("pause")), ("expiring", Some("suspend"))]
    {
        project.expect(&format!("create git --name {name} --dir ."), 0);
        let id = json(&mut project.space(&format!("inspect {name} --json")), 0)["id"].take();
        let id = id.as_str().unwrap();
        let mut counter = project.space(&format!("exec {name} -- sh -c"));
        let mut counter = counter.arg(count).stdout(Stdio::piped()).spawn().unwrap();
        let mut printed = BufReader::new(counter.stdout.take().unwrap()).lines();
        printed.next().unwrap().unwrap();
        rest.map(|verb| project.expect(&format!("{verb} {name}"), 0));
        if name == "expiring" {
            let mut events = project.space("events").stdout(Stdio::piped()).spawn().unwrap();
            project.expect("update expiring --lifetime 3s", 0);
            let lines = BufReader::new(events.stdout.take().unwrap()).lines();
            lines.map(Result::unwrap).find(|line| line.contains(r#""removed""#)).unwrap();
            events.kill().and_then(|()| events.wait()).unwrap();
        } else {
            project.expect(&format!("rm {name}"), 0);
        }
        let last: u64 = printed.last().unwrap().unwrap().parse().unwrap();
        counter.wait().unwrap();
        let workspaces = json(&mut project.space("workspace ls --json"), 0);
        let show = format!("git show refs/space/{id}/saved:count 2> /dev/null | tail -n 1");
        let read = |it: &serde_json::Value| sh(it["path"].as_str().unwrap().as_ref(), &show);
        let saved: String = workspaces.as_array().unwrap().iter().map(read).collect();
        assert!(saved.trim().parse::<u64>().unwrap() >= last, "{name}: {saved} of {last}");
    }
}

pub(crate) fn an_interrupted_run_keeps_and_names_its_work(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let mut run = project.space("run git --dir . -- sh -c");
        run.arg(format!("echo {code} > made; echo up; sleep 600"));
        let mut run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        kill_process(Pid::from_child(&run), signal).unwrap();
        let output = run.wait_with_output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{said}");
        assert_has(&said, "the work is on the branch space/");
        let branch = branch_in(&said);
        assert_eq!(project.sh(&format!("git show {branch}:made")), format!("{code}\n"));
        assert_eq!(project.expect("workspace ls --json", 0).0, "[]\n");
    }
}

pub(crate) fn a_killed_run_has_named_the_branch_that_gets_its_work(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    let kill_run = |line: &str, meanwhile: &dyn Fn()| {
        let mut run = project.space("run git --dir . -- sh -c");
        run.arg(format!("{line}; echo up; sleep 600"));
        let mut run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        meanwhile();
        run.kill().unwrap();
        let said = String::from_utf8(run.wait_with_output().unwrap().stderr).unwrap();
        branch_in(&said).to_owned()
    };
    let branch = kill_run("echo work > made", &|| ());
    until(|| (project.expect("workspace ls --json", 0).0 == "[]\n").then_some(()));
    assert_eq!(project.sh(&format!("git show {branch}:made")), "work\n");

    // The workspace has the only copy of what a fork did.
    let branch = kill_run("echo more > made", &|| {
        let id = json(&mut project.space("ls --json"), 0)[0]["id"].take();
        project.expect(&format!("fork {} --name fork", id.as_str().unwrap()), 0);
        project.exec("fork", "echo fork > made");
        project.expect("rm fork", 0);
    });
    until(|| (!project.sh(&format!("git branch --list {branch}")).is_empty()).then_some(()));
    project.expect("shutdown", 0);
    let saved =
        "git for-each-ref --format='%(refname):made' 'refs/space/*/saved' | xargs git show | sort";
    assert_eq!(project.in_workspace(saved), "fork\nmore\n");
}

pub(crate) fn untracked_credentials_stay_out_unless_they_are_asked_for(home: &Path) {
    let project = Project::new(home, &format!("echo > first; {COMMIT}"));
    fs::write(project.path.join(".env.local"), "TOKEN=hush\n").unwrap();
    project.sh(
        "git add -N .env.local; echo plain > notes; openssl genpkey -algorithm ed25519 -out deploy",
    );
    project
        .sh("git init -q app; echo '/local.*' > app/.git/info/exclude; touch app/local.yml app/a");
    let (listed, said) = project.expect("run git --dir . -- ls -A . app", 0);
    assert_eq!(listed, ".:\n.git\napp\nfirst\nnotes\n\napp:\na\n");
    assert_has(&said, "left out .env.local, which is a credential");
    assert_has(&said, "left out deploy, which is a credential");
    project.sh("git reset -q; rm -rf app");
    let (read, said) = project.expect("run git --dir . --include .env.local -- cat .env.local", 0);
    assert_eq!(read, "TOKEN=hush\n");
    assert!(said.contains("deploy") && !said.contains(".env.local"), "{said}");
    // The branch may be pushed.
    project.expect("run git --dir . --include ./.env.local -- touch made", 0);
    let files = project.sh("git log --branches --format= --name-only | sort -u | xargs");
    assert_eq!(files, "first made notes\n");
}
