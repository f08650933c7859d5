//! The machine under test: this one, or a sandbox whose power can be cut.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use space_sandbox::{Backend, Runtime, Sandbox, Size, Timeline};
use space_testbed::SmallDisk;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    net::UnixListener,
};

use crate::{
    Plan,
    victim::{Job, Victim},
};

pub(crate) struct Host {
    pub(crate) victim: Victim,
    backend: Backend,
    plain: bool,
    directory: PathBuf,
    lab: Option<(Runtime, Sandbox)>,
    own_disk: Option<SmallDisk>,
}

impl Host {
    /// The lab of `plan` is an image that has this program, Firecracker and the fixtures.
    pub(crate) async fn new(
        directory: &Path,
        plan: &Plan,
        own_disk: Option<SmallDisk>,
    ) -> Result<Self> {
        let base = own_disk.as_ref().map_or(directory, SmallDisk::path);
        let mark = fastrand::u64(1 << 20..1 << 40);
        let victim = Victim { home: base.join(format!("home-{mark}")), mark };
        let Plan { backend, plain, .. } = *plan;
        let mut host =
            Self { victim, backend, plain, directory: directory.into(), lab: None, own_disk };
        if let Some(image) = plan.lab.clone() {
            let runtime = Runtime::builder()
                .home(directory.join("lab"))
                .backend(Backend::Qemu)
                .open()
                .await?;
            let create =
                runtime.sandboxes().create(image).name("lab").cold_boot().timeline(Timeline::off());
            let sandbox = create
                .memory(Size::gib(4))
                .disk(Size::gib(32))
                .env("SPACE_TOOLS", "/fixtures/SPACE_TOOLS")
                .await?;
            (host.lab, host.backend) = (Some((runtime, sandbox)), Backend::Firecracker);
        }
        Ok(host)
    }

    /// Whether the home is on a filesystem that nothing else uses.
    pub(crate) fn can_fill(&self) -> bool {
        self.lab.is_some() || self.own_disk.is_some()
    }

    /// Whether the home keeps its checkpoints in a loop image, as one of root's does by default.
    pub(crate) fn has_loop_image(&self) -> bool {
        self.can_fill() && !self.plain
    }

    fn arguments(&self, job: Job) -> Vec<String> {
        let job = match job {
            Job::Serve { backend, plain: false } => format!("serve {backend}"),
            Job::Serve { backend, plain: true } => format!("serve {backend} --plain"),
            Job::KillRuntime => "kill-runtime".into(),
            Job::Disks { vmms } => {
                vmms.iter().fold("disks".into(), |words, pid| format!("{words} {pid}"))
            }
            Job::KillVmm { spared } => {
                spared.iter().fold("kill-vmm".into(), |words, disk| format!("{words} {disk}"))
            }
            Job::SandboxCount => "sandbox-count".into(),
            Job::Project => "project".into(),
            Job::Fill => "fill".into(),
            Job::Free => "free".into(),
        };
        let start =
            ["victim".into(), self.victim.home.display().to_string(), self.victim.mark.to_string()];
        start.into_iter().chain(job.split(' ').map(String::from)).collect()
    }

    pub(crate) async fn perform<T: DeserializeOwned>(&self, job: Job) -> Result<T> {
        let Some((_, lab)) = &self.lab else {
            return Ok(serde_json::from_value(self.victim.perform(job).await?)?);
        };
        let output = lab.command("space-chaos").args(self.arguments(job)).output().await?;
        serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    /// Starts a runtime, and connects to it.
    pub(crate) async fn start(&self) -> Result<Runtime> {
        let arguments = self.arguments(Job::Serve { backend: self.backend, plain: self.plain });
        let Some((_, lab)) = &self.lab else {
            let mut child = tokio::process::Command::new(std::env::current_exe()?)
                .args(arguments)
                .stdout(Stdio::piped())
                .spawn()?;
            port(child.stdout.take()).await?;
            return Ok(Runtime::builder().home(&self.victim.home).connect().await?);
        };
        // The daemon loads a module when it is run as the kernel would run `modprobe`.
        let mut child = lab
            .shell(r#"/proc/1/exe kvm_amd; exec space-chaos "$@" 2>&1"#)
            .arg("sh")
            .args(arguments)
            .detached(true)
            .spawn()
            .await?;
        let port = port(child.stdout.take()).await?;
        let socket = self.directory.join("socket");
        let lab = lab.clone();
        let _ = std::fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)?;
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let lab = lab.clone();
                tokio::spawn(async move {
                    anyhow::Ok(
                        tokio::io::copy_bidirectional(&mut client, &mut lab.connect(port).await?)
                            .await?,
                    )
                });
            }
        });
        Ok(Runtime::connect(&format!("unix:{}", socket.display())).await?)
    }

    /// Whatever the lab's kernel has not written to its disk is lost.
    pub(crate) async fn cut_power(&self) -> Result<()> {
        let (_, lab) = self.lab.as_ref().context("only the lab's power can be cut")?;
        let before = lab.inspect().await?;
        kill_process(
            before
                .vmm_pid
                .and_then(|pid| Pid::from_raw(pid.cast_signed()))
                .context("the lab is off")?,
            Signal::KILL,
        )?;
        let recovery = crate::eventually(async || {
            lab.inspect()
                .await?
                .recovery
                .filter(|it| Some(it) != before.recovery.as_ref())
                .context("the lab stays off")
        })
        .await?;
        ensure!(
            recovery.disk.is_some() && recovery.checkpoint == recovery.disk,
            "the lab has lost its disk"
        );
        Ok(())
    }

    /// Leaves no process, however the run has ended.
    pub(crate) async fn clear_away(self) -> Result<()> {
        if let Some((runtime, lab)) = self.lab {
            lab.remove().await?;
            return Ok(runtime.close().await?);
        }
        while self.perform(Job::KillRuntime).await?
            || self.perform::<Option<u32>>(Job::KillVmm { spared: vec![] }).await?.is_some()
        {
        }
        Ok(())
    }
}

async fn port(output: Option<impl AsyncRead + Unpin>) -> Result<u16> {
    let mut line = String::new();
    BufReader::new(output.context("no pipe")?).read_line(&mut line).await?;
    line.trim().parse().with_context(|| format!("the runtime did not start: {line}"))
}
