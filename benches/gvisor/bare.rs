//! `runsc` by its own command line, with its root in a directory and its changes in memory. It has no network
//! and no cgroups, and nothing that it saves is synced.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use space_sandbox::Sandbox;
use tempfile::TempDir;
use tokio::process::Command;

pub(super) struct Bare {
    runsc: PathBuf,
    bundle: TempDir,
}

pub(super) struct Container<'a> {
    bare: &'a Bare,
    id: String,
}

async fn succeed(command: &mut Command) -> Result<()> {
    // A container that goes on would keep pipes open.
    let status =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().await?;
    ensure!(status.success(), "{command:?} has ended with {status}");
    Ok(())
}

impl Bare {
    /// With the files of the archive `root`, and the program that runs `like`.
    pub(super) async fn new(root: &Path, like: &Sandbox) -> Result<Self> {
        let bundle = tempfile::tempdir()?;
        let runsc = bundle.path().join("runsc");
        let pid = like.inspect().await?.vmm_pid.context("it does not run")?;
        succeed(Command::new("cp").arg(format!("/proc/{pid}/exe")).arg(&runsc)).await?;
        let files = bundle.path().join("rootfs");
        fs::create_dir(&files)?;
        succeed(Command::new("tar").arg("-xf").arg(root).arg("-C").arg(files)).await?;
        let specification = json!({
            "ociVersion": "1.0.0",
            "root": {"path": "rootfs"},
            "process": {"args": ["sleep", "infinity"], "cwd": "/", "env": ["PATH=/usr/bin"]},
            "mounts": [{"destination": "/dev/shm", "type": "tmpfs"}],
        });
        fs::write(bundle.path().join("config.json"), specification.to_string())?;
        Ok(Self { runsc, bundle })
    }

    async fn runsc(&self, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(&self.runsc);
        command.current_dir(&self.bundle).arg("--root").arg(self.bundle.path().join("state"));
        command.args(["--network=none", "--ignore-cgroups", "--overlay2=root:memory"]);
        succeed(command.args(arguments)).await
    }

    async fn start(&self, how: &[&str]) -> Result<Container<'_>> {
        let container = Container { bare: self, id: fastrand::u64(..).to_string() };
        self.runsc(&[how, &["--detach", &container.id]].concat()).await?;
        Ok(container)
    }

    pub(super) async fn boot(&self) -> Result<Container<'_>> {
        self.start(&["run"]).await
    }

    pub(super) async fn restore(&self, saved: &Path) -> Result<Container<'_>> {
        self.start(&["restore", &format!("--image-path={}", saved.display())]).await
    }

    /// How long `argv` takes on the same files, with no sandbox.
    pub(super) async fn on_host(&self, argv: &[&str]) -> Result<Duration> {
        let start = Instant::now();
        succeed(Command::new("chroot").arg(self.bundle.path().join("rootfs")).args(argv)).await?;
        Ok(start.elapsed())
    }
}

impl Container<'_> {
    /// Runs `argv`, and says how long it is from `start` to its result.
    pub(super) async fn result(&self, argv: &[&str], start: Instant) -> Result<Duration> {
        self.bare.runsc(&[&["exec", &self.id], argv].concat()).await?;
        Ok(start.elapsed())
    }

    pub(super) async fn save(&self) -> Result<TempDir> {
        let saved = tempfile::tempdir()?;
        let path = format!("--image-path={}", saved.path().display());
        self.bare
            .runsc(&["checkpoint", "--leave-running", "--compression=none", &path, &self.id])
            .await?;
        Ok(saved)
    }

    pub(super) async fn remove(self) -> Result<()> {
        self.bare.runsc(&["delete", "--force", &self.id]).await
    }
}
