//! `space timeline`: checkpoints and forks as a tree.

use std::{collections::BTreeMap, time::SystemTime};

use serde_json::json;
use space_sandbox::{Ancestor, Checkpoint, Result, Runtime, SandboxId, SandboxInfo};

use crate::output::{self, Output, date, plain};

/// A checkpoint, or a sandbox's present. A parent comes before its children.
struct Node {
    sandbox: SandboxId,
    text: String,
    parent: Option<usize>,
}

pub(crate) async fn show(runtime: &Runtime, name: Option<String>, output: &Output) -> Result<()> {
    let wanted = match name {
        Some(name) => Some(runtime.sandboxes().get(name).await?.id()),
        None => None,
    };
    let checkpoints = runtime.checkpoints().list().await?;
    let sandboxes = runtime.sandboxes().list().await?;
    let nodes = nodes(&checkpoints, &sandboxes);
    let mut roots = Vec::<usize>::new();
    for (index, node) in nodes.iter().enumerate() {
        roots.push(node.parent.map_or(index, |parent| roots[parent]));
    }
    let mut shown = vec![false; nodes.len()];
    for (node, root) in nodes.iter().zip(&roots) {
        shown[*root] |= wanted.is_none_or(|wanted| node.sandbox == wanted);
    }
    let text: Vec<_> =
        (0..nodes.len()).filter(|root| shown[*root]).map(|root| draw(&nodes, root)).collect();
    let mut kept = roots.iter().map(|root| shown[*root]);
    let checkpoints: Vec<_> = checkpoints.iter().filter(|_| kept.next() == Some(true)).collect();
    let sandboxes: Vec<_> = sandboxes.iter().filter(|_| kept.next() == Some(true)).collect();
    output.show(&json!({ "checkpoints": checkpoints, "sandboxes": sandboxes }), text.join("\n\n"));
    Ok(())
}

/// If a node's parent was removed, it attaches to that sandbox's previous checkpoint, or else to
/// what that sandbox was forked from.
fn nodes(checkpoints: &[Checkpoint], sandboxes: &[SandboxInfo]) -> Vec<Node> {
    let origins: BTreeMap<_, _> =
        sandboxes.iter().filter_map(|info| Some((info.id, info.origin?))).collect();
    let find = |earlier: &BTreeMap<(SandboxId, SystemTime), usize>, parent: Option<Ancestor>| {
        let mut line =
            std::iter::successors(parent, |parent| origins.get(&parent.sandbox).copied())
                .take(origins.len() + 1);
        line.find_map(|parent| {
            Some(
                *earlier
                    .range(
                        (parent.sandbox, SystemTime::UNIX_EPOCH)..=(parent.sandbox, parent.created),
                    )
                    .next_back()?
                    .1,
            )
        })
    };
    let mut nodes = Vec::new();
    let mut earlier = BTreeMap::new();
    for checkpoint in checkpoints {
        let content = if checkpoint.has_memory() { "" } else { ", disk only" };
        let place = if checkpoint.is_uploaded() { ", uploaded" } else { "" };
        let label =
            checkpoint.label().map(|label| format!("  {}", plain(label))).unwrap_or_default();
        let text = format!(
            "○ {}  {}  {}{content}{place}{label}",
            checkpoint.id(),
            date(checkpoint.created()),
            checkpoint.reason()
        );
        nodes.push(Node {
            sandbox: checkpoint.sandbox(),
            text,
            parent: find(&earlier, checkpoint.parent()),
        });
        earlier.insert((checkpoint.sandbox(), checkpoint.created()), nodes.len() - 1);
    }
    let present = |info: &SandboxInfo| Node {
        sandbox: info.id,
        text: format!("● {}  {}", output::name(info), info.state),
        parent: find(&earlier, info.latest),
    };
    nodes.extend(sandboxes.iter().map(present));
    nodes
}

/// The line that leads to the newest node of the same sandbox goes straight down.
fn draw(nodes: &[Node], root: usize) -> String {
    let mut children = vec![Vec::new(); nodes.len()];
    let mut newest = Vec::from_iter(0..nodes.len());
    for (index, node) in nodes.iter().enumerate().rev() {
        if let Some(parent) = node.parent {
            children[parent].push(index);
            if nodes[parent].sandbox == node.sandbox {
                newest[parent] = newest[parent].max(newest[index]);
            }
        }
    }
    let mut lines = Vec::new();
    let mut stack = vec![(root, String::new(), String::new())];
    while let Some((index, lead, indent)) = stack.pop() {
        lines.push(format!("{lead}{}", nodes[index].text));
        let straight = children[index].iter().find(|child| newest[**child] == newest[index]);
        stack.extend(straight.map(|child| (*child, indent.clone(), indent.clone())));
        for (later, child) in
            children[index].iter().filter(|child| Some(*child) != straight).enumerate()
        {
            let (lead, line) = if later == 0 && straight.is_none() {
                ("└─", "  ")
            } else {
                ("├─", "│ ")
            };
            stack.push((*child, format!("{indent}{lead}"), format!("{indent}{line}")));
        }
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forks_and_abandoned_futures_branch_off() {
        let history = [
            (1, "a", None),
            (1, "undone", Some(0)),
            (2, "b", Some(1)),
            (1, "c", Some(0)),
            (1, "one", Some(3)),
            (2, "two", Some(2)),
            (3, "three", Some(0)),
        ];
        let nodes = history.map(|(sandbox, text, parent)| Node {
            sandbox: SandboxId::from_bytes([sandbox; 16]),
            text: text.into(),
            parent,
        });
        assert_eq!(draw(&nodes, 0), "a\n├─undone\n│ └─b\n│   two\n├─three\nc\none");
    }
}
