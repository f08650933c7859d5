//! Checks what users get: each feature alone, and programs outside the checkout that are built from
//! the packaged crates and from the last commit.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::system::{as_root, is_root};

const ARM: &str = "aarch64-unknown-linux-gnu";

struct Crate {
    name: String,
    features: Vec<String>,
}

fn published(sh: &Shell) -> Result<Vec<Crate>> {
    let metadata = cmd!(sh, "cargo metadata --no-deps --format-version 1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let all = metadata["packages"].as_array().into_iter().flatten();
    let describe = |package: &Value| {
        let features = package["features"].as_object()?.keys().cloned().collect();
        Some(Crate { name: package["name"].as_str()?.into(), features })
    };
    let crates = all.filter(|package| package["publish"].is_null()).map(describe);
    crates.collect::<Option<_>>().context("Cargo's metadata has changed")
}

pub(crate) fn check(sh: &Shell) -> Result<()> {
    let crates = published(sh)?;
    let version = env!("CARGO_PKG_VERSION");
    for Crate { name, features } in &crates {
        // The SDK needs `engine` or `client`.
        let none = (name != "space-sandbox").then_some("");
        for feature in features.iter().map(String::as_str).chain(none) {
            let check = cmd!(sh, "cargo clippy --quiet --package {name} --no-default-features");
            check.args(["--features", feature, "--", "-D", "warnings"]).run()?;
        }
    }
    let libraries = cmd!(sh, "rustc --print target-libdir --target {ARM}").read()?;
    if sh.path_exists(libraries) {
        let features = "--features=space-sandbox/cluster,space-guest/daemon";
        let packages = ["-pspace-guest", "-pspace-sandbox", "-pspace-sandbox-cli"];
        cmd!(sh, "cargo check --target {ARM} {packages...} --no-default-features {features}")
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
            .run()?;
    } else {
        println!("The check for aarch64 will not run: this Rust has no target {ARM}.");
    }

    // Cargo keeps what it has unpacked from the packages of a target directory, even if they change.
    let repository = sh.current_dir().canonicalize()?;
    let outside = tempfile::tempdir()?;
    let target = outside.path().join("target");
    let _target = sh.push_env("CARGO_TARGET_DIR", &target);
    let packages = crates.iter().map(|it| format!("--package={}", it.name));
    cmd!(sh, "cargo package --allow-dirty {packages...}").run()?;
    let root = outside.path().join("root.tar");
    sh.copy_file(sh.var("SPACE_TEST_ROOT")?, &root)?;
    let _directory = sh.push_dir(outside.path());

    let mut patches = String::from("[patch.crates-io]\n");
    for Crate { name, .. } in &crates {
        cmd!(sh, "tar --extract --file {target}/package/{name}-{version}.crate").run()?;
        ensure!(sh.path_exists(format!("{name}-{version}/LICENSE")), "{name} has no licence");
        patches += &format!("{name} = {{ path = '../{name}-{version}' }}\n");
    }
    let packaged = format!("space-sandbox = '{version}'\n{patches}");
    quickstart(sh, &repository, "packaged", &packaged)?;
    cmd!(sh, "./packaged/quickstart tar:{root}").env("SPACE_HOME", "home").run()?;

    let cloned = format!("space-sandbox = {{ git = 'file://{}' }}", repository.display());
    quickstart(sh, &repository, "cloned", &cloned)?;
    // This one has no root, and gets its own kernel.
    let _tools = sh.push_env("SPACE_TOOLS", "");
    let run = ["env", "SPACE_HOME=own/home", "./cloned/quickstart", "tar:root.tar"];
    let own = sh.create_dir("own")?;
    if is_root(sh) {
        fs::set_permissions(outside.path(), PermissionsExt::from_mode(0o755))?;
        std::os::unix::fs::chown(own, Some(65534), Some(65534))?;
        let nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
        as_root(sh).args(nobody).args(run).run()?;
    } else {
        sh.cmd("env").args(run).run()?;
    }

    cmd!(sh, "cargo install --debug --git file://{repository} --locked --root . space-sandbox-cli")
        .run()?;
    let run = cmd!(sh, "bin/space run --home home tar:{root} -- python3 -c 'print(6*7)'");
    let answer = run.read()?;
    ensure!(answer == "42", "the installed program printed {answer:?}");
    println!("The installed program ran Python in a sandbox.");
    Ok(())
}

/// Builds the quickstart in a new project `name`, whose manifest ends with `dependency`.
fn quickstart(sh: &Shell, repository: &Path, name: &str, dependency: &str) -> Result<()> {
    cmd!(sh, "cargo new --quiet --vcs none {name}").run()?;
    let _directory = sh.push_dir(name);
    cmd!(sh, "cargo add --quiet anyhow tokio --features tokio/full").run()?;
    sh.write_file("Cargo.toml", sh.read_file("Cargo.toml")? + dependency)?;
    sh.copy_file(repository.join("examples/quickstart.rs"), "src/main.rs")?;
    cmd!(sh, "cargo build --quiet").run()?;
    Ok(sh.copy_file(format!("../target/debug/{name}"), "quickstart")?)
}
