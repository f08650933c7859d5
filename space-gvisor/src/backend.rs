//! Starts sandboxes, and finds those of an earlier runtime.

use std::{
    fs::File,
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    sync::Arc,
};

use async_trait::async_trait;
use space_core::{
    Adopt, Capability, Context, Isolation, IsolationInfo, IsolationLevel, Launch, Machine,
    Resources, Result, Save, Wall,
};
use space_vmm::kit::{
    DAEMON, KeptPrograms, Process, Program, Role, Walls, describe_host_processor, sealed_in_memory,
};

use crate::{
    directory::Directory,
    disk,
    gofer::{self, Gofer},
    machine::{STATE_FILES, Sandbox},
    memory::{self, Flats, Pages},
    pause::PauseState,
    runsc::{RELEASE, Runsc},
    sentry::{self, Sentry},
};

/// Runs each sandbox on gVisor, a kernel in user space.
#[derive(Debug)]
pub struct Gvisor {
    info: IsolationInfo,
    kept: KeptPrograms,
    walls: Walls,
    gofer: Program,
    daemon: File,
    flats: Flats,
}

impl Gvisor {
    /// What a VM can do, and this backend cannot.
    pub const LACKS: [Capability; 5] = [
        Capability::Containers,
        Capability::IncrementalCheckpoints,
        Capability::LinuxKernel,
        Capability::Setuid,
        Capability::SharedPages,
    ];

    /// Runs a copy of `runsc` in `kept`, as only the same build loads what it has saved. This blocks.
    pub fn new(runsc: &Runsc, kept: &Path) -> Result<Self> {
        disk::find_tool("e2fsck").and(disk::find_tool("resize2fs"))?;
        let kept = KeptPrograms::new(kept, "runsc");
        let digest = kept.keep(runsc.path())?;
        let mut info = IsolationInfo::new("gvisor", RELEASE, IsolationLevel::UserKernel);
        describe_host_processor(&mut info);
        info.program = Some(digest);
        let daemon = twox_hash::XxHash3_128::oneshot(DAEMON);
        info.boot = format!("{}-{daemon:032x}", digest.hex());
        info.memory_checkpoints = true;
        info.lacks = Self::LACKS.into();
        Ok(Self {
            info,
            walls: Walls::probe(&kept.path(digest), Role::UserKernel)?,
            kept,
            gofer: Program::embedded(gofer::NAME, space_gofer::PROGRAM)?,
            daemon: sealed_in_memory("space-guestd", DAEMON)?,
            flats: Flats::default(),
        })
    }

    /// Each kind of confinement, and how this host provides it or why it cannot.
    pub fn inspect(&self) -> Vec<(&'static str, Result<String>)> {
        self.walls.inspect(Role::UserKernel)
    }

    /// Starts a sentry with no guest, which fails on a host that forbids what gVisor needs, such as `ptrace`.
    pub async fn try_out(&self) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let path = scratch.path().to_owned();
        let launch = Launch::new(path.clone(), path.clone(), path, Resources::default());
        let (files, _unserved) = UnixStream::pair()?;
        let sentry = self.spawn_sentry(&launch, Directory::open(&launch.dir)?.into(), files).await;
        sentry
            .map_err(|error| error.during("gVisor cannot run on this host"))?
            .process
            .kill()
            .await;
        Ok(())
    }

    async fn spawn_sentry(
        &self,
        launch: &Launch,
        directory: Arc<Directory>,
        files: UnixStream,
    ) -> Result<Sentry> {
        let digest = launch.program.or(self.info.program).expect("this backend has a program");
        let program = Program::At(self.kept.path(digest));
        let Launch { dir, resources, .. } = launch;
        let launcher =
            self.walls.launcher(sentry::NAME, &program, Role::UserKernel, dir, *resources)?;
        let daemon = launch.restore.is_none().then_some(&self.daemon);
        Sentry::spawn(launcher, directory, *resources, files, daemon).await
    }
}

fn no_pages(directory: &Path, resources: Resources) -> Pages {
    Pages::new(directory, Role::UserKernel.memory_limit(resources))
}

#[async_trait]
impl Isolation for Gvisor {
    fn info(&self) -> &IsolationInfo {
        &self.info
    }

    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        if launch.restore.is_none() {
            disk::recover_and_grow(&self.walls, &launch).await?;
        }
        let directory = Arc::new(Directory::open(&launch.dir)?);
        let (asking, answering) = UnixStream::pair()?;
        let mut pages = no_pages(&launch.dir, launch.resources);
        let saved = async {
            let Some(checkpoint) = &launch.restore else { return Ok(None) };
            let [state, layout] = STATE_FILES.map(|name| File::open(checkpoint.join(name)));
            let (flat, shared) =
                pages.load(checkpoint, &self.flats, launch.storage.as_deref()).await?;
            Result::<_>::Ok(Some(([state?, layout?, flat], shared)))
        };
        let (sentry, gofer, saved) = tokio::join!(
            self.spawn_sentry(&launch, directory.clone(), asking),
            Gofer::spawn(&self.walls, &self.gofer, &launch, directory, answering),
            saved,
        );
        let start = async {
            let sentry = sentry.as_ref().map_err(Clone::clone)?;
            gofer.as_ref().map_err(Clone::clone)?;
            match saved.map_err(|error| error.during("cannot read the saved memory"))? {
                Some((files, _shared)) => sentry.restore(files.each_ref().map(AsFd::as_fd)).await,
                None => sentry.boot().await,
            }
        };
        if let Err(error) = start.await {
            let processes = [sentry.map(|it| it.process), gofer.map(|it| it.process)];
            let mut console = String::new();
            for process in processes.into_iter().flatten() {
                process.kill().await;
                console += &(process.console() + "\n");
            }
            return Err(error.with_console(console.trim().to_owned()));
        }
        Ok(Box::new(Sandbox::new(sentry?, gofer?, pages, PauseState::Running)))
    }

    fn walls(&self) -> Vec<Wall> {
        self.walls.active(Role::UserKernel)
    }

    fn restorer(&self, saved: &IsolationInfo) -> Option<IsolationInfo> {
        self.kept.restorer(&self.info, saved)
    }

    async fn compact(&self, checkpoint: &Path, to: Save<'_>) -> Result<bool> {
        if !memory::compact(checkpoint, to.dir).await? {
            return Ok(false);
        }
        for name in STATE_FILES {
            to.storage.clone_file(&File::open(checkpoint.join(name))?, &to.dir.join(name)).await?;
        }
        Ok(true)
    }

    async fn adopt(&self, request: Adopt) -> Result<Option<Box<dyn Machine>>> {
        let sentry = Process::adopt(sentry::NAME, Role::UserKernel, &request.dir)?;
        let gofer = Process::adopt(gofer::NAME, Role::Helper, &request.dir)?;
        let (sentry, gofer) = match (sentry, gofer) {
            (Some(sentry), Some(gofer)) => (sentry, gofer),
            // Nothing may write to the disk once it is salvaged.
            (Some(alone), None) | (None, Some(alone)) => {
                alone.kill().await;
                return Ok(None);
            }
            (None, None) => return Ok(None),
        };
        let directory = Directory::open(&request.dir).context(|| "cannot adopt a sandbox")?;
        let directory = Arc::new(directory);
        let resources = request.launch.map(|launch| launch.resources).unwrap_or_default();
        let sentry = Sentry { process: sentry, directory: directory.clone(), resources };
        let gofer = Gofer { process: gofer, directory };
        Ok(Some(Box::new(Sandbox::new(
            sentry,
            gofer,
            no_pages(&request.dir, resources),
            PauseState::Unknown,
        ))))
    }
}
