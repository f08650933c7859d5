//! Builds the workspace, and finds what was built.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

/// All but the fuzz targets, which `cargo fuzz` builds in its own way.
pub(crate) const WORKSPACE: [&str; 3] = ["--workspace", "--exclude=space-fuzz", "--all-features"];

pub(crate) struct Programs(HashMap<String, PathBuf>);

impl Programs {
    /// Every task but the demo asks for the same packages and features, so that nothing is compiled twice.
    pub(crate) fn build(sh: &Shell, profile: &str) -> Result<Self> {
        let targets = if profile == "dev" { "--all-targets" } else { "--bins" };
        Self::of(cmd!(sh, "cargo build {WORKSPACE...} {targets} --profile {profile}"))
    }

    /// Builds `quickstart` alone.
    pub(crate) fn build_demo(sh: &Shell) -> Result<Self> {
        Self::of(cmd!(
            sh,
            "cargo build -p space-examples --no-default-features --example quickstart"
        ))
    }

    fn of(build: Cmd<'_>) -> Result<Self> {
        let mut build =
            std::process::Command::from(build.arg("--message-format=json-render-diagnostics"));
        let output = build.stderr(std::process::Stdio::inherit()).output()?;
        anyhow::ensure!(output.status.success(), "the build failed");
        let program = |line: &str| {
            let message: Value = serde_json::from_str(line).ok()?;
            let target = &message["target"];
            let is_unit_test = message["profile"]["test"] == true && target["kind"][0] != "test";
            let path = message["executable"].as_str().filter(|_| !is_unit_test)?;
            Some((target["name"].as_str()?.to_owned(), path.into()))
        };
        Ok(Self(String::from_utf8(output.stdout)?.lines().filter_map(program).collect()))
    }

    /// A binary, an example or an integration test, by the name of its target.
    pub(crate) fn path(&self, name: &str) -> Result<&Path> {
        self.0.get(name).map(PathBuf::as_path).with_context(|| format!("{name} was not built"))
    }
}
