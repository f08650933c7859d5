//! The numbers by which gVisor refers to files.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rustix::io::Errno;

use crate::{
    metadata::Result,
    overlay::{Entry, NodeId},
};

/// More than the descriptors and the mappings of a sandbox come to.
const MAX_HANDLES: usize = 2_000_000;

/// The size that gVisor takes a file to have. It keeps one for each name of the file, for as long as that is in
/// use, so the handles that were got by one name share it.
#[derive(Clone, Default)]
pub(super) struct KnownSize(Arc<AtomicU64>);

impl KnownSize {
    pub(super) fn set(&self, size: u64) {
        self.0.store(size, Relaxed);
    }

    pub(super) fn grow_to(&self, size: u64) {
        self.0.fetch_max(size, Relaxed);
    }

    /// Fails if the size has become `actual` under another name, and a read or a write that ends at `end` gets to
    /// where that matters. The read would stop at the wrong place, and an append would land there.
    pub(super) fn check(&self, actual: u64, end: u64) -> Result<()> {
        let known = self.0.load(Relaxed);
        if known != actual && end > known.min(actual) { Err(Errno::STALE) } else { Ok(()) }
    }
}

pub(super) struct Handle {
    pub(super) node: NodeId,
    pub(super) known_size: KnownSize,
    /// For an open directory, the entries that are still to be read.
    pub(super) unread: VecDeque<Entry>,
}

#[derive(Default)]
pub(super) struct Handles {
    all: HashMap<u64, Handle>,
    last: u64,
}

impl Handles {
    pub(super) fn add(&mut self, node: NodeId, known_size: KnownSize) -> Result<u64> {
        if self.all.len() >= MAX_HANDLES {
            return Err(Errno::NFILE);
        }
        self.last += 1;
        self.all.insert(self.last, Handle { node, known_size, unread: VecDeque::new() });
        Ok(self.last)
    }

    pub(super) fn get(&mut self, number: u64) -> Result<&mut Handle> {
        self.all.get_mut(&number).ok_or(Errno::BADF)
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<NodeId> {
        self.all.remove(&number).map(|handle| handle.node)
    }
}
