//! What a crash and a rewind keep, and what they say.

use std::{fs, path::Path, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{expect, json, kill_vmm, small_root, space, status, until, until_ended};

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

fn children(pid: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().map(String::from).collect()
}

pub(crate) fn a_runtime_that_dies_as_qemu_is_replaced_leaves_one_vm_with_all_it_had(home: &Path) {
    let create = "create --name box --checkpoint-every never --checkpoint-disk-every never";
    expect(space(home, create).arg(small_root()), 0);
    let vmm = || json(&mut space(home, "inspect box --json"), 0)["vmm_pid"].to_string();
    for has_switched in [false, true] {
        let fill = "rm -f /dev/shm/a; yes $$ | head -c 120000000 > /dev/shm/a; md5sum /dev/shm/a";
        let sum = exec(home, fill).0;
        let old = vmm();
        let runtime = status(&old, 3).unwrap();
        let mut saving = space(home, "checkpoint box")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let is_qemu = |pid: &String| status(pid, 1).is_some_and(|name| name.contains("qemu"));
        let new = until(|| children(&runtime).into_iter().find(|it| *it != old && is_qemu(it)));
        if has_switched {
            until_ended(&old);
        }
        kill_process(Pid::from_raw(runtime.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        saving.wait().unwrap();
        until_ended(&runtime);

        assert_eq!(exec(home, "md5sum /dev/shm/a"), (sum.clone(), String::new()));
        let kept = vmm();
        assert!(kept == new || (kept == old && !has_switched), "{kept}");
        until_ended(if kept == new { &old } else { &new });
        expect(&mut space(home, "suspend box"), 0);
        assert_eq!(exec(home, "md5sum /dev/shm/a").0, sum);
    }
}
