//! Power cuts, in which any of the writes since the last flush may be lost.

use std::{
    fs::File,
    ops::Range,
    sync::{Arc, Mutex},
};

use proptest::{prelude::*, test_runner::RngSeed};
use space_core::Size;

use super::{
    Fixture, Tree, Unsynced,
    model::{Call, calls},
    populate,
};
use crate::{device::Device, ext4::BLOCK, metadata::Result};

enum Event {
    /// Of at most one block.
    Write(Vec<u8>, u64),
    Flush,
    /// A call has returned, and left these files.
    Call {
        files: Tree,
        has_committed: bool,
    },
}

struct Recorder(Unsynced, Arc<Mutex<Vec<Event>>>);

impl Device for Recorder {
    fn read(&self, buffer: &mut [u8], at: u64) -> Result<()> {
        self.0.read(buffer, at)
    }

    fn write(&self, data: &[u8], at: u64) {
        self.0.write(data, at);
        let pieces = data.chunks(BLOCK).zip((at..).step_by(BLOCK));
        self.1.lock().unwrap().extend(pieces.map(|(data, at)| Event::Write(data.into(), at)));
    }

    fn flush(&self) {
        self.1.lock().unwrap().push(Event::Flush);
    }

    fn discard(&self, range: Range<u64>) {
        self.write(&vec![0xdd; (range.end - range.start) as usize], range.start);
    }
}

/// Whether `found` is what a commit has left. A byte that was written again in place may be `later`'s.
fn matches(found: &Tree, committed: &Tree, later: &[&Tree]) -> bool {
    let was_written = |at: usize, byte: u8| {
        let mut files = later.iter().flat_map(|tree| tree.values());
        byte == 0 && later.len() > 1 || files.any(|(_, content)| content.get(at) == Some(&byte))
    };
    found.len() == committed.len()
        && found.iter().zip(committed).all(|((path, ours), (expected, theirs))| {
            let mut bytes = ours.1.iter().zip(&theirs.1).enumerate();
            (path, ours.0, ours.1.len()) == (expected, theirs.0, theirs.1.len())
                && bytes.all(|(at, (ours, theirs))| ours == theirs || was_written(at, *ours))
        })
}

fn record(fixture: &Fixture, calls: &[Call]) -> Vec<Event> {
    let events = Arc::new(Mutex::new(Vec::new()));
    // The second server takes over the log of the first, as after a restore.
    for calls in calls.chunks(calls.len().div_ceil(2)) {
        let mut overlay = fixture.open_on(Recorder(Unsynced(fixture.file()), events.clone()));
        let mut held = Vec::new();
        for call in [Call::Commit].iter().chain(calls).chain([&Call::Commit]) {
            let _ = call.on_overlay(&mut overlay, &mut held);
            let has_committed = matches!(call, Call::Commit);
            let files = overlay.tree();
            events.lock().unwrap().push(Event::Call { files, has_committed });
        }
    }
    std::mem::take(&mut events.lock().unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 8,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    })]
    #[test]
    fn a_power_cut_leaves_the_files_of_the_last_commit_or_of_the_one_under_way(
        calls in calls(),
        cuts in prop::collection::vec((any::<prop::sample::Index>(), any::<u64>()), 25),
    ) {
        let fixture = Fixture::new(populate, Size::mib(64));
        fixture.run("cp", &["--sparse=always", "disk", "blank"]);
        let events = record(&fixture, &calls);
        let is_commit = |event: &Event| matches!(event, Event::Call { has_committed: true, .. });
        let start = events.iter().position(is_commit).unwrap();
        // The worst moments are those just before a flush.
        let flushes = (start..events.len()).filter(|at| matches!(events[*at], Event::Flush));
        let flushes = Vec::from_iter(flushes);
        for (cut, luck) in cuts {
            let (before, after) = events.split_at(*cut.get(&flushes));
            fixture.run("cp", &["--sparse=always", "blank", "disk"]);
            let disk: Arc<File> = fixture.file();
            let flushed = before.iter().rposition(|it| matches!(it, Event::Flush)).unwrap();
            for (index, event) in before.iter().enumerate() {
                if let Event::Write(data, at) = event
                    && (index < flushed || luck >> (index % 64) & 1 == 1)
                {
                    disk.write(data, *at);
                }
            }
            fixture.recover_and_check();

            let last = before.iter().rposition(is_commit).unwrap();
            let next = before.len() + after.iter().position(is_commit).unwrap();
            let states = Vec::from_iter(events[last..=next].iter().filter_map(|event| match event {
                Event::Call { files, .. } => Some(files),
                _ => None,
            }));
            let found = fixture.open().tree();
            let is_next = matches(&found, states[states.len() - 1], &[]);
            assert!(is_next || matches(&found, states[0], &states), "cut at {}", before.len());
        }
    }
}
