//! Stores the hashes of API keys, and signs the tokens that give access to one sandbox.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, SystemTime},
};

use aws_lc_rs::hmac;
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use space_api::{
    Caller, KeyProof, Proof, Scope,
    requests::CreateKey,
    types::{Key, KeyFields, NewKey, NewKeyFields, from_now},
};
use space_core::{
    Digest, Document, Error, ErrorKind, KeyId, Name, Result, Role, SandboxId, lock, now, random,
};
use tokio_util::sync::CancellationToken;

use super::{Access, SandboxDirectory};
use crate::{
    documents::{Documents, Subscriber},
    stored,
};

const KEY: &str = "key";
const SIGNER: &str = "signer";
const MAX_KEYS: usize = 4096;
const MAX_LABEL: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
struct StoredKey {
    key: Key,
    /// A key is 160 random bits, so a slow hash would add nothing.
    hash: Digest,
    #[serde(skip)]
    revoked: CancellationToken,
}

fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= now())
}

impl StoredKey {
    fn new(key: Key, secret: &str) -> Result<Self> {
        Ok(Self { key, hash: stored::digest(&secret)?, revoked: CancellationToken::new() })
    }

    fn works(&self) -> bool {
        !self.revoked.is_cancelled() && !has_passed(self.key.expires)
    }

    fn proof(&self) -> KeyProof {
        KeyProof { id: self.key.id, hash: self.hash, revoked: self.revoked.clone() }
    }
}

#[derive(Serialize, Deserialize)]
struct Signer {
    secret: [u8; 32],
}

/// A token's payload. The token acts as its issuer, and is void once the issuer's key or grant is.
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

/// The API keys of every namespace.
#[derive(Debug)]
pub struct Keys {
    by_hash: Mutex<HashMap<Digest, Arc<StoredKey>>>,
    /// Made for the first token.
    signer: OnceLock<hmac::Key>,
    making_signer: tokio::sync::Mutex<()>,
    documents: Arc<Documents>,
    access: Arc<Access>,
    sandboxes: Arc<SandboxDirectory>,
}

impl Subscriber for Keys {
    fn apply(&self, document: &Document) -> Result<()> {
        let mut keys = lock(&self.by_hash);
        if document.kind == SIGNER {
            let signer = stored::content::<Signer>(document)?;
            signer.map(|it| self.signer.set(hmac::Key::new(hmac::HMAC_SHA256, &it.secret)));
        } else if let Some(key) = stored::content::<StoredKey>(document)? {
            keys.entry(key.hash).or_insert(key.into());
        } else {
            let id: KeyId = document.id.parse()?;
            keys.extract_if(|_, it| it.key.id == id).for_each(|(_, it)| it.revoked.cancel());
        }
        Ok(())
    }
}

fn refused(what: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, format!("the {what} is wrong, expired or revoked"))
}

/// The expiry of a new key or token, capped at the expiry of the caller's own key.
fn expiry(caller: &Caller, lifetime: Option<Duration>) -> Option<SystemTime> {
    lifetime.and_then(from_now).into_iter().chain(caller.proof.expires).min()
}

fn manages(caller: &Caller, key: &Key) -> bool {
    caller.role() == Role::Admin || key.role < caller.role()
}

impl Keys {
    /// If `only_key` is set, it is the only key accepted (as an admin key), and tokens are refused.
    pub(crate) fn new(
        documents: &Arc<Documents>,
        access: Arc<Access>,
        sandboxes: Arc<SandboxDirectory>,
        only_key: Option<&str>,
    ) -> Result<Arc<Self>> {
        let keys = Arc::new(Self {
            by_hash: Mutex::default(),
            signer: OnceLock::new(),
            making_signer: Default::default(),
            documents: documents.clone(),
            access,
            sandboxes,
        });
        let Some(secret) = only_key else {
            documents.subscribe(KEY, &keys);
            documents.subscribe(SIGNER, &keys);
            return Ok(keys);
        };
        let key = KeyFields {
            id: KeyId::from_bytes([0; 8]),
            namespace: Name::default().to_string(),
            role: Role::Admin,
            agent: None,
            label: None,
            created: now(),
            expires: None,
        };
        let key = StoredKey::new(key.build(), secret)?;
        lock(&keys.by_hash).insert(key.hash, key.into());
        Ok(keys)
    }

    fn working_key(&self, hash: &Digest) -> Option<Arc<StoredKey>> {
        lock(&self.by_hash).get(hash).filter(|key| key.works()).cloned()
    }

    /// Authenticates an API key, and returns `caller` with that key's identity.
    pub fn with_key(&self, caller: &Caller, secret: &str) -> Result<Caller> {
        let found = self.working_key(&stored::digest(&secret)?).ok_or_else(|| refused("key"))?;
        let Key { namespace, role, agent, expires, .. } = &found.key;
        Ok(Caller {
            namespace: namespace.parse()?,
            agent: agent.as_deref().map(str::parse).transpose()?,
            key_role: *role,
            proof: Proof { expires: *expires, key: Some(found.proof()) },
            ..caller.clone()
        })
    }

    /// Verifies a token, and returns its issuer's identity and the sandbox and scope that it covers.
    pub fn with_token(&self, caller: &Caller, token: &str) -> Result<(Caller, SandboxId, Scope)> {
        let check = || {
            let (claims, tag) = token.split_once('.')?;
            let [claims, tag] = [claims, tag].map(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
            hmac::verify(self.signer.get()?, claims.as_ref()?, &tag?).ok()?;
            let Claims { format: 1, namespace, agent, key, sandbox, scope, expires } =
                serde_json::from_slice(&claims?).ok()?
            else {
                return None;
            };
            let key = match key {
                Some(hash) => Some(self.working_key(&hash)?.proof()),
                None => None,
            };
            let proof = Proof { key, expires };
            let maker = Caller { namespace, agent, key_role: Role::Agent, proof, ..caller.clone() };
            (!has_passed(expires)).then_some((maker, sandbox, scope))
        };
        check().ok_or_else(|| refused("token"))
    }

    /// Makes a token for a sandbox that the caller holds.
    pub(crate) async fn sign(
        &self,
        caller: &Caller,
        sandbox: &Name,
        scope: Scope,
        lifetime: Option<Duration>,
    ) -> Result<String> {
        caller.require(Role::Agent)?;
        let claims = Claims {
            format: 1,
            namespace: caller.namespace.clone(),
            agent: caller.agent.clone(),
            key: caller.proof.key.as_ref().map(|key| key.hash),
            sandbox: self.sandboxes.find(caller, sandbox).await?.id,
            scope,
            expires: expiry(caller, lifetime),
        };
        let claims = serde_json::to_vec(&claims).map_err(std::io::Error::from)?;
        let tag = hmac::sign(self.signer().await?, &claims);
        Ok([&claims, tag.as_ref()].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join("."))
    }

    async fn signer(&self) -> Result<&hmac::Key> {
        if self.signer.get().is_none() {
            let _making = self.making_signer.lock().await;
            let body = stored::encode(&Signer { secret: random() })?;
            match self.documents.store(Document::new(SIGNER, "tokens", 1, body)).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    self.documents.refresh().await?
                }
                stored => stored?,
            }
        }
        let unsigned = || Error::new(ErrorKind::Unsupported, "tokens come from a control plane");
        self.signer.get().ok_or_else(unsigned)
    }

    /// The keys of a namespace that pass `filter`, whether they work or not.
    fn matching(
        &self,
        namespace: &Name,
        filter: impl Fn(&StoredKey) -> bool,
    ) -> Vec<Arc<StoredKey>> {
        let all = lock(&self.by_hash);
        let own = all.values().filter(|it| it.key.namespace == namespace.as_str());
        own.filter(|it| filter(it)).cloned().collect()
    }

    /// Revokes the keys in memory first, so that they stop working even if the write fails.
    async fn discard(&self, keys: Vec<Arc<StoredKey>>) -> Result<()> {
        keys.iter().for_each(|it| it.revoked.cancel());
        for it in keys {
            self.documents.store(Document::new(KEY, it.key.id, 1, "")).await?;
        }
        Ok(())
    }

    pub(super) async fn revoke_all_of(&self, namespace: &Name, agent: &str) -> Result<()> {
        self.discard(self.matching(namespace, |it| it.key.agent.as_deref() == Some(agent))).await
    }

    pub(crate) async fn create(&self, caller: &Caller, request: CreateKey) -> Result<NewKey> {
        let CreateKey { role, agent, label, lifetime } = request;
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidInput, message));
        caller.require(if role < Role::Operator { Role::Operator } else { Role::Admin })?;
        if (role == Role::Agent) != agent.is_some() {
            return invalid("a key names an agent if, and only if, its role is agent".into());
        } else if label.as_ref().is_some_and(|label| label.len() > MAX_LABEL) {
            return invalid(format!("a label has at most {MAX_LABEL} bytes"));
        }
        let namespace = &caller.namespace;
        let _agent_stays = self.access.changing_agents.lock().await;
        if let Some(agent) = &agent {
            self.access.ceiling(namespace, agent)?;
        }
        self.discard(self.matching(namespace, |it| !it.works())).await?;
        if self.matching(namespace, |_| true).len() >= MAX_KEYS {
            let message = format!("a namespace has at most {MAX_KEYS} keys");
            return Err(Error::new(ErrorKind::QuotaExceeded, message));
        }
        let key = KeyFields {
            id: KeyId::from_bytes(random()),
            namespace: namespace.to_string(),
            role,
            agent,
            label,
            created: now(),
            expires: expiry(caller, lifetime),
        }
        .build();
        let secret = format!("e2b_{}", &Digest::from_bytes(random()).hex()[..40]);
        let body = stored::encode(&StoredKey::new(key.clone(), &secret)?)?;
        self.documents.store(Document::new(KEY, key.id, 1, body)).await?;
        Ok(NewKeyFields { key, secret }.build())
    }

    pub(crate) fn list(&self, caller: &Caller) -> Vec<Key> {
        let keys = self.matching(&caller.namespace, |it| it.works() && manages(caller, &it.key));
        let mut keys: Vec<_> = keys.iter().map(|it| it.key.clone()).collect();
        keys.sort_by_key(|key| key.created);
        keys
    }

    pub(crate) async fn revoke(&self, caller: &Caller, id: KeyId) -> Result<()> {
        let keys =
            self.matching(&caller.namespace, |it| it.key.id == id && manages(caller, &it.key));
        if keys.is_empty() {
            return Err(Error::new(ErrorKind::NotFound, format!("there is no key {id} to revoke")));
        }
        self.discard(keys).await
    }
}
