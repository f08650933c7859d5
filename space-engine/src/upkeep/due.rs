//! What is due for a sandbox by the clock, with no I/O.

use std::time::Duration;

use space_api::types::Idle;
use space_core::{now, since};

use crate::{record::Desired, sandboxes::EntryState};

/// How often the sandboxes that are not dormant are looked at.
pub(super) const TICK: Duration = Duration::from_secs(1);
/// How often dormant sandboxes (no VM, and nothing due soon) are checked.
pub(super) const DORMANT_INTERVAL: Duration = Duration::from_secs(60);
/// How often the timeline of a sandbox that takes no checkpoints is thinned.
pub(super) const RETENTION_INTERVAL: Duration = Duration::from_secs(3600);
/// How long background work waits after it has failed, as on a full disk.
pub(super) const RETRY: Duration = Duration::from_secs(30);

/// How long a timeline that is paced waits after a checkpoint that has taken `cost`. Its checkpoints
/// then take a twentieth of the time, unless that would put them over ten minutes apart.
pub(super) fn rest_after(cost: Duration) -> Duration {
    (20 * cost).min(Duration::from_secs(600))
}

/// How long a timeline waits with the next checkpoint of a kind, after one that has paused its sandbox for
/// `pause`. Those with memory then get 0.8% of the sandbox's time, and those of the disk alone 0.2%.
pub(super) fn rest_after_pause(pause: Duration, memory: bool) -> Duration {
    pause * if memory { 125 } else { 500 }
}

/// What a sandbox with this policy should be after it has been `idle` so long.
fn state_after(policy: &Idle, idle: Duration) -> Desired {
    let stages = [
        (policy.remove_after, Desired::Removed),
        (policy.suspend_after, Desired::Suspended),
        (policy.pause_after, Desired::Paused),
    ];
    let reached = stages.into_iter().find(|(after, _)| after.is_some_and(|after| idle >= after));
    reached.map_or(Desired::Running, |(_, desired)| desired)
}

/// The state that its idle policy or suspend deadline calls for, if less active than the desired.
pub(super) fn idle_state(state: &EntryState) -> Option<Desired> {
    let record = &state.record;
    let idle = state_after(&record.options.idle, since(state.activity.used));
    let must_suspend = record.suspends.is_some_and(|time| time <= now());
    Some(if must_suspend { idle.max(Desired::Suspended) } else { idle })
        .filter(|it| *it > record.desired)
}

pub(super) fn has_expired(state: &EntryState) -> bool {
    state.record.expires.is_some_and(|expires| expires <= now())
}

/// Whether it is due to be removed.
pub(crate) fn is_removal_due(state: &EntryState) -> bool {
    has_expired(state) || idle_state(state) == Some(Desired::Removed)
}

/// Whether it has no VM, and nothing is due before the next round.
pub(super) fn is_dormant(state: &EntryState) -> bool {
    let record = &state.record;
    let ahead = 2 * DORMANT_INTERVAL;
    record.vm.is_none()
        && state.is_settled()
        && record.expires.is_none_or(|expires| expires > now() + ahead)
        && state_after(&record.options.idle, since(state.activity.used) + ahead) <= record.desired
}

pub(super) fn may_retry(state: &EntryState) -> bool {
    state.activity.failed.is_none_or(|failed| since(failed) >= RETRY)
}

/// Whether its guest is to be asked what it has been doing.
fn is_poll_due(state: &EntryState) -> bool {
    let record = &state.record;
    let timeline = record.timeline();
    let Idle { pause_after, suspend_after, remove_after, .. } = record.options.idle;
    let first_stage = [pause_after, suspend_after, remove_after].into_iter().flatten().min();
    let intervals = [
        timeline.every,
        timeline.disk_every,
        record.checkout.as_ref().map(|checkout| checkout.save_every / 2),
        first_stage.map(|after| after / 4),
    ];
    let waited = since(state.activity.polled) + TICK / 2;
    state.instance().is_some() && intervals.into_iter().flatten().any(|interval| waited >= interval)
}

pub(super) fn needs_work(state: &EntryState) -> bool {
    may_retry(state)
        && (!state.is_settled()
            || is_poll_due(state)
            || state.instance().is_some_and(|it| it.end_reason().is_none() && it.is_trim_due())
            || idle_state(state).is_some()
            || since(state.activity.thinned) >= RETENTION_INTERVAL)
}
