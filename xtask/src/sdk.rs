//! Builds the SDKs' packages, installs each in a new place, and tests it there.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{build::Programs, clients, fixtures};

struct Packages {
    /// The program that installs Python's packages.
    uv: PathBuf,
    wheel: PathBuf,
    npm: PathBuf,
}

/// Makes the wheel and the npm package, each with `space` in it, in a directory that it empties first.
fn pack(sh: &Shell, programs: &Programs, directory: &str) -> Result<Packages> {
    // It is to trust the authorities that the system trusts.
    sh.set_var("UV_NATIVE_TLS", "1");
    let uv = clients::install_python(sh)?.join("bin/uv");
    sh.remove_path(directory)?;
    let directory = sh.create_dir(directory)?;
    let scratch = tempfile::tempdir()?;
    let program = scratch.path().join("space");
    cmd!(sh, "strip -o {program}").arg(programs.path("space")?).run()?;
    // Few hosts have this library. It lies beside the program in the npm package, and below `lib` in the wheel.
    let libraries = cmd!(sh, "pkg-config --variable=libdir libbtrfsutil").read()?;
    sh.copy_file(
        Path::new(&libraries).join("libbtrfsutil.so.1"),
        scratch.path().join("libbtrfsutil.so.1"),
    )?;
    sh.copy_file(
        "/usr/share/doc/libbtrfsutil1/copyright",
        scratch.path().join("libbtrfsutil.copyright"),
    )?;
    cmd!(sh, "patchelf --set-rpath $ORIGIN:$ORIGIN/../lib/space-sandbox {program}").run()?;
    let _files = sh.push_env("SPACE_PACKAGE_FILES", scratch.path());
    cmd!(sh, "{uv} build --quiet --wheel sdk/python --out-dir {directory}").run()?;
    let _typescript = sh.push_dir("sdk/typescript");
    cmd!(sh, "npm install --silent --no-audit").run()?;
    cmd!(sh, "npm pack --pack-destination {directory} --loglevel warn").run()?;
    let find = |extension: &str| {
        let has_it = |path: &&PathBuf| path.extension().is_some_and(|it| it == extension);
        sh.read_dir(&directory)?.iter().find(has_it).cloned().context("a package was not made")
    };
    Ok(Packages { uv, wheel: find("whl")?, npm: find("tgz")? })
}

/// Makes the packages for users.
pub(crate) fn release(sh: &Shell, programs: &Programs) -> Result<()> {
    let Packages { wheel, npm, .. } = pack(sh, programs, "target/packages")?;
    println!("{}\n{}", wheel.display(), npm.display());
    Ok(())
}

/// Measures what the SDKs add to a command.
pub(crate) fn bench(sh: &Shell, programs: &Programs) -> Result<()> {
    let Packages { uv, wheel, npm } = pack(sh, programs, "target/packages")?;
    let scratch = tempfile::tempdir()?;
    let project = scratch.path();
    cmd!(sh, "{uv} venv --quiet {project}").run()?;
    cmd!(sh, "{uv} pip install --quiet --python {project} {wheel}").run()?;
    cmd!(sh, "npm install --silent --no-audit --prefix {project} {npm}").run()?;
    sh.copy_file("benches/sdks/overhead.mjs", project)?;
    let root = sh.var("SPACE_TEST_ROOT")?;
    Ok(cmd!(sh, "{project}/bin/python benches/sdks/overhead.py tar:{root} {project}/overhead.mjs")
        .run()?)
}

pub(crate) fn test(sh: &Shell, programs: &Programs, arguments: &[&str]) -> Result<()> {
    fixtures::make_for_harnesses(sh)?;
    let Packages { uv, wheel, npm } = pack(sh, programs, "target/fixtures/packages")?;
    // Harbor needs Python 3.12.
    let python = fixtures::from_conda(sh, "python", &["python=3.12"])?;
    let python = python.map_or(">=3.12".into(), |bin| bin.join("python"));
    let environment = Path::new("target/fixtures/sdk");
    cmd!(sh, "{uv} venv --quiet --clear --python {python} {environment}").run()?;
    let tools = ["--requirement", "sdk/tests/requirements.txt"];
    cmd!(sh, "{uv} pip install --quiet --python {environment} {tools...} {wheel}").run()?;
    let pytest = cmd!(sh, "{environment}/bin/pytest sdk/tests {arguments...}");
    pytest.env("SPACE_TEST_NPM_PACKAGE", npm).env("SPACE_TEST_UV", uv).run()?;
    let settings = ["--config-file=sdk/python/pyproject.toml", "--cache-dir=target/mypy-sdk"];
    let sources = ["sdk/python/src", "examples/tree_search.py", "benches/sdks/overhead.py"];
    Ok(cmd!(sh, "{environment}/bin/mypy {settings...} {sources...}").run()?)
}
