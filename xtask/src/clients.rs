//! Other people's clients of the server, in Python and JavaScript, and the linters of those languages.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{build::Programs, system::find};

const SUITE: &str = "space-server/tests/clients";

/// Installs the pinned versions of Python's packages, and gives the directory that has them.
pub(crate) fn install_python(sh: &Shell) -> Result<PathBuf> {
    let directory = sh.create_dir("target/fixtures/clients")?.canonicalize()?;
    if !directory.join("bin/pip").exists() {
        cmd!(sh, "python3 -m venv {directory}").run()?;
    }
    cmd!(sh, "{directory}/bin/pip install --quiet --requirement {SUITE}/requirements.txt").run()?;
    Ok(directory)
}

/// The same, with those of JavaScript.
fn install(sh: &Shell) -> Result<PathBuf> {
    find(sh, "npm").context("the tests of the E2B SDKs need Node.js 20.18 or later, with npm")?;
    let directory = install_python(sh)?;
    sh.copy_file(format!("{SUITE}/package.json"), &directory)?;
    cmd!(sh, "npm install --silent --no-audit --prefix {directory}").run()?;
    Ok(directory)
}

pub(crate) fn test(sh: &Shell, programs: &Programs, arguments: &[&str]) -> Result<()> {
    let directory = install(sh)?;
    let pytest = cmd!(sh, "{directory}/bin/pytest {arguments...}");
    let pytest = pytest.env("NODE_PATH", directory.join("node_modules"));
    Ok(pytest.env("SPACE_TEST_PROGRAM", programs.path("space")?).run()?)
}

pub(crate) fn lint(sh: &Shell) -> Result<()> {
    let directory = install(sh)?;
    cmd!(sh, "{directory}/bin/ruff check").run()?;
    cmd!(sh, "{directory}/bin/ruff format --check space-server sdk examples benches").run()?;
    cmd!(sh, "{directory}/bin/mypy --strict --cache-dir target/mypy space-server/src/e2b").run()?;
    Ok(cmd!(
        sh,
        "{directory}/node_modules/.bin/oxlint --deny-warnings {SUITE} sdk examples benches"
    )
    .run()?)
}
