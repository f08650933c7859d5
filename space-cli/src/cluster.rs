//! `space node`.

use clap::Subcommand;
use serde_json::json;
use space_sandbox::{NodeInfo, Nodes, Result};

use crate::output::{Output, table};

#[derive(Debug, Subcommand)]
pub(crate) enum NodeAction {
    /// List the nodes
    Ls,
    /// Move every sandbox off a node, with its processes, and place no more there
    Drain {
        /// The node's name
        name: String,
    },
    /// Have a node that was drained take sandboxes again
    Admit {
        /// The node's name
        name: String,
    },
}

pub(crate) async fn perform(nodes: &Nodes, action: NodeAction, output: &Output) -> Result<()> {
    match action {
        NodeAction::Ls => {
            let all = nodes.list().await?;
            let heads =
                ["NAME", "STATE", "SANDBOXES", "USED", "MEMORY", "LOCAL CHECKPOINTS", "BACKEND"];
            output.show(&all, table(heads, all.iter().map(row)));
        }
        NodeAction::Drain { name } => {
            nodes.drain(&name).await?;
            output.show(&json!({ "drained": name }), "");
        }
        NodeAction::Admit { name } => {
            nodes.admit(&name).await?;
            output.show(&json!({ "admitted": name }), "");
        }
    }
    Ok(())
}

fn row(node: &NodeInfo) -> [String; 7] {
    let state = match (&node.url, node.draining) {
        (None, _) => "away",
        (_, true) => "draining",
        (_, false) => "ready",
    };
    [
        node.name.clone(),
        state.into(),
        node.sandboxes.to_string(),
        node.used.to_string(),
        node.memory.to_string(),
        node.local_checkpoints.to_string(),
        node.isolation.to_string(),
    ]
}
