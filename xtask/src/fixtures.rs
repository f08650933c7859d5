//! The kernel and root filesystems that tests run on. They are made once, in `target/fixtures`.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{build::Programs, system::as_root};

const DEBIAN_PACKAGES: &str = "python3,git,curl,ca-certificates";

pub(crate) fn make(sh: &Shell, programs: &Programs) -> Result<()> {
    let directory = sh.create_dir("target/fixtures")?.canonicalize()?;
    let (tools, space) = (directory.join("tools"), programs.path("space")?);
    sh.set_var("SPACE_TOOLS", &tools);
    let home = tempfile::tempdir()?;
    let setup =
        cmd!(sh, "{space} setup").env("SPACE_HOME", home.path()).ignore_status().output()?;
    let said = [setup.stderr, setup.stdout].concat();
    ensure!(
        setup.status.success(),
        "this host cannot run sandboxes:\n{}",
        String::from_utf8_lossy(&said)
    );

    once(sh, "SPACE_TEST_ROOT", &directory.join("debian.tar"), |path| {
        let options = ["--variant=essential", "--include", DEBIAN_PACKAGES, "--quiet", "bookworm"];
        Ok(as_root(sh).arg("mmdebstrap").args(options).arg(path).run()?)
    })?;
    once(sh, "SPACE_TEST_SMALL_ROOT", &directory.join("busybox.tar"), |path| {
        let root = tempfile::tempdir()?;
        add_busybox(sh, root.path())?;
        archive(sh, root.path(), path)
    })
}

/// Makes `path` unless it exists, and names it in `variable`.
fn once(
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
