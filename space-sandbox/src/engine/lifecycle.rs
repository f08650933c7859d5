//! The operations that bring a sandbox into a state, or need it in one.

use std::sync::Arc;

use space_core::{Error, ErrorKind, Result};

use super::{
    Caller, Desired,
    cell::Cell,
    instance::{DISK, Instance},
    plan::Observed,
};
use crate::{
    Usage,
    api::requests::{Awake, OnSandbox},
    call::Guest,
};

impl Caller {
    pub(crate) async fn bring(self, request: OnSandbox, desired: Desired) -> Result<()> {
        let cell = self.find(&request.sandbox)?;
        let bring = async {
            // An ephemeral sandbox does not come back by itself, and its owner has now asked for that.
            if desired == Desired::Running && cell.live().observed() == Observed::Lost {
                self.salvage(&cell).await?;
            }
            let at_rest = matches!(cell.live().observed(), Observed::Saved { .. })
                && !cell.live().record.desired.needs_vm();
            // What is suspended or stopped stands still already.
            if desired == Desired::Paused && at_rest {
                Ok(())
            } else {
                self.drive(&cell, desired).await?;
                let reason = cell.live().pause_reason().filter(|_| desired == Desired::Running);
                reason.map_or(Ok(()), Err)
            }
        };
        self.in_turn(&cell, bring).await
    }

    /// The running VM of a sandbox, which is resumed, woken or booted if need be, and a way to it that
    /// lasts until the sandbox changes hands.
    pub(crate) async fn running(
        &self,
        request: OnSandbox,
    ) -> Result<(Arc<Instance>, Guest, Awake)> {
        self.check_open()?;
        let cell = self.find(&request.sandbox)?;
        cell.live().pause_reason().map_or(Ok(()), |reason| Err(reason.during(&request.sandbox)))?;
        let ready = |caller: &Caller, cell: &Cell| {
            let mut live = cell.live();
            live.touch();
            let is_ready = live.record.desired == Desired::Running
                && live.observed() == Observed::Running
                && caller.check_holder(&live.record).is_ok();
            let instance = live.instance().filter(|_| is_ready && !live.leaving)?.clone();
            let (channel, settings) =
                (instance.guest.channel.lend(), instance.settings(&live.record.spec.settings));
            let vm = format!("{}.{}", instance.volume.key(), channel.term());
            let guest = Guest { channel, settings: settings.clone(), ..instance.guest.clone() };
            Some((instance, guest, Awake { vm, settings }))
        };
        if let Some(ready) = ready(self, &cell) {
            return Ok(ready);
        }
        let caller = self.clone();
        let wake = async move {
            let wake = async {
                caller.drive(&cell, Desired::Running).await?;
                ready(&caller, &cell).ok_or_else(|| {
                    Error::new(ErrorKind::VmFailed, format!("the VM of {} keeps dying", cell.id))
                })
            };
            caller.in_turn(&cell, wake).await
        };
        self.finish(wake).await
    }

    pub(crate) async fn wake(self, request: OnSandbox) -> Result<Awake> {
        Ok(self.running(request).await?.2)
    }

    pub(crate) async fn usage(self, request: OnSandbox) -> Result<Usage> {
        let cell = self.find(&request.sandbox)?;
        let measured = match cell.instance() {
            Some(instance) => {
                Usage::measure(
                    instance.machine.pid().filter(|_| instance.fate().is_none()),
                    instance.disk_used()?,
                )
                .await
            }
            None => {
                let disk = self.open_head(&cell.record()).await?.0.join(DISK).metadata()?;
                Usage::measure(None, std::os::unix::fs::MetadataExt::blocks(&disk) * 512).await
            }
        };
        measured.map_err(|error| error.during(format!("cannot measure {}", cell.id)))
    }
}
