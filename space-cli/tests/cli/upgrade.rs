//! What the first release has left in a home, under this build. `cargo xtask upgrade` runs it.

use std::{
    env,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use crate::{expect, json, small_root, space, teams::sh};

/// Prints a word that is only in memory, and fails unless the process that was started is there.
const ALIVE: &str = "cat /dev/shm/word; pidof sleep > /dev/null";

pub(crate) fn what_the_release_left_goes_on(home: &Path) {
    let scratch = tempfile::tempdir().unwrap();
    let project = scratch.path().join("project");
    sh(
        scratch.path(),
        "git init -q project; cd project; echo 0 > a; git add a; git commit -qm first",
    );
    let old = |words: &str| {
        let mut command = Command::new(env::var("SPACE_TEST_RELEASED").unwrap());
        command.args(space(home, words).get_args()).current_dir(scratch.path());
        command
    };
    let new = |words: &str| {
        let mut command = space(home, words);
        command.current_dir(scratch.path());
        command
    };
    let shell = |space: &dyn Fn(&str) -> Command, name: &str, line: &str| {
        expect(space(&format!("exec {name} -- sh -ec")).arg(line), 0).0
    };

    for name in ["running", "suspended"] {
        let create = format!("create --name {name} --memory 128M --checkpoint-every 1s");
        expect(old(&create).arg(small_root()), 0);
        expect(&mut old(&format!("exec {name} -d -- sleep 100000")), 0);
        shell(&old, name, &format!("echo {name} > /dev/shm/word"));
    }
    let latest = || json(&mut old("inspect running --json"), 0)["latest"]["checkpoint"].take();
    // The second of these has begun after the word was written.
    let mut automatic = latest();
    for _ in 0..2 {
        while latest() == automatic {
            shell(&old, "running", ALIVE);
        }
        automatic = latest();
    }
    shell(&old, "running", "echo later > /dev/shm/word");
    expect(&mut old("export suspended archive"), 0);
    expect(&mut old("suspend suspended"), 0);
    let root = env::var("SPACE_TEST_ROOT").unwrap();
    expect(&mut old(&format!("create tar:{root} --name coder --memory 256M --dir project")), 0);
    shell(&old, "coder", "echo 1 > a; echo 1 > b");
    expect(&mut old("apply coder"), 0);
    let key = expect(&mut old("key create --role admin"), 0).0;
    let vmm = json(&mut old("inspect running --json"), 0)["vmm_pid"].take();
    expect(&mut old("shutdown --detach"), 0);

    let mut server =
        new("serve --wait 1m --listen 127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap();
    let mut url = String::new();
    BufReader::new(server.stdout.take().unwrap()).read_line(&mut url).unwrap();
    assert_eq!(shell(&new, "running", ALIVE), "later\n");
    let adopted = json(&mut new("inspect running --json"), 0);
    assert!(
        vmm.is_u64() && adopted["vmm_pid"] == vmm && adopted["recovery"].is_null(),
        "{adopted}"
    );
    assert_eq!(shell(&new, "suspended", ALIVE), "suspended\n");
    expect(new("rewind running").arg(automatic.as_str().unwrap()), 0);
    assert_eq!(shell(&new, "running", ALIVE), "running\n");
    assert_eq!(expect(&mut new("import archive --name imported"), 0).0, "imported\n");
    assert_eq!(shell(&new, "imported", ALIVE), "suspended\n");
    // It goes on from what the release had applied, or these would be a conflict and no deletion.
    shell(&new, "coder", "echo 2 > a; rm b");
    assert_eq!(expect(&mut new("apply coder"), 0).0, "changed a\ndeleted b\n");
    assert_eq!(sh(&project, "cat a; ls"), "2\na\n");

    let remote = |words: &str| {
        let mut command = old(&format!("--url {url} {words}"));
        command.env("SPACE_KEY", key.trim());
        command
    };
    assert_eq!(json(&mut remote("ls --json"), 0).as_array().unwrap().len(), 4);
    let checkpoint = expect(&mut remote("checkpoint imported"), 0).0;
    expect(&mut remote("fork imported --name fork"), 0);
    assert!(expect(&mut remote(&format!("rewind fork {checkpoint}")), 0).0.starts_with("cp-"));
    assert_eq!(shell(&remote, "fork", ALIVE), "suspended\n");
    shell(&remote, "coder", "echo 3 > a");
    assert_eq!(expect(&mut remote("apply coder"), 0).0, "a\n");
    expect(&mut remote("rm running suspended imported fork coder"), 0);
    assert_eq!(expect(&mut new("ls --json"), 0).0, "[]\n");
    expect(&mut remote("shutdown"), 0);
    assert!(server.wait().unwrap().success());
}
