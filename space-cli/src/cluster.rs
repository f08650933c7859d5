//! The roles of `space serve`, and `space node`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Subcommand, ValueEnum};
use serde_json::json;
use space_sandbox::{Bucket, Cluster, Error, NodeInfo, Nodes, Result, RuntimeBuilder, Secret};

use crate::output::{Output, table};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Role {
    /// Takes the clients' calls, and places sandboxes. It keeps nothing, and there can be many
    Control,
    /// Runs sandboxes. Only control planes can call it
    Node,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "In a cluster")]
pub(crate) struct Membership {
    /// What it is there
    #[arg(long, requires_all = ["database", "bucket", "cluster_key"], requires_if("node", "listen"))]
    pub(crate) role: Option<Role>,
    /// postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(long, value_name = "URL", env = "SPACE_DATABASE", hide_env_values = true)]
    database: Option<String>,
    /// s3://BUCKET/PREFIX with its settings in AWS_ variables, or a directory that all members share
    #[arg(long, env = "SPACE_BUCKET")]
    bucket: Option<String>,
    /// A file with the cluster's secret, as from `openssl rand -hex 32`
    #[arg(long, value_name = "FILE", env = "SPACE_CLUSTER_KEY_FILE")]
    cluster_key: Option<PathBuf>,
    /// How long a node may be silent before it loses its sandboxes [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, requires = "role")]
    lease: Option<Duration>,
    /// The node's name [default: the host's]
    #[arg(long, value_name = "NAME", env = "SPACE_NODE_NAME")]
    node_name: Option<String>,
}

impl Membership {
    pub(crate) fn apply(&self, builder: RuntimeBuilder) -> Result<RuntimeBuilder> {
        let (Some(role), Some(database), Some(bucket), Some(path)) =
            (self.role, &self.database, &self.bucket, &self.cluster_key)
        else {
            return Ok(builder);
        };
        let key = std::fs::read(path).map_err(|error| {
            Error::from(error).during(format!("cannot read {}", path.display()))
        })?;
        let cluster =
            Cluster::new(database, Bucket::new(bucket).options_from_env(), Secret::new(key));
        let cluster = self.lease.into_iter().fold(cluster, Cluster::lease);
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        Ok(match role {
            Role::Control => builder.control(cluster),
            Role::Node => builder.node(cluster, self.node_name.clone().unwrap_or_else(host)),
        })
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum NodeAction {
    /// List the nodes
    Ls,
    /// Move every sandbox off a node, with its processes, and place no more there
    Drain { name: String },
    /// Have a node that was drained take sandboxes again
    Admit { name: String },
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
