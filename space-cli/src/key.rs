//! `space key` and `space token`.

use std::time::Duration;

use clap::{Args, Subcommand};
use space_sandbox::{CreateKey, KeyId, Keys, Result, Role, Runtime};

use crate::output::{Output, date, table};

#[derive(Debug, Subcommand)]
pub(crate) enum KeyAction {
    /// Make a key for the namespace, and print it. It cannot be shown again
    Create {
        /// admin, operator, agent or viewer
        #[arg(long)]
        role: Role,
        /// The agent that a key with that role acts as
        #[arg(long = "for-agent", value_name = "AGENT")]
        holder: Option<String>,
        /// What it is for
        #[arg(long)]
        label: Option<String>,
        /// How long it works, such as 30d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        lifetime: Option<Duration>,
    },
    /// List the keys that work
    Ls,
    /// Refuse a key and its tokens from now on
    Revoke {
        /// The id that `space key ls` shows
        id: KeyId,
    },
}

pub(crate) async fn manage(keys: &Keys, action: KeyAction, output: &Output) -> Result<()> {
    match action {
        KeyAction::Create { role, holder, label, lifetime } => {
            let create = holder.into_iter().fold(keys.create(role), CreateKey::agent);
            let create = label.into_iter().fold(create, CreateKey::label);
            let new = lifetime.into_iter().fold(create, CreateKey::lifetime).await?;
            output.show(&new, &new.secret);
        }
        KeyAction::Ls => {
            let all = keys.list().await?;
            let rows = all.iter().cloned().map(|key| {
                let agent = key.agent.unwrap_or_default();
                let label = key.label.unwrap_or_default();
                let expires = key.expires.map_or("never".into(), date);
                [key.id.to_string(), key.role.to_string(), agent, expires, label]
            });
            output.show(&all, table(["ID", "ROLE", "AGENT", "EXPIRES", "LABEL"], rows));
        }
        KeyAction::Revoke { id } => {
            keys.revoke(id).await?;
            output.show(&serde_json::json!({ "revoked": id }), "");
        }
    }
    Ok(())
}

#[derive(Debug, Args)]
pub(crate) struct Token {
    /// The sandbox's name or id
    name: String,
    /// The port in the sandbox
    port: u16,
    /// How long it works
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    lifetime: Duration,
}

pub(crate) async fn token(runtime: &Runtime, options: Token, output: &Output) -> Result<()> {
    let sandbox = runtime.sandboxes().get(options.name).await?;
    let token = sandbox.port_token(options.port, options.lifetime).await?;
    let path =
        format!("/v1/sandboxes/{}/ports/{}/?space-token={token}", sandbox.id(), options.port);
    output.show(&serde_json::json!({ "token": token, "path": path }), &path);
    Ok(())
}
