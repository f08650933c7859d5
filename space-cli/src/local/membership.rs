//! The roles of `space serve` in a cluster.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use space_sandbox::{Bucket, Cluster, Error, Result, RuntimeBuilder, Secret};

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
    /// This process's role in the cluster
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
