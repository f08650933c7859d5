//! Captures and saves the memory and the devices of one VM.
//!
//! A VMM keeps its own copy of each page that its guest has written, and if it logs no writes, all of
//! those are compared in every pause. So once they are many, they are saved while the guest runs, and a
//! new process that maps the saved file takes the VM over in the next pause.

use std::{
    fs::File,
    io::{self, Read, Seek},
    path::{Path, PathBuf},
    sync::Arc,
};

use space_core::{BeforeCapture, Context, Launch, Result, Storage, blocking, lock};

use super::{
    Driver, Running, STATE, Slot, Vmm,
    vmm::{Files, SavedState},
};
use crate::memory::{GuestMemory, Image, PAGE, PageNumber, Staging, peak_resident, prefetch};

const MAX_STATE: u64 = 64 << 20;
/// How many times as long a copy to the disk may take as one in RAM, before the VMM is taken to hang.
const SLOWNESS_OF_DISK: u32 = 10;
/// Fewer new pages than these 16 MiB are left to the pause.
const MIN_PAGES_AHEAD: usize = 4 << 10;
/// A process is replaced if that frees these 64 MiB. An emulated guest is slow for a moment afterwards,
/// as its code is translated again.
const MIN_PAGES_FREED: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Saver<D: Driver> {
    vmm: Vmm<D>,
    pub(super) directory: PathBuf,
    /// What a replacement is started with. `None` if that is not known, or if one has failed.
    launch: Option<Launch>,
    pub(super) image: Image,
    pub(super) staging: Staging,
    /// The host's, in bytes, as of the start of this checkpoint.
    free_memory: u64,
    state: Arc<File>,
    /// Whether the image and the changes may lack a write of the guest's.
    pub(super) needs_whole_capture: bool,
    /// A process that has the image as its memory, and waits for the next capture, however late that is.
    pub(super) replacement: Option<Running<D>>,
    /// The blocks that the guest had touched in the process which that replaces.
    touched: Option<Vec<u64>>,
}

impl<D: Driver> Saver<D> {
    pub(super) fn new(
        vmm: Vmm<D>,
        directory: PathBuf,
        launch: Option<Launch>,
        image: Image,
        staging: Staging,
        state: Arc<File>,
    ) -> Self {
        Self {
            vmm,
            directory,
            launch,
            image,
            staging,
            free_memory: u64::MAX,
            state,
            needs_whole_capture: false,
            replacement: None,
            touched: None,
        }
    }

    /// Saves what the running guest has written, if that is much, and starts a replacement.
    pub(super) async fn prepare(
        &mut self,
        running: &Running<D>,
        request: BeforeCapture<'_>,
    ) -> Result<()> {
        self.replacement = None;
        self.free_memory = request.free_memory.map_or(u64::MAX, |free| free.as_bytes());
        self.needs_whole_capture |= request.from_scratch;
        if D::LOGS_WRITES || !request.runs_on || self.needs_whole_capture {
            return Ok(());
        }
        let pid = running.process.confined.pid;
        let size = running.size;
        let image = self.image.clone();
        let has_reflinks = request.storage.info().reflinks;
        let look = move || {
            let written = GuestMemory::whole(pid, size)?.written_pages()?;
            io::Result::Ok((image.would_fold(&written, has_reflinks), written))
        };
        let (would_fold, written) = running.read_memory(look).await?;
        let count = written.len();
        // A process that stays has all its pages in `written` at each capture, saved or not.
        let is_new = count.saturating_sub(lock(&running.comparer).len()) >= MIN_PAGES_AHEAD;
        // Saving ahead stores twice each page that changes again before the pause.
        let is_leaving = self.is_worth_replacing(count.saturating_sub(self.image.logged()));
        if would_fold && (is_new || is_leaving) {
            self.compare(running, move |_| Ok(written)).await?;
            self.absorb(request.storage).await?;
        }
        // For a moment, both processes have the logged pages.
        let logged = self.image.logged();
        let fits = (logged * PAGE) as u64 <= self.free_memory / 2;
        if fits && self.is_worth_replacing(count.saturating_sub(logged)) {
            match self.start_replacement(running).await {
                Ok(replacement) => self.replacement = replacement,
                Err(error) => self.give_up_replacing(&error),
            }
        }
        Ok(())
    }

    fn is_worth_replacing(&self, freed: usize) -> bool {
        D::CAN_BE_REPLACED && self.launch.is_some() && freed >= MIN_PAGES_FREED
    }

    pub(super) fn give_up_replacing(&mut self, error: &space_core::Error) {
        tracing::warn!(%error, "a VMM keeps its copy of the memory that has been saved");
        self.launch = None;
    }

    async fn start_replacement(&mut self, running: &Running<D>) -> Result<Option<Running<D>>> {
        let Some((launch, base)) = self.launch.as_mut().zip(self.image.base.clone()) else {
            return Ok(None);
        };
        launch.restore = Some(self.directory.clone());
        let files = Files {
            base: Some(base.clone()),
            saved_state: SavedState::NextCapture,
            new_state: self.state.clone(),
            changes: self.staging.changes().clone(),
            has_second_sockets: !running.has_second_sockets,
        };
        let pid = running.process.confined.pid;
        let size = running.size;
        let read_ahead = move || {
            let blocks = prefetch::touched(pid, size);
            prefetch::start(&blocks, &base.file).map(|()| blocks)
        };
        self.touched = Some(blocking(read_ahead).await?);
        let replacement = self.vmm.spawn(launch, files).await?;
        let begin = replacement.begin_restore(&self.image);
        replacement.process.within(replacement.timeout(), begin).await?;
        Ok(Some(replacement))
    }

    /// Takes the devices and the changed pages of the paused VM.
    pub(super) async fn capture(&mut self, running: &Running<D>) -> Result<()> {
        // A capture that fails may have reset the VMM's log.
        let mut whole = std::mem::replace(&mut self.needs_whole_capture, true);
        if D::LOGS_WRITES {
            // The VMM does not tell how much it will write. A guest has seldom changed more than it ever had.
            let peak = peak_resident(running.process.confined.pid);
            let peak = peak.filter(|_| !whole && self.staging.changes().is_exact);
            self.make_room(peak.map_or(running.size, |peak| peak.min(running.size))).await?;
            whole |= !self.staging.changes().is_exact;
        }
        if whole {
            self.image = Image::new(running.size, None);
            lock(&running.comparer).forget();
        }
        let (slot, limit) = match self.staging.is_on_disk() {
            true => (Slot::ChangesOnDisk, running.timeout() * SLOWNESS_OF_DISK),
            false => (Slot::Changes, running.timeout()),
        };
        let capture = running.driver.capture(whole, slot);
        if let Err(error) = running.process.within(limit, capture).await {
            self.staging.discard().await;
            return Err(error);
        }
        if !D::LOGS_WRITES {
            let pages =
                move |it: &GuestMemory| if whole { Ok(it.all_pages()) } else { it.written_pages() };
            self.compare(running, pages).await?;
        }
        self.needs_whole_capture = false;
        Ok(())
    }

    async fn make_room(&mut self, bytes: u64) -> Result<()> {
        let made = self.staging.make_room(bytes, self.free_memory).await;
        made.map_err(|error| error.during("cannot save the VM's memory"))
    }

    async fn compare(
        &mut self,
        running: &Running<D>,
        pages: impl FnOnce(&GuestMemory) -> io::Result<Vec<PageNumber>> + Send + 'static,
    ) -> Result<()> {
        let pid = running.process.confined.pid;
        let size = running.size;
        let list = move || {
            let memory = GuestMemory::whole(pid, size)?;
            pages(&memory).map(|pages| (memory, pages))
        };
        let (memory, pages) = running.read_memory(list).await?;
        self.make_room((pages.len() * PAGE) as u64).await?;

        let comparer = running.comparer.clone();
        let changes = self.staging.changes().clone();
        let compare = move || lock(&comparer).capture(&memory, &pages, &changes);
        let compared = running.read_memory(compare).await;
        if compared.is_err() {
            // The hashes are no longer those of what is saved.
            self.needs_whole_capture = true;
            self.staging.discard().await;
        }
        compared
    }

    /// Gives `replacement` the capture that has just been taken, which leaves it a paused copy of the VM.
    pub(super) async fn load_capture(&self, replacement: &Running<D>) -> Result<()> {
        let comparer = replacement.comparer.clone();
        let changes = self.staging.changes().clone();
        let pid = replacement.process.confined.pid;
        let size = replacement.size;
        let write = move || {
            let mut comparer = lock(&comparer);
            GuestMemory::whole(pid, size)?
                .write_changes(&changes, |pages, it| comparer.note(pages, it))
        };
        let load = async {
            blocking(write).await?;
            let launch = self.launch.as_ref().expect("the replacement was started with it");
            replacement.driver.finish_restore(launch).await
        };
        replacement.process.within(replacement.timeout(), load).await
    }

    async fn absorb(&mut self, storage: &dyn Storage) -> Result<()> {
        let bases = &self.vmm.shared.restored.bases;
        let changes = self.staging.changes();
        let absorbed = self.image.absorb(changes, bases, &self.directory, storage).await;
        self.staging.end_save(absorbed.is_ok());
        if absorbed.is_err() {
            // A base that it has made would keep its room on the disk.
            self.image.keep_linkable(&self.directory);
        }
        // So would these pages, and the next save would not begin while the disk is full.
        if self.staging.is_on_disk() {
            self.needs_whole_capture = true;
            self.staging.discard().await;
        }
        absorbed.map_err(|error| error.during("cannot save the VM's memory"))
    }

    /// Writes the last capture into the directory of a checkpoint.
    pub(super) async fn save(
        &mut self,
        running: &Running<D>,
        checkpoint: &Path,
        storage: &dyn Storage,
    ) -> Result<()> {
        let mut state = self.state.try_clone()?;
        let touched = self.touched.take();
        let pid = running.process.confined.pid;
        let size = running.size;
        let directory = checkpoint.to_owned();
        let small_files = blocking(move || {
            state.rewind()?;
            let mut copy = File::create_new(directory.join(STATE))?;
            if io::copy(&mut state.take(MAX_STATE), &mut copy)? == MAX_STATE {
                return Err(io::Error::other("their state is over the limit of 64 MiB"));
            }
            prefetch::write(
                &directory,
                size,
                &touched.unwrap_or_else(|| prefetch::touched(pid, size)),
            )
        });
        let memory = async {
            self.absorb(storage).await?;
            let saved = self.image.save(checkpoint, storage).await;
            saved.map_err(|error| error.during("cannot save the VM's memory"))
        };
        let (memory, small_files) = tokio::join!(memory, small_files);
        memory.and(small_files.context(|| "cannot save the VM's devices"))
    }
}

impl<D: Driver> Running<D> {
    /// Runs `read`, which blocks. If it fails because the process has ended, the error says so.
    async fn read_memory<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let read = async { blocking(read).await.context(|| "cannot read the VM's memory") };
        self.process.within(self.timeout() * SLOWNESS_OF_DISK, read).await
    }
}
