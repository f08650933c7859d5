//! Where each page of a save is, among the segments.

use std::{collections::BTreeMap, fs, path::Path};

use space_core::{Error, ErrorKind, Result};

pub(super) const FILE: &str = "pages.runs";
const HEADER: &[u8] = b"space-runs 1\n";

/// A page of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) segment: u32,
    pub(super) page: u32,
}

/// Pages that follow each other, both in the save and in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) first: Place,
    pub(super) pages: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Index {
    pub(super) runs: Vec<Run>,
}

pub(super) fn segment_name(segment: u32) -> String {
    format!("segment.{segment}")
}

impl Index {
    /// Adds the next page of the save.
    pub(super) fn push(&mut self, place: Place) {
        match self.runs.last_mut() {
            Some(run) if place == (Place { page: run.first.page + run.pages, ..run.first }) => {
                run.pages += 1
            }
            _ => self.runs.push(Run { first: place, pages: 1 }),
        }
    }

    pub(super) fn pages(&self) -> u64 {
        self.runs.iter().map(|run| u64::from(run.pages)).sum()
    }

    /// How many pages it has in each segment that it uses.
    pub(super) fn segments(&self) -> BTreeMap<u32, u64> {
        let mut segments = BTreeMap::new();
        for run in &self.runs {
            *segments.entry(run.first.segment).or_default() += u64::from(run.pages);
        }
        segments
    }

    pub(super) fn write(&self, directory: &Path) -> Result<()> {
        let numbers =
            self.runs.iter().flat_map(|run| [run.first.segment, run.first.page, run.pages]);
        let bytes = HEADER.iter().copied().chain(numbers.flat_map(u32::to_le_bytes));
        Ok(fs::write(directory.join(FILE), Vec::from_iter(bytes))?)
    }

    /// Refuses one with more than `most` pages.
    pub(super) fn read(directory: &Path, most: u64) -> Result<Self> {
        let bytes = fs::read(directory.join(FILE))?;
        let Some(body) = bytes.strip_prefix(HEADER) else {
            let message = format!("{FILE} has a format that this release does not read");
            return Err(Error::new(ErrorKind::Incompatible, message));
        };
        let numbers = Vec::from_iter(body.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        let runs = numbers.as_chunks().0.iter();
        let runs =
            runs.map(|&[segment, page, pages]| Run { first: Place { segment, page }, pages });
        let index = Self { runs: runs.collect() };
        let is_sound = |run: &Run| run.first.page.checked_add(run.pages).is_some();
        if body.len() % 12 != 0 || index.pages() > most || !index.runs.iter().all(is_sound) {
            return Err(Error::new(ErrorKind::Corrupt, format!("{FILE} is damaged")));
        }
        Ok(index)
    }
}
