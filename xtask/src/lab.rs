//! Runs programs on real Firecracker and Btrfs: directly where KVM works, and otherwise inside a
//! sandbox, whose emulated processor has AMD-V and so a working `/dev/kvm` of its own.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{build::Programs, fixtures, system::find};

/// The variables that name files which the programs need.
const FIXTURES: [&str; 4] =
    ["SPACE_TOOLS", "SPACE_TEST_ROOT", "SPACE_TEST_SMALL_ROOT", "SPACE_TEST_WEED"];
const BENCH_FIXTURES: [&str; 2] = ["SPACE_BENCH_PEER", "SPACE_TEST_OCI"];

/// The S3 client does not start without these, even for plain HTTP.
const AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";

/// A shell function that runs its arguments, and fails unless they have used Firecracker and Btrfs.
const CHECKED: &str = r#"checked() {
    { "$@" && echo done > "$SPACE_HOME.done"; } | tee "$SPACE_HOME.log"
    rm "$SPACE_HOME.done"
    grep -q 'firecracker .*btrfs' "$SPACE_HOME.log" || { echo 'that was not Firecracker on Btrfs'; exit 1; }
}"#;

pub(crate) fn firecracker(sh: &Shell) -> Option<PathBuf> {
    let own = Path::new(&sh.var_os("SPACE_TOOLS")?).join("firecracker");
    let named = sh.var_os("SPACE_FIRECRACKER").map(PathBuf::from);
    named.or(own.exists().then_some(own)).or_else(|| find(sh, "firecracker"))
}

pub(crate) struct Lab<'a> {
    sh: &'a Shell,
    programs: &'a Programs,
    firecracker: PathBuf,
}

impl<'a> Lab<'a> {
    pub(crate) fn new(sh: &'a Shell, programs: &'a Programs) -> Result<Self> {
        let firecracker = firecracker(sh)
            .context("the lab needs Firecracker, in SPACE_FIRECRACKER or on PATH")?;
        Ok(Self { sh, programs, firecracker })
    }

    /// Runs the tests that are declared for the whole lab, or those of them that `filter` names.
    pub(crate) fn test(&self, filter: &[&str]) -> Result<()> {
        self.run_tests("whole", filter)
    }

    pub(crate) fn short_test(&self) -> Result<()> {
        self.run_tests("short", &[])
    }

    /// The whole lab runs the demo as well, unless there is a filter.
    fn run_tests(&self, lab: &str, filter: &[&str]) -> Result<()> {
        let has_demo = lab != "short" && filter.is_empty();
        let demo = if has_demo { r#"checked quickstart "tar:$SPACE_TEST_ROOT""# } else { "" };
        let script = format!(r#"export SPACE_TEST_LAB={lab}; checked vm "$@"; {demo}"#);
        self.run(&["vm", "quickstart"], &script, filter)
    }

    /// This is always inside a sandbox, as only that has a power switch.
    pub(crate) fn chaos(&self, arguments: &[&str]) -> Result<()> {
        let sh = self.sh;
        let scratch = tempfile::tempdir()?;
        let chaos = self.programs.path("space-chaos")?;
        let image = self.image(scratch.path(), &self.gather(scratch.path(), &["space-chaos"])?)?;
        let plan = ["--kills=30", "--power-cuts=20"];
        let roots =
            ["--root=/fixtures/SPACE_TEST_SMALL_ROOT", "--git-root=/fixtures/SPACE_TEST_ROOT"];
        Ok(cmd!(sh, "{chaos} --lab tar:{image} {roots...} {plan...} {arguments...}").run()?)
    }

    pub(crate) fn bench(&self, arguments: &[&str]) -> Result<()> {
        fixtures::make_peer(self.sh)?;
        let script = r#"checked space-bench --msb "$SPACE_BENCH_PEER/bin/msb" "$@""#;
        self.run(&["space-bench", "space"], script, arguments)
    }

    /// Runs a shell script that finds the programs `names` on its `PATH`.
    fn run(&self, names: &[&str], script: &str, arguments: &[&str]) -> Result<()> {
        let sh = self.sh;
        let scratch = tempfile::tempdir()?;
        let space = self.programs.path("space")?;
        let bin = self.gather(scratch.path(), names)?;
        let script = format!("set -e; export SPACE_TEST_BACKEND=firecracker; {CHECKED}\n{script}");

        let doctor = cmd!(sh, "{space} doctor --json").ignore_status().read()?;
        let findings: Vec<Value> = serde_json::from_str(&doctor)?;
        let status = if findings.iter().any(|it| it["subject"] == "kvm" && it["severity"] == "ok") {
            println!("The lab runs on this host's KVM.");
            let path = format!("PATH={}:{}", bin.display(), sh.var("PATH")?);
            let mut run = crate::system::as_root(sh).arg(path);
            for (name, path) in self.fixtures() {
                run = run.arg(format!("{name}={path}"));
            }
            let home = format!("SPACE_HOME={}/home", scratch.path().display());
            run.args([&home, "sh", "-c", &format!("trap 'rm -rf \"$SPACE_HOME\"' EXIT; {script}")])
        } else {
            println!("The lab runs inside an emulated VM, because this host has no working KVM.");
            let image = self.image(scratch.path(), &bin)?;
            let mut run = cmd!(sh, "{space} run --backend qemu --memory 6G --disk 32G tar:{image}");
            for (name, _) in self.fixtures() {
                run = run.arg(format!("--env={name}=/fixtures/{name}"));
            }
            // The daemon loads a module when it is run as the kernel would run `modprobe`.
            // Only outside the workload's cgroup can VMMs have a memory limit of their own.
            let script =
                format!("/proc/1/exe kvm_amd; echo $$ > /sys/fs/cgroup/cgroup.procs; {script}");
            run.env("SPACE_HOME", scratch.path().join("home")).args([
                "--env=SPACE_HOME=/tmp/home",
                "--",
                "sh",
                "-c",
                &script,
            ])
        };
        let status = std::process::Command::from(status.arg("lab").args(arguments)).status()?;
        ensure!(status.success(), "the lab failed: {status}");
        Ok(())
    }

    fn fixtures(&self) -> impl Iterator<Item = (&str, String)> {
        let is_bench = self.sh.var_os(BENCH_FIXTURES[0]).is_some();
        let names =
            FIXTURES.into_iter().chain(BENCH_FIXTURES.into_iter().filter(move |_| is_bench));
        names.filter_map(|name| Some((name, self.sh.var(name).ok()?)))
    }

    /// Copies Firecracker and the programs `names` into one directory below `scratch`.
    fn gather(&self, scratch: &Path, names: &[&str]) -> Result<PathBuf> {
        let bin = self.sh.create_dir(scratch.join("root/usr/local/bin"))?;
        for name in names {
            self.sh.copy_file(self.programs.path(name)?, bin.join(name))?;
        }
        self.sh.copy_file(&self.firecracker, bin.join("firecracker"))?;
        let filter = self.firecracker.with_added_extension("seccomp");
        if filter.exists() {
            self.sh.copy_file(filter, bin.join("firecracker.seccomp"))?;
        }
        Ok(bin)
    }

    /// Makes the root of a machine on which the programs in `bin` run.
    fn image(&self, scratch: &Path, bin: &Path) -> Result<PathBuf> {
        let sh = self.sh;
        let root = &scratch.join("root");
        let image = scratch.join("lab.tar");
        fixtures::add_busybox(sh, root)?;
        for tool in ["git", "mke2fs", "mkfs.btrfs"] {
            sh.copy_file(find(sh, tool).with_context(|| format!("{tool} is not installed"))?, bin)?;
        }
        let mut programs = sh.read_dir(bin)?;
        programs.extend(sh.var_os(BENCH_FIXTURES[0]).map(|peer| Path::new(&peer).join("bin/msb")));
        let libraries = cmd!(sh, "ldd {programs...}").ignore_status().ignore_stderr().read()?;
        let libraries = libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/') && !word.ends_with(':'));
        cmd!(sh, "cp --parents --dereference --no-clobber {libraries...} {AUTHORITIES} {root}")
            .quiet()
            .ignore_status()
            .ignore_stderr()
            .run()?;
        let directory = sh.create_dir(root.join("fixtures"))?;
        for (name, source) in self.fixtures() {
            cmd!(sh, "cp --recursive --reflink=auto {source} {directory}/{name}").quiet().run()?;
        }
        fixtures::archive(sh, root, &image).map(|()| image)
    }
}
