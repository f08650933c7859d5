//! What a guest reaches at `space.internal`: its workspace over Git's protocol, and its notes over HTTP.

mod git;
mod notes;

use std::sync::Arc;

use futures::future::BoxFuture;
use space_core::SandboxId;
use space_protocol::channel::Stream;

use crate::{notes::Notes, vm::GuestServices, workspaces::Checkouts};

const GIT: u16 = 9418;
const HTTP: u16 = 80;

#[derive(Debug)]
pub(crate) struct InternalHost {
    pub(crate) checkouts: Arc<Checkouts>,
    pub(crate) notes: Arc<Notes>,
}

impl GuestServices for InternalHost {
    /// A connection holds the sandboxes weakly, so that it does not keep the home locked.
    fn serve(
        self: Arc<Self>,
        sandbox: SandboxId,
        port: u16,
        stream: Stream,
    ) -> BoxFuture<'static, ()> {
        let entry = self.checkouts.sandboxes.get(sandbox);
        let checkouts = Arc::downgrade(&self.checkouts);
        let notes = self.notes.clone();
        Box::pin(async move {
            let Some(entry) = entry else { return };
            let Ok(_place) = entry.internal_connections.acquire().await else { return };
            match port {
                GIT => git::serve(checkouts, entry.clone(), stream).await,
                HTTP => notes::serve(&notes, &entry, stream).await,
                _ => {}
            }
        })
    }
}
