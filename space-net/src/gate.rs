//! The per-sandbox part of the gateway.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use space_core::{
    Approver, Aspect, Attempt, Error, ErrorKind, Result, Secret, SecretRequest, lock, random,
};
use tokio::sync::{Semaphore, watch};

use crate::{
    Decision, Gateway, Grant, Masks, Outcome, Rights, Subject,
    audit::Log,
    cache::Cache,
    masks::GateMasks,
    refusal::Refusal,
    rules::{GateState, Rules},
};

/// How many connections a sandbox may have to the gateway, and the gateway to servers on its behalf.
pub const MAX_CONNECTIONS: usize = 512;
pub(crate) const MAX_REQUESTS: usize = 1024;
pub(crate) const MAX_APPROVALS: usize = 32;
/// How many request bodies may be buffered at once for inspection.
const MAX_BODIES: usize = 48;
const MAX_SECRET: usize = 16 << 10;
/// A TLS passthrough tunnel hides pending requests, so it counts as active this long (an LLM can be slow).
const TUNNEL_IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const LINGER: Duration = Duration::from_secs(2);

/// One sandbox's egress state. It outlives the sandbox's VMs, so a rewind does not roll it back.
///
/// Each change applies at once, and cuts the connections that it no longer permits.
#[derive(Debug)]
pub struct Gate {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) subject: Subject,
    pub(crate) approver: Arc<dyn Approver>,
    pub(crate) held: watch::Sender<Arc<GateState>>,
    pub(crate) sockets: Arc<Semaphore>,
    pub(crate) exchanges: Arc<Semaphore>,
    pub(crate) approvals: Semaphore,
    pub(crate) bodies: Arc<Semaphore>,
    pub(crate) requests: AtomicUsize,
    pub(crate) tunnels: AtomicUsize,
    pub(crate) connections: Semaphore,
    last_traffic: Mutex<Option<Instant>>,
    lacked_secret: OnceLock<String>,
    cache: Cache,
    log: Log,
}

impl Gate {
    /// A gate that allows nothing yet.
    pub fn new(gateway: Arc<Gateway>, subject: Subject, approver: Arc<dyn Approver>) -> Arc<Self> {
        Arc::new(Self {
            log: Log::new(gateway.log_path(&subject.namespace, &subject.log)),
            gateway,
            subject,
            approver,
            held: watch::Sender::default(),
            sockets: Semaphore::new(MAX_CONNECTIONS).into(),
            exchanges: Semaphore::new(MAX_REQUESTS).into(),
            approvals: Semaphore::new(MAX_APPROVALS),
            bodies: Semaphore::new(MAX_BODIES).into(),
            requests: AtomicUsize::new(0),
            tunnels: AtomicUsize::new(0),
            connections: Semaphore::new(MAX_CONNECTIONS),
            last_traffic: Mutex::default(),
            lacked_secret: OnceLock::new(),
            cache: Cache::default(),
        })
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut GateState)) {
        self.held.send_modify(|held| change(Arc::make_mut(held)));
    }

    /// The first secret whose value was missing or could not be fetched, so that a request was denied.
    pub fn lacked_secret(&self) -> Option<&str> {
        self.lacked_secret.get().map(String::as_str)
    }

    /// Whose gate it is.
    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    /// Its policy.
    pub fn policy(&self) -> Arc<space_core::Policy> {
        self.held.borrow().rights.policy.clone()
    }

    /// Replaces what it permits.
    pub fn set_rights(&self, rights: &Rights) {
        if self.held.borrow().rights != *rights {
            self.change(|held| held.rights = rights.clone());
        }
    }

    /// Sets what a provider of secrets is told about the sandbox. If that changes, what the provider
    /// has given is fetched again.
    pub fn set_holder(&self, agent: Option<&str>, labels: &BTreeMap<String, String>) {
        let held = self.held.borrow().clone();
        if held.agent.as_deref() != agent || held.labels != *labels {
            self.change(|held| {
                held.agent = agent.map(String::from);
                held.labels.clone_from(labels);
            });
            self.cache.clear();
        }
    }

    /// Sets the masks of its lineage. Call this before the gate sends a secret.
    pub fn set_masks(&self, masks: Arc<Masks>) {
        self.change(|held| held.masks.lineage = masks);
    }

    /// Sets the masks that all gates of its namespace share. Call this before it gets a connection.
    pub fn set_namespace_masks(&self, masks: Arc<Masks>) {
        self.change(|held| held.masks.namespace = masks);
    }

    /// The masks of its lineage.
    pub fn masks(&self) -> Arc<Masks> {
        self.all_masks().lineage
    }

    pub(crate) fn all_masks(&self) -> GateMasks {
        self.held.borrow().masks.clone()
    }

    /// What it permits now.
    pub fn rights(&self) -> Rights {
        self.held.borrow().rights.clone()
    }

    /// See [`Rights::check`].
    pub fn permits(&self, aspect: Aspect, name: &str) -> Result<(), String> {
        self.held.borrow().rights.check(aspect, name)
    }

    /// Waits until the gate's bounds change.
    pub fn rebound(&self) -> impl Future<Output = ()> + use<> {
        let mut held = self.held.subscribe();
        let bounds = self.held.borrow().rights.bounds.clone();
        async move { drop(held.wait_for(|held| held.rights.bounds != bounds).await) }
    }

    /// For a hand-off: ends loans, closes approved connections, and wipes the values of revoked secrets.
    pub fn change_hands(&self) {
        self.change(|GateState { rights, loans, values, term, .. }| {
            values.retain(|name, _| rights.grants.get(name) != Some(&Grant::Revoked));
            (*loans, *term) = (Default::default(), *term + 1);
        });
    }

    /// Writes an audit entry for an action other than network traffic.
    pub fn log(&self, action: String, outcome: Outcome, reason: impl ToString) -> Result<()> {
        let mut attempt = Attempt::default();
        attempt.action = Some(action);
        let logged = self.record(&crate::audit::decision(&attempt, outcome, reason.to_string()));
        logged.map_err(|refusal| Error::new(ErrorKind::Io, refusal.reason))
    }

    /// Refuses a secret from now on, ends its loans, and wipes its value. Its masks stay, as a
    /// server may still echo it.
    pub fn revoke(&self, name: &str) {
        self.change(|held| {
            held.rights.grants.insert(name.into(), Grant::Revoked);
            held.loans.retain(|_, lent| lent != name);
            held.values.remove(name);
        });
        self.forget(name);
    }

    /// Gives it a secret of its own, which is kept in memory alone.
    pub fn bind(&self, name: &str, value: Secret) -> Result<()> {
        Self::check(name, &value)?;
        self.change(|held| {
            held.rights.own.insert(name.into());
            held.values.insert(name.into(), value);
        });
        Ok(())
    }

    /// Whether this can be a secret.
    pub fn check(name: &str, value: &Secret) -> Result<()> {
        let fault = match value.expose() {
            _ if !Secret::is_name(name) => "needs a name of letters, digits and _",
            [] => "is empty",
            value if value.len() > MAX_SECRET => "is over 16 KiB",
            value if value.iter().any(u8::is_ascii_control) => {
                "has a line break or another control character"
            }
            _ => return Ok(()),
        };
        Err(Error::new(
            ErrorKind::InvalidInput,
            format!("the secret {} {fault}", name.escape_default()),
        ))
    }

    /// The secrets that are its own.
    pub fn bound(&self) -> Vec<(String, Secret)> {
        self.held.borrow().values.clone().into_iter().collect()
    }

    /// Grants a secret until the loan with the returned id is ended.
    pub fn lend(&self, name: &str) -> u64 {
        let id = u64::from_ne_bytes(random());
        self.change(|held| _ = held.loans.insert(id, name.into()));
        id
    }

    /// Ends a loan, unless it has ended.
    pub fn end_loan(&self, id: u64) {
        self.change(|held| _ = held.loans.remove(&id));
    }

    /// Whether the sandbox is talking to a server, or may be waiting for one.
    pub fn is_busy(&self) -> bool {
        let quiet = if self.tunnels.load(Relaxed) > 0 { TUNNEL_IDLE_TIMEOUT } else { LINGER };
        self.requests.load(Relaxed) > 0
            || lock(&self.last_traffic).is_some_and(|last| last.elapsed() < quiet)
    }

    pub(crate) fn touch(&self) {
        *lock(&self.last_traffic) = Some(Instant::now());
    }

    pub(crate) fn rules(&self) -> Rules<'_> {
        let settings = self.gateway.settings.borrow().clone();
        let held = self.held.borrow().clone();
        Rules { gateway: &self.gateway, settings, held }
    }

    /// Looks up a secret: first in the sandbox, then in the configured sources, then from the provider.
    pub(crate) async fn secret(&self, name: &str, host: &str) -> Result<Secret, Refusal> {
        self.gateway.check_lease().map_err(|error| Refusal::failed(error.to_string()))?;
        let Rules { settings, held, .. } = self.rules();
        let mut request =
            SecretRequest::new(name, self.subject.namespace.as_str(), self.subject.sandbox, host);
        request.agent.clone_from(&held.agent);
        request.labels.clone_from(&held.labels);
        let sources = &settings.network.secrets;
        let has_source = sources.0.get(name).is_some_and(|it| it.serves(&request.namespace));
        let fetched = match (held.values.get(name), &self.gateway.credentials) {
            (own, _) if own.is_some() || held.rights.own.contains(name) => Ok(own.cloned()),
            _ if has_source => settings.cache.get(sources, &request, "").await,
            (_, Some(provider)) => {
                // A fetch for the last holder may still be under way.
                let scope = format!("{host} {:?}", (&held.agent, &held.labels));
                self.cache.get(&**provider, &request, &scope).await
            }
            (_, None) => Ok(None),
        };
        let failed = |error| {
            Refusal::failed(format!("the secret {name} could not be fetched")).because(error)
        };
        if !matches!(fetched, Ok(Some(_))) {
            self.lacked_secret.get_or_init(|| name.into());
        }
        let secret = fetched.map_err(failed)?.ok_or_else(|| {
            Refusal::forbidden(format!(
                "the secret {name} has no value: the sandbox's owner must set one"
            ))
        })?;
        Self::check(name, &secret).inspect_err(|_| self.forget(name)).map_err(failed)?;
        Ok(secret)
    }

    /// Makes the next request fetch a secret anew.
    pub(crate) fn forget(&self, name: &str) {
        self.cache.forget(name);
        self.gateway.settings.borrow().cache.forget(name);
    }

    /// Writes an audit entry. If that fails, the request must be denied.
    pub(crate) fn record(&self, decision: &Decision) -> Result<(), Refusal> {
        let Decision { attempt, outcome, reason, secrets, .. } = decision;
        let sandbox = self.subject.sandbox;
        tracing::debug!(target: "space_net::audit", %sandbox, %attempt, %outcome, reason, ?secrets);
        let share =
            |()| self.gateway.lease.iter().try_for_each(|it| it.record(&self.subject, decision));
        self.log.append(decision).and_then(share).map_err(|error| {
            tracing::warn!(%sandbox, %error, "the audit log cannot be written");
            Refusal::failed("the audit log cannot be written")
        })
    }

    pub(crate) fn refuse(&self, attempt: &Attempt, refusal: &Refusal) {
        let reason = refusal
            .detail
            .iter()
            .fold(refusal.reason.clone(), |it, detail| format!("{it}: {detail}"));
        let _ = self.record(&crate::audit::decision(attempt, refusal.outcome(), reason));
    }
}
