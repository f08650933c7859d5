//! A workspace that was taken from a directory for one sandbox, and goes with that sandbox.

use space_api::types::event;
use space_core::{Error, ErrorKind, Name};

use super::Checkouts;
use crate::sandboxes::SandboxEntry;

fn owned_workspace(entry: &SandboxEntry) -> Option<Name> {
    let checkout = entry.state().record.checkout.clone()?;
    checkout.owns_workspace.then_some(checkout.workspace)
}

impl Checkouts {
    /// Puts the saved work of a sandbox that is being removed on a branch, unless its owner has.
    pub(crate) async fn keep_owned_work(&self, entry: &SandboxEntry) {
        if owned_workspace(entry).is_none() || entry.state().checkout.on_branch.is_some() {
            return;
        }
        let keep = async {
            let repository = self.repository(entry).await?;
            let Some(work) = repository.saved_work(entry.id).await? else { return Ok(()) };
            let branch = entry.id.work_branch().parse()?;
            if let Some(place) = self.put_on_branch(entry, work, &branch).await? {
                let notice = format!("the work is on the branch {branch} of {}", place.display());
                self.sandboxes.emit(entry, event::notice(notice));
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = keep.await {
            self.sandboxes.emit_failure(entry, error.during("its work stays in its workspace"));
        }
    }

    /// Removes the workspace that a removed sandbox owned, unless it has the only copy of any work.
    pub(crate) async fn remove_owned_workspace(&self, entry: &SandboxEntry) {
        let Some(workspace) = owned_workspace(entry) else { return };
        let remove = async {
            let Some((_, taken)) = self.directory(entry)? else { return Ok(()) };
            let mut in_directory = vec![taken];
            in_directory.extend(entry.state().checkout.in_directory.clone());
            let has_kept_disk = entry.state().checkout.kept_disk.is_some();
            let is_needed = has_kept_disk
                || self.pending_work(entry).await?.is_some()
                || self.repository(entry).await?.has_more_than(&in_directory, entry.id).await?;
            match is_needed {
                true => Ok(()),
                false => self.workspaces.remove(&entry.namespace, &workspace).await,
            }
        };
        match remove.await {
            // It is gone already, or a fork has it.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Conflict) => {}
            Err(error) => self.sandboxes.emit_failure(entry, error.during("its workspace stays")),
            Ok(()) => {}
        }
    }
}
