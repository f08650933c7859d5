//! The `space` program, on real VMs. `cargo xtask test` prepares what it needs.
#![allow(clippy::unwrap_used)]

mod crashes;
mod lifecycle;
mod network;
mod server;
mod teams;
mod upgrade;
mod work;

use std::{
    env, fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Command, Output, Stdio},
    time::{Duration, Instant},
};

use libtest_mimic::{Arguments, Trial};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const SPACE: &str = env!("CARGO_BIN_EXE_space");
const TEST_TIMEOUT: Duration = Duration::from_secs(600);

/// Parts of the names of the tests that need a VM.
const NEED_A_VM: [&str; 4] = ["doctor_", "a_kernel", "qemu", "upgrade::"];
/// The same for those that are also run on QEMU with `SPACE_TEST_BESIDE_GVISOR`, as they depend on the backend.
const ALSO_ON_QEMU: [&str; 6] =
    ["crash", "lifecycle::", "killed_run_leaves", "ordinary_user", "terminal", "streams"];
/// The same for those that need `--slow`. Each takes a checkout through many of Git's rare states.
const SLOW: [&str; 8] = [
    "objects_that",
    "commits_",
    "git_overlooks",
    "only_the_index",
    "an_old_commit",
    "nested_repository",
    "with_no_workspace",
    "may_have_torn",
];

fn backend() -> String {
    env::var("SPACE_TEST_BACKEND").unwrap_or("qemu".into())
}

fn space(home: &Path, words: &str) -> Command {
    let mut command = Command::new(SPACE);
    command.arg("--home").arg(home).args(["--backend", &backend()]).args(words.split_whitespace());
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

/// A field of a process's `stat`, counting from 0.
fn status(pid: &dyn std::fmt::Display, field: usize) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.split(' ').nth(field)?.into())
}

#[track_caller]
fn until<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(Instant::now() < deadline, "it has not happened");
        std::thread::yield_now();
    }
}

#[track_caller]
fn until_ended(pid: &dyn std::fmt::Display) {
    until(|| status(pid, 2).is_none_or(|state| state == "Z").then_some(()));
}

/// Kills a sandbox's VMM, and waits until the runtime knows.
fn kill_vmm(space: impl Fn(&str) -> Command, name: &str) {
    let vmm = || json(&mut space(&format!("inspect {name} --json")), 0)["vmm_pid"].as_i64();
    let pid = vmm().unwrap();
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), Signal::KILL).unwrap();
    while vmm() == Some(pid) {}
}

fn run_passes_on_streams_and_status(home: &Path) {
    let line = "echo $A $(id -u) $PWD; echo err >&2; exit 7";
    let (stdout, stderr) = expect(&mut run(home, "--env A=b=c --user 5 --cwd /bin", line), 7);
    assert!(stdout == "b=c 5 /bin\n" && stderr.ends_with("\nerr\n"), "{stdout} {stderr}");
    assert_eq!(expect(&mut run(home, "", "cat; kill -9 $$"), 137), (String::new(), String::new()));
    assert_eq!(expect(&mut run(home, "--timeout 1s", "echo so far; sleep 600"), 124).0, "so far\n");
    let result = json(&mut run(home, "--json", "echo out; exit 1"), 1);
    assert_eq!((&result["code"], &result["stdout"]), (&1.into(), &"out\n".into()));

    let mut yes = run(home, "-i", "trap '' PIPE; read word; while echo $word; do :; done; exit 9");
    let mut yes = yes.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    yes.stdin.as_ref().unwrap().write_all(b"more\n").unwrap();
    let mut start = [0; 10];
    yes.stdout.take().unwrap().read_exact(&mut start).unwrap();
    assert_eq!((&start, yes.wait().unwrap().code()), (b"more\nmore\n", Some(9)));

    let mut missing = space(home, "run --memory 128M");
    assert!(expect(missing.arg(small_root()).args(["--", "nope"]), 127).1.contains("\"nope\""));
    expect(space(home, "run --memory 128M").arg(small_root()).args(["--", "/bin"]), 126);
}

fn its_own_failures_exit_with_125(home: &Path) {
    let fails = |words| expect(&mut space(home, words), 125).1;
    assert!(fails("run tar:/etc/passwd -- true").contains("not a tar archive"));
    assert!(fails("run x --memory 512 -- true").contains("a number and a unit"));
    assert!(fails("run x --memory 1M -- true").contains("outside the range"));
    assert!(fails("run x").contains("<COMMAND>"));
    assert_eq!(json(&mut space(home, "--json run x -- true"), 125)["error"]["kind"], "not_found");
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
    assert!(about("firecracker").contains("1.16.1, and snapshots are unsafe"));
    assert!(about("qemu").contains("7.2.0, which is too old"));
    assert!(about("kernel").contains("space setup"));
    if Path::new("/sys/module/kvm_pvm").exists() {
        assert!(
            about("kvm").contains("cannot run a stock kernel")
                || about("kvm").contains("cannot open")
        );
    }
    assert!(expect(&mut space(home, "doctor"), 0).0.contains("ok      backend          qemu"));
    fs::write(home.join("config.toml"), "[images]\npull = 'nevr'").unwrap();
    assert!(expect(&mut space(home, "doctor"), 1).0.contains("\"nevr\" is not a pull policy"));
    fs::write(home.join("config.toml"), "[upstream]\nextra_ca = 'missing.pem'").unwrap();
    assert!(expect(&mut space(home, "doctor"), 1).0.contains("`upstream.extra_ca`: cannot read"));
    fs::remove_file(home.join("config.toml")).unwrap();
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

fn an_ordinary_user_imports_layers_as_a_container_runtime_would(home: &Path) {
    let tools = env::var("SPACE_TOOLS").unwrap();
    let layout = env::var("SPACE_TEST_OCI").unwrap();
    expect(Command::new("cp").args(["-r", SPACE, &tools, &layout]).arg(home), 0);
    let mut command = Command::new(home.join("space"));
    if rustix::process::geteuid().is_root() {
        expect(Command::new("chown").args(["-R", "65534:65534"]).arg(home), 0);
        command.uid(65534).gid(65534);
    }
    command.current_dir(home).env_clear().env("PATH", "/usr/bin:/bin");
    command
        .args(["--backend", &backend()])
        .args("--home . run --memory 128M --user root oci:oci:layered -- sh -c".split(' '));
    command.arg(
        "cd /data; cat locked; find . -mindepth 1 -printf '%P %m %U:%G' \
         \\( -type d -o -printf ' %n' \\) -printf '\\n' | sort; \
         python3 -c 'import os; print(os.getxattr(\"tool\", \"user.note\"))'",
    );
    let expected = "secret\nalias 4755 1001:1002 2\nlocked 0 70000:7 1\nopaque 755 0:0\n\
                    opaque/new 644 0:0 1\ntool 4755 1001:1002 2\nb'kept'\n";
    assert_eq!(expect(&mut command, 0).0, expected);
    assert_eq!(fs::read_dir(home.join("storage/scratch")).unwrap().count(), 0);
}

fn run_says_when_its_image_may_be_stale(home: &Path) {
    let mut registry = space_testbed::Registry::start(true).unwrap();
    let layout = std::env::var("SPACE_TEST_OCI").unwrap();
    registry.push(&format!("oci:{layout}:python"), "app:1").unwrap();
    let run = |pull| format!("run --memory 128M --pull {pull} {}/app:1 -- true", registry.address);
    let [never, always] = ["never", "always"].map(run);
    assert!(expect(&mut space(home, &never), 125).1.contains("this host has not pulled it"));
    assert!(!expect(&mut space(home, &always), 0).1.contains("out of date"));
    registry.service.kill();
    assert!(expect(&mut space(home, &always), 0).1.contains("may be out of date"));
}

fn templates_are_built_listed_and_removed(home: &Path) {
    fs::write(
        home.join("Dockerfile"),
        "\u{feff}from x\r\n\r\nARG A\r\nRUN echo $A | \\\r\n tee /a\r\n",
    )
    .unwrap();
    let mut build =
        space(home, "template build t --memory 128M --build-arg A=one --dockerfile Dockerfile");
    build.current_dir(home).args([
        "--from",
        &small_root(),
        "--start",
        "cp /a /dev/shm",
        "--ready",
        "ls /dev/shm/a",
    ]);
    let (name, log) = expect(&mut build, 0);
    assert!(name == "t\n" && log.contains("step 1 of 1") && log.contains("\none\n"), "{log}");
    assert_eq!(expect(&mut build, 0).1, "");
    assert_eq!(expect(&mut space(home, "run t -- cat /dev/shm/a"), 0).0, "one\n");
    assert_eq!(json(&mut space(home, "template ls --json"), 0)[0]["name"], "t");
    assert!(expect(&mut space(home, "template ls"), 0).0.contains("128 MiB"));
    assert_eq!(json(&mut space(home, "template prune --json"), 0)["removed"], 0);
    expect(&mut space(home, "template rm t"), 0);
    assert!(expect(&mut space(home, "template rm t"), 125).1.contains("no template"));
    assert_eq!(json(&mut space(home, "template prune --json"), 0)["removed"], 3);
}

fn run_drives_a_real_terminal(home: &Path) {
    use rustix::{pty, termios};
    let flags = pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC;
    let master = fs::File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&master).unwrap();
    let terminal = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    let resize = |ws_row, ws_col| {
        termios::tcsetwinsize(
            &master,
            termios::Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
    };
    let _open = terminal();
    let mut lines = BufReader::new(&master).lines();
    let mut wait_for = |text| assert!(lines.any(|line| line.unwrap().contains(text)));
    resize(31, 97);
    let script =
        "trap 'stty size' WINCH; trap 'exit 5' INT; stty size; while :; do sleep 0.1; done";
    let mut running = run(home, "-it --timeout 60s", script)
        .stdin(terminal())
        .stdout(terminal())
        .spawn()
        .unwrap();
    wait_for("31 97");
    resize(40, 120);
    kill_process(Pid::from_child(&running), Signal::WINCH).unwrap();
    wait_for("40 120");
    (&master).write_all(b"\x03").unwrap();
    assert_eq!(running.wait().unwrap().code(), Some(5));
    assert!(
        termios::tcgetattr(terminal()).unwrap().local_modes.contains(termios::LocalModes::ICANON)
    );
}

fn an_interrupted_run_leaves_no_file(home: &Path) {
    fs::create_dir(home.join("storage")).unwrap();
    let mut running = run(home, "", "echo up; sleep 600").stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(running.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    assert_ne!(fs::read_dir(home.join("storage/scratch")).unwrap().count(), 0);
    kill_process(Pid::from_child(&running), Signal::INT).unwrap();
    assert_eq!(running.wait().unwrap().code(), Some(130));
    assert_eq!(fs::read_dir(home.join("storage/scratch")).unwrap().count(), 0);
}

fn a_killed_run_leaves_no_vm_and_a_sound_home(home: &Path) {
    let mut running = run(home, "", "echo up; sleep 600").stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(running.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let vmm = json(&mut space(home, "ls --json"), 0)[0]["vmm_pid"].clone();
    let runtime = status(&vmm, 3).unwrap();
    running.kill().unwrap();
    running.wait().unwrap();
    until_ended(&vmm);
    until_ended(&runtime);
    assert_eq!(expect(&mut run(home, "", "echo again"), 0).0, "again\n");
}

/// No VM outlives a test, even one that fails.
struct Home(tempfile::TempDir);

impl Drop for Home {
    fn drop(&mut self) {
        let _ = space(self.0.path(), "shutdown").output();
    }
}

fn main() -> std::process::ExitCode {
    macro_rules! tests {
        ($($test:path),*) => { [$((stringify!($test), $test as fn(&Path))),*] };
    }
    let tests = tests![
        run_passes_on_streams_and_status,
        its_own_failures_exit_with_125,
        doctor_gives_each_fault_a_remedy,
        setup_installs_a_kernel_from_a_path,
        an_ordinary_user_imports_layers_as_a_container_runtime_would,
        templates_are_built_listed_and_removed,
        run_says_when_its_image_may_be_stale,
        run_drives_a_real_terminal,
        an_interrupted_run_leaves_no_file,
        a_killed_run_leaves_no_vm_and_a_sound_home,
        teams::a_directory_goes_in_and_the_work_comes_back,
        work::an_apply_that_meets_an_ignored_directory_changes_nothing,
        work::an_apply_keeps_what_only_the_directory_has,
        work::an_apply_goes_through_git_lfs,
        work::only_a_real_deletion_deletes_on_the_host,
        work::a_crash_leaves_the_repository_of_a_checkout_whole,
        work::objects_that_a_crash_has_damaged_stop_no_save,
        work::a_file_that_a_crash_may_have_torn_goes_nowhere_unnamed,
        work::commits_that_a_crash_has_interrupted_are_kept,
        work::work_that_git_overlooks_is_kept,
        work::a_run_keeps_the_commits_that_its_files_do_not_show,
        work::what_only_the_index_or_a_remote_in_the_sandbox_has_is_saved,
        work::a_look_at_an_old_commit_undoes_nothing_on_the_host,
        work::the_commits_of_a_stopped_rebase_and_of_a_hidden_submodule_are_saved,
        work::commits_that_were_left_on_a_detached_head_are_saved,
        work::the_files_of_a_nested_repository_come_back,
        work::the_history_of_a_nested_repository_is_saved,
        work::a_killed_runtime_keeps_the_work_of_a_run,
        work::an_export_carries_a_checkout_and_replaces_only_an_archive,
        work::rm_protects_a_checkout_that_was_imported_with_no_workspace,
        work::rm_saves_all_work_or_refuses,
        work::a_removal_saves_what_a_process_wrote_up_to_its_end,
        work::an_interrupted_run_keeps_and_names_its_work,
        work::a_killed_run_has_named_the_branch_that_gets_its_work,
        work::untracked_credentials_stay_out_unless_they_are_asked_for,
        crashes::a_crash_keeps_what_was_synced_and_the_next_caller_is_told,
        crashes::a_rewind_says_where_it_has_landed,
        crashes::a_runtime_that_dies_as_qemu_is_replaced_leaves_one_vm_with_all_it_had,
        server::silent_strangers_keep_nobody_out,
        server::a_log_that_cannot_be_written_ends_nothing,
        upgrade::what_the_release_left_goes_on,
        network::a_policy_a_secret_and_approvals_work_from_a_shell,
        lifecycle::a_sandbox_is_used_saved_rewound_forked_and_moved,
        lifecycle::a_killed_runtime_leaves_its_sandboxes_to_the_next,
        lifecycle::a_pool_serves_a_create_within_the_budget
    ];
    // Each of these has a namespace in one home, so that their template is booted once.
    let shares_home = |name: &str| name.starts_with("work::") && !name.contains("killed_run");
    let shared = Home(tempfile::tempdir().unwrap());
    let is_among = |name: &str, parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let is_selected = |name: &str| {
        env::var_os("SPACE_TEST_BESIDE_GVISOR").is_none()
            || is_among(name, &NEED_A_VM)
            || is_among(name, &ALSO_ON_QEMU)
    };
    let trials = tests.into_iter().filter(|(name, _)| is_selected(name)).map(|(name, test)| {
        let lacking = match () {
            () if env::var_os("SPACE_TEST_ROOT").is_none() => "needs `cargo xtask test`",
            () if name.starts_with("upgrade") && env::var_os("SPACE_TEST_RELEASED").is_none() => {
                "needs `cargo xtask upgrade`"
            }
            () if backend() == "gvisor" && is_among(name, &NEED_A_VM) => "needs a VM",
            () if env::var_os("SPACE_TEST_SLOW").is_none() && is_among(name, &SLOW) => {
                "needs --slow"
            }
            () => "",
        };
        let shared = shares_home(name).then(|| shared.0.path().to_owned());
        let run = move || {
            let own = Home(tempfile::tempdir()?);
            let home = shared.unwrap_or(own.0.path().into());
            let (passed, outcome) = std::sync::mpsc::channel();
            std::thread::spawn(move || {
                test(&home);
                passed.send(())
            });
            Ok(outcome.recv_timeout(TEST_TIMEOUT)?)
        };
        Trial::test(name, run).with_ignored_flag(!lacking.is_empty()).with_kind(lacking)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
