//! Finds the pages that a guest has changed, for a VMM that does not log them.
//!
//! Guest memory is a private mapping of a base, so the pages written since the start are those that
//! have become anonymous. A hash of each tells which have changed again since the last capture.

use std::{collections::HashMap, io, num::NonZero, thread};

use twox_hash::XxHash3_128;

use super::{Changes, GuestMemory, PAGE, PageNumber, Pages};

/// A thread is worth starting for these 4 MiB.
const PAGES_PER_THREAD: usize = 1024;
/// More threads than this wait for the same memory.
const MAX_THREADS: usize = 8;

/// The hashes of what is saved of the pages that a process has written.
#[derive(Debug, Default)]
pub(crate) struct Comparer(HashMap<PageNumber, u128>);

impl Comparer {
    /// Notes that `pages` are saved with this content.
    pub(crate) fn note(&mut self, pages: &[PageNumber], content: &[u8]) {
        self.0.extend(pages.iter().copied().zip(content.chunks(PAGE).map(XxHash3_128::oneshot)));
    }

    /// How many pages it knows.
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Forgets what is saved, so that the next capture takes each page that it is given.
    pub(crate) fn forget(&mut self) {
        self.0.clear();
    }

    /// Copies those of the sorted `pages` to `changes` that differ from what is saved. This blocks.
    ///
    /// The guest may run. A page that it writes meanwhile then differs at the next capture.
    pub(crate) fn capture(
        &mut self,
        memory: &GuestMemory,
        pages: &[PageNumber],
        changes: &Changes,
    ) -> io::Result<()> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        let mut shares = pages.chunks(pages.len().div_ceil(threads).max(PAGES_PER_THREAD));
        let capture = |share| self.capture_share(memory, share, changes);
        let outcomes = thread::scope(|scope| {
            let own = shares.next().unwrap_or_default();
            let others = Vec::from_iter(shares.map(|share| scope.spawn(move || capture(share))));
            let others = others.into_iter().map(|it| it.join().expect("comparing does not panic"));
            std::iter::once(capture(own)).chain(others).collect::<Vec<_>>()
        });
        outcomes.into_iter().try_for_each(|hashes| hashes.map(|hashes| self.0.extend(hashes)))
    }

    fn capture_share(
        &self,
        memory: &GuestMemory,
        pages: &[PageNumber],
        changes: &Changes,
    ) -> io::Result<Vec<(PageNumber, u128)>> {
        let mut hashes = Vec::new();
        memory.for_each_batch(pages, |pages, content| {
            let mut differing = Vec::new();
            for (at, (&page, content)) in pages.iter().zip(content.chunks(PAGE)).enumerate() {
                let hash = XxHash3_128::oneshot(content);
                if self.0.get(&page) != Some(&hash) {
                    hashes.push((page, hash));
                    differing.push((page, at));
                }
            }
            differing.chunk_by(|a, b| a.0 + 1 == b.0).try_for_each(|run| {
                let (first, at) = run[0];
                changes.write(first, &content[at * PAGE..][..run.len() * PAGE])
            })
        })?;
        Ok(hashes)
    }
}
