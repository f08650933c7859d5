//! The kernel and root filesystems that tests run on. They are made once, in `target/fixtures`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    build::Programs,
    system::{as_root, find},
};

const DEBIAN_PACKAGES: &str = "python3,git,curl,ca-certificates";
const SERVER_PACKAGES: &str =
    "python3,postgresql,sudo,openssh-client,podman,crun,netavark,iptables";
const HARNESS_PACKAGES: &str = "python3,python-is-python3,adduser,procps";
const MICROSANDBOX: &str = "microsandbox==0.7.11";
const PLAYWRIGHT: &str = "playwright==1.55.0";
const BROWSER_PACKAGES: &str = "chromium,libnss3-tools,curl,fonts-liberation";
const TOOLING_PACKAGES: &str = "ca-certificates,python3-pip,nodejs,npm";

/// Makes the Debian root, and says where the kernel is kept. Gives the fixtures' directory and that root.
pub(crate) fn make_for_demo(sh: &Shell) -> Result<(PathBuf, PathBuf)> {
    let directory = sh.create_dir("target/fixtures")?.canonicalize()?;
    sh.set_var("SPACE_TOOLS", directory.join("tools"));
    let debian = directory.join("debian.tar");
    once(sh, "SPACE_TEST_ROOT", &debian, |path| bootstrap(sh, DEBIAN_PACKAGES, path))?;
    Ok((directory, debian))
}

pub(crate) fn make(sh: &Shell, programs: &Programs) -> Result<()> {
    let (directory, debian) = make_for_demo(sh)?;
    let space = programs.path("space")?;
    for backend in ["qemu", "gvisor", "auto"] {
        let home = tempfile::tempdir()?;
        let setup = cmd!(sh, "{space} --backend {backend} setup").env("SPACE_HOME", home.path());
        let setup = setup.ignore_status().output()?;
        let said = String::from_utf8_lossy(&[setup.stderr, setup.stdout].concat()).into_owned();
        ensure!(setup.status.success(), "this host cannot run sandboxes on {backend}:\n{said}");
    }

    once(sh, "SPACE_TEST_OCI", &directory.join("oci"), |path| images(sh, &debian, path))?;
    once(sh, "SPACE_TEST_SMALL_ROOT", &directory.join("busybox.tar"), |path| {
        let root = tempfile::tempdir()?;
        add_busybox(sh, root.path())?;
        archive(sh, root.path(), path)
    })
}

/// Names the servers that the tests start, and says which tests will not run for want of one.
pub(crate) fn find_servers(sh: &Shell) -> Result<()> {
    let versions = sh.read_dir("/usr/lib/postgresql").unwrap_or_default();
    let debian =
        versions.into_iter().map(|it| it.join("bin")).rfind(|it| it.join("initdb").exists());
    let postgres = debian.or_else(|| Some(find(sh, "initdb")?.with_file_name("")));
    name(sh, "SPACE_TEST_POSTGRES", "PostgreSQL", postgres);
    let weed = match find(sh, "weed") {
        None => from_conda(sh, "seaweedfs", &["seaweedfs"])?.map(|bin| bin.join("weed")),
        weed => weed,
    };
    name(sh, "SPACE_TEST_WEED", "SeaweedFS or micromamba", weed);
    if sh.var_os("SPACE_TEST_SLOW").is_some() {
        let packages = ["etcd", "kubernetes-client", "kubernetes-helm", "kubernetes-server"];
        name(sh, "SPACE_TEST_KUBERNETES", "micromamba", from_conda(sh, "kubernetes", &packages)?);
    }
    Ok(())
}

fn name(sh: &Shell, variable: &str, what: &str, path: Option<PathBuf>) {
    match path {
        Some(path) => sh.set_var(variable, path),
        None => println!("The tests that need {variable} will not run: there is no {what}."),
    }
}

/// The directory with the programs of packages that Debian lacks, if micromamba can get them.
pub(crate) fn from_conda(sh: &Shell, name: &str, packages: &[&str]) -> Result<Option<PathBuf>> {
    let prefix = sh.current_dir().join("target/fixtures").join(name);
    if !prefix.join("bin").exists() && find(sh, "micromamba").is_some() {
        cmd!(
            sh,
            "micromamba create --quiet --yes --prefix {prefix} --channel conda-forge {packages...}"
        )
        .run()?;
    }
    Ok(Some(prefix.join("bin")).filter(|bin| bin.exists()))
}

/// Names microsandbox, which the benchmark compares with. Its makers' wheel has its program and kernel.
pub(crate) fn make_peer(sh: &Shell) -> Result<()> {
    let path = sh.current_dir().join("target/fixtures/microsandbox");
    once(sh, "SPACE_BENCH_PEER", &path, |path| {
        let scratch = tempfile::tempdir()?;
        let _directory = sh.push_dir(scratch.path());
        cmd!(sh, "python3 -m pip install --quiet --no-deps --target . {MICROSANDBOX}").run()?;
        cmd!(sh, "chmod +x microsandbox/_bundled/bin/msb").quiet().run()?;
        Ok(cmd!(sh, "cp --recursive --no-target-directory microsandbox/_bundled {path}")
            .quiet()
            .run()?)
    })
}

/// Names a root with a compiler and a C project, which is the zstd that this workspace is built with.
pub(crate) fn make_compiler(sh: &Shell) -> Result<()> {
    let path = sh.current_dir().join("target/fixtures/compiler.tar");
    once(sh, "SPACE_BENCH_COMPILER_ROOT", &path, |path| {
        let metadata = cmd!(sh, "cargo metadata --format-version=1 --all-features").read()?;
        let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
        let mut packages = metadata["packages"].as_array().into_iter().flatten();
        let manifest = packages
            .find(|it| it["name"] == "zstd-sys")
            .and_then(|it| it["manifest_path"].as_str());
        let source =
            Path::new(manifest.context("zstd-sys is no dependency")?).with_file_name("zstd");
        bootstrap(sh, "python3,gcc,libc6-dev", path)?;
        let append =
            ["tar", "--append", "--exclude=legacy", "--transform=s,^lib,./source,", "--file"];
        Ok(as_root(sh).args(append).arg(path).arg("--directory").arg(source).arg("lib").run()?)
    })
}

/// Names a root with the programs that the test suites of Inspect AI and LangChain run.
pub(crate) fn make_for_harnesses(sh: &Shell) -> Result<()> {
    let path = sh.current_dir().join("target/fixtures/harness.tar");
    once(sh, "SPACE_TEST_HARNESS_ROOT", &path, |path| bootstrap(sh, HARNESS_PACKAGES, path))
}

/// The larger roots that only the tests need.
pub(crate) fn make_large(sh: &Shell) -> Result<()> {
    let path = |name| sh.current_dir().join("target/fixtures").join(name);
    if sh.var_os("SPACE_TEST_SLOW").is_some() {
        once(sh, "SPACE_TEST_TOOLING_ROOT", &path("tooling.tar"), |path| {
            bootstrap(sh, TOOLING_PACKAGES, path)
        })?;
        once(sh, "SPACE_TEST_BROWSER_ROOT", &path("browser.tar"), |path| {
            bootstrap(sh, BROWSER_PACKAGES, path)
        })?;
        once(sh, "SPACE_TEST_PLAYWRIGHT", &path("playwright"), |path| {
            Ok(cmd!(sh, "python3 -m pip install --quiet --target {path} {PLAYWRIGHT}").run()?)
        })?;
    }
    once(sh, "SPACE_TEST_SERVER_ROOT", &path("server.tar"), |path| {
        bootstrap(sh, SERVER_PACKAGES, path)
    })
}

fn bootstrap(sh: &Shell, packages: &str, path: &Path) -> Result<()> {
    bootstrap_release(sh, "bookworm", packages, path)
}

pub(crate) fn bootstrap_release(
    sh: &Shell,
    release: &str,
    packages: &str,
    path: &Path,
) -> Result<()> {
    let options = ["--variant=essential", "--include", packages, "--quiet", release];
    Ok(as_root(sh).arg("mmdebstrap").args(options).arg(path).run()?)
}

/// An OCI layout. `python` is the Debian root, and `layered` adds two awkward layers and settings.
fn images(sh: &Shell, debian: &Path, layout: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let _directory = sh.push_dir(scratch.path());
    sh.remove_path(layout)?;
    cmd!(sh, "umoci init --layout {layout}").run()?;
    cmd!(sh, "umoci new --image {layout}:python").run()?;
    cmd!(sh, "umoci raw add-layer --image {layout}:python {debian}").run()?;

    for name in [
        "locked",
        "tool",
        "gone/file",
        "opaque/old",
        "opaque/new",
        ".wh.gone",
        "opaque/.wh..wh..opq",
    ] {
        sh.write_file(Path::new("data").join(name), "secret\n")?;
    }
    sh.hard_link("data/tool", "data/alias")?;
    for words in [
        "1.tar --owner=:70000 --group=:7 --mode=0 data/locked",
        "1.tar --owner=:1001 --group=:1002 --mode=4755 --pax-option=SCHILY.xattr.user.note:=kept data/tool data/alias",
        "1.tar data/gone data/opaque/old",
        "2.tar --owner=:0 --group=:0 --mode=644 data/opaque/new data/opaque/.wh..wh..opq data/.wh.gone",
    ] {
        cmd!(sh, "tar --format=pax -rf").args(words.split(' ')).quiet().run()?;
    }
    cmd!(sh, "umoci raw add-layer --image {layout}:python --tag layered 1.tar").run()?;
    cmd!(sh, "umoci raw add-layer --image {layout}:layered 2.tar").run()?;
    let settings = "--config.user=daemon --config.workingdir=/srv/app --config.env=A=image --config.env=B=image --config.env=C=image";
    Ok(cmd!(sh, "umoci config --image {layout}:layered").args(settings.split(' ')).run()?)
}

/// Makes `path` unless it exists, and names it in `variable`.
pub(crate) fn once(
    sh: &Shell,
    variable: &str,
    path: &Path,
    make: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    if !path.exists() {
        let draft = path.with_extension("draft.tar");
        make(&draft)?;
        std::fs::rename(draft, path)?;
    }
    sh.set_var(variable, path);
    Ok(())
}

pub(crate) fn add_busybox(sh: &Shell, root: &Path) -> Result<()> {
    let bin = sh.create_dir(root.join("bin"))?;
    sh.copy_file("/bin/busybox", &bin)?;
    sh.create_dir(root.join("tmp"))?;
    for applet in cmd!(sh, "/bin/busybox --list").read()?.lines().filter(|name| *name != "busybox")
    {
        std::os::unix::fs::symlink("busybox", bin.join(applet))?;
    }
    Ok(())
}

pub(crate) fn archive(sh: &Shell, root: &Path, to: &Path) -> Result<()> {
    Ok(cmd!(sh, "tar --owner=0 --group=0 --mode=a+rX -C {root} -cf {to} .").quiet().run()?)
}
