//! Has this build take over a home from the first release.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{build::Programs, fixtures};

const RELEASE: &str = "e3695ff";

pub(crate) fn test(sh: &Shell, programs: &Programs) -> Result<()> {
    let program = sh.current_dir().join(format!("target/fixtures/space-{RELEASE}"));
    fixtures::once(sh, "SPACE_TEST_RELEASED", &program, |path| {
        let scratch = tempfile::tempdir_in(sh.current_dir().join("target"))?;
        let source = scratch.path();
        cmd!(sh, "git archive --output {source}/source.tar {RELEASE}")
            .run()
            .context("the released commit must be in this clone")?;
        let _directory = sh.push_dir(source);
        cmd!(sh, "tar --extract --file source.tar").run()?;
        cmd!(sh, "cargo build --locked --target-dir target --package space-sandbox-cli").run()?;
        Ok(sh.copy_file("target/debug/space", path)?)
    })?;
    Ok(sh.cmd(programs.path("cli")?).arg("upgrade::").run()?)
}
