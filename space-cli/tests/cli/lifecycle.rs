//! Sandboxes that outlive one command.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::Path,
    process::{Child, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{expect, json, small_root, space, status, until_ended};

/// What a command prints, with no last newline. It must succeed.
#[track_caller]
fn ok(home: &Path, words: &str) -> String {
    expect(space(home, words).current_dir(home), 0).0.trim_end().into()
}

#[track_caller]
fn sh(home: &Path, words: &str, line: &str) -> String {
    expect(space(home, &format!("exec {words} -- sh -c")).arg(line), 0).0.trim_end().into()
}

fn inspect(home: &Path, name: &str) -> Value {
    json(&mut space(home, &format!("inspect {name}")), 0)
}

/// Starts a command that goes on, and gives its first line.
fn start(home: &Path, words: &str) -> (Child, String) {
    let mut child = space(home, words).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, line.trim_end().into())
}

fn end(mut child: Child, signal: Signal) -> Option<i32> {
    kill_process(Pid::from_child(&child), signal).unwrap();
    child.wait().unwrap().code()
}

pub(crate) fn a_sandbox_is_used_saved_rewound_forked_and_moved(home: &Path) {
    fs::create_dir_all(home.join("in/side")).unwrap();
    fs::write(home.join("in/side/file"), "one").unwrap();
    std::os::unix::fs::symlink(&small_root()[4..], home.join("root.tar")).unwrap();
    assert_eq!(
        ok(
            home,
            "create tar:root.tar --name box --memory 128M --env A=b --label k=v --checkpoint-every never --checkpoint-disk-every never"
        ),
        "box"
    );
    ok(home, "cp in box:/tmp");
    assert_eq!(sh(home, "box --cwd /tmp/in -e C=d", "echo $A $C $(cat side/file)"), "b d one");
    let server = sh(home, "box -d", "echo serving; exec httpd -f -p 80 -h /tmp/in/side");
    assert!(
        ok(home, "ps box").lines().any(|line| line.contains("running") && line.contains("httpd"))
    );
    let (attached, line) = start(home, &format!("attach box {server}"));
    assert_eq!((&*line, end(attached, Signal::INT)), ("serving", Some(130)));
    sh(home, "box", "until wget -qO- 127.0.0.1/file; do sleep 0.1; done");

    let first = ok(home, "checkpoint box --label first");
    sh(home, "box", "echo two > /tmp/in/side/file");
    let undo = ok(home, &format!("rewind box {first}"));
    assert_eq!(ok(home, &format!("changes {first} {undo}")), "modified /tmp/in/side/file");
    ok(home, &format!("cp {undo}:/tmp/in/side/file ."));
    assert_eq!(fs::read(home.join("file")).unwrap(), b"two\n");
    assert_eq!(ok(home, &format!("fork box --name try --count 2 --from {undo}")), "try-1\ntry-2");
    assert!(
        expect(&mut space(home, "rewind box --ago 1h"), 125).1.contains("no checkpoint that old")
    );
    let tree = ok(home, "timeline try-1");
    let lines: Vec<_> = tree.lines().collect();
    assert!(
        lines[0].starts_with(&format!("○ {first}"))
            && lines[0].ends_with("asked  first")
            && lines[1].starts_with(&format!("├─○ {undo}")),
        "{tree}"
    );
    assert!(
        lines[2].starts_with("│ ├─● try-")
            && lines[3].starts_with("│ └─● try-")
            && lines[4] == "● box  running",
        "{tree}"
    );

    for (command, state) in
        [("pause", "paused"), ("suspend", "suspended"), ("resume", "running"), ("stop", "stopped")]
    {
        assert_eq!(json(&mut space(home, &format!("{command} try-2 --json")), 0)["state"], state);
    }
    ok(home, "update try-2 --memory 256M --remove-label k --suspend-after 1h");
    assert_eq!(inspect(home, "try-2")["idle"]["suspend_after"], "1h");
    assert_eq!(ok(home, "ls --label k=v").lines().count(), 3);
    ok(home, "export try-1 archive");
    ok(home, "push try-1 in");
    ok(home, &format!("rm box try-1 try-2 {first}"));
    assert_eq!(
        json(&mut space(home, "timeline --json"), 0),
        json!({ "checkpoints": [], "sandboxes": [] })
    );

    assert_eq!(ok(home, "--namespace other import archive --name new"), "new");
    assert!(ok(home, "--namespace other quota --sandboxes 1").ends_with("any"));
    assert!(
        expect(space(home, "--namespace other pull try-1 in").current_dir(home), 125)
            .1
            .contains("over the quota")
    );
    assert_eq!(ok(home, "pull try-1 in"), "try-1");
    let (forward, address) = start(home, "--namespace other forward new 0:80");
    let mut stream = TcpStream::connect(address).unwrap();
    let mut answer = String::new();
    stream
        .write_all(b"GET /file HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut answer))
        .unwrap();
    assert!(answer.ends_with("two\n") && end(forward, Signal::TERM) == Some(143), "{answer}");
    assert!(ok(home, "completions bash").contains("--suspend-after"));
}

pub(crate) fn a_killed_runtime_leaves_its_sandboxes_to_the_next(home: &Path) {
    let started =
        ok(home, &format!("run {} --name box --memory 128M -d -i -- head -n1", small_root()));
    let vmm = inspect(home, "box")["vmm_pid"].clone();
    let (mut ephemeral, _) = start(home, &format!("run {} --memory 128M -- yes", small_root()));
    let doomed = json(&mut space(home, "ls --json"), 0)[1]["vmm_pid"].clone();
    let runtime = status(&vmm, 3).unwrap();
    assert!(status(&doomed, 2).is_some(), "there is no process {doomed}");
    kill_process(Pid::from_raw(runtime.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    until_ended(&doomed);
    drop(ephemeral.stdout.take());
    assert_eq!(ephemeral.wait().unwrap().code(), Some(125));

    let (server, url) = start(home, "serve --wait 1m");
    assert_eq!(url, format!("unix:{}/socket", home.display()));
    assert!(expect(&mut space(home, "serve"), 125).1.contains("another runtime"));
    sh(home, "box", "echo kept > /dev/shm/note");
    assert_eq!(end(server, Signal::HUP), Some(0));
    ok(home, "resume box");
    assert_eq!(inspect(home, "box")["vmm_pid"], vmm);
    ok(home, "shutdown --detach");
    ok(home, "shutdown");
    until_ended(&vmm);

    assert_eq!(json(&mut space(home, "ls --json"), 0)[0]["state"], "suspended");
    assert_eq!(sh(home, "box", "cat /dev/shm/note"), "kept");
    let mut attached = space(home, &format!("attach -i {started}"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    attached.stdin.take().unwrap().write_all(b"still here\n").unwrap();
    assert_eq!(attached.wait_with_output().unwrap().stdout, b"still here\n");
}

pub(crate) fn a_pool_serves_a_create_within_the_budget(home: &Path) {
    let (server, _) = start(home, "serve --memory-budget 256M");
    ok(home, &format!("template build t --memory 128M --from {}", small_root()));
    assert_eq!(ok(home, "pool set t --size 1 --max 2 --warm :>/dev/shm/warm"), "t: 1 ready");
    ok(home, "create t --name one");
    assert_eq!(sh(home, "one", "ls /dev/shm"), "warm");
    let pool = json(&mut space(home, "pool ls --json"), 0)[0].clone();
    assert_eq!((&pool["hits"], &pool["misses"], &pool["max"]), (&json!(1), &json!(0), &json!(2)));
    assert!(ok(home, "pool ls").contains("128 MiB"));

    ok(home, "create t --name two");
    let refused = json(&mut space(home, "create t --wait 100ms --json"), 125);
    assert_eq!(refused["error"]["kind"], "host_full");
    ok(home, "pool rm t");
    assert_eq!(json(&mut space(home, "pool ls --json"), 0), json!([]));
    ok(home, "rm one two");
    assert_eq!(end(server, Signal::TERM), Some(0));
}
