//! The floor: a confined VMM that is driven directly, with no runtime, database, `fsync` or
//! after-restore step.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use space_protocol::{
    channel::Link,
    message::{Reply, Request, Spawn},
    packet::{self, Packet},
};
use space_sandbox::{
    Checkpoint, Resources, Size,
    backend::{BeforeCapture, Isolation, Launch, Machine, Save, Shelf},
};
use space_store::{Draft, Images, LayeredDisk};

use crate::Bench;

const PAGE: usize = 4096;

pub(crate) struct Bare<'a> {
    bench: &'a Bench,
    pub(crate) isolation: Arc<dyn Isolation>,
    base: PathBuf,
    resources: Resources,
}

pub(crate) struct Vm {
    machine: Box<dyn Machine>,
    directory: Draft,
}

impl Vm {
    /// Says how long its process has taken to end.
    pub(crate) async fn end(self) -> Duration {
        let start = Instant::now();
        self.machine.kill().await;
        let time = start.elapsed();
        self.directory.discard().await;
        time
    }
}

impl<'a> Bare<'a> {
    pub(crate) async fn new(bench: &'a Bench) -> Result<Self> {
        let tools = std::env::var_os("SPACE_TOOLS").map_or(bench.home.join("tools"), Into::into);
        let isolation = bench.backend.open(&tools, &bench.home.join("programs")).await?;
        let images = Images::new(bench.storage.clone(), bench.home.clone(), Default::default());
        let base = images.path(bench.template.image()).context("the image is gone")?;
        Ok(Self { bench, isolation, base, resources: bench.template.resources() })
    }

    pub(crate) fn sized_as(self, checkpoint: &Checkpoint) -> Self {
        Self { resources: checkpoint.resources(), ..self }
    }

    /// A copy of a checkpoint with all its memory in one file, so that a restore writes no page.
    pub(crate) async fn flatten(&self, checkpoint: &Checkpoint) -> Result<Draft> {
        let storage = &self.bench.storage;
        let volumes = storage.list(Shelf::Checkpoints).await?;
        let saved = volumes.iter().find(|it| it.key().starts_with(&checkpoint.id().to_string()));
        let saved = storage.path(saved.context("the checkpoint is gone")?);
        let copy = Draft::create(storage).await?;
        self.copy_disk(&saved, &copy.path().join("disk")).await?;
        for name in ["memory", "state", "touched"] {
            storage.clone_file(&File::open(saved.join(name))?, &copy.path().join(name)).await?;
        }
        if saved.join("pages").exists() {
            let memory = File::options().write(true).open(copy.path().join("memory"))?;
            let index = fs::read(saved.join("pages.index"))?;
            let mut pages = fs::read(saved.join("pages"))?;
            pages.extend(
                (1..).map_while(|n| fs::read(saved.join(format!("pages.{n}"))).ok()).flatten(),
            );
            for (page, content) in index.as_chunks().0.iter().zip(pages.chunks(PAGE)) {
                memory.write_all_at(content, u64::from(u32::from_le_bytes(*page)) * PAGE as u64)?;
            }
        }
        // This warms the page cache.
        self.restore(&copy.path(), crate::PYTHON).await?.0.end().await;
        Ok(copy)
    }

    async fn copy_disk(&self, saved: &Path, to: &Path) -> Result<()> {
        Ok(LayeredDisk::open(&saved.join("disk"))?.flatten(to, &*self.bench.storage).await?)
    }

    /// A cold boot in `directory`.
    pub(crate) fn launch(&self, directory: &Draft) -> Launch {
        let directory = directory.path();
        Launch::new(directory.clone(), self.base.clone(), directory.join("disk"), self.resources)
    }

    /// Times a VM from its spawn to the result of `argv`. Its copy of the disk is made beforehand.
    pub(crate) async fn restore(&self, saved: &Path, argv: &[&str]) -> Result<(Vm, Duration)> {
        let directory = Draft::create(&self.bench.storage).await?;
        let mut launch = self.launch(&directory);
        launch.restore = Some(saved.into());
        self.copy_disk(saved, &launch.disk).await?;
        let start = Instant::now();
        let machine = self.isolation.start(launch).await?;
        run(&*machine, argv).await?;
        Ok((Vm { machine, directory }, start.elapsed()))
    }

    /// Times the pause in which the changed memory of `source` goes straight to a file, as in Firecracker's
    /// own diff snapshot. Its disk is left out.
    pub(crate) async fn pause_for_snapshot(&self, source: &Vm) -> Result<Duration> {
        let mut request = BeforeCapture::new(&*self.bench.storage);
        request.free_memory = Some(Size::bytes(0));
        source.machine.before_capture(request).await?;
        let start = Instant::now();
        source.machine.pause().await?;
        source.machine.capture().await?;
        source.machine.resume().await?;
        Ok(start.elapsed())
    }

    /// Times the saving of `source`.
    pub(crate) async fn save(&self, source: &Vm) -> Result<(Draft, Duration)> {
        let storage = &self.bench.storage;
        let machine = &source.machine;
        let saved = Draft::create(storage).await?;
        let disk = File::open(source.directory.path().join("disk"))?;
        let start = Instant::now();
        machine.pause().await?;
        machine.capture().await?;
        storage.clone_file(&disk, &saved.path().join("disk")).await?;
        machine.resume().await?;
        machine.save(Save::new(&saved.path(), &**storage)).await?;
        Ok((saved, start.elapsed()))
    }
}

async fn run(machine: &dyn Machine, argv: &[&str]) -> Result<()> {
    let link = Link::start(machine.connect().await?).await?;
    let mut call = link.channel().open()?;
    let argv = argv.iter().map(|word| word.to_string().into()).collect();
    let spawn = Spawn { argv, collect: true, stdout: true, stderr: true, ..Spawn::default() };
    packet::send(&mut call, &Request::Spawn(spawn)).await?;
    let result = async {
        loop {
            match packet::receive(&mut call).await? {
                Packet::Message(Reply::Exited(exit)) => break Ok(exit.status),
                Packet::Message(Reply::Failed(failure)) => bail!(failure),
                _ => {}
            }
        }
    };
    let status = tokio::select! {
        error = link.run() => bail!(error),
        status = result => status?,
    };
    ensure!(status == 0, "the command failed in the bare VM");
    Ok(())
}
