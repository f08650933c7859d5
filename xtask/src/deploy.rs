//! Tries what is in `deploy/`: the unit under a real systemd, and the image as a node of a cluster.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use space_testbed::{Cluster, Service};
use xshell::{Shell, cmd};

use crate::{build::Programs, cluster, fixtures, lab, system};

/// The release that the Containerfile builds on. Its systemd has `DelegateSubgroup`.
const DEBIAN: &str = "trixie";

pub(crate) fn test(sh: &Shell, programs: &Programs, parts: &[&str]) -> Result<()> {
    match parts {
        [] => [systemd(sh, programs), image(sh, programs)].into_iter().collect(),
        ["systemd"] => systemd(sh, programs),
        ["image"] => image(sh, programs),
        _ => bail!("the parts are systemd and image"),
    }
}

fn debian(sh: &Shell, name: &str, packages: &str) -> Result<PathBuf> {
    let path = sh.current_dir().join(format!("target/fixtures/{name}.tar"));
    let make = |path: &Path| fixtures::bootstrap_release(sh, DEBIAN, packages, path);
    fixtures::once(sh, "SPACE_TEST_DEPLOYED_ROOT", &path, make).map(|()| path)
}

/// As in the lab, the host is a sandbox, and Firecracker runs on its emulated processor.
fn systemd(sh: &Shell, programs: &Programs) -> Result<()> {
    let firecracker = lab::firecracker(sh).context("the test of the unit needs Firecracker")?;
    let packages = "btrfs-progs,ca-certificates,e2fsprogs,libbtrfsutil1,mount,systemd,udev";
    let root = debian(sh, "systemd-udev", packages)?;
    let space = programs.path("space")?;
    let scratch = tempfile::tempdir()?;
    let added = scratch.path().join("added");
    let image = scratch.path().join("host.tar");
    for (from, to) in [
        (space.to_owned(), "usr/local/bin/space"),
        (firecracker, "usr/local/bin/firecracker"),
        ("deploy/space.service".into(), "etc/systemd/system/space.service"),
        (".github/workflows/ci.yml".into(), "fixtures/workflow.yml"),
        ("xtask/src/under_systemd.sh".into(), "fixtures/check.sh"),
        (sh.var("SPACE_TEST_SMALL_ROOT")?.into(), "fixtures/root.tar"),
        (sh.var("SPACE_TOOLS")?.into(), "fixtures/tools"),
    ] {
        let to = added.join(to);
        sh.create_dir(to.with_file_name(""))?;
        cmd!(sh, "cp --recursive --reflink=auto {from} {to}").quiet().run()?;
    }
    sh.copy_file(root, &image)?;
    cmd!(sh, "tar --owner=0 --group=0 -C {added} -rf {image} .").quiet().run()?;

    let _home = sh.push_env("SPACE_HOME", scratch.path().join("home"));
    let boot_twice = || {
        cmd!(sh, "{space} --backend qemu create tar:{image} --name host --memory 3G --disk 16G")
            .run()?;
        cmd!(sh, "{space} exec host --timeout 30m -- sh /fixtures/check.sh boot").run()?;
        cmd!(sh, "{space} stop host").run()?;
        cmd!(sh, "{space} exec host --timeout 30m -- sh /fixtures/check.sh boot").run()
    };
    let outcome = boot_twice();
    cmd!(sh, "{space} rm host").ignore_status().run()?;
    cmd!(sh, "{space} shutdown").run()?;
    Ok(outcome?)
}

/// Builds the image with the program that is built already, on a base that no registry is asked for.
fn image(sh: &Shell, programs: &Programs) -> Result<()> {
    ensure!(system::is_root(sh), "the test of the image needs root");
    // crun refuses a host that has both versions of cgroups.
    system::install(sh, &["podman", "runc"])?;
    let scratch = tempfile::tempdir()?;
    let space = programs.path("space")?;
    let base = debian(sh, "base", "apt")?;
    let store = scratch.path().join("store");
    let podman = || {
        cmd!(sh, "podman --root {store} --runroot {store}.run --storage-driver vfs --runtime runc")
    };
    let context = scratch.path().join("context");
    sh.copy_file(space, sh.create_dir(context.join("built/bin"))?)?;
    podman().args(["import", "--quiet"]).arg(base).arg("localhost/base").run()?;
    let build = "build --pull=never --network=host --layers=false --file=deploy/Containerfile --tag=space \
        --build-arg=BUILDER=localhost/base --build-arg=BASE=localhost/base \
        --build-arg=BACKEND=qemu --build-arg=PACKAGES=qemu-system-x86";
    let programs = format!("--build-context=build={}", context.display());
    podman().args(build.split(' ')).args([&programs, "deploy"]).run()?;

    let root = format!("--volume={}:/root.tar:ro", sh.var("SPACE_TEST_SMALL_ROOT")?);
    let container = |name: &str| {
        let home = sh.create_dir(scratch.path().join(name))?;
        let run = podman().args("run --rm --user=0 --read-only --tmpfs=/tmp".split(' '));
        // Podman would ask for higher limits than some hosts allow.
        let run = run.args(["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096", &root]);
        anyhow::Ok(run.arg(format!("--volume={}:/var/lib/space", home.display())))
    };
    // With no network it can download nothing. Its /dev gets no new loop device from the host.
    let alone = container("alone")?.args([
        "--privileged",
        "--network=none",
        "--entrypoint=sh",
        "space",
        "-ec",
    ]);
    let script = "space run --memory 128M tar:/root.tar -- echo ran; space shutdown >&2";
    ensure!(alone.arg(script).read()? == "ran", "the privileged container ran no sandbox");
    ensure!(sh.path_exists(scratch.path().join("alone/storage.btrfs")), "its home is not on Btrfs");

    cluster::name_servers(sh)?;
    let mut cluster = Cluster::start(space, "120s")?;
    cluster.grow(1, 0, &[])?;
    let outside = cluster.serve("node", "contained", &cluster.postgres.url());
    let variables = outside.get_envs().filter_map(|(name, value)| Some((name, value?)));
    let variables =
        variables.map(|(name, value)| format!("--env={}={}", name.display(), value.display()));
    let key = format!("--volume={}:/run/space/key:ro", cluster.home("key").display());
    // It is confined as the chart confines a node.
    let node = "--network=host --cap-drop=ALL --security-opt=no-new-privileges space serve --role=node \
        --lease=120s --listen=127.0.0.1:0 --bucket=s3://space/cluster --cluster-key=/run/space/key";
    let node = container("node")?.args(variables).arg(key).args(node.split(' '));
    let mut node = Service::start(Command::from(node), scratch.path().join("node.log"))?;
    let _home = sh.push_env("SPACE_HOME", cluster.home("control-1"));
    let is_ready = || {
        ensure!(cmd!(sh, "{space} node ls").read()?.contains("ready"), "no node is ready");
        Ok(())
    };
    let run = cmd!(sh, "{space} run --memory 128M tar:/root.tar -- echo ran");
    let printed = node.until(is_ready).and_then(|()| Ok(run.read()?));
    ensure!(node.terminate(), "the node did not end well:\n{}", node.log());
    ensure!(printed? == "ran", "the node ran no sandbox");
    println!("A node in a container has run a sandbox.");
    Ok(())
}
