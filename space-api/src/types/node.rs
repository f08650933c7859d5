//! The nodes of a cluster.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{IsolationInfo, Size};

reply! {
    /// A node at one instant.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct NodeInfo, built from NodeInfoFields {
        /// Its name.
        pub name: String,
        /// Where control planes reach it. It has none until it listens, or while its lease has run out.
        pub url: Option<String>,
        /// Whether it is giving its sandboxes away, and takes none.
        pub draining: bool,
        /// Its backend.
        pub isolation: IsolationInfo,
        /// Its memory budget.
        pub memory: Size,
        /// How much of that its running and paused sandboxes have.
        pub used: Size,
        /// How many sandboxes it has, in any state.
        pub sandboxes: u64,
        /// How many of its checkpoints are not in the bucket yet.
        pub local_checkpoints: u64,
    }
}
