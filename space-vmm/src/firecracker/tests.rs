use std::{os::unix::process::CommandExt, path::PathBuf, process::Command};

use super::*;

/// A program that does nothing but give that version.
fn program(directory: &Path, version: &str) -> PathBuf {
    let path = directory.join(version);
    // No descriptor for writing it may be open in this process, where another test may fork.
    let script = format!("printf '#!/bin/sh\\necho Firecracker v{version}' > $0; chmod +x $0");
    assert!(Command::new("sh").args(["-c", &script]).arg(&path).status().unwrap().success());
    path
}

#[test]
fn new_vms_need_version_1_17() {
    let directory = tempfile::tempdir().unwrap();
    let check = |number| version(&program(directory.path(), number));
    for old in ["0.25.2", "1.14.0", "1.14.4", "1.15.1", "1.16.2"] {
        let error = check(old).unwrap_err();
        assert!(error.message().contains(old) && error.remedy().unwrap().contains("space setup"));
    }
    for new in ["1.17.0-dev", "1.17.0", "2.0.0"] {
        assert_eq!(check(new).unwrap().to_string(), new);
    }
}

#[test]
fn a_kept_build_runs_at_once_while_other_threads_start_programs() {
    let directory = tempfile::tempdir().unwrap();
    let original = program(directory.path(), "1.17.0");
    let start_slowly = || {
        let mut command = Command::new("true");
        let dawdle = || {
            std::thread::sleep(Duration::from_millis(100));
            Ok(())
        };
        // SAFETY: a sleep is one system call, which is safe after a fork.
        unsafe { command.pre_exec(dawdle) }.status().unwrap()
    };
    std::thread::scope(|scope| {
        let keeper = scope.spawn(|| {
            for round in 0..10 {
                let kept = KeptPrograms::new(&directory.path().join(round.to_string()), "vmm");
                version(&kept.path(keep(&original, &kept).unwrap())).unwrap();
            }
        });
        while !keeper.is_finished() {
            let starters: Vec<_> = (0..32).map(|_| scope.spawn(start_slowly)).collect();
            starters.into_iter().for_each(|it| assert!(it.join().unwrap().success()));
        }
    });
}

#[test]
fn a_kept_older_build_restores_what_it_saved() {
    let directory = tempfile::tempdir().unwrap();
    let kept = KeptPrograms::new(&directory.path().join("kept"), "vmm");
    let on = |version, kernel: &str| {
        let mut info = IsolationInfo::new("firecracker", version, IsolationLevel::Hardware);
        (info.cpu_flags, info.host_kernel) = ("aes avx2".into(), kernel.into());
        info
    };
    let own = on("1.17.0", "6.12.1");
    let mut saved = on("1.15.1", "6.1.0");
    saved.program = Some(keep(&program(directory.path(), "1.15.1"), &kept).unwrap());
    let chosen = kept.restorer(&own, &saved).unwrap();
    assert_eq!((chosen.program, &*chosen.version), (saved.program, "1.15.1"));
    assert_eq!(chosen.host_kernel, "6.12.1");

    assert_eq!(KeptPrograms::new(directory.path(), "vmm").restorer(&own, &saved), None);
    saved.cpu_flags += " avx512f";
    assert_eq!(kept.restorer(&own, &saved), None);
}

#[test]
fn the_builds_that_misplace_changes_are_known() {
    let versions = ["1.14.0", "1.14.1", "1.14.2", "1.15.0", "1.17.0-dev", "unknown"];
    assert_eq!(versions.map(has_diff_snapshot_offset_bug), [true, true, false, false, false, true]);
}
