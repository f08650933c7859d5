//! What a crash and a rewind keep, and what they say.

use std::path::Path;

use crate::{expect, json, kill_vmm, small_root, space};

fn create(home: &Path, options: &str) {
    let never = "--checkpoint-every never --checkpoint-disk-every never";
    let create = format!("create --name box --memory 128M {never} {options}");
    expect(space(home, &create).arg(small_root()), 0);
}

fn exec(home: &Path, line: &str) -> (String, String) {
    expect(space(home, "exec box -- sh -ec").arg(line), 0)
}

pub(crate) fn a_crash_keeps_what_was_synced_and_the_next_caller_is_told(home: &Path) {
    create(home, "");
    exec(home, "echo memory > /dev/shm/a");
    expect(&mut space(home, "suspend box"), 0);
    exec(home, "echo synced > /b; sync");
    kill_vmm(|words| space(home, words), "box");
    let (read, said) = exec(home, "cat /b");
    assert_eq!(read, "synced\n");
    assert!(said.contains("box: its VM died") && said.contains("processes are lost"), "{said}");
    assert_eq!(exec(home, "echo again > /b; sync").1, "");

    kill_vmm(|words| space(home, words), "box");
    let (read, said) = exec(home, "cat /b");
    let recovery = json(&mut space(home, "inspect box --json"), 0)["recovery"].take();
    let memory = recovery["memory"].as_str().unwrap();
    assert!(read == "again\n" && said.contains(&format!("a rewind to {memory}")), "{read} {said}");
    expect(&mut space(home, &format!("rewind box {memory}")), 0);
    assert_eq!(exec(home, "test ! -e /b; cat /dev/shm/a").0, "memory\n");
}

pub(crate) fn a_rewind_says_where_it_has_landed(home: &Path) {
    create(home, "");
    let take = |options: &str| expect(&mut space(home, &format!("checkpoint box {options}")), 0).0;
    let whole = take("").trim().to_owned();
    let disk = take("--disk-only").trim().to_owned();
    let said = expect(&mut space(home, "rewind box --ago 0s --discard"), 0).1;
    assert!(said.contains(&format!("rewound to {whole}, of 20")), "{said}");
    assert!(said.contains("with its processes") && said.contains(&disk), "{said}");
    let (undo, said) = expect(&mut space(home, &format!("rewind box {disk}")), 0);
    assert!(said.contains(&format!("rewound to {disk}")), "{said}");
    assert!(said.contains("its processes are lost") && undo.starts_with("cp-"), "{said}");
}
