//! Checks the public API: against the first release, and as a client alone.

mod merge;

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{fixtures, upgrade};

const SEMVER_CHECKS: &str = "cargo-semver-checks@0.51.0";
const PUBLIC: [&str; 2] = ["space_sandbox", "space_server"];
const MAX_CLIENT_CRATES: usize = 130;
const CLIENT: [&str; 3] = ["--package=space-sandbox", "--no-default-features", "--features=client"];
const MACOS: &str = "aarch64-apple-darwin";

/// Fails if a client has the engine, or too many crates.
pub(crate) fn check_client_is_small(sh: &Shell) -> Result<()> {
    let format = "{p}";
    let tree =
        cmd!(sh, "cargo tree {CLIENT...} --edges=normal --prefix=none --format={format}").read()?;
    let crates = BTreeSet::from_iter(tree.lines().map(|line| line.trim_end_matches(" (*)")));
    for part in
        ["space-engine", "space-gofer", "space-guest", "space-gvisor", "space-store", "space-vmm"]
    {
        ensure!(!tree.contains(part), "a client depends on {part}");
    }
    println!("A client has {} crates.", crates.len());
    ensure!(crates.len() <= MAX_CLIENT_CRATES, "that is over {MAX_CLIENT_CRATES}");
    Ok(())
}

/// Type-checks the client and the command line for macOS.
pub(crate) fn check_macos(sh: &Shell) -> Result<()> {
    let packages = ["rust=1.96", &format!("rust-std-{MACOS}=1.96")];
    let bin = fixtures::from_conda(sh, "rust-for-macos", &packages)?;
    let bin = bin.context("there is no micromamba to install Rust's library for macOS")?;
    let config = "--config=xtask/src/api/macos.toml";
    let _rustc = sh.push_env("RUSTC", bin.join("rustc"));
    let check =
        || cmd!(sh, "{bin}/cargo check {config} --target {MACOS} --target-dir target/macos");
    check().args(CLIENT).run()?;
    // The feature `kubernetes` has assembly, which needs a compiler for macOS.
    Ok(check()
        .args(["--package=space-sandbox-cli", "--no-default-features", "--features=btrfs"])
        .run()?)
}

/// Fails if a program of the first release could stop compiling.
pub(crate) fn check_against_release(sh: &Shell) -> Result<()> {
    let fixtures = sh.current_dir().join("target/fixtures");
    let tool = fixtures.join("semver-checks");
    cmd!(sh, "cargo install --quiet --debug --locked --root {tool} {SEMVER_CHECKS}").run()?;

    let released = fixtures.join("api-released");
    let current = fixtures.join("api-current");
    let target = sh.current_dir().join("target/api");
    if !released.exists() {
        let source = upgrade::released_source(sh)?;
        let _directory = sh.push_dir(source.path());
        describe(sh, &target, &released)?;
    }
    describe(sh, &target, &current)?;
    for name in PUBLIC {
        cmd!(sh, "{tool}/bin/cargo-semver-checks semver-checks --release-type minor")
            .arg("--baseline-rustdoc")
            .arg(released.join(name))
            .arg("--current-rustdoc")
            .arg(current.join(name))
            .run()?;
    }
    Ok(())
}

/// Writes rustdoc's JSON of each public crate to `directory`, with all that the crate re-exports.
fn describe(sh: &Shell, target: &Path, directory: &Path) -> Result<()> {
    // Both versions share their dependencies, and Cargo would take one's crates for the other's.
    cmd!(sh, "cargo clean --quiet --workspace --target-dir {target}").run()?;
    sh.remove_path(target.join("doc"))?;
    cmd!(sh, "cargo doc --quiet --workspace --exclude space-fuzz --lib --all-features --no-deps")
        .arg("--target-dir")
        .arg(target)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow")
        .run()?;
    let mut crates = Vec::new();
    for path in sh.read_dir(target.join("doc"))? {
        if path.extension().is_some_and(|it| it == "json") {
            crates.push(serde_json::from_str(&sh.read_file(path)?)?);
        }
    }
    for name in PUBLIC {
        sh.write_file(directory.join(name), merge::as_one_crate(name, &crates)?.to_string())?;
    }
    Ok(())
}
