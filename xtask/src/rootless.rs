//! gVisor for a user who has no rights at all, and so neither Btrfs nor cgroups.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{build::Programs, system::as_root};

const NOBODY: &str = "65534";
const FIXTURES: [&str; 3] = ["SPACE_TOOLS", "SPACE_TEST_ROOT", "SPACE_TEST_SMALL_ROOT"];

pub(crate) fn test(sh: &Shell, programs: &Programs) -> Result<()> {
    // That user may not be let into the directory of the workspace.
    let scratch = tempfile::tempdir()?;
    let directory = scratch.path();
    let mut variables =
        vec!["SPACE_TEST_BACKEND=gvisor".into(), format!("HOME={}", directory.display())];
    let copy = |from: &Path, name: &str| {
        cmd!(sh, "cp --recursive --reflink=auto {from} {directory}/{name}").quiet().run()
    };
    for name in FIXTURES {
        copy(sh.var(name)?.as_ref(), name)?;
        variables.push(format!("{name}={}", directory.join(name).display()));
    }
    for name in ["vm", "space-chaos"] {
        copy(programs.path(name)?, name)?;
    }
    cmd!(sh, "chmod --recursive a+rX {directory}").quiet().run()?;

    let _directory = sh.push_dir(directory);
    let run = |arguments: &[&str]| {
        let user = ["setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"];
        as_root(sh).args(&variables).args(user).args(arguments).run()
    };
    let kills = if sh.var_os("SPACE_TEST_SLOW").is_some() { "--kills=100" } else { "--kills=10" };
    let outcomes = [
        run(&["./vm", "conformance::", "--skip=connected::", "--skip=on_cluster::"]),
        run(&["./vm", "every_wall_that_is_reported_stands"]),
        run(&["./space-chaos", kills]),
    ];
    ensure!(outcomes.iter().all(Result::is_ok), "gVisor fails without root");
    Ok(())
}
