//! Stores the hashes of API keys, and signs the tokens that lead into one sandbox.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, SystemTime},
};

use aws_lc_rs::hmac;
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use space_core::{
    Digest, Document, Error, ErrorKind, KeyId, Name, Result, Role, SandboxId, lock, random,
};

use tokio_util::sync::CancellationToken;

use super::Caller;
use crate::{
    Key, NewKey,
    api::requests::{CreateKey, CreateToken, Nothing, OnKey},
    limits::from_now,
    stored,
};

pub(super) const KEY: &str = "key";
pub(super) const SIGNER: &str = "signer";
const MAX_KEYS: usize = 4096;
const MAX_LABEL: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Issued {
    pub(crate) key: Key,
    /// A key is 160 random bits, so a slow hash would add nothing.
    hash: Digest,
    #[serde(skip)]
    revoked: CancellationToken,
}

fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}

impl Issued {
    fn works(&self) -> bool {
        !self.revoked.is_cancelled() && !has_passed(self.key.expires)
    }
}

#[derive(Serialize, Deserialize)]
struct Signer {
    secret: [u8; 32],
}

#[derive(Debug, Default)]
pub(super) struct Keyring {
    by_hash: Mutex<HashMap<Digest, Arc<Issued>>>,
    /// Made for the first token.
    signer: OnceLock<hmac::Key>,
    /// Whether it takes no key but the one that it was made with.
    is_closed: bool,
}

impl Keyring {
    /// That of a node, which lets control planes in and nobody else.
    #[cfg(feature = "cluster")]
    pub(super) fn only(secret: &str) -> Result<Self> {
        let (agent, label, expires) = Default::default();
        let (id, namespace) = (KeyId::from_bytes([0; 8]), Name::default().to_string());
        let key = Key {
            id,
            namespace,
            role: Role::Admin,
            agent,
            label,
            created: SystemTime::now(),
            expires,
        };
        let issued = Issued { key, hash: stored::digest(&secret)?, revoked: Default::default() };
        let by_hash = Mutex::new([(issued.hash, issued.into())].into());
        Ok(Self { by_hash, is_closed: true, ..Self::default() })
    }

    pub(super) fn absorb(&self, document: &Document) -> Result<()> {
        let mut keys = lock(&self.by_hash);
        if self.is_closed {
            return Ok(());
        } else if document.kind == SIGNER {
            let signer = stored::content::<Signer>(document)?;
            signer.map(|it| self.signer.set(hmac::Key::new(hmac::HMAC_SHA256, &it.secret)));
        } else if let Some(issued) = stored::content::<Issued>(document)? {
            keys.entry(issued.hash).or_insert(issued.into());
        } else {
            let id: KeyId = document.id.parse()?;
            keys.extract_if(|_, it| it.key.id == id).for_each(|(_, it)| it.revoked.cancel());
        }
        Ok(())
    }
}

/// Where in a sandbox a token leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// To one port.
    Port(u16),
    /// To every port.
    Ports,
    /// To its commands and files too.
    Guest,
}

/// What a token says. It acts as its maker, so it goes with the maker's key or hold.
#[derive(Serialize, Deserialize)]
struct Claims {
    format: u8,
    namespace: Name,
    agent: Option<Name>,
    /// The hash of the key.
    key: Option<Digest>,
    sandbox: SandboxId,
    scope: Scope,
    #[serde(with = "humantime_serde")]
    expires: Option<SystemTime>,
}

/// What a client has shown.
#[derive(Clone, Debug, Default)]
pub(crate) struct Proof {
    pub(crate) key: Option<Arc<Issued>>,
    expires: Option<SystemTime>,
}

impl Proof {
    /// Waits until it is revoked or has expired.
    pub(crate) async fn lapsed(&self) {
        let revoked = self.key.as_ref().map(|key| key.revoked.clone()).unwrap_or_default();
        let left = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
        let _ = tokio::time::timeout(self.expires.map_or(Duration::MAX, left), revoked.cancelled())
            .await;
    }
}

fn refused(what: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, format!("the {what} is wrong, expired or revoked"))
}

impl Caller {
    /// An agent is never more than that, whoever acts as it.
    pub(crate) fn role(&self) -> Role {
        if self.agent.is_some() { self.role.min(Role::Agent) } else { self.role }
    }

    pub(crate) fn require(&self, least: Role) -> Result<()> {
        if self.role() >= least {
            return Ok(());
        }
        let needed = match least {
            Role::Admin => "an admin, the operator of the host",
            Role::Operator => "the operator",
            _ => "an agent or the operator",
        };
        let actual = match &self.agent {
            Some(agent) => format!("the agent {agent}"),
            None => format!("a key with the role {}", self.role),
        };
        let message = format!("that is for {needed}, and this is {actual}");
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }

    fn working_key(&self, hash: &Digest) -> Option<Arc<Issued>> {
        lock(&self.keyring.by_hash).get(hash).filter(|key| key.works()).cloned()
    }

    /// Whoever has this key.
    pub(crate) fn with_key(&self, secret: &str) -> Result<Self> {
        let issued = self.working_key(&stored::digest(&secret)?).ok_or_else(|| refused("key"))?;
        let Key { namespace, role, agent, expires, .. } = &issued.key;
        Ok(Self {
            namespace: namespace.parse()?,
            agent: agent.as_deref().map(str::parse).transpose()?,
            role: *role,
            proof: Proof { expires: *expires, key: Some(issued.clone()) },
            ..self.clone()
        })
    }

    /// Whoever made this token, and where it leads.
    pub(crate) fn with_token(&self, token: &str) -> Result<(Self, SandboxId, Scope)> {
        let check = || {
            let (claims, tag) = token.split_once('.')?;
            let [claims, tag] = [claims, tag].map(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
            hmac::verify(self.keyring.signer.get()?, claims.as_ref()?, &tag?).ok()?;
            let Claims { format: 1, namespace, agent, key, sandbox, scope, expires } =
                serde_json::from_slice(&claims?).ok()?
            else {
                return None;
            };
            let key = match key {
                Some(hash) => Some(self.working_key(&hash)?),
                None => None,
            };
            let (role, proof) = (Role::Agent, Proof { key, expires });
            let caller = Self { namespace, agent, role, proof, ..self.clone() };
            (!has_passed(expires)).then_some((caller, sandbox, scope))
        };
        check().ok_or_else(|| refused("token"))
    }

    fn expiry(&self, lifetime: Option<Duration>) -> Option<SystemTime> {
        lifetime.and_then(from_now).into_iter().chain(self.proof.expires).min()
    }

    pub(crate) async fn sign(
        &self,
        sandbox: &Name,
        scope: Scope,
        lifetime: Option<Duration>,
    ) -> Result<String> {
        let (namespace, agent) = (self.namespace.clone(), self.agent.clone());
        let (key, expires) = (self.proof.key.as_ref().map(|key| key.hash), self.expiry(lifetime));
        self.require(Role::Agent)?;
        let sandbox = self.find_record(sandbox).await?.id;
        let claims = Claims { format: 1, namespace, agent, key, sandbox, scope, expires };
        let claims = serde_json::to_vec(&claims).map_err(std::io::Error::from)?;
        if self.keyring.signer.get().is_none() {
            let signer = Signer { secret: random() };
            let _turn = self.turn_to_make(stored::digest(&SIGNER)?).await;
            match self.store(Document::new(SIGNER, "tokens", 1, stored::encode(&signer)?)).await {
                Err(error) if error.kind() == ErrorKind::Conflict => self.refresh().await?,
                stored => stored?,
            }
        }
        let unsigned = || Error::new(ErrorKind::Unsupported, "tokens come from a control plane");
        let tag = hmac::sign(self.keyring.signer.get().ok_or_else(unsigned)?, &claims);
        Ok([&claims, tag.as_ref()].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join("."))
    }

    pub(crate) async fn create_token(self, request: CreateToken) -> Result<String> {
        self.sign(&request.sandbox, Scope::Port(request.port), Some(request.lifetime)).await
    }

    /// The namespace's keys that `is_meant`, whether they work or not.
    fn issued(&self, is_meant: impl Fn(&Issued) -> bool) -> Vec<Arc<Issued>> {
        let all = lock(&self.keyring.by_hash);
        let own = all.values().filter(|it| it.key.namespace == self.namespace.as_str());
        own.filter(|it| is_meant(it)).cloned().collect()
    }

    fn manages(&self, key: &Key) -> bool {
        self.role() == Role::Admin || key.role < self.role()
    }

    /// They stop working before that is stored, and even if it cannot be.
    pub(super) async fn discard_keys(&self, is_meant: impl Fn(&Issued) -> bool) -> Result<usize> {
        let keys = self.issued(is_meant);
        keys.iter().for_each(|it| it.revoked.cancel());
        for it in &keys {
            self.store(Document::new(KEY, it.key.id, 1, "")).await?;
        }
        Ok(keys.len())
    }

    pub(crate) async fn create_key(self, request: CreateKey) -> Result<NewKey> {
        let CreateKey { role, agent, label, lifetime } = request;
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidInput, message));
        self.require(if role < Role::Operator { Role::Operator } else { Role::Admin })?;
        if (role == Role::Agent) != agent.is_some() {
            return invalid("a key names an agent if, and only if, its role is agent".into());
        } else if label.as_ref().is_some_and(|label| label.len() > MAX_LABEL) {
            return invalid(format!("a label has at most {MAX_LABEL} bytes"));
        }
        // An agent is not removed meanwhile.
        let _turn = self.turn_to_make(stored::digest(&super::agents::AGENT)?).await;
        if let Some(agent) = &agent {
            lock(&self.roster).ceiling(&self.namespace, agent)?;
        }
        self.discard_keys(|it| !it.works()).await?;
        if self.issued(|_| true).len() >= MAX_KEYS {
            let message = format!("a namespace has at most {MAX_KEYS} keys");
            return Err(Error::new(ErrorKind::QuotaExceeded, message));
        }
        let key = Key {
            id: KeyId::from_bytes(random()),
            namespace: self.namespace.to_string(),
            role,
            agent,
            label,
            created: SystemTime::now(),
            expires: self.expiry(lifetime),
        };
        let secret = format!("e2b_{}", &Digest::from_bytes(random()).hex()[..40]);
        let (hash, revoked) = (stored::digest(&secret)?, CancellationToken::new());
        let issued = Issued { key: key.clone(), hash, revoked };
        self.store(Document::new(KEY, key.id, 1, stored::encode(&issued)?)).await?;
        Ok(NewKey { key, secret })
    }

    pub(crate) async fn keys(self, _: Nothing) -> Result<Vec<Key>> {
        let keys = self.issued(|it| it.works() && self.manages(&it.key));
        let mut keys: Vec<_> = keys.iter().map(|it| it.key.clone()).collect();
        keys.sort_by_key(|key| key.created);
        Ok(keys)
    }

    pub(crate) async fn revoke_key(self, OnKey { key }: OnKey) -> Result<()> {
        match self.discard_keys(|it| it.key.id == key && self.manages(&it.key)).await? {
            0 => Err(Error::new(ErrorKind::NotFound, format!("there is no key {key} to revoke"))),
            _ => Ok(()),
        }
    }
}
