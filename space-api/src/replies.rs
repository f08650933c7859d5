//! The replies that only the handles and the server see.
#![expect(missing_docs, reason = "each reply is described by its row in the table")]

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    Approval, ApprovalId, Error, IsolationInfo, Name, Result, Role, SecretRequest, StorageInfo,
};

use crate::{settings::Settings, types::lenient};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct About {
    pub isolation: IsolationInfo,
    pub storage: StorageInfo,
    pub release: String,
    /// Whom the request acts for.
    pub namespace: Name,
    pub agent: Option<Name>,
    pub role: Role,
    /// Whether it is a member of a cluster, where a session can be resumed.
    pub is_cluster: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    Approval(Approval),
    Secret { id: ApprovalId, request: SecretRequest },
}

impl Question {
    pub fn id(&self) -> ApprovalId {
        let (Self::Approval(Approval { id, .. }) | Self::Secret { id, .. }) = self;
        *id
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Awake {
    /// Differs whenever the sandbox has another VM.
    pub vm: String,
    #[serde(deserialize_with = "lenient")]
    pub settings: Arc<Settings>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "{T}OrError")]
pub enum Outcome<T> {
    Result(T),
    Error(Error),
}

impl<T> From<Result<T>> for Outcome<T> {
    fn from(result: Result<T>) -> Self {
        result.map_or_else(Self::Error, Self::Result)
    }
}

impl<T> From<Outcome<T>> for Result<T> {
    fn from(outcome: Outcome<T>) -> Self {
        match outcome {
            Outcome::Result(value) => Ok(value),
            Outcome::Error(error) => Err(error),
        }
    }
}

impl About {
    /// That of a runtime on one host.
    pub fn new(isolation: IsolationInfo, storage: StorageInfo, caller: &crate::Caller) -> Self {
        Self {
            isolation,
            storage,
            release: env!("CARGO_PKG_VERSION").into(),
            namespace: caller.namespace.clone(),
            agent: caller.agent.clone(),
            role: caller.role(),
            is_cluster: false,
        }
    }
}
