//! Grants and API keys.

use std::{fmt, time::SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Dropped, GrantId, KeyId, Role, SandboxId, schema::Time};

reply! {
    /// How an agent came to hold a sandbox: it made it, or was handed it, or was delegated a fork.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Grant, built from GrantFields {
        /// What it is revoked by.
        pub id: GrantId,
        /// The agent.
        pub agent: String,
        /// The sandbox that it was made for.
        pub sandbox: SandboxId,
        /// The agent that held that before.
        pub from: Option<String>,
        /// The original, if it is a delegation.
        pub forked_from: Option<SandboxId>,
        /// When it was made.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Time")]
        pub time: SystemTime,
        /// What the sender had to say. Only a sandbox's latest grant keeps this.
        pub note: Option<String>,
        /// What the sender held and the agent did not get. Only the latest grant keeps this.
        pub dropped: Vec<Dropped>,
        /// Whether it has been revoked.
        pub revoked: bool,
    }
}

reply! {
    /// What is known of an API key. Of the key itself, only a hash is stored.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct Key, built from KeyFields {
        /// What it is revoked by.
        pub id: KeyId,
        /// The tenant that it acts for. An admin's key can name another.
        pub namespace: String,
        /// What it may do.
        pub role: Role,
        /// The agent that it acts as, whose ceiling it has.
        pub agent: Option<String>,
        /// What it is for, in words.
        pub label: Option<String>,
        /// When it was made.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Time")]
        pub created: SystemTime,
        /// When it stops working.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Time>")]
        pub expires: Option<SystemTime>,
    }
}

reply! {
    /// A key that has just been made. This is the only time that its secret is told.
    #[derive(Clone, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct NewKey, built from NewKeyFields {
        /// What is known of it.
        pub key: Key,
        /// What a client sends. It has the form that the E2B SDKs expect. `Debug` hides it.
        pub secret: String,
    }
}

impl fmt::Debug for NewKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewKey").field("key", &self.key).finish_non_exhaustive()
    }
}
