//! What operations are given.
//!
//! A request with an unknown field is refused, so that neither a typo nor an option of a newer client
//! is ignored. A field that a later release adds must therefore be left out while it has its default.
//!
//! Doc comments here become the OpenAPI document. The builders of `space-sandbox` explain the rest.
#![expect(missing_docs, reason = "each request is described by its row in the table")]

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{
    Answer, ApprovalId, CheckpointId, Error, ErrorKind, GrantId, KeyId, Name, Permissions, Policy,
    PullPolicy, Result, Role, Secret,
    git::Branch,
    schema::{Span, Time},
};

use crate::{
    settings::{Settings, Sizes},
    types::{Bucket, Idle, RecoverFrom, Timeline},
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
    pub struct Nothing {}

    pub struct Shutdown {
        #[serde(default)]
        pub detach: bool,
    }

    pub struct OnSandbox {
        /// Its name or its id.
        pub sandbox: Name,
    }

    pub struct Remove {
        /// Its name or its id.
        pub sandbox: Name,
        /// Removes it even if the work in its checkout cannot be saved.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub force: bool,
        /// The same, but keeps its disk as a checkpoint in that case.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub keep_disk: bool,
    }

    pub struct OnCheckpoint {
        pub checkpoint: CheckpointId,
    }

    pub struct OnTemplate {
        pub name: Name,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct Build {
        pub name: String,
        pub image: Option<String>,
        /// When the image's registry is asked. By default as the host's settings say.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub pull: Option<PullPolicy>,
        pub dockerfile: Option<PathBuf>,
        pub context: Option<PathBuf>,
        #[serde(rename = "build_args")]
        pub arguments: BTreeMap<String, String>,
        pub steps: Vec<Instruction>,
        pub expand_variables: bool,
        pub start: Option<String>,
        pub ready: Option<String>,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub ready_timeout: Option<Duration>,
        pub after_restore: Option<String>,
        /// They describe the template, and its sandboxes do not get them.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        pub labels: BTreeMap<String, String>,
        #[serde(rename = "resources")]
        pub sizes: Sizes,
        #[serde(flatten)]
        pub access: NetworkAccess,
    }

    #[serde(rename_all = "snake_case")]
    pub enum Instruction {
        Run(String),
        RunAs { user: String, line: String },
        Copy { from: PathBuf, to: PathBuf },
        Set(Settings),
    }

    pub struct SetPool {
        pub name: String,
        pub size: u32,
        pub max: Option<u32>,
        pub warm: Option<String>,
        #[serde(default, rename = "resources")]
        pub sizes: Sizes,
    }

    /// What can be chosen for a new sandbox, and changed later.
    #[derive(Default)]
    #[serde(default)]
    pub struct OptionChanges {
        /// `None` removes a label.
        pub labels: BTreeMap<String, Option<String>>,
        pub timeline: Option<Timeline>,
        pub idle: Option<Idle>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub recover_from: Option<RecoverFrom>,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub lifetime: Option<Duration>,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub suspend_in: Option<Duration>,
    }

    #[serde(untagged, expecting = "a source: text, {archive} or {bucket, name}")]
    pub enum Source {
        Text(String),
        Archive { archive: PathBuf },
        Pushed { bucket: Bucket, name: String },
    }

    pub struct Create {
        pub source: Source,
        /// When the image's registry is asked. By default as the host's settings say.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub pull: Option<PullPolicy>,
        pub name: Option<String>,
        #[serde(rename = "idempotency_key")]
        pub key: Option<String>,
        pub durable: Option<bool>,
        #[serde(default, rename = "resources")]
        pub sizes: Sizes,
        #[serde(flatten)]
        pub settings: Settings,
        #[serde(flatten)]
        pub choices: OptionChanges,
        #[serde(default)]
        pub cold_boot: bool,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub wait: Option<Duration>,
        #[serde(flatten)]
        pub access: NetworkAccess,
        pub permissions: Option<Permissions>,
        #[serde(flatten)]
        pub checkout: CheckoutOptions,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct CheckoutOptions {
        pub workspace: Option<String>,
        pub branch: Option<String>,
        #[serde(with = "humantime_serde", rename = "save_work_every")]
        #[schemars(with = "Option<Span>")]
        pub save_every: Option<Duration>,
        /// Whether the workspace, which came from a directory, is for this sandbox alone and goes with it.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub owns_workspace: bool,
    }

    pub struct Update {
        pub sandbox: Name,
        #[serde(flatten)]
        pub choices: OptionChanges,
        #[serde(default, rename = "resources")]
        pub sizes: Sizes,
    }

    pub struct TakeCheckpoint {
        pub sandbox: Name,
        pub label: Option<String>,
        #[serde(default)]
        pub disk_only: bool,
    }

    #[derive(Copy)]
    #[serde(untagged, expecting = "expected a checkpoint's id or an RFC 3339 time")]
    pub enum When {
        Checkpoint(CheckpointId),
        Time(#[serde(with = "humantime_serde")] #[schemars(with = "Time")] SystemTime),
    }

    pub struct Rewind {
        pub sandbox: Name,
        pub to: When,
        #[serde(default)]
        pub discard: bool,
    }

    pub struct Fork {
        pub sandbox: Name,
        /// With a count, each name gets a number.
        pub count: Option<usize>,
        pub name: Option<String>,
        pub durable: Option<bool>,
        pub from: Option<When>,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub wait: Option<Duration>,
        #[serde(flatten)]
        pub choices: OptionChanges,
        #[serde(flatten)]
        pub access: NetworkAccess,
    }

    pub struct Export {
        pub sandbox: Name,
        pub path: PathBuf,
    }

    pub struct Push {
        pub sandbox: Name,
        pub bucket: Bucket,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct NetworkAccess {
        pub policy: Option<Policy>,
        pub secrets: BTreeMap<String, SecretValue>,
    }

    pub struct SetPolicy {
        pub sandbox: Name,
        pub policy: Policy,
    }

    #[serde(try_from = "String")]
    pub struct SecretName(pub String);

    pub struct OnSecret {
        pub sandbox: Name,
        pub secret: SecretName,
    }

    pub struct BindSecret {
        pub sandbox: Name,
        pub secret: SecretName,
        pub value: SecretValue,
        /// Keeps it in the home, encrypted, so that it outlasts a restart of the runtime.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub store: bool,
    }

    pub struct GrantSecret {
        pub sandbox: Name,
        pub secret: SecretName,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        #[serde(rename = "lifetime")]
        pub span: Option<Duration>,
    }

    pub struct OnLoan {
        pub sandbox: Name,
        pub loan: String,
    }

    pub struct AnswerApproval {
        pub approval: ApprovalId,
        pub answer: Answer,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct AwaitQuestions {
        pub approvals: bool,
        pub secrets: bool,
        /// The reply waits, for up to 20 seconds, while these are the open questions.
        pub known: Option<BTreeSet<ApprovalId>>,
    }

    pub struct ProvideSecret {
        pub question: ApprovalId,
        /// With none, there is no such secret.
        pub value: Option<SecretValue>,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub valid_for: Option<Duration>,
        pub error: Option<Error>,
    }

    pub struct CreateKey {
        pub role: Role,
        pub agent: Option<String>,
        pub label: Option<String>,
        #[serde(default, with = "humantime_serde")]
        #[schemars(with = "Option<Span>")]
        pub lifetime: Option<Duration>,
    }

    pub struct OnKey {
        pub key: KeyId,
    }

    pub struct CreateToken {
        pub sandbox: Name,
        pub port: u16,
        #[serde(with = "humantime_serde")]
        #[schemars(with = "Span")]
        pub lifetime: Duration,
    }

    pub struct Audit {
        pub subject: Name,
        pub last: Option<usize>,
    }

    pub struct OnNode {
        pub node: Name,
    }

    pub struct OnAgent {
        pub agent: Name,
    }

    pub struct SetAgent {
        pub agent: Name,
        pub ceiling: Permissions,
    }

    pub struct OnGrant {
        pub grant: GrantId,
    }

    pub struct HandOff {
        pub sandbox: Name,
        pub to: String,
        pub only: Option<Permissions>,
        pub note: Option<String>,
        /// The name of a fork that passes in its place.
        pub fork: Option<String>,
    }

    pub struct OnWorkspace {
        pub workspace: Name,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct CreateWorkspace {
        pub workspace: String,
        pub upstream: Option<String>,
        pub token: Option<SecretValue>,
        pub directory: Option<PathBuf>,
        /// Paths in the directory that come along even if they are ignored or credentials.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub include: Vec<PathBuf>,
    }

    pub struct OnWork {
        pub workspace: Name,
        pub sandbox: space_core::SandboxId,
    }

    pub struct UpstreamBranch {
        pub workspace: Name,
        pub branch: Branch,
        pub token: Option<SecretValue>,
    }

    pub struct Submit {
        pub sandbox: Name,
        pub message: String,
    }

    pub struct KeepWork {
        pub sandbox: Name,
        pub branch: Branch,
    }

    pub struct OnNote {
        pub notebook: Name,
        pub key: String,
    }

    pub struct PutNote {
        pub notebook: String,
        pub key: String,
        pub text: String,
        #[serde(default)]
        pub tags: Vec<String>,
        pub if_version: Option<u64>,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct SearchNotes {
        pub text: String,
        pub notebooks: Vec<String>,
        pub tags: Vec<String>,
        pub limit: Option<u32>,
    }
}

impl Fork {
    /// One fork of the present, with no option set.
    pub fn of(sandbox: Name) -> Self {
        Self {
            sandbox,
            count: None,
            name: None,
            durable: None,
            from: None,
            wait: None,
            choices: OptionChanges::default(),
            access: NetworkAccess::default(),
        }
    }
}

impl Create {
    /// A sandbox from `source`, with no option set.
    pub fn of(source: Source) -> Self {
        Self {
            source,
            pull: None,
            name: None,
            key: None,
            durable: None,
            sizes: Sizes::default(),
            settings: Settings::default(),
            choices: OptionChanges::default(),
            cold_boot: false,
            wait: None,
            access: NetworkAccess::default(),
            permissions: None,
            checkout: CheckoutOptions::default(),
        }
    }
}

impl Build {
    /// Each path of the runtime's host that it reads, apart from its image.
    pub fn host_paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let copies = self.steps.iter_mut().filter_map(|step| match step {
            Instruction::Copy { from, .. } => Some(from),
            _ => None,
        });
        self.dockerfile.iter_mut().chain(&mut self.context).chain(copies)
    }

    /// Whether it reads files of the runtime's host.
    pub fn reads_host_files(&self) -> bool {
        let copies = self.steps.iter().any(|step| matches!(step, Instruction::Copy { .. }));
        copies || self.dockerfile.is_some()
    }
}

/// The kind and the path of an image in a file of the host, such as `tar:FILE`.
pub fn image_file(source: &str) -> Option<(&str, &str)> {
    source.split_once(':').filter(|(kind, _)| ["tar", "oci", "docker-archive"].contains(kind))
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
pub struct SecretValue(pub Secret);

impl Serialize for SecretValue {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(
            str::from_utf8(self.0.expose())
                .map_err(|_| serde::ser::Error::custom("a secret is not UTF-8"))?,
        )
    }
}

impl<'de> Deserialize<'de> for SecretValue {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        // The error of a parser would quote the value.
        let text =
            String::deserialize(from).map_err(|_| serde::de::Error::custom("a secret is not text"));
        Ok(Self(text?.into()))
    }
}
