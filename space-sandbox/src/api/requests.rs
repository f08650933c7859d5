//! What operations are given, and the replies that are no public type. A request with an unknown
//! field is refused, so that a mistake or a newer client's wish is never passed over. A field that
//! a later release adds must therefore be left out while it has its default.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    Answer, Approval, ApprovalId, CheckpointId, Error, ErrorKind, GrantId, IsolationInfo, KeyId,
    Name, Permissions, Policy, PullPolicy, Result, Role, Secret, SecretRequest, StorageInfo,
    schema::{Span, Time},
};
use space_git::Branch;

use crate::{
    Bucket, Idle, RecoverFrom, Timeline,
    settings::{Settings, Sizes},
};

macro_rules! requests {
    ($($item:item)*) => {
        $(
            #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
            #[serde(deny_unknown_fields)]
            $item
        )*
    };
}

requests! {
    pub(crate) struct Nothing {}

    pub(crate) struct Leave {
        #[serde(default)]
        pub(crate) detach: bool,
    }

    pub(crate) struct OnSandbox {
        /// Its name or its id.
        pub(crate) sandbox: Name,
    }

    pub(crate) struct Remove {
        /// Its name or its id.
        pub(crate) sandbox: Name,
        /// Removes it even if the work in its checkout cannot be saved.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub(crate) force: bool,
        /// The same, but keeps its disk as a checkpoint in that case.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub(crate) keep_disk: bool,
    }

    pub(crate) struct OnCheckpoint {
        pub(crate) checkpoint: CheckpointId,
    }

    pub(crate) struct OnTemplate {
        pub(crate) name: Name,
    }

    #[derive(Default)]
    #[serde(default)]
    pub(crate) struct Build {
        pub(crate) name: String,
        pub(crate) image: Option<String>,
        /// When the image's registry is asked. By default as the host's settings say.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub(crate) pull: Option<PullPolicy>,
        pub(crate) dockerfile: Option<PathBuf>,
        pub(crate) context: Option<PathBuf>,
        #[serde(rename = "build_args")]
        pub(crate) arguments: BTreeMap<String, String>,
        pub(crate) steps: Vec<Instruction>,
        pub(crate) expand_variables: bool,
        pub(crate) start: Option<String>,
        pub(crate) ready: Option<String>,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub(crate) ready_timeout: Option<Duration>,
        pub(crate) after_restore: Option<String>,
        #[serde(rename = "resources")]
        pub(crate) sizes: Sizes,
        #[serde(flatten)]
        pub(crate) access: Access,
    }

    #[serde(rename_all = "snake_case")]
    pub(crate) enum Instruction {
        Run(String),
        RunAs { user: String, line: String },
        Copy { from: PathBuf, to: PathBuf },
        Set(Settings),
    }

    pub(crate) struct SetPool {
        pub(crate) name: String,
        pub(crate) size: u32,
        pub(crate) max: Option<u32>,
        pub(crate) warm: Option<String>,
        #[serde(default, rename = "resources")]
        pub(crate) sizes: Sizes,
    }

    /// What can be chosen for a new sandbox, and changed later.
    #[derive(Default)]
    #[serde(default)]
    pub(crate) struct Choices {
        /// `None` removes a label.
        pub(crate) labels: BTreeMap<String, Option<String>>,
        pub(crate) timeline: Option<Timeline>,
        pub(crate) idle: Option<Idle>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub(crate) recover_from: Option<RecoverFrom>,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub(crate) lifetime: Option<Duration>,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub(crate) suspend_in: Option<Duration>,
    }

    #[serde(untagged, expecting = "a source: text, {archive} or {bucket, name}")]
    pub(crate) enum Source {
        Text(String),
        Archive { archive: PathBuf },
        Pushed { bucket: Bucket, name: String },
    }

    pub(crate) struct Create {
        pub(crate) source: Source,
        /// When the image's registry is asked. By default as the host's settings say.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub(crate) pull: Option<PullPolicy>,
        pub(crate) name: Option<String>,
        #[serde(rename = "idempotency_key")]
        pub(crate) key: Option<String>,
        pub(crate) durable: Option<bool>,
        #[serde(default, rename = "resources")]
        pub(crate) sizes: Sizes,
        #[serde(flatten)]
        pub(crate) settings: Settings,
        #[serde(flatten)]
        pub(crate) choices: Choices,
        #[serde(default)]
        pub(crate) cold_boot: bool,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub(crate) wait: Option<Duration>,
        #[serde(flatten)]
        pub(crate) access: Access,
        pub(crate) permissions: Option<Permissions>,
        #[serde(flatten)]
        pub(crate) checkout: Enlist,
    }

    #[derive(Default)]
    #[serde(default)]
    pub(crate) struct Enlist {
        pub(crate) workspace: Option<String>,
        pub(crate) branch: Option<String>,
        #[serde(with = "humantime_serde", rename = "save_work_every")]
        #[schemars(with = "Option<Span>")]
        pub(crate) save_every: Option<Duration>,
    }

    pub(crate) struct Update {
        pub(crate) sandbox: Name,
        #[serde(flatten)]
        pub(crate) choices: Choices,
        #[serde(default, rename = "resources")]
        pub(crate) sizes: Sizes,
    }

    pub(crate) struct Save {
        pub(crate) sandbox: Name,
        pub(crate) label: Option<String>,
        #[serde(default)]
        pub(crate) disk_only: bool,
    }

    #[derive(Copy)]
    #[serde(untagged, expecting = "a checkpoint's id or an RFC 3339 time")]
    pub(crate) enum When {
        Checkpoint(CheckpointId),
        Time(#[serde(with = "humantime_serde")] #[schemars(with = "Time")] SystemTime),
    }

    pub(crate) struct Rewind {
        pub(crate) sandbox: Name,
        pub(crate) to: When,
        #[serde(default)]
        pub(crate) discard: bool,
    }

    pub(crate) struct Fork {
        pub(crate) sandbox: Name,
        /// With a count, each name gets a number.
        pub(crate) count: Option<usize>,
        pub(crate) name: Option<String>,
        pub(crate) durable: Option<bool>,
        pub(crate) from: Option<When>,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub(crate) wait: Option<Duration>,
        #[serde(flatten)]
        pub(crate) choices: Choices,
        #[serde(flatten)]
        pub(crate) access: Access,
    }

    pub(crate) struct Export {
        pub(crate) sandbox: Name,
        pub(crate) path: PathBuf,
    }

    pub(crate) struct Push {
        pub(crate) sandbox: Name,
        pub(crate) bucket: Bucket,
    }

    #[derive(Default)]
    #[serde(default)]
    pub(crate) struct Access {
        pub(crate) policy: Option<Policy>,
        pub(crate) secrets: BTreeMap<String, Value>,
    }

    pub(crate) struct SetPolicy {
        pub(crate) sandbox: Name,
        pub(crate) policy: Policy,
    }

    #[serde(try_from = "String")]
    pub(crate) struct SecretName(pub(crate) String);

    pub(crate) struct OnSecret {
        pub(crate) sandbox: Name,
        pub(crate) secret: SecretName,
    }

    pub(crate) struct Bind {
        pub(crate) sandbox: Name,
        pub(crate) secret: SecretName,
        pub(crate) value: Value,
    }

    pub(crate) struct GrantSecret {
        pub(crate) sandbox: Name,
        pub(crate) secret: SecretName,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        #[serde(rename = "lifetime")]
        pub(crate) span: Option<Duration>,
    }

    pub(crate) struct OnLoan {
        pub(crate) sandbox: Name,
        pub(crate) loan: String,
    }

    pub(crate) struct Reply {
        pub(crate) approval: ApprovalId,
        pub(crate) answer: Answer,
    }

    #[derive(Default)]
    #[serde(default)]
    pub(crate) struct Attend {
        pub(crate) approvals: bool,
        pub(crate) secrets: bool,
        /// The reply waits, for up to 20 seconds, while these are the open questions.
        pub(crate) known: Option<BTreeSet<ApprovalId>>,
    }

    pub(crate) struct Provide {
        pub(crate) question: ApprovalId,
        /// With none, there is no such secret.
        pub(crate) value: Option<Value>,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub(crate) valid_for: Option<Duration>,
        pub(crate) error: Option<Error>,
    }

    pub(crate) struct CreateKey {
        pub(crate) role: Role,
        pub(crate) agent: Option<String>,
        pub(crate) label: Option<String>,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub(crate) lifetime: Option<Duration>,
    }

    pub(crate) struct OnKey {
        pub(crate) key: KeyId,
    }

    pub(crate) struct CreateToken {
        pub(crate) sandbox: Name,
        pub(crate) port: u16,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Span")]
        pub(crate) lifetime: Duration,
    }

    pub(crate) struct Audit {
        pub(crate) subject: Name,
        pub(crate) last: Option<usize>,
    }

    pub(crate) struct OnNode {
        pub(crate) node: Name,
    }

    pub(crate) struct OnAgent {
        pub(crate) agent: Name,
    }

    pub(crate) struct SetAgent {
        pub(crate) agent: Name,
        pub(crate) ceiling: Permissions,
    }

    pub(crate) struct OnGrant {
        pub(crate) grant: GrantId,
    }

    pub(crate) struct HandOff {
        pub(crate) sandbox: Name,
        pub(crate) to: String,
        pub(crate) only: Option<Permissions>,
        pub(crate) note: Option<String>,
        /// The name of a fork that passes in its place.
        pub(crate) fork: Option<String>,
    }

    pub(crate) struct OnWorkspace {
        pub(crate) workspace: Name,
    }

    #[derive(Default)]
    #[serde(default)]
    pub(crate) struct CreateWorkspace {
        pub(crate) workspace: String,
        pub(crate) upstream: Option<String>,
        pub(crate) token: Option<Value>,
        pub(crate) directory: Option<PathBuf>,
        /// Paths in the directory that come along even if they are ignored or credentials.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub(crate) include: Vec<PathBuf>,
    }

    pub(crate) struct OnWork {
        pub(crate) workspace: Name,
        pub(crate) sandbox: space_core::SandboxId,
    }

    pub(crate) struct Exchange {
        pub(crate) workspace: Name,
        pub(crate) branch: Branch,
        pub(crate) token: Option<Value>,
    }

    pub(crate) struct Submit {
        pub(crate) sandbox: Name,
        pub(crate) message: String,
    }

    pub(crate) struct KeepWork {
        pub(crate) sandbox: Name,
        pub(crate) branch: Branch,
    }

    pub(crate) struct OnNote {
        pub(crate) notebook: Name,
        pub(crate) key: String,
    }

    pub(crate) struct PutNote {
        pub(crate) notebook: String,
        pub(crate) key: String,
        pub(crate) text: String,
        #[serde(default)]
        pub(crate) tags: Vec<String>,
        pub(crate) if_version: Option<u64>,
    }

    #[derive(Default)]
    #[serde(default)]
    pub(crate) struct SearchNotes {
        pub(crate) text: String,
        pub(crate) notebooks: Vec<String>,
        pub(crate) tags: Vec<String>,
        pub(crate) limit: Option<u32>,
    }
}

impl Fork {
    pub(crate) fn of(sandbox: Name) -> Self {
        let (count, name, durable, from, wait, choices, access) = Default::default();
        Self { sandbox, count, name, durable, from, wait, choices, access }
    }
}

impl TryFrom<String> for SecretName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        match Secret::is_name(&name) {
            true => Ok(Self(name)),
            false => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{name:?} is not the name of a secret"),
            )
            .with_remedy("use letters, digits and _, as for a variable")),
        }
    }
}

/// A secret on its way to the runtime.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(rename = "Secret", with = "String")]
pub(crate) struct Value(pub(crate) Secret);

impl Serialize for Value {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(
            str::from_utf8(self.0.expose())
                .map_err(|_| serde::ser::Error::custom("a secret is not UTF-8"))?,
        )
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Self(String::deserialize(from)?.into()))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct About {
    pub(crate) isolation: IsolationInfo,
    pub(crate) storage: StorageInfo,
    pub(crate) release: String,
    /// Whom the request acts for.
    pub(crate) namespace: Name,
    pub(crate) agent: Option<Name>,
    pub(crate) role: Role,
    /// Whether it is a member of a cluster, where a session can be resumed.
    pub(crate) is_cluster: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Question {
    Approval(Approval),
    Secret { id: ApprovalId, request: SecretRequest },
}

impl Question {
    pub(crate) fn id(&self) -> ApprovalId {
        let (Self::Approval(Approval { id, .. }) | Self::Secret { id, .. }) = self;
        *id
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Awake {
    /// Differs whenever the sandbox has another VM.
    pub(crate) vm: String,
    #[serde(deserialize_with = "lenient")]
    pub(crate) settings: Arc<Settings>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "{T}OrError")]
pub(crate) enum Outcome<T> {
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

/// Reads a type of a request in a reply, where a field that a later release added is passed over.
pub(crate) fn lenient<'de, D, T>(from: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Default + Serialize + serde::de::DeserializeOwned,
{
    let (mut fields, known) =
        (serde_json::Map::deserialize(from)?, serde_json::json!(T::default()));
    fields.retain(|name, _| known.get(name).is_some());
    serde_json::from_value(fields.into()).map_err(serde::de::Error::custom)
}

/// A path that means the same to a runtime in another process.
pub(crate) fn absolute(path: impl Into<PathBuf>) -> PathBuf {
    let path = path.into();
    std::path::absolute(&path).unwrap_or(path)
}
