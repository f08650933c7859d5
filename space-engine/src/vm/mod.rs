//! Starts and adopts VMs, whether they are for a sandbox, a build or a pool.

mod capture;
mod disk_image;
mod instance;
mod outbound;
mod processors;
mod supervisor;
mod trim;
mod usage;
mod warm;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

pub(crate) use capture::{Previous, Purpose};
pub(crate) use instance::Instance;
pub(crate) use outbound::GuestServices;
pub(crate) use processors::Processors;
use space_core::{
    Disk, Error, ErrorKind, Isolation, IsolationInfo, Launch, Machine, Name, Resources, Result,
    Salvage, Size, Volume, lock, random,
};
use space_net::{Authority, Gate, Gateway};
use space_protocol::message::{Identity, Request, Trust};
use space_store::Images;
pub(crate) use supervisor::no_answer;
pub(crate) use usage::saved_usage;
pub(crate) use warm::WarmMemory;

use self::{disk_image::DiskImage, instance::Running};
use crate::{
    record::{Spec, VmRecord},
    tasks::Tasks,
    volumes::Volumes,
};

/// The file that holds a writable disk, in the volume of a checkpoint or of a VM.
pub(crate) const DISK: &str = "disk";

/// Whether a file of a checkpoint is its disk, or a layer of that.
pub(crate) fn is_part_of_disk(name: &Name) -> bool {
    let number = name.as_str().strip_prefix(DISK).and_then(|rest| rest.strip_prefix('.'));
    name.as_str() == DISK || number.is_some_and(|it| it.parse::<u32>().is_ok())
}

/// The state that a VM starts with. A path is a directory written by [`Instance::capture`].
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    /// It boots with an empty disk.
    Blank,
    /// It boots from a saved disk.
    Disk(PathBuf),
    /// It is restored with its memory, by this backend.
    Memory(PathBuf, Box<IsolationInfo>),
}

impl Origin {
    pub(crate) fn has_memory(&self) -> bool {
        matches!(self, Self::Memory(..))
    }

    fn saved_disk(&self) -> Option<PathBuf> {
        match self {
            Self::Blank => None,
            Self::Disk(directory) | Self::Memory(directory, _) => Some(directory.join(DISK)),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Vms {
    pub(crate) isolation: Arc<dyn Isolation>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) guest_timeout: Duration,
    pub(crate) disk_rate: Option<Size>,
    /// Set once the parts behind it exist, which is before any VM starts.
    pub(crate) guest_services: OnceLock<Weak<dyn GuestServices>>,
    pub(crate) processors: Mutex<Vec<Weak<Processors>>>,
    pub(crate) warm: Arc<WarmMemory>,
}

fn authority_of(spec: &Spec) -> Result<Authority> {
    spec.authority.clone().map_or_else(Authority::generate, Ok)
}

impl Vms {
    /// Starts a VM, and gives it an identity of its own. If it is `frozen`, no process of it runs.
    pub(crate) async fn start(
        self: &Arc<Self>,
        gate: &Arc<Gate>,
        spec: &Spec,
        origin: Origin,
        frozen: bool,
    ) -> Result<Instance> {
        self.tasks.check_open()?;
        let subject = gate.subject();
        self.volumes.remote.fetch(&subject.namespace, &Images::volume(spec.image)?).await?;
        let authority = authority_of(spec)?;
        let own = format!("{}{}", authority.certificate(), self.gateway.extra_roots());
        let (backend, public) = match &origin {
            Origin::Memory(_, restorer) => (*restorer.clone(), String::new()),
            _ => (self.isolation.info().clone(), self.gateway.public_roots().await),
        };

        let directory = self.volumes.draft().await?;
        let running = match self.launch(&directory.path(), spec, origin).await {
            Ok(running) => running,
            Err(error) => {
                directory.discard().await;
                return Err(error);
            }
        };
        outbound::serve(self, running.link.channel().clone(), gate.clone(), authority);
        let instance = Instance::new(self, gate, running, directory.keep(), backend);
        let identity = Identity {
            time: processors::since_epoch(),
            entropy: random::<32>().to_vec().into(),
            hostname: subject.sandbox.to_string()[..15].to_owned(),
            machine_id: subject.sandbox.hex(),
            frozen,
            trust: (!frozen).then_some(Trust { own, public }),
        };
        if let Err(error) = instance.ask(&Request::Awaken(identity)).await {
            instance.stop(error.clone()).await;
            return Err(error);
        }
        Ok(instance)
    }

    /// A cold boot of the VM in `directory`.
    pub(crate) fn cold_launch(&self, directory: &Path, spec: &Spec) -> Result<Launch> {
        let base = self.volumes.images.path(spec.image).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("the image {} is not in this home", spec.image))
        })?;
        let mut launch = Launch::new(directory.into(), base, directory.join(DISK), spec.resources);
        launch.disk_rate = self.disk_rate.unwrap_or(launch.disk_rate);
        launch.storage = Some(self.volumes.storage.clone());
        Ok(launch)
    }

    /// Starts a machine, and does the handshake with its daemon. On failure no process is left.
    async fn launch(&self, directory: &Path, spec: &Spec, origin: Origin) -> Result<Running> {
        let mut launch = self.cold_launch(directory, spec)?;
        let mut image = None;
        if self.isolation.info().disk_format.is_some() {
            launch.saved_disk = origin.saved_disk();
        } else {
            let storage = &*self.volumes.storage;
            let size = spec.resources.disk();
            image =
                Some(DiskImage::create(storage, &launch.disk, size, origin.saved_disk()).await?);
        }
        if let Origin::Memory(saved, restorer) = origin {
            launch.restore = Some(saved);
            launch.program = restorer.program;
        }
        let machine: Arc<dyn Machine> = self.isolation.start(launch).await?.into();
        let running = self.greet(machine.clone(), image).await;
        if running.is_err() {
            machine.kill().await;
        }
        running
    }

    async fn greet(&self, machine: Arc<dyn Machine>, image: Option<DiskImage>) -> Result<Running> {
        let image = image.map(Arc::new);
        let disk = image.clone().map(|image| image as Arc<dyn Disk>).or_else(|| machine.disk());
        let disk = disk.ok_or_else(|| {
            let message = "the backend names a disk format, but its `Machine::disk` gives none";
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let link = supervisor::greet(&*machine, self.guest_timeout).await?;
        Ok(Running { machine, link, disk, image })
    }

    /// Takes over a VM that an earlier runtime released, and lets it run. If that fails, it is left alive.
    pub(crate) async fn adopt(
        self: &Arc<Self>,
        gate: &Arc<Gate>,
        spec: &Spec,
        machine: Arc<dyn Machine>,
        vm: VmRecord,
    ) -> Result<Instance> {
        let volume = vm.volume()?;
        let open = || DiskImage::open(&self.volumes.path(&volume).join(DISK));
        let image = vm.backend.disk_format.is_none().then(open).transpose()?;
        machine.resume().await?;
        let running = self.greet(machine, image).await?;
        outbound::serve(self, running.link.channel().clone(), gate.clone(), authority_of(spec)?);
        let instance = Instance::new(self, gate, running, volume, vm.backend);
        instance.keep();
        instance.processors.set_clock();
        Ok(instance)
    }

    /// Saves the disk that a dead VM has left into `directory`, and says whether it has left one.
    pub(crate) async fn salvage_disk(
        &self,
        vm: &VmRecord,
        resources: Resources,
        directory: &Path,
        previous_disk: Option<PathBuf>,
    ) -> Result<bool> {
        let from = self.volumes.path(&vm.volume()?);
        let to = directory.join(DISK);
        let request = Salvage::new(&from, resources, &to, &*self.volumes.storage);
        if vm.backend.disk_format.is_none() {
            return DiskImage::salvage(request, previous_disk).await;
        }
        self.check_disk_format(vm.backend.disk_format.as_deref())?;
        self.isolation.salvage_disk(request).await
    }

    /// Refuses a saved disk that this host's backend cannot boot.
    pub(crate) fn check_disk_format(&self, saved: Option<&str>) -> Result<()> {
        let backend = self.isolation.info();
        if saved == backend.disk_format.as_deref() {
            return Ok(());
        }
        let [saved, own] = [saved, backend.disk_format.as_deref()].map(|it| it.unwrap_or("ext4"));
        let message = format!("its disk is in the format {saved}, and {backend} uses {own}");
        Err(Error::new(ErrorKind::Incompatible, message)
            .with_remedy("use the backend that saved it, or build the template again"))
    }

    /// Ends a VM and removes its files.
    pub(crate) async fn destroy(&self, machine: Option<&dyn Machine>, volume: &Volume) {
        if let Some(machine) = machine {
            machine.kill().await;
        }
        if let Err(error) = self.volumes.storage.remove(volume).await {
            tracing::warn!(%error, "the files of a VM stay until the next start");
        }
    }

    /// The processors of every VM that runs.
    pub(crate) fn all_processors(&self) -> Vec<Arc<Processors>> {
        let mut all = lock(&self.processors);
        all.retain(|it| it.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }
}
