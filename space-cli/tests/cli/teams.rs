//! A project on a laptop, agents and notes.

use std::{env, fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use crate::{expect, json, space};

pub(crate) fn sh(directory: &Path, script: &str) -> String {
    let mut sh = Command::new("sh");
    let git = "git() { command git -c user.name=me -c user.email=me@example.test \"$@\"; }";
    expect(sh.args(["-ec", &format!("{git}; {script}")]).current_dir(directory), 0).0
}

pub(crate) fn a_directory_goes_in_and_the_work_comes_back(home: &Path) {
    let scratch = tempfile::tempdir().unwrap();
    let root = env::var("SPACE_TEST_ROOT").unwrap();
    sh(
        scratch.path(),
        "git init -q main; cd main; seq 9 > a; echo '*.key' > .gitignore; git add .
        git commit -qm first; git worktree add -qb mine '../my project'",
    );
    let project = &scratch.path().join("my project");
    sh(project, "echo 10 >> a; echo hush > a.key");
    let head = sh(project, "git rev-parse HEAD");
    let space = |words: &str| {
        let mut command = space(home, words);
        command.current_dir(project);
        command
    };

    fs::set_permissions(home, PermissionsExt::from_mode(0o755)).unwrap();
    let options = format!("tar:{root} --memory 256M --dir . --user daemon");
    expect(&mut space(&format!("create {options} --name box")), 0);
    let edit = "git status --short; ls; sed -i s/^1$/one/ a; echo new > b";
    assert_eq!(expect(space("exec box -- sh -ec").arg(edit), 0).0, "a\n");
    let patch = expect(&mut space("diff box"), 0).0;
    assert!(
        patch.contains("\n+one\n") && patch.contains("\n+new\n") && !patch.contains("+10"),
        "{patch}"
    );
    sh(project, "echo other > b");
    assert!(expect(&mut space("apply box"), 1).0.contains("b: CONFLICT"));
    sh(project, "rm b; echo 11 >> a");
    assert_eq!(expect(&mut space("apply box"), 0).0, "added   b\nchanged a\n");
    assert_eq!(sh(project, "sed -n '1p;$p' a; cat b"), "one\n11\nnew\n");
    assert_eq!(expect(&mut space("diff box"), 0).0, "");

    let said = expect(&mut space(&format!("run {options} -- mv b c")), 0).1;
    let branch = sh(project, "git for-each-ref --format='%(refname:short)' refs/heads/space");
    assert!(said.contains(&format!("the branch {} of", branch.trim())), "{said}");
    assert_eq!(sh(project, &format!("git ls-tree --name-only {branch}")), ".gitignore\na\nc\n");
    assert_eq!(
        (sh(project, "git rev-parse HEAD"), sh(project, "ls")),
        (head, "a\na.key\nb\n".into())
    );
    assert_eq!(json(&mut space("workspace ls --json"), 0).as_array().unwrap().len(), 1);

    fs::write(project.join("bob.toml"), "workspaces = ['*']\npaths = ['a']\nnotebooks = ['team']")
        .unwrap();
    expect(&mut space("agent set bob bob.toml"), 0);
    let handed = expect(&mut space("handoff box --to bob -m yours"), 0).0;
    assert!(handed.ends_with("\ndropped: changing *\n"), "{handed}");
    assert!(
        expect(&mut space("--agent bob submit box -m all"), 125)
            .1
            .contains("may not change [\"b\"]")
    );
    expect(&mut space("--agent bob exec box -- rm b"), 0);
    assert!(expect(&mut space("--agent bob submit box -m some"), 0).0.starts_with("landed as"));
    assert!(expect(&mut space("sync box"), 0).0.starts_with("at "));

    assert_eq!(
        expect(&mut space("--agent bob note put team numbers words --tag style"), 0).0,
        "1\n"
    );
    assert!(
        expect(&mut space("--agent bob note put own key text"), 125).1.contains("ceiling of bob")
    );
    // In a home that others may enter, they can read nothing but the digests of what is cached, and the backend.
    let open = "find . -mindepth 1 \\( -name cache -o -name programs -o ! -perm /077 \\) -prune -o ! -type d -print";
    sh(home, "touch control; chmod 644 control");
    assert_eq!(sh(home, open), "./control\n");
    // The next runtime has them all.
    expect(&mut space("shutdown"), 0);
    assert_eq!(json(&mut space("note search word --tag style --json"), 0)[0]["author"], "bob");
    let grant = json(&mut space("--agent bob inspect box --json"), 0)["grants"][0].clone();
    assert_eq!((&grant["note"], &grant["revoked"]), (&"yours".into(), &false.into()));
    expect(space("agent revoke").arg(grant["id"].as_str().unwrap()), 0);
    expect(&mut space("shutdown"), 0);
    assert!(expect(&mut space("--agent bob sync box"), 125).1.contains("was revoked"));
}
