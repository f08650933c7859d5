//! `space pool`.

use clap::Subcommand;
use serde_json::json;
use space_sandbox::{PoolInfo, Pools, Result, SetPool};

use crate::{
    output::{Output, table},
    sizes::{Sizes, size},
};

#[derive(Debug, Subcommand)]
pub(crate) enum PoolAction {
    /// Keep VMs of a template ready, and wait until they are
    Set {
        /// The template's name
        template: String,
        /// How many. 0 removes the pool
        #[arg(long, value_name = "N")]
        size: u32,
        /// Grow with demand, up to this many
        #[arg(long, value_name = "N")]
        max: Option<u32>,
        /// A shell line that each runs beforehand, so that the same work is quick later
        #[arg(long, value_name = "CMD")]
        warm: Option<String>,
        #[command(flatten)]
        sizes: Sizes,
    },
    /// List the pools
    Ls,
    /// Remove the pools of a template
    Rm {
        /// The template's name
        template: String,
    },
}

pub(crate) async fn perform(pools: &Pools, action: PoolAction, output: &Output) -> Result<()> {
    match action {
        PoolAction::Set { template, size, max, warm, sizes } => {
            let set = max.into_iter().fold(size!(pools.set(template, size), sizes), SetPool::max);
            let pool = warm.into_iter().fold(set, SetPool::warm).await?;
            output.show(&pool, format!("{}: {} ready", pool.template, pool.ready));
        }
        PoolAction::Ls => {
            let all = pools.list().await?;
            let heads =
                ["TEMPLATE", "CPUS", "MEMORY", "SIZE", "MAX", "READY", "HITS", "MISSES", "FAILURE"];
            output.show(&all, table(heads, all.iter().map(row)));
        }
        PoolAction::Rm { template } => {
            pools.remove(&template).await?;
            output.show(&json!({ "removed": [template] }), "");
        }
    }
    Ok(())
}

fn row(pool: &PoolInfo) -> [String; 9] {
    let failure = pool.failure.as_ref().and_then(|error| error.message().lines().next());
    [
        pool.template.clone(),
        pool.resources.cpus().to_string(),
        pool.resources.memory().to_string(),
        pool.size.to_string(),
        pool.max.to_string(),
        pool.ready.to_string(),
        pool.hits.to_string(),
        pool.misses.to_string(),
        failure.unwrap_or("").into(),
    ]
}
