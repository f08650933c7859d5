//! Decides which changed pages go into a new base, and writes them there.
//!
//! A base is rewritten in whole regions, so that it stays quick to clone and to read. That is worth
//! it only where much of a region has changed. Scattered pages stay in the log.

use std::{cmp::Reverse, fs::File, io, ops::Range, os::unix::fs::FileExt};

use rustix::fs::FallocateFlags;

use super::{PAGE, PageNumber, Pages, offset_of};

/// The pages of a region. A guest's memory is whole mebibytes, and so whole regions.
const REGION: PageNumber = 64;
/// Fewer pages than these 16 MiB are quicker to write into each VM than a new base is to read.
const MIN_PAGES: usize = 4096;
/// A new base is in the page cache beside the old one. So it must also save this part of that.
const MIN_PART_OF_BASE: usize = 8;
/// Without reflinks, it is a whole copy on the disk too.
const MIN_PART_OF_COPIED_BASE: usize = 2;

/// The changed pages, each list in order.
#[derive(Debug, PartialEq)]
pub(super) struct Plan {
    /// Those that go into a new base.
    pub(super) folded: Vec<PageNumber>,
    /// Those that stay in the log.
    pub(super) logged: Vec<PageNumber>,
}

fn by_region(pages: &[PageNumber]) -> impl Iterator<Item = &[PageNumber]> {
    pages.chunk_by(|a, b| a / REGION == b / REGION)
}

/// Takes the sorted pages that differ from a base with `data` pages. Folds the fullest regions, as many
/// as are half changed on average, if they have enough of those pages.
pub(super) fn plan(pages: &[PageNumber], data: PageNumber, has_reflinks: bool) -> Plan {
    let mut regions = Vec::from_iter(by_region(pages));
    regions.sort_by_key(|region| Reverse(region.len()));
    let mut folded = 0;
    let mut count = 0;
    for region in &regions {
        if 2 * (folded + region.len()) < (count + 1) * REGION as usize {
            break;
        }
        folded += region.len();
        count += 1;
    }
    let part = if has_reflinks { MIN_PART_OF_BASE } else { MIN_PART_OF_COPIED_BASE };
    let is_worth_it = folded >= MIN_PAGES.max(data as usize / part);
    let (folded, logged) = regions.split_at_mut(if is_worth_it { count } else { 0 });
    folded.sort();
    logged.sort();
    Plan { folded: folded.concat(), logged: logged.concat() }
}

/// Rewrites each region of `new` that has one of the sorted `pages`. The rest of such a region is from
/// `old`, of which `new` is a clone. Regions of zeros become holes. This blocks.
pub(super) fn write(
    new: &File,
    old: Option<&File>,
    pages: &[PageNumber],
    source: &impl Pages,
) -> io::Result<()> {
    let mut region = vec![0; REGION as usize * PAGE];
    let mut holes: Vec<Range<u64>> = Vec::new();
    for pages in by_region(pages) {
        let first = pages[0] / REGION * REGION;
        let start = offset_of(first);
        match old {
            _ if pages.len() == REGION as usize => {}
            Some(old) => old.read_exact_at(&mut region, start)?,
            None => region.fill(0),
        }
        for run in super::runs(pages) {
            let at = (run[0] - first) as usize * PAGE;
            source.read(run, &mut region[at..at + run.len() * PAGE])?;
        }
        let end = start + region.len() as u64;
        match holes.last_mut() {
            _ if !region.chunks(PAGE).all(is_zero) => new.write_all_at(&region, start)?,
            Some(hole) if hole.end == start => hole.end = end,
            _ => holes.push(start..end),
        }
    }
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    for hole in holes.into_iter().filter(|_| old.is_some()) {
        rustix::fs::fallocate(new, punch, hole.start, hole.end - hole.start)?;
    }
    Ok(())
}

pub(super) fn is_zero(page: &[u8]) -> bool {
    page == [0; PAGE]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::pages_in;

    fn mib(count: u64) -> PageNumber {
        pages_in(count << 20)
    }

    #[test]
    fn a_large_write_is_folded_with_the_scattered_pages_beside_it() {
        let pages = Vec::from_iter((0..mib(64)).chain((mib(100)..mib(110)).step_by(100)));
        assert_eq!(
            plan(&pages, mib(400), true),
            Plan { folded: pages.clone(), logged: Vec::new() }
        );
        // Beside a base of a gibibyte, it is not large.
        assert_eq!(plan(&pages, mib(1024), true).logged, pages);
        // Nor is it worth a whole copy of a base that is over twice as large.
        assert_eq!(plan(&pages, mib(400), false).logged, pages);
        assert_eq!(plan(&pages, mib(100), false).folded, pages);
    }

    #[test]
    fn a_fold_writes_at_most_twice_the_pages_that_it_takes_from_the_log() {
        let scattered = Vec::from_iter((mib(16)..mib(1024)).step_by(8));
        assert_eq!(plan(&scattered, 0, true).folded, [0; 0]);

        let pages = Vec::from_iter((0..mib(16)).chain(scattered));
        let Plan { folded, logged } = plan(&pages, 0, true);
        let written = by_region(&folded).count() * REGION as usize;
        assert!((folded.len() * 19 / 10..=folded.len() * 2).contains(&written), "{written}");
        assert_eq!([folded, logged].concat(), pages);
    }
}
