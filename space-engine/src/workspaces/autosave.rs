//! The saves of a checkout that nobody asks for: at intervals, before a pause, and before a removal.

use std::{sync::Arc, time::Duration};

use space_api::guest::Target;
use space_core::{ErrorKind, Result, since};
use space_protocol::channel::Channel;

use super::{Checkouts, checkouts::script, printed};
use crate::{
    record::Record,
    sandboxes::SandboxEntry,
    vm::{Instance, no_answer},
};

/// A pause or a removal waits for a save at most this long.
const SAVE_TIMEOUT: Duration = Duration::from_secs(60);

/// Notices the calls that reach a guest after it was made. A caller can have been lent the channel
/// before a pause was decided on, and open its stream only later.
pub(crate) struct CallWatch {
    channel: Channel,
    lent_streams: u64,
}

impl CallWatch {
    /// There is none while a call is under way.
    fn start(channel: &Channel) -> Option<Self> {
        let lent_streams = channel.lent_streams();
        (!channel.is_in_use()).then(|| Self { channel: channel.clone(), lent_streams })
    }

    /// The answer is final only once the VM is paused.
    pub(crate) fn has_seen_no_call(&self) -> bool {
        self.channel.lent_streams() == self.lent_streams
    }
}

/// The VM and the guest of a sandbox that runs, and has a checkout.
fn running_checkout(entry: &SandboxEntry) -> Option<(Arc<Instance>, Target)> {
    let state = entry.state();
    let has_checkout = state.record.has_checkout() && state.generation > 0;
    let runs = |it: &&Arc<Instance>| !it.is_paused() && it.end_reason().is_none();
    let instance = state.instance().filter(|it| has_checkout && runs(it))?.clone();
    let settings = state.record.spec.settings.clone();
    drop(state);
    let guest = instance.target(&settings);
    Some((instance, guest))
}

/// The same, unless the checkout is detached.
fn savable_checkout(entry: &SandboxEntry) -> Option<(Arc<Instance>, Target)> {
    let has_workspace = entry.state().record.checkout.is_some();
    running_checkout(entry).filter(|_| has_workspace)
}

impl Checkouts {
    /// Saves the checkout of a VM that runs, if it has one. A failure gives an event, and holds
    /// nothing up.
    pub(crate) async fn try_save(&self, entry: &SandboxEntry) {
        if let Some((instance, guest)) = savable_checkout(entry) {
            self.attempt(entry, &instance, self.save(entry, &instance, &guest)).await;
        }
    }

    /// As [`try_save`](Self::try_save), for a VM that is about to be paused. If the save has worked and
    /// the guest has no process, only a call can still change the checkout, and this watches for one.
    pub(crate) async fn try_save_before_pause(&self, entry: &SandboxEntry) -> Option<CallWatch> {
        let (instance, guest) = savable_checkout(entry)?;
        let save = async {
            let mut watch = CallWatch::start(&instance.guest.channel);
            if watch.is_some()
                && !self.run_script(entry, &guest, "alone", "", "").await?.status.success()
            {
                watch = None;
            }
            self.save(entry, &instance, &guest).await.map(|_| watch)
        };
        self.attempt(entry, &instance, save).await?
    }

    /// Ends all calls and processes of a sandbox that is being removed, so that nothing is written
    /// later, and then says whether the host has all of its work.
    pub(crate) async fn try_save_finally(&self, entry: &SandboxEntry) -> bool {
        let Some((instance, guest)) = running_checkout(entry) else { return false };
        instance.guest.channel.recall(Arc::new(entry.interrupted("removed")));
        let save = async {
            let save_lock = entry.state().checkout.save_lock.clone();
            let no_other_save = save_lock.lock().await;
            // This spares only the daemon and the shell itself. It fails if there is no other process.
            let mut kill = guest.command("/bin/sh");
            kill.args(["-c", "kill -9 -1"]).user("0:0").current_dir("/").status().await?;
            drop(no_other_save);
            self.secure(entry, &instance, &guest).await
        };
        self.attempt(entry, &instance, save).await.is_some()
    }

    /// Repairs the checkout of a guest that has just booted after a crash. Returns a notice that names
    /// the files which may be torn. If this fails, the next save does the repair.
    pub(crate) async fn repair(&self, record: &Record, guest: &Target) -> Option<String> {
        record.spec.last_crash.filter(|_| record.has_checkout())?;
        let mut check = script(record, guest, "torn", "");
        let output = tokio::time::timeout(SAVE_TIMEOUT, check.output()).await.ok()?.ok()?;
        let torn = printed(output).err().filter(|it| it.kind() == ErrorKind::Conflict)?;
        Some(torn.message().into())
    }

    /// Gives a save that nobody waits for a time limit, and turns its failure into an event.
    async fn attempt<T>(
        &self,
        entry: &SandboxEntry,
        instance: &Instance,
        save: impl Future<Output = Result<T>>,
    ) -> Option<T> {
        let saved = tokio::time::timeout(SAVE_TIMEOUT, save).await;
        match saved.unwrap_or_else(|_| Err(no_answer(&*instance.machine, SAVE_TIMEOUT))) {
            Ok(saved) => return Some(saved),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => self.sandboxes.emit_failure(entry, error.during("cannot save its work")),
        }
        None
    }

    /// Begins a save if one is due. That takes no operation lock, so no checkpoint waits for it.
    pub(crate) fn save_if_due(self: &Arc<Self>, entry: &Arc<SandboxEntry>) {
        let is_due = {
            let state = entry.state();
            let saved = state.checkout.saved.unwrap_or(state.record.created);
            let is_old =
                state.record.checkout.as_ref().is_some_and(|it| since(saved) >= it.save_every);
            is_old && state.activity.changed > saved && !state.checkout.is_saving()
        };
        if is_due {
            let checkouts = self.clone();
            let entry = entry.clone();
            self.tasks.spawn(async move { checkouts.try_save(&entry).await });
        }
    }
}

#[cfg(test)]
mod tests {
    use space_protocol::channel::{Link, Listener};

    use super::*;

    #[tokio::test]
    async fn a_call_is_seen_though_it_began_and_ended_during_the_save() {
        let (host, guest) = tokio::io::duplex(4096);
        tokio::spawn(async move { Listener::default().serve(guest, drop).await });
        let link = Link::start(host).await.unwrap();
        let channel = link.channel();
        let lent = channel.lend();
        let under_way = lent.open().unwrap();
        assert!(CallWatch::start(channel).is_none());
        drop(under_way);

        let watch = CallWatch::start(channel).unwrap();
        drop(channel.open().unwrap());
        assert!(watch.has_seen_no_call(), "the save's own stream is no call");
        drop(lent.open().unwrap());
        assert!(!watch.has_seen_no_call());
    }
}
