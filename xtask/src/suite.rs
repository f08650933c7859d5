//! The stages of `cargo xtask test`. A failure stops none of the others, and the end lists them all.

use std::{fs::File, process::Command, time::Instant};

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{
    build::{Programs, WORKSPACE},
    chaos, fixtures, fuzz, lab, system, upgrade,
};

pub(crate) struct Stage {
    name: &'static str,
    run: fn(&Shell, &Programs) -> Result<()>,
    /// The tasks that run meanwhile. Each uses one processor, and often waits.
    beside: &'static [&'static str],
}

pub(crate) const QUICK: &[Stage] = &[
    Stage { name: "the tests on gVisor", run: test_on_gvisor, beside: &["clients", "examples"] },
    Stage {
        name: "the tests on QEMU",
        run: test_on_qemu,
        beside: &["rootless", "lab --short", "sdk"],
    },
];

pub(crate) const SLOW: &[Stage] = &[
    Stage {
        name: "the tests on gVisor",
        run: test_on_gvisor,
        beside: &["clients", "examples", "chaos --backend=gvisor soak"],
    },
    Stage {
        name: "the tests on QEMU",
        run: test_on_qemu,
        beside: &["rootless", "chaos --backend=qemu soak", "sdk"],
    },
    Stage { name: "the cluster's benchmark", run: bench_cluster, beside: &[] },
    Stage {
        name: "the upgrade, chaos and the fuzz targets",
        run: long_runs,
        beside: &["lab", "chaos --lab"],
    },
];

pub(crate) fn run(sh: &Shell, programs: &Programs, stages: &[Stage]) -> Result<()> {
    let mut report = Vec::new();
    let mut failures = 0;
    for stage in stages {
        let began = Instant::now();
        let mut running = Vec::new();
        for &task in stage.beside {
            if task.contains("lab") && lab::firecracker(sh).is_none() {
                let why = "there is no Firecracker in SPACE_FIRECRACKER or on PATH";
                report.push(format!("not run  {task}: {why}"));
                continue;
            }
            let name = task.replace(" --", "-").replace([' ', '='], "-");
            let log = sh.create_dir("target/logs")?.join(name).with_extension("log");
            let file = File::create(&log)?;
            let mut command = Command::from(sh.cmd(programs.path("xtask")?).args(task.split(' ')));
            command.stdout(file.try_clone()?).stderr(file);
            println!("`{task}` writes to {}", log.display());
            running.push((task, command.spawn()?, log));
        }
        let mut note = |name: &str, outcome: Result<(), String>| {
            failures += usize::from(outcome.is_err());
            report.push(match outcome {
                Ok(()) => format!("passed   {name}"),
                Err(error) => format!("FAILED   {name}: {error}"),
            });
        };
        note(stage.name, (stage.run)(sh, programs).map_err(|error| format!("{error:#}")));
        for (task, mut child, log) in running {
            let status = child.wait()?;
            // What has passed must not push a failure off the screen.
            let shown = if status.success() { "2" } else { "+1" };
            cmd!(sh, "tail --lines={shown} {log}").quiet().run()?;
            note(task, status.success().then_some(()).ok_or(status.to_string()));
        }
        report.push(format!("         that stage took {} s", began.elapsed().as_secs()));
    }
    println!("\n{}", report.join("\n"));
    ensure!(failures == 0, "{failures} of these failed");
    Ok(())
}

fn cargo_test<'a>(sh: &'a Shell, programs: &Programs, backend: &str) -> Result<Cmd<'a>> {
    fixtures::make_large(sh)?;
    // The Btrfs tests mount loop images, and those of the walls make users and cgroups.
    let runner = (!system::is_root(sh))
        .then_some(("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "sudo -E"));
    let tests = cmd!(sh, "cargo test {WORKSPACE...} --no-fail-fast").envs(runner);
    Ok(tests
        .env("SPACE_TEST_EXAMPLE", programs.path("credentials")?)
        .env("SPACE_TEST_BACKEND", backend))
}

/// That is every test, but for those that need a VM.
fn test_on_gvisor(sh: &Shell, programs: &Programs) -> Result<()> {
    cargo_test(sh, programs, "gvisor")?.run()?;
    cargo_test(sh, programs, "gvisor")?
        .args(["--lib", "--quiet", "--", "--ignored", "walls::"])
        .run()?;
    chaos(sh, programs, &["--backend=gvisor", "hostile"])?;
    chaos(sh, programs, &["--kills=15", "--backend=gvisor"])
}

/// That is those, and the ones whose subject depends on the backend.
fn test_on_qemu(sh: &Shell, programs: &Programs) -> Result<()> {
    let tests = cargo_test(sh, programs, "qemu")?.env("SPACE_TEST_BESIDE_GVISOR", "1");
    let cluster = sh.var_os("SPACE_TEST_SLOW").map(|_| "--test=cluster");
    tests.args(["--test=vm", "--test=cli"]).args(cluster).run()?;
    chaos(sh, programs, &["--kills=10", "--backend=qemu"])
}

fn bench_cluster(sh: &Shell, programs: &Programs) -> Result<()> {
    Ok(sh.cmd(programs.path("space-bench")?).arg("cluster").run()?)
}

fn long_runs(sh: &Shell, programs: &Programs) -> Result<()> {
    let outcomes = [
        upgrade::test(sh, programs),
        chaos(sh, programs, &["--backend=qemu"]),
        chaos(sh, programs, &["--backend=qemu", "--plain", "--kills=100"]),
        chaos(sh, programs, &["--backend=gvisor", "--kills=200"]),
        fuzz::build(sh),
    ];
    outcomes.into_iter().collect()
}
