//! A guest's Git, as its workspace sees it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use space_core::{Aspect, Error, ErrorKind, Name, Result, SandboxId, Transport};
use space_git::{Branch, Commit, Repository, Submission, Visitor};
use space_net::Outcome;

use crate::{
    EventKind,
    engine::{Engine, cell::Cell},
};

/// How many outcomes are kept for a `submit` to find its own among.
const OUTCOMES: usize = 16;

struct Visit {
    engine: Weak<Engine>,
    cell: Arc<Cell>,
    workspace: Name,
}

impl Visitor for Visit {
    fn sandbox(&self) -> SandboxId {
        self.cell.id
    }

    fn name(&self) -> String {
        self.cell.live().record.author()
    }

    fn may_use(&self, branch: &Branch) -> bool {
        let gate = &self.cell.gate;
        gate.permits(Aspect::Workspace, self.workspace.as_str()).is_ok()
            && gate.permits(Aspect::Branch, branch.as_str()).is_ok()
    }

    fn may_change(&self, path: &str) -> bool {
        self.cell.gate.permits(Aspect::Path, path).is_ok()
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
        let _ = self.cell.gate.log(format!("submit {work:.12} to {branch}"), outcome, reason);
        {
            let outcomes = &mut self.cell.live().work.outcomes;
            outcomes.drain(..outcomes.len().saturating_sub(OUTCOMES - 1));
            outcomes.push((work.clone(), result.clone()));
        }
        if let (Some(engine), Ok(submission)) = (self.engine.upgrade(), result.clone()) {
            engine.emit(
                &self.cell,
                EventKind::Submitted { branch: branch.to_string(), submission, took },
            );
        }
    }
}

/// Serves one connection. A push is judged as it lands, while a fetch is cut if permissions change.
pub(in crate::engine) async fn serve(engine: Arc<Engine>, cell: Arc<Cell>, stream: impl Transport) {
    let (checkout, rebound) = (cell.checkout(), cell.gate.rebound());
    let open = async {
        let workspace = checkout?.workspace;
        Ok::<_, Error>((engine.repository(&cell.namespace, &workspace).await?, workspace))
    };
    let (repository, workspace) = match open.await {
        Ok(opened) => opened,
        Err(error) => {
            cell.live().work.outage =
                Some(error.clone()).filter(|it| it.kind() == ErrorKind::Unavailable);
            return drop(Repository::refuse(stream, &error).await);
        }
    };
    let visit = Arc::new(Visit { engine: Arc::downgrade(&engine), cell: cell.clone(), workspace });
    drop(engine);
    let (outcome, reason) = tokio::select! {
        served = repository.serve(stream, visit) => match served {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => (Outcome::Refused, error.to_string()),
            _ => return,
        },
        () = rebound => (Outcome::Cut, "its permissions have changed".into()),
    };
    let _ = cell.gate.log("use the workspace".into(), outcome, reason);
}
