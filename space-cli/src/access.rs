//! `space policy`, `space secret` and `space audit`, and the options that give a policy.

use std::{
    collections::BTreeMap,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Args, Subcommand};
use serde_json::json;
use space_sandbox::{Error, ErrorKind, Policy, Result, Rule, Runtime, Secret};

use crate::output::{Output, date, table};

#[derive(Debug, Default, Args)]
pub(crate) struct Access {
    /// What it may reach, as a TOML file [default: nothing, or for a fork what its original may]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Allow a host on ports 80 and 443, or on the one given
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<String>,
    /// Allow a set of hosts
    #[arg(long, value_parser = ["package-managers", "read-only"])]
    preset: Vec<String>,
    /// Allow a host, and let requests to it use this shell's variable NAME through a placeholder
    #[arg(long, value_name = "NAME@HOST[:PORT]")]
    secret: Vec<String>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum PolicyAction {
    /// Replace a sandbox's policy, for open connections too
    Set {
        /// The sandbox's name or id
        name: String,
        /// A policy in TOML
        file: PathBuf,
    },
    /// Print a sandbox's policy
    Show {
        /// The sandbox's name or id
        name: String,
    },
    /// Say whether a policy file has a mistake
    Check {
        /// A policy in TOML
        file: PathBuf,
    },
}

#[derive(Debug, Subcommand)]
pub(crate) enum SecretAction {
    /// Give a sandbox the value of this shell's variable SECRET, until the runtime ends
    Set {
        /// The sandbox's name or id
        name: String,
        /// The secret's name, as the policy has it
        secret: String,
    },
    /// Let a sandbox use a secret
    Grant {
        /// The sandbox's name or id
        name: String,
        /// The secret's name, as the policy has it
        secret: String,
        /// For this long, such as 10m
        #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
        span: Option<Duration>,
    },
    /// Refuse a sandbox a secret from now on, whatever it is rewound to
    Revoke {
        /// The sandbox's name or id
        name: String,
        /// The secret's name, as the policy has it
        secret: String,
    },
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn read(path: &Path) -> Result<Policy> {
    let content = std::fs::read(path).map_err(Error::from);
    content.and_then(Policy::from_toml).map_err(|error| error.during(path.display()))
}

fn rule(text: &str) -> Rule {
    let parts = text.rsplit_once(':').filter(|(host, _)| !host.contains(':'));
    match parts.and_then(|(host, port)| Some((host, port.parse().ok()?))) {
        Some((host, port)) => Rule::host(host).port(port),
        None => Rule::host(text),
    }
}

/// The name is not repeated in an error, as it may be the value by mistake.
pub(crate) fn from_shell(name: &str) -> Result<Secret> {
    let value = Some(name).filter(|name| Secret::is_name(name)).and_then(std::env::var_os);
    value.map(|value| Secret::new(value.into_vec())).ok_or_else(|| {
        invalid("this shell exports no variable with the secret's name")
            .with_remedy("export it, and give its name without a $; one from config.toml is named in a policy file")
    })
}

impl Access {
    /// The variables that `--secret` names.
    pub(crate) fn secret_variables(&self) -> Vec<&str> {
        self.secret.iter().filter_map(|text| text.split('@').next()).collect()
    }

    /// The policy, if any option gives one, and the values of secrets.
    pub(crate) fn read(&self) -> Result<(Option<Policy>, BTreeMap<String, Secret>)> {
        let mut policy = self.policy.as_deref().map(read).transpose()?.unwrap_or_default();
        let mut values = BTreeMap::new();
        policy = self.allow.iter().fold(policy, |policy, host| policy.allow(rule(host)));
        for preset in &self.preset {
            policy = policy.with(if preset == "read-only" {
                Policy::read_only()
            } else {
                Policy::package_managers()
            });
        }
        for text in &self.secret {
            let (name, host) =
                text.split_once('@').ok_or_else(|| invalid("--secret takes NAME@HOST"))?;
            values.insert(name.into(), from_shell(name)?);
            policy = policy.allow(rule(host).secret(name));
        }
        policy.check()?;
        Ok((
            Some(policy).filter(|policy| self.policy.is_some() || *policy != Policy::new()),
            values,
        ))
    }
}

/// Gives a builder what `Access` has.
macro_rules! permit {
    ($builder:expr, $access:expr) => {{
        let (policy, values) = $access.read()?;
        let builder = policy.into_iter().fold($builder, |it, policy| it.policy(policy));
        values.into_iter().fold(builder, |it, (name, value)| it.secret(name, value))
    }};
}
pub(crate) use permit;

/// This needs no runtime.
pub(crate) fn check(file: &Path, output: &Output) -> Result<()> {
    read(file).map(|policy| output.show(&policy, format!("{} is a valid policy", file.display())))
}

pub(crate) async fn policy(runtime: &Runtime, action: PolicyAction, output: &Output) -> Result<()> {
    match action {
        PolicyAction::Check { file } => check(&file, output)?,
        PolicyAction::Set { name, file } => {
            let policy = read(&file)?;
            runtime.sandboxes().get(name).await?.set_policy(policy.clone()).await?;
            output.show(&policy, "");
        }
        PolicyAction::Show { name } => {
            let policy = runtime.sandboxes().get(name).await?.policy().await?;
            output.show(&policy, policy.to_string().trim_end());
        }
    }
    Ok(())
}

pub(crate) async fn secret(runtime: &Runtime, action: SecretAction, output: &Output) -> Result<()> {
    let (SecretAction::Set { name, secret }
    | SecretAction::Grant { name, secret, .. }
    | SecretAction::Revoke { name, secret }) = &action;
    let handle = runtime.sandboxes().get(name).await?.secret(secret);
    match action {
        SecretAction::Set { .. } => handle.set(from_shell(secret)?).await?,
        SecretAction::Grant { span, .. } => handle.grant_for(span.unwrap_or(Duration::MAX)).await?,
        SecretAction::Revoke { .. } => handle.revoke().await?,
    }
    output.show(&json!({ "secret": secret }), "");
    Ok(())
}

pub(crate) async fn audit(
    runtime: &Runtime,
    name: String,
    last: usize,
    output: &Output,
) -> Result<()> {
    let entries = runtime.audit(name).last(last).await?;
    let rows = entries.iter().map(|it| {
        [
            date(it.time),
            it.outcome.to_string(),
            it.attempt.to_string(),
            it.secrets.join(" "),
            it.reason.clone(),
        ]
    });
    output.show(&entries, table(["TIME", "OUTCOME", "WHAT", "SECRETS", "WHY"], rows));
    Ok(())
}
