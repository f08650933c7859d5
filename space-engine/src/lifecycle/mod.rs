//! Brings each sandbox to its desired state.
//!
//! ```text
//!                pause                 suspend                stop
//!    Running <----------> Paused -----------> Suspended ------------> Stopped
//!     |   ^      resume                           |                      |
//!     |   +---------- restore its memory ---------+                      |
//!     |   +---------- boot its disk -------------------------------------+
//!     |   |
//!     v   | its disk is salvaged, and it starts again
//!     Lost (its VM died)                           Any state --- remove ---> Gone
//! ```
//!
//! An operation stores the state that it wants, and then [settles](Lifecycle::settle) the sandbox. So
//! if the runtime dies at any point, the next one finishes the work. A method that takes an
//! [`OperationLock`] must not overlap another on the same sandbox.

mod reconcile;
mod recovery;
mod relocation;
mod removal;
mod start;

use std::sync::Arc;

use space_api::{Caller, guest::Guest, replies::Awake, requests::Update, types::Usage};
use space_core::{Error, ErrorKind, Name, Result};

#[cfg(doc)]
use crate::sandboxes::OperationLock;
use crate::{
    capacity::Capacity,
    checkpoints::Checkpoints,
    network::Gates,
    record::{Deadlines, Desired, Record},
    sandboxes::{SandboxEntry, Sandboxes, plan::Observed},
    saving::Saver,
    tasks::Tasks,
    vm::{Instance, Vms, saved_usage},
    workspaces::Checkouts,
};

/// Starts, pauses, suspends, recovers and removes sandboxes.
#[derive(Debug)]
pub struct Lifecycle {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) vms: Arc<Vms>,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) saver: Arc<Saver>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) checkouts: Arc<Checkouts>,
    pub(crate) gates: Arc<Gates>,
    pub(crate) tasks: Arc<Tasks>,
}

/// A sandbox that runs.
pub(crate) struct RunningSandbox {
    pub(crate) entry: Arc<SandboxEntry>,
    pub(crate) instance: Arc<Instance>,
    /// A connection to the guest, which a hand-off or a revocation ends.
    pub(crate) guest: Guest,
    /// The channel's ownership epoch when `guest` was made. Each hand-off or revocation raises it.
    term: u64,
}

impl RunningSandbox {
    pub(crate) fn awake(&self) -> Awake {
        let vm = format!("{}.{}", self.instance.volume.key(), self.term);
        Awake { vm, settings: self.guest.settings.clone() }
    }
}

impl Lifecycle {
    /// Resumes, pauses, suspends or stops a sandbox.
    pub(crate) async fn set_state(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &Name,
        desired: Desired,
    ) -> Result<()> {
        let entry = self.sandboxes.find(caller, sandbox)?;
        let lock = self.sandboxes.begin_for(caller, &entry).await?;
        lock.run(async {
            // An ephemeral sandbox does not recover by itself, and its owner has now asked for that.
            if desired == Desired::Running && entry.state().has_lost_vm() {
                self.salvage(&lock).await?;
            }
            let is_saved = {
                let state = entry.state();
                matches!(state.observed(), Observed::Saved { .. })
                    && !state.record.desired.needs_vm()
            };
            // What is suspended or stopped does not run, so it is not started only to be paused.
            if desired == Desired::Paused && is_saved {
                return Ok(());
            }
            self.drive(&lock, desired).await?;
            let reason = entry.state().pause_reason().filter(|_| desired == Desired::Running);
            reason.map_or(Ok(()), Err)
        })
        .await
    }

    /// The sandbox, if it runs and can take a call at once.
    fn if_running(&self, caller: &Caller, entry: &Arc<SandboxEntry>) -> Option<RunningSandbox> {
        let mut state = entry.state();
        state.touch();
        let is_ready = state.record.desired == Desired::Running
            && state.observed() == Observed::Running
            && !state.going_idle
            && self.gates.access.check_holder(caller, &state.record).is_ok();
        let instance = state.instance().filter(|_| is_ready)?.clone();
        let guest = Guest {
            channel: instance.guest.channel.lend(),
            settings: instance.settings(&state.record.spec.settings),
            ..instance.guest.clone()
        };
        Some(RunningSandbox { entry: entry.clone(), instance, term: guest.channel.term(), guest })
    }

    /// Resumes, restores or boots a sandbox, unless it runs.
    pub(crate) async fn wake(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &Name,
    ) -> Result<RunningSandbox> {
        self.tasks.check_open()?;
        let entry = self.sandboxes.find(caller, sandbox)?;
        entry.state().pause_reason().map_or(Ok(()), |reason| Err(reason.during(sandbox)))?;
        if let Some(running) = self.if_running(caller, &entry) {
            return Ok(running);
        }
        let lifecycle = self.clone();
        let caller = caller.clone();
        let wake = async move {
            let lock = lifecycle.sandboxes.begin_for(&caller, &entry).await?;
            lock.run(async {
                lifecycle.drive(&lock, Desired::Running).await?;
                lifecycle.if_running(&caller, &entry).ok_or_else(|| {
                    Error::new(ErrorKind::VmFailed, format!("the VM of {} keeps dying", entry.id))
                })
            })
            .await
        };
        self.tasks.finish(wake).await
    }

    pub(crate) async fn usage(&self, caller: &Caller, sandbox: &Name) -> Result<Usage> {
        let entry = self.sandboxes.find(caller, sandbox)?;
        let usage = match entry.instance() {
            Some(instance) => instance.usage().await,
            None => saved_usage(&self.checkpoints.open_head(&entry.record()).await?.0),
        };
        usage.map_err(|error| error.during(format!("cannot measure {}", entry.id)))
    }

    /// Changes a sandbox's options, or the size of a stopped one.
    pub(crate) async fn update(&self, caller: &Caller, request: Update) -> Result<()> {
        let entry = self.sandboxes.find(caller, &request.sandbox)?;
        let lock = self.sandboxes.begin_for(caller, &entry).await?;
        lock.run(async {
            let Record { mut options, expires, suspends, spec, desired, .. } = entry.record();
            let mut deadlines = Deadlines { expires, suspends };
            options.apply(&request.choices, &mut deadlines)?;
            let old = spec.resources;
            let new = request.sizes.over(spec.resources)?;
            let is_stopped = !desired.needs_vm()
                && entry.state().observed() == Observed::Saved { memory: false };
            if new.disk() < old.disk() {
                let message = format!("a disk of {} cannot shrink to {}", old.disk(), new.disk());
                return Err(Error::new(ErrorKind::InvalidInput, message));
            } else if new != old && !is_stopped {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    "only a stopped sandbox can be resized",
                )
                .with_remedy("stop it first"));
            }
            self.capacity.check_quota(&entry, new, false)?;
            let change = |record: &mut Record| {
                record.options = options;
                record.spec.resources = new;
                record.expires = deadlines.expires;
                record.suspends = deadlines.suspends;
            };
            self.sandboxes.commit_for(caller, &entry, change).await?;
            self.saver.thin(&entry).await;
            Ok(())
        })
        .await
    }
}
