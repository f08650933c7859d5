//! The `space` program, on real VMs. `cargo xtask test` prepares what it needs.
#![allow(clippy::unwrap_used)]

use std::{
    env, fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Command, Output, Stdio},
    time::{Duration, Instant},
};

use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

const SPACE: &str = env!("CARGO_BIN_EXE_space");

fn space(home: &Path, words: &str) -> Command {
    let mut command = Command::new(SPACE);
    command.arg("--home").arg(home).args(["--backend", "qemu"]).args(words.split_whitespace());
    command
}

/// `space run` on the small root, of a shell line.
fn run(home: &Path, options: &str, line: &str) -> Command {
    let mut command = space(home, &format!("run --memory 128M {options}"));
    command.arg(small_root()).args(["--", "sh", "-c", line]);
    command
}

fn small_root() -> String {
    format!("tar:{}", env::var("SPACE_TEST_SMALL_ROOT").unwrap())
}

#[track_caller]
fn expect(command: &mut Command, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(status.code(), Some(code), "{command:?}\n{stdout}\n{stderr}");
    (stdout, stderr)
}

fn json(command: &mut Command, code: i32) -> Value {
    serde_json::from_str(&expect(command, code).0).unwrap()
}

fn run_passes_on_streams_and_status(home: &Path) {
    let line = "echo $A $(id -u) $PWD; echo err >&2; exit 7";
    let (stdout, stderr) = expect(&mut run(home, "--env A=b=c --user 5 --cwd /bin", line), 7);
    assert!(stdout == "b=c 5 /bin\n" && stderr.ends_with("\nerr\n"), "{stdout} {stderr}");
    assert_eq!(expect(&mut run(home, "", "cat; kill -9 $$"), 137), (String::new(), String::new()));
    assert_eq!(expect(&mut run(home, "--timeout 1s", "echo so far; sleep 600"), 124).0, "so far\n");
    let result = json(&mut run(home, "--json", "echo out; exit 1"), 1);
    assert_eq!((&result["code"], &result["stdout"]), (&1.into(), &"out\n".into()));

    let mut yes = run(home, "-i", "read word; yes $word");
    let mut yes = yes.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    yes.stdin.as_ref().unwrap().write_all(b"more\n").unwrap();
    let mut start = [0; 10];
    yes.stdout.take().unwrap().read_exact(&mut start).unwrap();
    assert_eq!((&start, yes.wait().unwrap().code()), (b"more\nmore\n", Some(141)));

    let mut missing = space(home, "run --memory 128M");
    assert!(expect(missing.arg(small_root()).args(["--", "nope"]), 125).1.contains("\"nope\""));
}

fn its_own_failures_exit_with_125(home: &Path) {
    let fails = |words| expect(&mut space(home, words), 125).1;
    assert!(fails("run tar:/etc/passwd -- true").contains("not a tar archive"));
    assert!(fails("run x --memory 512 -- true").contains("a number and a unit"));
    assert!(fails("run x --memory 1M -- true").contains("outside the range"));
    assert!(fails("run x").contains("<COMMAND>"));
    assert_eq!(json(&mut space(home, "--json run x -- true"), 125)["error"]["kind"], "NotFound");
}

fn doctor_gives_each_fault_a_remedy(home: &Path) {
    let old = home.join("firecracker");
    fs::write(&old, "#!/bin/sh\necho Firecracker v1.16.1\necho QEMU emulator version 7.2.0\n")
        .unwrap();
    fs::set_permissions(&old, fs::Permissions::from_mode(0o755)).unwrap();
    let mut doctor = space(home, "doctor --json");
    doctor.env("SPACE_FIRECRACKER", &old).env("SPACE_QEMU", &old).env_remove("SPACE_TOOLS");
    let findings = json(&mut doctor, 1);
    let findings = findings.as_array().unwrap();
    assert!(findings.iter().all(|it| (it["severity"] == "ok") == it["remedy"].is_null()));
    let about = |subject| findings.iter().find(|it| it["subject"] == subject).unwrap().to_string();
    assert!(about("firecracker").contains("1.16.1, and its vsock hangs"));
    assert!(about("qemu").contains("7.2.0, which is too old"));
    assert!(about("kernel").contains("space setup"));
    if Path::new("/sys/module/kvm_pvm").exists() {
        assert!(
            about("kvm").contains("cannot run a stock kernel")
                || about("kvm").contains("cannot open")
        );
    }
    assert!(expect(&mut space(home, "doctor"), 0).0.contains("ok      backend      qemu"));
}

fn setup_installs_a_kernel_from_a_path(home: &Path) {
    let kernel = Path::new(&env::var("SPACE_TOOLS").unwrap()).join("kernel");
    let modules = home.join("lib/modules/9.9/kernel/some");
    fs::create_dir_all(&modules).unwrap();
    for module in fs::read_dir(kernel.join("modules")).unwrap().map(Result::unwrap) {
        let name = format!("{}.ko.xz", module.file_name().to_str().unwrap().replace('_', "-"));
        std::os::unix::fs::symlink(module.path(), modules.join(name)).unwrap();
    }
    fs::create_dir(home.join("boot")).unwrap();
    let image = home.join("boot/vmlinux-9.9");
    fs::copy(kernel.join("vmlinux"), &image).unwrap();
    expect(space(home, "setup --kernel").arg(image).env_remove("SPACE_TOOLS"), 0);
    assert_eq!(expect(run(home, "", "uname").env_remove("SPACE_TOOLS"), 0).0, "Linux\n");
}

fn an_ordinary_user_needs_no_privilege(home: &Path) {
    let (tools, root) =
        (env::var("SPACE_TOOLS").unwrap(), env::var("SPACE_TEST_SMALL_ROOT").unwrap());
    expect(Command::new("cp").args(["-r", SPACE, &tools, &root]).arg(home), 0);
    let mut command = Command::new(home.join("space"));
    if rustix::process::geteuid().is_root() {
        expect(Command::new("chown").args(["-R", "65534:65534"]).arg(home), 0);
        command.uid(65534).gid(65534);
    }
    command.current_dir(home).env_clear().env("PATH", "/usr/bin:/bin");
    command.args("--home . --backend qemu run --memory 128M tar:busybox.tar -- id -u".split(' '));
    assert_eq!(expect(&mut command, 0).0, "0\n");
    assert_eq!(fs::read_dir(home.join("storage/scratch")).unwrap().count(), 0);
}

fn a_killed_run_leaves_nothing(home: &Path) {
    let mut running = run(home, "", "echo up; sleep 600").stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(running.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let stat = |pid: &str| fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let pids =
        fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().into_string().ok());
    let parent = running.id().to_string();
    let children: Vec<_> =
        pids.filter(|pid| stat(pid).split(' ').nth(3) == Some(&parent)).collect();
    assert_eq!(children.len(), 1);
    running.kill().unwrap();
    running.wait().unwrap();

    let deadline = Instant::now() + Duration::from_secs(60);
    while stat(&children[0]).split(' ').nth(2).is_some_and(|state| state != "Z") {
        assert!(Instant::now() < deadline, "the VMM outlives its runtime");
        std::thread::yield_now();
    }
    assert_eq!(expect(&mut run(home, "", "echo again"), 0).0, "again\n");
}

fn main() {
    macro_rules! tests {
        ($($test:ident),*) => { [$((stringify!($test), $test as fn(&Path))),*] };
    }
    let tests = tests![
        run_passes_on_streams_and_status,
        its_own_failures_exit_with_125,
        doctor_gives_each_fault_a_remedy,
        setup_installs_a_kernel_from_a_path,
        an_ordinary_user_needs_no_privilege,
        a_killed_run_leaves_nothing
    ];
    let unprepared = env::var_os("SPACE_TEST_ROOT").is_none();
    let trials = tests.map(|(name, test)| {
        Trial::test(name, move || Ok(tempfile::tempdir().map(|home| test(home.path()))?))
            .with_ignored_flag(unprepared)
            .with_kind(if unprepared { "needs `cargo xtask test`" } else { "" })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}
