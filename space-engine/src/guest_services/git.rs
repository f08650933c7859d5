//! Serves a workspace to the Git of one guest.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use space_api::types::event;
use space_core::{Aspect, Error, ErrorKind, Name, Result, SandboxId, Transport};
use space_git::{Branch, Commit, GitClient, Repository, Submission};
use space_net::Outcome;

use crate::{
    sandboxes::SandboxEntry,
    workspaces::{Checkouts, checkout_of},
};

/// How many recent push results are kept, so that `submit` can look up the result of its push.
const MAX_PUSH_RESULTS: usize = 16;

struct GuestGit {
    checkouts: Weak<Checkouts>,
    entry: Arc<SandboxEntry>,
    workspace: Name,
}

impl GitClient for GuestGit {
    fn sandbox(&self) -> SandboxId {
        self.entry.id
    }

    fn name(&self) -> String {
        self.entry.state().record.author()
    }

    fn may_use(&self, branch: &Branch) -> bool {
        let gate = &self.entry.gate;
        gate.permits(Aspect::Workspace, self.workspace.as_str()).is_ok()
            && gate.permits(Aspect::Branch, branch.as_str()).is_ok()
    }

    fn may_change(&self, path: &str) -> bool {
        self.entry.gate.permits(Aspect::Path, path).is_ok()
    }

    fn submitted(
        &self,
        branch: &Branch,
        work: &Commit,
        result: &Result<Submission>,
        took: Duration,
    ) {
        let (outcome, reason) = match result {
            Ok(Submission::Rejected { .. }) => (Outcome::Failed, "it conflicts".into()),
            Ok(submission) => (Outcome::Allowed, submission.to_string()),
            Err(it) if it.kind() == ErrorKind::PermissionDenied => {
                (Outcome::Refused, it.to_string())
            }
            Err(error) => (Outcome::Failed, error.to_string()),
        };
        let _ = self.entry.gate.log(format!("submit {work:.12} to {branch}"), outcome, reason);
        {
            let outcomes = &mut self.entry.state().checkout.outcomes;
            outcomes.drain(..outcomes.len().saturating_sub(MAX_PUSH_RESULTS - 1));
            outcomes.push((work.clone(), result.clone()));
        }
        if let (Some(checkouts), Ok(submission)) = (self.checkouts.upgrade(), result.clone()) {
            let submitted = event::submitted(branch.to_string(), submission, took);
            checkouts.sandboxes.emit(&self.entry, submitted);
        }
    }
}

/// Serves one connection. Pushes are authorized as they land. A change of permissions cuts it.
pub(super) async fn serve(
    checkouts: Weak<Checkouts>,
    entry: Arc<SandboxEntry>,
    stream: impl Transport,
) {
    let permissions_changed = entry.gate.rebound();
    let open = async {
        let checkouts = checkouts.upgrade().ok_or_else(space_api::errors::closed)?;
        Ok::<_, Error>((checkouts.repository(&entry).await?, checkout_of(&entry)?.workspace))
    };
    let (repository, workspace) = match open.await {
        Ok(opened) => opened,
        Err(error) => {
            let outage = Some(error.clone()).filter(|it| it.kind() == ErrorKind::Unavailable);
            entry.state().checkout.outage = outage;
            return drop(Repository::refuse(stream, &error).await);
        }
    };
    let client = Arc::new(GuestGit { checkouts, entry: entry.clone(), workspace });
    let (outcome, reason) = tokio::select! {
        served = repository.serve(stream, client) => match served {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => (Outcome::Refused, error.to_string()),
            _ => return,
        },
        () = permissions_changed => (Outcome::Cut, "its permissions have changed".into()),
    };
    let _ = entry.gate.log("use the workspace".into(), outcome, reason);
}
