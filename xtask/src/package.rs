//! Checks what users get: the packaged crates, and `space` as `cargo install` builds it.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// The install is of the last commit.
pub(crate) fn check(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo package --workspace --allow-dirty").run()?;

    let (repository, outside) = (sh.current_dir().canonicalize()?, tempfile::tempdir()?);
    let _directory = sh.push_dir(outside.path());
    let install =
        cmd!(sh, "cargo install --git file://{repository} --locked --root . space-sandbox-cli");
    install.env("CARGO_TARGET_DIR", repository.join("target")).run()?;
    let (space, root) = (outside.path().join("bin/space"), sh.var("SPACE_TEST_ROOT")?);
    let run = cmd!(sh, "{space} run --home home tar:{root} -- python3 -c 'print(6*7)'");
    let answer = run.env_remove("SPACE_TOOLS").read()?;
    ensure!(answer == "42", "the installed program printed {answer:?}");
    println!("The installed program ran Python in a sandbox.");
    Ok(())
}
