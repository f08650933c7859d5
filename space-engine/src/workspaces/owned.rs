//! A workspace that was taken from a directory for one sandbox, and goes with that sandbox.

use space_api::types::event;
use space_core::{ErrorKind, Name, Result, git::Branch};

use super::Checkouts;
use crate::sandboxes::SandboxEntry;

fn owned_workspace(entry: &SandboxEntry) -> Option<Name> {
    let checkout = entry.state().record.checkout.clone()?;
    checkout.owns_workspace.then_some(checkout.workspace)
}

fn work_branch(entry: &SandboxEntry) -> Result<Branch> {
    entry.id.work_branch().parse()
}

impl Checkouts {
    /// Puts the work of a sandbox that went with its last handle on a branch, as nobody is left to.
    pub(crate) async fn keep_abandoned_work(&self, entry: &SandboxEntry) -> Result<()> {
        if owned_workspace(entry).is_none() || entry.state().checkout.on_branch.is_some() {
            return Ok(());
        }
        let pending = match self.pending_work(entry).await {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            pending => pending?,
        };
        if let Some(pending) = pending.filter(|it| it.files > 0) {
            let branch = work_branch(entry)?;
            let place = self.put_on_branch(entry, pending.commit, &branch).await?;
            let notice = format!("the work is on the branch {branch} of {}", place.display());
            self.sandboxes.emit(entry, event::notice(notice));
        }
        Ok(())
    }

    /// Removes the workspace that a removed sandbox owned, unless it has the only copy of any work.
    pub(crate) async fn remove_owned_workspace(&self, entry: &SandboxEntry) {
        let Some(workspace) = owned_workspace(entry) else { return };
        let remove = async {
            let repository = self.repository(entry).await?;
            let has_kept_disk = entry.state().checkout.kept_disk.is_some();
            let is_needed = has_kept_disk
                || self.pending_work(entry).await?.is_some()
                || repository.has_work_of_others(entry.id).await?
                || self.has_new_branch(entry).await?;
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

    /// Whether the workspace has the branch that the sandbox's work was put on.
    async fn has_new_branch(&self, entry: &SandboxEntry) -> Result<bool> {
        let Some(work) = entry.state().checkout.on_branch.clone() else { return Ok(false) };
        let mut branches = self.repository(entry).await?.branches().await?;
        branches.remove(&super::checkout_of(entry)?.branch);
        Ok(branches.values().any(|head| *head == work))
    }
}
