//! Which automatic checkpoints of a sandbox are kept, with no I/O.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

const MINUTE: u64 = 60;
/// (age, period) in seconds: past that age, only the last checkpoint of each period is kept.
/// Periods are epoch-aligned and each divides the next, so no tier needs a checkpoint that an earlier one deleted.
const TIERS: [(u64, u64); 3] =
    [(15 * MINUTE, 5 * MINUTE), (120 * MINUTE, 30 * MINUTE), (1440 * MINUTE, 360 * MINUTE)];

/// A checkpoint's time, and whether it has memory.
pub(crate) type Point = (SystemTime, bool);

/// Says for each of `points`, the oldest first, whether it stays.
///
/// A checkpoint covers the time until the next of its kind (with memory, or disk-only). So one that
/// is older than `reach` is kept if it is still needed to rewind to the start of `reach`.
pub(crate) fn thin(points: &[Point], now: SystemTime, reach: Duration) -> Vec<bool> {
    let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let now = seconds(now);
    let mut next = [None; 2];
    let mut stays = vec![true; points.len()];
    for (&(time, memory), stays) in points.iter().zip(&mut stays).rev() {
        let time = seconds(time);
        let settled = time + TIERS[0].0;
        let superseded = !memory && settled <= now && next[1].is_some_and(|next| next <= settled);
        let replaced = next[usize::from(memory)].replace(time).is_some_and(|next: u64| {
            let is_thinned = |(age, period): &(u64, u64)| {
                time / period == next / period && (time / period + 1) * period + age <= now
            };
            next.saturating_add(reach.as_secs()) < now || TIERS.iter().any(is_thinned)
        });
        *stays = !superseded && !replaced;
    }
    stays
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const WEEK: u64 = 7 * 1440 * MINUTE;
    const START: u64 = 1_800_000_123;

    fn at(seconds: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn apply(points: &mut Vec<Point>, now: u64) {
        let mut stays = thin(points, at(now), Duration::from_secs(WEEK)).into_iter();
        points.retain(|_| stays.next().unwrap());
    }

    /// The spacing that the manual promises, in seconds.
    fn spacing(age: u64) -> u64 {
        match age / MINUTE {
            0..15 => 0,
            15..120 => 300,
            120..1440 => 1800,
            _ => 21_600,
        }
    }

    fn latest(points: &[Point], time: u64) -> Option<SystemTime> {
        points.iter().rfind(|(taken, memory)| *memory && *taken <= at(time)).map(|point| point.0)
    }

    /// The model keeps everything. A rewind to `time` may be worse than the model's by the spacing.
    fn check(kept: &[Point], all: &[Point], now: u64, time: u64) {
        let least = latest(all, time - spacing(now - time));
        assert!(latest(kept, time) >= least, "{} s ago", now - time);
    }

    #[test]
    fn a_week_of_minutes_leaves_a_bounded_set_with_the_documented_spacing() {
        let mut kept = Vec::new();
        let mut all = Vec::new();
        let mut most = 0;
        let end = START + WEEK + 2 * 1440 * MINUTE;
        for now in (START..=end).step_by(20) {
            let point = (at(now), (now - START).is_multiple_of(MINUTE));
            kept.push(point);
            all.extend(Some(point).filter(|point| point.1));
            apply(&mut kept, now);
            most = most.max(kept.len());
        }
        (end - WEEK..=end).step_by(97).for_each(|time| check(&kept, &all, end, time));
        assert!(kept[0].0 <= at(end - WEEK) && kept[1].0 >= at(end - WEEK));
        println!("at most {most} checkpoints, and {} at the end", kept.len());
        assert!(most <= 160, "{most}");
    }

    #[test]
    fn one_checkpoint_with_memory_does_not_wipe_a_timeline_of_disks() {
        let mut points = vec![
            (at(START), false),
            (at(START + WEEK / 2), false),
            (at(START + WEEK / 2 + 60), true),
        ];
        apply(&mut points, START + WEEK);
        assert_eq!(points, [(at(START), false), (at(START + WEEK / 2 + 60), true)]);
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

            #[test]
            fn any_history_can_be_rewound_as_documented(
                steps in prop::collection::vec((prop_oneof![1..90u64, 1..4000u64, 1..200_000u64], any::<bool>()), 1..150),
                ages in prop::collection::vec(prop_oneof![0..9000u64, 0..=WEEK], 40),
            ) {
    let mut kept = Vec::new();
    let mut all = Vec::new();
    let mut now = START;
                for (wait, memory) in steps {
                    now += wait;
                    kept.push((at(now), memory));
                    all.push((at(now), memory));
                    apply(&mut kept, now);
                }
                ages.iter().for_each(|age| check(&kept, &all, now, now - age));
                prop_assert_eq!(kept.last(), all.last());
                let once = kept.clone();
                apply(&mut kept, now);
                prop_assert_eq!(kept, once);
            }
        }
}
