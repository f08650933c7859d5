//! `space agent` and `space handoff`.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde_json::json;
use space_sandbox::{Agents, Error, ErrorKind, GrantId, Permissions, Result, Runtime};

use crate::output::{Output, plain};

#[derive(Debug, Subcommand)]
pub(crate) enum AgentAction {
    /// Make an agent, or replace its ceiling, with the permissions in a TOML file
    Set {
        /// The agent's name
        name: String,
        /// Permissions in TOML
        file: PathBuf,
    },
    /// Print an agent's ceiling
    Show {
        /// The agent's name
        name: String,
    },
    /// List the agents
    Ls,
    /// Remove an agent, and revoke its grants
    Rm {
        /// The agent's name
        name: String,
    },
    /// Take every permission from a grant, and from all that came from it
    Revoke {
        /// The grant's id, which `space inspect` shows
        grant: GrantId,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Handoff {
    /// The sandbox's name or id
    name: String,
    /// The agent that gets it
    #[arg(long, value_name = "AGENT")]
    to: String,
    /// A note for the receiving agent
    #[arg(short = 'm', long)]
    note: Option<String>,
    /// Pass on no more than the permissions in this TOML file
    #[arg(long, value_name = "FILE")]
    only: Option<PathBuf>,
    /// Keep the sandbox, and pass on a fork of this name
    #[arg(long, value_name = "NEW")]
    fork: Option<String>,
}

pub(crate) fn read(path: &Path) -> Result<Permissions> {
    let content = std::fs::read(path).map_err(Error::from);
    content.and_then(Permissions::from_toml).map_err(|error| error.during(path.display()))
}

pub(crate) async fn manage(agents: &Agents, action: AgentAction, output: &Output) -> Result<()> {
    match action {
        AgentAction::Set { name, file } => {
            let ceiling = read(&file)?;
            agents.set(&name, ceiling.clone()).await?;
            output.show(&ceiling, "");
        }
        AgentAction::Show { name } => {
            let missing = || Error::new(ErrorKind::NotFound, format!("there is no agent {name}"));
            let ceiling = agents.list().await?.remove(&name).ok_or_else(missing)?;
            output.show(&ceiling, ceiling.to_string().trim_end());
        }
        AgentAction::Ls => {
            let all = agents.list().await?;
            output.show(&all, Vec::from_iter(all.keys().cloned()).join("\n"));
        }
        AgentAction::Rm { name } => {
            agents.remove(&name).await?;
            output.show(&json!({ "removed": name }), "");
        }
        AgentAction::Revoke { grant } => {
            agents.revoke(grant).await?;
            output.show(&json!({ "revoked": grant }), "");
        }
    }
    Ok(())
}

pub(crate) async fn hand_off(runtime: &Runtime, options: Handoff, output: &Output) -> Result<()> {
    let Handoff { name, to, note, only, fork } = options;
    let only = only.as_deref().map(read).transpose()?;
    let sandbox = runtime.sandboxes().get(name).await?;
    let request = fork.map_or_else(|| sandbox.hand_off(&to), |fork| sandbox.delegate(&to, fork));
    let request = only.into_iter().fold(request, |it, only| it.only(only));
    let grant = note.into_iter().fold(request, |it, note| it.note(note)).await?;
    let dropped = grant.dropped.iter().map(|it| format!("\ndropped: {}", plain(&it.to_string())));
    output.show(&grant, format!("{}{}", grant.id, String::from_iter(dropped)));
    Ok(())
}
