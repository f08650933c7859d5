//! A tree search: each step forks a node, runs a command in the fork, and keeps or drops it.

use std::{collections::VecDeque, time::Instant};

use anyhow::Result;
use space_sandbox::Sandbox;

use crate::{
    Bench, TRUE,
    bare::{self, Bare},
    holder::{Holder, Load},
    result,
    table::{self, Row},
};

/// The oldest node goes once there are more.
const BEAM: usize = 8;

/// What a search runs on.
pub(crate) trait Tree {
    type Node;

    /// Forks `parent`, and runs `argv` in the fork.
    async fn expand(&self, parent: &Self::Node, argv: &[&str]) -> Result<Self::Node>;

    async fn remove(&self, node: Self::Node) -> Result<()>;
}

/// Takes the same `steps` on any tree. Returns the time of each, and the nodes that are left.
pub(crate) async fn search<T: Tree>(
    tree: &T,
    root: T::Node,
    steps: u32,
) -> Result<(Row, Vec<T::Node>)> {
    let mut nodes = VecDeque::from([root]);
    let mut row = Row::default();
    for step in 0..steps as usize {
        // It goes deeper for the most part, and now and then back to an older node.
        let parent = &nodes[nodes.len() - 1 - [0, 0, 1, 0, 3][step % 5].min(nodes.len() - 1)];
        let output = format!("of=/dev/shm/step-{}", step % 8);
        let start = Instant::now();
        let node =
            tree.expand(parent, &["dd", "if=/dev/urandom", &output, "bs=64K", "count=16"]).await?;
        nodes.push_back(node);
        let dropped = match step % 2 {
            1 => nodes.pop_back(),
            _ if nodes.len() > BEAM => nodes.pop_front(),
            _ => None,
        };
        if let Some(node) = dropped {
            tree.remove(node).await?;
        }
        row.add(TRUE, start.elapsed());
    }
    Ok((row, nodes.into()))
}

struct Sandboxes;

impl Tree for Sandboxes {
    type Node = Sandbox;

    async fn expand(&self, parent: &Sandbox, argv: &[&str]) -> Result<Sandbox> {
        let fork = parent.fork().await?;
        result(&fork, argv, Instant::now()).await.map(|_| fork)
    }

    async fn remove(&self, node: Sandbox) -> Result<()> {
        Ok(node.remove().await?)
    }
}

impl Tree for Bare<'_> {
    type Node = bare::Vm;

    async fn expand(&self, parent: &bare::Vm, argv: &[&str]) -> Result<bare::Vm> {
        let (saved, _) = self.save(parent).await?;
        let restored = self.restore(&saved.path(), argv).await;
        saved.discard().await;
        Ok(restored?.0)
    }

    async fn remove(&self, node: bare::Vm) -> Result<()> {
        node.end().await;
        Ok(())
    }
}

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    for (name, load) in [("Empty", Load::Empty), ("Loaded", Load::Loaded)] {
        let root = Holder::start(bench, load).await?.sandbox;
        let checkpoint = root.checkpoint().await?;
        let bare = Bare::new(bench).await?.sized_as(&checkpoint);
        let saved = bare.flatten(&checkpoint).await?;
        let (floor, nodes) =
            search(&bare, bare.restore(&saved.path(), TRUE).await?.0, bench.samples).await?;
        for node in nodes {
            node.end().await;
        }
        saved.discard().await;
        bench.runtime.checkpoints().remove(checkpoint.id()).await?;

        let (steps, nodes) = search(&Sandboxes, root, bench.samples).await?;
        let mut memory = 0;
        for node in &nodes {
            memory += node.usage().await?.memory.as_mib();
        }
        floor.print(&format!("{name}: bare VMM: a step of a search"));
        steps.print_over(&format!("{name}: a step of a search"), &floor, "bare");
        table::value(&format!("{name}: its last {} nodes: MiB", nodes.len()), memory as f64);
        for node in nodes {
            node.remove().await?;
        }
    }
    Ok(())
}
