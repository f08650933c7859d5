//! `space approvals`.

use std::io::IsTerminal;

use clap::Subcommand;
use futures::StreamExt;
use serde_json::json;
use space_sandbox::{Answer, Approval, ApprovalId, ErrorKind, Result, Runtime};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::output::{Output, date, plain, print, remark, table};

#[derive(Debug, Subcommand)]
pub(crate) enum ApprovalAction {
    /// List them, and do not ask
    Ls,
    /// Approve a pending request
    Approve {
        /// The id that `space approvals` shows
        id: ApprovalId,
        /// Also approve later requests with the same rule, host, method and tools, until the policy is set again
        #[arg(long)]
        always: bool,
    },
    /// Refuse one
    Deny {
        /// The id that `space approvals` shows
        id: ApprovalId,
    },
}

pub(crate) async fn perform(
    runtime: &Runtime,
    action: Option<ApprovalAction>,
    output: &Output,
) -> Result<()> {
    let is_attended =
        std::io::stdin().is_terminal() && std::io::stdout().is_terminal() && !output.json;
    let (id, answer) = match action {
        None if is_attended => return attend(runtime).await,
        None | Some(ApprovalAction::Ls) => {
            let waiting = runtime.approvals().list().await?;
            let mut rows = Vec::new();
            for it in &waiting {
                rows.push([
                    it.id.to_string(),
                    name(runtime, it).await,
                    it.attempt.to_string(),
                    date(it.expires),
                ]);
            }
            output.show(&waiting, table(["ID", "SANDBOX", "WHAT", "EXPIRES"], rows));
            return Ok(());
        }
        Some(ApprovalAction::Approve { id, always }) => {
            (id, if always { Answer::Always } else { Answer::Approve })
        }
        Some(ApprovalAction::Deny { id }) => (id, Answer::Deny),
    };
    runtime.approvals().answer(id, answer.clone()).await?;
    output.show(&json!({ "id": id, "answer": answer }), "");
    Ok(())
}

async fn name(runtime: &Runtime, approval: &Approval) -> String {
    let sandbox = runtime.sandboxes().get(approval.sandbox).await.ok();
    sandbox
        .and_then(|sandbox| sandbox.name().map(String::from))
        .unwrap_or_else(|| approval.sandbox.to_string())
}

/// Asks about each request in turn, until the input ends.
async fn attend(runtime: &Runtime) -> Result<()> {
    let mut events = runtime.events().await?;
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    remark("waiting for requests; Ctrl-D ends this");
    loop {
        let Some(approval) = runtime.approvals().list().await?.into_iter().next() else {
            // What is typed while nothing is asked must not answer what comes next.
            tokio::select! {
                Some(_) = events.next() => continue,
                line = lines.next_line() => if line?.is_none() { return Ok(()) } else { continue },
            }
        };
        print(format!(
            "\n{} wants: {}",
            name(runtime, &approval).await,
            plain(&approval.attempt.to_string())
        ));
        approval.body.iter().for_each(|body| print(format!("  body: {}", plain(body))));
        print(format!(
            "  held because {}, until {}",
            plain(&approval.rule),
            date(approval.expires)
        ));
        let answer = loop {
            print("Approve? [y]es, [a]lways, [n]o");
            let Some(line) = lines.next_line().await? else { return Ok(()) };
            match &*line.trim().to_lowercase() {
                "y" | "yes" => break Answer::Approve,
                "a" | "always" => break Answer::Always,
                "n" | "no" => break Answer::Deny,
                _ => {}
            }
        };
        match runtime.approvals().answer(approval.id, answer).await {
            Err(error) if error.kind() == ErrorKind::NotFound => remark(error),
            answered => answered?,
        }
    }
}
