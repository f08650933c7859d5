//! A guest's memory as of its last save: a base, and a log of the pages that differ.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use space_core::{Result, Storage, blocking, lock};
use tokio::sync::OnceCell;

use super::{
    Base, Bases, Changes, PAGE, PageNumber, Pages,
    base::Id,
    fold::{self, Plan},
    log::Log,
    read_places,
};

#[derive(Clone, Debug)]
pub(crate) struct Image {
    size: u64,
    /// `None` stands for zeros.
    pub(crate) base: Option<Arc<Base>>,
    log: Log,
}

/// The newest content of the pages that are in a log or among the changes.
struct Newest {
    log: Log,
    changes: Changes,
    /// In order.
    changed: Vec<PageNumber>,
}

impl Pages for Newest {
    fn read(&self, pages: &[PageNumber], mut buffer: &mut [u8]) -> io::Result<()> {
        let is_changed = |page: &PageNumber| self.changed.binary_search(page).is_ok();
        for pages in pages.chunk_by(|a, b| is_changed(a) == is_changed(b)) {
            let (content, rest) = buffer.split_at_mut(pages.len() * PAGE);
            match is_changed(&pages[0]) {
                true => self.changes.read(pages, content),
                false => self.log.read(pages, content),
            }?;
            buffer = rest;
        }
        Ok(())
    }
}

impl Image {
    /// The `size` bytes of `base`, or zeros.
    pub(crate) fn new(size: u64, base: Option<Arc<Base>>) -> Self {
        Self { size, base, log: Log::default() }
    }

    /// Names its base in a VM's directory, in place of any other.
    pub(crate) fn keep_linkable(&self, directory: &Path) {
        self.base.iter().for_each(|base| base.keep_linkable(directory));
    }

    /// How many pages a restore has to write.
    pub(crate) fn logged(&self) -> usize {
        self.log.len()
    }

    /// Hands each page of the log to `take`, with its content. This blocks.
    pub(super) fn for_each_logged(
        &self,
        take: impl FnMut(&[PageNumber], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.log.for_each_batch(&self.log.pages_as_stored(), take)
    }

    fn plan(&self, changed: &[PageNumber], has_reflinks: bool) -> Plan {
        let all = BTreeSet::from_iter(self.log.pages().chain(changed.iter().copied()));
        let all = Vec::from_iter(all);
        match &self.base {
            Some(base) => fold::plan(&all, base.data, has_reflinks),
            None => Plan { folded: all, logged: Vec::new() },
        }
    }

    /// Whether these changed pages would make a new base.
    pub(crate) fn would_fold(&self, changed: &[PageNumber], has_reflinks: bool) -> bool {
        !self.plan(changed, has_reflinks).folded.is_empty()
    }

    /// The pages of `changes`, without the zeros that the base has too. A guest that frees memory
    /// leaves many of those. This blocks.
    fn list(&self, changes: &Changes) -> io::Result<Vec<PageNumber>> {
        let Some(base) = &self.base else { return changes.list() };
        let mut changed = Vec::new();
        let mut old = [0; PAGE];
        changes.for_each_batch(&changes.list()?, |pages, content| {
            for (&page, content) in pages.iter().zip(content.chunks(PAGE)) {
                let is_unchanged = fold::is_zero(content)
                    && !self.log.has(page)
                    && read_places(&base.file, &[page], &mut old).map(|()| fold::is_zero(&old))?;
                changed.extend((!is_unchanged).then_some(page));
            }
            Ok(())
        })?;
        Ok(changed)
    }

    /// Takes `changes` in, and empties them. Its files are those of the VM in `directory`. If this
    /// fails, both are as they were, so a failed save costs nothing but itself.
    pub(crate) async fn absorb(
        &mut self,
        changes: &Changes,
        bases: &Bases,
        directory: &Path,
        storage: &dyn Storage,
    ) -> Result<()> {
        let image = self.clone();
        let pending = changes.clone();
        let has_reflinks = storage.info().reflinks;
        let (plan, changed) =
            blocking(move || image.list(&pending).map(|it| (image.plan(&it, has_reflinks), it)))
                .await?;
        let newest = Arc::new(Newest { log: self.log.clone(), changes: changes.clone(), changed });

        let Plan { folded, logged } = plan;
        let is_folding = self.base.is_none() || !folded.is_empty();
        let base = match is_folding {
            true => Some(self.fold(folded, newest.clone(), bases, directory, storage).await?),
            false => self.base.clone(),
        };
        let log = if is_folding
            || self.log.would_overflow(newest.changed.len(), logged.len(), self.size)
        {
            let directory = directory.to_owned();
            blocking(move || Log::create(&directory)?.append(&logged, &*newest)).await?
        } else {
            let log = self.log.to_own(directory, storage).await?;
            blocking(move || log.append(&newest.changed, &*newest)).await?
        };
        *self = Self { size: self.size, base, log };
        let changes = changes.clone();
        Ok(blocking(move || changes.clear()).await?)
    }

    /// Makes a new base, which has `pages` from `source`.
    async fn fold(
        &self,
        pages: Vec<PageNumber>,
        source: Arc<impl Pages + Send + Sync + 'static>,
        bases: &Bases,
        directory: &Path,
        storage: &dyn Storage,
    ) -> Result<Arc<Base>> {
        let old = self.base.clone();
        let write =
            move |new: &_| fold::write(new, old.as_ref().map(|it| &it.file), &pages, &*source);
        bases.create(storage, directory, self.base.as_deref(), self.size, write).await
    }

    /// Writes the files of a checkpoint, which need no other. It must have absorbed a capture.
    pub(crate) async fn save(&self, checkpoint: &Path, storage: &dyn Storage) -> Result<()> {
        let base = self.base.as_ref().expect("absorbing leaves a base");
        let (base, log) =
            tokio::join!(base.save(checkpoint, storage), self.log.save(checkpoint, storage));
        base.and(log)
    }
}

/// Opens the memory of checkpoints.
///
/// Each VM has its own copy of the pages in its checkpoint's log. So once the VMs of one checkpoint
/// have more of those than a base is large, the next ones share a base that has the log folded in.
#[derive(Debug, Default)]
pub(crate) struct Restored {
    pub(crate) bases: Bases,
    /// By the directory of a checkpoint and its base, as a template may be booted again under the same path.
    siblings: Mutex<HashMap<(PathBuf, Id), Weak<Siblings>>>,
}

/// Held by each VM that was restored from one checkpoint.
#[derive(Debug, Default)]
pub(crate) struct Siblings(OnceCell<Arc<Base>>);

impl Restored {
    /// The memory of `checkpoint`, for the VM in `directory`. Without `storage` its log is never folded,
    /// and unless the VMM `takes_pages` it always is.
    pub(crate) async fn open(
        self: &Arc<Self>,
        checkpoint: &Path,
        size: u64,
        directory: &Path,
        storage: Option<&dyn Storage>,
        takes_pages: bool,
    ) -> Result<(Image, Arc<Siblings>)> {
        let this = self.clone();
        let path = checkpoint.to_owned();
        let open = move || {
            // All files must be of one directory, even if another takes its path meanwhile.
            let opened = std::fs::File::open(&path)?;
            let files = super::path_of(&opened);
            Ok::<_, space_core::Error>((
                this.bases.open(&files, &path, size)?,
                Log::open(&files, size)?,
            ))
        };
        let (base, log) = blocking(open).await?;
        let siblings = self.siblings_of((checkpoint.into(), base.identity.id));
        let copies = Arc::strong_count(&siblings) - 1;
        let is_due =
            !takes_pages || siblings.0.initialized() || copies * log.len() > base.data as usize;
        let mut image = Image { size, base: Some(base), log };
        if let Some(storage) = storage.filter(|_| is_due && image.logged() > 0) {
            let pages = image.log.pages().collect();
            let fold = image.fold(pages, image.log.clone().into(), &self.bases, directory, storage);
            match siblings.0.get_or_try_init(|| fold).await {
                Ok(base) => image = Image::new(size, Some(base.clone())),
                Err(error) if takes_pages => {
                    tracing::warn!(%error, "a VM shares less of its memory")
                }
                Err(error) => return Err(error),
            }
        }
        image.keep_linkable(directory);
        Ok((image, siblings))
    }

    /// Writes the memory of `checkpoint` into `to` as a base alone, if it has a log. Says whether it has.
    pub(crate) async fn flatten(
        self: &Arc<Self>,
        checkpoint: &Path,
        to: &Path,
        storage: &dyn Storage,
    ) -> Result<bool> {
        if !Log::is_in(checkpoint)? {
            return Ok(false);
        }
        let size = checkpoint.join(super::base::MEMORY).metadata()?.len();
        let (image, _) = self.open(checkpoint, size, to, Some(storage), false).await?;
        image.save(to, storage).await?;
        super::remove_if_present(&to.join(super::base::LINK))?;
        Ok(true)
    }

    fn siblings_of(&self, key: (PathBuf, Id)) -> Arc<Siblings> {
        let mut all = lock(&self.siblings);
        all.retain(|_, it| it.strong_count() > 0);
        let siblings = all.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(key, Arc::downgrade(&siblings));
        siblings
    }
}
