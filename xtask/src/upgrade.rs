//! Has this build take over a home from the first release.

use anyhow::{Context, Result};
use tempfile::TempDir;
use xshell::{Shell, cmd};

use crate::{build::Programs, fixtures};

const RELEASE: &str = "e3695ff";

pub(crate) fn test(sh: &Shell, programs: &Programs) -> Result<()> {
    let program = sh.current_dir().join(format!("target/fixtures/space-{RELEASE}"));
    fixtures::once(sh, "SPACE_TEST_RELEASED", &program, |path| {
        let source = released_source(sh)?;
        let _directory = sh.push_dir(source.path());
        cmd!(sh, "cargo build --locked --target-dir target --package space-sandbox-cli").run()?;
        Ok(sh.copy_file("target/debug/space", path)?)
    })?;
    Ok(sh.cmd(programs.path("cli")?).arg("upgrade::").run()?)
}

/// A directory with the files of the first release.
pub(crate) fn released_source(sh: &Shell) -> Result<TempDir> {
    let directory = tempfile::tempdir_in(sh.current_dir().join("target"))?;
    let archive = directory.path().join("source.tar");
    cmd!(sh, "git archive --output {archive} {RELEASE}")
        .run()
        .context("the released commit must be in this clone")?;
    cmd!(sh, "tar --extract --file {archive} --directory").arg(directory.path()).run()?;
    Ok(directory)
}
