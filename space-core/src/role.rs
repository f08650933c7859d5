use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// What the holder of an API key may do. Each role may make the calls of those before it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Lists and inspects what its namespace has. It reaches no guest, and changes nothing.
    Viewer,
    /// Makes sandboxes, and uses those that it holds, within its agent's ceiling.
    Agent,
    /// Runs a namespace: all its sandboxes, templates, pools, agents, approvals and lesser keys.
    Operator,
    /// Runs the host: every namespace, quotas, and whatever names a file of the host. This is as
    /// much as the runtime's own user can do.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Role {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut roles = [Self::Viewer, Self::Agent, Self::Operator, Self::Admin].into_iter();
        roles.find(|role| role.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a role"))
                .with_remedy("write admin, operator, agent or viewer")
        })
    }
}
