//! Decides which calls on the backends fail.

use std::sync::Mutex;

use space_sandbox::{Error, ErrorKind, Result};
use tokio::sync::Notify;

/// A call that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Call {
    StartVm,
    CaptureMemory,
    SaveMemory,
    SaveDisk,
    CreateVolume,
    PublishVolume,
    RemoveVolume,
    WriteState,
    RemoveState,
}

#[derive(Clone, Copy, Debug, Default)]
enum Plan {
    #[default]
    None,
    FailEvery(Call),
    FailAfter(usize),
    CutPowerAfter(usize),
    PowerIsCut,
}

#[derive(Debug, Default)]
pub(crate) struct Faults {
    plan: Mutex<Plan>,
    injected: Mutex<Vec<Call>>,
    power_cut: Notify,
}

impl Faults {
    pub(crate) fn fail_every(&self, call: Call) {
        *self.plan.lock().unwrap() = Plan::FailEvery(call);
    }

    /// Lets `calls` calls of any kind pass, and fails the next one alone.
    pub(crate) fn fail_after(&self, calls: usize) {
        *self.plan.lock().unwrap() = Plan::FailAfter(calls);
    }

    /// Lets `calls` calls of any kind pass. No later one returns.
    pub(crate) fn cut_power_after(&self, calls: usize) {
        *self.plan.lock().unwrap() = Plan::CutPowerAfter(calls);
    }

    pub(crate) async fn until_power_is_cut(&self) {
        self.power_cut.notified().await;
    }

    /// Injects no more faults, and returns the calls that have had one.
    pub(crate) fn stop(&self) -> Vec<Call> {
        *self.plan.lock().unwrap() = Plan::None;
        std::mem::take(&mut self.injected.lock().unwrap())
    }

    /// A backend calls this before it does anything.
    pub(super) async fn check(&self, call: Call) -> Result<()> {
        let plan = *self.plan.lock().unwrap();
        let (next, is_hit) = match plan {
            Plan::None => (plan, false),
            Plan::FailEvery(failing) => (plan, failing == call),
            Plan::FailAfter(0) => (Plan::None, true),
            Plan::FailAfter(left) => (Plan::FailAfter(left - 1), false),
            Plan::CutPowerAfter(0) | Plan::PowerIsCut => (Plan::PowerIsCut, true),
            Plan::CutPowerAfter(left) => (Plan::CutPowerAfter(left - 1), false),
        };
        *self.plan.lock().unwrap() = next;
        if !is_hit {
            return Ok(());
        }
        self.injected.lock().unwrap().push(call);
        if matches!(next, Plan::PowerIsCut) {
            self.power_cut.notify_one();
            std::future::pending::<()>().await;
        }
        let kind = if call == Call::CaptureMemory { ErrorKind::VmFailed } else { ErrorKind::Io };
        Err(Error::new(kind, format!("an injected fault in {call:?}")))
    }
}
