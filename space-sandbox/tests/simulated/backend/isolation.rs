//! An [`Isolation`] whose VMs are tasks. It has a disk format of its own, so no image is made.

use std::{
    path::PathBuf,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use futures::channel::mpsc::{self, UnboundedSender};
use space_sandbox::{
    Error, ErrorKind, IsolationInfo, IsolationLevel, Result, Size,
    backend::{
        Adopt, Disk, Isolation, Launch, Machine, MachineUsage, Room, Salvage, Save, Transport,
    },
};
use tokio::{io::DuplexStream, sync::watch};

use super::{
    Call, Faults,
    guest::{DISK, Guest, MEMORY, Memory, store},
};

const HOST_MEMORY: Size = Size::gib(16);
const VM_MEMORY: Size = Size::mib(64);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Running,
    Paused,
    Hung,
    Dead,
}

#[derive(Debug)]
struct Vm {
    dir: PathBuf,
    guest: Arc<Guest>,
    status: watch::Sender<Status>,
    transports: UnboundedSender<DuplexStream>,
    is_released: AtomicBool,
    /// The bytes of the host's memory that it takes.
    memory: AtomicU64,
}

impl Vm {
    /// A VM that hangs can only die, and one that is dead stays so.
    fn set(&self, status: Status) {
        let current = *self.status.borrow();
        if matches!(current, Status::Running | Status::Paused) || status == Status::Dead {
            self.status.send_replace(status);
        }
    }
}

#[derive(Debug)]
pub(crate) struct SimulatedIsolation {
    info: IsolationInfo,
    faults: Arc<Faults>,
    vms: Mutex<Vec<Arc<Vm>>>,
    /// The bytes of memory that would be free with no VM.
    memory: AtomicU64,
}

impl SimulatedIsolation {
    pub(crate) fn new(faults: Arc<Faults>, disk_format: &str) -> Self {
        let mut info = IsolationInfo::new("simulated", "1", IsolationLevel::Emulated);
        info.memory_checkpoints = true;
        info.disk_format = Some(disk_format.into());
        Self { info, faults, vms: Mutex::default(), memory: HOST_MEMORY.as_bytes().into() }
    }

    fn memory_of_vms(&self) -> u64 {
        let vms = self.vms.lock().unwrap();
        let alive = vms.iter().filter(|vm| *vm.status.borrow() != Status::Dead);
        alive.map(|vm| vm.memory.load(Relaxed)).sum()
    }

    /// Has other programs take all but `free` of what the VMs leave.
    pub(crate) fn set_free_memory(&self, free: Size) {
        self.memory.store(self.memory_of_vms() + free.as_bytes(), Relaxed);
    }

    pub(crate) fn grow_newest(&self, by: Size) {
        self.vms.lock().unwrap().last().unwrap().memory.fetch_add(by.as_bytes(), Relaxed);
    }

    /// How many VMs it has ever started.
    pub(crate) fn started(&self) -> usize {
        self.vms.lock().unwrap().len()
    }

    pub(crate) fn alive(&self) -> usize {
        self.vms.lock().unwrap().iter().filter(|vm| *vm.status.borrow() != Status::Dead).count()
    }

    pub(crate) fn kill_all(&self) {
        self.vms.lock().unwrap().iter().for_each(|vm| vm.set(Status::Dead));
    }

    /// Makes each sync of the newest VM fail.
    pub(crate) fn lose_newest_disk(&self) {
        self.vms.lock().unwrap().last().unwrap().guest.has_lost_disk.store(true, Relaxed);
    }

    pub(crate) fn hang_all(&self) {
        self.vms.lock().unwrap().iter().for_each(|vm| vm.set(Status::Hung));
    }

    fn handle(&self, vm: Arc<Vm>) -> Box<dyn Machine> {
        Box::new(SimulatedMachine { vm, faults: self.faults.clone(), captured: Mutex::default() })
    }
}

/// Polls `guest` only while its VM runs.
async fn schedule(guest: impl Future<Output = ()>, mut status: watch::Receiver<Status>) {
    let mut guest = pin!(guest);
    loop {
        let current = *status.borrow_and_update();
        if current == Status::Dead {
            return;
        }
        tokio::select! {
            biased;
            changed = status.changed() => if changed.is_err() { return },
            () = &mut guest, if current == Status::Running => return,
        }
    }
}

#[async_trait]
impl Isolation for SimulatedIsolation {
    fn info(&self) -> &IsolationInfo {
        &self.info
    }

    fn memory_room(&self) -> Option<Room> {
        let free = self.memory.load(Relaxed).saturating_sub(self.memory_of_vms());
        Some(Room::new(Size::bytes(free), HOST_MEMORY))
    }

    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        self.faults.check(Call::StartVm).await?;
        let guest = Arc::new(Guest::launch(&launch, self.faults.clone())?);
        let (transports, connections) = mpsc::unbounded();
        let (status, status_changes) = watch::channel(Status::Running);
        let running = guest.clone();
        tokio::spawn(schedule(async move { running.run(connections).await }, status_changes));
        let vm = Arc::new(Vm {
            dir: launch.dir,
            guest,
            status,
            transports,
            is_released: false.into(),
            memory: VM_MEMORY.as_bytes().into(),
        });
        self.vms.lock().unwrap().push(vm.clone());
        Ok(self.handle(vm))
    }

    async fn adopt(&self, request: Adopt) -> Result<Option<Box<dyn Machine>>> {
        let vms = self.vms.lock().unwrap();
        let found =
            vms.iter().find(|vm| vm.dir == request.dir && *vm.status.borrow() != Status::Dead);
        Ok(found.map(|vm| self.handle(vm.clone())))
    }

    async fn salvage_disk(&self, request: Salvage<'_>) -> Result<bool> {
        let disk = request.dir.join(DISK);
        if !disk.exists() {
            return Ok(false);
        }
        self.faults.check(Call::SaveDisk).await?;
        Ok(std::fs::copy(disk, request.to).map(|_| true)?)
    }
}

#[derive(Debug)]
struct SimulatedMachine {
    vm: Arc<Vm>,
    faults: Arc<Faults>,
    captured: Mutex<Option<Memory>>,
}

#[async_trait]
impl Machine for SimulatedMachine {
    async fn connect(&self) -> Result<Box<dyn Transport>> {
        let (host, guest) = tokio::io::duplex(1 << 20);
        match self.vm.transports.unbounded_send(guest) {
            Ok(()) => Ok(Box::new(host)),
            Err(_) => Err(self.exited().await),
        }
    }

    async fn pause(&self) -> Result<()> {
        self.vm.set(Status::Paused);
        Ok(())
    }

    async fn resume(&self) -> Result<()> {
        self.vm.set(Status::Running);
        Ok(())
    }

    async fn capture(&self) -> Result<()> {
        assert_ne!(*self.vm.status.borrow(), Status::Running, "only a paused VM is captured");
        self.faults.check(Call::CaptureMemory).await?;
        *self.captured.lock().unwrap() = Some(self.vm.guest.memory.lock().unwrap().clone());
        Ok(())
    }

    async fn save(&self, request: Save<'_>) -> Result<()> {
        self.faults.check(Call::SaveMemory).await?;
        let memory = self.captured.lock().unwrap().take().expect("a capture comes before a save");
        Ok(store(&request.dir.join(MEMORY), &memory)?)
    }

    fn disk(&self) -> Option<Arc<dyn Disk>> {
        Some(self.vm.guest.clone())
    }

    async fn usage(&self) -> Result<Option<MachineUsage>> {
        Ok(Some(MachineUsage::new(Default::default(), Size::bytes(self.vm.memory.load(Relaxed)))))
    }

    fn release(&self) -> Result<()> {
        self.vm.is_released.store(true, Relaxed);
        Ok(())
    }

    async fn exited(&self) -> Error {
        let _ = self.vm.status.subscribe().wait_for(|it| *it == Status::Dead).await;
        Error::new(ErrorKind::VmFailed, "the simulated VM was killed")
    }

    async fn kill(&self) {
        self.vm.set(Status::Dead);
    }
}

impl Drop for SimulatedMachine {
    fn drop(&mut self) {
        if !self.vm.is_released.load(Relaxed) {
            self.vm.set(Status::Dead);
        }
    }
}
